"""Envs that A2C accepts although they implement only part of the interface."""

import copy
import pickle
from decimal import Decimal
from fractions import Fraction
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from helpers import ActionValidatingEnv, FunctionCallback, StepCounterEnv, get_parameter_vector
from stable_baselines3 import A2C
from stable_baselines3.common.callbacks import EvalCallback
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv, VecEnvWrapper, VecMonitor

ARGUMENTS = {"n_episodes": 2, "learning_rate": 0.01, "seed": 0, "policy_kwargs": {"net_arch": []}}


class HandWrittenVecEnv(VecEnv):
    """Two envs that observe [t, 1], in episodes of 2 and 3 steps."""

    def __init__(self, convert_rewards=np.array, convert_dones=np.array):
        self.convert_rewards, self.convert_dones, self.times = convert_rewards, convert_dones, np.zeros(2)
        super().__init__(2, StepCounterEnv.observation_space, StepCounterEnv.action_space)

    def get_observations(self):
        return np.stack([self.times, np.ones(2)], axis=1)

    def reset(self):
        self.times[:] = 0
        return self.get_observations()

    def step_async(self, actions):
        self.actions = actions

    def step_wait(self):
        self.times = (self.times + 1) % [2, 3]
        rewards, dones = self.convert_rewards(self.actions.tolist()), self.convert_dones((self.times == 0).tolist())
        return self.get_observations(), rewards, dones, ({}, {})

    def get_attr(self, attr_name, indices=None):
        return [getattr(self, attr_name, None)] * 2

    def env_method(self, *args, **kwargs):
        raise NotImplementedError

    set_attr = env_is_wrapped = close = env_method


def raise_not_implemented(*args):
    raise NotImplementedError


@pytest.mark.parametrize("get_attr", [lambda *_: None, lambda *_: [None] * 2, raise_not_implemented])
def test_get_attr_may_be_a_stub(algorithm, get_attr):
    env = HandWrittenVecEnv()
    env.get_attr = get_attr
    A2C("MlpPolicy", env).learn(1)
    assert algorithm("MlpPolicy", env, **ARGUMENTS).learn(20).num_timesteps >= 20


def test_masks_apply_although_get_attr_is_a_stub(algorithm):
    env = HandWrittenVecEnv()
    env.env_method = lambda name: [[False, True]] * 2
    assert (algorithm("MlpPolicy", env, **ARGUMENTS).learn(1).rollout_buffer.batch.actions == 1).all()


@pytest.mark.parametrize(
    ("convert_rewards", "convert_dones"),
    [(list, list), (partial(np.array, dtype=np.int8), np.uint8), (th.tensor, np.float32), (np.float32, np.int64)],
)
def test_types_of_rewards_and_dones_do_not_affect_training(algorithm, convert_rewards, convert_dones):
    envs = HandWrittenVecEnv(), HandWrittenVecEnv(convert_rewards, convert_dones)
    np.testing.assert_array_equal(
        *(get_parameter_vector(algorithm("MlpPolicy", env, **ARGUMENTS).learn(30)) for env in envs)
    )


def test_env_may_reuse_its_infos(algorithm):
    class InfoReusingVecEnv(HandWrittenVecEnv):
        infos, terminal_observation, step_count = ({}, {}), np.zeros(2), 0

        def step_wait(self):
            observations, rewards, dones, _ = super().step_wait()
            self.step_count += 1
            self.terminal_observation[:] = self.step_count
            for info in self.infos:
                info["episode"] = {"r": self.step_count, "l": 1}
                info["terminal_observation"], info["TimeLimit.truncated"] = self.terminal_observation, True
            return observations, rewards, dones, self.infos

    model = algorithm("MlpPolicy", InfoReusingVecEnv(), **ARGUMENTS | {"n_episodes": 3}).learn(1)
    terminal_observations = model.rollout_buffer.batch.rollout.terminal_observations
    expected = [row + 1 for row, _ in terminal_observations]
    assert len(expected) == 3
    assert [observation[0] for observation in terminal_observations.values()] == expected
    assert [episode["r"] for episode in model.ep_info_buffer] == expected


