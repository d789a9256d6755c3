"""Training time until the policy reaches an env's threshold on Gymnasium's env, excluding evaluation time."""

import math
import time
from collections.abc import Callable, Iterator
from functools import partial

import gymnasium as gym
import numpy as np
from peer_process import PeerProcess
from peers import TianshouReinforce, create_sbx_ppo, load_zoo_config
from stable_baselines3 import A2C, PPO
from stable_baselines3.common.callbacks import BaseCallback
from tasks import make_vector_env
from torch import nn

from sb3_pg import ActorCritic

EPISODE_COUNT = 10
DEFAULT_TOTAL_TIMESTEPS = 10**7
SB3_API_PEERS = [("PPO", PPO, "ppo"), ("SBX PPO", create_sbx_ppo, "ppo"), ("A2C", A2C, "a2c")]
# Tuned on seeds >= 100; the benchmark uses seeds from 0.
ACTOR_CRITIC_CONFIGS = {
    "CartPole-v1": {
        "backend": "gymnasium",
        "n_envs": 128,
        "n_steps": 32,
        "gae_lambda": 1.0,
        "vf_batch_size": 256,
        "target_kl": 0.05,
        "cg_max_steps": 5,
        "cg_damping": 0.1,
        "vf_history": 1,
        "policy_kwargs": {"net_arch": [16]},
    },
    "Acrobot-v1": {"backend": "envpool", "n_envs": 64},
    "LunarLander-v3": {
        "backend": "envpool",
        "n_envs": 32,
        "normalize": True,
        "learning_rate": 0.002,
        "gamma": 0.999,
        "gae_lambda": 0.8,
        "ent_coef": 0.02,
        "vf_epochs": 2,
        "vf_batch_size": 128,
        "vf_learning_rate": 0.001,
        "policy_kwargs": {"activation_fn": nn.ReLU},
    },
}
UNTUNED_CONFIGS = {"CartPole-v1": {"backend": "gymnasium", "n_envs": 64}}


class ThresholdTimer(BaseCallback):
    """Evaluates after ``initial_delay`` seconds, then at each 10% increase, until the threshold or ``timeout``."""

    def __init__(self, env_id: str, initial_delay: float, timeout: float) -> None:
        super().__init__()
        self.envs, self.timeout = [gym.make(env_id) for _ in range(EPISODE_COUNT)], timeout
        self.seconds_to_threshold, self.should_stop = math.inf, False
        self._next_evaluation_seconds = initial_delay
        self._start_time = time.perf_counter()

    def check_stop_condition(self, model) -> bool:
        elapsed_seconds = time.perf_counter() - self._start_time
        if elapsed_seconds >= self._next_evaluation_seconds:
            if self._reaches_threshold(model):
                self.seconds_to_threshold = elapsed_seconds
            self.should_stop = self.seconds_to_threshold < math.inf or elapsed_seconds >= self.timeout
            self._next_evaluation_seconds = min(1.1 * elapsed_seconds, self.timeout)
            self._start_time = time.perf_counter() - elapsed_seconds
        return self.should_stop

    def _reaches_threshold(self, model) -> bool:
        threshold = self.envs[0].spec.reward_threshold
        returns = self._evaluate_episodes(model, range(2))
        if np.mean(returns) < threshold - 0.75 * abs(threshold):
            return False  # far below the threshold: skip the remaining episodes
        return np.mean([*returns, *self._evaluate_episodes(model, range(2, EPISODE_COUNT))]) >= threshold

    def _evaluate_episodes(self, model, episode_indices: range) -> list[float]:
        """Returns the episodes' returns, with one batched ``predict`` call per timestep."""
        normalizer, returns = model.get_vec_normalize_env(), dict.fromkeys(episode_indices, 0.0)
        observations = {index: self.envs[index].reset(seed=10**6 + index)[0] for index in episode_indices}
        while observations:
            batch = np.array(list(observations.values()))
            actions, _ = model.predict(normalizer.normalize_obs(batch) if normalizer else batch, deterministic=True)
            for index, action in zip(list(observations), actions, strict=True):
                observations[index], reward, terminated, truncated, _ = self.envs[index].step(int(action))
                returns[index] += reward
                if terminated or truncated:
                    del observations[index]
        return list(returns.values())

    def _on_rollout_start(self) -> None:
        self.check_stop_condition(self.model)

    def _on_step(self) -> bool:
        return not self.should_stop


