"""The 0/1 knapsack problem with ``SetPolicy``. Each step packs one item, until no other fits."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from sb3_contrib.common.maskable.evaluation import evaluate_policy
from stable_baselines3.common.env_util import make_vec_env

from sb3_pg import Reinforce


class PackingEnv(gym.Env):
    """Weights and values are uniform in [0, 1), and the capacity is item_count / 4. The return is the packed value."""

    def __init__(self, item_count=50):
        self.observation_space = spaces.Dict(items=spaces.Box(-1, 1, (item_count, 4)), context=spaces.Box(0, 1, (2,)))
        self.action_space = spaces.Discrete(item_count)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.weights, self.values = self.np_random.random((2, self.action_space.n))
        self.ratios = self.values / self.weights
        self.ratio_order = np.argsort(-self.ratios)
        self.free_capacity = self.action_space.n / 4
        self.is_legal = self.weights <= self.free_capacity
        return self.get_observation(), {}

    def action_masks(self):
        return self.is_legal

    def step(self, action):
        self.free_capacity -= self.weights[action]
        self.is_legal[action] = False
        self.is_legal &= self.weights <= self.free_capacity
        return self.get_observation(), self.values[action], not self.is_legal.any(), False, {}

    def get_observation(self):
        """The price of capacity is the ratio of the first item that would not fit, in order of falling ratio."""
        order, capacity = self.ratio_order, self.free_capacity
        total_weights = np.cumsum((self.weights * self.is_legal)[order])
        fitting_count = total_weights.searchsorted(capacity)
        price = self.ratios[order[fitting_count]] if fitting_count < len(order) else 0.0
        items = np.empty((len(order), 4), np.float32)
        items[:, 0], items[:, 1] = self.weights, self.values
        items[:, 2] = np.tanh(5 * (self.values - price * self.weights))
        items[:, 3] = np.minimum(capacity - self.weights, 1)
        unused_capacity = capacity - total_weights[fitting_count - 1] if fitting_count else capacity
        return {"items": items, "context": np.array([1 / (1 + capacity), min(unused_capacity, 1)], np.float32)}


if __name__ == "__main__":
    model = Reinforce(
        "SetPolicy",
        make_vec_env(PackingEnv, 16),
        group_size=4,
        gamma=1.0,
        policy_kwargs={"ignore_masked_items": True, "n_layers": 1},
        seed=0,
    )
    model.learn(200_000)
    env = make_vec_env(PackingEnv, 16, seed=1)
    print(f"Mean packed value: {evaluate_policy(model, env, n_eval_episodes=160)[0]:.2f}")
