"""The return and length of each episode of a vector env, which SB3's ``Monitor`` gives for a single one."""

import time
from typing import Any

import numpy as np

from sb3_pg.envs.infos import extract_env_info


class EpisodeStatistics:
    """Sums the rewards, unless the env has its own monitor, which sees them before any wrapper scales them."""

    def __init__(self, n_envs: int) -> None:
        self.start_time = time.time()
        self._returns, self._lengths = np.zeros(n_envs), np.zeros(n_envs, dtype=np.int64)
        self._has_monitor = False

    def reset(self) -> None:
        self._returns[:] = self._lengths[:] = 0

    def record_step(self, rewards: np.ndarray, columns: dict[str, Any], valid_step_mask: np.ndarray) -> None:
        """Record one step of every env. ``valid_step_mask`` (n_envs,) is false for autoreset steps."""
        self._returns += rewards * valid_step_mask
        self._lengths += valid_step_mask

    def record_episode_end(self, index: int, info: dict[str, Any], columns: dict[str, Any]) -> dict[str, float] | None:
        """``info["episode"]`` for an env that is done, or None if its true episode continues."""
        episode = self._finish_episode(index)
        recorded = info.get("episode") or ("episode" in columns and extract_env_info(columns, index).get("episode"))
        if isinstance(recorded, dict) and recorded.keys() >= {"r", "l"}:
            self._has_monitor = True
            return episode | {"r": float(recorded["r"]), "l": int(recorded["l"])}
        return None if self._has_monitor and not info["TimeLimit.truncated"] else episode  # None: one life of a game

    def _finish_episode(self, index: int) -> dict[str, float]:
        episode = {"r": self._returns.item(index), "l": self._lengths.item(index), "t": time.time() - self.start_time}
        self._returns[index] = self._lengths[index] = 0
        return episode


class EnvPoolAtariStatistics(EpisodeStatistics):
    """Whole games of EnvPool's Atari with their true scores, whatever ``episodic_life`` and ``reward_clip`` say."""

    def record_step(self, rewards: np.ndarray, columns: dict[str, Any], valid_step_mask: np.ndarray) -> None:
        super().record_step(columns["reward"], columns, valid_step_mask)

    def record_episode_end(self, index: int, info: dict[str, Any], columns: dict[str, Any]) -> dict[str, float] | None:
        return (
            super().record_episode_end(index, info, columns)
            if info["terminated"] or info["TimeLimit.truncated"]
            else None
        )
