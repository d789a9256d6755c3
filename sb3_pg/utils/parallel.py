"""Running independent tasks on one thread each, in local processes or on a Ray cluster."""

import contextlib
import copy
import multiprocessing
import os
import signal
import threading
import time
import warnings
from collections.abc import Callable, Generator, Iterable, Iterator
from functools import partial
from typing import Any

from joblib import Parallel, delayed, parallel_config
from joblib.externals.loky.process_executor import TerminatedWorkerError

MAX_RETRIES = 3


def map_unordered[Task, Result](
    function: Callable[[Task], Result], tasks: Iterable[Task], workers: int = 1, ray_address: str | None = None
) -> Generator[Result]:
    """Yield ``function(task)`` for every task, in the order in which they finish.

    A task whose worker dies is started again, so ``function`` must be safe to repeat. It receives its own
    writable copy of the task. Closing the generator stops the local workers.

    :param workers: how many tasks run at once; one local worker is this process
    :param ray_address: the cluster to run on, as ``ray.init`` takes it
    """
    if workers < 1:
        raise ValueError(f"workers must be at least 1; got {workers}.")
    pending_tasks = dict(enumerate(tasks))
    call: Callable[..., tuple[int, Result]] = partial(_run_task, function)
    with contextlib.ExitStack() as stack:
        backend: dict[str, Any] = {
            "backend": "loky",
            "inner_max_num_threads": 1,
            "max_nbytes": None,  # joblib would pass large arrays as read-only memory maps
            "initializer": partial(_exit_with_parent, os.getpid()),
        }
        if ray_address is not None:
            # Local threads only wait for Ray's tasks. joblib's own Ray back end would not survive a dead worker.
            backend, call = {"backend": "threading"}, stack.enter_context(_create_ray_caller(call, ray_address))
        consecutive_failure_count = 0
        while pending_tasks:
            with parallel_config(**backend):
                pool = Parallel(workers, return_as="generator_unordered", batch_size=1, pre_dispatch="n_jobs")
            try:
                results = pool(delayed(call)(*item) for item in list(pending_tasks.items()))
                stack.callback(_cancel_tasks, results)
                for index, result in results:
                    del pending_tasks[index]
                    consecutive_failure_count = 0
                    yield result
            except TerminatedWorkerError as error:
                consecutive_failure_count += 1
                if consecutive_failure_count > MAX_RETRIES:
                    raise ChildProcessError(
                        f"Worker processes terminated {consecutive_failure_count} consecutive times ({MAX_RETRIES=}); "
                        "check for out-of-memory kills."
                    ) from error


def _cancel_tasks(results: Generator[Any]) -> None:
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # joblib warns about unused results
        results.close()


def _exit_with_parent(parent_pid: int) -> None:
    """A parent that receives SIGKILL cannot stop its workers, so each one polls for that."""

    def poll_parent() -> None:
        while os.getppid() == parent_pid:
            time.sleep(1)
        os._exit(1)

    threading.Thread(target=poll_parent, daemon=True).start()


def _run_task[Task, Result](function: Callable[[Task], Result], index: int, task: Task) -> tuple[int, Result]:
    from sb3_pg.utils.runtime import limit_blas_threads, limit_torch_threads

    if multiprocessing.get_start_method(allow_none=True) == "loky":
        multiprocessing.set_start_method("spawn", force=True)  # SubprocVecEnv's children would not know "loky"
    with limit_torch_threads(), limit_blas_threads():
        return index, function(copy.deepcopy(task))


@contextlib.contextmanager
def connect_to_ray(address: str) -> Iterator[Any]:
    """The ``ray`` module, connected to ``address`` within the block unless the caller has already connected it."""
    try:
        import ray
    except ImportError as error:
        raise ImportError("Running on a cluster requires the ray extra: pip install ray") from error
    handler = signal.getsignal(signal.SIGTERM)
    with contextlib.nullcontext() if ray.is_initialized() else ray.init(address):
        if signal.getsignal(signal.SIGTERM) is not handler:  # Ray's own exits without saving, and is never removed
            signal.signal(signal.SIGTERM, handler)
        yield ray


@contextlib.contextmanager
def _create_ray_caller[Result](function: Callable[..., Result], address: str) -> Iterator[Callable[..., Result]]:
    """Wrap ``function`` in a blocking call that Ray schedules on a free core, and retries if its worker dies."""

    def call(*arguments: Any) -> Result:
        try:
            return ray.get(remote.remote(*arguments))
        except ray.exceptions.RayTaskError as error:
            raise error.cause from error
        except ray.exceptions.RayError as error:  # a worker or node terminated more than MAX_RETRIES times
            raise ChildProcessError(f"A Ray task failed after {MAX_RETRIES} retries: {error}") from error

    with connect_to_ray(address) as ray:
        remote = ray.remote(num_cpus=1, max_retries=MAX_RETRIES)(lambda *arguments: function(*arguments))
        yield call
