"""The time that a job would take if each rank had a core of its own: its critical path.

This is Lamport's logical clock ("Time, Clocks, and the Ordering of Events in a Distributed
System", 1978), ticking in CPU seconds.
"""

import contextlib
import time
from collections.abc import Iterator


class PathClock:
    """Counts this rank's CPU time without its waits, and jumps ahead to a rank that it waited for.

    Attributes:
        is_running: whether ranks send their readings along. All ranks must agree on it.
    """

    def __init__(self) -> None:
        self.is_running = False
        self._offset = 0.0

    def now(self) -> float:
        """Return the seconds of the longest chain of work that has led here."""
        return time.process_time() + self._offset

    def catch_up(self, reading: float) -> None:
        """Take in the `reading` of another rank, from when it sent what this one has received."""
        self._offset += max(0.0, reading - self.now())

    @contextlib.contextmanager
    def waiting(self) -> Iterator[None]:
        """Enclose a wait for other ranks, whose polling is no work."""
        before = self.now()
        yield
        self._offset = before - time.process_time()
