"""The storage grows without duplicating its arrays, and a rollout is plain data that the buffer only views."""

import dataclasses
import pickle

import numpy as np
import pytest
from gymnasium import spaces
from helpers import StepCounterEnv
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.policies import ActorCriticPolicy

from sb3_pg import PolicyGradientBuffer, Reinforce
from sb3_pg.envs.spaces import get_leaves
from sb3_pg.policies.network import Network
from sb3_pg.rollouts.collector import Collector
from sb3_pg.rollouts.criteria import EpisodeCountCriterion
from sb3_pg.rollouts.storage import RolloutStorage

FRAME = spaces.Box(0, 255, (4, 84, 84), np.uint8)


def fill_storage(storage, steps, is_dict=False):
    for step in steps:
        frame = np.full((1, *FRAME.shape), step % 256, np.uint8)
        storage.add_observations_and_actions({"frame": frame} if is_dict else frame, np.zeros(1), None, False, True)
        storage.add_rewards_and_dones(np.array([step]), np.zeros(1))


def get_frames(storage):
    return get_leaves(storage.get_arrays()["observations"])[0]


def create_collector(env):
    policy = ActorCriticPolicy(env.observation_space, env.action_space, lambda _: 0.0)
    return Collector(env, Network(policy), np.random.default_rng(0))


@pytest.mark.parametrize("space", [FRAME, spaces.Dict(frame=FRAME)])
def test_storage_resizes_in_place(space):
    storage = RolloutStorage(space, spaces.Discrete(2), n_envs=1, capacity=8)
    array_id = id(get_frames(storage))  # a reference would itself force a copy
    for step in range(100):
        fill_storage(storage, [step], isinstance(space, spaces.Dict))
        assert id(get_frames(storage)) == array_id
    storage.shrink_to_fit()
    assert (id(get_frames(storage)), len(get_frames(storage))) == (array_id, 100)


@pytest.mark.parametrize("get_reference", [lambda array: array, lambda array: array[:8]], ids=["array", "view"])
def test_resize_preserves_externally_referenced_array(get_reference):
    storage = RolloutStorage(FRAME, spaces.Discrete(2), n_envs=1, capacity=8)
    fill_storage(storage, range(8))
    reference = get_reference(get_frames(storage))
    fill_storage(storage, range(8, 100))
    storage.shrink_to_fit()

    assert (reference.shape[0], len(reference.base if reference.base is not None else reference)) == (8, 8)
    np.testing.assert_array_equal(reference[:, 0, 0, 0, 0], range(8))
    np.testing.assert_array_equal(get_frames(storage)[:, 0, -1, -1, -1], range(100))
    np.testing.assert_array_equal(storage.get_arrays()["rewards"][:, 0], range(100))


def test_collector_needs_no_model_and_returns_frozen_picklable_data():
    rollout = create_collector(make_vec_env(StepCounterEnv)).collect_rollout(EpisodeCountCriterion(2, 100))
    data = pickle.dumps(rollout)
    assert b"torch" not in data
    assert pickle.loads(data).observations[:, 0, 0].tolist() == [0, 1, 2] * 2
    with pytest.raises(dataclasses.FrozenInstanceError):
        rollout.rewards = None


def test_reset_seed_repeats_the_start_state():
    collector = create_collector(make_vec_env("CartPole-v1"))
    first, second, third = (
        collector.collect_rollout(EpisodeCountCriterion(1, 500), reset_seed=seed).observations[0] for seed in (7, 7, 8)
    )
    np.testing.assert_array_equal(first, second)
    assert not np.array_equal(first, third)


def test_new_buffer_is_empty_and_computes_reward_to_go_with_its_own_gamma():
    env = make_vec_env(StepCounterEnv)
    buffer = PolicyGradientBuffer(1, env.observation_space, env.action_space, gamma=0.5)
    assert len(buffer.rewards) == len(buffer.counted) == len(buffer.returns) == len(buffer.advantages) == 0
    rollout = create_collector(env).collect_rollout(EpisodeCountCriterion(1, 100))
    buffer.load_rollout(rollout)
    buffer.rewards *= 2
    buffer.compute_returns_and_advantage()
    assert buffer.returns.ravel().tolist() == [3.5, 3, 2]
    assert rollout.rewards.ravel().tolist() == [1, 1, 1]


def test_gamma_can_be_assigned_on_the_buffer_or_on_the_model():
    model = Reinforce("MlpPolicy", StepCounterEnv(), n_episodes=1)
    model.rollout_buffer.gamma = 0.5
    assert model.learn(1).rollout_buffer.returns.ravel().tolist() == [1.75, 1.5, 1]
    model.gamma = 0.0
    assert model.learn(1).rollout_buffer.returns.ravel().tolist() == [1, 1, 1]
