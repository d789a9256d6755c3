"""Variances, norms and cosines of sampled gradients, with 95% intervals.

Some baselines make a batch's episodes dependent, so every interval uses independent groups of complete batches.
"""

from typing import NamedTuple

import numpy as np

from sb3_pg.utils.statistics import compute_t_quantile


class Interval(NamedTuple):
    """An estimate and its 95% confidence interval."""

    value: float
    low: float
    high: float


class GradientAccumulator:
    """Running sums of one estimator's gradients, for each of G equal groups of batches.

    :param is_coupled: whether the episodes of a batch depend on each other, so that only batches are samples
    :param row_episodes: the number of episodes whose mean gradient each row of a batch is
    """

    def __init__(self, n_groups: int, gradient_size: int, is_coupled: bool, row_episodes: int = 1) -> None:
        self._is_coupled, self._row_episodes = is_coupled, row_episodes
        self._gradient_sums = np.zeros((n_groups, gradient_size))
        self._unit_gradient_sums = np.zeros((n_groups, gradient_size))
        self._squared_norm_sums = np.zeros(n_groups)
        self._n_batches = self._batch_episodes = 0

    def add_gradients(self, gradients: np.ndarray) -> None:
        """Add one batch's episode gradients, (N, gradient_size). Batches are assigned to groups round-robin."""
        group_index, mean = self._n_batches % len(self._squared_norm_sums), gradients.mean(axis=0)
        self._gradient_sums[group_index] += mean
        self._unit_gradient_sums[group_index] += mean / (np.linalg.norm(mean) or 1.0)
        self._squared_norm_sums[group_index] += (
            mean @ mean if self._is_coupled else np.vdot(gradients, gradients) / len(gradients)
        )
        self._n_batches, self._batch_episodes = self._n_batches + 1, len(gradients)

    @property
    def _batches_per_group(self) -> int:
        return self._n_batches // len(self._squared_norm_sums)

    def compute_means(self) -> np.ndarray:
        """Each group's mean gradient, (G, gradient_size)."""
        return self._gradient_sums / self._batches_per_group

    def compute_variances(self) -> np.ndarray:
        """N · tr Cov(ĝ) for batches of N episodes, as (1 + G,): from all groups, then with each one left out."""
        means, jackknife_weights = self.compute_means(), _compute_jackknife_weights(len(self._squared_norm_sums))
        biased_variances = jackknife_weights @ self._squared_norm_sums / self._batches_per_group - np.square(
            jackknife_weights @ means
        ).sum(axis=1)
        sample_episodes = self._batch_episodes if self._is_coupled else 1
        n_samples = (
            np.count_nonzero(jackknife_weights, axis=1)
            * self._batches_per_group
            * self._batch_episodes
            / sample_episodes
        )
        return np.maximum(biased_variances, 0) * n_samples / (n_samples - 1) * sample_episodes * self._row_episodes

    def compute_cosines(self, reference: np.ndarray) -> np.ndarray:
        """The mean cosine of a batch's ĝ with the mean of ``reference`` (G, gradient_size), as (1 + G,).

        The order is that of ``compute_variances``. The reference excludes the batch's own group, whose noise would
        bias the cosine upward.
        """
        jackknife_weights = _compute_jackknife_weights(len(reference))
        products, gram = self._unit_gradient_sums @ reference.T / self._batches_per_group, reference @ reference.T
        cosines = []
        for weights in jackknife_weights:
            reference_weights = weights * ~np.eye(len(weights), dtype=bool)  # row g excludes group g
            norms = np.sqrt((reference_weights @ gram * reference_weights).sum(axis=1))
            cosines.append(weights @ ((reference_weights * products).sum(axis=1) / norms))
        return np.array(cosines)


def _compute_jackknife_weights(n_groups: int) -> np.ndarray:
    """(1 + G, G): rows that average all groups, then all but the first, all but the second, and so on."""
    return np.vstack([np.full(n_groups, 1 / n_groups), (1 - np.eye(n_groups)) / (n_groups - 1)])


def compute_jackknife_interval(estimates: np.ndarray) -> Interval:
    """The interval from ``estimates`` (1 + G,): a statistic of all groups, then with each one left out."""
    value, leave_one_out_estimates = float(estimates[0]), estimates[1:]
    margin = compute_t_quantile(len(leave_one_out_estimates)) * float(
        np.sqrt((len(leave_one_out_estimates) - 1) * leave_one_out_estimates.var())
    )
    return Interval(value, value - margin, value + margin)


def compute_log_jackknife_interval(estimates: np.ndarray) -> Interval:
    """The jackknife interval on a log scale, where the error of a variance or variance ratio is closer to normal."""
    if not estimates.all():  # at most one group has a nonzero gradient
        return Interval(float(estimates[0]), 0.0, np.inf)
    return Interval(*np.exp(compute_jackknife_interval(np.log(estimates))).tolist())


def estimate_mean_norm(samples: np.ndarray) -> Interval:
    """‖E x‖ from G independent, roughly normal samples (G, gradient_size).

    Noise inflates the norm of the sample mean m, since E‖m‖² = ‖E x‖² + tr Cov(m), so the trace is subtracted. The
    interval is based on ‖m‖, whose variance is that of the samples along m. One based on ‖m‖² would collapse near 0.
    """
    sample_count, mean = len(samples), samples.mean(axis=0)
    mean_norm = np.linalg.norm(mean)
    margin = (
        compute_t_quantile(sample_count) * (samples @ mean / (mean_norm or 1.0)).std(ddof=1) / np.sqrt(sample_count)
    )
    squares = (
        np.maximum([mean_norm, mean_norm - margin, mean_norm + margin], 0) ** 2
        - samples.var(axis=0, ddof=1).sum() / sample_count
    )
    return Interval(*np.sqrt(np.maximum(squares, 0)).tolist())


def widen_cosine_interval(cosine: Interval, reference: np.ndarray) -> Interval:
    """Widen a cosine with the mean m of ``reference`` (G, gradient_size), so that it covers the cosine with E m.

    The noise in m biases a cosine toward 0 by the factor ‖E m‖ / ‖m‖, evaluated at the lower bound of its interval.
    """
    if np.isnan(cosine.value):
        return cosine
    factor = estimate_mean_norm(reference).low / np.linalg.norm(reference.mean(axis=0))
    if not factor > 0:
        return Interval(cosine.value, -1.0 if cosine.low < 0 else cosine.low, 1.0)
    return Interval(cosine.value, min(cosine.low, cosine.low / factor), max(cosine.high, cosine.high / factor))
