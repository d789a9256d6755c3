from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from helpers import get_parameter_vector

from sb3_pg import ActorCritic
from sb3_pg.estimators.baselines.perceptron_critic import PerceptronCritic


@pytest.mark.parametrize("vf_history", [1, 3])
@pytest.mark.parametrize("activation_fn", [th.nn.Tanh, th.nn.ReLU])
def test_perceptron_critic_equals_autograd(vf_history, activation_fn, monkeypatch):
    def train_model():
        arguments = {"n_steps": 24, "vf_history": vf_history, "vf_batch_size": 12, "seed": 0}
        policy_kwargs = {"net_arch": [6, 5], "activation_fn": activation_fn}
        return ActorCritic("MlpPolicy", "Pendulum-v1", 1e-3, policy_kwargs=policy_kwargs, **arguments).learn(48)

    model = train_model()
    assert PerceptronCritic.from_network(model._network) is not None
    autograd_only = SimpleNamespace(from_network=lambda network: None)
    monkeypatch.setattr("sb3_pg.estimators.baselines.value.PerceptronCritic", autograd_only)
    np.testing.assert_allclose(get_parameter_vector(model), get_parameter_vector(train_model()), rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize(("activation_fn", "factors"), [(th.nn.Tanh, [1, 0.8, 0.5, 1]), (th.nn.ReLU, [1, 1, 1, 1])])
@th.no_grad()
def test_only_saturated_tanh_units_shrink(activation_fn, factors):
    model = ActorCritic("MlpPolicy", "Pendulum-v1", policy_kwargs={"net_arch": [4], "activation_fn": activation_fn})
    perceptron = PerceptronCritic.from_network(model._network).perceptron
    layer, weights, biases = perceptron.layers[0], np.array([0.5, 1, 8, 0]), np.array([0.5, 0.75, 6, 0])
    layer.weight[:, 0], layer.bias[:] = th.tensor(weights), th.tensor(biases)
    # The units' root mean squares are 0.71, 1.25, 10 and 0.
    perceptron.shrink_tanh_units(th.tensor([[1.0, 0, 0], [-1, 0, 0]]), min_factor=0.5)
    np.testing.assert_allclose([layer.weight[:, 0].numpy(), layer.bias.numpy()], [weights * factors, biases * factors])


def test_saturated_critic_recovers(algorithm):
    model = algorithm("MlpPolicy", gym.make("Pendulum-v1", max_episode_steps=16), n_steps=16, seed=0).learn(64)
    layer = model.policy.mlp_extractor.value_net[2]
    layer.weight.data.mul_(12)

    def measure_saturated_fraction():
        observations = th.as_tensor(model.rollout_buffer.observations[:, 0])
        return (model.policy.mlp_extractor.forward_critic(observations).abs() > 0.99).float().mean()

    assert measure_saturated_fraction() > 0.5
    model.learn(16 * 60)
    assert measure_saturated_fraction() < 0.1
