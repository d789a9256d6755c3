"""Acting in NumPy, for the stock multilayer perceptrons and LSTMs."""

from collections.abc import Callable
from itertools import chain
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from sb3_contrib.common.maskable import distributions as maskable
from sb3_contrib.common.maskable.policies import MaskableActorCriticPolicy, MaskableMultiInputActorCriticPolicy
from sb3_contrib.common.recurrent.policies import RecurrentActorCriticPolicy, RecurrentMultiInputActorCriticPolicy
from stable_baselines3.common import distributions
from stable_baselines3.common.policies import ActorCriticPolicy, MultiInputActorCriticPolicy
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.torch_layers import CombinedExtractor, FlattenExtractor, MlpExtractor
from torch import nn
from torch.nn.modules.module import _global_forward_hooks, _global_forward_pre_hooks

from sb3_pg.envs.spaces import Observation, flatten_observations, get_leaves
from sb3_pg.policies.actors import samplers
from sb3_pg.policies.actors.base import SamplerActor
from sb3_pg.policies.actors.numpy_lstm import NumpyLstm
from sb3_pg.policies.mixed_actions import MixedDistribution
from sb3_pg.policies.recurrent import get_lstms
from sb3_pg.policies.sequences import HiddenState

_POLICIES = {
    ActorCriticPolicy,
    MultiInputActorCriticPolicy,
    MaskableActorCriticPolicy,
    MaskableMultiInputActorCriticPolicy,
    RecurrentActorCriticPolicy,
    RecurrentMultiInputActorCriticPolicy,
}
_EXTRACTOR_MODULES = {FlattenExtractor, CombinedExtractor, nn.ModuleDict, nn.Flatten}
_ACTIVATIONS: dict[type, Callable[[np.ndarray], np.ndarray]] = {
    nn.Tanh: np.tanh,
    nn.ReLU: lambda x: np.maximum(x, 0),
}
SAMPLERS: dict[type, Callable[[Any, np.random.Generator], samplers.Sampler]] = {
    distributions.CategoricalDistribution: samplers.CategoricalSampler,
    distributions.MultiCategoricalDistribution: samplers.CategoricalSampler,
    distributions.BernoulliDistribution: samplers.BernoulliSampler,
    distributions.DiagGaussianDistribution: samplers.GaussianSampler,
    distributions.StateDependentNoiseDistribution: samplers.StateDependentSampler,
    maskable.MaskableCategoricalDistribution: samplers.CategoricalSampler,
    maskable.MaskableMultiCategoricalDistribution: samplers.CategoricalSampler,
    maskable.MaskableBernoulliDistribution: samplers.CategoricalSampler,
    MixedDistribution: samplers.MixedSampler,
}


def _get_actor_modules(policy: Any) -> list[nn.Module]:
    """Every module between an observation and the action layer's output."""
    mlp = policy.mlp_extractor
    extractor_modules = policy.pi_features_extractor.modules()
    return [policy, *extractor_modules, *get_lstms(policy), mlp, *mlp.policy_net.modules(), policy.action_net]


