"""Game scores for ale-py's ``AtariVectorEnv``, which clips rewards by default and reports no others."""

import inspect
import warnings
from typing import Any

import numpy as np

from sb3_pg.envs.episodes import EpisodeStatistics


def is_ale_vector_env(env: Any) -> bool:
    """Whether the unwrapped vector ``env`` is an ``AtariVectorEnv``, determined without importing ale-py."""
    return any(base.__name__ == "AtariVectorEnv" for base in type(env).__mro__)


def get_ale_arguments(env: Any) -> dict[str, Any] | None:
    """The constructor arguments of ``env``, or None if it does not come from ``gym.make_vec``, which records them."""
    if env.spec is None:
        return None
    names = inspect.signature(type(env)).parameters
    return {name: value for name, value in env.spec.kwargs.items() if name in names} | {"num_envs": env.num_envs}


def expose_raw_rewards(env: Any, arguments: dict[str, Any]) -> None:
    """Make ``env`` return its unclipped rewards as ``infos["reward"]``, as EnvPool does. Its rewards are unchanged."""
    if arguments.get("reward_clipping", True) and not isinstance(env.ale, _RewardClippingEmulator):
        env.ale = _RewardClippingEmulator(type(env)(**arguments | {"reward_clipping": False}).ale)


class _RewardClippingEmulator:
    """An ``ALEVectorInterface`` that clips rewards in Python, since the C++ code discards the raw ones."""

    def __init__(self, emulator: Any) -> None:
        self._emulator = emulator

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_emulator"), name)

    def recv(self) -> tuple[Any, ...]:
        observations, rewards, terminated, truncated, infos = self._emulator.recv()
        return observations, rewards.clip(-1, 1), terminated, truncated, {**infos, "reward": rewards}


class AleEpisodeStatistics(EpisodeStatistics):
    """Reports games instead of lives. A game ends when the emulator restarts, which resets its frame number.

    :param arguments: the result of ``get_ale_arguments``
    """

    def __init__(self, n_envs: int, arguments: dict[str, Any] | None, is_same_step: bool) -> None:
        super().__init__(n_envs)
        self._is_same_step = is_same_step
        self._restarts_on_life_loss = bool(arguments and arguments.get("episodic_life"))
        self._may_be_clipped = arguments is None
        self._frame_numbers, self._lives = np.zeros((2, n_envs), dtype=np.int64)
        self._has_restarted, self._has_lost_life = np.zeros((2, n_envs), dtype=bool)

    def record_step(self, rewards: np.ndarray, columns: dict[str, Any], valid_step_mask: np.ndarray) -> None:
        frame_numbers, lives = np.array(columns["episode_frame_number"]), np.array(columns["lives"])
        self._has_restarted, self._has_lost_life = frame_numbers < self._frame_numbers, lives < self._lives
        self._frame_numbers, self._lives = frame_numbers, lives
        if not self._is_same_step:
            is_unreported = self._has_restarted & (self._lengths > 0)
            self._restarts_on_life_loss |= bool(is_unreported.any())
            self._returns[is_unreported] = self._lengths[is_unreported] = 0
            valid_step_mask = valid_step_mask | (self._lengths > 0)  # the step after a lost life is part of the game
        rewards = columns.get("reward", rewards)
        self._may_be_clipped = self._may_be_clipped and bool(np.abs(rewards).max() <= 1)
        super().record_step(rewards, columns, valid_step_mask)

    def record_episode_end(self, index: int, info: dict[str, Any], columns: dict[str, Any]) -> dict[str, float] | None:
        if self._is_same_step:
            continues = not self._has_restarted[index]
        else:
            continues = bool(self._has_lost_life[index] and self._lives[index] > 0) and not self._restarts_on_life_loss
        if continues and not info["TimeLimit.truncated"]:
            return None
        if self._may_be_clipped:
            self._may_be_clipped = False
            warnings.warn(
                "This AtariVectorEnv appears to clip its rewards, so episode returns are not game scores. "
                "Create it with gym.make_vec, or pass reward_clipping=False.",
                stacklevel=1,
            )
        return self._finish_episode(index)
