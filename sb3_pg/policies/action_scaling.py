"""Mapping a Gaussian policy's outputs from [−1, 1] to the bounds of a Box."""

import math
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from torch import nn

from sb3_pg.envs.composite.actions import get_continuous_part
from sb3_pg.policies.mixed_actions import count_outputs
from sb3_pg.policies.network import uses_default_methods
from sb3_pg.policies.reparameterization import (
    OutputTransform,
    is_trainable_linear,
    read_parameters,
    write_parameters,
)

_UNBOUNDED = 1e9  # envs declare bounds such as ±1e10 where they mean none
_INITIAL_STD = 0.6  # in half-ranges


def supports_action_scaling(policy: Any) -> bool:
    """Whether the policy is a Gaussian on a Box, with a linear mean and a learned log standard deviation."""
    return (
        isinstance(policy.action_space, spaces.Box)
        and not policy.squash_output
        and uses_default_methods(policy, "_get_action_dist_from_latent")
        and is_trainable_linear(policy.action_net)
        and isinstance(getattr(policy, "log_std", None), nn.Parameter)
        and policy.action_net.out_features == count_outputs(policy.action_space)
        and not getattr(policy.action_dist, "use_expln", False)
    )


def compute_center_and_half_range(policy: Any) -> tuple[th.Tensor, th.Tensor]:
    """Each (action_dim,), for the continuous actions. An action without real bounds has the half-range 1."""
    box = get_continuous_part(policy.action_space)
    low, high = (bound.ravel().astype(np.float64) for bound in (box.low, box.high))
    is_bounded = (np.maximum(-low, high) < _UNBOUNDED) & (low < high)
    low, high = np.where(is_bounded, (low, high), np.clip(0, low, high) + np.array([[-1], [1]]))
    return th.as_tensor((low + high) / 2), th.as_tensor((high - low) / 2)


def create_action_transform(policy: Any) -> OutputTransform:
    """Maps [−1, 1] to the bounds. The logits of a mixed action, which follow the means, are left unchanged."""
    center, half_range = compute_center_and_half_range(policy)
    padding = (0, policy.action_net.out_features - len(center))
    return OutputTransform(
        policy.action_net, nn.functional.pad(center, padding), nn.functional.pad(half_range, padding, value=1)
    )


def compute_initial_log_std(policy: Any) -> th.Tensor:
    """(action_dim,): the ``log_std`` for a standard deviation of 0.6 half-ranges."""
    # gSDE sums independent noise over the last layer's features, whose mean square is about 1/4.
    feature_norm = math.sqrt(len(policy.log_std) / 4) if policy.log_std.ndim == 2 else 1.0
    log_std = (_INITIAL_STD / feature_norm * compute_center_and_half_range(policy)[1]).log().float().to(policy.log_std)
    return log_std if policy.log_std.shape[-1] > 1 else log_std.mean(dim=0, keepdim=True)  # gSDE's full_std=False


@th.no_grad()
def initialize_action_layer(policy: Any, keeps_log_std: bool) -> None:
    """Center a new policy in its bounds, and unless ``keeps_log_std``, scale its noise to them."""
    write_parameters(
        policy.action_net, *create_action_transform(policy).convert_to_env_units(*read_parameters(policy.action_net))
    )
    if not keeps_log_std:
        policy.log_std.copy_(compute_initial_log_std(policy))
