"""All support for ``VecNormalize``.

By default it updates its statistics on every step, so the policy drifts within an episode and episodes depend on
each other. It also rescales and clips rewards, which changes the objective. Both bias the gradient. A rollout is
therefore collected with fixed statistics and raw rewards, and its observations enter the statistics after the update.
"""

import copy
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from itertools import takewhile
from typing import Any, Self

import numpy as np
from stable_baselines3.common.running_mean_std import RunningMeanStd
from stable_baselines3.common.vec_env import (
    VecCheckNan,
    VecEnv,
    VecMonitor,
    VecNormalize,
    VecTransposeImage,
    VecVideoRecorder,
    unwrap_vec_normalize,
)

from sb3_pg.envs.spaces import Observation, get_leaves
from sb3_pg.envs.vec_env import get_layers

#: Observation statistics by Dict key. The key of a plain observation is "".
type NormalizerStatistics = dict[str, RunningMeanStd]

_MAX_PENDING_VALUES = 2**18
# They leave normalized values unchanged: SB3 does not treat a normalized image as an image.
_NEUTRAL_WRAPPERS = VecCheckNan, VecMonitor, VecTransposeImage, VecVideoRecorder
MISSING_STATISTICS_MESSAGE = (
    "The model was trained under VecNormalize and requires its statistics: pass env=VecNormalize.load(path, vec_env)."
)


def find_observation_normalizer(env: VecEnv | None) -> VecNormalize | None:
    """The ``VecNormalize`` among the wrappers of ``env``, if it normalizes observations."""
    normalizer = None if env is None else unwrap_vec_normalize(env)
    return normalizer if normalizer is not None and normalizer.norm_obs else None


def find_later_transforms(env: VecEnv) -> list[VecEnv]:
    """The wrappers that may change the observations after a ``VecNormalize`` has normalized them."""
    if (normalizer := find_observation_normalizer(env)) is None:
        return []
    outer_layers = takewhile(lambda layer: layer is not normalizer, get_layers(env))
    return [layer for layer in outer_layers if not isinstance(layer, _NEUTRAL_WRAPPERS)]


def require_normalizer(env: VecEnv) -> None:
    """Raise unless ``env`` normalizes observations. For a model that was trained on normalized observations."""
    if find_observation_normalizer(env) is None:
        raise ValueError(MISSING_STATISTICS_MESSAGE)


@dataclass(frozen=True)
class NormalizerSnapshot:
    """How a ``VecNormalize`` transforms observations, in builtins and NumPy arrays, to be saved with a model."""

    #: The ``mean``, ``var`` and ``count`` of each member of ``NormalizerStatistics``.
    moments: dict[str, dict[str, Any]]
    clip_obs: float
    epsilon: float
    #: Whether the policy receives its output unchanged by any further wrapper.
    is_last_transform: bool

    @classmethod
    def from_env(cls, env: VecEnv | None) -> Self | None:
        """The snapshot of the normalizer of ``env``, or None if it does not normalize observations."""
        if env is None or (normalizer := find_observation_normalizer(env)) is None:
            return None
        return cls(
            {key: vars(rms) for key, rms in _copy_statistics(normalizer).items()},
            normalizer.clip_obs,
            normalizer.epsilon,
            not find_later_transforms(env),
        )

    def normalize_observations(self, observations: Any) -> Any:
        """What ``VecNormalize.normalize_obs`` returns, for one raw observation or a batch."""
        by_key = dict(_index_by_key(observations))
        for key, moments in self.moments.items():
            scaled = (by_key[key] - moments["mean"]) / np.sqrt(moments["var"] + self.epsilon)
            by_key[key] = scaled.clip(-self.clip_obs, self.clip_obs).astype(np.float32)
        return by_key if isinstance(observations, dict) else by_key[""]

    def copy_to(self, normalizer: Any) -> None:
        """Make a ``VecNormalize`` transform observations in the same way."""
        statistics = {key: RunningMeanStd() for key in self.moments}
        for key, rms in statistics.items():
            vars(rms).update(copy.deepcopy(self.moments[key]))
        if isinstance(normalizer.obs_rms, dict):
            normalizer.obs_rms, normalizer.norm_obs_keys = statistics, list(statistics)
        else:
            normalizer.obs_rms = statistics[""]
        normalizer.clip_obs, normalizer.epsilon = self.clip_obs, self.epsilon


def restore_normalization(env: VecEnv, snapshot: NormalizerSnapshot | None) -> bool:
    """Prepare ``env`` for a model that was trained on normalized observations. A new normalizer gets ``snapshot``.

    Returns True if ``env`` has raw observations, which the model must then normalize itself.

    :param snapshot: None for a model of format version 1, which does not contain its statistics
    """
    normalizer = find_observation_normalizer(env)
    if normalizer is not None and not _is_new(normalizer):
        return False
    if snapshot is None or (normalizer is None and not snapshot.is_last_transform):
        raise ValueError(MISSING_STATISTICS_MESSAGE)
    if normalizer is not None:
        snapshot.copy_to(normalizer)
        return False
    warnings.warn(
        "The model was trained under VecNormalize, but env has raw observations. predict now takes raw observations "
        "and applies the model's statistics. To train further, pass env=VecNormalize(vec_env).",
        stacklevel=4,
    )
    return True


