"""Collection in workers agrees with local collection, for every kind of policy, space and wrapper."""

import copy
import io
import threading
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from helpers import ActionValidatingEnv, FunctionCallback, StepCounterEnv, get_parameter_vector
from hypothesis import given
from hypothesis import strategies as st
from stable_baselines3.common.callbacks import CheckpointCallback, EvalCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.monitor import load_results
from stable_baselines3.common.vec_env import VecCheckNan, VecEnvWrapper, VecFrameStack, VecMonitor, VecNormalize
from worker_envs import FaultyEnv, RandomEnv

from sb3_pg import ActorCritic, Reinforce
from sb3_pg.envs.composite.observations import wrap_nested_observations
from sb3_pg.rollouts.criteria import EpisodeCountCriterion, GroupCriterion

BOX, IMAGE = spaces.Box(-1, 1, (2,)), spaces.Box(0, 255, (36, 36, 1), np.uint8)
FROZEN = {"learning_rate": 0.0, "normalize_observation": False, "seed": 0}
SMALL = {"net_arch": [4]}
SMALL_CNN = {"net_arch": [], "features_extractor_kwargs": {"features_dim": 4}}
CASES = {
    "discrete observations": ("MlpPolicy", spaces.Discrete(5, start=2), BOX, SMALL, None),
    "transposed images": ("CnnPolicy", IMAGE, None, SMALL_CNN, partial(VecFrameStack, n_stack=2)),
    "normalized stack": ("MlpPolicy", None, None, SMALL, lambda env: VecNormalize(VecFrameStack(VecCheckNan(env), 3))),
    "recurrent": ("MlpLstmPolicy", BOX, None, SMALL | {"lstm_hidden_size": 3}, None),
    "set": ("SetPolicy", spaces.Box(-1, 1, (2, 3)), None, {"embedding_dim": 8, "n_layers": 1}, None),
    "composite": (
        "MultiInputPolicy",
        spaces.Tuple([BOX, spaces.Dict(level=spaces.Discrete(3))]),
        spaces.Dict(force=BOX, gear=spaces.Discrete(3, start=1)),
        SMALL,
        None,
    ),
}


def assert_close(actual, expected):
    if isinstance(expected, dict):
        assert actual.keys() == expected.keys()
        for key in expected:
            assert_close(actual[key], expected[key])
    elif isinstance(expected, list | tuple):
        for pair in zip(actual, expected, strict=True):
            assert_close(*pair)
    else:
        assert np.shape(actual) == np.shape(expected)
        np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-5)


def record_training(model, timestep_count):
    """Everything that callbacks see and that does not depend on the sampled actions."""
    records = []

    def record_step(callback):
        values, normalizer = callback.locals, model.get_vec_normalize_env()
        records.append({name: values[name] for name in ("new_obs", "obs_tensor", "rewards", "dones", "values")})
        records.append([model.num_timesteps, values["n_steps"], len(model.ep_info_buffer), values["actions"].shape])
        records.append([info["step_count"] for info in values["infos"]])
        records.append(normalizer.get_original_obs() if normalizer else [])
        np.testing.assert_equal(list(values["clipped_actions"]), [info["action"] for info in values["infos"]])

    def record_rollout(callback):
        buffer = model.rollout_buffer
        records.append([buffer.observations, buffer.episode_starts, buffer.advantages, buffer.batch.times])
        records.append(callback.locals["values"])

    callback = FunctionCallback(record_step, record_rollout)
    model.learn(timestep_count, callback).learn(1, callback, reset_num_timesteps=False)
    if normalizer := model.get_vec_normalize_env():
        records.append(vars(normalizer.obs_rms))
    return [*records, [info["r"] for info in model.ep_info_buffer]]


@pytest.mark.parametrize("case", CASES)
def test_actor_critic_sees_the_same_steps_as_without_workers(case, create_env):
    policy, observation_space, action_space, policy_kwargs, wrap = CASES[case]

    def create_single_env():
        return RandomEnv(copy.deepcopy(observation_space), action_space)

    records = []
    for env in create_env(create_single_env, 3), make_vec_env(lambda: wrap_nested_observations(create_single_env()), 3):
        env = wrap(env) if wrap else env
        model = ActorCritic(policy, env, n_steps=6, vf_learning_rate=0.0, policy_kwargs=policy_kwargs, **FROZEN)
        records.append(record_training(model, 36))
    assert_close(*records)


