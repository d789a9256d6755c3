"""Addressing the leaves of nested dicts and tuples by path, such as ``"robot/joints/0"``."""

from collections.abc import Collection
from typing import Any

import numpy as np
from gymnasium import spaces


def is_composite(space: spaces.Space) -> bool:
    return space.shape is None and isinstance(space, spaces.Dict | spaces.Tuple)  # isinstance is slow for an ABC


def index_by_path(value: Any, leaf_paths: Collection[str] = (), *, allows_rows: bool = False) -> dict[str, Any]:
    """The leaves of a space or of one of its values, in the order of iteration.

    :param leaf_paths: the paths at which a tuple, list or array is a leaf, and not the value of a ``Tuple``
    :param allows_rows: read a list or array of dicts or tuples as a batch, and return each leaf as a list of rows
    """
    leaves: dict[str, Any] = {}
    _collect_leaves(value, "", leaf_paths, allows_rows, leaves)
    return leaves


def _collect_leaves(
    value: Any, path: str, leaf_paths: Collection[str], allows_rows: bool, leaves: dict[str, Any]
) -> None:
    is_mapping = isinstance(value, dict) or (path not in leaf_paths and isinstance(value, spaces.Dict))
    if not is_mapping and (path in leaf_paths or not _is_sequence(value)):
        if path in leaves:
            raise ValueError(f"Two members of a Dict have the same path, {path!r}. Rename one of the keys.")
        leaves[path] = value
    elif allows_rows and _has_rows(value):
        rows: list[dict[str, Any]] = [{} for _ in value]
        for row, row_leaves in zip(value, rows, strict=True):
            _collect_leaves(row, path, leaf_paths, False, row_leaves)
        keys = dict.fromkeys(key for row in rows for key in row)
        leaves |= {key: [row.get(key) for row in rows] for key in keys}
    else:
        for key, member in value.items() if is_mapping else enumerate(value):
            _collect_leaves(member, f"{path}/{key}" if path else str(key), leaf_paths, allows_rows, leaves)


def _is_sequence(value: Any) -> bool:
    return isinstance(value, tuple | list | spaces.Tuple) or (isinstance(value, np.ndarray) and value.ndim > 0)


def _has_rows(value: Any) -> bool:
    if isinstance(value, np.ndarray) and value.ndim > 1:  # NumPy has stacked tuples of numbers
        return True
    return isinstance(value, list | np.ndarray) and len(value) > 0 and isinstance(value[0], dict | tuple)


def index_steps_by_path(steps: Any, leaf_paths: Collection[str]) -> dict[str, Any]:
    """The leaves of n steps, given as a sequence of steps or as one dict or tuple of arrays (n, ...)."""
    leaves = index_by_path(steps, leaf_paths, allows_rows=True)
    if isinstance(steps, tuple) and leaves.keys() != set(leaf_paths):  # a tuple of steps, as zip(*pairs) returns
        return index_by_path(list(steps), leaf_paths, allows_rows=True)
    return leaves
