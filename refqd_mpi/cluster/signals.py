"""Turns the signals of users and schedulers into a request to stop."""

import contextlib
import os
import signal
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from types import FrameType

from refqd_mpi.common.errors import Exit

_SIGNALS = (signal.SIGUSR1, signal.SIGTERM, signal.SIGINT)


def is_in_a_signal_handler(frames: Iterable[tuple[FrameType, int]]) -> bool:
    """Return whether one of the (frame, line) pairs is that of a handler that is installed.

    A script may well exit from one, and that is not the doing of the function that it interrupts.
    """
    handlers = {getattr(signal.getsignal(n), "__code__", None) for n in signal.valid_signals()}
    return any(frame.f_code in handlers for frame, _ in frames)


class StopSignals:
    """Notes USR1, TERM and INT. A second Ctrl-C ends the process without saving."""

    def __init__(self) -> None:
        self.numbers: set[int] = set()
        self.before_exit: Callable[[], None] = lambda: None
        """What a second Ctrl-C does first."""
        self._interrupted_at: float | None = None

    @staticmethod
    def of_a_program() -> "StopSignals":
        """Return those for a user's process, in which a second Ctrl-C is a `KeyboardInterrupt`."""
        signals = StopSignals()
        signals.before_exit = lambda: signal.default_int_handler(signal.SIGINT, None)
        return signals

    @property
    def received(self) -> bool:
        """Whether any has come."""
        return bool(self.numbers)

    def install(self, *others: signal.Signals) -> None:
        """Handle the three signals, and any `others`, in place of their present handlers."""
        for number in (*_SIGNALS, *others):
            signal.signal(number, self._handle)

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        """Handle the three signals for a while. Only the main thread can."""
        is_main = threading.current_thread() is threading.main_thread()
        before = {number: signal.signal(number, self._handle) for number in _SIGNALS if is_main}
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def _handle(self, number: int, _: FrameType | None) -> None:
        self.numbers.add(number)
        if number != signal.SIGINT:
            return
        if self._interrupted_at is None:
            self._interrupted_at = time.monotonic()
        # One Ctrl-C can arrive twice in quick succession: from the terminal and the launcher.
        elif time.monotonic() - self._interrupted_at > 1:
            signal.signal(signal.SIGINT, signal.SIG_IGN)  # A third would interrupt the next line.
            self.before_exit()
            os._exit(Exit.STOPPED)
