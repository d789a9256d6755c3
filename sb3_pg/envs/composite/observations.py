"""``Tuple`` and nested ``Dict`` observations as the single-level ``Dict`` that ``MultiInputPolicy`` takes."""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from stable_baselines3.common.vec_env import VecEnv, VecEnvWrapper
from stable_baselines3.common.vec_env.base_vec_env import VecEnvObs, VecEnvStepReturn

from sb3_pg.envs.composite.paths import index_by_path, is_composite


def is_nested(space: spaces.Space) -> bool:
    """Whether SB3's policies reject the structure of this observation space."""
    return isinstance(space, spaces.Tuple) or (
        isinstance(space, spaces.Dict) and any(map(is_composite, space.values()))
    )


def flatten_observation_space(space: spaces.Space) -> Any:
    """A ``Dict`` of the leaves by path if ``space`` is nested, and otherwise ``space``."""
    return spaces.Dict(index_by_path(space)) if is_nested(space) else space


def convert_to_flat_dict(observation: Any, flat_space: spaces.Space) -> Any:
    """One observation or a batch as a value of ``flat_space``. Anything that does not match is returned unchanged."""
    if type(flat_space) is not spaces.Dict:
        return observation
    paths = flat_space.spaces.keys()
    if isinstance(observation, dict) and observation.keys() == paths:
        return observation
    leaves = index_by_path(observation, paths, allows_rows=True)
    return leaves if leaves.keys() == paths else observation


def select_leaves(observation: Any, flat_space: Any, *, is_batch: bool = False) -> dict[str, np.ndarray]:
    """An env's nested observation, or a vector env's batch, as a value of ``flat_space``."""
    paths = flat_space.spaces
    leaves = index_by_path(observation, paths, allows_rows=is_batch)
    if not leaves.keys() >= paths.keys():
        raise ValueError(f"The env returned an observation with the paths {list(leaves)}; expected {list(paths)}.")
    return {path: np.asarray(leaves[path], dtype=space.dtype) for path, space in paths.items()}


class FlatDictObservation(gym.ObservationWrapper, gym.utils.RecordConstructorArgs):
    """Presents ``Tuple`` and nested ``Dict`` observations as a ``Dict`` with keys such as ``"robot/joints/0"``.

    The algorithms apply it themselves. It is for SB3's functions that construct a ``DummyVecEnv``, which rejects
    nested spaces: ``make_vec_env(env_id, n_envs, wrapper_class=FlatDictObservation)``.
    """

    def __init__(self, env: gym.Env) -> None:
        gym.utils.RecordConstructorArgs.__init__(self)
        super().__init__(env)
        if not is_composite(env.observation_space):
            raise ValueError(f"env.observation_space must be a Dict or Tuple; got {env.observation_space}.")
        self.observation_space = spaces.Dict(index_by_path(env.observation_space))

    def observation(self, observation: Any) -> dict[str, np.ndarray]:
        return select_leaves(observation, self.observation_space)


class VecFlatDictObservation(VecEnvWrapper):
    """``FlatDictObservation`` for a ``VecEnv``."""

    def __init__(self, venv: VecEnv) -> None:
        super().__init__(venv, flatten_observation_space(venv.observation_space))

    def reset(self) -> VecEnvObs:
        return select_leaves(self.venv.reset(), self.observation_space, is_batch=True)

    def step_wait(self) -> VecEnvStepReturn:
        observations, rewards, dones, infos = self.venv.step_wait()
        for index in np.flatnonzero(dones):
            if (terminal := infos[index].get("terminal_observation")) is not None:
                infos[index]["terminal_observation"] = select_leaves(terminal, self.observation_space)
        return select_leaves(observations, self.observation_space, is_batch=True), rewards, dones, infos


def wrap_nested_observations(env: Any) -> Any:
    """A gym env or ``VecEnv`` with flat ``Dict`` observations if its own are nested, and otherwise ``env``."""
    if not is_nested(env.observation_space):
        return env
    return VecFlatDictObservation(env) if isinstance(env, VecEnv) else FlatDictObservation(env)
