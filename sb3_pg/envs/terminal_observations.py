"""Protection against envs that overwrite their terminal observation.

A vector env that resets within the step keeps a reference to the terminal observation. If the sub-env reuses one
array for all its observations, the reset replaces the contents with the first observation of the next episode.
"""

import warnings
from copy import deepcopy
from typing import Any

import gymnasium as gym
import numpy as np

from sb3_pg.envs.spaces import get_leaves


class CopyTerminalObservation(gym.Wrapper):
    """Prevents the overwrite, where the sub-envs are in this process."""

    def reset(self, **kwargs: Any) -> tuple[Any, dict[str, Any]]:
        return self.env.reset(**kwargs)

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        observation, reward, terminated, truncated, info = self.env.step(action)
        return deepcopy(observation) if terminated or truncated else observation, reward, terminated, truncated, info


class OverwriteDetector:
    """Detects the overwrite where it cannot be prevented, and reports the episode as terminated instead of truncated.

    An array is assumed to be reused if its terminal value has always equalled its value after the reset, and that is
    not because it was constant.
    """

    def __init__(self) -> None:
        self._previous_observations: Any = None
        self._is_reused_by_leaf: dict[int, bool] = {}

    def check_step(self, observations: Any, dones: Any, infos: Any) -> None:
        """Inspect one vector step, and edit the ``infos`` whose terminal observation was overwritten."""
        for index in np.flatnonzero(dones).tolist():
            info = infos[index]
            if (terminal := info.get("terminal_observation")) is None:
                continue
            self._record_evidence(terminal, observations, index)
            if info.get("TimeLimit.truncated") and any(self._is_reused_by_leaf.values()):
                info["TimeLimit.truncated"] = False
                warnings.warn(
                    "terminal_observation equals the observation after the reset, so the env appears to reuse its "
                    "observation array. Truncated episodes are treated as terminated, without bootstrapping. "
                    "Return a copy of the array from step().",
                    stacklevel=1,
                )
        self._previous_observations = observations

    def _record_evidence(self, terminal: Any, observations: Any, env_index: int) -> None:
        previous = self._previous_observations
        for key, (leaf, column) in enumerate(zip(get_leaves(terminal), get_leaves(observations), strict=False)):
            if not isinstance(leaf, np.ndarray) or not np.array_equal(leaf, column[env_index]):
                self._is_reused_by_leaf[key] = False
            elif previous is not None:
                # If the vector env reuses its own array, the previous value is lost.
                previous_column = get_leaves(previous)[key]
                if previous_column is column or not np.array_equal(leaf, previous_column[env_index]):
                    self._is_reused_by_leaf.setdefault(key, True)
