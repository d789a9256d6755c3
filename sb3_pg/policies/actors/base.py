"""The interface of an actor, and the base of those that sample in NumPy."""

from typing import Protocol

import numpy as np

from sb3_pg.envs.spaces import Observation
from sb3_pg.policies.actors.samplers import Sampler
from sb3_pg.policies.sequences import HiddenState


class Actor(Protocol):
    """Maps observations to actions. Values and log-probabilities are computed later, in one batched pass."""

    def sample_actions(
        self,
        observations: Observation,
        action_masks: np.ndarray | None,
        hidden_state: HiddenState = None,
        episode_starts: np.ndarray | None = None,
        *,
        deterministic: bool = False,
    ) -> tuple[np.ndarray, HiddenState]:
        """Unclipped samples (n, *action shape), and the hidden state for the next call.

        :param observations: (n, ...)
        :param action_masks: (n, choices), or None
        :param hidden_state: the result of the previous call or None, which a feedforward policy returns unchanged
        :param episode_starts: (n,), true where the hidden state must be reset first
        """

    def reset_noise(self, n_envs: int, env_mask: np.ndarray | None = None) -> None:
        """Resample gSDE's exploration matrices, for all envs or for those in ``env_mask`` (n_envs,)."""

    def start_rollout(self) -> None:
        """Discard what the last rollout left, such as noise sampled in advance, which no checkpoint would hold."""

    def is_current(self) -> bool:
        """False once the policy has changed in a way that this actor cannot follow."""


class SamplerActor:
    """A subclass computes the action layer's output, from which ``_sampler`` draws the actions."""

    _sampler: Sampler

    def reset_noise(self, n_envs: int, env_mask: np.ndarray | None = None) -> None:
        self._sampler.reset_noise(n_envs, env_mask)

    def start_rollout(self) -> None:
        self._sampler.noise.clear()
