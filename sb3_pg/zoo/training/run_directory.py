"""Listing, creating and locking run directories, and rolling their logs back to a checkpoint."""

import itertools
import os
import re
import zipfile
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from filelock import BaseFileLock, FileLock, Timeout

from sb3_pg.zoo.training.checkpoints import RECOVERY_MODEL_NAME, RunProgress, load_progress

_LOCK_NAME = ".lock"


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    progress: RunProgress


def list_run_directories(algo_directory: Path, env_name: str) -> list[tuple[int, Path]]:
    """List the (run id, directory) pairs of an env, latest first. The Zoo would read the path as a glob pattern."""
    pattern = re.compile(rf"{re.escape(env_name)}_(\d+)(_[0-9a-f-]{{36}})?")  # --uuid adds the suffix
    matches = ((pattern.fullmatch(path.name), path) for path in algo_directory.glob("*/"))
    return sorted(((int(match[1]), path) for match, path in matches if match), reverse=True)


def lock_run_directory(directory: Path) -> BaseFileLock | None:
    """Acquire the directory's lock, or return None if another process holds it. A dead process holds no lock."""
    lock = FileLock(directory / _LOCK_NAME, blocking=False)
    try:
        lock.acquire()
    except Timeout:
        return None
    return lock


def create_run_directory(
    algo_directory: Path, env_name: str, name_suffix: str, *, reuse_empty: bool
) -> tuple[Path, BaseFileLock]:
    """Create and lock the directory of a new run. Concurrent runs get different ones.

    :param reuse_empty: prefer a directory whose run was killed before it recorded its arguments
    """
    runs = list_run_directories(algo_directory, env_name)
    for _, directory in runs if reuse_empty else []:
        if _is_empty(directory) and (lock := lock_run_directory(directory)):
            if _is_empty(directory):  # its run may have started and ended since the first check
                return directory, lock
            lock.release()
    for run_id in itertools.count(runs[0][0] + 1 if runs else 1):
        directory = algo_directory / f"{env_name}_{run_id}{name_suffix}"
        with suppress(FileExistsError):
            directory.mkdir(parents=True)
            if lock := lock_run_directory(directory):
                break
    assert lock is not None
    return directory, lock


def _is_empty(directory: Path) -> bool:
    return not any(any(directory.glob(pattern)) for pattern in ("*/args.yml", "*.zip", "*.monitor.csv"))


def find_latest_checkpoint(directory: Path, env_name: str) -> Checkpoint | None:
    """Find the intact model with the most timesteps. The final model wins a tie."""
    paths = [directory / name for name in (f"{env_name}.zip", RECOVERY_MODEL_NAME, "best_model.zip")]
    checkpoints = []
    for path in filter(Path.is_file, [*paths, *directory.glob("rl_model_*_steps.zip")]):
        try:
            checkpoints.append(Checkpoint(path, load_progress(path)))
        except zipfile.BadZipFile:
            print(f"Skipping {path}, which is damaged.")
    return max(checkpoints, key=lambda checkpoint: checkpoint.progress.timestep_count, default=None)


def roll_back_logs(directory: Path, checkpoint: Checkpoint | None) -> None:
    """Remove the training episodes after ``checkpoint``, whose timesteps are repeated, and partly written files."""
    monitor_sizes = {} if checkpoint is None else checkpoint.progress.monitor_sizes
    for path in directory.glob("*.monitor.csv") if monitor_sizes is not None else []:
        if monitor_sizes and path.name in monitor_sizes:
            os.truncate(path, min(monitor_sizes[path.name], path.stat().st_size))
        else:
            path.unlink()
    for path in directory.rglob(".*.tmp"):
        path.unlink()
