"""Acting with a stock CNN: the layers run in torch, and the sample is drawn in NumPy."""

from typing import Any

import numpy as np
import torch as th
from stable_baselines3.common.policies import ActorCriticCnnPolicy, ActorCriticPolicy, MultiInputActorCriticPolicy
from stable_baselines3.common.torch_layers import MlpExtractor
from torch import nn

from sb3_pg.envs.spaces import Observation, map_leaves
from sb3_pg.policies.actors.base import SamplerActor
from sb3_pg.policies.actors.numpy_actor import SAMPLERS
from sb3_pg.policies.images.activation_cache import ActivationCache, StockCnn, is_stock_cnn, is_unmodified
from sb3_pg.policies.network import Network
from sb3_pg.policies.sequences import HiddenState

_POLICIES = {ActorCriticPolicy, ActorCriticCnnPolicy, MultiInputActorCriticPolicy}
_HEAD_LAYERS = {nn.Sequential, nn.Linear, nn.Tanh, nn.ReLU}


class CnnActor(SamplerActor):
    """In training it records the extractor's activations in ``network.activation_cache``, for the update."""

    @staticmethod
    def supports_policy(policy: Any) -> bool:
        """True only for what is known exactly: no subclass, hook, patched method, unknown layer or gSDE."""
        if type(policy) not in _POLICIES or type(policy.mlp_extractor) is not MlpExtractor:
            return False
        head = [*policy.mlp_extractor.policy_net.modules(), policy.action_net]
        return (
            is_stock_cnn(policy.pi_features_extractor)
            and type(policy.action_dist) in SAMPLERS
            and not policy.use_sde
            and (not hasattr(policy, "log_std") or policy.log_std.is_cpu)  # the sampler reads it through a view
            and all(type(layer) in _HEAD_LAYERS for layer in head)
            and all(map(is_unmodified, [policy, *head]))
            and not any(callable(getattr(type(policy), name, None)) for name in vars(policy))
        )

    def __init__(self, network: Network, rng: np.random.Generator, *, training: bool) -> None:
        self._network, self._policy = network, network.policy
        self._sampler = SAMPLERS[type(self._policy.action_dist)](self._policy, rng)
        self._cnn, self._cache = StockCnn(self._policy), None
        self._initial_fingerprint = self._compute_fingerprint()
        if training:
            if network.activation_cache is None or not network.activation_cache.matches_policy(self._policy):
                network.activation_cache = ActivationCache(self._policy)
            self._cache = network.activation_cache

    def _compute_fingerprint(self) -> list[Any]:
        log_std = getattr(self._policy, "log_std", None)
        return [*self._policy.pi_features_extractor.modules(), log_std is not None and log_std.data_ptr()]

    def is_current(self) -> bool:
        return self._compute_fingerprint() == self._initial_fingerprint and self.supports_policy(self._policy)

    def sample_actions(
        self,
        observations: Observation,
        action_masks: np.ndarray | None,
        hidden_state: HiddenState = None,
        episode_starts: np.ndarray | None = None,
        *,
        deterministic: bool = False,
    ) -> tuple[np.ndarray, HiddenState]:
        network, policy = self._network, self._policy
        observations = map_leaves(np.ascontiguousarray, observations)
        with th.no_grad(), network.configure_torch_runtime():
            tensors = network.convert_to_tensor(observations)
            if self._cache is None:
                features = self._cnn.extract_features(tensors, lambda layer, x: layer(x).relu_())
            else:
                features = self._cache.record_features(observations, tensors)
            output = policy.action_net(policy.mlp_extractor.forward_actor(features)).numpy(force=True)
        return self._sampler.sample_actions(output, output, action_masks, deterministic), hidden_state

    def start_rollout(self) -> None:
        super().start_rollout()
        if self._cache is not None:
            self._cache.clear()
