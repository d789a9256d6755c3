"""The networks of a ``SetPolicy``. Tensors have shape (n, item_count, ...), and no weight depends on item_count."""

from collections.abc import Callable
from typing import Any

import torch as th
from gymnasium import spaces
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from torch import nn

from sb3_pg.policies.sets.spaces import ITEMS_KEY, get_items

_BLOCK_ROWS = 128  # fewer rows would save padding, but cost more in per-call overhead
_CRITIC_WIDTH = 64


class ItemFeaturesExtractor(BaseFeaturesExtractor):
    """Appends the flattened context, which is every other entry of a Dict, to each item's features."""

    def __init__(self, observation_space: Any) -> None:
        entries = observation_space.spaces if isinstance(observation_space, spaces.Dict) else {}
        self._context_keys = sorted(entries.keys() - {ITEMS_KEY})
        context_size = sum(spaces.flatdim(entries[key]) for key in self._context_keys)
        super().__init__(observation_space, get_items(observation_space).shape[1] + context_size)

    def forward(self, observations: Any) -> th.Tensor:
        items = get_items(observations)
        context = [observations[key].flatten(1)[:, None].expand(-1, items.shape[1], -1) for key in self._context_keys]
        return th.cat([items, *context], dim=2)


class SetNetworks(nn.Module):
    """The hidden layers, in the role of SB3's ``MlpExtractor``. The actor and the critic share no parameter.

    The actor is a transformer encoder without positions, so it is permutation-equivariant. The critic pools the
    outputs of a perceptron over the items (Zaheer et al., 2017), so it is permutation-invariant.
    """

    def __init__(self, feature_count: int, embedding_dim: int, n_layers: int, n_heads: int) -> None:
        super().__init__()
        self.latent_dim_pi, self.latent_dim_vf = embedding_dim, _CRITIC_WIDTH
        self.actor_embedding = _create_perceptron(feature_count, 2 * embedding_dim, embedding_dim)
        self.attention_layers = nn.ModuleList(
            nn.TransformerEncoderLayer(
                embedding_dim, n_heads, 2 * embedding_dim, dropout=0.0, batch_first=True, norm_first=True
            )
            for _ in range(n_layers)
        )
        self.critic_embedding = nn.Sequential(nn.Linear(feature_count, embedding_dim), nn.ReLU())
        self.critic_layers = _create_perceptron(2 * embedding_dim, _CRITIC_WIDTH, _CRITIC_WIDTH).append(nn.ReLU())

    def forward_actor(self, features: th.Tensor, is_present: th.Tensor | None = None) -> th.Tensor:
        """(n, item_count, embedding_dim). Items that are false in ``is_present`` affect no other item's output."""
        latent = _apply_to_items(self.actor_embedding, features)
        for layer in self.attention_layers:
            latent = layer(latent, src_key_padding_mask=None if is_present is None else ~is_present)
        return latent

    def forward_critic(self, features: th.Tensor) -> th.Tensor:
        """(n, latent_dim_vf)."""
        latent = _apply_to_items(self.critic_embedding, features)
        return self.critic_layers(th.cat([latent.mean(dim=1), latent.amax(dim=1)], dim=1))


def score_present_items(
    score_items: Callable[[th.Tensor, th.Tensor | None], th.Tensor], features: th.Tensor, is_present: th.Tensor
) -> th.Tensor:
    """``score_items(features, is_present)``, (n, item_count), without computing the scores of absent items."""
    # Export, and vmap over single rows, allow no shape that depends on values.
    if th.compiler.is_exporting() or th.jit.is_tracing() or len(features) == 1:
        return score_items(features, is_present)
    counts, row_order = is_present.sum(dim=1).sort(stable=True)  # a block of similar counts needs little padding
    item_order = is_present.argsort(dim=1, descending=True, stable=True)
    scores = features.new_zeros(is_present.shape)
    for rows, block_counts in zip(row_order.split(_BLOCK_ROWS), counts.split(_BLOCK_ROWS), strict=True):
        min_count, max_count = block_counts[[0, -1]].tolist()
        indices = rows[:, None], item_order[rows, :max_count]
        scores[indices] = score_items(features[indices], is_present[indices] if min_count < max_count else None)
    return scores


def _create_perceptron(input_size: int, hidden_size: int, output_size: int) -> nn.Sequential:
    return nn.Sequential(nn.Linear(input_size, hidden_size), nn.ReLU(), nn.Linear(hidden_size, output_size))


def _apply_to_items(module: nn.Module, features: th.Tensor) -> th.Tensor:
    """Pass one row for each item, since observation scaling looks for linear layers with two-dimensional inputs."""
    return module(features.flatten(0, 1)).reshape(features.shape[0], features.shape[1], -1)
