"""Scaling of the step weights, which makes the gradient's size independent of the rewards' units."""

import math
from typing import NamedTuple

import numpy as np

from sb3_pg.estimators.estimator import AdvantageEstimate
from sb3_pg.estimators.returns import compute_reverse_scan


class ScaledWeights(NamedTuple):
    """The gradient estimate is Σ_t ψ_t · weights_t / divisor."""

    #: (n,)
    weights: np.ndarray
    divisor: float
    #: The running root mean square of the advantages, including this batch.
    advantage_scale: float


def update_running_mean(mean: float, value: float, rate: float) -> float:
    """An exponential moving average, in which a ``mean`` of 0 stands for no history."""
    return mean + rate * (value - mean) if mean else value


def scale_by_history(
    estimate: AdvantageEstimate, advantage_scale: float, episode_length: float, decay_rate: float
) -> ScaledWeights:
    """Divide by the advantage scale and mean episode length of earlier batches, where they exist.

    Statistics of the batch itself would change the expected direction of the gradient.
    """
    weights, episode_count = estimate.step_weights, estimate.batch.n_episodes
    new_scale = _update_advantage_scale(advantage_scale, weights, decay_rate)
    divisor = episode_count * (episode_length or len(weights) / episode_count)
    return ScaledWeights(weights / (advantage_scale or new_scale or 1.0), divisor, new_scale)


def standardize_advantages(
    estimate: AdvantageEstimate, trace_decay: float, advantage_scale: float, decay_rate: float
) -> ScaledWeights:
    """Subtract the batch's mean TD error from every δ_t, and divide the advantages by their running scale.

    An error in the critic's level adds a constant to each δ_t, and so Σ_l (γλ)^l times that to each advantage. The
    sum is shorter near an episode's end or the rollout boundary, so subtracting the mean advantage would not remove it.

    :param trace_decay: γλ, or 0 to subtract the mean advantage
    """
    advantages, rollout = estimate.advantages, estimate.batch.rollout
    assert rollout is not None
    if len(advantages) > 1:
        traces = compute_reverse_scan(np.ones(rollout.dones.shape), trace_decay * ~rollout.dones).take(
            estimate.batch.rows
        )
        advantages = advantages - advantages.mean() / traces.mean() * traces
    new_scale = _update_advantage_scale(advantage_scale, advantages, decay_rate)
    # The floor keeps the rounding error of equal advantages from becoming a gradient.
    scale = max(new_scale, 1e-6 * np.abs(estimate.batch.returns).max(), 1e-30)
    return ScaledWeights(advantages / scale * estimate.discount_factors, len(advantages), new_scale)


def _update_advantage_scale(scale: float, advantages: np.ndarray, decay_rate: float) -> float:
    """The running root mean square, which rises at the rate 0.5 and falls at ``decay_rate``."""
    root_mean_square = math.sqrt(advantages @ advantages / len(advantages))
    if not 0 < root_mean_square < math.inf:
        return scale
    return update_running_mean(scale, root_mean_square, 0.5 if root_mean_square > scale else decay_rate)
