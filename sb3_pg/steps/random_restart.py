"""Exploration in parameter space, for as long as no action has made any difference to the return."""

import math
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import torch as th
from gymnasium import spaces

from sb3_pg.estimators.batch import Batch
from sb3_pg.steps.base import UpdateBatch

_MEAN_GAIN, _LOGIT_GAIN = 1.0, 2.0


def has_reward_signal(batch: Batch) -> bool:
    """Whether the rewards differ, or an episode terminated with a non-zero reward."""
    rollout = batch.rollout
    assert rollout is not None
    rewards = rollout.rewards.take(batch.rows)
    termination_count = np.count_nonzero(rollout.dones.take(batch.rows)) - len(rollout.terminal_observations)
    return bool(np.ptp(rewards) or (rewards[0] and termination_count))


@dataclass
class RandomRestartStep:
    """Samples new weights for the action layer after each batch in which an episode ended.

    Without a reward signal the gradient is 0. A random feedback policy acts consistently over an episode, so it
    reaches distant states far more often than independent random actions do.
    """

    takes_critic_gradient: ClassVar[bool] = False

    @th.no_grad()
    def apply(self, batch: UpdateBatch, gradient_norm: float, rng: np.random.Generator) -> dict[str, float]:
        weight: Any = batch.network.policy.action_net.weight
        if batch.rollout is not None and batch.rollout.dones.any() and weight.requires_grad:
            gain = _MEAN_GAIN if isinstance(batch.action_space, spaces.Box) else _LOGIT_GAIN
            weight.copy_(
                th.as_tensor(rng.normal(0, gain / math.sqrt(weight.shape[1]), weight.shape), dtype=weight.dtype)
            )
        return {}
