"""The activations that a CNN computed while acting, kept so that the update needs no forward pass of its own."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch as th
from stable_baselines3.common.preprocessing import is_image_space, preprocess_obs
from stable_baselines3.common.torch_layers import CombinedExtractor, NatureCNN
from torch import nn
from torch.nn.modules.module import _global_backward_hooks, _global_forward_hooks, _global_forward_pre_hooks
from torch.nn.utils import parameters_to_vector

from sb3_pg.envs.spaces import Observation, get_leaves
from sb3_pg.policies.images.extractors import ChannelsLastFlatten, CombinedSmallCNN, ImageEncoder, SmallCNN

_MAX_CPU_BYTES, _MAX_ACCELERATOR_BYTES = 300 * 2**20, 2**31  # 2,100 and 14,000 Atari frame stacks

#: Computes relu(layer(input)) for a convolution or a linear layer.
type LayerFunction = Callable[[Any, th.Tensor], th.Tensor]


def is_unmodified(module: nn.Module) -> bool:
    """Whether calling ``module`` runs its class's ``forward`` and nothing else."""
    hooks = module._forward_hooks, module._forward_pre_hooks, module._backward_hooks
    return "forward" not in vars(module) and not any(hooks)


def is_stock_cnn(extractor: Any) -> bool:
    """Whether ``extractor`` is SB3's CNN or ours, alone or for a Dict, with no layer replaced and no hook."""
    if _global_forward_hooks or _global_forward_pre_hooks or _global_backward_hooks or not is_unmodified(extractor):
        return False
    if type(extractor) in (CombinedExtractor, CombinedSmallCNN):
        branches = [each for each in extractor.extractors.values() if type(each) is not nn.Flatten]
        return bool(branches) and all(map(is_stock_cnn, branches))
    if type(extractor) not in (NatureCNN, SmallCNN) or {type(extractor.cnn), type(extractor.linear)} != {nn.Sequential}:
        return False
    layers = [*extractor.cnn, *extractor.linear]
    types = [type(layer) for layer in layers if type(layer) not in (ImageEncoder, ChannelsLastFlatten, nn.Flatten)]
    return (
        types == [nn.Conv2d, nn.ReLU] * (len(types) // 2 - 1) + [nn.Linear, nn.ReLU]
        and all(map(is_unmodified, [extractor.cnn, extractor.linear, *layers]))
        and all(getattr(layer, "padding_mode", "zeros") == "zeros" for layer in layers)
        and not any(isinstance(getattr(layer, "padding", 0), str) for layer in layers)
    )


class StockCnn:
    """The actor's extractor, for which ``is_stock_cnn`` holds, as one list of layers for each observation key."""

    def __init__(self, policy: Any) -> None:
        self.extractor = extractor = policy.pi_features_extractor
        self._policy, self._modules = policy, list(extractor.modules())
        space = policy.observation_space
        self._branches = []
        for key, branch in getattr(extractor, "extractors", {None: extractor}).items():
            leaf = space if key is None else space[key]
            layers = [branch] if type(branch) is nn.Flatten else [*branch.cnn, *branch.linear]
            layers = [layer for layer in layers if type(layer) is not nn.ReLU]
            self._branches.append((key, leaf, policy.normalize_images and is_image_space(leaf), layers))

    def is_current(self) -> bool:
        extractor = self._policy.pi_features_extractor
        return list(extractor.modules()) == self._modules and is_stock_cnn(extractor)

    def extract_features(self, observations: Any, compute_layer: LayerFunction) -> th.Tensor:
        """(n, features_dim). The trainable layers run in ``compute_layer``."""
        outputs = []
        for key, space, has_bytes, layers in self._branches:
            x: Any = observations if key is None else observations[key]
            # SB3 would inspect the space's bounds and allocate the image twice, in every call.
            x = x.to(th.float32, copy=True).div_(255) if has_bytes else preprocess_obs(x, space, normalize_images=False)
            for layer in layers:
                x = compute_layer(layer, x) if type(layer) in (nn.Conv2d, nn.Linear) else layer(x)
            outputs.append(x)
        return outputs[0] if len(outputs) == 1 else th.cat(outputs, dim=1)


class _ReplayedLayer(th.autograd.Function):
    """relu(layer(x)), whose value is already known, so that only its gradient is computed."""

    @staticmethod
    def forward(ctx: Any, x: th.Tensor, weight: th.Tensor, bias: th.Tensor, layer: Any, output: th.Tensor) -> Any:
        ctx.layer = layer
        ctx.save_for_backward(x, weight, output)
        return output.detach()

    @staticmethod
    @th.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: th.Tensor) -> tuple[th.Tensor | None, ...]:
        (x, weight, output), layer, is_needed = ctx.saved_tensors, ctx.layer, ctx.needs_input_grad[:3]
        gradient = th.ops.aten.threshold_backward(gradient, output, 0)
        if type(layer) is nn.Linear:
            gradients = gradient @ weight, gradient.T @ x, gradient.sum(0) if is_needed[2] else None
        else:
            geometry = layer.stride, layer.padding, layer.dilation, False, (0, 0), layer.groups
            gradients = th.ops.aten.convolution_backward(gradient, x, weight, [len(weight)], *geometry, is_needed)
        return *gradients, None, None


