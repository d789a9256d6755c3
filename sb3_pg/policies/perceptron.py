"""Derivatives of SB3's multilayer perceptrons without autograd, whose overhead exceeds their arithmetic."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import torch as th
from stable_baselines3.common.torch_layers import MlpExtractor
from torch import nn
from torch.nn.modules.module import _global_forward_hooks, _global_forward_pre_hooks

from sb3_pg.policies import reparameterization


def _apply_tanh(x: th.Tensor) -> th.Tensor:
    return x.mul_(2).sigmoid_().mul_(2).sub_(1)  # twice as fast as th.tanh on a CPU


#: The activation, in place, and (x, the activation's output) ↦ x · its derivative.
_ACTIVATIONS: dict[type, Any] = {
    nn.Tanh: (_apply_tanh, th.ops.aten.tanh_backward.default),
    nn.ReLU: (th.relu_, lambda x, output: th.ops.aten.threshold_backward.default(x, output, 0)),
}


@dataclass(frozen=True, eq=False)
class Perceptron:
    """z_l = W_l a_l + b_l and a_{l+1} = f_l(z_l). Call its methods under ``th.no_grad``.

    ``layer_inputs`` is the list of each a_l, (n, in_features). Tangents and gradients are ordered like ``parameters``.
    """

    layers: Sequence[nn.Linear]
    activations: Sequence[Any]
    parameters: list[nn.Parameter]

    @classmethod
    def from_policy(cls, policy: Any, hidden_name: str, head: nn.Module) -> Self | None:
        """The layers ``hidden_name`` of the policy's ``mlp_extractor``, then ``head``. None if any is not SB3's own."""
        extractor: Any = getattr(policy, "mlp_extractor", None)  # a subclass may build its own layers instead
        hidden: Any = getattr(extractor, hidden_name, None)
        if type(extractor) is not MlpExtractor or type(hidden) is not nn.Sequential or len(hidden) % 2:
            return None
        modules: list[Any] = [*hidden, head]
        layers, activations = modules[::2], modules[1::2]
        hooks = [*_global_forward_hooks.values(), *_global_forward_pre_hooks.values()]
        for module in (extractor, hidden, *modules):
            if module._backward_hooks or any(name.startswith("forward") for name in vars(module)):
                return None
            hooks += [*module._forward_hooks.values(), *module._forward_pre_hooks.values()]
        if (
            all(map(reparameterization.is_trainable_linear, layers))
            and all(type(activation) in _ACTIVATIONS for activation in activations)
            and all(getattr(hook, "__module__", None) == reparameterization.__name__ for hook in hooks)
        ):
            parameters = [parameter for layer in layers for parameter in (layer.weight, layer.bias)]
            return cls(layers, [_ACTIVATIONS[type(activation)] for activation in activations], parameters)
        return None

    def standardize_features(self, features: th.Tensor) -> th.Tensor:
        """a_0, from the extractor's features: within ``use_standard_units`` the first layer reads standard units."""
        for hook in self.layers[0]._forward_pre_hooks.values():
            features = hook(self.layers[0], (features,))
        return features

    def compute_output_scale(self) -> th.Tensor:
        """(out_features,): the factor that ``use_standard_units`` applies to the last z_l."""
        head = self.layers[-1]
        with th.enable_grad():
            output = raw_output = th.zeros_like(head.bias, requires_grad=True)
            for hook in head._forward_hooks.values():
                output = hook(head, (), output)
            return th.autograd.grad(output.sum(), raw_output)[0]

    def compute_layer_inputs(self, inputs: th.Tensor) -> list[th.Tensor]:
        layer_inputs = [inputs]
        for index, (activate, _) in enumerate(self.activations):
            weight, bias = self.parameters[2 * index : 2 * index + 2]
            layer_inputs.append(activate(nn.functional.linear(layer_inputs[-1], weight, bias)))
        return layer_inputs

    def shrink_tanh_units(self, inputs: th.Tensor, min_factor: float) -> None:
        """Divide each tanh unit's weights and bias by the root mean square of its z on ``inputs``, if that exceeds 1.

        The factor is at least ``min_factor``.
        """
        for index, (activate, _) in enumerate(self.activations):
            weight, bias = self.parameters[2 * index : 2 * index + 2]
            outputs = nn.functional.linear(inputs, weight, bias)
            if activate is _apply_tanh:
                factors = outputs.square().mean(0).rsqrt().clamp(min_factor, 1)
                weight.mul_(factors[:, None])
                bias.mul_(factors)
            inputs = activate(outputs)

    def compute_jvp(self, layer_inputs: list[th.Tensor], tangents: Sequence[th.Tensor]) -> th.Tensor:
        """J v, (n, out_features): the derivative of the last z_l in the direction ``tangents``."""
        output = nn.functional.linear(layer_inputs[0], *tangents[:2])
        for index, (_, multiply_derivative) in enumerate(self.activations, 1):
            input_tangent = multiply_derivative(output, layer_inputs[index])
            output = nn.functional.linear(layer_inputs[index], *tangents[2 * index : 2 * index + 2])
            output.addmm_(input_tangent, self.parameters[2 * index].T)
        return output

    def compute_vjp(self, layer_inputs: list[th.Tensor], cotangent: th.Tensor) -> list[th.Tensor]:
        """Jᵀ u: the gradient of Σ ``cotangent`` · (the last z_l), where ``cotangent`` is (n, out_features)."""
        gradients: list[th.Tensor] = []
        for index in reversed(range(len(layer_inputs))):
            inputs = layer_inputs[index]
            # A product whose result has few columns takes three times as long as its transpose.
            is_narrow = inputs.shape[1] < cotangent.shape[1]
            weight_gradient = (inputs.T @ cotangent).T.contiguous() if is_narrow else cotangent.T @ inputs
            gradients[:0] = weight_gradient, cotangent.sum(0)
            if index:
                cotangent = self.activations[index - 1][1](cotangent @ self.parameters[2 * index], inputs)
        return gradients
