"""Creating envs from a hyperparameter configuration, for training, tuning, comparisons and playback."""

import math
from collections.abc import Callable
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
from rl_zoo3.exp_manager import ExperimentManager
from rl_zoo3.utils import get_class_by_name
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.utils import LinearSchedule
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv, VecNormalize, unwrap_vec_normalize

from sb3_pg.envs.composite.observations import FlatDictObservation
from sb3_pg.utils.validation import check_choice
from sb3_pg.zoo.config.algorithms import PLUGIN_ALGORITHMS, get_algorithm_class, select_policy
from sb3_pg.zoo.config.env_ids import register_temporarily
from sb3_pg.zoo.config.errors import translate_config_errors
from sb3_pg.zoo.config.options import BACKENDS
from sb3_pg.zoo.config.parsing import HyperparameterConfig
from sb3_pg.zoo.envs.backends import MonitoredWorkerVecEnv, create_vector_env
from sb3_pg.zoo.envs.monitor import create_monitored_env
from sb3_pg.zoo.envs.subprocesses import SupervisedAsyncEval, SupervisedSubprocVecEnv
from sb3_pg.zoo.training.divergence import FiniteEnvOutputCallback
from sb3_pg.zoo.training.evaluation import PeriodicEvaluationCallback, evaluate_episodes, preserve_rng_state
from sb3_pg.zoo.training.normalization import load_statistics

# Training env i has the seed `seed + i`. These offsets separate evaluation seeds from those of any nearby run.
PERIODIC_SEED_OFFSET, FINAL_SEED_OFFSET = 10**9, 2 * 10**9
# A deterministic policy can loop forever in an env that has no time limit.
MAX_EVALUATION_EPISODE_STEPS = 100_000
_CALLABLE_KEYS = ("policy", "learning_rate", "clip_range", "clip_range_vf", "delta_std")


