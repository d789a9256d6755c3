"""Scaling is folded into the policy's layers, and never changes what the user has set."""

import io

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from helpers import ActionValidatingEnv, StepCounterEnv, get_parameter_vector
from hypothesis import given
from hypothesis import strategies as st
from stable_baselines3 import A2C
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from stable_baselines3.common.vec_env import VecNormalize
from torch.distributions import Normal

from sb3_pg import Reinforce
from sb3_pg.policies import observation_statistics
from sb3_pg.policies.network import Network
from sb3_pg.policies.observation_scaling import ObservationScaling
from sb3_pg.policies.reparameterization import use_standard_units
from sb3_pg.steps.action_bounds import ActionBounds

KELVIN, WATTS = spaces.Box(280, 300, (2,)), spaces.Box(50, 550)
TEMPERATURES = np.random.default_rng(0).uniform(280, 300, (20, 2)).astype(np.float32)


def create_env(observation_space=KELVIN, action_space=WATTS):
    return ActionValidatingEnv(observation_space, action_space)


def evaluate_policy_outputs(model):
    with th.no_grad():
        observations = th.as_tensor(TEMPERATURES)
        return th.cat([model.policy.get_distribution(observations).mode(), model.policy.predict_values(observations)])


@given(st.lists(st.integers(1, 9), min_size=1, max_size=4))
def test_chunked_statistics_equal_exact_moments(sizes):
    features = np.random.default_rng(0).normal(1e4, 2, (sum(sizes), 3)).astype(np.float32)
    statistics = observation_statistics.update_statistics(None, np.split(features, np.cumsum(sizes)[:-1]))
    np.testing.assert_allclose(statistics.mean, features.mean(axis=0, dtype=float))
    np.testing.assert_allclose(statistics.variance, features.var(axis=0, dtype=float), atol=1e-7)


def test_rare_feature_has_bounded_standard_score_and_constant_feature_has_none():
    features = np.zeros((10_000, 2), dtype=np.float32)
    features[0, 0], features[:, 1] = 1, 293.15
    statistics = observation_statistics.update_statistics(None, [features])
    assert np.abs((features - statistics.mean) / statistics.scale).max(axis=0).tolist() == pytest.approx([6, 0])
    assert statistics.is_constant.tolist() == [False, True]


@pytest.mark.parametrize("net_arch", [[], [8]], ids=str)
def test_standard_units_preserve_the_function_and_the_parameters(net_arch):
    model = Reinforce("MlpPolicy", create_env(), policy_kwargs={"net_arch": net_arch}, seed=0).learn(200)
    outputs, parameters = evaluate_policy_outputs(model), get_parameter_vector(model)
    with use_standard_units(model.get_unit_transforms()):
        th.testing.assert_close(evaluate_policy_outputs(model), outputs, rtol=1e-4, atol=0.05)
        assert np.abs(get_parameter_vector(model) - parameters).max() > 100
    np.testing.assert_array_equal(get_parameter_vector(model), parameters)


def test_stock_sb3_takes_raw_observations_and_returns_env_units(algorithm):
    model, file = algorithm("MlpPolicy", create_env(), seed=0).learn(50), io.BytesIO()
    model.save(file)
    expected = model.predict(TEMPERATURES, deterministic=True)[0]
    assert expected.std() > 1
    for other in (model.policy, A2C.load(file)):
        np.testing.assert_allclose(other.predict(TEMPERATURES, deterministic=True)[0], expected, rtol=1e-4)


@pytest.mark.parametrize(
    ("low", "high", "mean", "std"), [(50, 550, 300, 150), (-1e10, 1e10, 0, 0.6), (5, 1e10, 5, 0.6), (7, 7, 7, 0.6)]
)
def test_initial_policy_fills_the_bounds(low, high, mean, std):
    policy = Reinforce("MlpPolicy", create_env(action_space=spaces.Box(low, high))).policy
    assert (policy.action_net.bias.item(), policy.log_std.exp().item()) == pytest.approx((mean, std))


def test_explicit_log_std_init_is_in_env_units():
    assert Reinforce("MlpPolicy", create_env(), policy_kwargs={"log_std_init": 1.5}).policy.log_std.item() == 1.5


@pytest.mark.parametrize("layer_index", [0, -1])
def test_user_weights_are_not_reinterpreted(algorithm, layer_index):
    model = algorithm("MlpPolicy", create_env(), target_kl=0.0, seed=0)
    layers = [model.policy.mlp_extractor.policy_net[0], model.policy.action_net]
    th.nn.init.normal_(layers[layer_index].weight, std=1e-3)
    expected = [layer.weight.clone() for layer in layers]
    model.learn(50)
    assert all(layer.weight.equal(weight) for layer, weight in zip(layers, expected, strict=True))


def test_untrained_model_trains_the_same_after_loading(algorithm):
    model, file = algorithm("MlpPolicy", create_env(), seed=0), io.BytesIO()
    model.save(file)
    expected = get_parameter_vector(algorithm("MlpPolicy", create_env(spaces.Box(280, 300, (2,))), seed=0).learn(50))
    loaded = algorithm.load(file, create_env(spaces.Box(280, 300, (2,))))
    np.testing.assert_array_equal(get_parameter_vector(loaded.learn(50)), expected)


