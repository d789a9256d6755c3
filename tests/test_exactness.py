"""The expected parameter update equals the exact policy gradient.

The tests enumerate instead of sampling: they run ``learn`` once for every action sequence that the envs could
take, and weights the update by that sequence's probability, so the comparison is exact up to rounding.
"""

import copy

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from helpers import EXACT_GRADIENT_KWARGS
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.vec_env import DummyVecEnv

from sb3_pg import ActorCritic, Baseline, PolicyGradientBuffer, Reinforce
from sb3_pg.estimators.baselines import BASELINES
from sb3_pg.policies.actors import NumpyActor
from sb3_pg.rollouts.criteria import EpisodeCountCriterion, StepCountCriterion

REWARDS = [(1.0, -0.5), (0.3, 2.0), (4.0, -1.0)]  # indexed by t, then by action (0: stop, 1: continue)
EPISODES = [(0,), (1, 0), (1, 1, 0), (1, 1, 1)]  # the last episode is truncated


class StopOrContinueEnv(gym.Env):
    observation_space = spaces.Discrete(4)
    action_space = spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.t = 0
        return 0, {}

    def step(self, action):
        self.t += 1
        return self.t, REWARDS[self.t - 1][action], action == 0, self.t == 3, {}


def get_actor_parameters(model):
    return th.nn.utils.parameters_to_vector(model.policy.action_net.parameters()).detach().double().numpy()


def compute_exact_gradient(model):
    probabilities = model.policy.get_distribution(th.arange(4)).distribution.probs
    objective = sum(
        th.stack([probabilities[t, a] for t, a in enumerate(actions)]).prod()
        * sum(model.gamma**t * REWARDS[t][a] for t, a in enumerate(actions))
        for actions in EPISODES
    )
    return th.cat([g.flatten() for g in th.autograd.grad(objective, model.policy.action_net.parameters())]).numpy()


def create_model(algorithm=Reinforce, env=None, n_envs=2, **arguments):
    """Create a model with a fitted baseline and a non-uniform policy."""
    arguments = {**EXACT_GRADIENT_KWARGS, "n_episodes": 3, "gamma": 1.0, **arguments}
    model = algorithm("MlpPolicy", env or DummyVecEnv([StopOrContinueEnv] * n_envs), seed=0, **arguments)
    model.set_logger(Logger(None, []))
    model.lr_schedule, schedule = lambda _: 0.0, model.lr_schedule
    model.learn(30)
    model.lr_schedule = schedule
    with th.no_grad():
        model.policy.action_net.weight.copy_(th.tensor([[0.1, 0.4, -0.3, 0.0], [0.6, -0.2, 0.5, 0.0]]))
        model.policy.action_net.bias.zero_()
    return model


def compute_expected_update(model, monkeypatch):
    initial_state_dict, state = copy.deepcopy((model.policy.state_dict(), model.training_state.state_dict()))
    initial_parameters = get_actor_parameters(model)
    probabilities = model.policy.get_distribution(th.arange(4)).distribution.probs.detach().double().numpy()
    action_sequence, transitions = [], []

    def sample_actions(self, observations, *args):
        for observation in observations:
            transitions.append(
                (observation, action_sequence[len(transitions)] if len(transitions) < len(action_sequence) else 0)
            )
        return np.array([action for _, action in transitions[-len(observations) :]]), None

    monkeypatch.setattr(NumpyActor, "sample_actions", sample_actions)
    mean = total_probability = 0.0
    while True:
        transitions.clear()
        model.learn(1)
        probability = np.prod([probabilities[step] for step in transitions])
        mean += probability * (get_actor_parameters(model) - initial_parameters)
        total_probability += probability
        model.policy.load_state_dict(initial_state_dict)
        model.training_state.load_state_dict(copy.deepcopy(state))
        # Increment the action sequence as a binary number.
        action_sequence[:] = [action for _, action in transitions]
        while action_sequence and action_sequence[-1] == 1:
            action_sequence.pop()
        if not action_sequence:
            assert total_probability == pytest.approx(1, abs=1e-5)
            return mean
        action_sequence[-1] = 1


def normalize_vector(vector):
    return vector / np.linalg.norm(vector)


@pytest.mark.parametrize("baseline", BASELINES)
@pytest.mark.parametrize("estimator", [{"returns": "total"}, {"discount_gradient": True}], ids=str)
def test_expected_update_equals_discounted_gradient(estimator, baseline, monkeypatch):
    model = create_model(baseline=baseline, gamma=0.8, **estimator)
    np.testing.assert_allclose(compute_expected_update(model, monkeypatch), compute_exact_gradient(model), atol=1e-5)


@pytest.mark.parametrize(
    "arguments",
    [
        {"n_envs": 1, "n_episodes": 1},
        {"n_envs": 3, "n_episodes": 2, "baseline": "leave_one_out"},
        {"n_episodes": None, "n_steps": 2},
        {"algorithm": ActorCritic, "gae_lambda": 1.0, "vf_learning_rate": 0.0},
    ],
    ids=str,
)
def test_expected_reward_to_go_update_equals_undiscounted_gradient(arguments, monkeypatch):
    model = create_model(**arguments)
    # The critic outputs 0 for the truncation state, so bootstrapping has no effect.
    model.policy.value_net.weight.data[:] = th.tensor([1.0, -2.0, 3.0, 0.0])
    model.policy.value_net.bias.data.zero_()
    np.testing.assert_allclose(compute_expected_update(model, monkeypatch), compute_exact_gradient(model), atol=1e-5)


