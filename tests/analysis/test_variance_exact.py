"""Compares measurements with exact values, computed by enumerating all episodes of a small MDP."""

import itertools
from functools import partial
from typing import ClassVar

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import DummyVecEnv

from sb3_pg import ActorCritic, Reinforce
from sb3_pg.analysis import GradientVarianceCallback, measure_variance
from sb3_pg.analysis.exact import TabularMdp
from sb3_pg.analysis.methods import Objective
from sb3_pg.policies.network import Network

GAMMA, HORIZON = 0.7, 3
LOGITS = np.array([[0.3, -0.4, 0.0], [-0.2, 0.5, 0.0]])  # (action, state)
POLICY = np.exp(LOGITS) / np.exp(LOGITS).sum(axis=0)
INACCURATE_VALUES = np.array([3.0, -4.0, 0.0])
SMALL_SAMPLE_KWARGS = {"n_episodes": 20, "batch_episodes": 2, "n_fit_episodes": 20, "gae_lambdas": ()}


class TabularEnv(gym.Env):
    """Two states that terminate stochastically, and an unreachable absorbing state that never terminates."""

    observation_space, action_space = spaces.Discrete(3), spaces.Discrete(2)
    initial_state_distrib = np.array([0.8, 0.2, 0.0])
    P: ClassVar = {
        0: {0: [(0.7, 0, 1.0, False), (0.3, 0, 0.0, True)], 1: [(1.0, 1, -1.0, False)]},
        1: {0: [(0.6, 1, 4.0, False), (0.4, 0, 2.0, False)], 1: [(1.0, 0, 0.5, True)]},
        2: {0: [(1.0, 2, 1.0, False)], 1: [(1.0, 2, 1.0, False)]},
    }

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state = int(self.np_random.random() > self.initial_state_distrib[0])
        return self.state, {}

    def step(self, action):
        outcomes = self.P[self.state][action]
        _, self.state, reward, terminated = outcomes[int(self.np_random.random() > outcomes[0][0])]
        return self.state, reward, terminated, False, {}


def make_time_limited_env():
    return gym.wrappers.TimeLimit(TabularEnv(), HORIZON)


def create_tabular_model(algorithm, env, **kwargs):
    model = algorithm("MlpPolicy", env, gamma=GAMMA, policy_kwargs={"net_arch": []}, seed=0, **kwargs)
    model.policy.action_net.weight.data.copy_(th.tensor(LOGITS))
    model.policy.value_net.weight.data.copy_(th.tensor(INACCURATE_VALUES))
    return model


def enumerate_trajectories(state, steps_left):
    for action in (0, 1):
        for probability, next_state, reward, terminated in TabularEnv.P[state][action]:
            step = (state, action, reward, None if terminated else next_state)
            suffixes = (
                [(1.0, [])] if terminated or steps_left == 1 else enumerate_trajectories(next_state, steps_left - 1)
            )
            yield from ((POLICY[action, state] * probability * p, [step, *suffix]) for p, suffix in suffixes)


EPISODES = [
    (TabularEnv.initial_state_distrib[s] * p, steps) for s in (0, 1) for p, steps in enumerate_trajectories(s, HORIZON)
]


def compute_episode_gradient(steps, weights):
    """Σ w_t ψ_t, for the action layer's weights and then its bias."""
    total = np.zeros((2, 4))
    for (state, action, *_), weight in zip(steps, weights, strict=False):
        total[:, [state, 3]] += weight * (np.eye(2)[action] - POLICY[:, state])[:, None]
    return np.append(total[:, :3], total[:, 3])


def compute_returns(steps, gamma=GAMMA):
    return np.array([sum(gamma**k * step[2] for k, step in enumerate(steps[t:])) for t in range(HORIZON)])


def compute_td_errors(steps):
    return [
        r + (0 if next_state is None else GAMMA * INACCURATE_VALUES[next_state]) - INACCURATE_VALUES[s]
        for s, _, r, next_state in steps
    ]


