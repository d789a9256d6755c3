"""Load balancing with ``SetPolicy``. Each step sends the job that has just arrived to one server's queue."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy

from sb3_pg import Reinforce

JOB_COUNT, UTILIZATION = 50, 0.8
PARETO_SHAPE, MAX_JOB_SIZE = 1.5, 100.0
MEAN_JOB_SIZE = (PARETO_SHAPE - MAX_JOB_SIZE ** (1 - PARETO_SHAPE)) / (PARETO_SHAPE - 1)


class LoadBalancingEnv(gym.Env):
    """Arrivals are Poisson and job sizes heavy-tailed. The return is minus the jobs' mean response time."""

    def __init__(self, item_count=5):
        self.observation_space = spaces.Box(0, np.inf, (item_count, 3))
        self.action_space = spaces.Discrete(item_count)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        # All noise is drawn here, so that the episodes of a group share it.
        self.speeds = self.np_random.uniform(0.5, 1.5, self.action_space.n)
        self.sizes = np.minimum(1 + self.np_random.pareto(PARETO_SHAPE, JOB_COUNT + 1), MAX_JOB_SIZE)
        self.intervals = self.np_random.exponential(MEAN_JOB_SIZE / UTILIZATION / self.speeds.sum(), JOB_COUNT)
        self.job_index, self.waiting_times = 0, np.zeros(self.action_space.n)
        return self.get_observation(), {}

    def step(self, action):
        self.waiting_times[action] += self.sizes[self.job_index] / self.speeds[action]
        response_time = self.waiting_times[action]
        self.waiting_times = np.maximum(self.waiting_times - self.intervals[self.job_index], 0)
        self.job_index += 1
        return self.get_observation(), -response_time / JOB_COUNT, self.job_index == JOB_COUNT, False, {}

    def get_observation(self):
        """For each server: the waiting time and this job's service time, both on a log scale, and the speed."""
        service_times = self.sizes[self.job_index] / self.speeds
        return np.array([np.log1p(self.waiting_times), np.log1p(service_times), self.speeds], np.float32).T


if __name__ == "__main__":
    model = Reinforce("SetPolicy", make_vec_env(LoadBalancingEnv, 16), group_size=4, gamma=1.0, seed=0)
    model.learn(200_000)
    env = make_vec_env(LoadBalancingEnv, 16, seed=1)
    print(f"Mean response time: {-evaluate_policy(model, env, n_eval_episodes=160)[0]:.2f}")
