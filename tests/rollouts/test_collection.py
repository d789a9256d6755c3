import gymnasium as gym
import numpy as np
import pytest
import torch as th
from helpers import FunctionCallback, StepCounterEnv, get_parameter_vector
from hypothesis import given
from hypothesis import strategies as st
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

from sb3_pg import ActorCritic, Reinforce, VectorEnvAdapter
from sb3_pg.envs.dummy_vec_env import patch_step_wait

length_lists = st.lists(st.lists(st.integers(1, 9), min_size=1, max_size=3), min_size=1, max_size=4)
BACKENDS = {
    "dummy": lambda env_fns: DummyVecEnv([lambda make_env=make_env: Monitor(make_env()) for make_env in env_fns]),
    "no early resets": lambda env_fns: DummyVecEnv(
        [lambda make_env=make_env: Monitor(make_env(), None, False) for make_env in env_fns]
    ),
    "autoreset steps": lambda env_fns: gym.vector.VectorWrapper(gym.vector.SyncVectorEnv(env_fns)),
    **{
        mode.value: lambda env_fns, mode=mode: gym.vector.SyncVectorEnv(env_fns, autoreset_mode=mode)
        for mode in gym.vector.AutoresetMode
    },
}


def make_counter_envs(backend, lengths):
    return BACKENDS[backend](
        [lambda episode_lengths=episode_lengths: StepCounterEnv(episode_lengths) for episode_lengths in lengths]
    )


def get_valid_steps(buffer):
    """Return (env index, episode index, t) for each valid step."""
    rows, envs = buffer.counted.nonzero()
    return [
        (env, int(episode), int(t)) for env, (t, episode) in zip(envs, buffer.observations[rows, envs], strict=True)
    ]


@pytest.mark.parametrize("backend", BACKENDS)
@given(lengths=length_lists, n_episodes=st.integers(1, 6), stop_call_index=st.integers(1, 20))
def test_batches_contain_each_complete_episode_once(backend, lengths, n_episodes, stop_call_index):
    model = Reinforce(
        "MlpPolicy", make_counter_envs(backend, lengths), n_episodes=n_episodes, policy_kwargs={"net_arch": []}
    )
    collected_steps = []

    def check_rollout(callback):
        buffer = model.rollout_buffer
        steps = get_valid_steps(buffer)
        episodes = list(dict.fromkeys((env, episode) for env, episode, _ in steps))
        expected_lengths = [lengths[env][episode % len(lengths[env])] for env, episode in episodes]
        assert len(episodes) == buffer.batch.n_episodes == n_episodes
        assert sorted(steps) == sorted(
            (*e, t) for e, size in zip(episodes, expected_lengths, strict=True) for t in range(size)
        )
        assert buffer.batch.times.tolist() == [t for *_, t in steps]
        assert buffer.batch.episodes.tolist() == [episodes.index(step[:2]) for step in steps]
        assert sorted(info["l"] for info in list(model.ep_info_buffer)[-n_episodes:]) == sorted(expected_lengths)
        # The batch contains the first n_episodes episodes that started.
        assert buffer.counted[buffer.episode_starts > 0][:n_episodes].all()
        collected_steps.extend(steps)

    first_callback = FunctionCallback(lambda callback: callback.n_calls != stop_call_index, check_rollout)
    second_callback = FunctionCallback(on_rollout_end=check_rollout)
    model.learn(30, first_callback).learn(30, second_callback, reset_num_timesteps=False)
    assert len(collected_steps) == len(set(collected_steps)) > 0
    assert model.num_timesteps == (first_callback.n_calls + second_callback.n_calls) * len(lengths)


