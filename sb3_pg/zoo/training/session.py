"""One training run as a value that can be sent to a worker. It writes no files."""

import argparse
from collections.abc import Sequence
from contextlib import ExitStack
from copy import deepcopy
from dataclasses import dataclass
from typing import Any

from gymnasium.envs.registration import EnvSpec
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.utils import set_random_seed

from sb3_pg.zoo.config.env_ids import register_temporarily
from sb3_pg.zoo.config.parsing import HyperparameterConfig
from sb3_pg.zoo.training.experiment import BaseExperimentManager


@dataclass(frozen=True)
class EvaluationConfig:
    """How a policy is evaluated. Studies store these field names."""

    episodes: int
    deterministic: bool = True
    n_envs: int = 1
    env_kwargs: dict[str, Any] | None = None  # None: as in training


@dataclass(frozen=True)
class RunConfig:
    algo: str
    env_spec: EnvSpec  # a worker has not imported the package that registered the env
    hyperparameters: HyperparameterConfig
    seed: int
    evaluation: EvaluationConfig
    device: str = "auto"
    #: The algorithm's class, which may be a subclass of the one that ``algo`` names, or a reference function.
    implementation: Any = None


def resolve_device(device: str, ray_address: str | None) -> str:
    """Ray shows a node's GPUs even to tasks that reserve none, so all tasks on that node would choose the first."""
    return "cpu" if device == "auto" and ray_address is not None else device


def create_manager(run: RunConfig) -> BaseExperimentManager:
    """Seed the global generators, and create the manager of the run's envs."""
    set_random_seed(run.seed)
    with register_temporarily(run.env_spec):
        manager = BaseExperimentManager(
            argparse.Namespace(),
            run.algo,
            run.env_spec.id,
            log_folder="",
            seed=run.seed,
            verbose=0,
            device=run.device,
            n_eval_episodes=run.evaluation.episodes,
            n_eval_envs=run.evaluation.n_envs,
            eval_env_kwargs=run.evaluation.env_kwargs,
        )
    manager.deterministic_eval, manager.algorithm_class = run.evaluation.deterministic, run.implementation
    return manager


class TrainingSession:
    """A run's envs and model, built as ``sb3-pg train`` builds them."""

    def __init__(self, run: RunConfig) -> None:
        self.manager = manager = create_manager(run)
        arguments = manager.configure(deepcopy(run.hyperparameters))  # an env may modify its arguments
        self._env = manager.create_training_env(no_log=True)
        with ExitStack() as stack:
            stack.callback(self._env.close)
            self.model = manager.create_model(arguments, self._env)
            stack.pop_all()

    def learn(self, callbacks: Sequence[BaseCallback]) -> None:
        self.manager.callbacks += callbacks
        self.manager.train_model(self.model, self.manager.n_timesteps)

    def close(self) -> None:
        self._env.close()
