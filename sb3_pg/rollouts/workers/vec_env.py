"""The ``VecEnv`` whose envs live in workers."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import chain
from operator import methodcaller
from typing import Any, NoReturn

import gymnasium as gym
import numpy as np
from stable_baselines3.common.vec_env import VecEnv
from stable_baselines3.common.vec_env.base_vec_env import VecEnvIndices, VecEnvObs, VecEnvStepReturn

from sb3_pg.rollouts.criteria import split_range
from sb3_pg.rollouts.workers.merging import concatenate_envs
from sb3_pg.rollouts.workers.pool import Request, WorkerPool
from sb3_pg.rollouts.workers.processes import Backend, LocalBackend, RayBackend
from sb3_pg.rollouts.workers.serialization import EnvFactory, serialize_env_factories
from sb3_pg.rollouts.workers.worker import ResetArguments, Share, Task, Worker, WorkerConfig
from sb3_pg.utils.validation import check_integer, check_range


class WorkerVecEnv(VecEnv):
    """Envs in worker processes, where ``Reinforce`` and ``ActorCritic`` collect a batch with one round trip.

    Each worker owns consecutive envs. It receives the policy once for each batch, and returns its share of the batch.
    Any other algorithm steps it like a ``SubprocVecEnv``.

    :param env_fns: a function that creates each env; it may be a closure, or be defined in a notebook
    :param n_workers: by default one for each CPU, up to the number of envs; a seed's result depends on it
    :param ray_address: run the workers as actors on this Ray cluster, instead of as child processes
    :param timeout: a worker is replaced after this many seconds without finishing a step or another call; None waits
    """

    def __init__(
        self,
        env_fns: Sequence[EnvFactory],
        n_workers: int | None = None,
        ray_address: str | None = None,
        timeout: float | None = 300,
    ) -> None:
        if not isinstance(env_fns, Sequence) or not env_fns or not all(map(callable, env_fns)):
            raise ValueError(f"env_fns must be a non-empty list of functions that each create an env; got {env_fns!r}.")
        n_envs = len(env_fns)
        check_integer("n_workers", n_workers, optional=True)
        if n_workers is not None and n_workers > n_envs:
            raise ValueError(f"n_workers={n_workers} must not exceed the number of envs, {n_envs}.")
        if timeout is not None:
            check_range("timeout", timeout, 0, exclude_low=True)
        backend: Backend = LocalBackend() if ray_address is None else RayBackend(ray_address)
        self._pool = WorkerPool(backend, timeout)
        try:
            self.n_workers = n_workers or min(backend.count_cpus(), n_envs)
            #: The envs of each worker.
            self.env_slices = [slice(envs.start, envs.stop) for envs in split_range(n_envs, [1] * self.n_workers)]
            self._configs = [self._add_worker(env_fns, envs) for envs in self.env_slices]
            descriptions = self._call_all([methodcaller("get_description")] * self.n_workers)
            for config, (_, monitor_files) in zip(self._configs, descriptions, strict=True):
                config.monitor_files = monitor_files
            attributes, self.num_envs = descriptions[0][0], n_envs
            super().__init__(n_envs, attributes["observation_space"], attributes["action_space"])
            self.metadata = attributes["metadata"]
        except BaseException:
            self._pool.close()
            raise

    def collect_shares(self, create_task: Callable[[int, ResetArguments], Task]) -> list[Share]:
        """Run ``create_task(worker index, its pending seeds and options)`` in each worker."""
        tasks = [create_task(*item) for item in enumerate(self._pop_reset_arguments())]
        shares = self._call_all([methodcaller("collect_share", task) for task in tasks])
        for config, share in zip(self._configs, shares, strict=True):
            config.start_points = share.start_points
        return shares

    def reset(self) -> VecEnvObs:
        requests = [methodcaller("reset", arguments) for arguments in self._pop_reset_arguments()]
        observations, infos, start_points = zip(*self._call_all(requests), strict=True)
        for config, request, points in zip(self._configs, requests, start_points, strict=True):
            config.call_log.record_reset(request)
            config.start_points = points
        self.reset_infos = [*chain(*infos)]
        return concatenate_envs(observations)

    def step_async(self, actions: np.ndarray) -> None:
        self._actions = actions

    def step_wait(self) -> VecEnvStepReturn:
        replies = self._call_all([methodcaller("step", self._actions[envs]) for envs in self.env_slices])
        results, reset_infos = zip(*replies, strict=True)
        observations, rewards, dones, infos = zip(*results, strict=True)
        self.reset_infos = [*chain(*reset_infos)]
        return concatenate_envs(observations), np.concatenate(rewards), np.concatenate(dones), [*chain(*infos)]

    def close(self) -> None:
        self._pool.close()

    def get_images(self) -> Sequence[np.ndarray | None]:
        return [*chain(*self._call_all([methodcaller("call_method", "get_images")] * self.n_workers))]

    def has_attr(self, attr_name: str) -> bool:
        return all(self._call_all([methodcaller("call_method", "has_attr", attr_name)] * self.n_workers))

    def get_attr(self, attr_name: str, indices: VecEnvIndices = None) -> list[Any]:
        return self._call_envs(indices, "get_attr", attr_name)

    def set_attr(self, attr_name: str, value: Any, indices: VecEnvIndices = None) -> None:
        self._call_envs(indices, "set_attr", attr_name, value)

    def env_method(self, method_name: str, *args: Any, indices: VecEnvIndices = None, **kwargs: Any) -> list[Any]:
        return self._call_envs(indices, "env_method", method_name, *args, **kwargs)

    def env_is_wrapped(self, wrapper_class: type[gym.Wrapper], indices: VecEnvIndices = None) -> list[bool]:
        return self._call_envs(indices, "env_is_wrapped", wrapper_class)

    def __reduce__(self) -> NoReturn:
        raise TypeError("a WorkerVecEnv cannot be pickled, because its envs are in other processes")

    def _add_worker(self, env_fns: Sequence[EnvFactory], envs: slice) -> WorkerConfig:
        # The seed comes from NumPy's global generator, so an env that is built from that one is as reproducible.
        config = WorkerConfig(serialize_env_factories(env_fns[envs]), int(np.random.randint(2**32, dtype=np.uint32)))
        has_one_env = envs.stop - envs.start == 1
        description = f"env {envs.start}" if has_one_env else f"envs {envs.start} to {envs.stop - 1}"
        self._pool.add_worker(partial(Worker, config), f"The worker of {description}")
        return config

    def _pop_reset_arguments(self) -> list[ResetArguments]:
        arguments = [ResetArguments(self._seeds[envs], self._options[envs]) for envs in self.env_slices]
        self._reset_seeds()
        self._reset_options()
        return arguments

    def _call_all(self, requests: Sequence[Request]) -> list[Any]:
        return self._pool.call_workers(dict(enumerate(requests)))

    def _call_envs(self, indices: VecEnvIndices, name: str, /, *args: Any, **kwargs: Any) -> list[Any]:
        """Call the ``DummyVecEnv`` method ``name`` for the selected envs, and return its results in their order."""
        selected = [range(self.num_envs)[index] for index in self._get_indices(indices)]
        local_indices = {
            worker: own
            for worker, envs in enumerate(self.env_slices)
            if (own := [index - envs.start for index in selected if envs.start <= index < envs.stop])
        }
        requests = {
            worker: methodcaller("call_method", name, *args, indices=own, **kwargs)
            for worker, own in local_indices.items()
        }
        results: dict[int, Any] = {}
        for (worker, own), values in zip(local_indices.items(), self._pool.call_workers(requests), strict=True):
            results |= dict(zip(np.add(own, self.env_slices[worker].start).tolist(), values or (), strict=False))
            if name in ("set_attr", "env_method"):
                method_name, *arguments = args if name == "env_method" else (name, *args)
                self._configs[worker].call_log.record_call(requests[worker], method_name, arguments, (own, [*kwargs]))
        return [results.get(index) for index in selected]
