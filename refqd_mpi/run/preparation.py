"""Slow work before generation 0: it shows progress, and a signal ends it."""

import contextlib
import signal
import time
from collections.abc import Callable
from typing import Any

from refqd_mpi.algorithms.base import Algorithm
from refqd_mpi.common.timing import format_duration
from refqd_mpi.run.progress import SECONDS_BETWEEN_LINES

_CPU_SECONDS_BETWEEN_LOOKS = 0.1
_CPU_SECONDS_TO_CLEAN_UP = 1.0


class _Abandoned(BaseException):
    """Not an `Exception`, which the interrupted library might catch."""


def prepare(algorithm: Algorithm[Any], signalled: Callable[[], bool]) -> bool:
    """Return whether the algorithm's preparation came to its end."""
    with contextlib.suppress(_Abandoned), contextlib.closing(_Timer(signalled)) as timer:
        algorithm.prepare(timer.report)
        return True
    return False


class _Timer:
    """From the first report on, a timer interrupts the work, since libraries take no callback."""

    def __init__(self, signalled: Callable[[], bool]) -> None:
        self._signalled, self._doing = signalled, ""
        self._began = self._printed_at = time.monotonic()
        self._old_handler: Any = None

    def report(self, doing: str) -> None:
        is_first, self._doing = not self._doing, doing
        if is_first:
            print(doing, flush=True)
            self._old_handler = signal.signal(signal.SIGVTALRM, self._look)
            signal.setitimer(signal.ITIMER_VIRTUAL, *[_CPU_SECONDS_BETWEEN_LOOKS] * 2)

    def close(self) -> None:
        if self._doing:
            signal.setitimer(signal.ITIMER_VIRTUAL, 0)
            signal.signal(signal.SIGVTALRM, self._old_handler)

    def _look(self, *_: Any) -> None:
        if self._signalled():
            # Python drops an exception within a callback or a finaliser, so it may take another.
            signal.setitimer(signal.ITIMER_VIRTUAL, _CPU_SECONDS_TO_CLEAN_UP)
            raise _Abandoned
        if (now := time.monotonic()) - self._printed_at >= SECONDS_BETWEEN_LINES:
            self._printed_at = now
            print(f"{self._doing}: {format_duration(now - self._began)} so far", flush=True)
