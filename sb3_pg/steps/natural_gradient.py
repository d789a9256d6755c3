"""The natural gradient update (Kakade, 2001), with the step length and line search of TRPO (Schulman et al., 2015)."""

from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import torch as th
from torch.nn.utils import parameters_to_vector

from sb3_pg.envs.spaces import map_leaves
from sb3_pg.estimators.batch import Batch
from sb3_pg.policies.images.activation_cache import is_stock_cnn
from sb3_pg.policies.network import Inputs, Network, get_component_distributions
from sb3_pg.policies.sequences import Sequences
from sb3_pg.steps.base import UpdateBatch
from sb3_pg.steps.fisher import (
    compute_kl_divergences,
    create_difference_product,
    create_gauss_newton_product,
    create_hessian_product,
    solve_linear_system,
)
from sb3_pg.utils.runtime import seed_torch_rng

_MAX_FISHER_SAMPLES, _MAX_RECURRENT_SAMPLES = 1024, 384
_MAX_BACKTRACKS = 10
_MIN_CURVATURE_FRACTION = 0.1
_MAX_STATE_KL, _MAX_STATE_KL_RATIO = 1.5, 25


@dataclass
class NaturalGradientStep:
    """θ ← θ + √(2δ / xᵀFx) · x, where (F + damping · I) x = ĝ and F is the policy's Fisher matrix.

    The step changes the policy by a mean KL divergence of about δ = ``target_kl``, whatever the scale of ĝ. It is
    shortened if the measured mean exceeds 1.5 δ, or if the divergence in any sampled state exceeds max(1.5, 25 δ).
    Rare states often have the largest advantages, and the mean alone would let one update reverse the action there.
    """

    target_kl: float
    cg_max_steps: int
    cg_damping: float
    takes_critic_gradient: ClassVar[bool] = False  # F measures only the policy

    def apply(self, batch: UpdateBatch, gradient_norm: float, rng: np.random.Generator) -> dict[str, float]:
        if gradient_norm == 0 or self.target_kl == 0:
            return {"kl_divergence": 0.0}
        network, parameters = batch.network, batch.actor_parameters
        inputs = network.convert_inputs(_sample_fisher_inputs(batch, rng))
        compute_kl = check_kl = _KlDivergence(network, inputs, rng.integers(2**63))
        if network.is_recurrent:
            multiply_fisher = create_difference_product(network, compute_kl, parameters)
            # Segments start from stored states, so they miss how a change accumulates over an episode.
            check_kl = _KlDivergence(network, next(batch.iterate_chunks()).inputs, compute_kl.seed)
        elif is_stock_cnn(network.policy.pi_features_extractor):  # their double backward pass is slow
            multiply_fisher = create_difference_product(network, compute_kl, parameters)
        else:
            gauss_newton_product = create_gauss_newton_product(network, parameters, inputs.observations, compute_kl.old)
            multiply_fisher = gauss_newton_product or create_hessian_product(compute_kl, parameters)

        def compute_fisher_vector_product(vector: th.Tensor) -> th.Tensor:
            return multiply_fisher(vector).add_(vector, alpha=self.cg_damping)

        ascent = -parameters_to_vector([parameter.grad for parameter in parameters]) / gradient_norm  # type: ignore[misc]
        direction, damped_curvature = solve_linear_system(compute_fisher_vector_product, ascent, self.cg_max_steps)
        curvature = damped_curvature - self.cg_damping * direction @ direction
        # The floor bounds the step where the policy is nearly deterministic, and F nearly 0.
        step = direction * th.sqrt(
            2 * self.target_kl / th.maximum(curvature, _MIN_CURVATURE_FRACTION * damped_curvature)
        )

        max_state_kl = max(_MAX_STATE_KL, _MAX_STATE_KL_RATIO * self.target_kl)
        with th.no_grad():
            start = parameters_to_vector(parameters)
            for _ in range(_MAX_BACKTRACKS):
                _assign_parameters(parameters, start + step)
                divergences = check_kl.compute_divergences().numpy(force=True)
                if divergences.mean() <= 1.5 * self.target_kl and divergences.max() <= max_state_kl:
                    return {"kl_divergence": float(divergences.mean())}
                step *= 0.7
            _assign_parameters(parameters, start)
        return {"kl_divergence": 0.0}


class _KlDivergence:
    """Calling it gives the mean KL(π_old ‖ π) on ``inputs``, where π_old is the policy at construction."""

    def __init__(self, network: Network, inputs: Inputs, seed: Any) -> None:
        self._network, self._inputs, self.seed = network, network.convert_inputs(inputs), seed
        with th.no_grad():
            self.old = self._compute_distributions()

    def __call__(self) -> th.Tensor:
        return self.compute_divergences().mean()

    def compute_divergences(self) -> th.Tensor:
        """(n,): the divergence in each state."""
        return compute_kl_divergences(self.old, self._compute_distributions())

    def _compute_distributions(self) -> list[Any]:
        network, (observations, _, masks) = self._network, self._inputs
        # A layer that is random even in evaluation mode must be the same function in every pass.
        with seed_torch_rng(np.random.default_rng(self.seed), network.device):
            return get_component_distributions(network.get_distribution(observations, masks))


def _sample_fisher_inputs(batch: UpdateBatch, rng: np.random.Generator) -> Inputs:
    """The states on which the step is measured. Half are from earlier batches, if there are any.

    One batch misses rare states, in which the policy could otherwise change without limit.
    """
    sample_count = min(_MAX_FISHER_SAMPLES if batch.segments is None else _MAX_RECURRENT_SAMPLES, 4 * batch.chunk_size)
    if not batch.earlier_batches:
        return batch.sample_inputs(sample_count, rng).inputs
    current, earlier = (
        each.sample_inputs(sample_count // 2, rng).inputs for each in (batch, Batch.concatenate(batch.earlier_batches))
    )
    if (current.action_masks is None) != (earlier.action_masks is None):  # the env was replaced
        return current
    return Inputs(*map(_concatenate_values, current, earlier, strict=True))


def _concatenate_values(first: Any, second: Any) -> Any:
    if isinstance(first, Sequences):
        return Sequences(*map(_concatenate_values, vars(first).values(), vars(second).values(), strict=True))
    return None if first is None else map_leaves(lambda *leaves: np.concatenate(leaves), first, second)


def _assign_parameters(parameters: list[th.nn.Parameter], vector: th.Tensor) -> None:
    """Like ``vector_to_parameters``, but in place, so that the NumPy actor's views stay valid."""
    for parameter, values in zip(parameters, vector.split([p.numel() for p in parameters]), strict=True):
        parameter.copy_(values.view_as(parameter))
