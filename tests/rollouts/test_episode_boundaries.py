"""Episodes stay intact when something else resets the env, and when a reset has no effect."""

from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv, VectorWrapper
from helpers import FunctionCallback, StepCounterEnv
from stable_baselines3.common.callbacks import EvalCallback
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import (
    DummyVecEnv,
    SubprocVecEnv,
    VecEnvWrapper,
    VecFrameStack,
    VecNormalize,
)

from sb3_pg import ActorCritic

ARGUMENTS = {"learning_rate": 0.01, "seed": 0, "policy_kwargs": {"net_arch": []}}
ENV_FACTORIES = [partial(StepCounterEnv, (length,)) for length in (3, 5)]
ForkedSubprocVecEnv = partial(SubprocVecEnv, start_method="fork")

pytestmark = pytest.mark.filterwarnings("ignore:.*(callback reset or stepped|Evaluation environment|fork)")


def check_batch(callback):
    """Each valid step must have the time that the env observed, and no episode may be spliced or incomplete."""
    model = callback.model
    batch = model.rollout_buffer.batch
    times, episode_indices = batch.observations.T
    assert batch.times.tolist() == times.tolist()
    for episode in range(batch.n_episodes):
        assert len(set(episode_indices[batch.episodes == episode])) == 1
    if model.n_episodes:
        assert batch.n_episodes == model.n_episodes
        assert set(np.bincount(batch.episodes)) <= {3, 5}


class NonResettingVecEnv(DummyVecEnv):
    def __init__(self, factories=ENV_FACTORIES):
        super().__init__(factories)
        super().reset()

    def reset(self):
        return self._obs_from_buf()


class NonResettingWrapper(VecEnvWrapper):
    observations = None

    def reset(self):
        return self.venv.reset() if self.observations is None else self.observations

    def step_wait(self):
        self.observations, *rest = self.venv.step_wait()
        return self.observations, *rest


class NonResettingVectorEnv(VectorEnv):
    def __init__(self):
        self.inner = SyncVectorEnv(ENV_FACTORIES, autoreset_mode=AutoresetMode.SAME_STEP)
        self.num_envs, self.autoreset_mode, self.observations = 2, AutoresetMode.SAME_STEP, self.inner.reset()[0]
        self.single_observation_space = StepCounterEnv.observation_space
        self.single_action_space = StepCounterEnv.action_space

    def reset(self, **kwargs):
        return self.observations, {}

    def step(self, actions):
        self.observations, *rest = self.inner.step(actions)
        return self.observations, *rest


class EpisodicLifeWrapper(gym.Wrapper):
    """Like SB3's ``EpisodicLifeEnv``, it restarts the env only after the real end of an episode."""

    was_real_done = True

    def reset(self, **kwargs):
        return self.env.reset(**kwargs) if self.was_real_done else (self.env.get_observation(), {})

    def step(self, action):
        result = self.env.step(action)
        self.was_real_done = result[2]
        return result


@pytest.mark.parametrize(
    "make_env",
    [
        NonResettingVecEnv,
        NonResettingVectorEnv,
        lambda: NonResettingWrapper(DummyVecEnv(ENV_FACTORIES)),
        lambda: DummyVecEnv([lambda make=make: EpisodicLifeWrapper(make()) for make in ENV_FACTORIES]),
    ],
)
def test_episodes_are_whole_if_reset_returns_current_state(algorithm, make_env):
    model = algorithm("MlpPolicy", make_env(), n_episodes=2, **ARGUMENTS)
    for _ in range(2):
        model.learn(25, FunctionCallback(on_rollout_end=check_batch))


def test_waiting_for_endless_episode_raises(algorithm):
    env = NonResettingVecEnv([partial(StepCounterEnv, terminates=False)])
    with pytest.raises(ValueError, match="max_episode_length=10"):
        algorithm("MlpPolicy", env, n_episodes=1, max_episode_length=10, **ARGUMENTS).learn(1)


def call_periodically(function):
    """A callback that passes the training env to ``function`` on every seventh step."""
    return FunctionCallback(lambda callback: callback.n_calls % 7 or function(callback.training_env))


@pytest.mark.parametrize("batch_size", [{"n_episodes": 3}, {"n_steps": 6}])
@pytest.mark.parametrize(
    ("make_env", "make_callback"),
    [
        (partial(DummyVecEnv, ENV_FACTORIES), lambda env: EvalCallback(env, None, None, 2, 7, verbose=0)),
        (ENV_FACTORIES[1], lambda env: EvalCallback(env, None, None, 2, 7, verbose=0)),
        (partial(DummyVecEnv, ENV_FACTORIES), lambda _: call_periodically(lambda env: env.step(np.zeros(2, int)))),
        (lambda: VectorWrapper(SyncVectorEnv(ENV_FACTORIES)), lambda _: call_periodically(lambda env: env.reset())),
        (partial(ForkedSubprocVecEnv, ENV_FACTORIES), lambda _: call_periodically(lambda env: env.env_method("reset"))),
        (ENV_FACTORIES[1], lambda env: FunctionCallback(on_rollout_end=lambda _: (env.reset(), env.step(0)))),
    ],
)
def test_episodes_stay_intact_if_callback_uses_training_env(algorithm, make_env, make_callback, batch_size):
    model = algorithm("MlpPolicy", env := make_env(), **batch_size, **ARGUMENTS)
    model.learn(50, [make_callback(env), FunctionCallback(on_rollout_end=check_batch)])
    env.close()
    assert model._n_updates >= 2


