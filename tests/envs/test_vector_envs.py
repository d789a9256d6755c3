from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv
from gymnasium.wrappers import TransformReward, vector
from helpers import ActionValidatingEnv, FunctionCallback, StepCounterEnv, get_parameter_vector
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.monitor import Monitor, load_results
from stable_baselines3.common.vec_env import VecFrameStack, VecMonitor, VecNormalize

from sb3_pg import ActorCritic, Reinforce, VectorEnvAdapter

make_short_cartpole = partial(gym.make, "CartPole-v1", max_episode_steps=15)


@pytest.mark.parametrize("mode", AutoresetMode)
@pytest.mark.parametrize(
    "vector_env_class", [SyncVectorEnv, partial(SyncVectorEnv, copy=False), partial(AsyncVectorEnv, context="fork")]
)
def test_all_autoreset_modes_match_dummy_vec_env(algorithm, vector_env_class, mode):
    envs = make_vec_env(make_short_cartpole, 2), vector_env_class([make_short_cartpole] * 2, autoreset_mode=mode)
    reference_model, vector_model = (algorithm("MlpPolicy", env, n_steps=40, seed=3).learn(300) for env in envs)
    envs[1].close()
    np.testing.assert_array_equal(get_parameter_vector(reference_model), get_parameter_vector(vector_model))
    assert [(episode["r"], episode["l"]) for episode in reference_model.ep_info_buffer] == [
        (episode["r"], episode["l"]) for episode in vector_model.ep_info_buffer
    ]


def make_native_env(n_envs=4, **arguments):
    return gym.make_vec("CartPole-v1", n_envs, **arguments)


def make_envpool_env(n_envs=4, **arguments):
    return pytest.importorskip("envpool").make_gymnasium("CartPole-v1", num_envs=n_envs, num_threads=1, **arguments)


@pytest.mark.parametrize("make_env", [make_native_env, make_envpool_env])
def test_training_excludes_autoreset_steps(algorithm, make_env):
    def check_rollout(callback):
        buffer = callback.model.rollout_buffer
        assert (buffer.rewards[buffer.counted] == 1).all()
        assert np.abs(buffer.batch.observations[buffer.batch.times == 0]).max() <= 0.05  # initial states
        assert buffer.batch.times.max() == 14
        for (row, env), terminal_observation in buffer.batch.rollout.terminal_observations.items():
            position, velocity = buffer.observations[row, env, :2]
            assert terminal_observation[0] == pytest.approx(position + 0.02 * velocity, abs=1e-6)
        assert buffer.batch.rollout.terminal_observations

    model = algorithm("MlpPolicy", make_env(max_episode_steps=15), n_steps=50, seed=0).learn(
        600, FunctionCallback(on_rollout_end=check_rollout)
    )
    assert all(episode["r"] == episode["l"] <= 15 for episode in model.ep_info_buffer)


@pytest.mark.parametrize("make_env", [make_native_env, make_envpool_env])
def test_seed_determines_parameters(make_env):
    first, second, other_seed = (
        get_parameter_vector(ActorCritic("MlpPolicy", make_env(), seed=seed).learn(600)) for seed in (0, 0, 1)
    )
    np.testing.assert_array_equal(first, second)
    assert not np.array_equal(first, other_seed)


@pytest.mark.parametrize("make_env", [make_native_env, make_envpool_env])
def test_adapter_supports_evaluation_normalization_and_monitor_file(make_env, tmp_path):
    env = VecNormalize(VectorEnvAdapter(make_env(max_episode_steps=5), monitor_file=str(tmp_path)))
    model = ActorCritic("MlpPolicy", env, n_steps=30).learn(1)
    assert env.obs_rms.count == pytest.approx(model.rollout_buffer.rewards.sum(), abs=1e-3)
    assert evaluate_policy(model, env, 12, return_episode_rewards=True) == ([5] * 12, [5] * 12)
    env.close()
    assert set(load_results(tmp_path)["l"]) == {5}


@pytest.mark.parametrize("mode", AutoresetMode)
def test_adapter_converts_infos_and_dict_observations(mode):
    class InfoEnv(ActionValidatingEnv):
        def step(self, action):
            *result, _ = super().step(action)
            return *result, {"is_success": True, "deep": {0: self.t}} if result[-1] else {}

    space = spaces.Dict(a=spaces.Box(0, 1, (2,)), b=spaces.Discrete(3))
    env = SyncVectorEnv([partial(InfoEnv, space, spaces.Discrete(2), (n,)) for n in (1, 2)], autoreset_mode=mode)
    adapter = VectorEnvAdapter(env)
    adapter.reset()
    done_info, running_info = adapter.step(np.zeros(2, dtype=int))[3]
    assert (done_info["deep"], done_info["TimeLimit.truncated"]) == ({0: 1}, True)
    assert space.contains(done_info["terminal_observation"])
    assert running_info == {"TimeLimit.truncated": False}
    assert all(ActorCritic("MultiInputPolicy", adapter).learn(1).ep_success_buffer)


def test_adapter_forwards_attributes_and_methods():
    adapter = VectorEnvAdapter(SyncVectorEnv([StepCounterEnv] * 2))
    adapter.set_attr("lengths", (7, 8))
    assert adapter.get_attr("lengths", 1) == [(7, 8)]
    assert adapter.env_method("compute_reward", 0) == [1, 1]
    assert not adapter.has_attr("missing")
    with pytest.raises(ValueError, match="indices must be None or all 2 envs"):
        adapter.env_method("reset", indices=0)


