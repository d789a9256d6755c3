"""Training in standard units, for a policy whose parameters stay in the env's units.

Standardizing observations, z = (s − μ) / σ, and mapping actions to their bounds, a = c + h · u, are affine. They
therefore fold into the linear layers next to them, and the policy remains a stock SB3 policy on raw values:

    input layer:    W z + b  =  (W / σ) s + (b − (W / σ) μ)
    action layer:   c + h · (W x + b)  =  (h W) x + (c + h b)

Only initialization and the update use the left-hand parameters. New statistics change how an update is conditioned,
and never the function that the policy computes.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch as th
from torch import nn


@dataclass(frozen=True, eq=False)
class InputTransform:
    """``layer`` reads (input − mean) / scale. Both vectors have shape (in_features,)."""

    layer: nn.Linear | nn.LSTM
    mean: th.Tensor
    scale: th.Tensor

    def convert_to_standard_units(self, weight: th.Tensor, bias: th.Tensor) -> tuple[th.Tensor, th.Tensor]:
        return weight * self.scale, bias + weight @ self.mean

    def convert_to_env_units(self, weight: th.Tensor, bias: th.Tensor) -> tuple[th.Tensor, th.Tensor]:
        weight = weight / self.scale
        return weight, bias - weight @ self.mean

    def register_hook(self) -> Any:
        weight = _get_affine_parameters(self.layer)[0]
        mean, scale = self.mean.to(weight), self.scale.to(weight)

        def standardize_input(_: nn.Module, inputs: tuple[Any, ...]) -> Any:
            standardized = (inputs[0] - mean) / scale
            return (standardized, *inputs[1:]) if inputs[1:] else standardized  # an LSTM also gets its state

        return self.layer.register_forward_pre_hook(standardize_input)


@dataclass(frozen=True, eq=False)
class OutputTransform:
    """``layer`` returns center + scale · output. Both vectors have shape (out_features,)."""

    layer: nn.Linear
    center: th.Tensor
    scale: th.Tensor

    def convert_to_standard_units(self, weight: th.Tensor, bias: th.Tensor) -> tuple[th.Tensor, th.Tensor]:
        return weight / self.scale[:, None], (bias - self.center) / self.scale

    def convert_to_env_units(self, weight: th.Tensor, bias: th.Tensor) -> tuple[th.Tensor, th.Tensor]:
        return weight * self.scale[:, None], bias * self.scale + self.center

    def register_hook(self) -> Any:
        center, scale = self.center.to(self.layer.weight), self.scale.to(self.layer.weight)
        return self.layer.register_forward_hook(
            lambda _, inputs, output: th.addcmul(center, scale, output), prepend=True
        )


@dataclass(frozen=True, eq=False)
class WhiteningTransform:
    """``layer`` reads (input − mean) · scale⁻¹, where ``scale`` is a symmetric (in_features, in_features) matrix."""

    layer: nn.Linear
    mean: th.Tensor
    scale: th.Tensor
    inverse_scale: th.Tensor

    def convert_to_standard_units(self, weight: th.Tensor, bias: th.Tensor) -> tuple[th.Tensor, th.Tensor]:
        return weight @ self.scale, bias + weight @ self.mean

    def convert_to_env_units(self, weight: th.Tensor, bias: th.Tensor) -> tuple[th.Tensor, th.Tensor]:
        weight = weight @ self.inverse_scale
        return weight, bias - weight @ self.mean

    def register_hook(self) -> Any:
        mean, inverse_scale = self.mean.to(self.layer.weight), self.inverse_scale.to(self.layer.weight)
        return self.layer.register_forward_pre_hook(lambda _, inputs: (inputs[0] - mean) @ inverse_scale)


type Transform = InputTransform | OutputTransform | WhiteningTransform


@contextmanager
def use_standard_units(transforms: list[Transform]) -> Iterator[None]:
    """Within the block the layers hold their standard parameters, and hooks keep the policy's function the same.

    After an error the parameters are left in standard units, so the caller must restore them.
    """
    with ExitStack() as stack:
        for transform in transforms:
            stack.enter_context(_reparameterize_layer(transform))
        yield


@contextmanager
def _reparameterize_layer(transform: Transform) -> Iterator[None]:
    layer, hooks = transform.layer, []
    raw = read_parameters(layer)
    try:
        hooks.append(transform.register_hook())
        write_parameters(layer, *transform.convert_to_standard_units(*raw))
        initial = read_parameters(layer)
        yield
        # Converting only the change keeps rounding errors from accumulating.
        before, after = (
            transform.convert_to_env_units(*initial),
            transform.convert_to_env_units(*read_parameters(layer)),
        )
        write_parameters(layer, *(value + (new - old) for value, old, new in zip(raw, before, after, strict=True)))
        hooks[0].remove()
    except BaseException:
        for hook in hooks:
            hook.remove()
        raise


def standardize_permanently(transforms: list[Transform]) -> None:
    """Put the layers in standard units for good. For copies of a policy, on which gradients are measured."""
    for transform in transforms:
        transform.register_hook()
        write_parameters(transform.layer, *transform.convert_to_standard_units(*read_parameters(transform.layer)))


def _get_affine_parameters(layer: Any) -> tuple[Any, Any]:
    """The weight and bias that the layer applies to its input. The bias may be None."""
    if isinstance(layer, nn.LSTM):
        return layer.weight_ih_l0, layer.bias_ih_l0 if layer.bias else None
    return layer.weight, layer.bias


def read_parameters(layer: nn.Linear | nn.LSTM) -> tuple[th.Tensor, th.Tensor]:
    """Copies in float64, since a large mean cancels against the bias."""
    weight, bias = (each.detach().to("cpu", th.float64, copy=True) for each in _get_affine_parameters(layer))
    return weight, bias


@th.no_grad()
def write_parameters(layer: nn.Linear | nn.LSTM, weight: th.Tensor, bias: th.Tensor) -> None:
    for parameter, values in zip(_get_affine_parameters(layer), (weight, bias), strict=True):
        parameter.copy_(values.to(parameter.dtype))


def is_trainable_linear(module: nn.Module) -> bool:
    """Whether the module starts with an affine map that is trainable and has a bias."""
    parameters = _get_affine_parameters(module) if type(module) in (nn.Linear, nn.LSTM) else [None]
    return all(isinstance(parameter, nn.Parameter) and parameter.requires_grad for parameter in parameters)