def test_interrupted_episode_bootstraps_from_its_last_observation():
    model = ActorCritic("MlpPolicy", StepCounterEnv((20,)), n_steps=9, **ARGUMENTS)
    rollout = model.learn(1, call_periodically(lambda env: env.reset())).rollout_buffer.batch.rollout
    assert rollout.dones[:, 0].nonzero()[0].tolist() == [6]
    np.testing.assert_equal(rollout.terminal_observations, {(6, 0): [7, 0]})


def test_callback_that_prevents_every_episode_from_ending_raises(algorithm):
    model = algorithm("MlpPolicy", StepCounterEnv((20,)), n_episodes=1, **ARGUMENTS)
    with pytest.warns(UserWarning, match="episodes were discarded"), pytest.raises(ValueError, match="separate env"):
        model.learn(1, call_periodically(lambda env: env.reset()))


def test_callback_steps_do_not_change_normalization_within_rollout():
    env, counts = VecNormalize(DummyVecEnv(ENV_FACTORIES)), []
    callbacks = [
        FunctionCallback(lambda _: counts.append(env.obs_rms.count)),
        call_periodically(lambda env: env.reset()),
    ]
    ActorCritic("MlpPolicy", env, n_steps=9, **ARGUMENTS).learn(1, callbacks)
    assert len(set(counts)) == 1


@pytest.mark.parametrize("uses_vec_env", [False, True])
def test_evaluation_on_training_env_between_learn_calls(algorithm, uses_vec_env):
    env = gym.wrappers.OrderEnforcing(StepCounterEnv((5,)))
    model = algorithm("MlpPolicy", env, n_steps=7, **ARGUMENTS).learn(1)
    evaluate_policy(model, model.get_env() if uses_vec_env else env, 1)
    model.learn(1, FunctionCallback(on_rollout_end=check_batch), reset_num_timesteps=False)


def test_async_env_without_shared_memory_never_trains_on_autoreset_steps(algorithm):
    env = AsyncVectorEnv(ENV_FACTORIES, shared_memory=False, context="fork")

    def check_rewards(callback):
        check_batch(callback)
        buffer = callback.model.rollout_buffer
        assert (buffer.rewards[buffer.counted] == 1).all()

    model = algorithm("MlpPolicy", env, n_steps=5, **ARGUMENTS)
    for _ in range(2):  # the second call resets an env whose autoreset is pending
        model.learn(1, FunctionCallback(on_rollout_end=check_rewards))
    env.close()


class ArrayReusingEnv(StepCounterEnv):
    def __init__(self):
        super().__init__((3,), terminates=False, truncates=True)
        self.array = np.zeros(2, dtype=np.float32)

    def get_observation(self):
        self.array[:] = super().get_observation()
        return self.array


def collect_terminal_observations(env):
    model = ActorCritic("MlpPolicy", env, n_steps=6, **ARGUMENTS).learn(1)
    env.close()
    return [observation.tolist() for observation in model.rollout_buffer.batch.rollout.terminal_observations.values()]


@pytest.mark.parametrize(
    "make_env",
    [
        lambda: SyncVectorEnv([ArrayReusingEnv], autoreset_mode=AutoresetMode.SAME_STEP),
        lambda: ForkedSubprocVecEnv([partial(StepCounterEnv, (3,), False, True)]),
    ],
)
def test_terminal_observation_precedes_reset(make_env):
    assert collect_terminal_observations(make_env()) == [[3, 0], [3, 1]]


@pytest.mark.parametrize(
    "make_env",
    [
        ForkedSubprocVecEnv,
        lambda factories: VecFrameStack(ForkedSubprocVecEnv(factories), 2),
        partial(AsyncVectorEnv, context="fork", autoreset_mode=AutoresetMode.SAME_STEP),
    ],
)
def test_overwritten_terminal_observation_is_not_bootstrapped_from(make_env):
    with pytest.warns(UserWarning, match="reuse its observation array"):
        assert collect_terminal_observations(make_env([ArrayReusingEnv])) == []


def test_constant_terminal_observation_is_bootstrapped_from():
    def make_constant_env():
        return gym.wrappers.TransformObservation(ArrayReusingEnv(), np.ones_like, None)

    assert collect_terminal_observations(ForkedSubprocVecEnv([make_constant_env])) == [[1, 1]] * 2
