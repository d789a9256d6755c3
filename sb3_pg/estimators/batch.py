"""The valid steps of a rollout, flattened."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any, Self

import numpy as np
from gymnasium import spaces

from sb3_pg.envs.spaces import Observation, format_actions, get_category_counts, get_leaves, map_leaves
from sb3_pg.estimators.returns import compute_episode_start_rows, compute_episode_times
from sb3_pg.estimators.segments import Segments, select_runs
from sb3_pg.policies.network import Inputs
from sb3_pg.policies.sequences import Sequences
from sb3_pg.policies.sets.spaces import count_items
from sb3_pg.rollouts.rollout import Rollout

_MIN_CHUNK_SIZE, _MAX_CHUNK_SIZE = 16, 2048
_MAX_CHUNK_VALUES = 2**21  # observation values or logits in one forward pass: 74 Atari frame stacks
_ITEM_ACTIVATIONS = 128  # the values that one item of a set counts as: attention layers hold far more than its features

type Indices = slice | np.ndarray


@dataclass(frozen=True, eq=False)
class Batch:
    """The n valid steps of one update, in the order in which they were taken. It holds data and no model.

    Baselines read ``observations``, ``returns``, ``times``, ``episodes`` and ``n_episodes``. For a recurrent policy the
    steps are sorted by episode.
    """

    observation_space: spaces.Space
    action_space: spaces.Space
    #: Every stored observation, valid or not, and the n rows of it that are valid. Images are never copied whole.
    stored_observations: Observation
    rows: np.ndarray
    #: (n,) or (n, action_dim): the policy's samples, before clipping.
    actions: np.ndarray
    #: (n, choices), or None without masks.
    action_masks: np.ndarray | None = None
    #: (n,): the return that weights each step, which is what a baseline should predict.
    returns: np.ndarray = field(default_factory=lambda: np.empty(0))
    #: (n,): each step's t within its episode.
    times: np.ndarray = field(default_factory=lambda: np.empty(0, dtype=int))
    #: (n,): each step's episode, numbered from 0 in order of starting.
    episodes: np.ndarray = field(default_factory=lambda: np.empty(0, dtype=int))
    n_episodes: int = 0
    #: True if ``returns`` is the whole episode's return, the same on all its steps.
    has_total_returns: bool = False
    #: The source of the steps, or None for demonstrations.
    rollout: Rollout | None = None
    #: None for a feedforward policy.
    segments: Segments | None = None

    @classmethod
    def from_rollout(cls, rollout: Rollout) -> Self:
        """The valid steps of ``rollout``, without ``returns``, which an ``Estimator`` adds."""
        valid, starts = rollout.valid_steps, rollout.episode_starts
        rows = np.flatnonzero(valid)
        sequence_starts = starts & valid
        sequence_starts[0] = valid[0]
        sequence_numbers = sequence_starts.cumsum().reshape(valid.shape) - 1
        episodes = np.take_along_axis(sequence_numbers, compute_episode_start_rows(starts), axis=0)
        segments = None
        if rollout.hidden_states is not None:
            rows = rows[episodes.take(rows).argsort(kind="stable")]
            segments = Segments.from_rollout(rollout, rows)
        return cls(
            rollout.observation_space,
            rollout.action_space,
            stored_observations=map_leaves(_flatten_rows, rollout.observations),
            rows=rows,
            actions=format_actions(_flatten_rows(rollout.actions)[rows], rollout.action_space),
            action_masks=None if rollout.action_masks is None else _flatten_rows(rollout.action_masks)[rows],
            times=compute_episode_times(starts, rollout.initial_times).take(rows),
            episodes=episodes.take(rows),
            n_episodes=int(sequence_numbers[-1, -1]) + 1,
            rollout=rollout,
            segments=segments,
        )

    @classmethod
    def concatenate(cls, batches: Sequence[Batch]) -> Batch:
        """The steps of all ``batches``, without their rollouts."""
        first = batches[0]
        if len(batches) == 1:
            return first
        observations = map_leaves(lambda *leaves: np.concatenate(leaves), *(batch.observations for batch in batches))
        has_masks = all(batch.action_masks is not None for batch in batches)
        names = ["actions", "returns", "times", *["action_masks"] * has_masks]
        arrays: dict[str, Any] = {name: np.concatenate([getattr(batch, name) for batch in batches]) for name in names}
        offsets = np.cumsum([0, *(batch.n_episodes for batch in batches)])
        arrays["episodes"] = np.concatenate([each.episodes + offsets[index] for index, each in enumerate(batches)])
        arrays["n_episodes"] = int(offsets[-1])
        if first.segments is not None:
            arrays["segments"] = Segments.concatenate([batch.segments for batch in batches if batch.segments])
        return cls(first.observation_space, first.action_space, observations, np.arange(len(arrays["times"])), **arrays)

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def observations(self) -> Observation:
        """(n, *shape), or a dict of such arrays."""
        return Chunk(self, slice(None)).observations

    @property
    def example_inputs(self) -> Inputs:
        """The first step."""
        return Chunk(self, slice(1)).inputs

    @property
    def chunk_size(self) -> int:
        """A number of steps for which one pass through the network needs a bounded amount of memory."""
        observation_size = sum(math.prod(leaf.shape[1:]) for leaf in get_leaves(self.stored_observations))
        item_values = _ITEM_ACTIVATIONS * count_items(self.observation_space, self.action_space)
        step_values = max(observation_size, sum(get_category_counts(self.action_space)), item_values, 1)
        return min(max(_MAX_CHUNK_VALUES // step_values, _MIN_CHUNK_SIZE), _MAX_CHUNK_SIZE)

    def iterate_chunks(self, step_count: int | None = None) -> Iterator[Chunk]:
        """All steps in order, ``step_count`` (by default ``chunk_size``) at a time, or more to complete a sequence."""
        bounds = Chunk(self, slice(None)).align_bounds([*range(0, len(self), step_count or self.chunk_size), len(self)])
        return (Chunk(self, slice(start, end)) for start, end in pairwise(bounds))

    def sample_inputs(self, step_count: int, rng: np.random.Generator, keeps_segments: bool = True) -> Chunk:
        """At most ``step_count`` steps, sampled without replacement. Segments are sampled until they have as many.

        :param keeps_segments: False samples single steps in any case, for layers that have no memory
        """
        if self.segments is not None and keeps_segments:
            return Chunk(self, self.segments.sample_steps(step_count, rng))
        return Chunk(self, rng.choice(len(self), min(step_count, len(self)), replace=False))

    def extend_episodes(self, episodes: np.ndarray, observations: Observation) -> Sequences:
        """For a recurrent policy: the observations of these ``episodes``, each followed by one of ``observations``."""
        assert self.segments is not None
        indices, lengths = select_runs(self.episodes, episodes)
        extended = map_leaves(
            lambda leaf, last: np.insert(leaf, lengths.cumsum(), last.reshape(-1, *leaf.shape[1:]), axis=0),
            Chunk(self, indices).observations,
            observations,
        )
        return Sequences(extended, lengths + 1, self.segments.get_states(indices[lengths.cumsum() - lengths]))

    def unflatten_values(self, values: np.ndarray) -> np.ndarray:
        """``values`` (n,) in the rollout's layout, (T, n_envs), with 0 for discarded steps."""
        assert self.rollout is not None
        array = np.zeros(self.rollout.valid_steps.shape, dtype=values.dtype)
        array.put(self.rows, values)
        return array


