"""Running an LSTM over many sequences of different lengths, in a few padded calls."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch as th
from torch import nn

#: h and c of the actor's LSTM, then in training those of the critic's. Each has shape (layers, n, hidden size).
type HiddenState = tuple[np.ndarray, ...] | None

_MIN_PADDED_STEPS = 512  # padding up to this size costs less than another call


@dataclass(frozen=True, eq=False)
class Sequences:
    """What a recurrent network takes in place of observations: S sequences of consecutive steps, end to end."""

    #: (n, ...): observations, or features of them.
    values: Any
    #: (S,), with sum n.
    lengths: np.ndarray
    #: (S, 2 or 4, layers, hidden size): the ``HiddenState`` before each sequence.
    initial_states: np.ndarray


def stack_hidden_state(hidden_state: tuple[np.ndarray, ...]) -> np.ndarray:
    """A ``HiddenState`` as one array of shape (n, 2 or 4, layers, hidden size)."""
    return np.stack(hidden_state).transpose(2, 0, 1, 3)


def run_lstm(lstm: nn.LSTM, features: th.Tensor, lengths: np.ndarray, initial_states: np.ndarray) -> th.Tensor:
    """The outputs (n, hidden size) for ``features`` (n, d), from ``initial_states`` (S, 2, layers, hidden size).

    Torch's packed sequences would need no padding, but on the CPU they miss the fused kernel.
    """
    starts, outputs, step_indices = lengths.cumsum() - lengths, [], []
    for members in _group_by_length(lengths):
        times = np.arange(_round_length(int(lengths[members[0]])))[:, None]
        is_valid = times < lengths[members]
        indices = (starts[members] + times) * is_valid  # padding follows a sequence, so any value will do
        h, c = th.as_tensor(initial_states[members].transpose(1, 2, 0, 3).copy()).to(features)
        outputs.append(_call_lstm(lstm, features[indices], (h, c))[th.as_tensor(is_valid)])
        step_indices.append(indices[is_valid])
    return th.cat(outputs)[np.concatenate(step_indices).argsort()]


def _group_by_length(lengths: np.ndarray) -> Iterator[np.ndarray]:
    """The sequences of each call, longest first. In a large call their mean length is at least half the maximum."""
    order = np.argsort(-lengths, kind="stable")
    while len(order):
        padded_counts = lengths[order[0]] * np.arange(1, len(order) + 1)
        count = np.count_nonzero(padded_counts <= np.maximum(2 * lengths[order].cumsum(), _MIN_PADDED_STEPS))
        yield order[:count]
        order = order[count:]


def _round_length(length: int) -> int:
    """``length`` rounded up to three significant bits. oneDNN compiles a kernel for each new shape, in about 2 ms."""
    unit = 1 << max(length.bit_length() - 3, 0)
    return -(-length // unit) * unit


def _call_lstm(lstm: nn.LSTM, inputs: th.Tensor, state: tuple[th.Tensor, th.Tensor]) -> th.Tensor:
    """cuDNN has a backward pass only in training mode, which equals evaluation mode once dropout is off."""
    settings = lstm.training, lstm.dropout
    lstm.training, lstm.dropout = True, 0.0
    try:
        return lstm(inputs, state)[0]
    finally:
        lstm.training, lstm.dropout = settings
