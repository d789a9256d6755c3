"""Baselines that average returns and ignore the state."""

from typing import Any

import numpy as np
import torch as th

from sb3_pg.estimators.baselines.base import Baseline, NetworkBaseline
from sb3_pg.estimators.batch import Batch
from sb3_pg.estimators.per_step_gradients import iterate_gradient_sketches
from sb3_pg.policies.network import Network
from sb3_pg.utils.validation import check_range


class NoBaseline(Baseline):
    """b = 0."""

    def predict(self, batch: Batch) -> np.ndarray:
        return np.zeros(len(batch))


class MovingAverageBaseline(Baseline):
    """b = a running mean of earlier batches' returns: b ← b + rate · (mean return − b)."""

    def __init__(self, rate: float = 0.3) -> None:
        check_range("rate", rate, 0, 1, exclude_low=True)
        self.rate = rate
        self.mean: float | None = None

    def predict(self, batch: Batch) -> np.ndarray:
        return np.full(len(batch), self.mean or 0.0)

    def fit(self, batch: Batch, rng: np.random.Generator) -> None:
        mean = float(batch.returns[batch.times == 0].mean() if batch.has_total_returns else batch.returns.mean())
        self.mean = mean if self.mean is None else self.mean + self.rate * (mean - self.mean)

    def state_dict(self) -> dict[str, Any]:
        return {"mean": self.mean}


class LeaveOneOutBaseline(Baseline):
    """b_t = the mean of G_t over the batch's other episodes. An episode that has ended has G_t = 0."""

    min_episodes = 2

    def predict(self, batch: Batch) -> np.ndarray:
        return _sum_over_other_episodes(batch, batch.returns) / (batch.n_episodes - 1)


class OptimalBaseline(NetworkBaseline):
    """b_t = Σ ‖ψ‖² G_t / Σ ‖ψ‖², over the batch's other episodes.

    This is the constant c that minimises the variance of ψ · (G − c). For total returns ψ is the episode's
    whole score Σ_t ψ_t; for reward-to-go it is ψ_t, with one constant for each t.
    """

    min_episodes = 2

    def predict(self, batch: Batch) -> np.ndarray:
        norms = _compute_squared_score_norms(self.network, batch)
        total = _sum_over_other_episodes(batch, norms)
        weighted = _sum_over_other_episodes(batch, norms * batch.returns)
        return np.divide(weighted, total, out=np.zeros(len(batch)), where=total > 0)

    def state_dict(self) -> dict[str, Any]:
        return {}


def _sum_over_other_episodes(batch: Batch, values: np.ndarray) -> np.ndarray:
    """For each step, the sum of ``values`` (n,) over the other episodes: at the same t, or one for each episode."""
    if batch.has_total_returns:
        return values[batch.times == 0].sum() - values
    return np.bincount(batch.times, weights=values)[batch.times] - values


def _compute_squared_score_norms(network: Network, batch: Batch) -> np.ndarray:
    """(n,): ‖ψ_t‖², or for total returns ‖Σ_t ψ_t‖² of the step's episode."""
    if not batch.has_total_returns:
        return (
            th.cat([scores.square().sum(dim=1) for _, scores in iterate_gradient_sketches(network, batch)])
            .cpu()
            .numpy()
        )
    norms = np.empty(batch.n_episodes)
    remaining_steps = np.bincount(batch.episodes)
    partial_sums: dict[int, th.Tensor] = {}  # at most one for each env, however large the batch
    for indices, scores in iterate_gradient_sketches(network, batch):
        episodes, members, counts = np.unique(batch.episodes[indices], return_inverse=True, return_counts=True)
        sums = scores.new_zeros(len(episodes), scores.shape[1]).index_add_(
            0, network.convert_to_tensor(members), scores
        )
        remaining_steps[episodes] -= counts
        for episode, episode_sum in zip(episodes.tolist(), sums, strict=True):
            partial_sums[episode] = episode_sum + partial_sums.get(episode, 0.0)
            if not remaining_steps[episode]:
                norms[episode] = partial_sums.pop(episode).square().sum().item()
    return norms[batch.episodes]
