"""Gymnasium's vector infos, a dict of arrays, as SB3's list of dicts."""

from collections.abc import Sequence
from typing import Any

import numpy as np


def extract_env_info(columns: dict[Any, Any], index: int) -> dict[Any, Any]:
    """One env's info. In ``columns``, ``_key`` marks the envs that have ``key``."""
    info, markers = {}, {f"_{key}" for key in columns}
    for key, column in columns.items():
        marker = columns.get(f"_{key}")
        if key in markers or (marker is not None and not marker[index]):
            continue
        if isinstance(column, dict):
            info[key] = extract_env_info(column, index)
        else:
            info[key] = column[index] if np.ndim(column) else column
    return info


class LazyInfos(Sequence[dict[str, Any]]):
    """Each env's info, built on first access, since most are never read."""

    def __init__(self, columns: dict[str, Any], n_envs: int) -> None:
        self._columns = columns
        self._rows: list[dict[str, Any] | None] = [None] * n_envs

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return [self[row] for row in range(len(self))[index]]
        if self._rows[index] is None:
            self._rows[index] = {**extract_env_info(self._columns, index), "TimeLimit.truncated": False}
        return self._rows[index]

    def __setitem__(self, index: int, info: dict[str, Any]) -> None:
        self._rows[index] = info
