"""Handling termination signals as Ctrl-C is handled, so that a job scheduler's SIGTERM loses no work."""

import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

_SIGNALS = [number for number in signal.Signals if number.name in ("SIGINT", "SIGTERM", "SIGHUP")]


class TerminationRequest(KeyboardInterrupt):
    """A ``KeyboardInterrupt``, since that is what Optuna and joblib clean up after."""

    def __init__(self, signal_number: int) -> None:
        super().__init__(signal_number)
        self.signal_number = signal_number


def raise_on_termination() -> AbstractContextManager[None]:
    """Raise ``TerminationRequest`` for the signals that would otherwise end the process at once."""
    return _replace_handlers(_raise_termination_request, lambda handler: handler is signal.SIG_DFL)


@contextmanager
def defer_termination() -> Iterator[None]:
    """Deliver termination signals only after the block."""
    received_signals: list[int] = []
    with _replace_handlers(lambda number, _frame: received_signals.append(number), callable):
        yield
    if received_signals:
        signal.raise_signal(received_signals[0])


def _raise_termination_request(signal_number: int, _frame: Any) -> None:
    # A scheduler may signal both the process and its group. The repeat must not interrupt the cleanup.
    if not isinstance(sys.exception(), KeyboardInterrupt):
        raise TerminationRequest(signal_number)


@contextmanager
def _replace_handlers(handler: Callable[[int, Any], None], is_replaceable: Callable[[Any], bool]) -> Iterator[None]:
    with ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():  # no other thread may set handlers
            for number in _SIGNALS:
                if is_replaceable(signal.getsignal(number)):
                    stack.callback(signal.signal, number, signal.signal(number, handler))
        yield
