"""Ends a benchmark soon after a signal, even in the middle of a compilation that takes minutes.

Python runs a signal's handler only once the main thread is back from such a call. But it writes
the signal's number to its wake-up socket at once, and another thread can read that.
"""

import contextlib
import os
import signal
import socket
import threading
from collections.abc import Callable, Iterator

from refqd_mpi.cluster.launcher import abort_launcher
from refqd_mpi.cluster.world import World
from refqd_mpi.common.errors import Exit

_PATIENCE = 3.0
"""The seconds in which the ranks may still stop by themselves, between two timings."""


@contextlib.contextmanager
def ended_by_signals(world: World, last_words: Callable[[], None]) -> Iterator[None]:
    """Enclose work that need not be saved. If it outlasts a signal, end the job with status 75.

    Args:
        last_words: what rank 0 then does first, in another thread.
    """
    reader, writer = socket.socketpair()
    writer.setblocking(False)
    has_ended, was_signalled = threading.Event(), world.watch.stop_requested()

    def hears_a_stop() -> bool:
        stop = signal.getsignal(signal.SIGTERM)
        return any(signal.getsignal(got[0]) == stop for got in iter(lambda: reader.recv(1), b""))

    def watch() -> None:
        patience = _PATIENCE if world.rank == 0 else 2 * _PATIENCE  # Rank 0 should speak first.
        if (was_signalled or hears_a_stop()) and not has_ended.wait(patience):
            try:
                if world.rank == 0:
                    last_words()
            finally:
                world.watch.ending.settle(Exit.STOPPED)
                abort_launcher(Exit.STOPPED)
                os._exit(Exit.STOPPED)

    before = signal.set_wakeup_fd(writer.fileno(), warn_on_full_buffer=False)
    # A signal to a process that users' code has forked is not meant for the benchmark.
    os.register_at_fork(after_in_child=lambda: signal.set_wakeup_fd(-1))
    thread = threading.Thread(target=watch, daemon=True)
    thread.start()
    with reader, writer:
        try:
            yield
        finally:
            has_ended.set()
            signal.set_wakeup_fd(before)
            writer.shutdown(socket.SHUT_WR)
            thread.join()
