"""Turns the signals of users and schedulers into a request to stop."""

import os
import signal
import time
from collections.abc import Callable, Iterable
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
        self.received = False
        self.before_exit: Callable[[], None] = lambda: None
        """What a second Ctrl-C does first."""
        self._interrupted_at: float | None = None

    def install(self, *others: signal.Signals) -> None:
        """Handle the three signals, and any `others`, in place of their present handlers."""
        for number in (*_SIGNALS, *others):
            signal.signal(number, self._handle)

    def _handle(self, number: int, _: FrameType | None) -> None:
        self.received = True
        if number != signal.SIGINT:
            return
        if self._interrupted_at is None:
            self._interrupted_at = time.monotonic()
        # One Ctrl-C can arrive twice in quick succession: from the terminal and the launcher.
        elif time.monotonic() - self._interrupted_at > 1:
            signal.signal(signal.SIGINT, signal.SIG_IGN)  # A third would interrupt the next line.
            self.before_exit()
            os._exit(Exit.STOPPED)