def _is_new(normalizer: VecNormalize) -> bool:
    """Whether its statistics are the initial ones, or come from a single reset."""
    return all(
        int(rms.count) == normalizer.num_envs or (rms.count < 1 and not rms.mean.any() and (rms.var == 1).all())
        for rms in _index_by_key(normalizer.obs_rms).values()
    )


def freeze_normalizer[T](method: Callable[..., T], env: VecEnv) -> Callable[..., T]:
    """``method``, which steps or resets ``env``, run with fixed statistics and raw rewards.

    The flags are restored between calls, so a callback that saves the normalizer saves the user's settings.
    """
    normalizer = unwrap_vec_normalize(env)
    if normalizer is None:
        return method

    def call(*args: Any) -> T:
        flags = normalizer.training, normalizer.norm_reward
        try:
            normalizer.training = normalizer.norm_reward = False
            return method(*args)
        finally:
            normalizer.training, normalizer.norm_reward = flags

    return call


class PendingStatistics:
    """A copy of a normalizer's statistics that accumulates raw observations while the original stays fixed."""

    def __init__(self, normalizer: VecNormalize) -> None:
        self._normalizer = normalizer
        self._initial_statistics = _copy_statistics(normalizer)
        self._statistics = _copy_statistics(normalizer)
        self._pending_observations: dict[str, list[np.ndarray]] = {key: [] for key in self._statistics}

    def add_observations(self, observations: Observation, rows: np.ndarray | slice) -> None:
        """Add the selected ``rows`` of raw ``observations`` (n, ...)."""
        by_key = _index_by_key(observations)
        for key, pending in self._pending_observations.items():
            pending.append(by_key[key][rows])
            if len(pending) * pending[-1].size > _MAX_PENDING_VALUES:
                self._flush_observations(key)

    def compute_statistics(self) -> NormalizerStatistics:
        for key in self._statistics:
            self._flush_observations(key)
        return self._statistics

    def restore_normalizer(self) -> None:
        """Undo any update of the original, such as by a callback that stepped the env."""
        assign_statistics(self._normalizer, self._initial_statistics)

    def _flush_observations(self, key: str) -> None:
        pending = self._pending_observations[key]
        if any(map(len, pending)):
            self._statistics[key].update(np.concatenate(pending, dtype=np.float64))
        pending.clear()


def assign_statistics(env: VecEnv, statistics: NormalizerStatistics) -> None:
    """Overwrite the observation statistics of ``env`` in place, since evaluation envs may share them."""
    if (normalizer := find_observation_normalizer(env)) is not None:
        for key, rms in _index_by_key(normalizer.obs_rms).items():
            vars(rms).update(vars(statistics[key]))


def normalize_demonstrations(observations: Observation, normalizer: VecNormalize) -> Observation:
    """Normalize raw ``observations`` (n, ...). A normalizer in training mode first adds them to its statistics."""
    for leaf, space in zip(get_leaves(observations), get_leaves(normalizer.observation_space), strict=True):
        if leaf.shape[1:] != space.shape:
            raise ValueError(
                f"A wrapper outside VecNormalize changes the observation shape from {space.shape} to "
                f"{leaf.shape[1:]}, so pretrain cannot normalize it. Make VecNormalize the outermost wrapper."
            )
    if normalizer.training:
        pending = PendingStatistics(normalizer)
        row_count = max(1, _MAX_PENDING_VALUES // max(leaf[0].size for leaf in get_leaves(observations)))
        for start in range(0, len(get_leaves(observations)[0]), row_count):
            pending.add_observations(observations, slice(start, start + row_count))
        assign_statistics(normalizer, pending.compute_statistics())
    return normalizer.normalize_obs(observations)


def copy_normalization(source: VecEnv | None, target: VecEnv) -> VecEnv:
    """``target``, normalizing observations with a copy of the statistics of ``source`` if that has any."""
    original = None if source is None else unwrap_vec_normalize(source)
    if original is None:
        return target
    normalizer = unwrap_vec_normalize(target)
    if normalizer is None:
        normalizer = copy.deepcopy(original)  # VecNormalize excludes its env from copies
        normalizer.set_venv(target)
        return normalizer
    for name in ("obs_rms", "norm_obs", "norm_obs_keys", "clip_obs", "epsilon"):
        setattr(normalizer, name, copy.deepcopy(vars(original).get(name)))
    return target


def get_raw_observations(normalizer: VecNormalize) -> Any:
    """The env's latest observations before normalization and clipping."""
    return normalizer.old_obs


def _copy_statistics(normalizer: VecNormalize) -> NormalizerStatistics:
    return {key: rms.copy() for key, rms in _index_by_key(normalizer.obs_rms).items()}


def _index_by_key(value: Any) -> dict[str, Any]:
    return value if isinstance(value, dict) else {"": value}
