"""The scaling of observations and actions that applies to one model's updates."""

import zlib
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from gymnasium import spaces
from torch import nn

from sb3_pg.envs.spaces import get_leaves
from sb3_pg.estimators.batch import Batch
from sb3_pg.policies.action_scaling import create_action_transform, initialize_action_layer, supports_action_scaling
from sb3_pg.policies.network import Network
from sb3_pg.policies.observation_scaling import ObservationScaling
from sb3_pg.policies.observation_statistics import (
    ObservationStatistics,
    is_standardized,
    update_statistics,
)
from sb3_pg.policies.reparameterization import Transform, is_trainable_linear
from sb3_pg.steps.action_bounds import ActionBounds

_ACTION_LAYER_GAIN = 0.01  # as in SB3


@dataclass(frozen=True)
class ScalingState:
    """What ``Scaling`` remembers between updates."""

    statistics: ObservationStatistics | None = None
    #: Identifies the weights as the model last left them. None once they must never be initialized again:
    #: the user has set, loaded or pretrained some, or nothing remains to be initialized.
    checksum: int | None = None
    #: As ``ObservationScaling.initialize_layers`` returns it, or None before the first update.
    initial_scale: np.ndarray | None = None


class Scaling:
    """Initializes a policy in standard units, and provides the transforms in which it is updated."""

    def __init__(
        self, network: Network, normalize_observation: bool, rescale_action: bool, requires_observation_scaling: bool
    ) -> None:
        policy: Any = network.policy
        self._policy, self._signature = policy, _compute_signature(policy, normalize_observation, rescale_action)
        self._observation = ObservationScaling(network, is_enabled=normalize_observation)
        self._has_input_layers = bool(self._observation.feature_indices)
        has_box_features = any(map(is_standardized, get_leaves(policy.observation_space)))
        if normalize_observation and requires_observation_scaling and has_box_features and not self._has_input_layers:
            raise ValueError(
                "normalize_observation=True requires an nn.Linear that reads the observation directly, and "
                f"{type(policy.features_extractor).__name__} has none. Wrap the env in VecNormalize instead."
            )
        rescales_action = rescale_action and isinstance(policy.action_space, spaces.Box) and not policy.squash_output
        if rescales_action and not supports_action_scaling(policy):
            raise ValueError(
                "rescale_action=True requires SB3's Gaussian without use_expln, and a trainable action_net. "
                "Wrap the env in gym.wrappers.RescaleAction instead."
            )
        self.bounds = ActionBounds(policy) if rescales_action else None
        self._action_transforms: list[Transform] = [create_action_transform(policy)] if rescales_action else []
        layers = [*self._observation.feature_indices, policy.action_net, policy.value_net]
        self._initialized_weights = [weight for layer in layers for weight in layer.parameters() if weight.ndim > 1]
        head = policy.action_net
        if self._has_input_layers and type(head) is nn.Linear and not (head.weight.requires_grad or head.weight.any()):
            nn.init.orthogonal_(head.weight, _ACTION_LAYER_GAIN)  # frozen at 0, it would block every gradient

    def matches_configuration(self, policy: nn.Module, normalize_observation: bool, rescale_action: bool) -> bool:
        """Whether it was created for these arguments, and no parameter has been replaced, frozen or moved since."""
        return self._signature == _compute_signature(policy, normalize_observation, rescale_action)

    def prepare_new_policy(self, keeps_log_std: bool) -> ScalingState:
        """Make the first batch independent of units: the policy ignores its observation, and fills the bounds."""
        if not is_trainable_linear(self._policy.action_net):
            return ScalingState()
        if self._has_input_layers:
            nn.init.zeros_(self._policy.action_net.weight)
        if self.bounds is not None:
            initialize_action_layer(self._policy, keeps_log_std)
        return ScalingState(checksum=self._compute_checksum())

    def add_batch(self, state: ScalingState, batch: Batch) -> ScalingState:
        """``state`` with ``batch`` added to its statistics.

        The first batch also initializes the input layers. The output weights are still 0 then, so the function that
        collected the batch is unchanged.
        """
        if state.checksum is not None and state.checksum != self._compute_checksum():
            state = ScalingState(state.statistics)
        if not self._has_input_layers:
            return state
        chunks = (self._observation.extract_features(chunk.observations) for chunk in batch.iterate_chunks())
        statistics = update_statistics(state.statistics, chunks)
        if state.checksum is not None and state.initial_scale is None:
            state = replace(state, initial_scale=self._observation.initialize_layers(statistics))
        return replace(state, statistics=statistics)

    def create_transforms(self, state: ScalingState) -> list[Transform]:
        transforms = [] if state.statistics is None else self._observation.create_transforms(state.statistics)
        return [*transforms, *self._action_transforms]

    def finish_update(
        self, state: ScalingState, trained_steps: int, uses_random_restarts: bool, rng: np.random.Generator
    ) -> ScalingState:
        if state.checksum is None or not (self._has_input_layers or uses_random_restarts):
            return replace(state, checksum=None)
        scale = state.initial_scale
        if state.statistics is not None and scale is not None:
            scale = self._observation.initialize_late_features(state.statistics, scale, trained_steps, rng)
        return ScalingState(state.statistics, self._compute_checksum(), scale)

    def _compute_checksum(self) -> int:
        return zlib.crc32(b"".join(weight.numpy(force=True).tobytes() for weight in self._initialized_weights))


def _compute_signature(policy: nn.Module, *flags: bool) -> list[object]:
    return [*flags, *((id(parameter), parameter.requires_grad, parameter.device) for parameter in policy.parameters())]