def test_autoreset_steps_do_not_bias_gradient(monkeypatch):
    env = gym.vector.VectorWrapper(gym.vector.SyncVectorEnv([StopOrContinueEnv]))
    model = create_model(env=env, n_episodes=2, returns="total", gamma=0.8)
    assert model.env.has_reset_steps
    np.testing.assert_allclose(compute_expected_update(model, monkeypatch), compute_exact_gradient(model), atol=1e-5)


def test_default_normalization_and_clipping_preserve_direction(monkeypatch):
    model = create_model(
        normalize_advantage=True, max_grad_norm=Reinforce("MlpPolicy", StopOrContinueEnv()).max_grad_norm
    )
    np.testing.assert_allclose(
        normalize_vector(compute_expected_update(model, monkeypatch)),
        normalize_vector(compute_exact_gradient(model)),
        atol=1e-5,
    )


def test_default_estimator_is_unbiased(monkeypatch):
    """Default arguments, but for the entropy bonus, and a rule that applies ĝ without the Fisher matrix."""

    class GradientAscentStep:
        takes_critic_gradient = False

        def apply(self, batch, gradient_norm, rng):
            for parameter in batch.actor_parameters:
                parameter.data -= parameter.grad
            return {}

    model = Reinforce("MlpPolicy", StopOrContinueEnv(), gamma=1.0, ent_coef=0.0, policy_kwargs={"net_arch": []}, seed=0)
    model.set_logger(Logger(None, []))
    model.learn(100)
    model.n_episodes, model.step_rule = 2, lambda length: GradientAscentStep()
    assert type(model.training_state.baseline) is BASELINES["replay"]
    np.testing.assert_allclose(
        normalize_vector(compute_expected_update(model, monkeypatch)),
        normalize_vector(compute_exact_gradient(model)),
        atol=1e-5,
    )


def test_sampled_updates_average_to_the_gradient():
    """With the real sampler, the mean update is within four standard errors of the exact gradient."""
    model = create_model(n_episodes=400, n_envs=8)
    initial_state_dict = copy.deepcopy(model.policy.state_dict())
    initial_parameters = get_actor_parameters(model)
    updates = []
    for _ in range(60):
        updates.append(get_actor_parameters(model.learn(1)) - initial_parameters)
        model.policy.load_state_dict(initial_state_dict)
    error = np.std(updates, axis=0, ddof=1) / np.sqrt(len(updates))
    assert np.all(np.abs(np.mean(updates, axis=0) - compute_exact_gradient(model)) <= 4 * error + 1e-7)
    assert error.max() < 0.02 * np.abs(compute_exact_gradient(model)).max()


class CompleteEpisodesBuffer(PolicyGradientBuffer):
    def compute_returns_and_advantage(self, *args):
        self.counted &= np.flip(np.flip(self.dones, 0).cumsum(0), 0) > 0
        super().compute_returns_and_advantage(*args)


class CompleteEpisodesReinforce(Reinforce):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, rollout_buffer_class=CompleteEpisodesBuffer, **kwargs)


class FirstToFinishReinforce(CompleteEpisodesReinforce):
    def _create_criterion(self, n_steps):
        criterion = EpisodeCountCriterion(10**6, 100)
        criterion.is_complete = lambda row_count: len(self._collector.state.final_infos) >= 3
        return criterion


class DropIncompleteReinforce(CompleteEpisodesReinforce):
    def _create_criterion(self, n_steps):
        return StepCountCriterion(3)


class StepLimitReinforce(Reinforce):
    def _create_criterion(self, n_steps):
        criterion = EpisodeCountCriterion(10**6, 100)
        record_episode_starts = criterion.record_episode_starts
        criterion.record_episode_starts = lambda starts, row: record_episode_starts(starts & (row < 2), row)
        criterion.is_complete = lambda row_count: not criterion.valid_steps.any()
        return criterion


class SameBatchMeanBaseline(Baseline):
    def predict(self, batch):
        return (np.bincount(batch.times, batch.returns) / np.bincount(batch.times))[batch.times]


class StepAveragedReinforce(Reinforce):
    def compute_scaled_weights(self, estimate):
        return super().compute_scaled_weights(estimate)._replace(divisor=len(estimate.batch))


class StandardizedAdvantageReinforce(Reinforce):
    def compute_scaled_weights(self, estimate):
        weights = estimate.step_weights
        standardized = (weights - weights.mean()) / (weights.std() + 1e-8)
        return super().compute_scaled_weights(estimate)._replace(weights=standardized)


@pytest.mark.parametrize(
    ("algorithm", "baseline"),
    [
        (FirstToFinishReinforce, "none"),
        (DropIncompleteReinforce, "none"),
        (StepLimitReinforce, "none"),
        (Reinforce, SameBatchMeanBaseline),
        (StepAveragedReinforce, "none"),
        (StandardizedAdvantageReinforce, "none"),
    ],
)
def test_biased_estimators_differ_from_gradient_direction(algorithm, baseline, monkeypatch):
    model = create_model(algorithm, baseline=baseline)
    error = normalize_vector(compute_expected_update(model, monkeypatch)) - normalize_vector(
        compute_exact_gradient(model)
    )
    assert np.abs(error).max() > 1e-3
