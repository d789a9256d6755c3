"""Stepping ordinary Gymnasium envs safely, and without ``DummyVecEnv``'s deep copies."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from copy import deepcopy
from functools import partial

import gymnasium as gym
import numpy as np
from stable_baselines3.common.env_util import unwrap_wrapper
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv
from stable_baselines3.common.vec_env.base_vec_env import VecEnvStepReturn
from stable_baselines3.common.vec_env.util import dict_to_obs

from sb3_pg.envs.outputs import OutputValidator, convert_reward
from sb3_pg.envs.vec_env import get_layers

_IMMUTABLE_TYPES = (float, int, np.number, np.bool_, str, type(None))


@contextmanager
def patch_step_wait(env: VecEnv) -> Iterator[None]:
    """Temporarily give a stock ``DummyVecEnv`` under ``env`` a cheaper ``step_wait`` with the same results.

    The stock method deep-copies every buffer on every step, which takes longer than a step of CartPole.
    """
    inner = get_layers(env)[-1]
    if type(inner) is not DummyVecEnv or "step_wait" in vars(inner):
        yield
        return
    with ExitStack() as stack:
        stack.callback(vars(inner).pop, "step_wait", None)
        vars(inner)["step_wait"] = partial(_step_wait, inner)
        for monitor in filter(None, map(_find_monitor, inner.envs)):  # Monitor calls float(reward)
            if not isinstance(monitor.env, OutputValidator):
                stack.callback(setattr, monitor, "env", monitor.env)
                monitor.env = OutputValidator(monitor.env)
        yield


def _find_monitor(env: gym.Env) -> gym.Wrapper | None:
    return unwrap_wrapper(env, Monitor)


def _step_wait(self: DummyVecEnv) -> VecEnvStepReturn:
    rewards, dones, infos = np.empty(self.num_envs), np.zeros(self.num_envs, dtype=bool), []
    buffered_rewards = self.buf_rews  # callbacks and wrappers may read the buf_ attributes
    array = self.buf_obs.get(None)  # type: ignore[call-overload]
    for index, env in enumerate(self.envs):
        observation, reward, terminated, truncated, info = env.step(self.actions[index])
        buffered_rewards[index] = rewards[index] = reward if isinstance(reward, float) else convert_reward(reward)
        info = {k: v if isinstance(v, _IMMUTABLE_TYPES) else deepcopy(v) for k, v in info.items()} if info else {}
        info["TimeLimit.truncated"] = truncated and not terminated
        infos.append(info)
        if terminated or truncated:
            dones[index] = True
            # Copied before the reset, because some envs reuse their observation array.
            info["terminal_observation"] = deepcopy(observation)
            observation, self.reset_infos[index] = env.reset()
        try:
            if array is None:
                self._save_obs(index, observation)
            else:
                array[index] = observation
        except ValueError as error:
            raise ValueError(
                f"Env {index} returned an observation that does not fit its observation_space: {error}"
            ) from error
    self.buf_dones[:], self.buf_infos[:] = dones, infos
    if array is not None:
        return array.copy(), rewards, dones, infos
    leaves = {key: part.copy() for key, part in self.buf_obs.items()}
    return dict_to_obs(self.observation_space, leaves), rewards, dones, infos
