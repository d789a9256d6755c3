"""The deterministic policy as a traceable module, from the env's own observations to legal actions."""

from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.policies import BasePolicy
from torch import nn

from sb3_pg.envs.composite.actions import FlatActionSpace
from sb3_pg.envs.normalization import NormalizerSnapshot
from sb3_pg.envs.spaces import get_category_counts
from sb3_pg.policies.export.layout import ObservationLayout
from sb3_pg.policies.recurrent import create_network
from sb3_pg.policies.sets.policy import SetPolicy
from sb3_pg.policies.sets.spaces import ITEMS_KEY

_EXAMPLE_BATCH_SIZE = 3  # torch.export would specialize a dimension of size 0 or 1
_STATE_NAMES = "hidden_state", "cell_state"


class DeterministicAgent(nn.Module):
    """``predict(deterministic=True)`` in torch, on a dict of the graph's inputs by name."""

    def __init__(
        self, policy: Any, layout: ObservationLayout, normalizer: NormalizerSnapshot | None, has_masks: bool
    ) -> None:
        super().__init__()
        self.policy, self._layout, self._normalizer = policy, layout, normalizer
        self.network: Any = create_network(policy)
        space = policy.observation_space
        self._leaf_spaces: dict[str, Any] = space.spaces if isinstance(space, spaces.Dict) else {"": space}
        self._mask_width = sum(get_category_counts(policy.action_space)) if has_masks else 0
        space = policy.action_space
        self._action_parts = space.parts if isinstance(space, FlatActionSpace) else {"": (space, slice(None))}

    def get_output_names(self) -> list[str]:
        state_names = [_join_name("frames", key) for key in self._layout.stack_axes]
        state_names += _STATE_NAMES if self.network.is_recurrent else ()
        return [*(_join_name("action", path) for path in self._action_parts), *(f"next_{name}" for name in state_names)]

    def create_example_inputs(self) -> dict[str, th.Tensor]:
        inputs, frames, count = {}, {}, _EXAMPLE_BATCH_SIZE
        for key, space in self._leaf_spaces.items():
            leaf = th.as_tensor(np.zeros((count, *space.shape), space.dtype) + getattr(space, "start", False))
            if key in self._layout.transposed_keys:
                leaf = leaf.movedim(1, -1).contiguous()
            if (axis := self._layout.stack_axes.get(key)) is not None:
                frames[_join_name("frames", key)], leaf = leaf, leaf.chunk(self._layout.frame_count, axis)[0].clone()
            inputs[_join_name("observation", key)] = leaf
        inputs |= frames
        if self._mask_width:
            inputs["action_masks"] = th.ones(count, self._mask_width, dtype=th.bool)
        if self.network.is_recurrent:
            inputs |= zip(_STATE_NAMES, map(th.tensor, self.network.create_hidden_state(count)), strict=False)
        if frames or self.network.is_recurrent:
            inputs["episode_start"] = th.ones(count, dtype=th.bool)
        return inputs

    def get_dynamic_axes(self, input_name: str) -> dict[int, str]:
        item_input_names = "observation", _join_name("observation", ITEMS_KEY), "action_masks"
        # The statistics of VecNormalize have a fixed number of items.
        if isinstance(self.policy, SetPolicy) and self._normalizer is None and input_name in item_input_names:
            return {0: "batch", 1: "items"}
        return {1 if input_name in _STATE_NAMES else 0: "batch"}

    def forward(self, inputs: dict[str, th.Tensor]) -> tuple[th.Tensor, ...]:
        leaves = {
            key: self._convert_observation(inputs[_join_name("observation", key)], key) for key in self._leaf_spaces
        }
        frames = {key: self._stack_frames(leaves[key], key, inputs) for key in self._layout.stack_axes}
        leaves |= frames
        samples, state = self._compute_mode(leaves.get("", leaves), inputs)
        samples = samples.unsqueeze(1).flatten(1)
        actions = [self._convert_action(samples[:, columns], space) for space, columns in self._action_parts.values()]
        return *actions, *frames.values(), *state

    def _convert_observation(self, leaf: th.Tensor, key: str) -> th.Tensor:
        """``VecTransposeImage``, ``VecNormalize`` and ``SpaceConverter.to_network``."""
        if key in self._layout.transposed_keys:
            leaf = leaf.permute(0, 3, 1, 2)
        if (normalizer := self._normalizer) is not None and key in normalizer.moments:
            moments = normalizer.moments[key]
            scaled = (leaf.double() - th.tensor(moments["mean"])) / th.tensor(
                np.sqrt(moments["var"] + normalizer.epsilon)
            )
            return scaled.float().clamp(-normalizer.clip_obs, normalizer.clip_obs)
        start = getattr(self._leaf_spaces[key], "start", 0)
        return leaf.long() - th.tensor(np.int64(start)) if np.any(start) else leaf

    def _stack_frames(self, leaf: th.Tensor, key: str, inputs: dict[str, th.Tensor]) -> th.Tensor:
        """``VecFrameStack``: the oldest frame is dropped, and an episode starts with frames of zeros."""
        frames, axis = inputs[_join_name("frames", key)], self._layout.stack_axes[key]
        frames = th.where(inputs["episode_start"].view(-1, *[1] * (frames.ndim - 1)), 0, frames)
        return th.cat([*frames.chunk(self._layout.frame_count, axis)[1:], leaf.to(frames.dtype)], axis)

    def _compute_mode(self, observations: Any, inputs: dict[str, th.Tensor]) -> tuple[th.Tensor, tuple[th.Tensor, ...]]:
        """The most probable sample, and a recurrent policy's next state."""
        network, masks = self.network, inputs.get("action_masks")
        if network.is_recurrent:
            state = [th.where(inputs["episode_start"][:, None], 0.0, inputs[name]) for name in _STATE_NAMES]
            features = BasePolicy.extract_features(self.policy, observations, self.policy.pi_features_extractor)
            outputs, next_state = self.policy.lstm_actor(features[None], tuple(state))
            return network.get_head_distribution(outputs[0], masks).mode(), next_state
        if masks is not None and not network.is_maskable:
            return network.get_distribution(observations, masks).mode(), ()
        mask_kwargs = {} if masks is None else {"action_masks": masks}
        return self.policy._predict(observations, deterministic=True, **mask_kwargs), ()

    def _convert_action(self, samples: th.Tensor, space: Any) -> th.Tensor:
        """``ActionConverter.to_env``, for samples (n, values)."""
        actions, dtype = samples.reshape(-1, *space.shape), th.from_numpy(np.empty(0, space.dtype)).dtype
        if not isinstance(space, spaces.Box):
            return (actions.long() + th.tensor(np.int64(getattr(space, "start", 0)))).to(dtype)
        is_integer = not dtype.is_floating_point
        working_dtype = th.float32 if dtype == th.float32 else th.float64
        low, high = (th.tensor(bound, dtype=working_dtype) for bound in (space.low, space.high))
        actions = actions.to(working_dtype)
        if self.policy.squash_output:
            actions = (low / 2 + high / 2) + (high / 2 - low / 2) * actions
        return th.minimum(th.maximum(actions.round() if is_integer else actions, low), high).to(dtype)


def _join_name(prefix: str, key: str) -> str:
    return f"{prefix}/{key}" if key else prefix
