"""The score ψ_t = ∇ log π(a_t|s_t) of each step. An update needs only their weighted sum, and does not use this."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch as th
from torch import nn
from torch.func import functional_call, grad, vmap
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode

from sb3_pg.envs.spaces import map_leaves
from sb3_pg.estimators.batch import Batch, Indices
from sb3_pg.policies.network import Inputs, Network

_MAX_BLOCK_VALUES = 2**22
_PROJECTION_COUNT, _PROJECTION_LENGTH = 8, 0.1


class _LogProbability(nn.Module):
    """``Network.compute_log_probs`` of a single step as a module, which ``functional_call`` requires."""

    def __init__(self, network: Network) -> None:
        super().__init__()
        self.policy = network.policy
        self._network = network

    def forward(self, observation: Any, action: th.Tensor, mask: th.Tensor | None) -> th.Tensor:
        inputs = Inputs(
            map_leaves(lambda leaf: leaf[None], observation), action[None], mask if mask is None else mask[None]
        )
        return self._network.compute_log_probs(inputs)[0][0]


class _UncheckedOneHot(TorchFunctionMode):
    """torch's ``one_hot``, which SB3 applies to discrete observations, has range checks that ``vmap`` cannot run."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is nn.functional.one_hot and kwargs:
            return (args[0][..., None] == th.arange(kwargs["num_classes"], device=args[0].device)).long()
        return func(*args, **(kwargs or {}))


def iterate_per_step_gradients(network: Network, batch: Batch) -> Iterator[tuple[Indices, th.Tensor]]:
    """Blocks of steps: their indices, and their gradients (steps, P) for the actor's P parameter values."""
    module = _LogProbability(network)
    actor_parameters = network.partition_parameters(batch.example_inputs).actor
    parameters = [parameter.detach() for parameter in actor_parameters]
    index_by_id = {id(parameter): index for index, parameter in enumerate(actor_parameters)}
    # SB3 registers a shared extractor under three names. Given more than one, torch never restores its parameters.
    parameter_indices = {
        name: index_by_id[id(parameter)]
        for prefix, submodule in module.named_modules()
        for name, parameter in submodule.named_parameters(prefix, recurse=False)
        if id(parameter) in index_by_id
    }

    def compute_log_prob(values: list[th.Tensor], *step: Any) -> th.Tensor:
        named_values = {name: values[index] for name, index in parameter_indices.items()}
        return functional_call(module, named_values, step, tie_weights=False)

    compute_gradients = vmap(grad(compute_log_prob), in_dims=(None, 0, 0, None if batch.action_masks is None else 0))
    for chunk in batch.iterate_chunks(max(1, _MAX_BLOCK_VALUES // sum(map(th.numel, parameters)))):
        # The fused attention kernels have no batching rule.
        with th.no_grad(), network.configure_torch_runtime(), _UncheckedOneHot(), sdpa_kernel(SDPBackend.MATH):
            gradients = compute_gradients(parameters, *network.convert_inputs(chunk.inputs))
        yield chunk.indices, th.cat([gradient.flatten(1) for gradient in gradients], dim=1)


def iterate_gradient_sketches(network: Network, batch: Batch) -> Iterator[tuple[Indices, th.Tensor]]:
    """As ``iterate_per_step_gradients``, but vectors whose inner products are only proportional, in expectation.

    A recurrent policy's ψ_t needs a backward pass through the episode so far, so all of them take quadratic time.
    Their projections on a fixed random direction take one forward pass, as a finite difference.
    """
    if not network.is_recurrent:
        yield from iterate_per_step_gradients(network, batch)
        return
    parameters = network.partition_parameters(batch.example_inputs).actor
    size = sum(map(th.numel, parameters))
    directions = np.random.default_rng(0).normal(0, _PROJECTION_LENGTH / math.sqrt(size), (_PROJECTION_COUNT, size))
    for chunk in batch.iterate_chunks():
        with th.no_grad(), network.configure_torch_runtime():
            inputs, differences = network.convert_inputs(chunk.inputs), []
            log_probs = network.compute_log_probs(inputs)[0]
            for direction in network.convert_to_tensor(directions.astype(np.float32)):
                with network.perturb_parameters(parameters, direction):
                    differences.append(network.compute_log_probs(inputs)[0] - log_probs)
        yield chunk.indices, th.stack(differences, dim=1)
