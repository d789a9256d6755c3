"""One run of ``sb3-pg train``: its hyperparameters and its run directory."""

import math
import shutil
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import CheckpointCallback, ProgressBarCallback
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.vec_env import VecEnv

from sb3_pg.utils.files import open_atomically
from sb3_pg.utils.validation import check_integer
from sb3_pg.zoo.config.algorithms import get_algorithm_class, get_default_config_path
from sb3_pg.zoo.config.errors import translate_config_errors
from sb3_pg.zoo.config.hyperparameters import (
    ZOO_KEYS,
    check_required_keys,
    check_step_size_override,
    merge_configs,
    validate_config,
)
from sb3_pg.zoo.config.options import AUTOMATIC_EVAL_FREQ, TrainOptions
from sb3_pg.zoo.config.parsing import HyperparameterConfig, load_config
from sb3_pg.zoo.signals import defer_termination, raise_on_termination
from sb3_pg.zoo.training import resume
from sb3_pg.zoo.training.checkpoints import RECOVERY_MODEL_NAME, PeriodicCheckpointCallback, save_checkpoint
from sb3_pg.zoo.training.console import ProgressCallback
from sb3_pg.zoo.training.divergence import has_finite_parameters
from sb3_pg.zoo.training.experiment import BaseExperimentManager
from sb3_pg.zoo.training.normalization import find_statistics, get_statistics_path
from sb3_pg.zoo.training.run_directory import create_run_directory, lock_run_directory, roll_back_logs
from sb3_pg.zoo.training.saved_run import SavedRun, select_storable_keys, write_run_config

# The default of --eval-freq is the Zoo's, unless the budget is so long that the evaluations would fill the console.
_MIN_EVALUATION_INTERVAL, _MAX_EVALUATION_COUNT = 25_000, 40


