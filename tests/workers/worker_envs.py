"""Envs for the tests of workers. Every worker imports this module, so it does not import pytest."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from sb3_pg.policies.actors import NumpyActor


class RandomEnv(gym.Env):
    """Its observations, rewards and episode lengths depend on its seed alone, so any two collectors must agree."""

    def __init__(self, observation_space=None, action_space=None):
        self.observation_space = observation_space or spaces.Box(100, 110, (3,))
        self.action_space = action_space or spaces.Discrete(2)
        self.reward_scale, self.step_count = 1.0, 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.observation_space.seed(int(self.np_random.integers(2**31)))
        self.remaining_steps = self.np_random.integers(1, 8)
        return self.observation_space.sample(), {"options": options}

    def step(self, action):
        assert self.action_space.contains(action), action
        self.remaining_steps -= 1
        self.step_count += 1
        is_done, terminates = self.remaining_steps == 0, self.np_random.random() < 0.5
        reward, info = self.reward_scale * self.np_random.random(), {"step_count": self.step_count, "action": action}
        return self.observation_space.sample(), reward, is_done and terminates, is_done and not terminates, info

    def double_rewards(self):
        self.reward_scale *= 2

    def get_pid(self):
        return os.getpid()


class FaultyEnv(RandomEnv):
    """Its reward depends on the action. At step ``fault_step`` it fails, if it can remove ``token_path``.

    :param token_path: None fails every time
    """

    def __init__(self, fault=None, fault_step=0, token_path=None, max_delay=0.0):
        super().__init__()
        self.fault, self.fault_step, self.token_path, self.max_delay = fault, fault_step, token_path, max_delay
        self.delay_rng, self.learner_pid = np.random.default_rng(), None

    def step(self, action):
        time.sleep(self.max_delay * self.delay_rng.random())
        if self.step_count == self.fault_step and self.fault and self.take_token():
            getattr(self, self.fault)()
        observation, reward, *others = super().step(action)
        return observation, reward * (1 + action), *others

    def take_token(self):
        try:
            return self.token_path is None or not Path(self.token_path).unlink()
        except FileNotFoundError:
            return False

    def die(self):
        os.kill(os.getpid(), signal.SIGKILL)

    def hang(self):
        time.sleep(1000)

    def freeze(self):
        os.kill(os.getpid(), signal.SIGSTOP)

    def raise_key_error(self):
        raise KeyError("missing joint")

    def raise_unpicklable_error(self):
        raise TwoArgumentError("joint", 7)

    def interrupt_learner(self):
        os.kill(self.learner_pid, signal.SIGINT)
        self.hang()

    def start_simulator(self):
        self.simulator = subprocess.Popen([sys.executable, "-S", "-c", "import time; time.sleep(1000)"])
        return self.simulator.pid


class TwoArgumentError(Exception):
    def __init__(self, name, index):
        super().__init__(f"{name} {index} is broken")


class ScriptedActions(gym.Wrapper):
    """Replaces the actor of its process, so that a test can enumerate the action sequences of each worker."""

    def set_actions(self, actions):
        """The actor takes these actions, and then 0."""
        self.transitions = transitions = []

        def sample_actions(actor, observations, *args):
            for observation in observations:
                transitions.append((observation, actions[len(transitions)] if len(transitions) < len(actions) else 0))
            return np.array([action for _, action in transitions[-len(observations) :]]), None

        NumpyActor.sample_actions = sample_actions
