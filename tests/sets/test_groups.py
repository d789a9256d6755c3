"""``Reinforce(group_size=K)``: exactness by enumeration, collection, errors and the variance tool."""

import copy
import itertools

import gymnasium as gym
import numpy as np
import optuna
import pytest
import torch as th
from gymnasium import spaces
from helpers import EXACT_GRADIENT_KWARGS, FunctionCallback, StepCounterEnv, get_parameter_vector
from hypothesis import given, settings
from hypothesis import strategies as st
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

from sb3_pg import Reinforce
from sb3_pg.analysis import GradientVarianceCallback, measure_variance
from sb3_pg.estimators.baselines.groups import GroupBaseline, compute_group_indices
from sb3_pg.policies.actors import NumpyActor
from sb3_pg.rollouts.criteria import EpisodeCountCriterion, GroupCriterion
from sb3_pg.zoo.tuning.search_spaces import sample_reinforce

REWARDS = [(1.0, -0.5), (0.3, 2.0), (4.0, -1.0)]  # indexed by state, then by action (0: stop, 1: continue)
NOISE = [0.5, 3.0]
EPISODES = [(0,), (1, 0), (1, 1)]
SEED_COUNT = 4


class SeededNoiseEnv(gym.Env):
    """The seed's two lowest bits select the start state and an unobserved factor on the rewards."""

    observation_space = spaces.Discrete(3)
    action_space = spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.start, self.noise_index = divmod((seed or 0) % SEED_COUNT, 2)
        self.t = 0
        return self.start, {}

    def step(self, action):
        reward = REWARDS[self.start + self.t][action] * NOISE[(self.noise_index + self.t) % 2]
        self.t += 1
        return self.start + 1, reward, action == 0, self.t == 2, {}


def get_actor_weights(model):
    return model.policy.action_net.weight.detach().double().numpy().ravel()


def compute_exact_gradient(model):
    probabilities = model.policy.get_distribution(th.arange(3)).distribution.probs
    env, objective = SeededNoiseEnv(), 0.0
    for seed, actions in itertools.product(range(SEED_COUNT), EPISODES):
        start, _ = env.reset(seed=seed)
        probability = th.stack([probabilities[start + t, action] for t, action in enumerate(actions)]).prod()
        objective += probability * sum(model.gamma**t * env.step(action)[1] for t, action in enumerate(actions))
    return th.autograd.grad(objective / SEED_COUNT, model.policy.action_net.weight)[0].numpy().ravel()


def create_exact_model(algorithm=Reinforce, n_envs=1, **arguments):
    arguments = {**EXACT_GRADIENT_KWARGS, "group_size": 2, "n_episodes": 2, "gamma": 1.0, **arguments}
    model = algorithm("MlpPolicy", DummyVecEnv([SeededNoiseEnv] * n_envs), seed=0, **arguments)
    model.set_logger(Logger(None, []))
    model.training_state.baseline.load_state_dict({"covariance": 0.7, "variance": 1.0})
    model.policy.action_net.weight.data[:] = th.tensor([[0.1, 0.4, -0.3], [0.6, -0.2, 0.5]])
    return model


