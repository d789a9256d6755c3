"""An SB3 policy as an actor π(a|s) and a critic V(s), in torch."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch as th
from gymnasium import spaces
from sb3_contrib.common.maskable.distributions import make_masked_proba_distribution
from sb3_contrib.common.maskable.policies import MaskableActorCriticPolicy
from sb3_contrib.common.recurrent.policies import RecurrentActorCriticPolicy
from stable_baselines3.common.distributions import Distribution
from stable_baselines3.common.policies import ActorCriticPolicy, BasePolicy
from stable_baselines3.common.torch_layers import NatureCNN
from torch import nn

from sb3_pg.envs.spaces import Observation, map_leaves
from sb3_pg.policies.images.activation_cache import ActivationCache
from sb3_pg.policies.mixed_actions import MixedDistribution
from sb3_pg.policies.sequences import HiddenState
from sb3_pg.utils.errors import DivergenceError
from sb3_pg.utils.runtime import disable_distribution_validation, limit_torch_threads

_MIN_MULTITHREADED_PARAMETERS = 200_000  # below this, a second thread costs more than it saves


class Inputs(NamedTuple):
    """The network's inputs for n steps, as arrays or tensors with leading dimension n."""

    #: For a recurrent network, ``Sequences`` of them.
    observations: Any
    #: (n,) integers for Discrete, otherwise (n, action_dim) floats.
    actions: Any
    #: (n, choices), or None.
    action_masks: Any


class ParameterPartition(NamedTuple):
    """The trainable parameters by role."""

    actor: list[nn.Parameter]
    #: Those that only V depends on, so that fitting them cannot change the policy.
    critic: list[nn.Parameter]


def uses_default_methods(policy: nn.Module, *method_names: str) -> bool:
    """Whether these methods of ``policy`` are SB3's or sb3-contrib's, and not overridden."""
    bases = MaskableActorCriticPolicy, RecurrentActorCriticPolicy
    base = next((base for base in bases if isinstance(policy, base)), ActorCriticPolicy)
    methods = [getattr(policy, name) for name in method_names]
    return [getattr(method, "__func__", method) for method in methods] == [getattr(base, name) for name in method_names]


def get_component_distributions(distribution: Distribution) -> list[Any]:
    """The independent torch distributions inside an SB3 distribution."""
    inner = getattr(distribution, "distributions", None) or distribution.distribution
    return inner if isinstance(inner, list) else [inner]


def get_max_hidden_width(policy: ActorCriticPolicy) -> int:
    """The largest ``in_features`` among the linear layers that do not read the observation itself."""
    layers = [module for module in policy.modules() if isinstance(module, nn.Linear)]
    hidden_widths = {layer.out_features for layer in layers if layer is not policy.action_net}
    input_widths = {spaces.flatdim(policy.observation_space)} - hidden_widths
    return max({layer.in_features for layer in layers} - input_widths, default=0)


