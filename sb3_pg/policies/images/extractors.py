"""The features extractor for the images that SB3's ``NatureCNN`` rejects."""

import inspect
import math
from typing import Any, NamedTuple

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.preprocessing import get_flattened_obs_dim, is_image_space
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor, CombinedExtractor, NatureCNN
from torch import nn

_MIN_NATURE_CNN_SIZE = 36


class ExtractorClasses(NamedTuple):
    encoder: Any
    flatten: Any
    cnn: Any
    combined: Any


def _define_extractor_classes() -> ExtractorClasses:
    """New, local classes, which cloudpickle stores as code. That code must not refer to this package."""
    min_nature_cnn_size, max_grid_size, max_unit_value = _MIN_NATURE_CNN_SIZE, 16, 16

    class ImageEncoder(nn.Module):
        """From observations as SB3 preprocesses them to (n, channels, height, width), with values of order 1."""

        def __init__(self, space: Any, normalized_image: bool) -> None:
            super().__init__()
            shape = space.shape if len(space.shape) == 3 else (1, *space.shape)
            # Two equal sizes are height and width. Otherwise the channels are the shorter of the outer axes.
            is_last = shape[0] == shape[1] or (shape[1] != shape[2] and shape[2] < shape[0])
            self.has_channels_last = is_last and len(space.shape) == 3
            channel_count = shape[2 if self.has_channels_last else 0]
            self.size: list[int] = list(shape[:2] if self.has_channels_last else shape[1:])
            limit = float(np.abs(np.float64([getattr(space, "low", 0), getattr(space, "high", 1)])).max())
            is_byte = is_image_space(space) and not normalized_image  # SB3 has divided these by 255
            self.scale = 1 / limit if 1 < limit < 2**16 and not is_byte else 1.0
            # A small grid of integers may hold identifiers, such as MiniGrid's 0 to 10 within bounds of 0 to 255.
            has_identifiers = space.dtype.kind in "iu" and max_unit_value < limit < 2**16
            self.identifier_scale = limit / 4 if has_identifiers and max(self.size) <= 2 * max_grid_size else 0.0
            self.channel_count = channel_count * (2 if self.identifier_scale else 1)

        def forward(self, images: th.Tensor) -> th.Tensor:
            if self.scale != 1:
                images = images * self.scale
            if images.ndim == 3:
                images = images[:, None]
            if self.has_channels_last:
                images = images.permute(0, 3, 1, 2)
            if self.identifier_scale:
                identifiers = (images * self.identifier_scale).clamp(-max_unit_value / 4, max_unit_value / 4)
                images = th.cat([images, identifiers], dim=1)
            return images

    class ChannelsLastFlatten(nn.Module):
        """Convolutions are fastest with the channels last in memory, and in that order flattening needs no copy."""

        def forward(self, images: th.Tensor) -> th.Tensor:
            return images.permute(0, 2, 3, 1).flatten(1)

    class SmallCNN(BaseFeaturesExtractor):
        """Convolutions of stride 2 down to 16×16 at most, one 3×3 convolution, and a linear layer.

        On a 10×10 grid it is the network of the MinAtar paper (Young and Tian, 2019).

        :param channel_count: the output channels of the first convolution; later ones have up to four times as many
        """

        def __init__(
            self,
            observation_space: Any,
            features_dim: int = 128,
            channel_count: int = 16,
            normalized_image: bool = False,
        ) -> None:
            super().__init__(observation_space, features_dim)
            encoder = ImageEncoder(observation_space, normalized_image)
            self.cnn = nn.Sequential(encoder)
            size, in_channels, out_channels = encoder.size, encoder.channel_count, channel_count
            while max(size) > max_grid_size:
                stride: Any = tuple(1 + (length > max_grid_size) for length in size)
                kernel_size: Any = tuple(2 + each for each in stride)
                self.cnn.extend([nn.Conv2d(in_channels, out_channels, kernel_size, stride, padding=1), nn.ReLU()])
                size = [length // each for length, each in zip(size, stride, strict=True)]
                in_channels, out_channels = out_channels, min(2 * out_channels, 4 * channel_count)
            padding = int(min(size) < 8)
            self.cnn.extend(
                [nn.Conv2d(in_channels, out_channels, 3, padding=padding), nn.ReLU(), ChannelsLastFlatten()]
            )
            flat_size = out_channels * math.prod(length + 2 * padding - 2 for length in size)
            self.linear = nn.Sequential(nn.Linear(flat_size, features_dim), nn.ReLU())

        def forward(self, observations: th.Tensor) -> th.Tensor:
            return self.linear(self.cnn(observations))

    class CombinedSmallCNN(CombinedExtractor):
        """SB3's extractor for Dict observations, with a ``SmallCNN`` for each image that is too small for its own."""

        def __init__(self, observation_space: Any, cnn_output_dim: int = 128, normalized_image: bool = False) -> None:
            BaseFeaturesExtractor.__init__(self, observation_space, features_dim=1)
            self.extractors, self._features_dim = nn.ModuleDict(), 0
            for key, space in observation_space.items():
                if is_image_space(space, normalized_image=normalized_image):
                    cnn_class = NatureCNN if min(space.shape[1:]) >= min_nature_cnn_size else SmallCNN
                    self.extractors[key] = cnn_class(space, cnn_output_dim, normalized_image=normalized_image)
                    self._features_dim += cnn_output_dim
                else:
                    self.extractors[key] = nn.Flatten()
                    self._features_dim += get_flattened_obs_dim(space)

    return ExtractorClasses(ImageEncoder, ChannelsLastFlatten, SmallCNN, CombinedSmallCNN)


ImageEncoder, ChannelsLastFlatten, SmallCNN, CombinedSmallCNN = _CLASSES = _define_extractor_classes()
for _class in _CLASSES:
    _class.__qualname__ = _class.__name__  # so that pickle finds these by name


def has_default_cnn(policy: Any) -> bool:
    """Whether the actor's extractor is of a class that a policy gets by default, and has a convolution."""
    extractor = policy.pi_features_extractor
    is_default = type(extractor) in (NatureCNN, SmallCNN, CombinedExtractor, CombinedSmallCNN)
    return is_default and any(isinstance(module, nn.Conv2d) for module in extractor.modules())


def reads_small_grids(policy: Any) -> bool:
    """Whether each of the policy's convolutions is that of a ``SmallCNN`` on a small grid."""
    modules = list(policy.modules())
    cnn_count = sum(type(module) is SmallCNN for module in modules)
    return 0 < cnn_count == sum(isinstance(module, nn.Conv2d) for module in modules)


def get_default_extractor_class(policy_class: Any) -> Any:
    """The default of the policy's ``features_extractor_class``, or None if it takes no such argument."""
    parameter = inspect.signature(policy_class).parameters.get("features_extractor_class")
    return parameter and parameter.default


def select_extractor_kwargs(
    policy_class: Any, space: Any, policy_kwargs: dict[str, Any], classes: ExtractorClasses = _CLASSES
) -> dict[str, Any]:
    """The policy's arguments that replace a default extractor which would reject the observation ``space``, or {}."""
    default_class = get_default_extractor_class(policy_class)
    if default_class is None or "features_extractor_class" in policy_kwargs:
        return {}
    normalized_image = not policy_kwargs.get("normalize_images", True)

    def is_image(leaf: Any) -> bool:
        return is_image_space(leaf, normalized_image=normalized_image)

    def fits_nature_cnn(leaf: Any) -> bool:
        return is_image(leaf) and min(leaf.shape[1:]) >= _MIN_NATURE_CNN_SIZE

    extractor_kwargs = {**(policy_kwargs.get("features_extractor_kwargs") or {}), "normalized_image": normalized_image}
    if default_class is NatureCNN and len(space.shape or ()) in (2, 3) and not fits_nature_cnn(space):
        net_arch = policy_kwargs.get("net_arch") or []  # SB3's default after a CNN
        return {
            "features_extractor_class": classes.cnn,
            "features_extractor_kwargs": extractor_kwargs,
            "net_arch": net_arch,
        }
    is_combined = default_class is CombinedExtractor and isinstance(space, spaces.Dict)
    if is_combined and any(is_image(leaf) and not fits_nature_cnn(leaf) for leaf in space.values()):
        return {"features_extractor_class": classes.combined, "features_extractor_kwargs": extractor_kwargs}
    return {}


def create_portable_extractor_policy(policy_class: Any, space: spaces.Space, policy_kwargs: dict[str, Any]) -> Any:
    """``policy_class``, or a local subclass that selects the same extractor without this package."""
    if not (
        extractor_kwargs := select_extractor_kwargs(policy_class, space, policy_kwargs, _define_extractor_classes())
    ):
        return policy_class

    class SmallCnnPolicy(policy_class):
        def __init__(self, *args: Any, **kwargs: Any) -> None:
            super().__init__(*args, **kwargs | extractor_kwargs)

    return SmallCnnPolicy