@pytest.mark.parametrize("backend", BACKENDS)
@given(lengths=length_lists, n_steps=st.integers(1, 6), stop_call_index=st.integers(1, 12))
def test_fixed_length_batches_drop_only_interrupted_rollout(backend, lengths, n_steps, stop_call_index):
    model = ActorCritic(
        "MlpPolicy", make_counter_envs(backend, lengths), n_steps=n_steps, policy_kwargs={"net_arch": []}
    )
    collected_steps, done_counts = [], []

    def record_rollout(callback):
        buffer = model.rollout_buffer
        assert buffer.batch.times.tolist() == [t for *_, t in get_valid_steps(buffer)]
        assert (buffer.rewards[buffer.counted] == 1).all()
        collected_steps.extend(get_valid_steps(buffer))

    def on_step(callback):
        done_counts.append(callback.locals["dones"].sum())
        return len(done_counts) != stop_call_index

    model.learn(1000, FunctionCallback(on_step, record_rollout))
    collected_steps.clear()
    model.learn(20, FunctionCallback(on_step, record_rollout), reset_num_timesteps=False)
    assert len(model.ep_info_buffer) == min(sum(done_counts), 100)
    for env, expected_lengths in enumerate(lengths):
        expected = [
            (env, episode, t) for episode in range(60) for t in range(expected_lengths[episode % len(expected_lengths)])
        ]
        steps = [step for step in collected_steps if step[0] == env]
        start_index = expected.index(steps[0])
        assert steps == expected[start_index : start_index + len(steps)]
        assert start_index == stop_call_index or backend == "autoreset steps"


def test_collection_is_unbiased_in_episode_length():
    class RandomLengthEnv(StepCounterEnv):
        def reset(self, **kwargs):
            result = super().reset(**kwargs)
            self.lengths = [self.np_random.choice([1, 50])]
            return result

    model = Reinforce(
        "MlpPolicy", make_vec_env(RandomLengthEnv, 4), n_episodes=4, stats_window_size=10_000, seed=0
    ).learn(25_000)
    lengths = [info["l"] for info in model.ep_info_buffer]
    assert np.mean(np.array(lengths) == 1) == pytest.approx(0.5, abs=3 * 0.5 / np.sqrt(len(lengths)))


def test_single_env_discards_no_steps_and_never_resets_early():
    env = StepCounterEnv((3, 8))
    model = Reinforce("MlpPolicy", Monitor(env, allow_early_resets=False), n_steps=20).learn(100)
    assert sum(info["l"] for info in model.ep_info_buffer) == model.num_timesteps == env.total_steps
    assert model.logger.name_to_value["rollout/masked_share"] == 0


@pytest.mark.parametrize("n_envs", [1, 8])
def test_default_batch_size_is_independent_of_n_envs(algorithm, n_envs):
    model = algorithm("MlpPolicy", make_vec_env(lambda: StepCounterEnv((4,)), n_envs), learning_rate=0.001).learn(100)
    assert len(model.rollout_buffer.batch) == 512


def test_exceeding_max_episode_length_raises(algorithm):
    env = StepCounterEnv((50, 51))
    model = algorithm("MlpPolicy", env, n_episodes=1, max_episode_length=50)
    with pytest.raises(ValueError, match=r"max_episode_length=50.*TimeLimit.*ActorCritic.*max_episode_length"):
        model.learn(1000)
    assert env.total_steps == 100


def test_reused_observation_array_does_not_affect_training(algorithm):
    class ArrayReusingEnv(StepCounterEnv):
        array = np.zeros(2, dtype=np.float32)

        def get_observation(self):
            self.array[:] = super().get_observation()
            return self.array

    models = [
        algorithm("MlpPolicy", env((3,), False, True), n_steps=9, seed=0).learn(50)
        for env in (StepCounterEnv, ArrayReusingEnv)
    ]
    np.testing.assert_array_equal(*map(get_parameter_vector, models))


@pytest.mark.parametrize("convert_reward", [int, np.float32, lambda reward: np.array([reward])])
def test_reward_type_and_observation_dtype_do_not_affect_training(algorithm, convert_reward):
    env = gym.wrappers.DtypeObservation(gym.wrappers.TransformReward(StepCounterEnv(), convert_reward), np.float64)
    models = [
        algorithm("MlpPolicy", candidate_env, n_steps=9, seed=0).learn(50) for candidate_env in (StepCounterEnv(), env)
    ]
    np.testing.assert_array_equal(*map(get_parameter_vector, models))


class NonFiniteEnv(StepCounterEnv):
    def __init__(self, field_name=None, value=None):
        super().__init__((4,))
        self.field_name, self.value = field_name, value

    def compute_reward(self, action):
        return self.value if (self.field_name, self.total_steps) == ("reward", 3) else 1.0

    def get_observation(self):
        return super().get_observation() + (
            self.value if (self.field_name, self.total_steps) == ("observation", 3) else 0
        )


