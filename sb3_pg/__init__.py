"""Whole-episode REINFORCE and a variance-reduced actor-critic for Stable-Baselines3."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from sb3_pg.algorithms.actor_critic import ActorCritic
    from sb3_pg.algorithms.buffer import PolicyGradientBuffer
    from sb3_pg.algorithms.reinforce import Reinforce
    from sb3_pg.envs import FlatDictObservation, VectorEnvAdapter
    from sb3_pg.estimators.baselines import Baseline
    from sb3_pg.estimators.batch import Batch
    from sb3_pg.rollouts.workers.vec_env import WorkerVecEnv
    from sb3_pg.zoo.comparison.plot import plot_learning_curve
    from sb3_pg.zoo.comparison.runner import compare_methods
    from sb3_pg.zoo.tuning.tuner import tune_hyperparameters

__all__ = [
    "ActorCritic",
    "Baseline",
    "Batch",
    "FlatDictObservation",
    "PolicyGradientBuffer",
    "Reinforce",
    "VectorEnvAdapter",
    "WorkerVecEnv",
    "compare_methods",
    "plot_learning_curve",
    "tune_hyperparameters",
]

# Imported on first use, so that `sb3-pg --help` does not wait for torch.
_MODULE_BY_NAME = {
    "ActorCritic": "algorithms.actor_critic",
    "Baseline": "estimators.baselines",
    "Batch": "estimators.batch",
    "FlatDictObservation": "envs",
    "PolicyGradientBuffer": "algorithms.buffer",
    "Reinforce": "algorithms.reinforce",
    "VectorEnvAdapter": "envs",
    "WorkerVecEnv": "rollouts.workers.vec_env",
    "compare_methods": "zoo.comparison.runner",
    "plot_learning_curve": "zoo.comparison.plot",
    "tune_hyperparameters": "zoo.tuning.tuner",
}


def __getattr__(name: str) -> Any:
    if name in ("analysis", "steps", "zoo"):
        return import_module(f"{__name__}.{name}")
    if name in _MODULE_BY_NAME:
        return getattr(import_module(f"{__name__}.{_MODULE_BY_NAME[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
