"""Action masks, in sb3-contrib's layout: one flag for each choice of each action component."""

from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.callbacks import BaseCallback, CallbackList, EvalCallback, EventCallback

from sb3_pg.envs.composite.actions import FlatActionSpace
from sb3_pg.envs.composite.paths import index_by_path
from sb3_pg.envs.spaces import get_category_counts
from sb3_pg.envs.vec_env import has_action_masks


class MaskConverter:
    """Validates the result of ``action_masks()`` and converts it to an array."""

    def __init__(self, action_space: spaces.Space) -> None:
        counts = get_category_counts(action_space)
        self._action_space = action_space
        self.width = sum(counts)
        self.offsets = np.cumsum([0, *counts[:-1]])
        parts = action_space.parts if isinstance(action_space, FlatActionSpace) else {}
        self._width_by_path = {path: sum(get_category_counts(part.space)) for path, part in parts.items()}

    def convert_to_array(self, masks: Any, row_count: int) -> np.ndarray:
        """``masks`` as booleans. Those of a composite action may have its structure, in each row or as a whole."""
        if self._width_by_path and _is_sequence_of_rows(masks, row_count):
            return np.stack([self._join_parts(row, 1).ravel() for row in masks])
        return self._join_parts(masks, row_count)

    def _join_parts(self, masks: Any, row_count: int) -> np.ndarray:
        is_structured = isinstance(masks, dict) or (isinstance(masks, tuple) and not all(map(np.isscalar, masks)))
        if not (self._width_by_path and is_structured):
            return np.asarray(masks, dtype=bool)
        leaves = index_by_path(masks, self._width_by_path)
        given_paths = [path for path, leaf in leaves.items() if leaf is not None]
        if unknown_paths := [path for path in given_paths if not self._width_by_path.get(path)]:
            raise ValueError(
                f"The action mask has {unknown_paths}, which are not discrete parts of {self._action_space}."
            )
        blocks = []
        for path, width in self._width_by_path.items():
            flags = (
                np.asarray(leaves[path], dtype=bool) if path in given_paths else np.ones((row_count, width), dtype=bool)
            )
            if flags.size != row_count * width:
                raise ValueError(
                    f"The action mask of {path!r} must have shape ({row_count}, {width}); got {flags.shape}."
                )
            blocks.append(flags.reshape(row_count, width))
        return np.concatenate(blocks, axis=1)

    def __call__(self, masks: Any, row_count: int, row_name: str = "env") -> np.ndarray:
        """Booleans of shape (row_count, width), with a legal choice in every component."""
        if not self.width:
            raise ValueError(f"Action masks need a discrete action space; got {self._action_space}.")
        flags = self.convert_to_array(masks, row_count)
        if flags.size != row_count * self.width:
            raise ValueError(
                f"An action mask for {self._action_space} has {self.width} flags; "
                f"got shape {flags.shape} for {row_count} {row_name}(s)."
            )
        flags = flags.reshape(row_count, self.width)
        has_choice = np.logical_or.reduceat(flags, self.offsets, axis=1)
        if np.count_nonzero(has_choice) < has_choice.size:
            row, component = np.argwhere(~has_choice)[0]
            where = f" for action component {component}" if len(self.offsets) > 1 else ""
            raise ValueError(f"The action mask of {row_name} {row} is all false{where}: no action is legal.")
        return flags


def _is_sequence_of_rows(masks: Any, row_count: int) -> bool:
    """A tuple may be either: the mask of a ``Tuple``, or what a Gymnasium vector env's ``call`` returns."""
    if isinstance(masks, dict) or (isinstance(masks, np.ndarray) and masks.dtype != object):
        return False
    return len(masks) == row_count and all(isinstance(row, dict | tuple) or np.ndim(row) == 1 for row in masks)


def check_evaluations_use_masks(callback: BaseCallback | None) -> None:
    """Reject SB3's ``EvalCallback`` on an env with masks: it would evaluate illegal actions."""
    if type(callback) is EvalCallback and has_action_masks(callback.eval_env):
        raise ValueError(
            "EvalCallback passes no action masks, and its env has them. "
            "Use sb3_contrib.common.maskable.callbacks.MaskableEvalCallback."
        )
    if isinstance(callback, CallbackList):
        for child in callback.callbacks:
            check_evaluations_use_masks(child)
    elif isinstance(callback, EventCallback):
        check_evaluations_use_masks(callback.callback)