@pytest.mark.parametrize("wrap", [lambda env: env, VecNormalize])
@pytest.mark.parametrize("monitor", [lambda env: env, Monitor])
@pytest.mark.parametrize(
    "fault",
    [("reward", np.nan), ("reward", np.inf), ("reward", None), ("observation", np.nan), ("observation", -np.inf)],
)
def test_nonfinite_reward_or_observation_raises(algorithm, fault, monitor, wrap):
    model = algorithm("MlpPolicy", wrap(DummyVecEnv([NonFiniteEnv, lambda: monitor(NonFiniteEnv(*fault))])))
    before = get_parameter_vector(model)
    with pytest.raises(ValueError, match=f"Env 1 returned a .*{fault[0]}.* at step 3 "):
        model.learn(100)
    np.testing.assert_array_equal(get_parameter_vector(model), before)


def test_patched_step_wait_matches_dummy_vec_env():
    reference_env, patched_env = (
        make_vec_env("FrozenLake-v1", 3, seed=0, env_kwargs={"max_episode_steps": 5}) for _ in range(2)
    )
    reference_env.reset()
    patched_env.reset()
    with patch_step_wait(patched_env):
        assert "step_wait" in vars(patched_env)
        for actions in np.random.default_rng(0).integers(4, size=(40, 3)):
            results = reference_env.step(actions), patched_env.step(actions)
            for info in (*results[0][3], *results[1][3]):
                info.get("episode", {}).pop("t", None)
            np.testing.assert_equal(*results)
    assert "step_wait" not in vars(patched_env)


def test_vec_normalize_is_frozen_during_rollout_and_keeps_raw_rewards():
    env = VecNormalize(VectorEnvAdapter(make_counter_envs("autoreset steps", [(2,), (5,)])), clip_reward=0.1)
    raw_times, means = [], set()

    def on_step(callback):
        assert env.training
        assert env.norm_reward
        means.add((callback.model._n_updates, *env.obs_rms.mean))

    def record_rollout(callback):
        buffer = callback.model.rollout_buffer
        assert (buffer.rewards[buffer.counted] == 1).all()
        raw_times.extend(buffer.batch.times)

    model = Reinforce("MlpPolicy", env, n_episodes=3).learn(40, FunctionCallback(on_step, record_rollout))
    assert len(means) == model._n_updates > 1
    assert env.obs_rms.count == pytest.approx(len(raw_times), abs=1e-3)
    assert (env.obs_rms.mean[0], env.obs_rms.var[0]) == pytest.approx((np.mean(raw_times), np.var(raw_times)), abs=1e-3)
    env.training = False
    model.learn(20)
    assert env.obs_rms.count == pytest.approx(len(raw_times), abs=1e-3)


def test_seeded_training_is_independent_of_global_rng(algorithm):
    def consume_global_rng(callback):
        callback.model.predict(np.zeros(3))
        th.rand(1), np.random.rand()
        if callback.n_calls == 100:
            algorithm("MlpPolicy", "CartPole-v1", seed=5).learn(1)

    for policy_kwargs in ({}, {"activation_fn": th.nn.ELU}):  # the NumPy actor, and the torch one
        models = [
            algorithm("MlpPolicy", "Pendulum-v1", n_steps=200, seed=s, policy_kwargs=policy_kwargs) for s in (0, 0, 1)
        ]
        reference, with_interference, other_seed = (
            get_parameter_vector(m.learn(400, c))
            for m, c in zip(models, (None, FunctionCallback(consume_global_rng), None), strict=True)
        )
        np.testing.assert_array_equal(reference, with_interference)
        assert not np.array_equal(reference, other_seed)


def test_learn_restores_global_settings(algorithm):
    def check_settings(callback=None):
        assert th.get_num_threads() == 2
        assert th.distributions.Distribution._validate_args

    th.set_num_threads(2)
    try:
        algorithm("MlpPolicy", StepCounterEnv(), n_steps=6).learn(12, FunctionCallback(check_settings, check_settings))
        check_settings()
    finally:
        th.set_num_threads(1)
