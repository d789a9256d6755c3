"""One run of a comparison, as a worker executes it."""

import inspect
import time
import traceback
from collections import deque
from contextlib import closing
from typing import Any

import gymnasium as gym
import numpy as np
from stable_baselines3.common.callbacks import BaseCallback

from sb3_pg.utils.episode_history import EpisodeHistory, record_episodes
from sb3_pg.zoo.comparison.curves import create_curve
from sb3_pg.zoo.comparison.report import Record
from sb3_pg.zoo.config.algorithms import PLUGIN_ALGORITHMS
from sb3_pg.zoo.config.methods import REFERENCE
from sb3_pg.zoo.training.divergence import is_divergence
from sb3_pg.zoo.training.evaluation import check_finite_returns
from sb3_pg.zoo.training.session import RunConfig, TrainingSession, create_manager


def check_run(run: RunConfig) -> None:
    """Raise the run's configuration errors, without executing it."""
    if run.algo != REFERENCE:
        TrainingSession(run).close()
        return
    if list(inspect.signature(run.implementation).parameters)[:1] == ["env"]:
        raise ValueError(
            f"{run.implementation!r} takes an env, but a function is a reference, from an observation to an action. "
            "To train a model, pass its class or a dict such as {'algo': PPO, 'gamma': 0.9}."
        )
    with _create_reference_env(run)[0] as env:
        try:
            inspect.signature(run.implementation).bind(None, **dict.fromkeys(_get_optional_inputs(run)))
        except TypeError as error:
            raise ValueError(
                "A reference function takes an observation, and optionally arguments named action_masks and env; "
                f"got {run.implementation!r}: {error}."
            ) from error
        if "action_masks" in _get_optional_inputs(run) and not env.has_wrapper_attr("action_masks"):
            raise ValueError(f"{run.implementation!r} takes action_masks, but {run.env_spec.id} has no such method.")


def execute_run(run: RunConfig) -> tuple[Record, bool]:
    """Return the run's results, and whether it failed. Divergence is a result of the seed, and not a failure."""
    record: Record = {"return": None, "steps": 0, "seconds": 0.0, "error": None, "curve": create_curve([])}
    session = None
    try:
        if run.algo == REFERENCE:
            record["return"] = _evaluate_reference(run)
        else:
            with closing(session := TrainingSession(run)):
                _train_model(session, record)
                record["return"] = session.manager.evaluate_model(session.model, final=True)
    except Exception as error:
        record["error"] = f"{type(error).__name__}: {error}"
        if session is None or not is_divergence(error, session.model):
            traceback.print_exc()
            return record, True
    return record, False


def _train_model(session: TrainingSession, record: Record) -> None:
    """Train, and add the steps, time and learning curve to ``record`` even if training raises."""
    model: Any = session.model
    if session.manager.algo in PLUGIN_ALGORITHMS:  # these keep a history, and collect faster without a callback
        history, callbacks = model.training_state.episode_history, []
    else:
        callbacks = [_EpisodeHistoryCallback(history := [])]
    start_time = time.perf_counter()
    try:
        session.learn(callbacks)
    finally:
        record.update(steps=model.num_timesteps, seconds=time.perf_counter() - start_time, curve=create_curve(history))


class _EpisodeHistoryCallback(BaseCallback):
    def __init__(self, history: EpisodeHistory) -> None:
        super().__init__()
        self._history = history

    def _on_training_start(self) -> None:
        self.model.ep_info_buffer = deque()  # unbounded: the last 100 episodes of a large batch are its longest

    def _on_rollout_end(self) -> None:
        if buffer := self.model.ep_info_buffer:
            record_episodes(self._history, self.model.num_timesteps, buffer)
            buffer.clear()

    def _on_step(self) -> bool:
        return True


def _create_reference_env(run: RunConfig) -> tuple[gym.Env, int]:
    """The env and the seed on which a trained policy with the run's seed is evaluated."""
    manager = create_manager(run)
    manager.configure(run.hyperparameters | {"n_timesteps": 0})
    return manager.create_single_evaluation_env(), manager.get_final_evaluation_seed()


def _get_optional_inputs(run: RunConfig) -> set[str]:
    return {"action_masks", "env"}.intersection(list(inspect.signature(run.implementation).parameters)[1:])


def _evaluate_reference(run: RunConfig) -> float:
    env, seed = _create_reference_env(run)
    input_names = _get_optional_inputs(run)
    returns: list[float] = []
    inputs: dict[str, Any] = {"env": env.unwrapped} if "env" in input_names else {}
    with env:
        observation, _ = env.reset(seed=seed)
        while len(returns) < run.evaluation.episodes:
            if "action_masks" in input_names:
                inputs["action_masks"] = np.asarray(env.get_wrapper_attr("action_masks")(), dtype=bool)
            observation, _, terminated, truncated, info = env.step(run.implementation(observation, **inputs))
            if terminated or truncated:
                returns += [info["episode"]["r"]] if "episode" in info else []  # a lost life ends no episode
                observation, _ = env.reset()
    check_finite_returns(returns)
    return float(np.mean(returns))
