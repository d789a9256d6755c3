"""Each algorithm learns a small task for every space type, with the default learning rates."""

import itertools

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from sb3_contrib.common.maskable.evaluation import evaluate_policy
from stable_baselines3.common.env_util import make_vec_env

BIT_SPACE = spaces.Box(0, 1, (2,))


class BitMatchingEnv(gym.Env):
    """One-step task: reward 1 if the action matches the observed bit. A random policy averages at most 0.5."""

    def __init__(
        self,
        action_space,
        target_actions,
        observation_space=BIT_SPACE,
        encode_bit=lambda bit: np.eye(2, dtype=np.float32)[bit],
    ):
        self.action_space = action_space
        self.target_actions = target_actions
        self.observation_space = observation_space
        self.encode_bit = encode_bit

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.bit = self.np_random.integers(2)
        return self.encode_bit(self.bit), {}

    def step(self, action):
        return (
            self.encode_bit(self.bit),
            float(np.abs(action - self.target_actions[self.bit]).max() < 0.5),
            True,
            False,
            {},
        )


class MaskedBitMatchingEnv(BitMatchingEnv):
    def action_masks(self):
        return np.isin(np.arange(200), [*self.target_actions, 5, 6])


class TerminalRewardEnv(BitMatchingEnv):
    """Ten matching steps, whose mean reward is returned on the last step."""

    def reset(self, **kwargs):
        self.step_rewards = []
        return super().reset(**kwargs)

    def step(self, action):
        self.step_rewards.append(super().step(action)[1])
        self.bit = self.np_random.integers(2)
        terminated = len(self.step_rewards) == 10
        return self.encode_bit(self.bit), np.mean(self.step_rewards) * terminated, terminated, False, {}


def encode_bit_as_image(bit):
    image = np.zeros((36, 36, 1), dtype=np.uint8)
    image[18 * bit : 18 * bit + 18] = 255
    return image


BINARY_SPACE, SCALAR_BOX = spaces.Discrete(2), spaces.Box(-1, 1)
DICT_SPACE = spaces.Dict(bit=spaces.Discrete(2, start=4), unused=BIT_SPACE)
TASKS = {
    "discrete": (lambda: BitMatchingEnv(spaces.Discrete(3, start=-1), [1, -1]), {}),
    "box": (lambda: BitMatchingEnv(SCALAR_BOX, [-0.7, 0.7]), {}),
    "integer box": (lambda: BitMatchingEnv(spaces.Box(-3, 3, dtype=np.int64), [-1, 1]), {}),
    "multi-discrete": (
        lambda: BitMatchingEnv(spaces.MultiDiscrete([2, 3], start=[1, -1]), np.array([[1, 1], [2, -1]])),
        {},
    ),
    "multi-binary": (lambda: BitMatchingEnv(spaces.MultiBinary(2), np.array([[0, 1], [1, 0]])), {}),
    "dict": (
        lambda: BitMatchingEnv(BINARY_SPACE, [1, 0], DICT_SPACE, lambda bit: {"bit": bit + 4, "unused": BIT_SPACE.low}),
        {"policy": "MultiInputPolicy"},
    ),
    "image": (
        lambda: BitMatchingEnv(BINARY_SPACE, [1, 0], spaces.Box(0, 255, (36, 36, 1), np.uint8), encode_bit_as_image),
        {"policy": "CnnPolicy"},
    ),
    "masks": (lambda: MaskedBitMatchingEnv(spaces.Discrete(200), [17, 150]), {}),
    "gsde": (
        lambda: BitMatchingEnv(SCALAR_BOX, [-0.7, 0.7]),
        {"use_sde": True, "sde_sample_freq": 1, "policy_kwargs": {"log_std_init": -1}},
    ),
    "terminal reward": (lambda: TerminalRewardEnv(BINARY_SPACE, [1, 0]), {"n_steps": 30}),
    "natural gradient": (lambda: BitMatchingEnv(SCALAR_BOX, [-0.7, 0.7]), {"natural_gradient": True}),
}


@pytest.mark.parametrize("task", TASKS)
def test_algorithm_learns_task(algorithm, task):
    make_env, arguments = TASKS[task]
    env = make_vec_env(make_env, 8)
    model = algorithm(**{"policy": "MlpPolicy", "n_steps": 8, **arguments}, env=env, seed=0)
    model.learn(30 * 8 * model.n_steps)
    assert evaluate_policy(model, env, 40, use_masking=task == "masks")[0] == 1
    if task == "image":
        assert model.rollout_buffer.observations.dtype == np.uint8


def test_defaults_solve_cartpole(algorithm):
    """Two of three seeds must solve it, because rounding differs between CPUs and torch versions."""
    models = (algorithm("MlpPolicy", "CartPole-v1", seed=seed).learn() for seed in range(3))
    solving_models = (model for model in models if evaluate_policy(model, model.env, use_masking=False)[0] >= 475)
    assert len(list(itertools.islice(solving_models, 2))) == 2