class BaseExperimentManager(ExperimentManager):
    """Adds the plugin's schedules, the vector back ends, and evaluation on seeds that training never sees."""

    backend = "dummy"
    #: The arguments of ``WorkerVecEnv``, for the back end "workers".
    n_workers: int | None = None
    ray_address: str | None = None
    #: The saved ``VecNormalize`` statistics that new envs start from.
    statistics_path: Path | None = None
    #: Whether the model is already trained, so that new statistics would change the meaning of its inputs.
    requires_saved_statistics = False
    #: The timestep from which a resumed run continues.
    initial_timestep = 0
    #: Replaces the class that ``algo`` names.
    algorithm_class: type[BaseAlgorithm] | None = None

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._env_spec = gym.spec(self.env_name.gym_id)

    def _preprocess_schedules(self, hyperparams: dict[str, Any]) -> dict[str, Any]:  # type: ignore[override]
        if self.algo not in PLUGIN_ALGORITHMS:
            return super()._preprocess_schedules(hyperparams)
        for key, value in hyperparams.items():
            if isinstance(value, str) and value.startswith("lin_"):
                hyperparams[key] = LinearSchedule(float(value.removeprefix("lin_")), end=0.0, end_fraction=1.0)
        return hyperparams

    def _preprocess_hyperparams(self, hyperparams: dict[str, Any]) -> Any:
        # The Zoo and SB3 edit these dicts in place.
        hyperparams = {key: dict(value) if isinstance(value, dict) else value for key, value in hyperparams.items()}
        self.backend = hyperparams.pop("vec_env", "dummy")
        check_choice("vec_env", self.backend, BACKENDS)
        if hyperparams.get("noise_type", "") is None:  # the Zoo would pass these on to the algorithm
            del hyperparams["noise_type"]
            hyperparams.pop("noise_std", None)
            hyperparams["action_noise"] = None
        with translate_config_errors("a class that the hyperparameters name"):
            for key in ("baseline", "rollout_buffer_class"):
                if isinstance(name := hyperparams.get(key), str) and "." in name:
                    hyperparams[key] = get_class_by_name(name)
            # The Zoo would reject a policy class or a schedule function.
            callables = {key: hyperparams.pop(key) for key in _CALLABLE_KEYS if callable(hyperparams.get(key))}
            result = super()._preprocess_hyperparams(hyperparams)
            result[0].update(callables)
        self.env_kwargs = self.env_kwargs or {}
        self.eval_env_kwargs = dict(self._eval_env_kwargs_args or self.env_kwargs)
        return result

    def configure(self, config: HyperparameterConfig) -> dict[str, Any]:
        """Apply the Zoo's keys of ``config``, and return the remaining arguments of the algorithm."""
        arguments, self.env_wrapper, self.callbacks, self.vec_env_wrapper = self._preprocess_hyperparams(config)
        return arguments

    def create_model(self, arguments: dict[str, Any], env: VecEnv) -> BaseAlgorithm:
        arguments = self._preprocess_action_noise(arguments, {}, env)
        arguments["policy"] = self._adapt_policy(arguments["policy"], env)
        with translate_config_errors(self.algo):
            algorithm_class = self.algorithm_class or get_algorithm_class(self.algo)
            return algorithm_class(env=env, seed=self.seed, device=self.device, **arguments)

    def _adapt_policy(self, policy: Any, env: VecEnv) -> Any:
        """The default configurations name ``MlpPolicy`` for every env, but a Dict requires ``MultiInputPolicy``."""
        standard_policy = select_policy(self.algo, env.observation_space)
        return standard_policy if standard_policy.replace("MultiInput", "Mlp") == policy else policy

    def train_model(self, model: BaseAlgorithm, timestep_count: int, **learn_kwargs: Any) -> None:
        callbacks = self.callbacks if self.algo in PLUGIN_ALGORITHMS else [FiniteEnvOutputCallback(), *self.callbacks]
        with ExitStack() as stack:
            if self.algo == "ars" and self.n_envs > 1:  # ARS steps its envs in its own processes
                factories: Any = [partial(self.create_envs, 1, no_log=True)] * self.n_envs
                learn_kwargs["async_eval"] = stack.enter_context(closing(SupervisedAsyncEval(factories, model.policy)))
            model.learn(timestep_count, callback=callbacks or None, **learn_kwargs)

    def get_training_seed(self) -> int:
        return self.seed

    def _get_evaluation_seed(self, offset: int) -> int:
        return (self.seed + offset) % (2**32 - self.n_eval_envs)  # an env may seed NumPy's 32-bit generator with it

    def get_final_evaluation_seed(self) -> int:
        return self._get_evaluation_seed(FINAL_SEED_OFFSET)

    def create_training_env(self, *, no_log: bool = False) -> VecEnv:
        return self.create_envs(1 if self.algo == "ars" else self.n_envs, no_log=no_log)

    def create_envs(self, n_envs: int, eval_env: bool = False, no_log: bool = False) -> VecEnv:
        with ExitStack() as stack, register_temporarily(self._env_spec), translate_config_errors(self._env_spec.id):

            def create_base_env(_zoo_factories: Any, **vec_env_kwargs: Any) -> VecEnv:
                base_env = self._create_base_env(n_envs, eval_env, not (eval_env or no_log), vec_env_kwargs)
                stack.callback(base_env.close)  # in case a wrapper raises
                return base_env

            self.vec_env_class = create_base_env  # type: ignore[assignment]
            try:
                env = super().create_envs(n_envs, eval_env, no_log)  # adds the vectorized wrappers
            finally:
                del self.vec_env_class  # the manager must stay picklable
            stack.pop_all()
        if eval_env:
            env.seed(self._get_evaluation_seed(PERIODIC_SEED_OFFSET))
        return env

    def _create_base_env(self, n_envs: int, is_evaluation: bool, writes_log: bool, vec_env_kwargs: Any) -> VecEnv:
        # A resumed run writes new files, because the times in a monitor file are relative to its header.
        infix = f".from_{self.initial_timestep}" if self.initial_timestep else ""
        log_paths = [
            str(Path(self.save_path, f"{i}{infix}.monitor.csv")) if writes_log else None for i in range(n_envs)
        ]
        if self.backend in ("gymnasium", "envpool") and not is_evaluation:
            return self._create_vector_env(n_envs, log_paths[0])
        if self.backend == "workers" and not is_evaluation:
            return self._create_worker_env(n_envs, log_paths[0])

        create_env = self._get_env_factory(is_evaluation)
        vec_env_class: Any = SupervisedSubprocVecEnv if self.backend == "subproc" else DummyVecEnv
        factories = [partial(create_env, path, self.seed + index) for index, path in enumerate(log_paths)]
        return (self.default_vec_env_cls or vec_env_class)(factories, **vec_env_kwargs)  # type: ignore[arg-type]

    def _get_env_factory(self, is_evaluation: bool) -> Callable[[str | None, int], gym.Env]:
        """A picklable function from a monitor file's path and a seed to one env."""
        spec, env_kwargs = self._env_spec, self.eval_env_kwargs if is_evaluation else self.env_kwargs
        step_limit = math.inf
        if is_evaluation:
            time_limit = env_kwargs.get("max_episode_steps") or spec.max_episode_steps or 0
            step_limit = max(time_limit, MAX_EVALUATION_EPISODE_STEPS)
        return partial(create_monitored_env, spec, env_kwargs, self.env_wrapper, step_limit, self.monitor_kwargs)

    def create_single_evaluation_env(self) -> gym.Env:
        """Create one monitored env, whose observations keep their own structure."""
        with translate_config_errors(self._env_spec.id):
            env = self._get_env_factory(is_evaluation=True)(None, self.seed)
        return env.env if isinstance(env, FlatDictObservation) else env

    def _create_worker_env(self, n_envs: int, monitor_file: str | None) -> VecEnv:
        if self.algo == "ars":
            raise ValueError("ARS starts one process for each of its n_envs itself. Use --vec-env dummy.")
        create_env = self._get_env_factory(is_evaluation=False)
        return MonitoredWorkerVecEnv(
            [partial(create_env, None, self.seed + index) for index in range(n_envs)],
            self._env_spec.id,
            monitor_file,
            self.monitor_kwargs,
            n_workers=self.n_workers,
            ray_address=self.ray_address,
        )

    def _create_vector_env(self, n_envs: int, monitor_file: str | None) -> VecEnv:
        if self.env_wrapper or self.monitor_kwargs:
            raise ValueError(f"env_wrapper and monitor_kwargs need --vec-env dummy or subproc, not {self.backend}.")
        return create_vector_env(
            self.backend,
            self.env_name.gym_id,
            n_envs,
            seed=self.get_training_seed(),
            env_kwargs=self.env_kwargs,
            monitor_file=monitor_file,
            allow_autoreset_steps=self.algo in PLUGIN_ALGORITHMS and not self.frame_stack and not self.vec_env_wrapper,
        )

    def _maybe_normalize(self, env: VecEnv, eval_env: bool) -> VecEnv:
        normalizer = unwrap_vec_normalize(env)  # from vec_env_wrapper
        if normalizer is not None and (self.normalize or unwrap_vec_normalize(normalizer.venv)):
            raise ValueError("Only one VecNormalize can be saved. Use either normalize or one in vec_env_wrapper.")
        if self.statistics_path is not None:
            saved_normalizer = load_statistics(self.statistics_path)
            if normalizer is None:
                saved_normalizer.set_venv(env)
                vars(saved_normalizer).update({"training": True} | self.normalize_kwargs)
                env = normalizer = saved_normalizer
            else:
                vars(normalizer).update({k: v for k, v in vars(saved_normalizer).items() if k.endswith("_rms")})
        elif self.requires_saved_statistics and (self.normalize or normalizer is not None):
            raise FileNotFoundError("The agent requires VecNormalize statistics, but its run has no vecnormalize.pkl.")
        elif self.normalize:
            env = normalizer = VecNormalize(env, **self.normalize_kwargs)
        if eval_env and normalizer is not None:
            normalizer.training = normalizer.norm_reward = False
        return env

    def create_evaluation_callback(self, output_directory: Path, interval_steps: int) -> PeriodicEvaluationCallback:
        """Create a callback that evaluates every ``interval_steps``, and saves the results and the best model."""
        return PeriodicEvaluationCallback(
            self.create_envs(self.n_eval_envs, eval_env=True),
            output_directory,
            self.env_name,
            eval_freq=max(interval_steps // self.n_envs, 1),
            episode_count=self.n_eval_episodes,
            deterministic=self.deterministic_eval,
            verbose=self.verbose,
        )

    def evaluate_model(self, model: BaseAlgorithm, *, final: bool) -> float:
        """Compute the model's mean return on a new instance of Gymnasium's own env."""
        with preserve_rng_state(model), closing(self.create_envs(self.n_eval_envs, eval_env=True)) as env:
            if final:  # the same weights get the same result, whatever was sampled before
                model.set_random_seed(seed := self.get_final_evaluation_seed())
                env.seed(seed)
            result = evaluate_episodes(model, env, self.n_eval_episodes, self.deterministic_eval)
        return float(np.mean(result["results"]))
