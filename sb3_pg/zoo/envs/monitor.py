"""Episode statistics for an env that has wrappers."""

import math
import time
import warnings
from collections.abc import Callable
from copy import deepcopy
from typing import Any

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec
from stable_baselines3.common.monitor import Monitor

from sb3_pg.envs.composite.observations import wrap_nested_observations

type StepResult = tuple[Any, Any, bool, bool, dict[str, Any]]


def create_monitored_env(
    spec: EnvSpec,
    env_kwargs: dict[str, Any],
    wrap_env: Callable[[gym.Env], gym.Env] | None,
    max_episode_steps: float,
    monitor_kwargs: dict[str, Any],
    log_path: str | None,
    seed: int,
) -> gym.Env:
    env = spec.make(**env_kwargs)
    env.action_space.seed(seed)
    if wrap_env is None and max_episode_steps == math.inf:
        return wrap_nested_observations(Monitor(env, log_path, **monitor_kwargs))
    monitor = WrappedEnvMonitor(env, wrap_env, max_episode_steps, filename=log_path, **monitor_kwargs)
    return wrap_nested_observations(monitor)


class WrappedEnvMonitor(Monitor):
    """Applies ``wrap_env`` to ``env``, and reports the unwrapped env's rewards over the wrapped env's episodes.

    A ``Monitor`` inside the wrappers misses the episodes that they end. One outside them reports clipped or
    normalized rewards, and each life of an Atari game as an episode.

    :param max_episode_steps: truncates episodes, whatever the wrappers do
    """

    def __init__(
        self,
        env: gym.Env,
        wrap_env: Callable[[gym.Env], gym.Env] | None,
        max_episode_steps: float = math.inf,
        **monitor_kwargs: Any,
    ) -> None:
        self._recorder = _RewardRecorder(env)
        super().__init__(wrap_env(self._recorder) if wrap_env else self._recorder, **monitor_kwargs)
        self._max_episode_steps = max_episode_steps
        self._step_count = 0
        self._prefetched_reset: tuple[Any, dict[str, Any]] | None = None

    def reset(self, **kwargs: Any) -> tuple[Any, dict[str, Any]]:
        result, self._prefetched_reset = self._prefetched_reset, None
        if result is not None and all(value is None for value in kwargs.values()):
            return result
        self._recorder.clears_on_reset = True
        result = super().reset(**kwargs)
        self._recorder.clears_on_reset = False
        if self._recorder.was_cleared:
            self._step_count, self._recorder.was_cleared = 0, False
        return result

    def step(self, action: Any) -> StepResult:
        observation, reward, terminated, truncated, info = self.env.step(action)
        self._prefetched_reset = None
        self._step_count += 1
        self.total_steps += 1
        is_over_limit = self._step_count >= self._max_episode_steps and not (terminated or truncated)
        if is_over_limit:
            warnings.warn(
                f"An evaluation episode was truncated after {self._step_count} steps. "
                "To change the limit, pass --eval-env-kwargs max_episode_steps:N.",
                stacklevel=1,
            )
        if terminated or truncated or is_over_limit:
            self.needs_reset = True
            rewards = self._recorder.rewards
            if self._recorder.is_done or is_over_limit:
                self._recorder.rewards, self._step_count = [], 0
            else:
                # A wrapper ended the episode. Only its reset shows whether the env continues, as after a lost life.
                observation, info = deepcopy((observation, info))
                self._prefetched_reset = self.reset()
            if self._recorder.rewards is not rewards:
                self._report_episode(rewards, info)
        return observation, reward, terminated, truncated or is_over_limit, info

    def _report_episode(self, rewards: list[float], info: dict[str, Any]) -> None:
        self.episode_returns.append(sum(rewards))
        self.episode_lengths.append(len(rewards))
        self.episode_times.append(time.time() - self.t_start)
        episode = {"r": round(sum(rewards), 6), "l": len(rewards), "t": round(self.episode_times[-1], 6)}
        episode |= {key: info[key] for key in self.info_keywords}
        if self.results_writer is not None:
            self.results_writer.write_row(episode)
        info.setdefault("episode", episode)  # a Monitor among the wrappers takes precedence, as in the Zoo


class _RewardRecorder(gym.Wrapper):
    def __init__(self, env: gym.Env) -> None:
        super().__init__(env)
        self.rewards: list[float] = []
        self.is_done = self.was_cleared = False
        # False while a wrapper's step resets the env, which continues the agent's episode.
        self.clears_on_reset = False

    def reset(self, **kwargs: Any) -> tuple[Any, dict[str, Any]]:
        if self.clears_on_reset:
            self.rewards, self.was_cleared = [], True
        self.is_done = False
        return self.env.reset(**kwargs)

    def step(self, action: Any) -> StepResult:
        observation, reward, terminated, truncated, info = self.env.step(action)
        self.rewards.append(float(reward))
        self.is_done = terminated or truncated
        if self.is_done:
            info.pop("episode", None)  # as Monitor would overwrite it
        return observation, reward, terminated, truncated, info
