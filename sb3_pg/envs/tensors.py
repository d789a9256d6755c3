"""Conversion for vector envs that give and take torch tensors, as GPU simulators do."""

from typing import Any

import numpy as np
import torch as th


def find_device(values: Any) -> th.device | None:
    """The device of the first tensor in nested dicts and tuples, or None if they hold none."""
    if isinstance(values, dict | tuple):
        members = values.values() if isinstance(values, dict) else values
        return next((device for member in members if (device := find_device(member)) is not None), None)
    return values.device if isinstance(values, th.Tensor) else None


def convert_to_arrays(values: Any) -> Any:
    """Nested dicts, tuples and lists with an array for each tensor. It shares the memory of a tensor on the CPU."""
    if isinstance(values, th.Tensor):
        return (values.float() if values.dtype == th.bfloat16 else values).numpy(force=True)  # NumPy has no bfloat16
    return _map_members(convert_to_arrays, values)


def convert_to_tensors(values: Any, device: th.device) -> Any:
    """Nested dicts, tuples and lists with a copy on ``device`` for each array."""
    if isinstance(values, np.ndarray):
        return th.tensor(values, device=device)
    return _map_members(lambda member: convert_to_tensors(member, device), values)


def _map_members(function: Any, values: Any) -> Any:
    if isinstance(values, dict):
        return {key: function(member) for key, member in values.items()}
    return type(values)(map(function, values)) if type(values) in (tuple, list) else values