class ActivationCache:
    """The observations of the current rollout on the policy's device, with each layer's output, one row for each step.

    Rows are used only while the observations and the extractor's parameters are those that produced them, so a
    callback may edit either. Steps beyond the memory limit are not recorded.
    """

    def __init__(self, policy: Any) -> None:
        self._policy, self.cnn = policy, StockCnn(policy)
        self._arrays: dict[Any, th.Tensor] = {}
        self.clear()

    def __reduce__(self) -> Any:
        return type(None), ()  # a copy of the model starts without a cache

    def matches_policy(self, policy: Any) -> bool:
        return policy is self._policy and self.cnn.is_current()

    def clear(self) -> None:
        """Start a new rollout. The memory is kept, since touching new pages is slow."""
        self._row_count, self._is_full = 0, False
        self._parameter_vector: th.Tensor | None = None

    def record_features(self, observations: Observation, tensors: Any) -> th.Tensor:
        """Run the extractor on ``tensors``, which are ``observations`` on the device, and append one row for each."""
        columns = {("tensor", index): leaf for index, leaf in enumerate(get_leaves(tensors))}

        def compute_layer(layer: Any, x: th.Tensor) -> th.Tensor:
            return columns.setdefault(layer, layer(x).relu_())

        features = self.cnn.extract_features(tensors, compute_layer)
        if not self._is_full:
            arrays = {("array", index): th.as_tensor(leaf) for index, leaf in enumerate(get_leaves(observations))}
            self._append_rows({**columns, **arrays, "features": features}, len(features))
        return features

    def _append_rows(self, columns: dict[Any, th.Tensor], count: int) -> None:
        if not self._row_count:
            self._parameter_vector = parameters_to_vector(self.cnn.extractor.parameters())
            max_bytes = _MAX_CPU_BYTES if self._parameter_vector.is_cpu else _MAX_ACCELERATOR_BYTES
            self._max_row_count = max_bytes * count // sum(column.nbytes for column in columns.values())
        start, end = self._row_count, self._row_count + count
        if end > self._max_row_count:
            self._is_full = True
            return
        for key, column in columns.items():
            array = self._arrays.get(key)
            if array is None or array.shape[0] < end or (array.dtype, array.device) != (column.dtype, column.device):
                # A CPU maps pages only when they are touched, so its arrays never need to grow.
                capacity = self._max_row_count if column.is_cpu else min(2 * end, self._max_row_count)
                is_last = column.is_contiguous(memory_format=th.channels_last)
                larger = th.empty(
                    (capacity, *column.shape[1:]),
                    dtype=column.dtype,
                    device=column.device,
                    memory_format=th.channels_last if is_last else th.contiguous_format,
                )
                if array is not None:
                    larger[:start] = array[:start]
                array = self._arrays[key] = larger
            array[start:end] = column
        self._row_count = end

    def count_valid_rows(self, policy: Any, stored_observations: Observation) -> int:
        """The number of leading rows of ``stored_observations`` (T · n_envs, ...) whose activations are recorded."""
        count, extractor = self._row_count, self.cnn.extractor
        if not count or not self.matches_policy(policy):
            return 0
        for index, leaf in enumerate(get_leaves(stored_observations)):
            recorded = self._arrays["array", index][:count].numpy()
            if len(leaf) < count or not _have_equal_values(recorded, leaf[:count]):
                return 0
        assert self._parameter_vector is not None
        with th.no_grad():
            return count * th.equal(self._parameter_vector, parameters_to_vector(extractor.parameters()))

    def get_features(self, rows: np.ndarray) -> th.Tensor:
        """(n, features_dim), without a gradient."""
        return self._select_rows("features", rows)

    def replay_features(self, rows: np.ndarray) -> th.Tensor:
        """(n, features_dim), differentiable with respect to the extractor's parameters."""
        space = self._policy.observation_space
        leaves = [self._select_rows(("tensor", index), rows) for index in range(len(get_leaves(space)))]
        observations = leaves[0] if space.shape else dict(zip(sorted(space.keys()), leaves, strict=True))

        def replay_layer(layer: Any, x: th.Tensor) -> th.Tensor:
            return _ReplayedLayer.apply(x, layer.weight, layer.bias, layer, self._select_rows(layer, rows))

        return self.cnn.extract_features(observations, replay_layer)

    def _select_rows(self, key: Any, rows: np.ndarray) -> th.Tensor:
        """``rows`` ascend, so without gaps they are a slice, which needs no copy."""
        array = self._arrays[key]
        return array[rows[0] : rows[-1] + 1] if rows[-1] - rows[0] == len(rows) - 1 else array[rows]


def _have_equal_values(recorded: np.ndarray, stored: np.ndarray) -> bool:
    # A comparison of 8 bytes at a time takes a fraction of the time.
    recorded, stored = recorded.astype(stored.dtype, copy=False).ravel(), stored.ravel()
    dtype = f"u{np.gcd(stored.nbytes, 8)}"
    return np.array_equal(recorded.view(dtype), stored.view(dtype))
