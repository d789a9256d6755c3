"""Running statistics of the observation features that the agent standardizes."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.preprocessing import is_image_space

from sb3_pg.envs.spaces import Observation, get_leaves

_DECAY = 0.9  # the weight that earlier steps keep at each update
_MAX_STANDARD_SCORE = 6.0
_MIN_RELATIVE_SCALE = 1e-5  # about 100 times the rounding error of float32


class ObservationStatistics(NamedTuple):
    """Exponentially weighted moments of the D Box features. Arrays have shape (D,)."""

    weight: float
    mean: np.ndarray
    variance: np.ndarray
    #: The largest recent distance from the mean.
    max_deviation: np.ndarray

    @property
    def is_constant(self) -> np.ndarray:
        return self.max_deviation <= 1e-12 * np.abs(self.mean)

    @property
    def scale(self) -> np.ndarray:
        """The standard deviation, raised for features with rare outliers, which a linear layer cannot clip."""
        std, rounding_floor = np.sqrt(self.variance), _MIN_RELATIVE_SCALE * np.abs(self.mean)
        scale = std.clip(min=self.max_deviation / _MAX_STANDARD_SCORE).clip(min=rounding_floor)
        return np.where(scale > 1e-30, scale, 1.0)


def is_standardized(space: spaces.Space) -> bool:
    """Whether this leaf of an observation space has units. Discrete values and images have none."""
    return isinstance(space, spaces.Box) and not is_image_space(space)


def extract_box_features(observations: Observation, space: spaces.Space) -> np.ndarray:
    """(n, D): the standardized leaves of n observations, in float32 as the network reads them."""
    leaves = zip(get_leaves(observations), get_leaves(space), strict=True)
    columns = [leaf.reshape(len(leaf), -1) for leaf, leaf_space in leaves if is_standardized(leaf_space)]
    return np.concatenate(columns, axis=1, dtype=np.float32, casting="unsafe")


def update_statistics(statistics: ObservationStatistics | None, chunks: Iterable[np.ndarray]) -> ObservationStatistics:
    """Discount ``statistics`` and add ``chunks``, each of shape (n, D) (Chan et al., 1983)."""
    weight, mean, variance, max_deviation = statistics or ObservationStatistics(0.0, *np.zeros((3, 1)))
    weight, low, high = _DECAY * weight, np.array(np.inf), np.array(-np.inf)
    for features in chunks:
        fraction = len(features) / (weight + len(features))
        difference = features.mean(axis=0, dtype=np.float64) - mean
        variance = (1 - fraction) * (variance + fraction * difference**2)
        variance = variance + fraction * features.var(axis=0, dtype=np.float64)
        weight, mean = weight + len(features), mean + fraction * difference
        low, high = np.minimum(low, features.min(axis=0)), np.maximum(high, features.max(axis=0))
    max_deviation = (high - mean).clip(min=mean - low).clip(min=_DECAY**0.5 * max_deviation)
    if statistics is not None:  # a batch in which a feature is constant says nothing about its scale
        is_constant = low == high
        variance = variance.clip(min=is_constant * statistics.variance)
        max_deviation = max_deviation.clip(min=is_constant * statistics.max_deviation)
    return ObservationStatistics(weight, mean, variance, max_deviation)
