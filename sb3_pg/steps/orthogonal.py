"""The first-order update of a CNN, whose weight matrices move as in Muon (Jordan et al., 2024)."""

import math
from dataclasses import dataclass
from functools import reduce

import numpy as np
import torch as th

from sb3_pg.steps.base import UpdateBatch
from sb3_pg.steps.optimizer import OptimizerStep

_ADAM_STEP_SIZE = 0.2  # the typical root mean square of a step of Adam, in learning rates
_MIN_NORM = 1e-7  # so that the step vanishes with the gradient
_NEWTON_SCHULZ_COEFFICIENTS = 3.4445, -4.775, 2.0315


@dataclass
class OrthogonalStep(OptimizerStep):
    """Adam's step, except that each weight matrix of the extractor moves along U Vᵀ, where its momentum is U S Vᵀ.

    Images share most of their pixels, so a few directions dominate the gradient. Steps along those alone move many
    units below their ReLU's threshold for good, before they have learnt to tell images apart.
    """

    def apply(self, batch: UpdateBatch, gradient_norm: float, rng: np.random.Generator) -> dict[str, float]:
        optimizer, parameters = batch.network.policy.optimizer, batch.network.policy.pi_features_extractor.parameters()
        matrices = [
            (each, each.data.clone(), each.grad) for each in parameters if each.ndim > 1 and each.grad is not None
        ]
        metrics = super().apply(batch, gradient_norm, rng)
        decay = optimizer.param_groups[0]["betas"][0]
        for weight, initial_weight, gradient in matrices:
            momentum = gradient.lerp(optimizer.state[weight]["exp_avg"], decay).flatten(1)  # Nesterov's
            length = _ADAM_STEP_SIZE * metrics["learning_rate"] * math.sqrt(max(momentum.shape))
            weight.data.copy_(initial_weight.sub_(orthogonalize_matrix(momentum).view(weight.shape), alpha=length))
        return metrics


def orthogonalize_matrix(matrix: th.Tensor) -> th.Tensor:
    """Approximately U Vᵀ for ``matrix`` = U S Vᵀ: all but the smallest singular values become 0.7 to 1.2."""
    if len(matrix) > matrix.shape[1]:
        return orthogonalize_matrix(matrix.T).T.contiguous()
    # Five steps on one Gram matrix would amplify the rounding errors of a GPU's reduced precision without bound.
    return _apply_newton_schulz_steps(_apply_newton_schulz_steps(matrix / matrix.norm().clamp(min=_MIN_NORM), 2), 3)


def _apply_newton_schulz_steps(matrix: th.Tensor, step_count: int) -> th.Tensor:
    """Each step is X ← P(X Xᵀ) X for a polynomial P. They run on the Gram matrix X Xᵀ, which is smaller than X."""
    gram = matrix @ matrix.T
    polynomials: list[th.Tensor] = []
    constant, linear, quadratic = _NEWTON_SCHULZ_COEFFICIENTS
    for _ in range(step_count):
        if polynomials:
            gram = polynomials[-1] @ gram @ polynomials[-1]
        polynomials.append(th.addmm(gram, gram, gram, beta=linear, alpha=quadratic))
        polynomials[-1].diagonal().add_(constant)
    return reduce(th.mm, reversed(polynomials)) @ matrix
