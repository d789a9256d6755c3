"""Runs functions in the peers' virtual environment (requirements-peers.txt), in one subprocess per benchmark run.

Calls are synchronous, so the two processes never compete for the CPU. The subprocess inherits the CPU affinity and the
thread limits. Functions are pickled by name, so they must be defined at the top level of a module in this directory.
"""

import os
import pickle
import subprocess
import sys
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any, Self

REPOSITORY_DIRECTORY = Path(__file__).resolve().parent.parent
DEFAULT_PEER_PYTHON = REPOSITORY_DIRECTORY / ".venv-peers" / "bin" / "python"


class PeerProcess:
    """A context manager for the subprocess. It starts on the first call, so rows without peers do not require it."""

    def __init__(self, python_path: Path) -> None:
        self.python_path = python_path
        self._process: subprocess.Popen | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception_info: object) -> None:
        if self._process is not None:
            self._process.kill()
            self._process.communicate()

    def call_function(self, function: Callable, *args: Any) -> Any:
        """Returns ``function(*args)``, evaluated in the subprocess."""
        self._process = self._process or self._start_process()
        try:
            self._process.stdin.write(pickle.dumps((function, args)))
            self._process.stdin.flush()
            return pickle.load(self._process.stdout)
        except (BrokenPipeError, EOFError) as error:
            raise RuntimeError(
                f"{self.python_path} exited with status {self._process.wait()}; its traceback is on stderr."
            ) from error

    def _start_process(self) -> subprocess.Popen:
        if not self.python_path.is_file():
            raise FileNotFoundError(
                f"--peer-python {self.python_path} does not exist. Create it with: python -m venv .venv-peers && "
                ".venv-peers/bin/pip install -r benchmarks/requirements-peers.txt"
            )
        return subprocess.Popen(
            [self.python_path, __file__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=os.environ | {"PYTHONPATH": str(REPOSITORY_DIRECTORY)},
        )


def serve_requests() -> None:
    """Reads pickled calls from stdin and writes their results to stdout, until the end of stdin."""
    warnings.simplefilter("ignore")
    with os.fdopen(os.dup(sys.stdout.fileno()), "wb") as response_stream:
        os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # library output must not corrupt the responses
        while sys.stdin.buffer.peek(1):
            function, args = pickle.load(sys.stdin.buffer)
            response_stream.write(pickle.dumps(function(*args)))
            response_stream.flush()


if __name__ == "__main__":
    serve_requests()
