"""Products of the policy's Fisher matrix F with a vector, without forming F."""

from collections.abc import Callable, Sequence
from typing import Any

import torch as th
from sb3_contrib.common.maskable import distributions as maskable
from stable_baselines3.common import distributions as sb3
from stable_baselines3.common.policies import BasePolicy
from torch import nn
from torch.distributions import Bernoulli, Categorical, Normal, kl_divergence
from torch.nn.attention import SDPBackend, sdpa_kernel

from sb3_pg.policies.mixed_actions import MixedDistribution
from sb3_pg.policies.network import Network, uses_default_methods
from sb3_pg.policies.perceptron import Perceptron

type LinearMap = Callable[[th.Tensor], th.Tensor]

_MIN_RESIDUAL = 1e-5  # rounding errors in float32 are about as large
_DIFFERENCE_LENGTH = 3e-3  # ‖ε v‖, which balances float32 rounding against the curvature of the network

#: Those whose logits or means are the action layer's outputs, in order, and whose deviations are exp(log_std).
_DIRECT_DISTRIBUTIONS = {
    sb3.BernoulliDistribution,
    sb3.CategoricalDistribution,
    sb3.DiagGaussianDistribution,
    sb3.MultiCategoricalDistribution,
    maskable.MaskableBernoulliDistribution,
    maskable.MaskableCategoricalDistribution,
    maskable.MaskableMultiCategoricalDistribution,
    MixedDistribution,
}


def compute_kl_divergences(old: Sequence[Any], new: Sequence[Any]) -> th.Tensor:
    """(n,): KL(old ‖ new) in each state, summed over the independent components."""
    divergences = [kl_divergence(p, q) for p, q in zip(old, new, strict=True)]
    return th.cat([each.reshape(len(each), -1) for each in divergences], dim=1).sum(dim=1)


def solve_linear_system(multiply: LinearMap, target: th.Tensor, max_steps: int) -> tuple[th.Tensor, th.Tensor]:
    """x ≈ A⁻¹ ``target`` by conjugate gradients, and xᵀAx. A is positive definite, and ``target`` has norm 1.

    It stops early once the residual's norm is below 1 / ``max_steps``², so more steps also ask for more precision.
    """
    solution, residual, direction = th.zeros_like(target), target, target
    squared_norm, tolerance = residual @ residual, max(1 / max_steps**2, _MIN_RESIDUAL)
    for _ in range(max_steps):
        product = multiply(direction)
        length = squared_norm / (direction @ product)
        solution, residual = solution.addcmul_(length, direction), residual.addcmul(length, product, value=-1)
        previous_squared_norm, squared_norm = squared_norm, residual @ residual
        if squared_norm.item() < tolerance**2:
            break
        direction = residual.addcmul(squared_norm / previous_squared_norm, direction)
    return solution, solution @ (target - residual)


def create_hessian_product(compute_kl: Callable[[], th.Tensor], parameters: list[nn.Parameter]) -> LinearMap:
    """F v = ∇(∇KL · v), since F is the Hessian of the KL divergence at its minimum. It works with any policy."""

    def compute_gradient(scalar: th.Tensor, create_graph: bool = False) -> th.Tensor:
        return _concatenate(
            th.autograd.grad(scalar, parameters, retain_graph=True, create_graph=create_graph, materialize_grads=True)
        )

    with sdpa_kernel(SDPBackend.MATH):  # the only attention kernel with a second derivative
        kl_gradient = compute_gradient(compute_kl(), create_graph=True)
    return lambda vector: compute_gradient(kl_gradient @ vector)


def create_difference_product(
    network: Network, compute_kl: Callable[[], th.Tensor], parameters: list[nn.Parameter]
) -> LinearMap:
    """F v ≈ ∇KL(θ + ε v) / ε, since ∇KL(θ) = 0. It needs no second derivative, which fused LSTM kernels lack."""

    def multiply_fisher(vector: th.Tensor) -> th.Tensor:
        epsilon = _DIFFERENCE_LENGTH / vector.norm().clamp(min=1e-20)
        with network.perturb_parameters(parameters, epsilon * vector):
            return _concatenate(th.autograd.grad(compute_kl(), parameters, materialize_grads=True)) / epsilon

    return multiply_fisher


