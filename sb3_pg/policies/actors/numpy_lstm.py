"""One step of torch's LSTM in NumPy."""

import numpy as np
from torch import nn


class NumpyLstm:
    """Computes on NumPy views of the weights, so it sees each update without copying."""

    def __init__(self, lstm: nn.LSTM) -> None:
        self._layers = [[weight.detach().numpy().T for weight in layer] for layer in lstm.all_weights]
        size = self._size = lstm.hidden_size
        self._gates = [np.s_[:, start : start + size] for start in range(0, 4 * size, size)]
        # sigmoid(z) = (tanh(z / 2) + 1) / 2, so one call of tanh serves the gates i, f, o and the candidate g.
        self._scale = np.repeat(np.array([0.5, 0.5, 1, 0.5], np.float32), size)[None]
        self._offset = 1 - self._scale

    def create_zero_state(self, count: int) -> tuple[np.ndarray, ...]:
        return tuple(np.zeros((2, len(self._layers), count, self._size), np.float32))

    def __call__(self, x: np.ndarray, h: np.ndarray, c: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """c' = f · c + i · g and h' = o · tanh(c'). ``x`` is (n, d), and the others (layers, n, hidden size)."""
        next_h, next_c = np.empty_like(h), np.empty_like(c)
        i, f, g, o = self._gates
        for layer, (input_weight, hidden_weight, *biases) in enumerate(self._layers):
            z = x.dot(input_weight)
            z += h[layer].dot(hidden_weight)
            for bias in biases:
                z += bias
            z *= self._scale
            z = np.tanh(z)
            z *= self._scale
            z += self._offset
            next_c[layer] = cell = z[f] * c[layer] + z[i] * z[g]
            next_h[layer] = x = z[o] * np.tanh(cell)
        return next_h, next_c
