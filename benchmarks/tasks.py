"""The envs that the benchmarks train on."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecEnv, VecNormalize

from sb3_pg import VectorEnvAdapter


class FrameEnv(gym.Env):
    """Precomputed 84×84×4 image observations, so that timings measure only the learner."""

    observation_space = spaces.Box(0, 255, (84, 84, 4), np.uint8)
    action_space = spaces.Discrete(6)

    def __init__(self, episode_length: float = 64) -> None:
        self.episode_length = episode_length
        self.frames = np.random.default_rng(0).integers(256, size=(16, 84, 84, 4), dtype=np.uint8)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.timestep = 0
        return self.frames[0], {}

    def step(self, action):
        self.timestep += 1
        reward, terminated = float(action == self.timestep % 6), self.timestep >= self.episode_length
        return self.frames[self.timestep % 16], reward, terminated, False, {}


class MaskedTaxi(gym.Wrapper):
    def __init__(self) -> None:
        super().__init__(gym.make("Taxi-v4"))

    def action_masks(self) -> np.ndarray:
        return self.unwrapped.action_mask(self.unwrapped.s)


def make_dict_cartpole() -> gym.Env:
    half_space = spaces.Box(-np.inf, np.inf, (2,))
    space = spaces.Dict(cart=half_space, pole=half_space)
    return gym.wrappers.TransformObservation(gym.make("CartPole-v1"), lambda o: {"cart": o[:2], "pole": o[2:]}, space)


CUSTOM_ENV_FACTORIES = {"Frames": FrameEnv, "MaskedTaxi": MaskedTaxi, "DictCartPole": make_dict_cartpole}


def make_env(name: str) -> gym.Env:
    return CUSTOM_ENV_FACTORIES[name]() if name in CUSTOM_ENV_FACTORIES else gym.make(name)


def make_vector_env(name: str, n_envs: int, backend: str = "dummy", normalize: bool = False, seed: int = 0) -> VecEnv:
    """``backend`` is "dummy" (SB3's ``DummyVecEnv``), "gymnasium" or "envpool"."""
    if backend == "dummy":
        env = make_vec_env(CUSTOM_ENV_FACTORIES.get(name, name), n_envs, seed=seed)
    elif backend == "gymnasium":
        env = VectorEnvAdapter(gym.make_vec(name, n_envs))
    else:
        import envpool

        env = VectorEnvAdapter(envpool.make_gymnasium(name, num_envs=n_envs, num_threads=1, seed=1000 * seed))
    return VecNormalize(env) if normalize else env
