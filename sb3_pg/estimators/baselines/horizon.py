"""The part of the return that depends on time alone: what a constant reward adds up to before the episode ends."""

from dataclasses import dataclass

import numpy as np

from sb3_pg.estimators.batch import Batch


@dataclass
class HorizonTerm:
    """c · (h(t) − mean h), where h(t) = Σ_{k < T−t} γ^k is the discounted number of steps left out of T.

    A network that observes no clock cannot represent it. With it, a constant added to every reward of equally long
    episodes changes only c and the network's bias, and therefore no advantage.
    """

    gamma: float
    #: c, in the units of the rewards.
    coefficient: float
    #: T, or 0 if there is none.
    length: int = 0
    has_variable_lengths: bool = False

    def compute_feature(self, times: np.ndarray) -> np.ndarray:
        """h(t) − mean h, of shape (n,)."""
        if not self.length:
            return np.zeros(len(times))
        return self._sum_discounts(np.maximum(self.length - times, 0)) - self.compute_mean_horizon()

    def compute_mean_horizon(self) -> float:
        """The mean of h over an episode. Without T it is 1 / (1 − γ), or 0 where that is infinite."""
        if not self.length:
            return 1 / (1 - self.gamma) if self.gamma < 1 else 0.0
        if self.gamma == 1:
            return (self.length + 1) / 2
        return float(1 - self.gamma * self._sum_discounts(np.array(self.length)) / self.length) / (1 - self.gamma)

    def _sum_discounts(self, step_counts: np.ndarray) -> np.ndarray:
        return (1 - self.gamma**step_counts) / (1 - self.gamma) if self.gamma < 1 else step_counts.astype(float)

    def update_length(self, batch: Batch, bootstraps: bool) -> None:
        """T is the longest episode so far. If truncation bootstraps, it is the common length of terminated episodes."""
        assert batch.rollout is not None
        lengths = batch.unflatten_values(batch.times + 1) * batch.rollout.dones
        known_lengths = {self.length, *lengths.ravel().tolist()} - {0}
        self.has_variable_lengths |= len(known_lengths) > 1 or 0 < self.length <= batch.times.max()
        if not bootstraps:
            self.length = max(self.length, int(lengths.max()))
            return
        for index in batch.rollout.terminal_observations:
            lengths[index] = 0
        self.length = 0 if self.has_variable_lengths else max(self.length, int(lengths.max()))

    def fit_coefficient(self, times: np.ndarray, errors: np.ndarray) -> None:
        """Add to c the regression slope of ``errors`` on h, shrunk where ``times`` cover little of an episode."""
        feature = self.compute_feature(times)
        centered = feature - feature.mean()
        if self.length > 1:
            self.coefficient += float(centered @ errors / (centered @ centered + 0.01 * feature @ feature + 1e-9))
