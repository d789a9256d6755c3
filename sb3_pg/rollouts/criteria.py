"""Stopping criteria: when a rollout is complete, and which of its steps are valid."""

import math
import warnings
from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Protocol

import numpy as np
from gymnasium import spaces

from sb3_pg.envs.spaces import get_leaves

_MAX_EPISODE_STEPS, _MIN_EPISODE_STEP_LIMIT, _MAX_EPISODE_BYTES = 100_000, 1000, 2**30
_MAX_CONSECUTIVE_INTERRUPTIONS = 3
_MAX_GROUP_SEED = 2**30  # some envs take signed 32-bit seeds, and each group adds its index


class StoppingCriterion(Protocol):
    """Tells the collector when to stop. An instance serves one rollout."""

    #: Whether the rollout consists of complete episodes.
    whole_episodes: bool
    #: A lower bound on the number of rows, which the storage allocates at once.
    min_row_count: int
    #: (n_envs,): the envs whose next step is valid.
    valid_steps: np.ndarray

    def start_rollout(self, episode_step_counts: np.ndarray) -> None:
        """Collection begins. ``episode_step_counts`` (n_envs,) is as in ``CollectorState``."""

    def record_episode_starts(self, starts: np.ndarray, row: int) -> None:
        """The envs flagged in ``starts`` begin an episode at ``row``."""

    def record_episode_ends(self, dones: np.ndarray) -> None:
        """The envs flagged in ``dones`` have ended their episodes."""

    def record_interruption(self, row: int) -> None:
        """A callback has reset or stepped the envs before ``row``, so no running episode continues."""

    def pop_reset_seed(self) -> int | None:
        """The seed with which the collector must reset all envs before their next step, or None to continue."""

    def is_complete(self, row_count: int) -> bool:
        """Whether to stop after ``row_count`` steps of each env."""

    def split_among_workers(self, env_counts: Sequence[int]) -> list[StoppingCriterion]:
        """One criterion for each worker, which has that many of the envs. Together they collect the same batch."""


class StepCountCriterion:
    """``step_count`` steps of every env. Episodes continue from one rollout to the next."""

    whole_episodes = False

    def __init__(self, step_count: int) -> None:
        self.min_row_count = step_count

    def start_rollout(self, episode_step_counts: np.ndarray) -> None:
        self.valid_steps = episode_step_counts >= 0
        if not self.valid_steps.any():  # one row would hold only autoreset steps
            self.min_row_count = max(self.min_row_count, 2)

    def record_episode_starts(self, starts: np.ndarray, row: int) -> None:
        self.valid_steps |= starts

    def record_episode_ends(self, dones: np.ndarray) -> None:
        self.valid_steps &= ~dones

    def record_interruption(self, row: int) -> None:
        self.valid_steps[:] = False

    def pop_reset_seed(self) -> int | None:
        return None

    def is_complete(self, row_count: int) -> bool:
        return row_count >= self.min_row_count

    def split_among_workers(self, env_counts: Sequence[int]) -> list[StoppingCriterion]:
        return [StepCountCriterion(self.min_row_count) for _ in env_counts]


