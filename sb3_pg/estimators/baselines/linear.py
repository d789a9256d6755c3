"""The linear feature baseline."""

from typing import Any

import numpy as np
from gymnasium import spaces

from sb3_pg.envs.spaces import flatten_observations, get_leaves
from sb3_pg.estimators.baselines.base import Baseline
from sb3_pg.estimators.batch import Batch, Chunk
from sb3_pg.utils.validation import check_range

_MAX_FEATURES = 256  # a wider leaf of the observation, such as an image, is excluded


class LinearFeatureBaseline(Baseline):
    """b = ridge regression of the return on [s, s², t, t², t³], fitted to earlier batches.

    :param memory: the share of earlier batches' weight that each fit keeps
    :param ridge: the penalty on each coefficient, with all features scaled to unit variance
    """

    def __init__(self, memory: float = 0.5, ridge: float = 1e-4) -> None:
        check_range("memory", memory, 0, 1)
        check_range("ridge", ridge, 0, exclude_low=True)
        self.memory, self.ridge = memory, ridge
        self.moments: Any = 0.0  # Σ z zᵀ, with z = [1, features, return]
        self.coefficients: np.ndarray | None = None
        self.return_range = (np.inf, -np.inf)

    def predict(self, batch: Batch) -> np.ndarray:
        if self.coefficients is None:
            return np.zeros(len(batch))
        fitted = np.concatenate([_compute_features(chunk) @ self.coefficients for chunk in batch.iterate_chunks()])
        return np.clip(fitted, *self.return_range)  # polynomials extrapolate wildly

    def fit(self, batch: Batch, rng: np.random.Generator) -> None:
        moments = self.memory * self.moments
        for chunk in batch.iterate_chunks():
            z = np.column_stack([_compute_features(chunk), batch.returns[chunk.indices]])
            moments = moments + z.T @ z
        mean = moments[0, 1:] / moments[0, 0]
        squares = moments[1:, 1:] / moments[0, 0]
        covariance = squares - np.outer(mean, mean)
        # The second term keeps a constant feature, whose variance is rounding error, out of the fit.
        scale = np.sqrt(covariance.diagonal()[:-1] + 1e-6 * squares.diagonal()[:-1] + 1e-30)
        correlation = covariance[:-1, :-1] / np.outer(scale, scale) + self.ridge * np.eye(len(scale))
        slopes = np.linalg.solve(correlation, covariance[:-1, -1] / scale) / scale
        self.moments, self.coefficients = moments, np.append(mean[-1] - mean[:-1] @ slopes, slopes)
        low, high = self.return_range
        self.return_range = (min(low, float(batch.returns.min())), max(high, float(batch.returns.max())))

    def state_dict(self) -> dict[str, Any]:
        return {"moments": self.moments, "coefficients": self.coefficients, "return_range": self.return_range}


def _compute_features(chunk: Chunk) -> np.ndarray:
    """[1, t, t², t³, s, s²], of shape (steps, d)."""
    batch = chunk.batch
    columns = [np.vander(batch.times[chunk.indices] / 100, 4, increasing=True)]
    for stored, space in zip(get_leaves(batch.stored_observations), get_leaves(batch.observation_space), strict=True):
        if spaces.flatdim(space) <= _MAX_FEATURES:
            state = flatten_observations(stored[batch.rows[chunk.indices]], space).astype(np.float64)
            columns += [state, state**2] if isinstance(space, spaces.Box) else [state]
    return np.concatenate(columns, axis=1)
