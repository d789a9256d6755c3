"""The progress bar of ``sb3-pg train``."""

import itertools
import sys
import time
from typing import Any

from stable_baselines3.common.callbacks import BaseCallback
from tqdm import tqdm

_RECENT_EPISODE_COUNT = 10
_REFRESH_INTERVAL_SECONDS = 0.2
#: Without a terminal, the bar is printed on a new line after each of this many equal parts of the budget.
_PIPED_LINE_COUNT = 10
_BAR_FORMAT = "{percentage:3.0f}%|{bar:20}| {n_fmt}/{total_fmt} steps [{elapsed}<{remaining}{postfix}]"


class ProgressCallback(BaseCallback):
    """Shows the timesteps so far, the remaining time and the mean return of the latest training episodes."""

    def __init__(self, total_timesteps: int, initial_timestep: int) -> None:
        super().__init__()
        self._total_timesteps, self._initial_timestep = total_timesteps, initial_timestep
        self._is_terminal = sys.stdout.isatty()
        self._bar: tqdm | None = None
        self._start_time = self._refresh_deadline = 0.0
        self._printed_part = initial_timestep * _PIPED_LINE_COUNT // total_timesteps

    def _on_training_start(self) -> None:
        self._start_time = time.monotonic()
        if self._is_terminal:
            self._bar = tqdm(file=sys.stdout, **self._get_bar_options())

    def _on_step(self) -> bool:
        if self._is_terminal:
            if time.monotonic() >= self._refresh_deadline:
                self._show_progress()
        else:
            part = self.num_timesteps * _PIPED_LINE_COUNT // self._total_timesteps
            if self._printed_part < part < _PIPED_LINE_COUNT:  # the last line is printed when training ends
                self._printed_part = part
                self._show_progress()
        return True

    def _on_training_end(self) -> None:
        self._show_progress()
        self.close()

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()

    def _get_bar_options(self) -> dict[str, Any]:
        return {
            "total": self._total_timesteps,
            "initial": self._initial_timestep,
            "unit_scale": True,
            "bar_format": _BAR_FORMAT,
        }

    def _show_progress(self) -> None:
        episodes = itertools.islice(reversed(self.model.ep_info_buffer or []), _RECENT_EPISODE_COUNT)
        returns = [episode["r"] for episode in episodes]
        text = f"return {sum(returns) / len(returns):.5g}" if returns else ""
        timestep = min(self.model.num_timesteps, self._total_timesteps)  # the last batch may exceed the budget
        if self._bar is not None:
            self._bar.n = timestep
            self._bar.set_postfix_str(text)
            self._refresh_deadline = time.monotonic() + _REFRESH_INTERVAL_SECONDS
        else:
            elapsed = time.monotonic() - self._start_time
            line = tqdm.format_meter(timestep, elapsed=elapsed, postfix=text, ascii=True, **self._get_bar_options())
            print(line, flush=True)
