"""The returns of training episodes over time, in bounded memory."""

from collections.abc import Iterable
from typing import Any

import numpy as np

#: Rows of (mean timestep, mean return, episode count), each for the episodes that ended in one segment of training.
type EpisodeHistory = list[tuple[float, float, int]]

_MAX_ROW_COUNT = 1024


def record_episodes(history: EpisodeHistory, timestep: int, episode_infos: Iterable[dict[str, Any] | None]) -> None:
    """Append the episodes that a ``Monitor`` has reported by ``timestep``. A long history is merged in place."""
    if returns := [float(info["r"]) for info in episode_infos if info is not None]:
        history.append((float(timestep), sum(returns) / len(returns), len(returns)))
        if len(history) > _MAX_ROW_COUNT:
            history[:] = average_segments(history, _MAX_ROW_COUNT // 2)


def average_segments(history: EpisodeHistory, segment_count: int) -> EpisodeHistory:
    """Average the episodes in each of ``segment_count`` equal ranges of timesteps. An empty range gives no row."""
    if not history:
        return []
    timesteps, returns, counts = np.array(history).T
    _, indices = np.unique(np.ceil(timesteps * segment_count / max(timesteps.max(), 1)), return_inverse=True)
    totals = np.bincount(indices, counts)
    means = [(np.bincount(indices, counts * values) / totals).tolist() for values in (timesteps, returns)]
    return list(zip(*means, totals.astype(int).tolist(), strict=True))
