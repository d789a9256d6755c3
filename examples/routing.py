"""The travelling salesman problem with ``SetPolicy``. Each step selects the next city of the tour."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from sb3_contrib.common.maskable.evaluation import evaluate_policy
from stable_baselines3.common.env_util import make_vec_env

from sb3_pg import Reinforce


class RoutingEnv(gym.Env):
    """Cities are uniform in the unit square. The tour starts and ends at city 0, and the return is minus its length."""

    def __init__(self, item_count=20):
        self.observation_space = spaces.Dict(
            items=spaces.Box(-2, 2, (item_count, 7)), context=spaces.Box(-np.inf, np.inf, (4,))
        )
        self.action_space = spaces.Discrete(item_count)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cities = self.np_random.random((self.action_space.n, 2)) @ [1, 1j]  # as complex numbers
        self.distances = np.abs(self.cities[:, None] - self.cities)
        self.neighbor_distances = self.distances + np.diag(np.full(len(self.cities), 2.0))
        self.current, self.is_unvisited = 0, np.arange(len(self.cities)) > 0
        return self.get_observation(), {}

    def action_masks(self):
        return self.is_unvisited

    def step(self, action):
        length = self.distances[self.current, action]
        self.current, self.is_unvisited[action] = action, False
        self.neighbor_distances[:, action] = 2.0  # more than any distance
        terminated = not self.is_unvisited.any()
        return self.get_observation(), -length - terminated * self.distances[action, 0], terminated, False, {}

    def get_observation(self):
        """Features that no translation, rotation or reflection of the cities changes."""
        unvisited_count = np.count_nonzero(self.is_unvisited)
        points = self.cities - self.cities @ self.is_unvisited / max(unvisited_count, 1)
        points *= np.exp(-1j * np.angle(points[self.current]))  # the current city is on the positive real axis
        if points[0].imag < -1e-9:
            points = points.conj()
        items = np.empty((len(points), 7), np.float32)
        items[:, 0], items[:, 1], items[:, 2] = points.real, points.imag, np.abs(points)
        items[:, 3], items[:, 4] = self.distances[self.current], self.distances[0]
        items[:, 5:] = np.sort(self.neighbor_distances)[:, :2]  # the two nearest cities that still need an edge
        context = [points[self.current].real, points[0].real, points[0].imag, 1 / (1 + unvisited_count)]
        return {"items": items, "context": np.array(context, np.float32)}


if __name__ == "__main__":
    model = Reinforce(
        "SetPolicy",
        make_vec_env(RoutingEnv, 16),
        group_size=4,
        gamma=1.0,
        policy_kwargs={"ignore_masked_items": True},
        seed=0,
    )
    model.learn(200_000)
    for item_count in (20, 50):
        env = make_vec_env(RoutingEnv, 16, seed=1, env_kwargs={"item_count": item_count})
        print(f"Mean tour length on {item_count} cities: {-evaluate_policy(model, env, n_eval_episodes=160)[0]:.2f}")