def create_model(algorithm: Callable, config: dict, env_id: str, seed: int):
    """Returns the model and its ``total_timesteps``."""
    arguments = {"policy": "MlpPolicy", **config}
    env_kwargs = {key: arguments.pop(key) for key in ("n_envs", "backend", "normalize") if key in arguments}
    total_timesteps = int(arguments.pop("n_timesteps", DEFAULT_TOTAL_TIMESTEPS))
    return algorithm(env=make_vector_env(env_id, seed=seed, **env_kwargs), seed=seed, **arguments), total_timesteps


def create_tianshou_model(env_id: str, seed: int):
    return TianshouReinforce(env_id, n_envs=16, n_steps=128, seed=seed), DEFAULT_TOTAL_TIMESTEPS


def measure_median_seconds(
    model_factory: Callable, env_id: str, run_count: int, initial_delay: float, timeout: float
) -> float:
    """Returns the median over seeds, or inf as soon as most seeds have exceeded ``timeout``."""
    durations = []
    while len(durations) < run_count and durations.count(math.inf) <= run_count // 2:
        model, total_timesteps = model_factory(env_id, seed=len(durations))
        timer = ThresholdTimer(env_id, initial_delay, timeout)
        model.learn(total_timesteps, timer, log_interval=None)
        durations.append(timer.seconds_to_threshold)
    return float(np.median(durations))


def benchmark_time_to_threshold(peer_process: PeerProcess, run_count: int, name_filter: str = "") -> Iterator[dict]:
    ActorCritic("MlpPolicy", "CartPole-v1").learn(1)  # triggers torch's lazy imports
    for env_id, plugin_config in ACTOR_CRITIC_CONFIGS.items():
        if name_filter not in env_id:
            continue
        plugin_factory = partial(create_model, ActorCritic, plugin_config)
        plugin_seconds = measure_median_seconds(plugin_factory, env_id, run_count, initial_delay=0.02, timeout=60)
        plugin_backend = plugin_config["backend"]
        yield {"env": env_id, "learner": "ActorCritic", "envs": plugin_backend, "seconds": f"{plugin_seconds:.2f}"}
        if env_id in UNTUNED_CONFIGS:
            untuned_factory = partial(create_model, ActorCritic, UNTUNED_CONFIGS[env_id])
            seconds = measure_median_seconds(untuned_factory, env_id, run_count, initial_delay=0.02, timeout=60)
            yield {
                "env": env_id,
                "learner": "ActorCritic, untuned",
                "envs": plugin_backend,
                "seconds": f"{seconds:.2f}",
            }
        peer_factories = {
            (name, backend): partial(create_model, algorithm, load_zoo_config(zoo_name, env_id) | {"backend": backend})
            for backend in ("dummy", plugin_backend)
            for name, algorithm, zoo_name in SB3_API_PEERS
        }
        peer_factories["Tianshou", "dummy"] = create_tianshou_model
        reference_seconds = min(plugin_seconds, 60)  # finite even if ActorCritic timed out
        for (name, backend), model_factory in peer_factories.items():
            timeout = max(6, reference_seconds * (10.5 if backend == "dummy" else 3))
            measure = partial(measure_median_seconds, model_factory, env_id, run_count, reference_seconds / 2, timeout)
            seconds = peer_process.call_function(measure) if name in ("SBX PPO", "Tianshou") else measure()
            prefix, seconds = ("> ", timeout) if seconds == math.inf else ("", seconds)
            yield {
                "env": env_id,
                "learner": name,
                "envs": backend,
                "seconds": f"{prefix}{seconds:.2f}",
                "× ActorCritic": f"{prefix}{seconds / plugin_seconds:.1f}",
            }
