"""Logging the gradient's noise during training, from the training batches themselves."""

import numpy as np
from stable_baselines3.common.callbacks import BaseCallback

from sb3_pg.algorithms.base import PolicyGradient
from sb3_pg.analysis.gradients import sum_weighted_gradients
from sb3_pg.analysis.isolation import copy_network
from sb3_pg.estimators.baselines.groups import compute_group_indices
from sb3_pg.estimators.batch import Batch
from sb3_pg.utils.runtime import limit_blas_threads
from sb3_pg.utils.validation import check_integer, check_range

_SEGMENT_COUNT = 8


class GradientVarianceCallback(BaseCallback):
    """Logs ``gradient/variance``, ``gradient/snr`` and ``gradient/suggested_batch_steps``. Training is unchanged.

    A batch's gradient is a sum over K independent groups of steps, so its variance is K times their sample
    variance.

    :param every: the interval between measurements, in batches
    :param smoothing: the decay factor applied to the accumulated signal and noise at each measurement
    """

    def __init__(self, every: int = 1, smoothing: float = 0.9) -> None:
        super().__init__()
        check_integer("every", every)
        check_range("smoothing", smoothing, 0, 1)
        self.every, self.smoothing = every, smoothing
        self._n_batches = 0
        self._signal = self._step_noise = 0.0

    def _init_callback(self) -> None:
        if not isinstance(self.model, PolicyGradient):
            raise ValueError(f"{type(self).__name__} needs Reinforce or ActorCritic; got {type(self.model).__name__}.")

    def _on_step(self) -> bool:
        return True

    def _on_rollout_end(self) -> None:
        model = self.model
        assert isinstance(model, PolicyGradient)
        estimate = model.rollout_buffer.get_estimate()
        batch = estimate.batch
        self._n_batches += 1
        if self._n_batches % self.every or len(batch) < 2:
            return
        is_episodic = model.uses_whole_episodes
        group_size = getattr(model, "group_size", None) or 1
        if is_episodic and batch.n_episodes > 1:
            group_indices = compute_group_indices(batch, group_size if batch.n_episodes > group_size else 1)
        else:
            group_indices = _assign_segments(batch, model.n_envs)
        scaled = model.compute_scaled_weights(estimate)
        weights = np.array([estimate.step_weights, scaled.weights / scaled.divisor])
        with limit_blas_threads():
            gradients = sum_weighted_gradients(
                copy_network(model, in_standard_units=True), batch, weights, group_indices
            )
        raw_noise, noise = len(gradients) * gradients.var(axis=0, ddof=1).sum(axis=1)
        # The signal estimate of one batch is noisy and often negative, so smooth both terms before dividing.
        self._signal = self.smoothing * self._signal + np.square(gradients[:, 1].sum(axis=0)).sum() - noise
        self._step_noise = self.smoothing * self._step_noise + noise * len(batch)

        self.logger.record("gradient/variance", raw_noise / (batch.n_episodes if is_episodic else len(batch)))
        if self._step_noise > 0:
            self.logger.record("gradient/snr", max(self._signal, 0.0) * len(batch) / self._step_noise)
        if self._signal > 0:
            self.logger.record("gradient/suggested_batch_steps", self._step_noise / self._signal)


def _assign_segments(batch: Batch, n_envs: int) -> np.ndarray:
    """Return each step's segment index, (n,), after concatenating the envs' steps and splitting them evenly."""
    ranks = np.argsort(np.argsort(batch.rows % n_envs, kind="stable"))
    return ranks * min(_SEGMENT_COUNT, len(batch)) // len(batch)