def compute_expected_update(model, monkeypatch):
    """Run ``learn`` once for each seed and action sequence, and weight the updates by their probabilities."""
    parameters, state = copy.deepcopy((model.policy.state_dict(), model.training_state.state_dict()))
    initial_weights = get_actor_weights(model)
    probabilities = model.policy.get_distribution(th.arange(3)).distribution.probs.detach().double().numpy()
    planned_actions, steps = [], []

    def sample_actions(self, observations, *args, **kwargs):
        for observation in observations:
            steps.append((observation, planned_actions[len(steps)] if len(steps) < len(planned_actions) else 0))
        return np.array([action for _, action in steps[-len(observations) :]]), None

    monkeypatch.setattr(NumpyActor, "sample_actions", sample_actions)
    mean = total_probability = 0.0
    for seed in range(SEED_COUNT):
        monkeypatch.setattr(
            EpisodeCountCriterion,
            "split_into_groups",
            lambda self, size, rng, seed=seed: GroupCriterion(model.n_episodes // size, size, 10, seed),
        )
        while True:
            steps.clear()
            model.learn(1)
            probability = np.prod([probabilities[step] for step in steps]) / SEED_COUNT
            mean += probability * (get_actor_weights(model) - initial_weights)
            total_probability += probability
            model.policy.load_state_dict(parameters)
            model.training_state.load_state_dict(copy.deepcopy(state))
            planned_actions[:] = [action for _, action in steps]  # incremented as a binary number
            while planned_actions and planned_actions[-1] == 1:
                planned_actions.pop()
            if not planned_actions:
                break
            planned_actions[-1] = 1
    assert total_probability == pytest.approx(1, abs=1e-5)
    return mean


@pytest.mark.parametrize(
    "arguments",
    [
        {"group_size": 3, "n_episodes": 3},
        {"n_envs": 2, "n_episodes": 4},
        {"baseline": "leave_one_out"},
        {"gamma": 0.8, "returns": "total"},
        {"gamma": 0.8, "discount_gradient": True},
    ],
    ids=str,
)
def test_expected_update_equals_exact_gradient(arguments, monkeypatch):
    model = create_exact_model(**arguments)
    np.testing.assert_allclose(compute_expected_update(model, monkeypatch), compute_exact_gradient(model), atol=1e-5)


class InclusiveMeanReinforce(Reinforce):
    def compute_scaled_weights(self, estimate):
        batch = estimate.batch
        weights = batch.returns - batch.returns[batch.times == 0].mean()
        return super().compute_scaled_weights(estimate)._replace(weights=weights)


class DeviationScaledReinforce(Reinforce):
    def compute_scaled_weights(self, estimate):
        deviation = estimate.batch.returns[estimate.batch.times == 0].std() or 1.0
        return super().compute_scaled_weights(estimate)._replace(weights=estimate.step_weights / deviation)


def test_group_mean_that_includes_the_episode_shrinks_the_gradient(monkeypatch):
    model = create_exact_model(InclusiveMeanReinforce, returns="total")
    update, gradient = compute_expected_update(model, monkeypatch), compute_exact_gradient(model)
    assert np.abs(update - gradient).max() > 0.01
    np.testing.assert_allclose(update, (1 - 1 / model.group_size) * gradient, atol=1e-5)


def test_division_by_group_deviation_changes_the_gradient_direction(monkeypatch):
    model = create_exact_model(DeviationScaledReinforce, returns="total")
    update, gradient = compute_expected_update(model, monkeypatch), compute_exact_gradient(model)
    assert np.abs(update / np.linalg.norm(update) - gradient / np.linalg.norm(gradient)).max() > 0.01


class RandomOffsetEnv(gym.Env):
    """Observes a random label. Action 0 ends the episode, and the first reward has a large unobserved offset."""

    observation_space = spaces.Box(0, 1, (1,))
    action_space = spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.label, self.offset = self.np_random.random(1, np.float32), 100 * self.np_random.normal()
        return self.label, {}

    def step(self, action):
        reward, self.offset = self.offset - float(action), 0.0
        return self.label, reward, action == 0, False, {}


ENV_FACTORIES = {
    "dummy": lambda n_envs: DummyVecEnv([RandomOffsetEnv] * n_envs),
    "normalized": lambda n_envs: VecNormalize(DummyVecEnv([RandomOffsetEnv] * n_envs)),
    "autoreset_steps": lambda n_envs: gym.vector.VectorWrapper(gym.vector.SyncVectorEnv([RandomOffsetEnv] * n_envs)),
}


def assert_groups_share_labels(batch, group_count, group_size):
    labels, group_indices = batch.observations[:, 0], compute_group_indices(batch, group_size)
    assert batch.n_episodes == group_count * group_size
    assert len(set(labels)) == len(set(zip(labels, group_indices, strict=True))) == group_count
    assert batch.rollout.dones.take(batch.rows).sum() == batch.n_episodes


@settings(max_examples=15)
@given(st.sampled_from(list(ENV_FACTORIES)), st.integers(1, 5), st.integers(1, 7), st.integers(2, 4))
def test_groups_share_a_seed_with_any_number_of_envs(kind, n_envs, group_count, group_size):
    env = ENV_FACTORIES[kind](n_envs)
    model = Reinforce(
        "MlpPolicy", env, group_size=group_size, n_episodes=group_count * group_size, seed=0, **EXACT_GRADIENT_KWARGS
    )
    batch = model.learn(1).rollout_buffer.batch
    assert_groups_share_labels(batch, group_count, group_size)
    assert np.abs(model.rollout_buffer.advantages).max() < batch.times.max() + 1  # the offsets cancel
    assert not set(batch.observations[:, 0]) & set(model.learn(1).rollout_buffer.batch.observations[:, 0])


def test_groups_survive_a_callback_that_resets_the_env():
    model = Reinforce("MlpPolicy", ENV_FACTORIES["dummy"](3), group_size=4, seed=0)
    callback = FunctionCallback(lambda self: (self.n_calls in (1, 4) and self.training_env.reset() is None) or None)
    with pytest.warns(UserWarning, match="running episodes were discarded"):
        model.learn(1, callback)
    assert_groups_share_labels(model.rollout_buffer.batch, 3, 4)


class FixedTotalEnv(StepCounterEnv):
    """The second reward makes the episode's total 5, whatever the first was."""

    def get_observation(self):
        return np.array([self.t, 0], dtype=np.float32)

    def compute_reward(self, action):
        self.reward = float(action) if self.t == 1 else 5 - self.reward
        return self.reward


@pytest.mark.parametrize(("baseline", "cancels"), [("auto", True), ("leave_one_out", False)])
def test_fitted_slope_cancels_rewards_that_only_move_in_time(baseline, cancels):
    model = Reinforce("MlpPolicy", FixedTotalEnv((2,)), 0.0, group_size=8, n_episodes=8, gamma=1.0, baseline=baseline)
    model.set_random_seed(0)
    assert np.allclose(model.learn(32).rollout_buffer.advantages, 0) == cancels


def test_env_that_ignores_its_seed_is_rejected():
    model = Reinforce("MlpPolicy", StepCounterEnv(), group_size=2)
    with pytest.raises(ValueError, match=r"group_size=2 requires reset\(seed=s\) to repeat.*env 0"):
        model.learn(1)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"group_size": 1}, "group_size must be an integer of at least 2"),
        ({"group_size": 4, "n_episodes": 6}, "n_episodes=6 must be a multiple of group_size=4"),
        ({"group_size": 4, "baseline": "linear"}, "got baseline='linear'"),
    ],
)
def test_invalid_group_arguments_are_rejected(arguments, message):
    with pytest.raises(ValueError, match=message):
        Reinforce("MlpPolicy", RandomOffsetEnv(), **arguments)