@dataclass(frozen=True, eq=False)
class Chunk:
    """Some steps of a batch. Observations are copied only when they are read."""

    batch: Batch
    #: Selects these steps from any of the batch's arrays of shape (n, ...).
    indices: Indices

    def __len__(self) -> int:
        return len(self.batch.rows[self.indices])

    @property
    def observations(self) -> Observation:
        rows = self.batch.rows[self.indices]
        return map_leaves(lambda leaf: leaf.take(rows, axis=0), self.batch.stored_observations)

    @property
    def inputs(self) -> Inputs:
        actions, masks = self.batch.actions[self.indices], self.batch.action_masks
        return Inputs(self.attach_sequences(self.observations), actions, None if masks is None else masks[self.indices])

    def attach_sequences(self, values: Any) -> Any:
        """``values`` (steps, ...) as the network takes them, which for a recurrent one is as ``Sequences``."""
        if self.batch.segments is None:
            return values
        bounds = self._find_sequence_bounds()
        return Sequences(values, np.diff(bounds), self.batch.segments.get_states(self._list_indices()[bounds[:-1]]))

    def split_evenly(self, chunk_count: int) -> list[Chunk]:
        """A sampled chunk as ``chunk_count`` minibatches, or as fewer if its sequences are longer than they are."""
        assert isinstance(self.indices, np.ndarray)
        bounds = self.align_bounds(np.cumsum([0, *map(len, np.array_split(self.indices, chunk_count))]).tolist())
        return [Chunk(self.batch, self.indices[start:end]) for start, end in pairwise(bounds)]

    def align_bounds(self, bounds: list[int]) -> list[int]:
        """Ascending positions in this chunk, each moved forward to where it splits no sequence."""
        if self.batch.segments is None:
            return bounds
        sequence_bounds = self._find_sequence_bounds()
        return np.unique(sequence_bounds[sequence_bounds.searchsorted(bounds)]).tolist()

    def _find_sequence_bounds(self) -> np.ndarray:
        """The position of each sequence's first step, and then the number of steps."""
        indices = self._list_indices()
        has_gap = (np.diff(indices) != 1) | (np.diff(self.batch.episodes[indices]) != 0)
        return np.flatnonzero([True, *has_gap.tolist(), True])

    def _list_indices(self) -> np.ndarray:
        return np.arange(*self.indices.indices(len(self.batch))) if isinstance(self.indices, slice) else self.indices


def _flatten_rows(array: np.ndarray) -> np.ndarray:
    """From (T, n_envs, ...) to (T · n_envs, ...)."""
    return array.reshape(-1, *array.shape[2:])