@pytest.mark.parametrize("policy", ["MlpPolicy", "MlpLstmPolicy"])
def test_reinforce_discards_no_step_with_one_env_in_each_worker(policy, create_env):
    env, steps, padding_counts = create_env(RandomEnv, 3, 3), [], []
    policy_kwargs = SMALL | ({"lstm_hidden_size": 3} if "Lstm" in policy else {})
    model = Reinforce(policy, env, n_episodes=7, policy_kwargs=policy_kwargs, seed=0)
    log_probs = []

    def record_step(callback):
        infos = callback.locals["infos"]
        steps.extend((index, info["step_count"]) for index, info in enumerate(infos) if "is_padding" not in info)
        log_probs.append(callback.locals["log_probs"].numpy())
        assert model.num_timesteps == len(steps)

    def check_rollout(callback):
        buffer = model.rollout_buffer
        assert buffer.dones.sum(axis=0).tolist() == [3, 2, 2]
        assert_close(buffer.log_probs, np.array(log_probs) * buffer.counted)
        padding_counts.append(np.count_nonzero(~buffer.counted))
        log_probs.clear()

    model.learn(60, FunctionCallback(record_step, check_rollout))
    step_counts = env.get_attr("step_count")
    assert sorted(steps) == [(index, step + 1) for index, count in enumerate(step_counts) for step in range(count)]
    assert model.num_timesteps == model.training_state.trained_steps == sum(step_counts)
    assert model.logger.name_to_value["rollout/masked_share"] == 0
    assert min(padding_counts) > 0


def test_seed_determines_weights_whatever_the_timing_and_callbacks(algorithm, create_env):
    def train(max_delay, callback=None, seed=0):
        env = create_env(partial(FaultyEnv, max_delay=max_delay), 3)
        return get_parameter_vector(algorithm("MlpPolicy", env, n_steps=8, seed=seed).learn(70, callback))

    expected = train(0.0)
    np.testing.assert_array_equal(train(0.004, FunctionCallback()), expected)
    assert not np.array_equal(train(0.0, seed=1), expected)


def test_workers_sample_independent_actions_and_global_random_numbers(create_env):
    def create_single_env():
        return gym.wrappers.TransformReward(StepCounterEnv([30]), lambda _: np.random.random())

    model = Reinforce("MlpPolicy", create_env(create_single_env), n_episodes=2, seed=0).learn(1)
    for array in (model.rollout_buffer.actions, model.rollout_buffer.rewards):
        assert not np.array_equal(array[:, 0], array[:, 1])


def test_workers_act_with_the_current_policy(create_env):
    model = ActorCritic("MlpPolicy", create_env(RandomEnv), n_steps=10, **FROZEN)
    actions = []

    def switch_action(callback):
        actions.append(np.unique(model.rollout_buffer.actions).tolist())
        model.policy.action_net.bias.data[:] = th.tensor([50.0, -50.0]) * (-1) ** len(actions)

    model.learn(60, FunctionCallback(on_rollout_end=switch_action))
    assert actions[1:] == [[1], [0]]


@pytest.mark.parametrize("arguments", [{"n_episodes": 3}, {"n_episodes": 1}], ids=str)
def test_workers_obey_masks(arguments, create_env):
    env = create_env(partial(ActionValidatingEnv, BOX, spaces.MultiDiscrete([3, 4]), mask_counts=[3, 4]))
    model = Reinforce("MlpPolicy", env, seed=0, **arguments).learn(20, FunctionCallback())
    assert not model.rollout_buffer.batch.action_masks.all()


def test_set_policy_trains_in_masked_groups(create_env):
    item_spaces = spaces.Box(-1, 1, (4, 3)), spaces.Discrete(4)

    class SeededItemsEnv(ActionValidatingEnv):
        def reset(self, *, seed=None, options=None):
            self.observation_space.seed(seed)
            return super().reset(seed=seed)

    env = create_env(partial(SeededItemsEnv, *item_spaces, mask_counts=[4]))
    policy_kwargs = {"embedding_dim": 8, "n_layers": 1}
    model = Reinforce("SetPolicy", env, group_size=2, n_episodes=8, policy_kwargs=policy_kwargs, seed=0)
    initial_parameters = get_parameter_vector(model)
    assert model.learn(1).rollout_buffer.dones.sum(axis=0).tolist() == [4, 4]
    assert not np.array_equal(get_parameter_vector(model), initial_parameters)