def test_adapter_rejects_unsupported_configuration():
    with pytest.raises(ValueError, match="VecFrameStack would mix episodes"):
        ActorCritic("MlpPolicy", VecFrameStack(VectorEnvAdapter(make_native_env()), 2)).learn(1)
    with pytest.raises(ValueError, match="leave batch_size unset"):
        ActorCritic("MlpPolicy", make_envpool_env(batch_size=2))


def test_adapter_rejects_unsupported_infos_options_and_players():
    with pytest.raises(ValueError, match="Remove DictInfoToList"):
        VectorEnvAdapter(vector.DictInfoToList(make_native_env())).reset()
    with pytest.raises(ValueError, match="one dict of options"):
        VectorEnvAdapter(make_native_env(2)).set_options([{"low": 0}, {"low": 1}])
    with pytest.raises(ValueError, match="one player"):
        VectorEnvAdapter(pytest.importorskip("envpool").make_gymnasium("TicTacToe-v1", num_envs=2))


def make_scaled_reward_env():
    return TransformReward(Monitor(StepCounterEnv()), lambda reward: reward / 10)


@pytest.mark.parametrize(
    "make_env",
    [
        *(partial(SyncVectorEnv, [make_scaled_reward_env] * 2, autoreset_mode=mode) for mode in AutoresetMode),
        lambda: vector.NormalizeReward(vector.RecordEpisodeStatistics(SyncVectorEnv([StepCounterEnv] * 2))),
        lambda: vector.RecordEpisodeStatistics(SyncVectorEnv([StepCounterEnv] * 2), stats_key="other"),
        lambda: vector.TransformReward(
            SyncVectorEnv([StepCounterEnv] * 2), np.ones_like
        ),  # also rewards autoreset steps
    ],
)
def test_episode_statistics_use_raw_rewards(make_env):
    model = ActorCritic("MlpPolicy", make_env(), n_steps=12).learn(1)
    assert {(episode["r"], episode["l"]) for episode in model.ep_info_buffer} == {(3, 3)}


@pytest.mark.parametrize("make_env", [make_native_env, lambda: SyncVectorEnv([make_short_cartpole] * 4)])
def test_vector_wrapper_action_masks_are_applied(make_env):
    class RightOnlyMaskWrapper(gym.vector.VectorWrapper):
        def action_masks(self):
            return np.tile([False, True], (self.num_envs, 1))

    model = ActorCritic("MlpPolicy", vector.ClipReward(RightOnlyMaskWrapper(make_env()), 0, 1), n_steps=20).learn(1)
    assert (model.rollout_buffer.batch.actions == 1).all()


def test_envpool_atari_continues_after_life_loss_and_reports_game_return():
    make_env = partial(
        pytest.importorskip("envpool").make_gymnasium, "SpaceInvaders-v5", num_envs=1, img_height=8, img_width=8
    )
    game_env, game_return, terminated = make_env(), 0, False
    game_env.reset()
    while not terminated:
        _, (reward,), (terminated,), _, _ = game_env.step(np.ones(1, dtype=int))
        game_return += reward
    adapter, lives, info = VectorEnvAdapter(make_env(episodic_life=True, reward_clip=True)), [], {}
    adapter.reset()
    while "episode" not in info and len(lives) < 4:
        _, _, (done,), (info,) = adapter.step(np.ones(1, dtype=int))
        lives += [info["lives"]] * bool(done)
    assert lives == [2, 1, 0]
    assert info["episode"]["r"] == pytest.approx(game_return, rel=0.5)  # the clipped return is about 10% of this

    lives.clear()
    model = Reinforce("MlpPolicy", adapter, n_episodes=1, baseline="none", seed=0)
    model.learn(
        10_000,
        FunctionCallback(lambda _: len(lives) < 2, lambda callback: lives.append(callback.locals["infos"][0]["lives"])),
    )
    assert lives == [2, 1]


def test_envpool_renders_all_envs():
    assert len(VectorEnvAdapter(make_envpool_env(render_mode="rgb_array")).get_images()) == 4


def test_record_episode_statistics_survives_partial_resets(algorithm):
    factories = [partial(StepCounterEnv, (length,)) for length in (3, 5)]
    env = vector.RecordEpisodeStatistics(SyncVectorEnv(factories, autoreset_mode=AutoresetMode.DISABLED))
    model = algorithm("MlpPolicy", env, n_steps=12, learning_rate=0.01).learn(1)
    assert {(episode["r"], episode["l"]) for episode in model.ep_info_buffer} == {(3, 3), (5, 5)}
    assert set(env.return_queue) == {3, 5}


@pytest.mark.filterwarnings("ignore:.*already wrapped with a `Monitor`")
def test_vec_monitor_excludes_autoreset_steps(algorithm):
    env = VecMonitor(VectorEnvAdapter(make_native_env(max_episode_steps=5)))
    model = algorithm("MlpPolicy", env, n_episodes=8, learning_rate=0.01).learn(1)
    assert [(episode["r"], episode["l"]) for episode in model.ep_info_buffer] == [(5, 5)] * 8


def test_envpool_same_step_env_trains(algorithm):
    env = pytest.importorskip("envpool").make_gymnasium(
        "Craftax-Classic-Symbolic-AutoReset-v1", num_envs=1, num_threads=1, max_episode_steps=3
    )
    model = algorithm("MlpPolicy", env, n_episodes=2, learning_rate=0.01, policy_kwargs={"net_arch": []}).learn(1)
    assert model.rollout_buffer.batch.times.tolist() == [0, 1, 2] * 2
