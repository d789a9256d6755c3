"""Evaluating an agent: with its action masks, and without affecting its training."""

import inspect
import io
import math
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch as th
from sb3_contrib.common.maskable.utils import get_action_masks, is_masking_supported
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import VecEnv, sync_envs_normalization
from tqdm import tqdm

from sb3_pg.utils.files import report_damaged_file, write_atomically
from sb3_pg.utils.runtime import preserve_global_rng_state
from sb3_pg.zoo.training.checkpoints import save_checkpoint
from sb3_pg.zoo.training.scheduling import EvenlySpacedCallback


def bind_action_masks(model: Any, env: VecEnv) -> Any:
    """Return an object whose ``predict`` obeys the env's current masks, if the env has any and the model takes them.

    sb3-contrib's masked ``evaluate_policy`` would drop the hidden state of a recurrent policy after every step.
    """
    if "action_masks" not in inspect.signature(model.predict).parameters or not is_masking_supported(env):
        return model
    return SimpleNamespace(predict=lambda obs, **rest: model.predict(obs, **rest, action_masks=get_action_masks(env)))


def check_finite_returns(returns: list[float]) -> None:
    if not np.isfinite(returns).all():
        raise ValueError(f"The env returned a non-finite reward during evaluation; the returns are {returns}.")


def evaluate_episodes(model: Any, env: VecEnv, episode_count: int, deterministic: bool) -> dict[str, list[Any]]:
    """Play episodes under the model's current statistics. The result has the keys of ``evaluations.npz``."""
    successes = []

    def record_success(local_variables: dict[str, Any], _global_variables: dict[str, Any]) -> None:
        info = local_variables["info"]
        if local_variables["done"] and "episode" in info and info.get("is_success") is not None:
            successes.append(info["is_success"])

    if model.get_vec_normalize_env() is not None:
        sync_envs_normalization(model.get_env(), env)
    returns: Any
    lengths: Any
    returns, lengths = evaluate_policy(
        bind_action_masks(model, env),
        env,
        episode_count,
        deterministic,
        callback=record_success,
        return_episode_rewards=True,
    )
    check_finite_returns(returns)
    return {"results": returns, "ep_lengths": lengths} | ({"successes": successes} if successes else {})


@contextmanager
def preserve_rng_state(model: BaseAlgorithm) -> Iterator[None]:
    """Envs and SB3's algorithms may draw from the same generators in evaluation as in training. Restore them."""
    space_state = model.action_space.np_random.bit_generator.state
    with preserve_global_rng_state(), th.random.fork_rng([model.device] if model.device.type == "cuda" else []):
        yield
    model.action_space.np_random.bit_generator.state = space_state


class PeriodicEvaluationCallback(EvenlySpacedCallback):
    """Writes the files and logger keys of SB3's ``EvalCallback``, atomically, and continues them in a resumed run.

    :param eval_freq: the number of calls between evaluations
    """

    def __init__(
        self,
        eval_env: VecEnv,
        output_directory: Path,
        env_name: str,
        *,
        eval_freq: int,
        episode_count: int,
        deterministic: bool,
        verbose: int,
    ) -> None:
        super().__init__(verbose)
        self.eval_env = eval_env
        self._log_path, self._env_name = output_directory / "evaluations.npz", env_name
        self._eval_freq, self._episode_count, self._deterministic = eval_freq, episode_count, deterministic
        self._history: dict[str, list[Any]] = {"timesteps": [], "results": []}

    def _on_training_start(self) -> None:
        if self.num_timesteps and self._log_path.is_file():
            with report_damaged_file(self._log_path), np.load(self._log_path) as log:
                row_count = np.count_nonzero(log["timesteps"] <= self.num_timesteps)
                self._history = {key: log[key][:row_count].tolist() for key in log}
        if self.num_timesteps and self.num_timesteps not in self._history["timesteps"]:
            self._on_step()  # the run may have been interrupted during an evaluation

    def _on_step(self) -> bool:
        if self.n_calls % self._eval_freq:
            return True
        with preserve_rng_state(self.model):
            result = evaluate_episodes(self.model, self.eval_env, self._episode_count, self._deterministic)
        is_best = np.mean(result["results"]) > max(map(np.mean, self._history["results"]), default=-math.inf)
        self._log_result(result, is_best)
        if is_best:
            save_checkpoint(self.model, self._log_path.with_name("best_model.zip"), self._env_name)
        for key, value in ({"timesteps": self.num_timesteps} | result).items():
            self._history.setdefault(key, []).append(value)
        content = io.BytesIO()
        np.savez(content, allow_pickle=True, **self._history)
        write_atomically(self._log_path, content.getvalue())
        return True

    def _log_result(self, result: dict[str, list[Any]], is_best: bool) -> None:
        returns = np.array(result["results"])
        if self.verbose:
            summary = f"episode_reward={returns.mean():.2f} +/- {returns.std():.2f}{' (best so far)' * bool(is_best)}"
            tqdm.write(f"Eval num_timesteps={self.num_timesteps}, {summary}")  # above any progress bar
        for key, name in (("results", "mean_reward"), ("ep_lengths", "mean_ep_length"), ("successes", "success_rate")):
            if key in result:
                self.logger.record(f"eval/{name}", float(np.mean(result[key])))
        self.logger.record("time/total_timesteps", self.num_timesteps, exclude="tensorboard")
        self.logger.dump(self.num_timesteps)
