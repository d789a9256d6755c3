"""An env that no feedforward policy can solve, and a recurrent policy that does.

A sign at the start of a corridor points left or right. The agent walks to the end, where it no longer sees the sign,
and must turn that way. Without memory it can only guess, which earns 0.5.
"""

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy

from sb3_pg import Reinforce

CORRIDOR_LENGTH = 5


class CorridorEnv(gym.Env):
    observation_space = spaces.Box(-1, CORRIDOR_LENGTH, (2,))  # the sign (−1, 1, or 0 once passed), and the position
    action_space = spaces.Discrete(2)  # left or right, which matters only at the end

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.direction, self.position = self.np_random.integers(2), 0
        return np.array([2 * self.direction - 1, 0], dtype=np.float32), {}

    def step(self, action):
        self.position += 1
        terminated = self.position == CORRIDOR_LENGTH
        reward = float(terminated and action == self.direction)
        return np.array([0, self.position], dtype=np.float32), reward, terminated, False, {}


def evaluate_mean_return(model):
    return evaluate_policy(model, make_vec_env(CorridorEnv, 10, seed=1), n_eval_episodes=100)[0]


if __name__ == "__main__":
    model = Reinforce("MlpLstmPolicy", CorridorEnv(), seed=0)
    initial_return = evaluate_mean_return(model)
    final_return = evaluate_mean_return(model.learn(2500))
    print(f"Fraction of correct turns: {initial_return:.2f} before training, {final_return:.2f} after")
