"""Passes over a batch that reuse what a CNN computed while acting."""

from collections.abc import Iterator

import numpy as np
import torch as th

from sb3_pg.estimators.batch import Batch, Chunk
from sb3_pg.policies.network import Network

_ACCELERATOR_CHUNK_FACTOR = 16  # small chunks suit a CPU's caches, but leave a GPU idle


def iterate_device_chunks(network: Network, batch: Batch) -> Iterator[tuple[Chunk, np.ndarray | None]]:
    """Chunks of a size that suits the device, each with its rows in ``network.activation_cache``, or with None."""
    cache = network.activation_cache
    row_count = 0 if cache is None else cache.count_valid_rows(network.policy, batch.stored_observations)
    factor = 1 if network.device.type == "cpu" else _ACCELERATOR_CHUNK_FACTOR
    for chunk in batch.iterate_chunks(factor * batch.chunk_size):
        rows = batch.rows[chunk.indices]
        yield chunk, rows if rows[-1] < row_count else None


@th.no_grad()
def compute_shared_features(network: Network, batch: Batch) -> th.Tensor:
    """(n, features_dim): the output of the features extractor that the actor and the critic share."""
    cache = network.activation_cache
    return th.cat(
        [
            network.compute_critic_inputs(chunk.inputs.observations)
            if cache is None or rows is None
            else cache.get_features(rows)
            for chunk, rows in iterate_device_chunks(network, batch)
        ]
    )
