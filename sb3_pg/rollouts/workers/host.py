"""The entry points of a worker process. It does not import torch, so a Ray actor answers as soon as it is scheduled."""

import ctypes
import faulthandler
import multiprocessing
import os
import pickle
import signal
import sys
import threading
import traceback
from typing import Any, NamedTuple

import cloudpickle


class Reply(NamedTuple):
    """The result of a request, or the exception that it raised."""

    result: Any = None
    error: Exception | None = None
    formatted_traceback: str = ""


class Host:
    """Runs pickled callables. The first creates an object from the heartbeat counter, and the others receive it.

    Requests and replies are cloudpickled here, because the transports cannot send a notebook's classes back, and Ray
    would deliver read-only arrays.
    """

    def __init__(self, heartbeat: ctypes.c_int64 | None = None) -> None:
        self._heartbeat = ctypes.c_int64() if heartbeat is None else heartbeat
        self._target: Any = None

    def get_heartbeat(self) -> int:
        return self._heartbeat.value

    def run_request(self, request: bytes) -> bytes:
        try:
            function = pickle.loads(request)
            if self._target is not None:
                return cloudpickle.dumps(Reply(function(self._target)))
            self._target = function(self._heartbeat)
            return cloudpickle.dumps(Reply())
        except Exception as error:
            return cloudpickle.dumps(Reply(None, _make_picklable(error), traceback.format_exc()))
        finally:
            if sys.stdout is not None:  # the process is killed in the end, which would lose an env's output
                sys.stdout.flush()


def _make_picklable(error: Exception) -> Exception:
    """``error``, unless it holds an unpicklable value or its constructor does not accept its own ``args``."""
    try:
        pickle.loads(cloudpickle.dumps(error))
    except Exception:
        return RuntimeError(f"{type(error).__name__}: {error}")
    return error


_local_host: Host


def initialize_local_host(heartbeat: ctypes.c_int64, environment: dict[str, str]) -> None:
    """Prepare a child process of the learner.

    :param environment: the learner's current variables, since the fork server has those of its own start
    """
    global _local_host
    _local_host = Host(heartbeat)
    os.environ.update(environment)
    signal.signal(signal.SIGINT, lambda *_: None)  # the learner handles Ctrl-C; an env's children would inherit SIG_IGN
    if sys.stderr is not None:
        faulthandler.enable()
    threading.Thread(target=_exit_after_learner, daemon=True).start()


def run_local_request(request: bytes) -> bytes:
    return _local_host.run_request(request)


def _exit_after_learner() -> None:
    learner = multiprocessing.parent_process()
    assert learner is not None
    learner.join()
    os._exit(1)
