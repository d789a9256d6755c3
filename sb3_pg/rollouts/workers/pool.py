"""Calling workers, and replacing those that die or hang."""

import pickle
import warnings
from collections.abc import Callable, Mapping
from concurrent.futures import wait
from contextlib import ExitStack
from operator import methodcaller
from typing import Any

import cloudpickle

from sb3_pg.rollouts.workers.host import Reply
from sb3_pg.rollouts.workers.processes import Backend, Process
from sb3_pg.utils.parallel import MAX_RETRIES

_MIN_START_TIMEOUT_SECONDS, _CLOSE_TIMEOUT_SECONDS = 300, 10
_POLLS_PER_TIMEOUT = 4

type Request = Callable[[Any], Any]


class WorkerTraceback(Exception):
    """The cause of an exception that was raised in a worker. Its message is the traceback there."""


class WorkerPool:
    """Workers by index. One that has no process is started by the next call.

    :param timeout: the seconds without a heartbeat after which a worker is replaced, or None
    """

    def __init__(self, backend: Backend, timeout: float | None) -> None:
        self._backend, self._timeout = backend, timeout
        self._factories: list[Request] = []
        self._names: list[str] = []
        self._processes: dict[int, Process] = {}
        self._busy_indices: set[int] = set()
        self._has_started = self._is_closed = False

    def add_worker(self, factory: Request, name: str) -> None:
        """Add the worker that ``factory(heartbeat counter)`` creates. ``name`` is its description in messages."""
        self._factories.append(factory)
        self._names.append(name)

    def call_workers(self, requests: Mapping[int, Request]) -> list[Any]:
        """Run ``requests[index](worker)`` in those workers at once, and return the results in the same order.

        A replacement receives the same request. An exception is raised once all workers have replied.
        """
        if self._is_closed:
            raise ValueError("The WorkerVecEnv is closed.")
        pending = {index: cloudpickle.dumps(request) for index, request in requests.items()}
        replies: dict[int, Reply] = {}
        try:
            for retry_count in range(MAX_RETRIES + 1):
                failures = self._start_workers([index for index in pending if index not in self._processes])
                running = {index: request for index, request in pending.items() if index not in failures}
                failures |= self._exchange_messages(running, replies, self._timeout)
                if not failures:
                    break
                self._report_failures(failures, is_fatal=retry_count == MAX_RETRIES or not self._has_started)
                pending = {index: pending[index] for index in failures}
        except BaseException:  # such as Ctrl-C, after which nobody would read the replies
            self._stop_workers()
            raise
        self._has_started = True
        return [self._get_result(index, replies[index]) for index in requests]

    def close(self) -> None:
        if not self._is_closed:
            self._is_closed = True
            with ExitStack() as stack:
                stack.callback(self._backend.close)
                for index, reply in self._stop_workers().items():
                    self._get_result(index, reply)

    def _start_workers(self, indices: list[int]) -> dict[int, str]:
        if not indices:
            return {}
        requests = {index: cloudpickle.dumps(self._factories[index]) for index in indices}
        self._processes.update(
            zip(indices, self._backend.start_processes(len(indices), self._has_started), strict=True)
        )
        replies: dict[int, Reply] = {}
        timeout = self._timeout and max(self._timeout, _MIN_START_TIMEOUT_SECONDS)
        failures = self._exchange_messages(requests, replies, timeout)
        for index, reply in sorted(replies.items()):
            self._get_result(index, reply)
        return {index: f"{failure} while starting" for index, failure in failures.items()}

    def _exchange_messages(
        self, requests: dict[int, bytes], replies: dict[int, Reply], timeout: float | None
    ) -> dict[int, str]:
        """Add each worker's reply to ``replies``. Those that fail are killed, and returned with a description."""
        self._busy_indices.update(requests)
        futures = {index: self._processes[index].submit_request(request) for index, request in requests.items()}
        heartbeats: dict[int, int] = {}
        # Counting polls instead of reading a clock keeps a suspended learner from blaming its workers.
        silent_poll_counts = dict.fromkeys(futures, 0)
        failures = {}
        while futures:
            wait(futures.values(), timeout and timeout / _POLLS_PER_TIMEOUT)
            for index, future in list(futures.items()):
                if not future.done():
                    silent_poll_counts[index] += 1
                    if (heartbeat := self._processes[index].get_heartbeat()) not in (None, heartbeats.get(index)):
                        heartbeats[index], silent_poll_counts[index] = heartbeat, 0
                    if silent_poll_counts[index] < _POLLS_PER_TIMEOUT:
                        continue
                    failures[index] = f"made no progress for timeout={timeout} seconds"
                elif future.exception() is not None:
                    failures[index] = f"terminated ({type(future.exception()).__name__})"
                else:
                    replies[index] = pickle.loads(future.result())
                if index in failures:
                    self._processes.pop(index).kill()
                self._busy_indices.remove(index)
                del futures[index]
        return failures

    def _get_result(self, index: int, reply: Reply) -> Any:
        if reply.error is not None:
            header = f"{self._names[index]}, which numbers its own envs from 0, raised this exception."
            raise reply.error from WorkerTraceback(f"{header}\n{reply.formatted_traceback}")
        return reply.result

    def _report_failures(self, failures: dict[int, str], is_fatal: bool) -> None:
        description = " ".join(f"{self._names[index]} {failure}." for index, failure in sorted(failures.items()))
        if not is_fatal:
            warnings.warn(f"{description} A replacement repeats the request.", RuntimeWarning, stacklevel=1)
        elif self._has_started:
            raise ChildProcessError(
                f"{description} The request failed {MAX_RETRIES + 1} consecutive times ({MAX_RETRIES=}). Check the env "
                "for crashes and out-of-memory kills, or raise timeout if it is slow."
            )
        else:
            raise ChildProcessError(f"{description} Check the env's constructor, and on Ray the number of free CPUs.")

    def _stop_workers(self) -> dict[int, Reply]:
        """Let the idle workers close their envs, then end every process. Returns the replies of the idle ones."""
        replies: dict[int, Reply] = {}
        try:
            idle_indices = self._processes.keys() - self._busy_indices
            request = cloudpickle.dumps(methodcaller("close"))
            self._exchange_messages(dict.fromkeys(idle_indices, request), replies, _CLOSE_TIMEOUT_SECONDS)
        finally:
            while self._processes:
                self._processes.popitem()[1].kill()
            self._busy_indices.clear()
        return replies