class GymnasiumVectorWrapper(VecEnvWrapper):
    """Like SuperSuit's and EnvPool's wrappers for SB3: ``venv`` is not a ``VecEnv``, and dones are uint8."""

    def __init__(self):
        self.venv = SyncVectorEnv([StepCounterEnv] * 2, autoreset_mode=AutoresetMode.SAME_STEP)
        self.num_envs, self.render_mode, self.spec = 2, None, None
        self.observation_space, self.action_space = StepCounterEnv.observation_space, StepCounterEnv.action_space

    def reset(self):
        return self.venv.reset()[0]

    def env_is_wrapped(self, wrapper_class, indices=None):
        return [False] * 2

    def get_attr(self, attr_name, indices=None):
        return self.venv.get_attr(attr_name)

    def step_async(self, actions):
        self.actions = actions

    def step_wait(self):
        observations, rewards, terminated, _, _ = self.venv.step(self.actions)
        return observations, rewards, terminated.astype(np.uint8), [{}, {}]


@pytest.mark.parametrize("wrap", [lambda env: env, VecMonitor])
def test_wrapper_around_gymnasium_vector_env_trains(algorithm, wrap):
    callback = EvalCallback(GymnasiumVectorWrapper(), eval_freq=1000)
    model = algorithm("MlpPolicy", wrap(GymnasiumVectorWrapper()), **ARGUMENTS | {"seed": None}).learn(20, callback)
    assert model.rollout_buffer.batch.times.tolist() == [0, 0, 1, 1, 2, 2]


@pytest.mark.parametrize("wrap", [lambda env: env, lambda env: DummyVecEnv([lambda: Monitor(env)])])
def test_reset_need_not_accept_options(algorithm, wrap):
    class SeedOnlyEnv(StepCounterEnv):
        def reset(self, seed=None):
            return super().reset(seed=seed)

    assert algorithm("MlpPolicy", wrap(SeedOnlyEnv()), **ARGUMENTS).learn(12).num_timesteps == 12


class Score:
    """Converts with ``float``, but not to an array, like a GPU tensor."""

    def __init__(self, value):
        self.value = value

    def __float__(self):
        return self.value

    def __array__(self, *args, **kwargs):
        raise TypeError("no implicit conversion to an array")


@pytest.mark.filterwarnings("ignore:.*requires_grad")
@pytest.mark.parametrize("convert_reward", [Score, Decimal, Fraction, partial(th.tensor, requires_grad=True)])
def test_any_reward_that_float_accepts_trains_as_float(algorithm, convert_reward):
    env = gym.wrappers.TransformReward(StepCounterEnv(), convert_reward)
    assert algorithm("MlpPolicy", env, **ARGUMENTS).learn(1).rollout_buffer.rewards.tolist() == [[1.0]] * 6


def test_dummy_vec_env_buffers_are_current_in_callbacks(algorithm):
    env, records = DummyVecEnv([lambda: Monitor(StepCounterEnv())]), []

    def record_buffers(callback):
        records.append((env.buf_rews[0], env.buf_dones[0], "episode" in env.buf_infos[0]))

    algorithm("MlpPolicy", env, **ARGUMENTS).learn(6, FunctionCallback(record_buffers))
    assert records == [(1, False, False), (1, False, False), (1, True, True)] * 2


def test_mission_string_error_suggests_wrapper(algorithm):
    class MissionSpace(spaces.Space):
        def sample(self, mask=None):
            return "get to the goal"

    space = spaces.Dict(image=spaces.Box(0, 255, (7, 7, 3), np.uint8), mission=MissionSpace())
    namespace = {"gym": gym, "env": ActionValidatingEnv(space, spaces.Discrete(2))}
    with pytest.raises(ValueError, match="FilterObservation") as error:
        algorithm("MultiInputPolicy", namespace["env"])
    exec(str(error.value).splitlines()[-1], namespace)
    assert algorithm("MlpPolicy", namespace["env"], **ARGUMENTS).learn(6).num_timesteps == 6


@pytest.mark.parametrize("copy_env", [copy.deepcopy, lambda env: pickle.loads(pickle.dumps(env))])
def test_copy_of_training_env_is_independent(algorithm, copy_env):
    env = Monitor(StepCounterEnv())

    def reset_copy(callback):
        env_copy = copy_env(env)
        assert env_copy.reset()[0][1] == env.unwrapped.episode + 1

    model = algorithm("MlpPolicy", env, **ARGUMENTS).learn(6, FunctionCallback(reset_copy))
    assert model.rollout_buffer.batch.times.tolist() == [0, 1, 2] * 2
    assert "reset" not in vars(env.unwrapped)
    assert b"sb3_pg" not in pickle.dumps(env)
