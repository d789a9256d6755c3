"""Recreating a saved run's env and model, for playback and for measurements."""

import argparse
from pathlib import Path
from typing import Any

from stable_baselines3.common.vec_env import VecEnv, unwrap_vec_normalize

from sb3_pg import Reinforce
from sb3_pg.algorithms.checkpoint import read_checkpoint
from sb3_pg.zoo.config.algorithms import PLUGIN_ALGORITHMS, select_policy
from sb3_pg.zoo.config.env_ids import check_env_registered
from sb3_pg.zoo.config.hyperparameters import ENV_KEYS
from sb3_pg.zoo.config.parsing import parse_kwargs
from sb3_pg.zoo.training.experiment import BaseExperimentManager
from sb3_pg.zoo.training.saved_run import SavedRun


def create_playback_env(
    env_id: str,
    env_kwargs: dict[str, Any],
    run: SavedRun | None = None,
    *,
    statistics_path: Path | None = None,
    n_envs: int = 1,
    seed: int = 0,
    monitor_directory: str | None = None,
) -> VecEnv:
    """Create an env with the arguments, wrappers and frozen statistics of ``run``.

    :param env_kwargs: overrides the run's
    :param statistics_path: replaces the run's ``VecNormalize`` statistics
    """
    check_env_registered(env_id)
    config: dict[str, Any] = {}
    if run is not None:
        config = {key: value for key, value in run.load_raw_config().items() if key in ENV_KEYS}
        # The unpatched Zoo records --env-kwargs in args.yml alone, where they replace those of the configuration.
        saved_kwargs = run.load_arguments().get("env_kwargs") or config.get("env_kwargs")
        env_kwargs = parse_kwargs("env_kwargs", saved_kwargs) | env_kwargs
        statistics_path = statistics_path or run.statistics_path
    manager = BaseExperimentManager(argparse.Namespace(), "", env_id, log_folder="", seed=seed, verbose=0)
    manager.save_path, manager.statistics_path = monitor_directory or "", statistics_path
    manager.requires_saved_statistics = run is not None
    manager.configure(
        config | {"n_timesteps": 0, "env_kwargs": env_kwargs, "vec_env": "subproc" if n_envs > 1 else "dummy"}
    )
    env = manager.create_envs(n_envs, no_log=monitor_directory is None)
    if (normalizer := unwrap_vec_normalize(env)) is not None:
        normalizer.training = normalizer.norm_reward = False
    return env


def create_untrained_model_and_env(
    env_id: str, env_kwargs: dict[str, Any], seed: int, overrides: dict[str, Any]
) -> tuple[Reinforce, VecEnv]:
    env = create_playback_env(env_id, env_kwargs)
    policy = select_policy("reinforce", env.observation_space)
    return Reinforce(policy, create_playback_env(env_id, env_kwargs), seed=seed, **overrides), env


def load_model(path: Path, **overrides: Any) -> Any:
    """Load a model of whichever of the plugin's algorithms saved ``path``."""
    content, metadata = read_checkpoint(path)
    algorithms: dict[str, Any] = {cls.algorithm: cls for cls in PLUGIN_ALGORITHMS.values()}  # type: ignore[attr-defined]
    return algorithms[metadata.algorithm].load(content, **overrides)


def load_model_and_env(
    path: Path, env_id: str, env_kwargs: dict[str, Any], statistics_path: Path | None, overrides: dict[str, Any]
) -> tuple[Any, VecEnv]:
    """Load one of the plugin's models from its zip file or run directory, and recreate its env."""
    env_name = env_id.replace("/", "-")
    if path.is_dir():
        path = path / f"{env_name}.zip"
    model = load_model(path, **overrides)
    run = SavedRun(path if path.is_file() else Path(f"{path}.zip"), env_name)
    if model.requires_vec_normalize and not (statistics_path or run.statistics_path):
        raise FileNotFoundError(
            f"{run.model_path} requires VecNormalize statistics, which are not in {run.config_directory}. "
            "Pass their file with --vec-normalize."
        )

    return model, create_playback_env(env_id, env_kwargs, run, statistics_path=statistics_path)