class NumpyActor(SamplerActor):
    """The policy's forward pass on NumPy views of its weights, so it sees each update without copying."""

    @staticmethod
    def supports_policy(policy: Any) -> bool:
        """True only for what is known exactly: no subclass, hook, patched method, image or unknown layer."""
        if type(policy) not in _POLICIES or type(policy.mlp_extractor) is not MlpExtractor:
            return False
        if type(policy.mlp_extractor.policy_net) is not nn.Sequential or type(policy.action_dist) not in SAMPLERS:
            return False
        layers = list(policy.mlp_extractor.policy_net)
        modules = _get_actor_modules(policy)
        return (
            len(layers) % 2 == 0
            and all(type(layer) is nn.Linear and layer.bias is not None for layer in [*layers[::2], policy.action_net])
            and all(type(layer) in _ACTIVATIONS for layer in layers[1::2])
            and all(type(lstm) is nn.LSTM for lstm in get_lstms(policy))
            and all(type(module) in _EXTRACTOR_MODULES for module in policy.pi_features_extractor.modules())
            and not any(
                is_image_space(s, normalized_image=not policy.normalize_images)
                for s in get_leaves(policy.observation_space)
            )
            and not (_global_forward_hooks or _global_forward_pre_hooks)
            and not any(module._forward_hooks or module._forward_pre_hooks for module in modules)
            and not any(callable(getattr(type(module), name, None)) for module in modules for name in vars(module))
            and all(parameter.is_cpu and parameter.dtype == th.float32 for parameter in policy.parameters())
        )

    def __init__(self, policy: Any, rng: np.random.Generator, *, training: bool) -> None:
        def get_views(layer: nn.Linear) -> tuple[np.ndarray, np.ndarray]:
            return layer.weight.detach().numpy().T, layer.bias.detach().numpy()[None]

        layers = list(policy.mlp_extractor.policy_net)
        self._hidden = [(*get_views(a), _ACTIVATIONS[type(b)]) for a, b in zip(layers[::2], layers[1::2], strict=True)]
        self._output = get_views(policy.action_net)
        self._lstms = [NumpyLstm(lstm) for lstm in get_lstms(policy)[: 2 if training else 1]]
        self._space = policy.observation_space
        self._is_vector = isinstance(self._space, spaces.Box) and len(self._space.shape) == 1
        self._sampler = SAMPLERS[type(policy.action_dist)](policy, rng)
        # Outside training no collector resets gSDE's noise, so each call samples its own.
        self._resets_own_noise = isinstance(self._sampler, samplers.StateDependentSampler) and not training

        # Live views of every module and parameter whose replacement would invalidate the weight views.
        modules = _get_actor_modules(policy)
        hooks = [_global_forward_hooks, _global_forward_pre_hooks]
        hooks += [table for module in modules for table in (module._forward_hooks, module._forward_pre_hooks)]
        self._hook_registries = hooks
        self._tables = [table.values() for m in modules for table in (m._modules, m._parameters) if table]
        self._members = list(chain.from_iterable(self._tables))  # held, so that no id is reused
        self._attributes = vars(policy)
        self._parameters = [parameter for module in modules for parameter in module.parameters(recurse=False)]
        self._initial_fingerprint = self._compute_fingerprint()

    def _compute_fingerprint(self) -> list[int]:
        members = map(id, chain.from_iterable(self._tables))
        return [*members, *map(th.Tensor.data_ptr, self._parameters), len(self._attributes)]

    def is_current(self) -> bool:
        return self._compute_fingerprint() == self._initial_fingerprint and not any(self._hook_registries)

    def sample_actions(
        self,
        observations: Observation,
        action_masks: np.ndarray | None,
        hidden_state: HiddenState = None,
        episode_starts: np.ndarray | None = None,
        *,
        deterministic: bool = False,
    ) -> tuple[np.ndarray, HiddenState]:
        x: Any = observations
        x = x.astype(np.float32, copy=False) if self._is_vector else flatten_observations(x, self._space)
        if self._lstms:
            hidden_state = self._advance_hidden_state(x, hidden_state, episode_starts)
            x = hidden_state[0][-1]
        for weight, bias, activation in self._hidden:
            x = x.dot(weight)
            x += bias
            x = activation(x)
        weight, bias = self._output
        output = x.dot(weight)
        output += bias
        if self._resets_own_noise and not deterministic:
            self.reset_noise(len(x))
        return self._sampler.sample_actions(output, x, action_masks, deterministic), hidden_state

    def _advance_hidden_state(self, x: np.ndarray, state: HiddenState, episode_starts: Any) -> tuple[np.ndarray, ...]:
        if state is None:
            state = self._lstms[0].create_zero_state(len(x)) * len(self._lstms)
        elif episode_starts is not None and np.count_nonzero(episode_starts):
            state = tuple(np.where(episode_starts[:, None], 0, array) for array in state)
        next_state = self._lstms[0](x, *state[:2])
        return next_state if len(self._lstms) == 1 else next_state + self._lstms[1](x, *state[2:])