def test_state_dependent_noise_is_constant_within_an_episode(create_env):
    def create_single_env():
        env = ActionValidatingEnv(BOX, BOX)
        return gym.wrappers.TransformObservation(env, np.ones_like, BOX)

    model = Reinforce("MlpPolicy", create_env(create_single_env), n_episodes=4, use_sde=True, seed=0).learn(1)
    episodes = model.rollout_buffer.actions[:, :, 0].T.reshape(4, 3)
    assert (episodes == episodes[:, :1]).all()
    assert len(set(episodes[:, 0])) == 4


def test_groups_have_the_same_seeds_as_without_workers(create_env):
    returns = []
    for env in create_env(RandomEnv, 3), make_vec_env(RandomEnv, 3):
        model = Reinforce("MlpPolicy", env, group_size=2, n_episodes=12, seed=0).learn(1)
        returns.append(sorted(info["r"] for info in model.ep_info_buffer))
    assert returns[0] == returns[1]
    assert len(set(returns[0])) == 6


@given(st.integers(1, 50), st.lists(st.integers(1, 5), min_size=1, max_size=6))
def test_criteria_are_split_in_proportion_to_envs(count, env_counts):
    episode_counts = [
        part._unfinished_count for part in EpisodeCountCriterion(count, 9).split_among_workers(env_counts)
    ]
    assert sum(episode_counts) == count
    assert np.abs(episode_counts - count * np.array(env_counts) / sum(env_counts)).max() < 1
    parts = GroupCriterion(count, 2, 9, seed=10).split_among_workers(env_counts)
    assert [part.seed + index for part in parts for index in range(part.group_count)] == [*range(10, 10 + count)]


def test_callbacks_evaluate_save_edit_and_stop(create_env, tmp_path):
    model = ActorCritic("MlpPolicy", create_env(RandomEnv), n_steps=10, seed=0)
    rewards = []

    def edit_and_stop(callback):
        callback.locals["rewards"][:] = 7
        return model.num_timesteps < 26

    callbacks = [
        CheckpointCallback(4, tmp_path),
        evaluation := EvalCallback(model.env, n_eval_episodes=2, eval_freq=5, log_path=tmp_path, verbose=0),
        FunctionCallback(edit_and_stop, lambda callback: rewards.append(model.rollout_buffer.rewards)),
    ]
    model.learn(1000, callbacks)
    assert (model.num_timesteps, model._n_updates) == (26, 1)
    assert (rewards[0] == 7).all()
    assert evaluation.evaluations_timesteps == [10, 20]
    assert ActorCritic.load(tmp_path / "rl_model_24_steps.zip").num_timesteps == 24
    assert model.rollout_buffer.episode_starts[0].all(), "the evaluation ended the training env's episodes"


def test_loaded_model_continues_on_new_workers(algorithm, create_env):
    algorithm("MlpPolicy", create_env(RandomEnv), n_steps=8, seed=0).learn(1).save(file := io.BytesIO())
    model = algorithm.load(file, create_env(RandomEnv), force_reset=False).learn(1, reset_num_timesteps=False)
    assert model._n_updates == 2
    assert model.rollout_buffer.episode_starts[0].all()


@pytest.mark.filterwarnings("ignore:The environment is already wrapped")
def test_vec_monitor_logs_episodes_and_requires_reset_before_step(create_env, tmp_path):
    env = VecMonitor(create_env(RandomEnv), str(tmp_path), info_keywords=("step_count",))
    model = Reinforce("MlpPolicy", env, n_episodes=4, seed=0).learn(20)
    assert_close(sorted(load_results(tmp_path).r), sorted(info["r"] for info in model.ep_info_buffer))
    assert env.episode_count == 4 * model._n_updates
    with pytest.raises(RuntimeError, match=r"Call reset\(\) before step"):
        env.step(np.zeros(2, dtype=int))


def test_unknown_wrapper_is_applied_in_lockstep(create_env):
    class NegativeReward(VecEnvWrapper):
        def reset(self):
            return self.venv.reset()

        def step_wait(self):
            observations, rewards, dones, infos = self.venv.step_wait()
            return observations, -rewards, dones, infos

    with pytest.warns(UserWarning, match="cannot replicate this NegativeReward"):
        model = Reinforce("MlpPolicy", NegativeReward(create_env(RandomEnv)), n_episodes=2).learn(1)
    assert (model.rollout_buffer.rewards < 0).all()


def test_unpicklable_policy_is_reported(create_env):
    model = Reinforce("MlpPolicy", create_env(RandomEnv))
    model.policy.lock = threading.Lock()
    with pytest.raises(TypeError, match="sends the policy to its workers"):
        model.learn(1)
