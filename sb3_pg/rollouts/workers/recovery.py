"""What the learner keeps about each worker, so that a replacement continues where the worker stopped."""

import pickle
import re
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import cloudpickle
import gymnasium as gym
import numpy as np
from stable_baselines3.common.monitor import Monitor

# By convention these methods leave an env's configuration unchanged, and some of them are called on every step.
_UNRECORDED_METHODS = re.compile(r"(get|is|has|compute|render|save)(_.*)?|action_masks|reset|step")


class CallLog:
    """The calls of ``set_attr`` and ``env_method`` that have configured a worker's envs, such as by a curriculum."""

    def __init__(self) -> None:
        self._requests: dict[Hashable, bytes] = {}
        self._call_count = 0

    def record_call(self, request: Callable[[Any], Any], name: str, arguments: Sequence[Any], scope: Any) -> None:
        """Record that ``request`` has called the method ``name``.

        A setter's last argument is its value, so the call supersedes any with equal other arguments and ``scope``.
        """
        if _UNRECORDED_METHODS.fullmatch(name):
            return
        self._call_count += 1
        key = cloudpickle.dumps((name, arguments[:-1], scope)) if name.startswith("set_") else self._call_count
        self._requests.pop(key, None)
        self._requests[key] = cloudpickle.dumps(request)

    def record_reset(self, request: Callable[[Any], Any]) -> None:
        """Record the first reset, which later calls may depend on."""
        self._requests.setdefault("reset", cloudpickle.dumps(request))

    def replay_calls(self, worker: Any) -> None:
        for request in self._requests.values():
            with suppress(Exception):  # a query may need an episode that the new env has not had
                pickle.loads(request)(worker)


class StartPoint(NamedTuple):
    """The source of an episode's randomness: the seed of its reset, or else the state of ``np_random`` before that."""

    seed: int | None = None
    rng_state: Any = None

    @classmethod
    def from_env(cls, env: gym.Env, seed: int | None = None) -> StartPoint:
        rng = env.unwrapped.np_random
        return cls(seed, rng.bit_generator.state if isinstance(rng, np.random.Generator) else None)

    def restore_rng(self, env: gym.Env) -> None:
        if self.rng_state is not None:
            bit_generator = getattr(np.random, self.rng_state["bit_generator"])()
            bit_generator.state = self.rng_state
            env.unwrapped.np_random = np.random.Generator(bit_generator)


class ResetRecorder:
    """Replaces the ``reset`` of one env, to record its ``StartPoint``. Seeding each batch would cost an extra reset."""

    def __init__(self, env: gym.Env) -> None:
        self._env, self._reset = env, env.reset
        self.start_point = StartPoint()
        vars(env)["reset"] = self

    def __call__(self, **kwargs: Any) -> Any:
        self.start_point = StartPoint.from_env(self._env, kwargs.get("seed"))
        return self._reset(**kwargs)


def find_monitors(envs: Sequence[gym.Env]) -> Iterator[Monitor]:
    for env in envs:
        while isinstance(env, gym.Wrapper):
            if isinstance(env, Monitor):
                yield env
            env = env.env


def get_monitor_files(envs: Sequence[gym.Env]) -> dict[str, float]:
    """The path of each ``Monitor``'s file, and the time that its rows are relative to."""
    monitors = find_monitors(envs)
    return {each.results_writer.file_handler.name: each.t_start for each in monitors if each.results_writer}


@contextmanager
def preserve_monitor_files(start_times: dict[str, float], envs: list[gym.Env]) -> Iterator[None]:
    """Restore the files that the block truncates by adding new ``Monitor`` instances to ``envs``.

    :param start_times: the result of ``get_monitor_files`` in the replaced worker
    """
    contents = {path: Path(path).read_bytes() for path in start_times if Path(path).exists()}
    try:
        yield
    finally:
        for path, content in contents.items():
            Path(path).write_bytes(content)
    for monitor in find_monitors(envs):
        if monitor.results_writer and (file := monitor.results_writer.file_handler).name in contents:
            file.seek(len(contents[file.name]))
            monitor.t_start = start_times[file.name]
