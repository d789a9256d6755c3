"""The points in a batch from which a recurrent policy can be evaluated."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from sb3_pg.rollouts.rollout import SEGMENT_LENGTH, Rollout


@dataclass(frozen=True, eq=False)
class Segments:
    """Divides a batch's n steps into S runs of consecutive steps, each with the hidden state that preceded it.

    The policy gradient passes through whole episodes. The critic and the Fisher matrix need only a sample of steps,
    and segments give them a varied one whose cost does not depend on the episodes' lengths (Kapturowski et al., 2019).
    """

    #: (n,): each step's segment, in ascending order.
    indices: np.ndarray
    #: (S, 2 or 4, layers, hidden size)
    hidden_states: np.ndarray

    @classmethod
    def from_rollout(cls, rollout: Rollout, rows: np.ndarray) -> Self:
        """:param rows: the flat indices of the valid steps, sorted by episode"""
        assert rollout.hidden_states is not None
        valid, starts = rollout.valid_steps, rollout.episode_starts
        if (valid[1:] & ~valid[:-1] & ~starts[1:]).any():
            raise ValueError("A recurrent policy needs every earlier step of an episode, but `counted` omits one.")
        times, env_indices = np.divmod(rows, valid.shape[1])
        is_first = starts.take(rows) | (times % SEGMENT_LENGTH == 0)
        hidden_states = rollout.hidden_states[times[is_first] // SEGMENT_LENGTH, env_indices[is_first]]
        hidden_states[starts.take(rows[is_first])] = 0
        return cls(is_first.cumsum() - 1, hidden_states)

    @classmethod
    def concatenate(cls, parts: Sequence[Self]) -> Self:
        offsets = np.cumsum([0, *(len(part.hidden_states) for part in parts[:-1])])
        indices = [part.indices + offset for part, offset in zip(parts, offsets, strict=True)]
        return cls(np.concatenate(indices), np.concatenate([part.hidden_states for part in parts]))

    def get_states(self, first_steps: np.ndarray) -> np.ndarray:
        """The hidden states before these steps, each of which starts a segment."""
        return self.hidden_states[self.indices[first_steps]]

    def sample_steps(self, step_count: int, rng: np.random.Generator) -> np.ndarray:
        """The steps of randomly chosen segments, as few as have ``step_count`` steps."""
        lengths = np.bincount(self.indices)
        order = rng.permutation(len(lengths))
        return select_runs(self.indices, order[: lengths[order].cumsum().searchsorted(step_count) + 1])[0]


def select_runs(labels: np.ndarray, selected_labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The positions in the sorted ``labels`` of each selected label in turn, and how many each one has."""
    ends = labels.searchsorted(selected_labels, "right")
    lengths = ends - labels.searchsorted(selected_labels)
    return np.arange(lengths.sum()) + np.repeat(ends - lengths.cumsum(), lengths), lengths
