"""Standardizing the observation in the linear layers that read it."""

import math
from contextlib import ExitStack
from functools import partial
from typing import Any

import numpy as np
import torch as th
from stable_baselines3.common.preprocessing import get_obs_shape
from torch import nn

from sb3_pg.envs.spaces import Observation, get_leaves, map_leaves
from sb3_pg.policies.network import Network
from sb3_pg.policies.observation_statistics import (
    ObservationStatistics,
    extract_box_features,
    is_standardized,
)
from sb3_pg.policies.reparameterization import (
    InputTransform,
    is_trainable_linear,
    read_parameters,
    write_parameters,
)
from sb3_pg.policies.sets.policy import SetPolicy
from sb3_pg.policies.sets.spaces import split_items

_MAX_SCALE_GROWTH, _EARLY_STEPS = 8.0, 5000


class ObservationScaling:
    """The linear layers and LSTMs that read Box features of the observation, found by tracing a forward pass."""

    def __init__(self, network: Network, is_enabled: bool = True) -> None:
        self._policy: Any = network.policy
        #: For each such layer, the feature that each input is: an index into ``extract_box_features``, or −1.
        self.feature_indices: dict[Any, np.ndarray] = {}
        space = network.policy.observation_space
        if not (is_enabled and any(map(is_standardized, get_leaves(space)))):
            return
        # Two rows of random values identify each feature wherever it arrives unchanged.
        rng = np.random.default_rng(0)
        probe = map_leaves(
            lambda shape, leaf: rng.random((2, *shape), np.float32) * is_standardized(leaf), get_obs_shape(space), space
        )
        index_by_values = {tuple(values): i for i, values in enumerate(self.extract_features(probe).T.tolist())}
        with ExitStack() as stack, th.no_grad(), network.configure_torch_runtime():
            for layer in (module for module in network.policy.modules() if type(module) in (nn.Linear, nn.LSTM)):
                stack.enter_context(layer.register_forward_pre_hook(partial(self._match_inputs, index_by_values)))
            network.run_all_layers(probe)

    def extract_features(self, observations: Observation) -> np.ndarray:
        """(rows, D): the features to standardize. All items of a ``SetPolicy`` share their statistics."""
        if isinstance(self._policy, SetPolicy):
            observations = split_items(observations)
        return extract_box_features(observations, self._policy.observation_space)

    def _match_inputs(self, index_by_values: dict[tuple[float, ...], int], layer: Any, inputs: Any) -> None:
        if inputs and inputs[0].ndim == 2 + isinstance(layer, nn.LSTM):  # an LSTM gets one timestep
            columns = inputs[0].flatten(0, -2).T.tolist()
            indices = np.array([index_by_values.get(tuple(values), -1) for values in columns])
            if (indices >= 0).any():
                self.feature_indices[layer] = indices

    def create_transforms(self, statistics: ObservationStatistics) -> list[Any]:
        mean, scale = np.append(statistics.mean, 0.0), np.append(statistics.scale, 1.0)  # index −1 is the identity
        return [
            InputTransform(layer, th.as_tensor(mean[indices]), th.as_tensor(scale[indices]))
            for layer, indices in self.feature_indices.items()
            if is_trainable_linear(layer)
        ]

    def initialize_layers(self, statistics: ObservationStatistics) -> np.ndarray:
        """Read a new policy's weights as weights on standardized features.

        Returns (D,): the scale for which each feature's weights are now initialized, or 0 for a constant feature.
        """
        is_variable = np.append(~statistics.is_constant, True)
        for transform in self.create_transforms(statistics):
            weight, bias = read_parameters(transform.layer)
            weight *= th.as_tensor(is_variable[self.feature_indices[transform.layer]])  # no scale is known yet
            write_parameters(transform.layer, *transform.convert_to_env_units(weight, bias))
        return statistics.scale * ~statistics.is_constant

    def initialize_late_features(
        self, statistics: ObservationStatistics, initial_scale: np.ndarray, trained_steps: int, rng: np.random.Generator
    ) -> np.ndarray:
        """Sample weights for features that first vary now, or whose scale turns out early to be far larger.

        The first batch may hold a single episode, and so a single value of a feature such as a set point.
        Returns the new ``initial_scale``.
        """
        has_grown = (statistics.scale > _MAX_SCALE_GROWTH * initial_scale) & ~statistics.is_constant
        is_selected = has_grown & ((trained_steps < _EARLY_STEPS) | (initial_scale == 0))
        for transform in self.create_transforms(statistics) if is_selected.any() else ():
            layer = transform.layer
            if layer not in (self._policy.action_net, self._policy.value_net):  # these start at 0
                columns = th.as_tensor(np.append(is_selected, False)[self.feature_indices[layer]])
                weight, bias = transform.convert_to_standard_units(*read_parameters(layer))
                std = math.sqrt(2 / max(weight.shape))  # as in SB3's orthogonal initialization
                weight[:, columns] = th.as_tensor(rng.normal(0, std, weight[:, columns].shape))
                write_parameters(layer, *transform.convert_to_env_units(weight, bias))
        return np.where(is_selected, statistics.scale, initial_scale)
