"""Envs and callbacks that the tests name in hyperparameter configurations. Worker processes import this module too."""

import os
import random
import signal
from pathlib import Path
from typing import ClassVar

import gymnasium as gym
import numpy as np
from filelock import FileLock
from stable_baselines3.common.callbacks import BaseCallback


class TargetMatchingEnv(gym.Env):
    """Five steps of matching the action to the observation. Equal returns imply equal runs."""

    seeds: ClassVar[list[int]] = []
    observation_space = gym.spaces.Box(-9, 9, (1,))
    action_space = gym.spaces.Box(-2, 2, (1,))

    metadata: ClassVar = {"render_modes": ["rgb_array"]}

    def __init__(self, render_mode=None, bonus=0.0):
        self.bonus = bonus

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        if seed is not None:
            self.seeds.append(seed)
        return self._sample_observation(), {}

    def step(self, action):
        reward = self.bonus - abs(float(action[0]) - self.target)
        return self._sample_observation(), reward, False, False, {}

    def _sample_observation(self):
        self.target = self.np_random.random()
        return np.array([3 + self.target], dtype=np.float32)


class GlobalRngEnv(TargetMatchingEnv):
    """Draws from Python's generator, seeds a 32-bit one, and looks up its bonus by an integer key."""

    def __init__(self, render_mode=None, table=None):
        super().__init__(bonus=(table or {}).get(1, 0.0))

    def reset(self, *, seed=None, options=None):
        np.random.RandomState(seed)
        return super().reset(seed=seed)

    def _sample_observation(self):
        self.target = random.random()
        return np.array([3 + self.target], dtype=np.float32)


class SingleLegalActionEnv(gym.Env):
    """Rewards the one legal action, which only the mask identifies."""

    observation_space = gym.spaces.Box(-1, 1, (1,))
    action_space = gym.spaces.Discrete(20)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self._sample_observation(), {}

    def step(self, action):
        reward = float(action == self.legal)
        return self._sample_observation(), reward, False, False, {}

    def action_masks(self):
        return np.arange(20) == self.legal

    def _sample_observation(self):
        self.legal = self.np_random.integers(20)
        return np.zeros(1, dtype=np.float32)


class FaultyEnv(TargetMatchingEnv):
    """Fails at its ``step``-th step. If ``marker`` names a file, only the env that creates it fails."""

    def __init__(self, fault, step, marker=None, seed=None):
        super().__init__()
        self.fault, self.remaining_steps, self.marker, self.faulty_seed = fault, step, marker, seed

    def step(self, action):
        observation, reward, *rest = super().step(action)
        self.remaining_steps -= 1
        is_armed = self.faulty_seed in (None, self.np_random_seed) and not Path(self.marker or "absent").exists()
        if self.remaining_steps == 0 and is_armed:
            if self.marker:
                Path(self.marker).touch()
            if self.fault == "raise":
                raise ValueError("sensor offline")
            if self.fault == "nan":
                reward = float("nan")
            else:
                os.kill(os.getpid(), signal.Signals[self.fault])
        return observation, reward, *rest


class AlternatingLengthEnv(gym.Env):
    """Pays 1 for each step. Its episodes alternate between endless and 2 steps."""

    observation_space = gym.spaces.Box(-1, 1, (1,))
    action_space = gym.spaces.Discrete(2)
    episode_count = 0

    def reset(self, *, seed=None, options=None):
        self.episode_count, self.step_count = self.episode_count + 1, 0
        return np.zeros(1, dtype=np.float32), {}

    def step(self, action):
        self.step_count += 1
        return np.zeros(1, dtype=np.float32), 1.0, self.episode_count % 2 == 0 and self.step_count == 2, False, {}


class FloatFrameEnv(TargetMatchingEnv):
    metadata: ClassVar = {"render_modes": ["rgb_array"], "render_fps": 10}

    def __init__(self, render_mode=None):
        super().__init__()
        self.render_mode = render_mode

    def render(self):
        return np.full((16, 16, 3), 0.8)


gym.register("Faulty-v0", "zoo_helpers:FaultyEnv", max_episode_steps=5, disable_env_checker=True)
gym.register("AlternatingLength-v0", "zoo_helpers:AlternatingLengthEnv", disable_env_checker=True)
gym.register("FloatFrame-v0", "zoo_helpers:FloatFrameEnv", max_episode_steps=5, disable_env_checker=True)
gym.register("Target0.5-v0", "zoo_helpers:TargetMatchingEnv", max_episode_steps=5, disable_env_checker=True)
gym.register("Target-v0", "zoo_helpers:TargetMatchingEnv", max_episode_steps=5, disable_env_checker=True)
gym.register("EndlessTarget-v0", "zoo_helpers:TargetMatchingEnv", disable_env_checker=True)
gym.register("GlobalRng-v0", "zoo_helpers:GlobalRngEnv", max_episode_steps=5, disable_env_checker=True)
gym.register("SingleLegal-v0", "zoo_helpers:SingleLegalActionEnv", max_episode_steps=5)


class ModelRecorderCallback(BaseCallback):
    """Records every model that starts training."""

    models: ClassVar[list] = []

    def _on_training_start(self):
        self.models.append(self.model)

    def _on_step(self):
        return True


class FaultInjectionCallback(ModelRecorderCallback):
    """Kills its process or raises ``KeyboardInterrupt`` when the given run starts. ``log_path`` counts the runs."""

    def __init__(self, log_path, run_number, fault):
        super().__init__()
        self.log_path, self.run_number, self.fault = Path(log_path), run_number, fault

    def _on_training_start(self):
        if record_call(self.log_path) == self.run_number:
            if self.fault == "kill":
                os.kill(os.getpid(), signal.SIGKILL)
            raise KeyboardInterrupt


def record_call(log_path):
    """Append this process id to ``log_path``, and return how many calls there have been."""
    with FileLock(f"{log_path}.lock"):
        with log_path.open("a") as file:
            print(os.getpid(), file=file)
        return len(log_path.read_text().split())


class CompositeEnv(gym.Env):
    """Three steps with nested observations, mixed actions and a reward of 1 for a legal action."""

    observation_space = gym.spaces.Tuple([gym.spaces.Box(-1, 1, (1,)), gym.spaces.Dict(time=gym.spaces.Discrete(4))])
    action_space = gym.spaces.Dict(choice=gym.spaces.Discrete(2), amount=gym.spaces.Box(0, 1))

    def reset(self, *, seed=None, options=None):
        self.time = 0
        return (np.zeros(1, dtype=np.float32), {"time": 0}), {}

    def step(self, action):
        self.time += 1
        reward = float(self.action_space.contains(action))
        return (np.zeros(1, dtype=np.float32), {"time": self.time}), reward, self.time == 3, False, {}


gym.register("Composite-v0", "zoo_helpers:CompositeEnv", disable_env_checker=True)
