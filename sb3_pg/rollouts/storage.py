"""Arrays that grow during collection, since the length of whole episodes is not known in advance."""

from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.preprocessing import get_action_dim, get_obs_shape

from sb3_pg.envs.spaces import Observation


class RolloutStorage:
    """The per-step arrays of a ``Rollout``, of shape (capacity, n_envs, ...), of which ``row_count`` rows are filled.

    :param mask_width: the number of flags in an action mask, or 0 without masks
    """

    def __init__(
        self, observation_space: Any, action_space: spaces.Space, n_envs: int, capacity: int, mask_width: int = 0
    ) -> None:
        def allocate_array(dtype: Any, *shape: int) -> np.ndarray:
            return np.zeros((capacity, n_envs, *shape), dtype=dtype)

        self.row_count, self._capacity = 0, capacity
        shape: Any = get_obs_shape(observation_space)
        self._is_dict = isinstance(shape, dict)
        self._observations = (
            {key: allocate_array(observation_space[key].dtype, *shape[key]) for key in shape}
            if self._is_dict
            else {"": allocate_array(observation_space.dtype, *shape)}
        )
        self._arrays = {
            "actions": allocate_array(np.float32, get_action_dim(action_space)),
            "rewards": allocate_array(np.float64),
            "episode_starts": allocate_array(bool),
            "dones": allocate_array(bool),
            "valid_steps": allocate_array(bool),
        }
        if mask_width:
            self._arrays["action_masks"] = allocate_array(bool, mask_width)

    def get_arrays(self) -> dict[str, Any]:
        """The arrays themselves, by their field name in ``Rollout``."""
        observations = dict(self._observations) if self._is_dict else self._observations[""]
        return {"observations": observations, "action_masks": None, **self._arrays}

    def add_observations_and_actions(
        self,
        observations: Observation,
        actions: np.ndarray,
        action_masks: np.ndarray | None,
        episode_starts: np.ndarray,
        valid_steps: np.ndarray,
    ) -> None:
        """Store the first half of a step. Call it before the env steps, since an env may overwrite its arrays."""
        row, arrays = self.row_count, self._arrays
        if row == 0:
            leaves = observations if isinstance(observations, dict) else {"": observations}
            self._observations = {key: _promote_dtype(array, leaves[key]) for key, array in self._observations.items()}
        if row == self._capacity:
            self._resize_arrays(row + row // 8 + 16)
        if isinstance(observations, dict):
            for key, array in self._observations.items():
                array[row] = observations[key].reshape(array.shape[1:])
        else:
            self._observations[""][row] = observations if observations.ndim > 1 else observations[:, None]
        arrays["actions"][row] = actions.reshape(len(actions), -1)
        arrays["episode_starts"][row] = episode_starts
        arrays["valid_steps"][row] = valid_steps
        if action_masks is not None:
            arrays["action_masks"][row] = action_masks

    def add_rewards_and_dones(self, rewards: np.ndarray, dones: np.ndarray) -> None:
        """Store the second half of a step."""
        self._arrays["rewards"][self.row_count] = rewards
        self._arrays["dones"][self.row_count] = dones
        self.row_count += 1

    def truncate_episodes(self, env_mask: np.ndarray) -> None:
        """End the episodes of the flagged envs at the last row."""
        self._arrays["dones"][self.row_count - 1, env_mask] = True

    def discard_steps(self, env_index: int, start_row: int) -> None:
        """Mark one env's steps from ``start_row`` on as not valid."""
        self._arrays["valid_steps"][start_row : self.row_count, env_index] = False

    def shrink_to_fit(self) -> None:
        if self.row_count < self._capacity:
            self._resize_arrays(self.row_count)

    def _resize_arrays(self, capacity: int) -> None:
        for arrays in (self._observations, self._arrays):
            for name in list(arrays):
                array = arrays.pop(name)  # NumPy resizes in place only through an array's sole reference
                shape = (capacity, *array.shape[1:])
                try:
                    array.resize(shape)  # in place, so that images are never duplicated
                except ValueError:  # a callback holds the array or a view of it
                    array = array.copy()
                    array.resize(shape, refcheck=False)
                arrays[name] = array
        self._capacity = capacity


def _promote_dtype(array: np.ndarray, values: np.ndarray) -> np.ndarray:
    """``VecNormalize`` returns floats even where its space declares integers."""
    return array.astype(np.float32) if values.dtype.kind == "f" and array.dtype.kind != "f" else array
