"""Validation of what an env returns, and conversion of its rewards to floats."""

from typing import Any

import gymnasium as gym
import numpy as np

_NON_SCALAR_TYPES = (np.ndarray, list, tuple, type(None))


def convert_reward(reward: Any) -> float:
    """``float(reward)``, extended to one-element arrays, and to ``None`` as NaN, which the collector then reports."""
    if not isinstance(reward, _NON_SCALAR_TYPES):
        return float(reward)
    array = np.asarray(reward, dtype=float)
    if array.size != 1:
        raise ValueError(f"A reward must be a scalar; got an array of shape {array.shape}.")
    return array.item()


def convert_rewards(rewards: Any, n_envs: int) -> np.ndarray:
    """The rewards of one vector step as a new float64 array of shape (n_envs,)."""
    if isinstance(rewards, np.ndarray) and rewards.dtype.kind != "O":
        return rewards.astype(np.float64).reshape(n_envs)
    return np.array([convert_reward(reward) for reward in rewards], dtype=np.float64).reshape(n_envs)


class OutputValidator(gym.Wrapper):
    """Applies ``convert_reward`` to each reward, and reports an env that follows Gym's former API."""

    def reset(self, **kwargs: Any) -> tuple[Any, dict[str, Any]]:
        # gym.Wrapper would add options=None, which SB3 does not require an env to take.
        result = self.env.reset(**kwargs)
        if not isinstance(result, tuple | list) or len(result) != 2:
            raise ValueError(f"The env's reset must return (observation, info); got {type(result).__name__}.")
        return result

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        result = self.env.step(action)
        if len(result) != 5:
            raise ValueError(
                "The env's step must return (observation, reward, terminated, truncated, info); "
                f"got {len(result)} values."
            )
        observation, reward, terminated, truncated, info = result
        return observation, reward if isinstance(reward, float) else convert_reward(reward), terminated, truncated, info
