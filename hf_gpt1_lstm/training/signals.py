"""Deferring SIGINT and SIGTERM until the run can write a checkpoint."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager


class _Cancelled(KeyboardInterrupt):
    """Raised by the signal handler inside `run_cancellable`."""


class SignalHandler:
    def __init__(self) -> None:
        self.is_stop_requested = False
        self._has_received_sigint = self._is_cancellable = False

    @contextmanager
    def defer_signals(self) -> Iterator[None]:
        # Python allows only the main thread to install handlers.
        signums = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
        previous_handlers = {signum: signal.signal(signum, self._handle_signal) for signum in signums}
        try:
            yield
        finally:
            for signum, handler in previous_handlers.items():
                signal.signal(signum, handler)

    def run_cancellable[Result](self, function: Callable[[], Result]) -> Result | None:
        """Return None if a signal cancels `function`, which must have no side effects."""
        try:
            try:
                self._is_cancellable = True
                return None if self.is_stop_requested else function()
            finally:
                self._is_cancellable = False
        except _Cancelled:
            return None

    def _handle_signal(self, signum: int, _: object) -> None:
        # Only a second SIGINT exits without a checkpoint: `accelerate launch` follows the first with a SIGTERM.
        if signum == signal.SIGINT and self._has_received_sigint:
            raise KeyboardInterrupt
        self._has_received_sigint |= signum == signal.SIGINT
        self.is_stop_requested = True
        if self._is_cancellable:
            self._is_cancellable = False
            raise _Cancelled