def test_loaded_model_continues_with_the_same_groups(tmp_path):
    model = Reinforce("MlpPolicy", RandomOffsetEnv(), 0.01, group_size=3, n_episodes=6, seed=0).learn(30)
    model.save(tmp_path / "model")
    loaded = Reinforce.load(tmp_path / "model", RandomOffsetEnv())
    expected, actual = (get_parameter_vector(each.learn(30, reset_num_timesteps=False)) for each in (model, loaded))
    np.testing.assert_array_equal(actual, expected)


def test_group_size_can_be_set_on_an_existing_model(tmp_path):
    model = Reinforce("MlpPolicy", RandomOffsetEnv(), baseline="linear", seed=0)
    model.save(tmp_path / "model")
    loaded = Reinforce.load(tmp_path / "model", RandomOffsetEnv(), group_size=3)
    model = Reinforce("MlpPolicy", RandomOffsetEnv(), seed=0)
    model.group_size = 3
    for each in (model, loaded):
        assert_groups_share_labels(each.learn(1).rollout_buffer.batch, 1, 3)
        assert isinstance(each.training_state.baseline, GroupBaseline)


class NoisyBanditEnv(RandomOffsetEnv):
    def step(self, action):
        return self.label, self.offset + float(action), True, False, {}


def test_measured_group_variance_matches_closed_form():
    """For K = 2 and a uniform policy, a group's ĝ is ψ_1 or 0 with equal probability, so K · tr Cov(ĝ) = ‖ψ_1‖² / 2."""
    env = gym.wrappers.TransformObservation(NoisyBanditEnv(), lambda _: 0, spaces.Discrete(1))
    model = Reinforce("MlpPolicy", env, group_size=2, policy_kwargs={"net_arch": []}, seed=0)
    report = measure_variance(model, n_episodes=400, n_fit_episodes=4, batch_episodes=40, gae_lambdas=())
    assert report["group"].variance.value == pytest.approx(0.5, rel=0.05)  # ψ_1 is ±0.5 in each of four parameters
    assert report["model"].variance == report["group"].variance
    assert report["leave_one_out"].variance.value > 1000


def test_variance_callback_compares_groups():
    model = Reinforce(
        "MlpPolicy", NoisyBanditEnv(), 0.0, group_size=2, n_episodes=200, seed=0, policy_kwargs={"net_arch": []}
    )
    model.policy.action_net.weight.requires_grad_(False).zero_()
    model.learn(1, GradientVarianceCallback(), log_interval=None)
    assert model.logger.name_to_value["gradient/variance"] == pytest.approx(0.25, rel=0.1)


@pytest.mark.parametrize(
    ("additional_args", "expected_names"),
    [({}, {"baseline"}), ({"entry": {"group_size": 8}}, {"group_size"}), ({"fixed": {"group_size": 8}}, set())],
)
def test_search_space_samples_group_size_instead_of_baseline(additional_args, expected_names):
    config = sample_reinforce(optuna.create_study().ask(), 0, 1, additional_args)
    assert config.keys() & {"baseline", "group_size"} == expected_names
