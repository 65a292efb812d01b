"""The time that a job would take if each rank had a core of its own: its critical path.

This is Lamport's logical clock ("Time, Clocks, and the Ordering of Events in a Distributed
System", 1978), ticking in CPU seconds.
"""

import contextlib
import math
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
        self._latest_reading = -math.inf

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Enclose the work whose critical path is wanted. All its ranks must enter."""
        self.is_running = True
        try:
            yield
        finally:
            self.is_running = False

    def now(self) -> float:
        """Return the seconds of the longest chain of work that has led here."""
        return time.process_time() + self._offset

    def catch_up(self, reading: float) -> None:
        """Take in the `reading` of another rank, from when it sent what this one has received."""
        self._latest_reading = max(self._latest_reading, reading)
        self._offset += max(0.0, reading - self.now())

    @contextlib.contextmanager
    def waiting(self) -> Iterator[None]:
        """Enclose a wait for other ranks, whose polling is no work. It may call `catch_up`."""
        before = self.now()
        yield
        self._offset = max(before, self._latest_reading) - time.process_time()