@th.no_grad()
def create_gauss_newton_product(
    network: Network, parameters: list[nn.Parameter], observations: Any, components: Sequence[Any]
) -> LinearMap | None:
    """F v = Jᵀ M J v / n (Schraudolph, 2002), or None unless ``parameters`` are those of a stock perceptron.

    J is the Jacobian of the action layer's outputs, and M the Fisher matrix with respect to those outputs. The result
    is that of ``create_hessian_product``, in a third of the time.

    :param components: the policy's distributions for the n ``observations``
    """
    policy: Any = network.policy
    method_names = "get_distribution", "extract_features", "_get_action_dist_from_latent"
    if type(policy.action_dist) not in _DIRECT_DISTRIBUTIONS or not uses_default_methods(policy, *method_names):
        return None
    perceptron = Perceptron.from_policy(policy, "policy_net", policy.action_net)
    if perceptron is None or (multiply_metric := _create_output_metric(components, perceptron)) is None:
        return None
    indices = {id(parameter): index for index, parameter in enumerate(parameters)}
    log_std_index = indices.pop(id(getattr(policy, "log_std", None)), None)
    if sorted(indices) != sorted(map(id, perceptron.parameters)):
        return None
    layer_indices = [indices[id(parameter)] for parameter in perceptron.parameters]
    features = BasePolicy.extract_features(policy, observations, policy.pi_features_extractor)
    layer_inputs = perceptron.compute_layer_inputs(perceptron.standardize_features(features))
    sizes = [parameter.numel() for parameter in parameters]

    @th.no_grad()
    def multiply_fisher(vector: th.Tensor) -> th.Tensor:
        blocks = list(vector.split_with_sizes(sizes))
        tangents = [blocks[index].view_as(parameters[index]) for index in layer_indices]
        cotangent = multiply_metric(perceptron.compute_jvp(layer_inputs, tangents)).div_(len(features))
        for index, gradient in zip(layer_indices, perceptron.compute_vjp(layer_inputs, cotangent), strict=True):
            blocks[index] = gradient
        if log_std_index is not None:
            blocks[log_std_index] = 2 * blocks[log_std_index]  # the Fisher information of log σ
        return _concatenate(blocks)

    return multiply_fisher


def _create_output_metric(components: Sequence[Any], perceptron: Perceptron) -> LinearMap | None:
    """u ↦ M u, on (n, out_features)."""
    widths = [(each.mean if isinstance(each, Normal) else each.logits).shape[1] for each in components]
    if sum(widths) != perceptron.layers[-1].out_features:  # a masked bit has two logits for one output
        return None
    metrics = [_create_component_metric(component, perceptron) for component in components]
    if len(metrics) == 1:
        return metrics[0]
    return lambda u: th.cat([f(block) for f, block in zip(metrics, u.split_with_sizes(widths, 1), strict=True)], dim=1)


def _create_component_metric(component: Any, perceptron: Perceptron) -> LinearMap:
    if isinstance(component, Normal):  # its means are the first outputs
        precision = (perceptron.compute_output_scale()[: component.mean.shape[1]] / component.stddev).square()
        return lambda u: u * precision
    if isinstance(component, Bernoulli):
        variance = component.variance
        return lambda u: u * variance
    assert isinstance(component, Categorical)
    p = component.logits.softmax(1)
    return lambda u: p * (u - (p * u).sum(1, keepdim=True))  # diag(p) − p pᵀ is also the Jacobian of the softmax


def _concatenate(tensors: Sequence[th.Tensor]) -> th.Tensor:
    return th.cat([tensor.flatten() for tensor in tensors])
