"""Pickling of what a worker needs from the learner's process: env factories and the policy."""

import io
import pickle
import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from types import NoneType
from typing import Any

import cloudpickle
import gymnasium as gym
import numpy as np
import torch as th
from gymnasium.envs.registration import EnvSpec, load_env_creator
from torch import nn

type EnvFactory = Callable[[], gym.Env]


def serialize_env_factories(env_fns: Sequence[EnvFactory]) -> bytes:
    """``env_fns``, and the registrations that they may refer to, since a new process has only Gymnasium's own."""
    content = cloudpickle.dumps(list(env_fns))
    specs = [_resolve_entry_point(spec) for spec in gym.registry.values() if spec.name.encode() in content]
    return cloudpickle.dumps((specs, content))


def deserialize_env_factories(data: bytes) -> list[EnvFactory]:
    specs, content = pickle.loads(data)
    gym.registry.update({spec.id: spec for spec in specs})
    warnings.filterwarnings("ignore", ".*Overriding environment")  # an env's package registers it again on import
    return pickle.loads(content)


def _resolve_entry_point(spec: EnvSpec) -> EnvSpec:
    """A worker cannot import the learner's ``__main__``, so a class that is defined there is sent by value."""
    if isinstance(spec.entry_point, str) and spec.entry_point.startswith("__main__:"):
        creator: Any = load_env_creator(spec.entry_point)
        return replace(spec, entry_point=creator)
    return spec


def serialize_policy(policy: Any) -> bytes:
    """A pickle of ``policy`` on the CPU, without its optimizer, its gradients or its last distribution.

    The modules are sent with their weights, so workers also follow a callback that replaces a layer.
    """
    members = [each for value in vars(policy.action_dist).values() for each in _get_list_items(value)]
    distributions = [each for each in members if isinstance(each, th.distributions.Distribution)]
    try:
        _PolicyPickler(file := io.BytesIO(), omitted=[policy.optimizer, *distributions]).dump(policy)
    except (TypeError, pickle.PicklingError) as error:
        raise TypeError(f"WorkerVecEnv sends the policy to its workers, but it cannot be pickled: {error}") from error
    return file.getvalue()


def _get_list_items(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


class _PolicyPickler(cloudpickle.Pickler):
    def __init__(self, file: io.BytesIO, omitted: list[Any]) -> None:
        super().__init__(file)
        self._omitted_ids = set(map(id, omitted))

    def reducer_override(self, item: Any) -> Any:
        if id(item) in self._omitted_ids:
            return NoneType, ()
        if isinstance(item, th.device):
            return th.device, ("cpu",)
        if type(item) in (th.Tensor, nn.Parameter) and item.layout == th.strided:  # far faster than torch's own pickle
            content = item.detach().cpu().contiguous().view(-1).view(th.uint8).numpy()
            return _restore_tensor, (content, item.dtype, tuple(item.shape), type(item) is nn.Parameter)
        return super().reducer_override(item)


def _restore_tensor(content: np.ndarray, dtype: th.dtype, shape: tuple[int, ...], is_parameter: bool) -> th.Tensor:
    # The copy has torch's alignment, on which the rounding of a matrix product can depend.
    tensor = th.empty(shape, dtype=dtype)
    tensor.view(-1).view(th.uint8).numpy()[:] = content
    return nn.Parameter(tensor, requires_grad=False) if is_parameter else tensor