class TrainingManager(BaseExperimentManager):
    """Resolves the configuration from files and flags, trains, and writes the run directory."""

    def __init__(self, *args: Any, options: TrainOptions | None = None, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.options = options or TrainOptions()
        self.has_custom_config = kwargs.get("config") is not None
        self.config = kwargs.get("config") or get_default_config_path(self.algo)
        self.deterministic_eval: bool = self.deterministic_eval and not self.options.stochastic_eval
        self.always_prints_score = False
        self._shows_progress = self.options.shows_progress and self.verbose == 0
        self._eval_overrides = self._eval_env_kwargs_args
        self._uuid_suffix = kwargs.get("uuid_str", "")
        self._resumed_run: resume.ResumableRun | None = None
        check_integer("--eval-episodes", self.n_eval_episodes)
        check_integer("--n-eval-envs", self.n_eval_envs)

        overrides = dict(self.custom_hyperparams or {})
        if self.n_timesteps > 0:
            overrides["n_timesteps"], self.n_timesteps = self.n_timesteps, 0
        if backend := self.options.vec_env or kwargs.get("vec_env_type", "dummy").replace("dummy", ""):
            overrides["vec_env"] = backend
        self.overrides = validate_config(overrides, self.algo)

    def __getstate__(self) -> dict[str, Any]:
        """ARS's workers receive a copy, to create their envs. They need none of the run's open files."""
        return vars(self) | {"_resources": None, "callbacks": []}

    # Configuration

    @property
    def _source_run(self) -> SavedRun:
        """The run of the agent that ``-i`` names."""
        return SavedRun(Path(self.trained_agent), self.env_name)

    def resolve_config(self) -> HyperparameterConfig:
        config = merge_configs(self._load_base_config(), self.overrides)
        if self.env_kwargs:
            config["env_kwargs"] = self.env_kwargs
        check_required_keys(config)
        is_external_agent = self.continue_training and not self._source_run.load_config(self.algo)
        if not self.optimize_hyperparameters and not is_external_agent:
            check_step_size_override(self.algo, config, self.overrides)
        if self.continue_training:
            self._source_run.check_compatible(self.algo, config, self.overrides)
        if self.options.resume:
            config = self._adopt_existing_run(config)
        if self._eval_overrides:  # the Zoo would drop the training env's other arguments
            self._eval_env_kwargs_args = {**(config.get("env_kwargs") or {}), **self._eval_overrides}
        if self.eval_freq == AUTOMATIC_EVAL_FREQ:
            interval = max(_MIN_EVALUATION_INTERVAL, math.ceil(config["n_timesteps"] / _MAX_EVALUATION_COUNT))
            self.eval_freq = self.args.eval_freq = interval
        if self.verbose > 0 or self._shows_progress:
            settings = [f"{key}: {value}" for key, value in config.items()]
            print("Hyperparameters:", *settings if self.verbose else [", ".join(settings)], sep="\n  ")
        return config

    def _load_base_config(self) -> HyperparameterConfig:
        if not self.continue_training or self.has_custom_config:
            return self._load_config_file()
        if saved_config := self._source_run.load_config(self.algo):
            return saved_config
        # Saved outside the Zoo: the zip has the algorithm's arguments, so the file only configures the envs.
        config = {key: value for key, value in self._load_config_file().items() if key in (*ZOO_KEYS, "policy")}
        return config | {"normalize": self._source_run.statistics_path is not None}

    def _load_config_file(self) -> HyperparameterConfig:
        print(f"Loading hyperparameters from: {self.config}")
        return validate_config(load_config(self.config, self.env_name.gym_id, is_atari=self._is_atari), self.algo)

    def _adopt_existing_run(self, config: HyperparameterConfig) -> HyperparameterConfig:
        """Take the seed, evaluation settings and configuration of the run to resume, if there is one."""
        storable_config = select_storable_keys(config)
        explicit_keys = {*self.overrides, *["env_kwargs"] * bool(self.env_kwargs)}
        if self.has_custom_config or self.trial_id is not None:
            explicit_keys |= storable_config.keys() - {"n_timesteps"}
        explicit_arguments: dict[str, Any] = {"seed": self.seed} if self.options.has_seed else {}
        if self.continue_training:
            explicit_arguments["trained_agent"] = self.trained_agent
        self._resumed_run = run = resume.find_run(
            Path(self.log_path),
            self.env_name,
            config=storable_config,
            explicit_config={key: value for key, value in storable_config.items() if key in explicit_keys},
            explicit_arguments=explicit_arguments,
        )
        if run is None:
            print(f"No run in {self.log_path} has these settings, so a new one starts.")
            return config
        arguments = run.arguments
        self.seed, self.trained_agent = arguments["seed"], arguments["trained_agent"]
        self.continue_training = bool(self.trained_agent)
        if self.trial_id is None:  # a replay takes these from its trial
            self.n_eval_episodes, self.n_eval_envs = arguments["eval_episodes"], arguments["n_eval_envs"]
            self.deterministic_eval &= not arguments.get("stochastic_eval")
        self.eval_freq, self._eval_overrides = arguments["eval_freq"], arguments["eval_env_kwargs"]
        self.save_freq: int = self.save_freq if self.save_freq > 0 else arguments["save_freq"]
        self.save_replay_buffer |= arguments["save_replay_buffer"]
        unstorable_config = {key: config[key] for key in config.keys() - storable_config.keys()}
        return unstorable_config | validate_config(run.config, self.algo)

    # Setup

    def _limit_threads(self) -> AbstractContextManager[object]:
        return nullcontext()

    def setup_experiment(self) -> tuple[Any, HyperparameterConfig] | None:
        """Return the model, which is None if the resumed run has already finished, and its configuration."""
        if self.optimize_hyperparameters:
            return None
        config = self.resolve_config()
        with ExitStack() as stack, self._limit_threads(), translate_config_errors(self.algo):
            arguments = self.configure(config)
            self._apply_worker_options()
            if self._resumed_run is None:
                self._start_run(config, stack)
            elif not self._reopen_run(stack):
                return None, config
            print(f"Log path: {self.save_path}")
            model = self._create_or_load_model(arguments, stack)
            self._create_callbacks(model, stack)
            self._resources = stack.pop_all()
            self._is_started = True
        return model, config

    def _apply_worker_options(self) -> None:
        self.n_workers, self.ray_address = self.options.workers, self.options.ray
        if self.backend != "workers" and (self.ray_address or self.n_workers not in (None, 1)):
            flag = "--ray" if self.ray_address else "--workers"
            raise ValueError(f"{flag} needs -optimize or --vec-env workers. For several seeds, see sb3-pg compare.")

    def _start_run(self, config: HyperparameterConfig, stack: ExitStack) -> None:
        directory, lock = create_run_directory(
            Path(self.log_path), self.env_name, self._uuid_suffix, reuse_empty=self.options.resume
        )
        self._is_started = False
        # A failed setup leaves no run. This is the last cleanup, because Windows cannot remove open files.
        stack.callback(lambda: self._is_started or shutil.rmtree(directory))
        stack.callback(lock.release)
        self.save_path = str(directory)
        options = asdict(replace(self.options, vec_env=self.backend, storage=self.options.storage or self.args.storage))
        write_run_config(directory / self.env_name, config, vars(self.args) | options)

    def _reopen_run(self, stack: ExitStack) -> bool:
        """Lock the resumed run, and return whether it has timesteps left."""
        assert self._resumed_run is not None
        directory = self._resumed_run.directory
        if (lock := lock_run_directory(directory)) is None:
            raise ValueError(f"Another process is training the run in {directory}.")
        stack.callback(lock.release)
        self._resumed_run = run = resume.load_run(directory, self.env_name)  # it may have changed before the lock
        if run.is_finished:
            print(f"The run in {directory} has already finished.")
            return False
        if run.checkpoint is not None:
            if self.algo == "ars" and any(str(value).startswith("lin_") for value in run.config.values()):
                raise ValueError("sb3-contrib's ARS cannot continue a lin_ schedule. Use -i instead of --resume.")
            self.initial_timestep = run.checkpoint.progress.timestep_count
        print(f"Resuming {directory} from timestep {self.initial_timestep} of {self.n_timesteps}.")
        roll_back_logs(directory, run.checkpoint)
        self.save_path = str(directory)
        return True

    def get_training_seed(self) -> int:
        return resume.derive_seed(self.seed, self.initial_timestep) if self.initial_timestep else self.seed

    def _create_or_load_model(self, arguments: dict[str, Any], stack: ExitStack) -> BaseAlgorithm:
        run = self._resumed_run
        checkpoint = run.checkpoint if run is not None else None
        if model_path := checkpoint.path if checkpoint is not None else self.trained_agent:
            self.requires_saved_statistics = True
            self.statistics_path = find_statistics(model_path, self.env_name)
        env = self.create_training_env()
        stack.callback(env.close)
        if run is not None and checkpoint is not None:
            return self._load_checkpoint(run, checkpoint, env)
        if self.continue_training:
            return self._load_pretrained_agent(self._preprocess_action_noise(arguments, {}, env), env)
        return self.create_model(arguments | {"tensorboard_log": self.tensorboard_log, "verbose": self.verbose}, env)

    def _adapt_policy(self, policy: Any, env: VecEnv) -> Any:
        if (adapted_policy := super()._adapt_policy(policy, env)) != policy:
            print(f"The observation has several parts, so {adapted_policy} replaces {policy}.")
        return adapted_policy

    def _load_checkpoint(self, run: resume.ResumableRun, checkpoint: resume.Checkpoint, env: VecEnv) -> BaseAlgorithm:
        model = get_algorithm_class(self.algo).load(checkpoint.path, env, self.device, verbose=self.verbose)
        model.tensorboard_log = model.tensorboard_log or self.tensorboard_log
        model.set_random_seed(self.get_training_seed())
        resume.restore_tensorboard_log(model, checkpoint.progress)
        if isinstance(model, OffPolicyAlgorithm):
            resume.restore_replay_buffer(model, run)
        return model

    def _create_callbacks(self, model: BaseAlgorithm, stack: ExitStack) -> None:
        for callback in self.callbacks:
            if isinstance(callback, CheckpointCallback):
                callback.save_vecnormalize = True
        if self._shows_progress:
            self.callbacks.append(progress := ProgressCallback(self.n_timesteps, self.initial_timestep))
            stack.callback(progress.close)
        elif self.show_progress:
            self.callbacks.append(progress_bar := ProgressBarCallback())
            # An interrupted bar would leave the terminal's cursor hidden.
            stack.callback(lambda: hasattr(progress_bar, "pbar") and progress_bar.pbar.close())
        if self.eval_freq > 0:
            self.callbacks.append(evaluation := self.create_evaluation_callback(Path(self.save_path), self.eval_freq))
            evaluation.verbose = self.verbose or self._shows_progress
            stack.callback(evaluation.eval_env.close)
        save_freq = max(self.save_freq // self.n_envs, 1) if self.save_freq > 0 else None
        self.callbacks.append(PeriodicCheckpointCallback(Path(self.save_path), self.env_name, save_freq))
        for callback in self.callbacks if self.initial_timestep else []:
            callback.n_calls = self.initial_timestep // model.n_envs

    # Training

    def learn(self, model: BaseAlgorithm) -> None:
        """Train, and save the model however training ends."""
        kwargs: dict[str, Any] = {"reset_num_timesteps": not self.initial_timestep}
        if self.log_interval != -1:  # as in the Zoo, -1 is the algorithm's default, and lower values disable logging
            kwargs["log_interval"] = self.log_interval if self.log_interval >= 0 else None
        is_finished = False
        with raise_on_termination(), self._resources, self._limit_threads():
            try:
                self.train_model(model, max(self.n_timesteps - self.initial_timestep, 0), **kwargs)
                is_finished = True
            finally:
                with defer_termination():
                    self._save_final_model(model, is_finished)

    def _save_final_model(self, model: BaseAlgorithm, is_finished: bool) -> None:
        directory = Path(self.save_path)
        if not is_finished and not has_finite_parameters(model):
            print("The model has non-finite parameters, so it does not replace the run's checkpoints.")
            return
        print(f"Saving to {directory}")
        path, was_resumed = directory / f"{self.env_name}.zip", self._resumed_run is not None
        replay_buffer_path = directory / resume.REPLAY_BUFFER_NAME
        save_checkpoint(model, path, self.env_name, is_finished=is_finished, was_resumed=was_resumed)
        if isinstance(model, OffPolicyAlgorithm) and (self.save_replay_buffer or not is_finished):
            with open_atomically(replay_buffer_path) as file:
                model.save_replay_buffer(file)
        else:
            replay_buffer_path.unlink(missing_ok=True)
        recovery_path = directory / RECOVERY_MODEL_NAME
        recovery_path.unlink(missing_ok=True)
        get_statistics_path(recovery_path, self.env_name).unlink(missing_ok=True)
        if not is_finished:
            print(f"Stopped at timestep {model.num_timesteps} of {self.n_timesteps}. Add --resume to continue.")

    def save_trained_model(self, model: BaseAlgorithm) -> None:
        """The Zoo's last step. ``learn`` has saved the model, so only its score remains."""
        if self.eval_freq > 0 or self.always_prints_score:
            with self._limit_threads():
                mean_return = self.evaluate_model(model, final=True)
            print(f"Final score: {mean_return!r} (mean of {self.n_eval_episodes} episodes)")
