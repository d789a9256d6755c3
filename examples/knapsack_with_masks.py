"""A custom env with action masks and a terminal reward.

Each episode is a new knapsack problem. The agent packs one item per step, and the mask excludes items that are
already packed or too heavy. The reward is the packed value as a fraction of the optimal value.
"""

import itertools

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from sb3_contrib.common.maskable.evaluation import evaluate_policy
from stable_baselines3.common.env_util import make_vec_env

from sb3_pg import Reinforce

N_ITEMS, CAPACITY = 6, 1.2
SUBSETS = np.array(list(itertools.product([0, 1], repeat=N_ITEMS)))


class KnapsackEnv(gym.Env):
    observation_space = spaces.Box(0, 1, (3, N_ITEMS))  # weights, values, and which items are packed
    action_space = spaces.Discrete(N_ITEMS)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.weights, self.values = self.np_random.uniform(0.1, 1, (2, N_ITEMS))
        self.packed = np.zeros(N_ITEMS, dtype=bool)
        return self.get_observation(), {}

    def get_observation(self):
        return np.array([self.weights, self.values, self.packed], dtype=np.float32)

    def action_masks(self):
        return ~self.packed & (self.weights <= CAPACITY - self.weights @ self.packed)

    def step(self, action):
        self.packed[action] = True
        if self.action_masks().any():
            return self.get_observation(), 0.0, False, False, {}
        optimal_value = (SUBSETS @ self.values)[SUBSETS @ self.weights <= CAPACITY].max()
        return self.get_observation(), self.values @ self.packed / optimal_value, True, False, {}


def evaluate_mean_return(model):
    return evaluate_policy(model, make_vec_env(KnapsackEnv, seed=1), n_eval_episodes=300)[0]


if __name__ == "__main__":
    model = Reinforce("MlpPolicy", KnapsackEnv(), gamma=1.0, seed=0)
    initial_return = evaluate_mean_return(model)
    final_return = evaluate_mean_return(model.learn(40_000))
    print(f"Fraction of the optimal value: {initial_return:.2f} before training, {final_return:.2f} after")