class EpisodeCountCriterion:
    """The first ``episode_count`` episodes to start, each to its end.

    Whether an episode is valid is determined before its first action, so valid episodes are independent samples.
    Taking the first to *finish*, or those that fit in a budget of steps, would favour short ones.
    """

    whole_episodes = True
    min_row_count = 1

    def __init__(self, episode_count: int, max_episode_length: int) -> None:
        self._unstarted_count = self._unfinished_count = episode_count
        self._max_episode_length = self._next_check_row = max_episode_length
        self._interruption_count, self._unfinished_count_at_interruption = 0, episode_count

    def split_into_groups(self, group_size: int, rng: np.random.Generator) -> GroupCriterion:
        """The criterion for as many episodes, in groups with new seeds from ``rng``."""
        seed = int(rng.integers(_MAX_GROUP_SEED))
        return GroupCriterion(self._unfinished_count // group_size, group_size, self._max_episode_length, seed)

    def start_rollout(self, episode_step_counts: np.ndarray) -> None:
        self._start_rows = np.zeros_like(episode_step_counts)
        self.valid_steps = np.zeros(len(episode_step_counts), dtype=bool)
        self._is_waiting = episode_step_counts > 0  # for the end of an episode that began before the rollout
        self.record_episode_starts(episode_step_counts == 0, 0)

    def record_episode_starts(self, starts: np.ndarray, row: int) -> None:
        env_indices = starts.nonzero()[0][: self._unstarted_count]
        self.valid_steps[env_indices] = True
        self._start_rows[env_indices] = row
        self._unstarted_count -= len(env_indices)

    def record_episode_ends(self, dones: np.ndarray) -> None:
        self._unfinished_count -= int(np.count_nonzero(self.valid_steps & dones))
        continues = ~dones
        self.valid_steps &= continues
        self._is_waiting &= continues

    def record_interruption(self, row: int) -> None:
        if self._unfinished_count < self._unfinished_count_at_interruption:
            self._interruption_count, self._unfinished_count_at_interruption = 0, self._unfinished_count
        else:
            self._interruption_count += 1
        if self._interruption_count == _MAX_CONSECUTIVE_INTERRUPTIONS:
            raise ValueError(
                f"A callback reset or stepped the training env {self._interruption_count} times before any episode "
                "could end. Give the callback a separate env."
            )
        if (self.valid_steps & (self._start_rows < row)).any():
            warnings.warn(
                "A callback reset or stepped the training env, so the running episodes were discarded, which favours "
                "short episodes. Give the callback a separate env.",
                stacklevel=1,
            )
        self._unstarted_count = self._unfinished_count
        self.valid_steps[:], self._is_waiting[:], self._start_rows[:] = False, True, row

    def pop_reset_seed(self) -> int | None:
        return None

    def is_complete(self, row_count: int) -> bool:
        if row_count >= self._next_check_row:
            self._check_episode_lengths(row_count)
        return not self._unfinished_count

    def split_among_workers(self, env_counts: Sequence[int]) -> list[StoppingCriterion]:
        shares = split_range(self._unfinished_count, env_counts)
        return [EpisodeCountCriterion(len(episodes), self._max_episode_length) for episodes in shares]

    def _check_episode_lengths(self, row_count: int) -> None:
        is_needed = self.valid_steps | self._is_waiting if self._unstarted_count else self.valid_steps
        lengths = (row_count - self._start_rows) * is_needed
        if lengths.max() >= self._max_episode_length:
            raise ValueError(
                f"Env {lengths.argmax()} reached max_episode_length={self._max_episode_length} without termination "
                "or truncation. Wrap it in gym.wrappers.TimeLimit, use ActorCritic with n_steps, or raise "
                "max_episode_length."
            )
        self._next_check_row = row_count + self._max_episode_length - int(lengths.max())


class GroupCriterion(EpisodeCountCriterion):
    """``group_count`` groups of ``group_size`` episodes. Those of group g start from ``reset(seed=seed + g)``.

    A ``VecEnv`` can only be seeded as a whole, with consecutive seeds. Each env therefore runs its own group, one
    episode in each round, and all envs are seeded and reset between rounds.
    """

    def __init__(self, group_count: int, group_size: int, max_episode_length: int, seed: int) -> None:
        super().__init__(group_count * group_size, max_episode_length)
        self.group_count, self.group_size, self.seed = group_count, group_size, seed
        self._round_index = self._first_group_index = 0
        self._needs_reset = True

    def start_rollout(self, episode_step_counts: np.ndarray) -> None:
        #: The envs that have yet to finish their episode of this round.
        self._is_pending = np.arange(len(episode_step_counts)) < self.group_count
        super().start_rollout(episode_step_counts)

    def record_episode_starts(self, starts: np.ndarray, row: int) -> None:
        if not self._needs_reset:
            super().record_episode_starts(starts & self._is_pending, row)

    def record_episode_ends(self, dones: np.ndarray) -> None:
        self._is_pending &= ~(dones & self.valid_steps)
        super().record_episode_ends(dones)
        if self._unfinished_count and not self._is_pending.any():
            n_envs, self._needs_reset = len(dones), True
            self._round_index += 1
            self._first_group_index = self._round_index // self.group_size * n_envs
            self._is_pending = self._first_group_index + np.arange(n_envs) < self.group_count

    def record_interruption(self, row: int) -> None:
        super().record_interruption(row)
        self._needs_reset = True

    def pop_reset_seed(self) -> int | None:
        needs_reset, self._needs_reset = self._needs_reset, False
        return self.seed + self._first_group_index if needs_reset else None

    def split_among_workers(self, env_counts: Sequence[int]) -> list[StoppingCriterion]:
        return [
            GroupCriterion(len(groups), self.group_size, self._max_episode_length, self.seed + groups.start)
            for groups in split_range(self.group_count, env_counts)
        ]


def split_range(count: int, weights: Sequence[int]) -> list[range]:
    """``range(count)`` as consecutive ranges, whose lengths are proportional to ``weights`` up to rounding."""
    bounds = (math.ceil(count * weight / sum(weights)) for weight in accumulate(weights, initial=0))
    return [range(start, stop) for start, stop in pairwise(bounds)]


def compute_max_episode_length(observation_space: spaces.Space, n_envs: int) -> int:
    """The default limit on an episode's length, which is lower where the observations would exceed 1 GiB."""
    step_bytes = 64 + sum(math.prod(leaf.shape) * leaf.dtype.itemsize for leaf in get_leaves(observation_space))
    return min(_MAX_EPISODE_STEPS, max(_MAX_EPISODE_BYTES // (step_bytes * n_envs), _MIN_EPISODE_STEP_LIMIT))
