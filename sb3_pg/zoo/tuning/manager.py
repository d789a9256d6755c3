"""The manager that the Zoo's ``train()`` uses after ``register()``. It adds ``-optimize`` and ``--trial-id``.

The modules of studies are imported where they are used, since training needs neither SQLAlchemy nor pandas.
"""

import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import optuna
from rl_zoo3.hyperparams_opt import HYPERPARAMS_CONVERTER

from sb3_pg.utils.runtime import limit_blas_threads, limit_torch_threads
from sb3_pg.zoo.config.algorithms import get_algorithm_class
from sb3_pg.zoo.config.hyperparameters import merge_configs, validate_config
from sb3_pg.zoo.config.methods import Method
from sb3_pg.zoo.config.parsing import HyperparameterConfig, parse_kwargs
from sb3_pg.zoo.signals import raise_on_termination
from sb3_pg.zoo.training.manager import TrainingManager
from sb3_pg.zoo.training.session import EvaluationConfig

_ZOO_DEFAULT_EVAL_EPISODES = 5


class TuningManager(TrainingManager):
    """Runs a study and reports its best trial, or trains with the hyperparameters of a recorded trial."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.storage: str | None = self.options.storage or self.storage
        if self.storage:
            from sb3_pg.zoo.tuning.storage import parse_storage

            parse_storage(self.storage)  # a malformed URL cannot be redacted, so it must not reach the run's files
        self.always_prints_score = self.trial_id is not None
        if self.optimize_hyperparameters and self.options.resume:
            raise ValueError("--resume continues a run. To continue a study, pass --study-name and --max-total-trials.")
        if self.trial_id is not None and not self.study_name:
            raise ValueError("--trial-id needs --study-name, and --storage unless the study is in the log directory.")
        if self.optimize_hyperparameters and (self.trained_agent or self.trial_id is not None):
            raise ValueError("-optimize trains every trial from scratch, so it takes neither -i nor --trial-id.")
        if not self.optimize_hyperparameters and self.options.trial_seeds is not None:
            raise ValueError("--trial-seeds needs -optimize. For several seeds, see sb3-pg compare.")

    def _load_base_config(self) -> HyperparameterConfig:
        if self.trial_id is None:
            return super()._load_base_config()
        from sb3_pg.zoo.tuning.storage import load_study, resolve_storage

        assert self.study_name is not None
        study = load_study(resolve_storage(self.storage, self.log_folder), self.study_name)
        trial = next((trial for trial in study.get_trials(deepcopy=False) if trial.number == self.trial_id), None)
        if trial is None or not (trial.params or "entry" in trial.user_attrs):
            raise ValueError(f"The study {self.study_name!r} has no record of a trial {self.trial_id}.")
        attributes = trial.user_attrs
        if "entry" not in attributes:  # the unpatched Zoo records only the sampled parameters
            return merge_configs(self._load_config_file(), HYPERPARAMS_CONVERTER[self.algo](trial.params))
        settings = study.user_attrs["settings"]
        if (settings["algorithm"], settings["env"]) != (self.algo, self.env_name.gym_id):
            raise ValueError(
                f"{self.study_name!r} is a study of --algo {settings['algorithm']} --env {settings['env']}."
            )
        self._apply_evaluation_defaults(EvaluationConfig(**attributes["scoring"]))
        print(f"Trial {trial.number} scored {attributes.get('scores', [])} on the seeds {attributes['seeds']}.")
        return validate_config(attributes["entry"], self.algo)

    def _apply_evaluation_defaults(self, evaluation: EvaluationConfig) -> None:
        """Replace the evaluation flags that have their default values."""
        if self.n_eval_episodes == _ZOO_DEFAULT_EVAL_EPISODES:
            self.n_eval_episodes = evaluation.episodes
        if self.n_eval_envs == 1:
            self.n_eval_envs = evaluation.n_envs
        self.deterministic_eval = evaluation.deterministic and not self.options.stochastic_eval
        self._eval_env_kwargs_args = parse_kwargs("env_kwargs", evaluation.env_kwargs)

    @contextmanager
    def _limit_threads(self) -> Iterator[None]:
        """A replay uses one thread, as its trial did, because the thread count changes rounding."""
        if self.trial_id is None:
            yield
        else:
            with limit_torch_threads(), limit_blas_threads():
                yield

    def hyperparameters_optimization(self) -> None:
        from joblib import effective_n_jobs

        from sb3_pg.zoo.tuning.tuner import tune_hyperparameters

        config, overrides = self.resolve_config(), self.overrides
        if self.tensorboard_log is not None:
            print("Trials write no TensorBoard logs. Replay one with --trial-id to get them.")
        if self.has_custom_config and config.get("policy_kwargs"):
            overrides = overrides | {"policy_kwargs": config["policy_kwargs"]}
        with raise_on_termination():
            study = tune_hyperparameters(
                self.env_name.gym_id,
                Method(self.algo, get_algorithm_class(self.algo), config, overrides),
                n_trials=self.n_trials,
                max_total_trials=self.max_total_trials,
                trial_seeds=self.options.trial_seeds,
                seed=self.seed,
                eval_episodes=self.n_eval_episodes,
                deterministic=self.deterministic_eval,
                n_eval_envs=self.n_eval_envs,
                eval_env_kwargs=self._eval_env_kwargs_args,
                sampler=self.sampler,
                pruner=self.pruner,
                n_startup_trials=self.n_startup_trials,
                n_evaluations=self.n_evaluations or None,
                # The Zoo's --n-jobs means threads, which would share SB3's global generators.
                workers=max(self.options.workers or 1, effective_n_jobs(self.n_jobs)),
                ray_address=self.options.ray,
                device=str(self.device),
                log_directory=self.log_folder,
                storage=self.storage,
                study_name=self.study_name,
                trial_log_directory=self.optimization_log_path,
                save_plots=not self.no_optim_plots,
                on_report=self._print_replay_command,
            )
        if study.failure_count:
            raise SystemExit(
                f"sb3-pg: error: {study.failure_count} trials failed. "
                "Failed trials do not count towards --max-total-trials."
            )

    def _print_replay_command(self, study: optuna.Study) -> None:
        from sb3_pg.zoo.tuning.storage import format_storage, parse_storage
        from sb3_pg.zoo.tuning.trials import find_best_trial

        if (best_trial := find_best_trial(study)) is None:
            return
        flags = {
            "--algo": self.algo,
            "--env": self.env_name.gym_id,
            "-f": self.log_folder,
            **({"--storage": format_storage(parse_storage(self.storage))} if self.storage else {}),
            "--study-name": study.study_name,
            "--trial-id": best_trial.number,
            "--seed": best_trial.user_attrs["seeds"][0],
        }
        arguments = []
        for flag, value in flags.items():  # argparse would read a separate value that starts with "-" as a flag
            arguments += [f"{flag}={value}"] if str(value).startswith("-") else [flag, str(value)]
        if packages := getattr(self.args, "gym_packages", None):
            arguments += ["--gym-packages", *packages]
        print("Replay it with: sb3-pg train", shlex.join(arguments))
