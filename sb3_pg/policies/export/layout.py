"""How SB3's wrappers rearrange an env's observations on their way to the policy."""

from dataclasses import dataclass, field
from typing import Self

from stable_baselines3.common.vec_env import VecEnv, VecFrameStack, VecTransposeImage

from sb3_pg.envs.normalization import find_later_transforms
from sb3_pg.envs.vec_env import get_layers


@dataclass(frozen=True)
class ObservationLayout:
    """It holds builtins, to be saved with a model. The key of an observation that is not a Dict is ""."""

    #: The images that ``VecTransposeImage`` makes channel-first.
    transposed_keys: list[str] = field(default_factory=list)
    #: The ``n_stack`` of a ``VecFrameStack`` that is the only transform after ``VecNormalize``, and each key's axis.
    #: It pads with normalized zeros, which no stack of raw observations can express, so it must be exported too.
    frame_count: int = 1
    stack_axes: dict[str, int] = field(default_factory=dict)

    @classmethod
    def from_env(cls, env: VecEnv) -> Self:
        layers = [layer for layer in get_layers(env) if isinstance(layer, VecTransposeImage) and not layer.skip]
        transposed_keys = [key for layer in layers for key in vars(layer).get("image_space_keys", [""])]
        match find_later_transforms(env):
            case [VecFrameStack(stacked_obs=stack)] if not transposed_keys:
                stacks = vars(stack).get("sub_stacked_observations", {"": stack})
                return cls([], stack.n_stack, {key: each.stack_dimension for key, each in stacks.items()})
        return cls(transposed_keys)