class Network:
    """Evaluates an SB3 policy. Methods accept arrays or tensors, and return tensors."""

    is_recurrent = has_recurrent_critic = False
    #: Set by an actor that records the activations of a CNN.
    activation_cache: ActivationCache | None = None

    def __init__(self, policy: ActorCriticPolicy) -> None:
        self.policy = policy
        self.is_maskable = isinstance(policy, MaskableActorCriticPolicy)
        self.parameters = list(policy.parameters())
        self._is_small = sum(parameter.numel() for parameter in self.parameters) < _MIN_MULTITHREADED_PARAMETERS
        self._uses_nature_cnn = type(policy.features_extractor) is NatureCNN
        self._uses_default_evaluation = uses_default_methods(
            policy, "evaluate_actions", "get_distribution", "extract_features"
        )
        self._uses_default_critic = (
            uses_default_methods(policy, "predict_values", "extract_features") and type(policy.value_net) is nn.Linear
        )
        self.batch_norms = [module for module in policy.modules() if getattr(module, "track_running_stats", False)]
        self.critic_head = policy.value_net if self._uses_default_critic else nn.Identity()
        #: Whether the critic reads a trainable features extractor that the actor also uses.
        self.shares_features_extractor = (
            policy.share_features_extractor
            and self._uses_default_critic
            and any(True for _ in policy.features_extractor.parameters())
        )
        self._parameter_partition_cache: dict[tuple[bool, ...], ParameterPartition] = {}

    @property
    def device(self) -> th.device:
        return self.parameters[0].device

    @contextmanager
    def configure_torch_runtime(self) -> Iterator[None]:
        """The settings for all torch work. Evaluation mode makes the evaluated policy the one that acted."""
        if self.policy.training:
            self.policy.set_training_mode(False)
        with ExitStack() as stack:
            stack.enter_context(disable_distribution_validation())
            if self._is_small:
                stack.enter_context(limit_torch_threads())
            yield

    def clear_gradients(self) -> None:
        for parameter in self.parameters:
            parameter.grad = None

    def create_hidden_state(self, count: int) -> HiddenState:
        """The state with which ``count`` episodes start, or None for a feedforward policy."""
        return None

    def attach_hidden_state(self, observations: Any, hidden_state: HiddenState, episode_starts: Any) -> Any:
        """The arguments of ``Actor.sample_actions`` as this network's methods take them."""
        return observations

    def convert_to_tensor(self, array: Observation | th.Tensor | None) -> Any:
        """An array, or a dict of arrays, on the policy's device. Tensors and None are returned unchanged."""
        return map_leaves(self._convert_leaf, array)

    def _convert_leaf(self, array: Any) -> Any:
        if array is None or isinstance(array, th.Tensor):
            return array
        if array.dtype == np.float64 and self.device.type == "mps":  # MPS has no float64
            array = array.astype(np.float32)
        tensor = th.as_tensor(np.ascontiguousarray(array), device=self.device)
        if self._uses_nature_cnn and tensor.ndim == 4 and len(tensor) > 1:
            return tensor.contiguous(memory_format=th.channels_last)  # convolutions are faster in this layout
        return tensor

    def convert_inputs(self, inputs: Inputs) -> Inputs:
        return Inputs(*map(self.convert_to_tensor, inputs))

    def get_distribution(self, observations: Any, action_masks: Any = None) -> Distribution:
        """π(·|s), with illegal actions removed."""
        observations = self.convert_to_tensor(observations)
        if self.is_maskable:
            return self.policy.get_distribution(observations, action_masks)  # type: ignore[call-arg]
        return self.apply_action_masks(self.policy.get_distribution(observations), action_masks)

    def get_head_distribution(self, features: th.Tensor, action_masks: Any) -> Distribution:
        """π from the outputs (n, d) of the features extractor or, in a recurrent policy, of the actor's LSTM."""
        latent = self.policy.mlp_extractor.forward_actor(features)
        return self.apply_action_masks(self.policy._get_action_dist_from_latent(latent), action_masks)

    def apply_action_masks(self, distribution: Distribution, action_masks: Any) -> Distribution:
        if action_masks is None:
            return distribution
        if isinstance(distribution, MixedDistribution):
            distribution.apply_masking(action_masks)
            return distribution
        logits = th.cat([component.logits for component in get_component_distributions(distribution)], dim=1)
        if isinstance(self.policy.action_space, spaces.MultiBinary):  # a mask covers both values of each bit
            logits = th.stack([th.zeros_like(logits), logits], dim=2).flatten(1)
        masked = make_masked_proba_distribution(self.policy.action_space).proba_distribution(logits)
        masked.apply_masking(action_masks)
        return masked

    def compute_log_probs(self, inputs: Inputs) -> tuple[th.Tensor, th.Tensor | None]:
        """log π(a|s) and the entropy, each (n,). The critic runs only if the policy class requires it."""
        observations, actions, masks = inputs = self.convert_inputs(inputs)
        if self._uses_default_evaluation or (masks is not None and not self.is_maskable):
            distribution = self.get_distribution(observations, masks)
            return distribution.log_prob(actions), distribution.entropy()
        return self.evaluate_actions(inputs)[1:]

    def evaluate_actions(self, inputs: Inputs) -> tuple[th.Tensor, th.Tensor, th.Tensor | None]:
        """V(s) of shape (n, 1), followed by the results of ``compute_log_probs``."""
        observations, actions, masks = inputs = self.convert_inputs(inputs)
        if masks is not None and not self.is_maskable:
            return self.compute_values(observations), *self.compute_log_probs(inputs)
        mask_kwargs = {"action_masks": masks} if self.is_maskable else {}
        return self.policy.evaluate_actions(observations, actions, **mask_kwargs)

    def compute_values(self, observations: Any) -> th.Tensor:
        """V(s), of shape (n, 1)."""
        return self.policy.predict_values(self.convert_to_tensor(observations))

    def compute_critic_inputs(self, observations: Any) -> Any:
        """The input of the critic's own layers: a shared extractor's features, or else the observations."""
        observations = self.convert_to_tensor(observations)
        return self.policy.extract_features(observations) if self.shares_features_extractor else observations

    def compute_critic_latent(self, critic_inputs: Any) -> th.Tensor:
        """(n, d): the input of ``critic_head``. For a policy that overrides ``predict_values``, V(s) itself."""
        policy = self.policy
        if not self._uses_default_critic:
            return policy.predict_values(critic_inputs)
        if not self.shares_features_extractor:
            critic_inputs = BasePolicy.extract_features(policy, critic_inputs, policy.vf_features_extractor)
        return policy.mlp_extractor.forward_critic(critic_inputs)

    def partition_parameters(self, example: Inputs) -> ParameterPartition:
        """Autograd identifies the roles on ``example``, so that any policy class works, whatever its layer names."""
        key = tuple(parameter.requires_grad for parameter in self.parameters)
        if key not in self._parameter_partition_cache:
            with th.enable_grad():
                actor = self._find_used_parameters(self.compute_log_probs(example)[0])
                critic = self._find_used_parameters(self.compute_values(example.observations))
            critic = [parameter for parameter in critic if all(parameter is not other for other in actor)]
            self._parameter_partition_cache[key] = ParameterPartition(actor, critic)
        return self._parameter_partition_cache[key]

    def _find_used_parameters(self, output: th.Tensor) -> list[nn.Parameter]:
        if not output.requires_grad:
            return []
        trainable = [parameter for parameter in self.parameters if parameter.requires_grad]
        gradients = th.autograd.grad(output.sum(), trainable, allow_unused=True)
        return [parameter for parameter, gradient in zip(trainable, gradients, strict=True) if gradient is not None]

    def run_all_layers(self, observations: Any) -> None:
        """One forward pass on independent steps, for its effect on hooks and running statistics."""
        self.policy(self.convert_to_tensor(observations), deterministic=True)

    def update_batch_norms(self, observations: Observation) -> None:
        """Move the running statistics of batch normalization toward ``observations``. No other method changes them."""
        try:
            for module in self.batch_norms:
                module.train()
            with th.no_grad():
                self.run_all_layers(observations)
        finally:
            self.policy.set_training_mode(False)

    @contextmanager
    def perturb_parameters(self, parameters: list[nn.Parameter], vector: th.Tensor) -> Iterator[None]:
        """Within the block, ``vector`` (P,) is added to the P values of ``parameters``."""
        values = [parameter.data for parameter in parameters]  # in place, so that the NumPy actor's views stay valid
        snapshot = [value.clone() for value in values]
        try:
            for value, change in zip(values, vector.split([value.numel() for value in values]), strict=True):
                value += change.view_as(value)
            yield
        finally:
            th._foreach_copy_(values, snapshot)

    @contextmanager
    def restore_parameters_on_error(self, message_suffix: str) -> Iterator[None]:
        """Roll the parameters back if the block raises, is interrupted or leaves one of them non-finite.

        :param message_suffix: the last sentence of the error message for non-finite parameters
        """
        with th.no_grad():
            snapshot = [parameter.clone() for parameter in self.parameters]
        try:
            yield
            with th.no_grad():
                is_finite = th.isfinite(th.stack(th._foreach_norm(tuple(self.parameters), 1)).sum())
            if not is_finite:
                raise DivergenceError(
                    f"The update produced non-finite parameters and was rolled back. {message_suffix}"
                )
        except BaseException:
            with th.no_grad():
                th._foreach_copy_(self.parameters, snapshot)  # type: ignore[arg-type]
            raise
