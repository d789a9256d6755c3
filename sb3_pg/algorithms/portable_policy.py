"""The policy class that stock SB3 loads. SB3 ignores a discrete space's ``start``, and never rounds actions."""

from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.policies import BasePolicy

from sb3_pg.envs.spaces import get_leaves


def create_portable_policy_class(policy_class: Any, observation_space: spaces.Space, action_space: Any) -> Any:
    """``policy_class``, or a subclass that takes and returns the env's own values if the spaces require one.

    The subclass is local, so cloudpickle stores its code. That code must not refer to this package.
    """
    is_integer_box = isinstance(action_space, spaces.Box) and not np.issubdtype(action_space.dtype, np.floating)
    has_offset = any(np.any(getattr(space, "start", 0)) for space in [*get_leaves(observation_space), action_space])
    if not (is_integer_box or has_offset):
        return policy_class

    def add_start(values: Any, space: Any, sign: int = 1) -> Any:
        if isinstance(values, dict):
            return {key: add_start(leaf, space[key], sign) for key, leaf in values.items()}
        if not hasattr(space, "start"):
            return values
        return values + sign * th.as_tensor(np.asarray(space.start, dtype=np.int64), device=values.device)

    class ZeroBasedObservations(BasePolicy):
        """Directly precedes ``BasePolicy`` in the method resolution order, where every observation passes once."""

        def extract_features(self, obs: Any, features_extractor: Any) -> th.Tensor:
            return super().extract_features(add_start(obs, self.observation_space, -1), features_extractor)

    class PortablePolicy(policy_class, ZeroBasedObservations):
        def forward(self, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
            actions, *rest = super().forward(*args, **kwargs)
            return add_start(actions, self.action_space), *rest

        def evaluate_actions(self, obs: Any, actions: th.Tensor, *args: Any, **kwargs: Any) -> Any:
            return super().evaluate_actions(obs, add_start(actions, self.action_space, -1), *args, **kwargs)

        def predict(self, *args: Any, **kwargs: Any) -> tuple[np.ndarray, Any]:
            actions, state = super().predict(*args, **kwargs)
            if is_integer_box:
                return np.rint(actions).astype(self.action_space.dtype), state
            return actions + getattr(self.action_space, "start", 0), state

    return PortablePolicy
