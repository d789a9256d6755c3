import io

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from helpers import ActionValidatingEnv, get_parameter_vector, get_policy_name
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import VecNormalize

from sb3_pg import Reinforce

BOX, IMAGE = spaces.Box(-1, 1, (2,)), spaces.Box(0, 255, (36, 36, 1), np.uint8)


@pytest.fixture(scope="module")
def demonstrations():
    env, observations, actions = gym.make("CartPole-v1"), [], []
    for seed in range(10):
        observation, done = env.reset(seed=seed)[0], False
        while not done:
            observations.append(observation)
            actions.append(int(observation @ [0.1, 0.3, 3.0, 1.0] > 0))
            observation, _, terminated, truncated, _ = env.step(actions[-1])
            done = terminated or truncated
    return observations, actions


@pytest.mark.parametrize("wrap_env", [lambda env: env, VecNormalize])
def test_pretrained_policy_solves_cartpole_before_and_after_learning(algorithm, wrap_env, demonstrations):
    model = algorithm("MlpPolicy", wrap_env(make_vec_env("CartPole-v1")), seed=0).pretrain(*demonstrations)
    assert evaluate_policy(model, model.env, 5)[0] >= 475
    file, pretrained_weight = io.BytesIO(), model.policy.action_net.weight.clone()
    model.save(file)
    model = algorithm.load(file, model.env).learn(1)
    assert model.policy.action_net.weight.equal(pretrained_weight)  # the first batch only fits the baseline
    assert evaluate_policy(model.learn(3000), model.env, 5)[0] >= 475


@pytest.mark.parametrize(
    ("observation_space", "action_space", "arguments"),
    [
        (spaces.Discrete(50, start=-3), spaces.Discrete(4, start=2), {}),
        (spaces.Dict(a=BOX, b=spaces.Discrete(3)), spaces.MultiDiscrete([2, 3], start=[-1, 1]), {}),
        (BOX, spaces.MultiBinary(3), {}),
        (BOX, spaces.Box(-3, 3, (2,), np.int64), {}),
        (BOX, spaces.Box(0, 2, (1, 2)), {"use_sde": True, "policy_kwargs": {"squash_output": True}}),
        (IMAGE, spaces.Discrete(3), {"policy": "CnnPolicy"}),
    ],
)
def test_pretrain_supports_all_spaces(observation_space, action_space, arguments):
    env = ActionValidatingEnv(observation_space, action_space)
    model = Reinforce(**{"policy": get_policy_name(observation_space), **arguments}, env=env, seed=0)
    observations, actions = ([space.sample() for _ in range(2)] for space in (observation_space, action_space))
    model.pretrain(observations, actions, n_epochs=150)
    np.testing.assert_allclose(
        [model.predict(observation, deterministic=True)[0] for observation in observations], actions, atol=0.1
    )


def test_pretrained_gaussian_keeps_nonzero_std():
    model = Reinforce("MlpPolicy", ActionValidatingEnv(BOX, BOX)).pretrain(
        np.zeros((4, 2)), np.zeros((4, 2)), n_epochs=99, learning_rate=0.1
    )
    assert 0.1 < model.policy.log_std.exp().min() < 1


@pytest.mark.parametrize(
    ("observations", "actions", "masks", "message"),
    [
        (np.zeros((3, 2)), [1, 1], None, r"len\(observations\)=3 must equal len\(actions\)=2"),
        (np.zeros((2, 5)), [1, 1], None, r"observations must have shape \('n', 2\)"),
        ([[0, 0], [0, np.nan]], [1, 1], None, r"observations\[1\]"),
        ([[0, 0], [0]], [1, 1], None, "different shapes"),
        ([], [], None, "at least one row"),
        (np.zeros((2, 2)), [1, 0], None, r"actions\[1\] = 0 is not in Discrete"),
        (np.zeros((2, 2)), [1.5, 1], None, r"actions\[0\] = 1.5"),
        (np.zeros((2, 2)), [1, 2], [[1, 1], [1, 0]], r"actions\[1\] is not legal"),
    ],
)
def test_pretrain_rejects_invalid_data_without_changing_parameters(observations, actions, masks, message):
    model = Reinforce("MlpPolicy", ActionValidatingEnv(BOX, spaces.Discrete(2, start=1)))
    before = get_parameter_vector(model)
    with pytest.raises(ValueError, match=message):
        model.pretrain(observations, actions, action_masks=masks)
    np.testing.assert_array_equal(get_parameter_vector(model), before)
