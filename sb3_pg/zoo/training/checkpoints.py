"""Saving a model with its ``VecNormalize`` statistics and the run's progress, so that the run can resume from it."""

import io
import json
import time
import zipfile
from dataclasses import asdict, dataclass
from pathlib import Path

from stable_baselines3.common.base_class import BaseAlgorithm

from sb3_pg.utils.files import write_atomically
from sb3_pg.zoo.training.normalization import save_statistics
from sb3_pg.zoo.training.scheduling import EvenlySpacedCallback

RECOVERY_MODEL_NAME = "last_model.zip"
RECOVERY_INTERVAL_SECONDS = 10
_PROGRESS_MEMBER = "sb3_pg/progress.json"  # SB3's loader ignores it


@dataclass(frozen=True)
class RunProgress:
    timestep_count: int
    #: The size in bytes of each monitor file. None: the model was saved without this record.
    monitor_sizes: dict[str, int] | None = None
    tensorboard_directory: str | None = None
    is_finished: bool | None = None
    was_resumed: bool = False


def save_checkpoint(
    model: BaseAlgorithm, path: Path, env_name: str, *, is_finished: bool = False, was_resumed: bool = False
) -> None:
    """Write the statistics first and the zip atomically, so that a zip which exists is always usable."""
    monitor_sizes = {file.name: file.stat().st_size for file in path.parent.glob("*.monitor.csv")}
    tensorboard_directory = model.logger.get_dir() if model.tensorboard_log else None
    progress = RunProgress(int(model.num_timesteps), monitor_sizes, tensorboard_directory, is_finished, was_resumed)
    content = io.BytesIO()
    model.save(content)
    with zipfile.ZipFile(content, "a") as archive:
        archive.writestr(_PROGRESS_MEMBER, json.dumps(asdict(progress)))
    save_statistics(model, path, env_name)
    write_atomically(path, content.getvalue())


def load_progress(path: Path) -> RunProgress:
    with zipfile.ZipFile(path) as archive:
        if _PROGRESS_MEMBER in archive.namelist():
            return RunProgress(**json.loads(archive.read(_PROGRESS_MEMBER)))
        return RunProgress(json.loads(archive.read("data"))["num_timesteps"])


class PeriodicCheckpointCallback(EvenlySpacedCallback):
    """Saves a numbered checkpoint every ``save_freq`` calls, and overwrites the recovery checkpoint on a timer."""

    def __init__(self, run_directory: Path, env_name: str, save_freq: int | None) -> None:
        super().__init__()
        self._run_directory, self._env_name, self._save_freq = run_directory, env_name, save_freq
        self._recovery_deadline = time.monotonic() + RECOVERY_INTERVAL_SECONDS

    def _on_step(self) -> bool:
        if self._save_freq is not None and self.n_calls % self._save_freq == 0:
            self._save(f"rl_model_{self.num_timesteps}_steps.zip")
        elif time.monotonic() >= self._recovery_deadline:
            self._save(RECOVERY_MODEL_NAME)
        return True

    def _save(self, file_name: str) -> None:
        start_time = time.monotonic()
        save_checkpoint(self.model, self._run_directory / file_name, self._env_name)
        end_time = time.monotonic()
        # A large model is saved less often, so that recovery checkpoints take at most 1% of the time.
        self._recovery_deadline = end_time + max(RECOVERY_INTERVAL_SECONDS, 100 * (end_time - start_time))
