"""The result of collection."""

from dataclasses import dataclass

import numpy as np
from gymnasium import spaces

from sb3_pg.envs.normalization import NormalizerStatistics
from sb3_pg.envs.spaces import Observation

SEGMENT_LENGTH = 16


@dataclass(frozen=True, eq=False)
class Rollout:
    """T steps of each env, and nothing derived from them. Arrays have shape (T, n_envs, ...) unless noted."""

    observation_space: spaces.Space
    action_space: spaces.Space
    observations: Observation
    #: The policy's samples, before clipping.
    actions: np.ndarray
    #: None for an env without masks.
    action_masks: np.ndarray | None
    rewards: np.ndarray
    episode_starts: np.ndarray
    #: The step ended its episode, by termination or truncation.
    dones: np.ndarray
    #: The step belongs to the batch. The others only kept the envs in lockstep, and are discarded.
    valid_steps: np.ndarray
    #: (n_envs,): the number of steps that each env's episode had before row 0.
    initial_times: np.ndarray
    #: (n_envs, ...): the observations that follow the last row.
    last_observations: Observation
    #: {(row, env index): terminal observation} for each truncated episode.
    terminal_observations: dict[tuple[int, int], Observation]
    #: The statistics that the env's ``VecNormalize`` should have after the update, if it is in training mode.
    normalizer_statistics: NormalizerStatistics | None = None
    #: (⌈T / SEGMENT_LENGTH⌉, n_envs, 2 or 4, layers, hidden size): a recurrent policy's ``HiddenState`` before row 0,
    #: and before every ``SEGMENT_LENGTH``-th row after it.
    hidden_states: np.ndarray | None = None
    #: The entries that are no step at all: they extend the columns of workers that finished before the last row.
    padding_count: int = 0