WEIGHT_FUNCTIONS = {
    "plain": lambda steps: [compute_returns(steps)[0]] * HORIZON,
    "plain_undiscounted": lambda steps: [compute_returns(steps, 1)[0]] * HORIZON,
    "reward_to_go": lambda steps: compute_returns(steps, 1),
    "discounted": compute_returns,
    "discount_gradient": lambda steps: compute_returns(steps) * GAMMA ** np.arange(HORIZON),
    "model": compute_td_errors,
}


def compute_moments(outcomes):
    probabilities, gradients = map(np.array, zip(*outcomes, strict=True))
    mean = probabilities @ gradients
    return mean, probabilities @ np.square(gradients - mean).sum(axis=1)


def compute_exact_moments(name):
    return compute_moments((p, compute_episode_gradient(steps, WEIGHT_FUNCTIONS[name](steps))) for p, steps in EPISODES)


def enumerate_episode_pairs(estimate_gradient):
    return [(p * q, estimate_gradient(a, b)) for (p, a), (q, b) in itertools.product(EPISODES, repeat=2)]


def interval_contains(interval, expected):
    """Whether ``expected`` is within 1.6 times the 95% interval (3.2 standard errors, for multiple comparisons)."""
    value, low, high = interval
    return value - 1.6 * (value - low) - 1e-6 <= expected <= value + 1.6 * (high - value) + 1e-6


@pytest.fixture(scope="module")
def report():
    model = create_tabular_model(ActorCritic, make_vec_env(make_time_limited_env, 4), gae_lambda=0.0)
    return measure_variance(model, n_episodes=20_000, batch_episodes=400, n_fit_episodes=400)


@pytest.fixture(scope="module")
def pair_report():
    model = create_tabular_model(Reinforce, make_time_limited_env())
    return measure_variance(model, n_episodes=500, batch_episodes=2, n_fit_episodes=20, gae_lambdas=())


@pytest.mark.parametrize("name", WEIGHT_FUNCTIONS)
def test_variance_and_snr_match_exact_values(report, name):
    mean, variance = compute_exact_moments(name)
    row = report[name]
    assert interval_contains(row.variance, variance)
    assert row.variance.high < 1.3 * row.variance.low
    assert interval_contains(row.relative_variance, variance / compute_exact_moments("plain")[1])
    assert interval_contains(row.snr, mean @ mean / variance)


def test_unbiased_estimators_show_no_bias(report):
    unbiased = [row for row in report.measurements.values() if row.is_unbiased]
    assert len(unbiased) == 11
    assert all(row.bias.low == 0 and row.bias.high < 0.25 for row in unbiased)


def test_gae_bias_with_inaccurate_critic_matches_exact_value(report):
    target, row = compute_exact_moments("discounted")[0], report["model"]
    assert not row.is_unbiased
    assert row.bias.low > 0.5
    assert interval_contains(
        row.bias, np.linalg.norm(compute_exact_moments("model")[0] - target) / np.linalg.norm(target)
    )


def test_surrogate_bias_matches_exact_value(report):
    undiscounted_gradient = compute_exact_moments("reward_to_go")[0]
    assert report.surrogate_bias == pytest.approx(
        np.linalg.norm(compute_exact_moments("discounted")[0] - undiscounted_gradient)
        / np.linalg.norm(undiscounted_gradient)
    )


def test_fitted_baselines_lower_the_variance():
    model = Reinforce("MlpPolicy", make_time_limited_env(), gamma=GAMMA, seed=0)
    report = measure_variance(model, n_episodes=2000, batch_episodes=100, n_fit_episodes=1000, gae_lambdas=[0])
    for name in ("moving_average", "linear", "value", "replay", "gae_0"):
        assert report[name].variance.value < 0.9 * report["discounted"].variance.value
    assert report["model"].variance == report["leave_one_out"].variance  # the model's baseline is still unfitted


def test_leave_one_out_variance_is_computed_between_batches(pair_report):
    _, variance = compute_moments(
        enumerate_episode_pairs(
            lambda a, b: (
                (
                    compute_episode_gradient(a, compute_returns(a) - compute_returns(b))
                    + compute_episode_gradient(b, compute_returns(b) - compute_returns(a))
                )
                / 2
            )
        )
    )
    assert interval_contains(pair_report["leave_one_out"].variance, 2 * variance)


