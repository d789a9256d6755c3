"""``predict``: SB3's interface on the same actors that training uses."""

from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.preprocessing import maybe_transpose
from stable_baselines3.common.utils import is_vectorized_observation

from sb3_pg.envs.masks import MaskConverter
from sb3_pg.envs.spaces import SpaceConverter, get_leaves
from sb3_pg.policies.actors import create_actor
from sb3_pg.policies.network import Network, uses_default_methods
from sb3_pg.policies.sequences import HiddenState
from sb3_pg.policies.sets.policy import SetPolicy
from sb3_pg.policies.sets.spaces import resize_to_observation
from sb3_pg.utils.runtime import seed_torch_rng
from sb3_pg.utils.validation import is_finite_array


class Predictor:
    """Has its own generator, so that evaluating a model never changes how it trains."""

    def __init__(self, network: Network, rng: np.random.Generator) -> None:
        self.network, self._rng = network, rng
        policy = network.policy
        self._space = policy.observation_space
        self.space_converter = SpaceConverter(self._space, policy.action_space, policy.squash_output)
        self.mask_converter = MaskConverter(policy.action_space)
        self._actor = create_actor(network, rng, training=False)
        self._overrides_predict = not uses_default_methods(policy, "predict")

    def __call__(
        self, observation: Any, state: Any, episode_starts: Any, deterministic: bool, masks: Any
    ) -> tuple[Any, Any]:
        if self._overrides_predict:
            extra = {} if masks is None else {"action_masks": masks}
            with seed_torch_rng(self._rng, self.network.device):
                return self.network.policy.predict(observation, state, episode_starts, deterministic, **extra)
        observations, is_batch = self.convert_to_batch(observation)
        if masks is not None:
            masks = self.mask_converter(masks, len(get_leaves(observations)[0]), "observation")
        if self.network.is_recurrent:
            state, episode_starts = self._convert_hidden_state(state, episode_starts, len(get_leaves(observations)[0]))
        if not self._actor.is_current():
            self._actor = create_actor(self.network, self._rng, training=False)
        observations = self.space_converter.to_network(observations)
        samples, state = self._actor.sample_actions(
            observations, masks, state, episode_starts, deterministic=deterministic
        )
        actions = self.space_converter.to_env(samples)
        return (actions if is_batch else actions[0] if actions.dtype == object else actions.squeeze(0)), state

    def _convert_hidden_state(self, state: Any, episode_starts: Any, count: int) -> tuple[HiddenState, Any]:
        if state is not None:
            lstm: Any = self.network.policy.lstm_actor
            state, shape = (
                tuple(np.asarray(each, np.float32) for each in state),
                (lstm.num_layers, count, lstm.hidden_size),
            )
            if (shapes := [each.shape for each in state]) != [shape, shape]:
                raise ValueError(
                    f"state must be None or two arrays of shape {shape}, as predict returns; got {shapes}."
                )
        if episode_starts is not None:
            episode_starts = np.asarray(episode_starts, dtype=bool).ravel()
            if len(episode_starts) != count:
                raise ValueError(
                    f"episode_start must have one flag for each of {count} observations; got {len(episode_starts)}."
                )
        return state, episode_starts

    def convert_to_batch(self, observation: Any) -> tuple[Any, bool]:
        """The observations with a leading batch dimension, and whether they came with one."""
        if isinstance(policy := self.network.policy, SetPolicy):
            self._space, actions = resize_to_observation(policy.observation_space, policy.action_space, observation)
            self.mask_converter = MaskConverter(actions)
        space = self._space
        if isinstance(observation, tuple) and len(observation) == 2 and isinstance(observation[1], dict):
            raise ValueError("predict got a tuple (observation, info). Unpack it: obs, info = env.reset().")
        if type(space) is not spaces.Dict:
            return _convert_leaf_to_batch(observation, space)
        if not isinstance(observation, dict) or observation.keys() != space.keys():
            raise ValueError(f"The observation must be a dict with the keys or paths {list(space.keys())}.")
        batches = {key: _convert_leaf_to_batch(observation[key], leaf) for key, leaf in space.items()}
        return {key: batch for key, (batch, _) in batches.items()}, any(flag for _, flag in batches.values())


def _convert_leaf_to_batch(observation: Any, space: Any) -> tuple[np.ndarray, bool]:
    array = np.asarray(observation)
    if not is_finite_array(array):
        raise ValueError("The observation contains non-finite values (NaN or inf).")
    shape = space.shape
    if array.shape == shape:
        return array[None], False
    if array.shape[1:] == shape:
        return array, True
    array = maybe_transpose(array, space)
    is_batch = is_vectorized_observation(array, space)  # raises SB3's error for a wrong shape
    return array.reshape(-1, *shape), is_batch