def test_feature_that_first_varies_later_is_learned(algorithm):
    class LateSignalEnv(StepCounterEnv):
        def get_observation(self):
            self.bit = self.np_random.integers(2) * (self.episode > 40)
            return np.array([5000 + 0.5 * self.bit, 1], dtype=np.float32)

        def compute_reward(self, action):
            return float(action == self.previous_bit)

        def step(self, action):
            self.previous_bit = self.bit
            return super().step(action)

    model = algorithm("MlpPolicy", LateSignalEnv((1,)), seed=0).learn(800)
    assert model.predict(np.array([[5000, 1], [5000.5, 1]]), deterministic=True)[0].tolist() == [0, 1]


class SquaringExtractor(BaseFeaturesExtractor):
    def __init__(self, space):
        super().__init__(space, 2)

    def forward(self, observations):
        return observations.square()


def test_only_box_features_that_reach_a_layer_unchanged_are_standardized():
    space = spaces.Dict(a=spaces.Discrete(2), b=KELVIN, image=spaces.Box(0, 255, (1, 36, 36), np.uint8), z=WATTS)
    policy_kwargs = {"features_extractor_kwargs": {"cnn_output_dim": 3}}
    policy = Reinforce("MultiInputPolicy", create_env(space), policy_kwargs=policy_kwargs).policy
    indices = ObservationScaling(Network(policy)).feature_indices
    assert list(indices) == [policy.mlp_extractor.policy_net[0], policy.mlp_extractor.value_net[0]]
    assert [each.tolist() for each in indices.values()] == [[-1, -1, 0, 1, -1, -1, -1, 2]] * 2


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"normalize_observation": True, "policy_kwargs": {"features_extractor_class": SquaringExtractor}}, "Squaring"),
        ({"rescale_action": True, "use_sde": True, "policy_kwargs": {"use_expln": True}}, "RescaleAction"),
    ],
)
def test_impossible_scaling_is_an_error_only_if_requested(arguments, message):
    with pytest.raises(ValueError, match=message):
        Reinforce("MlpPolicy", create_env(), **arguments)
    arguments = {name: None if value is True and name != "use_sde" else value for name, value in arguments.items()}
    assert Reinforce("MlpPolicy", create_env(), **arguments).learn(1).num_timesteps > 0


def test_vec_normalize_turns_observation_scaling_off():
    model = Reinforce("MlpPolicy", VecNormalize(make_vec_env(create_env))).learn(1)
    assert (model.normalize_observation, model.training_state.scaling.statistics) == (False, None)


def test_clipped_action_gradient_is_unbiased_with_lower_variance():
    bounds = ActionBounds(Reinforce("MlpPolicy", gym.make("Pendulum-v1")).policy)
    actions = th.linspace(-12, 14, 20_001)[:, None]
    mean, std = th.full_like(actions, 1.5).requires_grad_(), th.full_like(actions, 1.3).requires_grad_()
    distribution, rewards = Normal(mean, std), (actions.clamp(-2, 2) - 0.5).square()
    probabilities = distribution.log_prob(actions).detach().softmax(dim=0)
    gaussian, clipped = (
        rewards * th.cat(th.autograd.grad(log_probs.sum(), [mean, std]), dim=1)
        for log_probs in (distribution.log_prob(actions), bounds.compute_log_probs(distribution, actions))
    )
    th.testing.assert_close(probabilities.T @ clipped, probabilities.T @ gaussian, atol=2e-3, rtol=0)
    assert (probabilities.T @ clipped.square() < probabilities.T @ gaussian.square()).all()


def test_mean_far_outside_the_bounds_returns(algorithm):
    rng = np.random.default_rng(0)
    env = gym.wrappers.TransformReward(create_env(), lambda reward: rng.normal(-abs(reward - 300), 10))
    model = algorithm("MlpPolicy", env, ent_coef=0.0, seed=0)
    model.policy.action_net.bias.data.fill_(1300)
    assert np.median(model.learn(3000).predict(TEMPERATURES, deterministic=True)[0]) < 450


def test_feature_keeps_its_scale_while_it_is_constant():
    statistics = observation_statistics.update_statistics(None, [np.float32([[0], [2]])])
    for _ in range(200):
        statistics = observation_statistics.update_statistics(statistics, [np.zeros((2, 1), np.float32)])
    assert statistics.scale.item() >= 1


def test_frozen_layers_do_not_block_the_others():
    frozen_head, frozen_critic = (Reinforce("MlpPolicy", create_env(), seed=0) for _ in range(2))
    frozen_head.policy.action_net.requires_grad_(False)
    frozen_critic.policy.mlp_extractor.value_net.requires_grad_(False)
    assert frozen_head.learn(1).policy.action_net.weight.any()
    activations = frozen_critic.learn(1).policy.mlp_extractor.policy_net[:2](th.as_tensor(TEMPERATURES))
    assert activations.abs().mean() < 0.5


def test_gsde_with_shared_std_is_centered():
    policy = Reinforce(
        "MlpPolicy", create_env(action_space=spaces.Box(50, 550, (2,))), use_sde=True, policy_kwargs={"full_std": False}
    ).policy
    assert policy.action_net.bias.tolist() == [300, 300]


def test_constant_feature_gets_its_initial_weights_when_it_first_varies():
    env = gym.wrappers.TransformObservation(StepCounterEnv((4,)), lambda observation: 1000 * observation, None)
    model = Reinforce("MlpPolicy", env, learning_rate=0.0, n_episodes=1, seed=0)
    weight = model.policy.mlp_extractor.policy_net[0].weight
    assert not model.learn(1).policy.mlp_extractor.policy_net[0].weight[:, 1].any()  # the episode's index
    scale = model.learn(1).training_state.scaling.statistics.scale[1]
    assert weight[:, 1].std().item() * scale == pytest.approx((2 / 64) ** 0.5, rel=0.3)
