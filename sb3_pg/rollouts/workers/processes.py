"""The two ways to run a ``Host``: in a child process, and in a Ray actor."""

import ctypes
import multiprocessing
import os
import sys
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import ExitStack
from typing import Any, ClassVar, Protocol

from joblib.externals.loky.backend.utils import kill_process_tree

from sb3_pg.rollouts.workers.host import Host, initialize_local_host, run_local_request
from sb3_pg.utils.parallel import connect_to_ray
from sb3_pg.utils.runtime import override_attribute

_HEARTBEAT_TIMEOUT_SECONDS, _SCHEDULING_TIMEOUT_SECONDS = 1, 10


class Process(Protocol):
    """The learner's handle on one ``Host``."""

    def submit_request(self, request: bytes) -> Future[bytes]:
        """The future reply, which has an exception if the process dies."""

    def get_heartbeat(self) -> int | None:
        """A number that changes while the process makes progress, or None if it does not answer."""

    def kill(self) -> None:
        """End the process and its children."""


class Backend(Protocol):
    """Where processes run."""

    def count_cpus(self) -> int:
        """The number of workers that can compute at once."""

    def start_processes(self, count: int, is_restart: bool) -> list[Process]: ...

    def close(self) -> None: ...


class LocalProcess:
    """An executor of one process, which therefore keeps its envs between requests."""

    def __init__(self) -> None:
        context = multiprocessing.get_context("forkserver" if sys.platform == "linux" else "spawn")
        if sys.platform == "linux":
            context.set_forkserver_preload([f"{__package__}.preload"])
        self._heartbeat = context.RawValue(ctypes.c_int64)
        executor = ProcessPoolExecutor(1, context, initialize_local_host, (self._heartbeat, dict(os.environ)))
        # The child must not run the main script again, which may have no __name__ guard. It needs nothing from there,
        # because cloudpickle sends the script's classes by value.
        main = sys.modules["__main__"]
        with override_attribute(main, "__spec__", None), override_attribute(main, "__file__", None):
            executor.submit(int)  # the first task starts the process
        self._executor, (self._process,) = executor, executor._processes.values()
        # With this end open, the executor would wait forever for the rest of a reply whose sender has died.
        executor._result_queue._writer.close()  # type: ignore[attr-defined]

    def submit_request(self, request: bytes) -> Future[bytes]:
        try:
            return self._executor.submit(run_local_request, request)
        except BrokenProcessPool as error:  # it died while idle
            future: Future[bytes] = Future()
            future.set_exception(error)
            return future

    def get_heartbeat(self) -> int:
        return self._heartbeat.value

    def kill(self) -> None:
        if self._process.is_alive():
            kill_process_tree(self._process)
        self._executor.shutdown(wait=False)


class LocalBackend:
    def count_cpus(self) -> int:
        return os.process_cpu_count() or 1

    def start_processes(self, count: int, is_restart: bool) -> list[Process]:
        with ExitStack() as stack:
            processes: list[Process] = []
            for _ in range(count):
                processes.append(LocalProcess())
                stack.callback(processes[-1].kill)
            stack.pop_all()
        return processes

    def close(self) -> None:
        pass


class RayProcess:
    """An actor with a second thread, which reports the heartbeat while the first runs a request."""

    def __init__(self, ray: Any, cpu_count: int) -> None:
        actor_class = ray.remote(num_cpus=cpu_count, concurrency_groups={"heartbeat": 1})(Host)
        self._ray = ray
        self._actor = actor_class.options(scheduling_strategy="DEFAULT" if cpu_count else "SPREAD").remote()

    def submit_request(self, request: bytes) -> Future[bytes]:
        return self._actor.run_request.remote(request).future()

    def request_heartbeat(self) -> Any:
        return self._actor.get_heartbeat.options(concurrency_group="heartbeat").remote()

    def get_heartbeat(self) -> int | None:
        try:
            return self._ray.get(self.request_heartbeat(), timeout=_HEARTBEAT_TIMEOUT_SECONDS)
        except self._ray.exceptions.RayError:
            return None

    def kill(self) -> None:
        if self._ray.is_initialized():  # a disconnection has already ended the actor
            self._ray.kill(self._actor)


class RayBackend:
    """A process has one connection to Ray, so the last open back end closes it."""

    _connection: ClassVar[ExitStack] = ExitStack()
    _open_count: ClassVar[int] = 0

    def __init__(self, address: str) -> None:
        self._ray = self._connection.enter_context(connect_to_ray(address))
        RayBackend._open_count += 1

    def count_cpus(self) -> int:
        return max(int(self._ray.available_resources().get("CPU", 0)), 1)

    def start_processes(self, count: int, is_restart: bool) -> list[Process]:
        """Each reserves one CPU, except for a replacement that finds none free, since its node may be gone for good."""
        processes = [RayProcess(self._ray, cpu_count=1) for _ in range(count)]
        if is_restart:
            heartbeats = [process.request_heartbeat() for process in processes]
            _, unanswered = self._ray.wait(heartbeats, num_returns=count, timeout=_SCHEDULING_TIMEOUT_SECONDS)
            for index in map(heartbeats.index, unanswered):
                processes[index].kill()
                processes[index] = RayProcess(self._ray, cpu_count=0)
        return [*processes]

    def close(self) -> None:
        RayBackend._open_count -= 1
        if not RayBackend._open_count:
            self._connection.close()
