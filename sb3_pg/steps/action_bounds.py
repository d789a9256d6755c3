"""What training does about a Gaussian policy whose samples are clipped to the bounds of a Box."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch as th
from torch.distributions import Normal

from sb3_pg.envs.composite.actions import get_continuous_part
from sb3_pg.policies.action_scaling import compute_center_and_half_range, compute_initial_log_std
from sb3_pg.policies.mixed_actions import MixedDistribution

PENALTY_WEIGHT = 0.1
_LOG_STD_FLOOR_DECAY = 2.0


class ActionBounds:
    """The bounds of ``policy``'s continuous actions. Tensors have shape (action_dim,)."""

    def __init__(self, policy: Any) -> None:
        self._policy, box = policy, get_continuous_part(policy.action_space)
        self._low, self._high = (
            th.as_tensor(bound.ravel().astype("float32")).to(policy.log_std) for bound in (box.low, box.high)
        )
        self._half_range = compute_center_and_half_range(policy)[1].float().to(policy.log_std)
        self._initial_log_std = compute_initial_log_std(policy)

    def compute_log_probs(self, distribution: Normal, actions: th.Tensor) -> th.Tensor:
        """(n,): the log-probability of the clipped action, which beyond a bound is that of the whole tail.

        The gradient stays unbiased, and its variance is lower (Fujita and Maeda, 2018).
        """
        latest = self._policy.action_dist
        discrete_log_probs = latest.compute_discrete_log_probs(actions) if isinstance(latest, MixedDistribution) else 0
        actions = actions[:, : len(self._low)]
        is_high, is_low = actions >= self._high, actions <= self._low
        excess = th.where(is_high, distribution.mean - self._high, th.where(is_low, self._low - distribution.mean, 0))
        tail_log_probs = th.special.log_ndtr(excess / distribution.stddev)
        return (
            th.where(is_high | is_low, tail_log_probs, distribution.log_prob(actions)).sum(dim=1) + discrete_log_probs
        )

    def compute_penalty(self, distribution: Normal) -> th.Tensor:
        """Σ (distance of the mean from the bounds, in half-ranges)².

        Far outside the bounds all samples are clipped alike, so no reward would bring the mean back.
        """
        mean = distribution.mean
        return ((mean - mean.detach().clamp(self._low, self._high)) / self._half_range).square().sum()

    @contextmanager
    def limit_noise_decay(self, progress_remaining: float) -> Iterator[None]:
        """Keep the block from lowering ``log_std`` below a floor, which falls by 2 over training.

        Less noise nearly always raises the next batch's return, so the gradient alone ends exploration too early.
        """
        log_std = self._policy.log_std
        floor = th.minimum(log_std.detach(), self._initial_log_std - _LOG_STD_FLOOR_DECAY * (1 - progress_remaining))
        yield
        log_std.data.clamp_(min=floor)
