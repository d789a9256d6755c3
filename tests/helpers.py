"""Minimal envs and helper functions shared by the tests."""

import gymnasium as gym
import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.callbacks import BaseCallback

from sb3_pg.policies.network import Network

#: Constructor arguments with which one parameter update equals the gradient estimate.
EXACT_GRADIENT_KWARGS = {
    "learning_rate": 1.0,
    "normalize_advantage": False,
    "max_grad_norm": None,
    "policy_kwargs": {"optimizer_class": th.optim.SGD, "net_arch": []},
}


def get_parameter_vector(model):
    return model.policy.parameters_to_vector().copy()


def get_policy_name(space):
    return "MultiInputPolicy" if isinstance(space, spaces.Dict) else "MlpPolicy"


class StepCounterEnv(gym.Env):
    """Observes [t, episode index], returns reward 1 per step, and cycles through the episode ``lengths``."""

    observation_space = spaces.Box(0, np.inf, (2,))
    action_space = spaces.Discrete(2)

    def __init__(self, lengths=(3,), terminates=True, truncates=False):
        self.lengths, self.terminates, self.truncates = lengths, terminates, truncates
        self.episode = -1
        self.total_steps = 0

    def get_observation(self):
        return np.array([self.t, self.episode], dtype=np.float32)

    def compute_reward(self, action):
        return 1.0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        self.episode += 1
        return self.get_observation(), {}

    def step(self, action):
        self.t += 1
        self.total_steps += 1
        is_last_step = self.t == self.lengths[self.episode % len(self.lengths)]
        return (
            self.get_observation(),
            self.compute_reward(action),
            is_last_step and self.terminates,
            is_last_step and self.truncates,
            {},
        )


class ActionValidatingEnv(StepCounterEnv):
    """Accepts any spaces and raises on an illegal action. With ``mask_counts``, it samples random action masks."""

    def __init__(self, observation_space, action_space, lengths=(3,), mask_counts=None):
        super().__init__(lengths, terminates=False, truncates=True)
        self.observation_space, self.action_space, self.mask_counts = observation_space, action_space, mask_counts
        observation_space.seed(0)
        if mask_counts:
            self.action_masks = lambda: np.concatenate(self.masks)

    def get_observation(self):
        if self.mask_counts:
            self.masks = [self.np_random.random(n) < 0.3 for n in self.mask_counts]
            for mask in self.masks:
                mask[self.np_random.integers(len(mask))] = True
        return self.observation_space.sample()

    def validate_action(self, action):
        assert self.action_space.contains(action), action
        if self.mask_counts:
            choices = np.atleast_1d(action - getattr(self.action_space, "start", 0))
            assert all(mask[choice] for mask, choice in zip(self.masks, choices, strict=True))

    def compute_reward(self, action):
        return float(np.sum(action))

    def step(self, action):
        self.validate_action(action)
        return super().step(action)


class FunctionCallback(BaseCallback):
    """Passes itself to ``on_step`` and ``on_rollout_end``. Training stops if ``on_step`` returns False."""

    def __init__(self, on_step=None, on_rollout_end=None):
        super().__init__()
        self.step_function, self.rollout_end_function = on_step, on_rollout_end

    def _on_step(self):
        return self.step_function is None or self.step_function(self) is not False

    def _on_rollout_end(self):
        if self.rollout_end_function:
            self.rollout_end_function(self)


def get_all_inputs(model):
    """The last batch as tensors."""
    batch = model.rollout_buffer.batch
    return Network(model.policy).convert_inputs(next(batch.iterate_chunks(len(batch))).inputs)


def get_trainable_actor_parameters(model):
    return Network(model.policy).partition_parameters(model.rollout_buffer.batch.example_inputs).actor
