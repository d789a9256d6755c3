"""Finding the run that ``--resume`` continues, and restoring its model."""

import inspect
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import yaml
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.logger import configure
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from torch.utils.tensorboard import SummaryWriter

from sb3_pg.zoo.config.parsing import HyperparameterConfig
from sb3_pg.zoo.training.checkpoints import RunProgress
from sb3_pg.zoo.training.run_directory import Checkpoint, find_latest_checkpoint, list_run_directories
from sb3_pg.zoo.training.saved_run import SavedRun

REPLAY_BUFFER_NAME = "replay_buffer.pkl"


@dataclass(frozen=True)
class ResumableRun:
    directory: Path
    arguments: dict[str, Any]
    config: HyperparameterConfig
    checkpoint: Checkpoint | None
    is_finished: bool


def load_run(directory: Path, env_name: str) -> ResumableRun:
    saved_run = SavedRun(directory / f"{env_name}.zip", env_name)
    config, checkpoint = saved_run.load_raw_config(), find_latest_checkpoint(directory, env_name)
    is_finished = False
    if checkpoint is not None and checkpoint.path == saved_run.model_path:
        progress = checkpoint.progress
        has_spent_budget = progress.timestep_count >= float(config["n_timesteps"])
        is_finished = has_spent_budget if progress.is_finished is None else progress.is_finished
    return ResumableRun(directory, saved_run.load_arguments(), config, checkpoint, is_finished)


def find_run(
    algo_directory: Path,
    env_name: str,
    *,
    config: HyperparameterConfig,
    explicit_config: HyperparameterConfig,
    explicit_arguments: dict[str, Any],
) -> ResumableRun | None:
    """Find the latest run that has the command's ``config``, or else one that contradicts nothing explicit in it.

    The second rule lets a user omit flags. It skips runs that were started with ``--resume``: those belong to the
    commands that a scheduler repeats, one of which may differ from another only by omitting a flag.
    """
    partial_matches = []
    for _, directory in list_run_directories(algo_directory, env_name):
        saved_run = SavedRun(directory / f"{env_name}.zip", env_name)
        arguments, saved_config = saved_run.load_arguments(), saved_run.load_raw_config()
        if not arguments or not _is_subset(explicit_arguments, arguments):
            continue
        has_same_source = arguments.get("trained_agent", "") == explicit_arguments.get("trained_agent", "")
        if has_same_source and saved_config.keys() == config.keys() and _is_subset(config, saved_config):
            return load_run(directory, env_name)
        if not arguments.get("resume") and _is_subset(explicit_config, saved_config):
            partial_matches.append(directory)
    runs = (load_run(directory, env_name) for directory in partial_matches)
    return next((run for run in runs if not run.is_finished or _was_resumed(run)), None)


def _was_resumed(run: ResumableRun) -> bool:
    return run.checkpoint is not None and run.checkpoint.progress.was_resumed


def _is_subset(subset: dict[str, Any], superset: dict[str, Any]) -> bool:
    # Values can be instances without __eq__, so their YAML is compared.
    return all(key in superset and yaml.dump(value) == yaml.dump(superset[key]) for key, value in subset.items())


def derive_seed(run_seed: int, timestep_count: int) -> int:
    """Return the seed of a resumed run's remainder, which must not repeat the episodes from its start."""
    return int(np.random.SeedSequence([run_seed, timestep_count]).generate_state(1)[0] % 10**9)


def restore_tensorboard_log(model: BaseAlgorithm, progress: RunProgress) -> None:
    """Log to the run's own directory. SB3 would choose the latest one, which may be another run's."""
    if (directory := progress.tensorboard_directory) is not None:
        SummaryWriter(directory, purge_step=progress.timestep_count + 1).close()  # hides the repeated timesteps
        model.set_logger(configure(directory, ["stdout", "tensorboard"] if model.verbose else ["tensorboard"]))


def restore_replay_buffer(model: OffPolicyAlgorithm, run: ResumableRun) -> None:
    if (path := run.directory / REPLAY_BUFFER_NAME).is_file():
        model.load_replay_buffer(path)
    else:  # after SIGKILL, the warm-up refills the buffer
        default = inspect.signature(type(model)).parameters["learning_starts"].default
        model.learning_starts = model.num_timesteps + int(run.config.get("learning_starts", default))
