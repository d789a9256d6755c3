"""Training envs from Gymnasium's vector envs, EnvPool or workers, in place of SB3's loop over single envs."""

import time
import warnings
from collections.abc import Iterable, Sequence
from typing import Any

import gymnasium as gym
from stable_baselines3.common.monitor import ResultsWriter
from stable_baselines3.common.vec_env.base_vec_env import VecEnvStepReturn

from sb3_pg import VectorEnvAdapter, WorkerVecEnv
from sb3_pg.envs.composite.observations import flatten_observation_space
from sb3_pg.rollouts.workers.serialization import EnvFactory
from sb3_pg.rollouts.workers.worker import Share


def create_vector_env(
    backend: str,
    env_id: str,
    n_envs: int,
    *,
    seed: int,
    env_kwargs: dict[str, Any],
    monitor_file: str | None,
    allow_autoreset_steps: bool,
) -> VectorEnvAdapter:
    """Create a vector env with the spaces of Gymnasium's single env, on which the agent is evaluated.

    :param backend: "gymnasium" or "envpool"
    :param allow_autoreset_steps: whether the consumer can skip the extra step that a natively vectorised env takes
        after each episode
    """
    with gym.make(env_id, **env_kwargs) as reference_env:
        spaces = {name: getattr(reference_env, name) for name in ("observation_space", "action_space")}
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*precision lowered")  # about EnvPool's bounds, which are replaced below
        if backend == "envpool":
            env = _create_envpool_env(env_id, n_envs, seed, env_kwargs)
        else:
            env = gym.make_vec(env_id, n_envs, None if allow_autoreset_steps else "sync", **env_kwargs)
        if mismatch := _describe_space_mismatch(env, spaces):
            env.close()
            if backend == "envpool":
                raise ValueError(f"EnvPool's {env_id} has {mismatch}. Use --vec-env dummy.")
            # A native vector env can preprocess its observations, as Atari's does.
            env = gym.make_vec(env_id, n_envs, "sync", **env_kwargs)
        adapter = _Int32SeedAdapter(env, monitor_file)
    spaces["observation_space"] = flatten_observation_space(spaces["observation_space"])
    vars(adapter).update(spaces)  # bounds and dtypes can differ, and the agent must load on Gymnasium's env
    return adapter


def _create_envpool_env(env_id: str, n_envs: int, seed: int, env_kwargs: dict[str, Any]) -> Any:
    try:
        import envpool
    except ImportError as error:
        raise ImportError("EnvPool is not installed: pip install envpool, or use --vec-env dummy.") from error
    if env_id not in envpool.list_all_envs():
        raise ValueError(f"EnvPool has no {env_id}. Use --vec-env dummy.")
    return envpool.make_gymnasium(env_id, num_envs=n_envs, seed=_wrap_seed(seed, n_envs), num_threads=1, **env_kwargs)


def _describe_space_mismatch(env: gym.vector.VectorEnv, expected_spaces: dict[str, gym.Space]) -> str | None:
    for name, expected in expected_spaces.items():
        actual = getattr(env, f"single_{name}")
        if expected.shape != actual.shape or gym.spaces.flatdim(expected) != gym.spaces.flatdim(actual):
            return f"the {name} {actual}, but Gymnasium's single env has {expected}"
    return None


def _wrap_seed(seed: int, n_envs: int) -> int:
    """Vector envs written in C++ take signed 32-bit seeds, and add each env's index."""
    return seed % (2**31 - n_envs)


class _Int32SeedAdapter(VectorEnvAdapter):
    def seed(self, seed: int | None = None) -> Sequence[int | None]:
        return super().seed(None if seed is None else _wrap_seed(seed, self.num_envs))


class MonitoredWorkerVecEnv(WorkerVecEnv):
    """Writes all its envs' episodes to one monitor file, since a worker's node may not have the run directory.

    :param monitor_kwargs: those of each env's ``Monitor``, which name the file's additional columns
    """

    def __init__(
        self,
        env_fns: Sequence[EnvFactory],
        env_id: str,
        monitor_file: str | None,
        monitor_kwargs: dict[str, Any],
        **kwargs: Any,
    ) -> None:
        super().__init__(env_fns, **kwargs)
        self._start_time, self._columns = time.time(), tuple(monitor_kwargs.get("info_keywords", ()))
        header: dict[str, Any] = {"t_start": self._start_time, "env_id": env_id}
        self._writer = ResultsWriter(monitor_file, header, self._columns) if monitor_file else None

    def collect_shares(self, *args: Any) -> list[Share]:
        shares = super().collect_shares(*args)
        for share in shares:
            for infos in share.steps.infos if share.steps else [share.state.final_infos]:
                self._write_episodes(infos)
        return shares

    def step_wait(self) -> VecEnvStepReturn:
        result = super().step_wait()
        self._write_episodes(result[3])
        return result

    def close(self) -> None:
        if self._writer is not None:
            self._writer.close()
        super().close()

    def _write_episodes(self, infos: Iterable[dict[str, Any]]) -> None:
        for info in infos:
            if self._writer is not None and "episode" in info:
                row = {key: info["episode"].get(key) for key in ("r", "l", *self._columns)}
                self._writer.write_row(row | {"t": round(time.time() - self._start_time, 6)})
