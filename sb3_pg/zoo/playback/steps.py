"""Replacements for the steps of the Zoo's ``enjoy`` and ``record_video`` scripts."""

import re
from collections import ChainMap
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from rl_zoo3.utils import ALGOS
from stable_baselines3.common.vec_env import VecEnv

from sb3_pg.zoo.config.algorithms import ADDED_ALGORITHMS, PLUGIN_ALGORITHMS
from sb3_pg.zoo.config.env_ids import check_env_registered
from sb3_pg.zoo.playback.frames import Uint8FrameWrapper
from sb3_pg.zoo.playback.loading import create_playback_env
from sb3_pg.zoo.training.evaluation import bind_action_masks
from sb3_pg.zoo.training.run_directory import list_run_directories
from sb3_pg.zoo.training.saved_run import SavedRun


class Playback:
    """Both scripts find a model, create its env and load it, in that order."""

    def __init__(self, *, records_video: bool) -> None:
        self._records_video = records_video

    def find_model_path(
        self,
        exp_id: int,
        log_directory: str,
        algo: str,
        env_name: Any,
        load_best: bool,
        checkpoint_step: int | None,
        load_last_checkpoint: bool,
    ) -> tuple[str, str, str]:
        """Return the name for a video, the model's path and its run directory."""
        directory = Path(log_directory, algo)
        if exp_id == 0:
            candidates = [path for _, path in list_run_directories(directory, env_name)]
        else:
            candidates = [directory := directory / f"{env_name}_{exp_id}" if exp_id > 0 else directory]
        for run_directory in candidates:
            name, file_name, step = "final-model", f"{env_name}.zip", checkpoint_step
            if load_last_checkpoint and step is None:
                paths = run_directory.glob("rl_model_*_steps.zip")
                step = max((int(path.name.split("_")[-2]) for path in paths), default=0)
            if load_best:
                name, file_name = "best-model", "best_model.zip"
            elif step is not None:
                name, file_name = f"checkpoint-{step}", f"rl_model_{step}_steps.zip"
            if (model_path := run_directory / file_name).is_file():
                check_env_registered(env_name.gym_id)
                self._run = SavedRun(model_path, env_name)
                self._run.check_readable()  # the Zoo's errors would not name a damaged file
                return f"{name}-{algo}-{env_name}", str(model_path), str(run_directory)
        # For its own algorithms, a ValueError makes the Zoo download a published agent into rl-trained-agents.
        raise (FileNotFoundError if algo in ADDED_ALGORITHMS else ValueError)(
            f"No run of {algo} on {env_name.gym_id} has saved the requested agent in {directory.absolute()}. "
            "Train one, or select another algorithm with --algo or another log directory with -f."
        )

    def create_env(
        self,
        env_id: str,
        *,
        n_envs: int,
        seed: int,
        log_dir: str | None,
        should_render: bool,
        env_kwargs: dict[str, Any],
        **_unused_kwargs: Any,
    ) -> VecEnv:
        if should_render and "render_mode" not in env_kwargs:
            env_kwargs = env_kwargs | {"render_mode": "human"}
        try:
            self._env = create_playback_env(
                env_id, env_kwargs, self._run, n_envs=n_envs, seed=seed, monitor_directory=log_dir
            )
        except ValueError as error:
            if re.search(r"keyword argument 'render_mode'|takes no arguments.*'render_mode'", str(error)):
                hint = "record_video needs it" if self._records_video else "--no-render omits it"
                raise ValueError(
                    f"{env_id} does not accept render_mode={env_kwargs.get('render_mode')!r}; {hint}."
                ) from error
            raise
        return Uint8FrameWrapper(self._env, env_id) if self._records_video else self._env

    def get_model_loaders(self) -> Mapping[str, Any]:
        loaders: dict[str, Any] = {
            algo: SimpleNamespace(load=partial(self._load_model, algo)) for algo in ADDED_ALGORITHMS
        }
        return ChainMap(loaders, ALGOS)

    def _load_model(self, algo: str, *args: Any, **kwargs: Any) -> Any:
        if algo in PLUGIN_ALGORITHMS:  # unused here, and schedules may be another Python's bytecode
            kwargs |= {"ent_coef": 0.0, "target_kl": 0.01}
        return bind_action_masks(ADDED_ALGORITHMS[algo].load(*args, **kwargs), self._env)
