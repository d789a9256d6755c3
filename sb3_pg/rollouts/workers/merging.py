"""Joining the workers' results in the order of their envs."""

from collections.abc import Sequence
from dataclasses import fields
from itertools import accumulate
from typing import Any

import numpy as np
from stable_baselines3.common.running_mean_std import RunningMeanStd

from sb3_pg.envs.normalization import NormalizerStatistics
from sb3_pg.envs.spaces import map_leaves
from sb3_pg.rollouts.collector import CollectorState
from sb3_pg.rollouts.rollout import Rollout

#: The arrays of a ``Rollout`` that have shape (n_envs, ...) instead of (T, n_envs, ...).
_PER_ENV_FIELDS = ("initial_times", "last_observations")


def concatenate_envs(parts: Sequence[Any]) -> Any:
    """Join arrays of shape (envs of a worker, ...), or dicts of them. Parts that are None give None."""
    return None if parts[0] is None else map_leaves(lambda *leaves: np.concatenate(leaves), *parts)


def concatenate_columns(parts: Sequence[Any], env_counts: Sequence[int], padding: Any = None) -> Any:
    """Join arrays of shape (rows of a worker, envs of a worker, ...), or dicts of them, into (T, n_envs, ...).

    :param parts: None stands for no rows, and gives None if all are
    :param padding: for each part, the scalar or the row that extends it to T rows; by default 0
    """
    present = [part for part in parts if part is not None]
    if not present:
        return None
    if isinstance(present[0], dict):
        return {
            key: concatenate_columns(
                [part and part[key] for part in parts], env_counts, padding and [row[key] for row in padding]
            )
            for key in present[0]
        }
    longest = max(present, key=len)
    merged = np.zeros((len(longest), sum(env_counts), *longest.shape[2:]), longest.dtype)
    for index, columns in enumerate(np.split(merged, np.cumsum(env_counts[:-1], dtype=int), axis=1)):
        row_count = 0 if parts[index] is None else len(parts[index])
        if row_count:
            columns[:row_count] = parts[index]
        if padding is not None:
            row = padding[index]
            columns[row_count:] = row.reshape(columns.shape[1:]) if np.ndim(row) else row
    return merged


def merge_states(parts: Sequence[CollectorState]) -> dict[str, Any]:
    """The fields of ``CollectorState`` that describe the envs."""
    names = "observations", "dones", "episode_step_counts"
    hidden_states: list[Any] = [part.hidden_state for part in parts]
    hidden_state = hidden_states[0] and tuple(np.concatenate(each, axis=1) for each in zip(*hidden_states, strict=True))
    merged = {name: concatenate_envs([getattr(part, name) for part in parts]) for name in names}
    return merged | {"hidden_state": hidden_state}


def merge_rollouts(parts: Sequence[Rollout], initial_statistics: NormalizerStatistics | None) -> Rollout:
    """One rollout with the columns of all ``parts``. Shorter ones are padded with rows that are not valid.

    :param initial_statistics: those from which each part's ``normalizer_statistics`` started
    """
    env_counts = [len(part.initial_times) for part in parts]
    starts = list(accumulate(env_counts, initial=0))
    merged: dict[str, Any] = {
        "observation_space": parts[0].observation_space,
        "action_space": parts[0].action_space,
        "terminal_observations": {
            (row, start + index): observation
            for start, part in zip(starts, parts, strict=False)
            for (row, index), observation in part.terminal_observations.items()
        },
        "normalizer_statistics": None,
        "padding_count": max(len(part.dones) for part in parts) * starts[-1] - sum(part.dones.size for part in parts),
    }
    if initial_statistics is not None and parts[0].normalizer_statistics is not None:
        statistics: list[Any] = [part.normalizer_statistics for part in parts]
        merged["normalizer_statistics"] = {
            key: _merge_moments(initial, [each[key] for each in statistics])
            for key, initial in initial_statistics.items()
        }
    padding = {"observations": [part.last_observations for part in parts], "action_masks": [True] * len(parts)}
    for name in {each.name for each in fields(Rollout)} - merged.keys():
        values = [getattr(part, name) for part in parts]
        if name in _PER_ENV_FIELDS:
            merged[name] = concatenate_envs(values)
        else:
            merged[name] = concatenate_columns(values, env_counts, padding.get(name))
    return Rollout(**merged)


def _merge_moments(initial: RunningMeanStd, parts: Sequence[RunningMeanStd]) -> RunningMeanStd:
    """The moments of all samples, where each part holds the samples of ``initial`` and its own.

    Squares are taken about the merged mean, which avoids cancellation between large means.
    """
    merged, repeat_count = initial.copy(), (len(parts) - 1) * initial.count
    merged.count = sum(part.count for part in parts) - repeat_count
    shift = sum(part.count * (part.mean - initial.mean) for part in parts) / merged.count
    squares = sum(part.count * (part.var + (part.mean - initial.mean - shift) ** 2) for part in parts)
    merged.mean = initial.mean + shift
    merged.var = np.maximum((squares - repeat_count * (initial.var + shift**2)) / merged.count, 0)
    return merged
