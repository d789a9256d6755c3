"""Acting through the policy's own torch code."""

from contextlib import ExitStack
from typing import Any

import numpy as np
import torch as th

from sb3_pg.envs.spaces import Observation, get_leaves
from sb3_pg.policies.network import Network, uses_default_methods
from sb3_pg.policies.sequences import HiddenState
from sb3_pg.utils.runtime import seed_torch_rng


class TorchActor:
    """Works with every policy. As in SB3, training calls its ``forward`` and prediction its ``_predict``."""

    def __init__(self, network: Network, rng: np.random.Generator, *, training: bool) -> None:
        self._network, self._rng, self._training = network, rng, training
        self._uses_default_methods = uses_default_methods(
            network.policy, "forward", "_predict", "get_distribution", "extract_features"
        )

    def sample_actions(
        self,
        observations: Observation,
        action_masks: np.ndarray | None,
        hidden_state: HiddenState = None,
        episode_starts: np.ndarray | None = None,
        *,
        deterministic: bool = False,
    ) -> tuple[np.ndarray, HiddenState]:
        network = self._network
        with (
            th.no_grad(),
            network.configure_torch_runtime(),
            seed_torch_rng(self._rng, network.device),
            ExitStack() as stack,
        ):
            if getattr(network.policy, "use_sde", False) and not (self._training or deterministic):
                # Outside training no collector resets gSDE's noise, so each call samples its own and restores it.
                noise = vars(network.policy.action_dist)
                stack.callback(noise.update, dict(noise))
                network.policy.reset_noise(len(get_leaves(observations)[0]))
            actions = self._run_policy(network.convert_to_tensor(observations), action_masks, deterministic)
        return actions.cpu().numpy().reshape(-1, *network.policy.action_space.shape), hidden_state  # type: ignore[misc]

    def _run_policy(self, observations: Any, masks: Any, deterministic: bool) -> th.Tensor:
        network, policy = self._network, self._network.policy
        is_hooked = policy._forward_hooks or policy._forward_pre_hooks
        if (self._uses_default_methods and not is_hooked) or (masks is not None and not network.is_maskable):
            return network.get_distribution(observations, masks).get_actions(deterministic)  # no need to run the critic
        extra = {"action_masks": masks} if network.is_maskable else {}
        if self._training:
            return policy(observations, **extra)[0]
        return policy._predict(observations, deterministic=deterministic, **extra)

    def reset_noise(self, n_envs: int, env_mask: np.ndarray | None = None) -> None:
        noise: Any = self._network.policy.action_dist
        before = noise.exploration_matrices
        with th.no_grad(), seed_torch_rng(self._rng, self._network.device):
            self._network.policy.reset_noise(n_envs)
            if env_mask is not None:
                noise.exploration_matrices[~env_mask] = before[~env_mask]

    def start_rollout(self) -> None:
        pass

    def is_current(self) -> bool:
        return True
