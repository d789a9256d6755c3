"""The gradient Σ_t w_t ψ_t of each episode, for several sets of weights, in one pass over the gradients ψ_t."""

import itertools
from collections.abc import Iterator
from functools import cache

import numpy as np
import torch as th

from sb3_pg.estimators.batch import Batch
from sb3_pg.estimators.per_step_gradients import iterate_per_step_gradients
from sb3_pg.policies.network import Network

#: Longer gradients are sketched to this length. A prime, so that it shares no factor with a layer's width.
MAX_GRADIENT_SIZE = 16_381


def sum_weighted_gradients(
    network: Network, batch: Batch, weights: np.ndarray, group_indices: np.ndarray
) -> np.ndarray:
    """Σ_t w_t ψ_t over the steps of each group, of shape (groups, m, gradient_size).

    :param weights: (m, n), m sets of weights for the batch's n steps
    :param group_indices: (n,), the zero-based index of each step's group, such as its episode
    """
    parameters = network.partition_parameters(batch.example_inputs).actor
    if not parameters:
        raise ValueError("The policy has no trainable parameters, so it has no gradient to measure.")
    gradient_size = min(sum(parameter.numel() for parameter in parameters), MAX_GRADIENT_SIZE)
    sums = np.zeros((group_indices.max() + 1, len(weights), gradient_size))
    if network.is_recurrent:
        for group, method_index, gradient in _iterate_sequence_gradients(network, batch, weights, group_indices):
            sums[group, method_index] += _compute_count_sketch(gradient[None])[0].cpu().numpy()
        return sums
    for sample_indices, block in iterate_per_step_gradients(network, batch):
        step_gradients = _compute_count_sketch(block).cpu().numpy()
        block_weights = weights[:, sample_indices].astype(np.float32)
        for group in np.unique(group_indices[sample_indices]):
            group_mask = group_indices[sample_indices] == group
            sums[group] += block_weights[:, group_mask] @ step_gradients[group_mask]
    return sums


def _iterate_sequence_gradients(
    network: Network, batch: Batch, weights: np.ndarray, group_indices: np.ndarray
) -> Iterator[tuple[int, int, th.Tensor]]:
    """(group, set of weights, Σ_t w_t ψ_t) in each sequence. A backward pass for each ψ_t would take quadratic time."""
    parameters = network.partition_parameters(batch.example_inputs).actor
    with th.enable_grad(), network.configure_torch_runtime():
        for chunk in batch.iterate_chunks(1):
            log_probs, groups = network.compute_log_probs(chunk.inputs)[0], group_indices[chunk.indices]
            for group, index in itertools.product(np.unique(groups), range(len(weights))):
                step_weights = network.convert_to_tensor(weights[index, chunk.indices] * (groups == group)).float()
                gradients = th.autograd.grad(log_probs, parameters, step_weights, retain_graph=True)
                yield group, index, th.cat([gradient.flatten() for gradient in gradients])


def _compute_count_sketch(vectors: th.Tensor) -> th.Tensor:
    """Map (n, P) to (n, MAX_GRADIENT_SIZE): apply fixed random signs, then sum by column index modulo that size.

    The map is linear and preserves inner products in expectation. The error is about √(2 / MAX_GRADIENT_SIZE) = 1% of
    the product of the norms.
    """
    row_count, length = vectors.shape
    if length <= MAX_GRADIENT_SIZE:
        return vectors
    padded = th.nn.functional.pad(vectors * _get_random_signs(length, vectors.device), (0, -length % MAX_GRADIENT_SIZE))
    return padded.view(row_count, -1, MAX_GRADIENT_SIZE).sum(dim=1)


@cache
def _get_random_signs(length: int, device: th.device) -> th.Tensor:
    return th.as_tensor(np.random.default_rng(0).choice(np.array([-1, 1], np.float32), length), device=device)