def test_cosine_matches_exact_per_batch_value(pair_report):
    target = compute_exact_moments("discounted")[0]
    outcomes = enumerate_episode_pairs(
        lambda a, b: compute_episode_gradient(a, compute_returns(a)) + compute_episode_gradient(b, compute_returns(b))
    )
    cosine = sum(p * g @ target / (np.linalg.norm(g) or 1) for p, g in outcomes) / np.linalg.norm(target)
    assert interval_contains(pair_report["discounted"].cosine, cosine)


def test_sampled_target_norms_match_exact_gradients():
    model = create_tabular_model(Reinforce, gym.wrappers.TransformReward(make_time_limited_env(), lambda r: 2 * r))
    report = measure_variance(model, n_episodes=5000, batch_episodes=250, n_fit_episodes=200, gae_lambdas=())
    assert not report.is_exact
    for name in ("plain", "reward_to_go", "discounted"):
        row, expected_norm = report[name], 2 * np.linalg.norm(compute_exact_moments(name)[0])
        assert row.bias is None
        assert np.sqrt(row.snr.value * row.variance.value) == pytest.approx(expected_norm, rel=0.08)


def test_dynamic_programming_agrees_with_enumeration():
    model = create_tabular_model(Reinforce, make_time_limited_env())
    gradients = TabularMdp.from_env(model.env).compute_gradients(Network(model.policy), GAMMA)
    names = {Objective.UNDISCOUNTED: "reward_to_go", Objective.DISCOUNTED: "plain", Objective.SURROGATE: "discounted"}
    for objective, name in names.items():
        np.testing.assert_allclose(gradients[objective], compute_exact_moments(name)[0], atol=1e-6)


def test_infinite_horizon_matches_long_horizon():
    models = [create_tabular_model(Reinforce, env) for env in (TabularEnv(), gym.wrappers.TimeLimit(TabularEnv(), 300))]
    infinite_horizon, long_horizon = (
        TabularMdp.from_env(model.env).compute_gradients(Network(model.policy), GAMMA) for model in models
    )
    for objective in Objective:
        np.testing.assert_allclose(infinite_horizon[objective], long_horizon[objective], atol=1e-6)


@pytest.mark.parametrize(
    ("make_env", "is_exact"),
    [
        (lambda: gym.make("FrozenLake-v1", max_episode_steps=7), True),
        (lambda: gym.make_vec("FrozenLake-v1", 2), True),
        (lambda: gym.wrappers.TransformAction(make_time_limited_env(), lambda action: 1 - action, None), False),
        (lambda: gym.wrappers.TimeLimit(make_time_limited_env(), 50), False),
        (lambda: DummyVecEnv([partial(gym.make, "FrozenLake-v1", desc=[row]) for row in ("SFHG", "SFGH")]), False),
    ],
    ids=["toy text", "vector env", "changed actions", "hidden time limit", "different tables"],
)
def test_transition_table_is_used_only_if_consistent_with_env(make_env, is_exact):
    assert measure_variance(Reinforce("MlpPolicy", make_env(), seed=0), **SMALL_SAMPLE_KWARGS).is_exact == is_exact


def test_callback_logs_exact_variance_and_batch_size():
    model = create_tabular_model(Reinforce, make_time_limited_env(), learning_rate=0.0, n_episodes=500, baseline="none")
    model.learn(10_000, GradientVarianceCallback(smoothing=1.0), log_interval=None)
    logged, (mean, variance) = model.logger.name_to_value, compute_exact_moments("discounted")
    length = sum(p * len(steps) for p, steps in EPISODES)
    assert logged["gradient/variance"] == pytest.approx(variance, rel=0.25)
    assert logged["gradient/snr"] == pytest.approx(500 * mean @ mean / variance, rel=0.25)
    assert logged["gradient/suggested_batch_steps"] == pytest.approx(length * variance / (mean @ mean), rel=0.25)
