"""With default arguments, an affine change of units leaves the first updates the same up to rounding."""

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st

from sb3_pg import ActorCritic, Reinforce
from sb3_pg.analysis import GradientVarianceCallback

STATES = np.random.default_rng(0).normal(size=(50, 3))
# Each is (scale, offset in multiples of the scale), so that float32 can still resolve the signal.
units = st.tuples(st.sampled_from([1e-4, 0.03, 1.0, 700.0, 1e6]), st.sampled_from([0.0, -3.0, 40.0]))


class PointEnv(gym.Env):
    """Move a point to a target. The observation has no clock, and one feature is constant within an episode."""

    def __init__(self, observation=(1, 0), action=(1, 0), reward=(1, 0), terminates=False, is_dict=False):
        self.observation_units, self.action_units, self.reward_units = observation, action, reward
        self.terminates, self.is_dict = terminates, is_dict
        box = spaces.Box(-np.inf, np.inf, (3,))
        self.observation_space = spaces.Dict(state=box, mode=spaces.Discrete(2)) if is_dict else box
        scale, offset = action
        self.action_space = spaces.Box(scale * (offset - 1), scale * (offset + 1))

    def convert_states(self, states):
        scale, offset = self.observation_units
        observations = (scale * np.array([1, 0.1, 20]) * (states + offset)).astype(np.float32)
        return {"state": observations, "mode": (states[..., 1] > 0).astype(int)} if self.is_dict else observations

    def convert_actions(self, actions):
        scale, offset = self.action_units
        return actions / scale - offset

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time, self.state = 0, self.np_random.normal(size=3)
        return self.convert_states(self.state), {}

    def step(self, action):
        self.time += 1
        self.state += [0.3 * self.convert_actions(action[0]), 0, self.np_random.normal(0, 0.1)]
        scale, offset = self.reward_units
        reward, done = scale * (offset - abs(self.state[0] - self.state[1])), self.time == 10
        return self.convert_states(self.state), reward, done and self.terminates, done and not self.terminates, {}


def compute_trained_policy(algorithm, env, **arguments):
    """The mean action in ``STATES`` and the standard deviation, in the reference units, after a few updates."""
    model = algorithm("MultiInputPolicy" if env.is_dict else "MlpPolicy", env, n_steps=40, seed=0, **arguments)
    model.learn(160)
    with th.no_grad():
        distribution = model.policy.get_distribution(model.policy.obs_to_tensor(env.convert_states(STATES))[0])
    mean, std = distribution.distribution.mean.numpy(), distribution.distribution.stddev.numpy()
    return np.append(env.convert_actions(mean), std[0] / env.action_units[0])


@pytest.mark.parametrize("algorithm", [Reinforce, ActorCritic])
@pytest.mark.parametrize("kind", [{}, {"terminates": True}, {"is_dict": True}], ids=str)
@settings(max_examples=4)
@given(observation=units, action=units, reward=units)
def test_units_do_not_change_updates(algorithm, kind, observation, action, reward):
    expected = compute_trained_policy(algorithm, PointEnv(**kind))
    actual = compute_trained_policy(algorithm, PointEnv(observation, action, reward, **kind))
    assert expected[:-1].std() > 0.1
    np.testing.assert_allclose(actual, expected, atol=5e-3)


@pytest.mark.parametrize("gamma", [0.9, 1.0])
def test_reward_offset_does_not_change_updates(algorithm, gamma):
    expected, actual = (
        compute_trained_policy(algorithm, PointEnv(reward=(1, offset), terminates=True), gamma=gamma)
        for offset in (0, 100)
    )
    np.testing.assert_allclose(actual, expected, atol=5e-3)


def test_units_do_not_change_optimizer_updates():
    envs = PointEnv(), PointEnv((700, 40), (0.03, -3), (1e6, 40))
    arguments = {"learning_rate": 0.01, "baseline": "leave_one_out"}
    expected, actual = (compute_trained_policy(Reinforce, env, **arguments) for env in envs)
    np.testing.assert_allclose(actual, expected, atol=5e-3)


@pytest.mark.parametrize("argument", ["normalize_observation", "rescale_action"])
def test_units_change_updates_without_scaling(argument):
    envs = PointEnv(), PointEnv((700, 40), (0.03, -3))
    expected, actual = (compute_trained_policy(Reinforce, env, **{argument: False}) for env in envs)
    assert np.abs(actual - expected).max() > 0.1


def test_units_do_not_change_gradient_variance():
    models = (Reinforce("MlpPolicy", PointEnv(units), n_steps=200, seed=0) for units in [(1, 0), (700, 3)])
    expected, actual = (
        model.learn(500, GradientVarianceCallback(), log_interval=None).logger.name_to_value["gradient/variance"]
        for model in models
    )
    assert actual == pytest.approx(expected, rel=0.01)
    assert expected > 0
