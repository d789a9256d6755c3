from contextlib import ExitStack, closing

import pytest
from stable_baselines3.common.env_util import make_vec_env

from sb3_pg import WorkerVecEnv


@pytest.fixture
def create_env():
    """``make_vec_env`` with workers, which are closed after the test."""
    with ExitStack() as stack:

        def create(env, n_envs=2, n_workers=2, timeout=60, ray_address=None, **kwargs):
            arguments = {"n_workers": n_workers, "timeout": timeout, "ray_address": ray_address}
            vec_env = make_vec_env(env, n_envs, seed=0, vec_env_cls=WorkerVecEnv, vec_env_kwargs=arguments, **kwargs)
            return stack.enter_context(closing(vec_env))

        yield create
