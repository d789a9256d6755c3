"""SB3's process pools, changed to report a dead worker and to close without waiting for it."""

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from multiprocessing.connection import wait
from multiprocessing.process import BaseProcess
from typing import Any

import numpy as np
from sb3_contrib.common.vec_env import AsyncEval
from stable_baselines3.common.vec_env import SubprocVecEnv
from stable_baselines3.common.vec_env.base_vec_env import VecEnvObs, VecEnvStepReturn

EXIT_TIMEOUT_SECONDS = 5


class SupervisedSubprocVecEnv(SubprocVecEnv):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        with self._report_dead_workers():
            super().__init__(*args, **kwargs)

    def step_async(self, actions: np.ndarray) -> None:
        with self._report_dead_workers():
            super().step_async(actions)

    def step_wait(self) -> VecEnvStepReturn:
        with self._report_dead_workers():
            # A dead worker's pipe stays open if another process has inherited it, so its exit is awaited too.
            for remote, process in zip(self.remotes, self.processes, strict=True):
                if remote not in wait([remote, process.sentinel]):
                    raise EOFError
            return super().step_wait()

    def reset(self) -> VecEnvObs:
        with self._report_dead_workers():
            return super().reset()

    def close(self) -> None:
        _close_pool(self)

    @contextmanager
    def _report_dead_workers(self) -> Iterator[None]:
        try:
            yield
        except (EOFError, ConnectionError) as error:
            sentinels = wait([process.sentinel for process in self.processes], EXIT_TIMEOUT_SECONDS)
            exits = [
                _describe_exit(i, process) for i, process in enumerate(self.processes) if process.sentinel in sentinels
            ]
            raise ChildProcessError(
                f"A SubprocVecEnv worker stopped: {', '.join(exits) or repr(error)}. Any traceback is printed above."
            ) from error


class SupervisedAsyncEval(AsyncEval):
    def close(self) -> None:
        _close_pool(self)


def _describe_exit(env_index: int, process: BaseProcess) -> str:
    process.join()
    code = process.exitcode or 0
    return f"env {env_index} was killed by signal {-code}" if code < 0 else f"env {env_index} exited with status {code}"


def _close_pool(pool: SubprocVecEnv | AsyncEval) -> None:
    """SB3 first waits for every pending reply, forever if an interrupted step has already read some of them."""
    if pool.closed:
        return
    for remote in pool.remotes:
        with suppress(OSError):
            remote.send(("close", None))
    has_failed = pool.waiting or sys.exception() is not None
    deadline = time.monotonic() + EXIT_TIMEOUT_SECONDS
    for process, remote in zip(pool.processes, pool.remotes, strict=True):
        process.join(max(deadline - time.monotonic(), 0) if has_failed else None)
        process.kill()
        process.join()
        remote.close()
    pool.closed = True
