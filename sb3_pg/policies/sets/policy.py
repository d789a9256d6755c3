"""The policy class behind ``"SetPolicy"``."""

from typing import Any

import torch as th
from gymnasium import spaces
from sb3_contrib.common.maskable.distributions import MaskableCategorical, MaskableCategoricalDistribution
from sb3_contrib.common.maskable.policies import MaskableActorCriticPolicy
from stable_baselines3.common.type_aliases import Schedule
from torch import nn

from sb3_pg.policies.sets.layers import ItemFeaturesExtractor, SetNetworks, score_present_items
from sb3_pg.policies.sets.spaces import check_set_spaces
from sb3_pg.utils.validation import check_flag, check_integer

_MAX_LOGIT = 10.0  # bounded logits keep every legal item's probability above 0 (Bello et al., 2016)


class SetPolicy(MaskableActorCriticPolicy):
    """π(i|s) = softmax_i(10 · tanh(w · h_i + b)) over the legal items, where h is a transformer's output for each item.

    The observation is an (item_count, feature_count) Box, alone or as the entry "items" of a Dict whose other entries
    are context. The action is the index of an item. The same weights serve any number of items.

    :param embedding_dim: the width of h; more is more accurate in long runs, and slower
    :param n_layers: attention layers; with 0, an item's logit depends only on its own features and the context
    :param n_heads: attention heads in each layer, which must divide ``embedding_dim``
    :param ignore_masked_items: hide illegal items from the others, and skip their computation; by default they are
        visible, since one may describe the state, as the current city of a tour does
    """

    mlp_extractor: SetNetworks  # type: ignore[assignment]

    def __init__(
        self,
        observation_space: spaces.Space,
        action_space: spaces.Space,
        lr_schedule: Schedule,
        *,
        embedding_dim: int = 32,
        n_layers: int = 2,
        n_heads: int = 2,
        ignore_masked_items: bool = False,
        use_sde: bool = False,  # A2C and PPO pass it
        optimizer_class: type[th.optim.Optimizer] = th.optim.Adam,
        optimizer_kwargs: dict[str, Any] | None = None,
    ) -> None:
        check_set_spaces(observation_space, action_space)
        check_integer("embedding_dim", embedding_dim)
        check_integer("n_layers", n_layers, minimum=0)
        check_integer("n_heads", n_heads)
        check_flag("ignore_masked_items", ignore_masked_items)
        if embedding_dim % n_heads:
            raise ValueError(f"embedding_dim={embedding_dim} must be a multiple of n_heads={n_heads}.")
        if use_sde:
            raise ValueError("use_sde=True requires a Box action space, and SetPolicy's is Discrete.")
        self._architecture = {"embedding_dim": embedding_dim, "n_layers": n_layers, "n_heads": n_heads}
        self.ignore_masked_items = ignore_masked_items
        super().__init__(
            observation_space,
            action_space,
            lr_schedule,
            features_extractor_class=ItemFeaturesExtractor,
            optimizer_class=optimizer_class,
            optimizer_kwargs=optimizer_kwargs,
        )

    def _build(self, lr_schedule: Schedule) -> None:
        self.mlp_extractor = SetNetworks(self.features_dim, **self._architecture)
        self.action_net = nn.Linear(self.mlp_extractor.latent_dim_pi, 1)
        self.value_net = nn.Linear(self.mlp_extractor.latent_dim_vf, 1)
        self.init_weights(self.action_net, gain=0.01)
        self.optimizer = self.optimizer_class(self.parameters(), lr=lr_schedule(1), **self.optimizer_kwargs)  # type: ignore[call-arg]

    def _get_constructor_parameters(self) -> dict[str, Any]:
        names = "observation_space", "action_space", "ignore_masked_items", "optimizer_class", "optimizer_kwargs"
        return (
            {name: getattr(self, name) for name in names} | self._architecture | {"lr_schedule": self._dummy_schedule}
        )

    def compute_logits(self, obs: Any, action_masks: Any = None) -> th.Tensor:
        """(n, item_count). The values of illegal items are arbitrary: the caller applies the masks."""
        features: Any = self.extract_features(obs)
        if not self.ignore_masked_items or action_masks is None:
            return self._score_items(features, None)
        is_present = th.as_tensor(action_masks, dtype=th.bool, device=features.device).reshape(features.shape[:2])
        return score_present_items(self._score_items, features, is_present)

    def _score_items(self, features: th.Tensor, is_present: th.Tensor | None) -> th.Tensor:
        return _MAX_LOGIT * self.action_net(self.mlp_extractor.forward_actor(features, is_present))[..., 0].tanh()

    def get_distribution(self, obs: Any, action_masks: Any = None) -> MaskableCategoricalDistribution:
        logits = self.compute_logits(obs, action_masks)
        distribution = MaskableCategoricalDistribution(logits.shape[1])  # action_dist has a fixed item count
        distribution.distribution = MaskableCategorical(logits=logits, masks=action_masks)
        return distribution

    def forward(self, obs: Any, deterministic: bool = False, action_masks: Any = None) -> tuple[Any, Any, Any]:
        distribution = self.get_distribution(obs, action_masks)
        actions = distribution.get_actions(deterministic)
        return actions, self.predict_values(obs), distribution.log_prob(actions)

    def evaluate_actions(self, obs: Any, actions: th.Tensor, action_masks: Any = None) -> tuple[Any, Any, Any]:
        distribution = self.get_distribution(obs, action_masks)
        return self.predict_values(obs), distribution.log_prob(actions), distribution.entropy()
