"""A model that was trained under ``VecNormalize`` never silently acts on other observations."""

import io
from pathlib import Path

import numpy as np
import pytest
from gymnasium import spaces
from helpers import ActionValidatingEnv, get_policy_name
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecFrameStack, VecNormalize

from sb3_pg import ActorCritic

BOX = spaces.Box(100, 200, (2,))
SPACES = [(BOX, None), (spaces.Dict(a=BOX, b=spaces.Discrete(2)), ["a"])]


def make_raw_env(space=BOX):
    return make_vec_env(lambda: ActionValidatingEnv(space, spaces.Box(-1, 1, (1,))))


def train(algorithm, env):
    return algorithm(get_policy_name(env.observation_space), env, n_episodes=2, learning_rate=0.01, seed=0).learn(12)


def replace_env(model, env, method):
    if method == "set_env":
        model.set_env(env)
        return model
    first_file, second_file = io.BytesIO(), io.BytesIO()
    model.save(first_file)
    type(model).load(first_file).save(second_file)  # saving without an env must keep the statistics
    return type(model).load(second_file, env)


@pytest.mark.parametrize("method", ["load", "set_env"])
@pytest.mark.parametrize(("space", "keys"), SPACES)
def test_predict_normalizes_observations_of_raw_env(algorithm, space, keys, method):
    normalizer, observation = VecNormalize(make_raw_env(space), norm_obs_keys=keys), make_raw_env(space).reset()
    model = train(algorithm, normalizer)
    expected = model.predict(normalizer.normalize_obs(observation), deterministic=True)[0]
    with pytest.warns(UserWarning, match="predict now takes raw observations"):
        model = replace_env(model, make_raw_env(space), method)
    np.testing.assert_array_equal(model.predict(observation, deterministic=True)[0], expected)
    model.set_env(normalizer)
    np.testing.assert_array_equal(model.predict(normalizer.normalize_obs(observation), deterministic=True)[0], expected)


@pytest.mark.parametrize("method", ["load", "set_env"])
@pytest.mark.parametrize(("space", "keys"), SPACES)
def test_new_normalizer_receives_statistics(algorithm, space, keys, method):
    original = VecNormalize(make_raw_env(space), norm_obs_keys=keys, clip_obs=0.5)
    new = VecNormalize(make_raw_env(space), norm_obs_keys=keys)
    if keys:
        new.reset()
    replace_env(train(algorithm, original), new, method)
    observation = make_raw_env(space).reset()
    np.testing.assert_equal(new.normalize_obs(observation), original.normalize_obs(observation))


def test_fitted_normalizer_keeps_its_statistics(algorithm):
    other = VecNormalize(make_raw_env())
    other.obs_rms.update(np.zeros((5, 2)))
    replace_env(train(algorithm, VecNormalize(make_raw_env())), other, "load")
    assert not other.obs_rms.mean.any()


def test_raw_env_is_rejected_if_a_wrapper_followed_the_normalizer(algorithm):
    model = train(algorithm, VecFrameStack(VecNormalize(make_raw_env()), 2))
    with pytest.raises(ValueError, match="trained under VecNormalize"):
        replace_env(model, VecFrameStack(make_raw_env(), 2), "load")


@pytest.mark.parametrize("wrap", [lambda env: env, VecNormalize])
def test_version_1_model_requires_statistics_at_load(wrap):
    with pytest.raises(ValueError, match="trained under VecNormalize"):
        ActorCritic.load(Path(__file__).parents[1] / "saved/v1/actor_critic.zip", wrap(make_vec_env("Pendulum-v1")))
