"""Waiting for other ranks without spinning or hanging, and ending all ranks when one fails."""

import contextlib
import faulthandler
import os
import socket
import sys
import time
import traceback
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any, NoReturn

import numpy as np

from refqd_mpi.common.errors import Exit, Failure

DEFAULT_TIMEOUT = 1800.0
_FAILED, _STOP = 1, 2
_SHORTEST_NAP, _LONGEST_NAP = 1e-4, 5e-3
_EAGER = 2e-4  # Most answers come sooner than the shortest nap would end.
_BULK_TESTS = 50  # MPICH moves only a little of a large message per test.


@contextlib.contextmanager
def exit_if_stuck(seconds: float) -> Iterator[None]:
    """Enclose a call that Python cannot interrupt. If it lasts, print where and exit with 1."""
    faulthandler.dump_traceback_later(seconds, exit=True, file=2)
    try:
        yield
    finally:
        faulthandler.cancel_dump_traceback_later()


class Watch:
    """A side channel on which workers tell rank 0 of a failure or of a request to stop."""

    def __init__(
        self, mpi: ModuleType, channel: Any, signalled: Callable[[], bool], timeout: float
    ) -> None:
        self.timeout = timeout
        """The longest that this rank waits for the others, in seconds."""
        self.keep_report: Callable[[str], None] = lambda _: None
        """Gets the report of a failure, just before all ranks are ended."""
        self._mpi = mpi
        self._channel = channel  # All other traffic is on duplicates of it.
        self._rank, self._size = channel.rank, channel.size  # MPI may be gone when they are needed.
        self._signalled = signalled
        self._stops = 0  # The requests that a worker has sent, or that rank 0 has read.
        self._is_closed = False

    def wait(self, *requests: Any, bulk: bool = False) -> None:
        """Wait for MPI requests, napping for a tenth of the time waited so far.

        `bulk` is for transfers that are known to be under way, and works harder between naps.
        """
        pending, tests = list(requests), range(_BULK_TESTS if bulk else 2)
        self.wait_until(lambda: any(self._mpi.Request.Testall(pending) for _ in tests))

    def wait_until(self, is_done: Callable[[], bool], sleeps_itself: bool = False) -> None:
        waited, last = 0.0, time.monotonic()
        while not is_done():
            self._exchange_news()
            if waited > self.timeout:
                raise Failure(
                    f"no answer from the other ranks for {self.timeout:g} s: one is frozen or "
                    "gone. If a step really takes this long, raise timeout"
                )
            if waited < _EAGER:
                os.sched_yield()
            elif not sleeps_itself:
                time.sleep(min(max(waited / 10, _SHORTEST_NAP), _LONGEST_NAP))
            now = time.monotonic()
            waited, last = waited + min(now - last, 1.0), now  # A suspended job is no frozen rank.

    @contextlib.contextmanager
    def blocking(self, comm: Any) -> Iterator[None]:
        """Enclose a blocking collective: sleep until all have come, and exit if it hangs."""
        if comm.size == 1:
            yield
            return
        self.wait(comm.Ibarrier())
        with exit_if_stuck(self.timeout):
            yield

    def stop_requested(self) -> bool:
        """On rank 0, return whether any rank has had a signal to stop."""
        self._exchange_news()
        return self._signalled() or self._stops > 0

    def close(self, comm: Any) -> None:
        """With all ranks of `comm`, leave no request unread: MPICH fails to end if one is."""
        self._is_closed = True
        own, sent = np.array([self._stops * (self._rank != 0)]), np.array([0])
        self.wait(comm.Iallreduce(own, sent))
        self.wait_until(lambda: self._rank != 0 or self._stops == sent[0])

    def fail(self, error: BaseException) -> NoReturn:
        """End every rank, with one report of `error` however many ranks have met it."""
        rank = self._rank
        where = f"rank {rank} on {socket.gethostname()}"
        if isinstance(error, Failure):
            report = f"error: {where}: {error}\n"
        else:
            report = f"error: {where} failed:\n{''.join(traceback.format_exception(error))}"
        if rank != 0:
            # Rank 0 prints the first report it gets. If it is too busy, workers take turns.
            request = self._channel.Isend(report.encode(errors="replace"), 0, _FAILED)
            deadline = time.monotonic() + 3 + 0.6 * ((rank - 1) % 8)
            while time.monotonic() < deadline:
                request.Test()
                time.sleep(0.01)
        self._abort(report)

    def _exchange_news(self) -> None:
        if self._rank != 0:
            if self._signalled() and not (self._stops or self._is_closed):
                self._stops += 1
                self._channel.Isend(b"", 0, _STOP).Free()
            return
        status = self._mpi.Status()
        while self._channel.Iprobe(status=status):
            message = bytearray(status.Get_count())
            self._channel.Recv(message, status.source, status.tag)
            if status.tag == _FAILED:
                self._abort(message.decode())
            self._stops += 1

    def _abort(self, report: str) -> NoReturn:
        with contextlib.suppress(OSError):
            sys.stdout.flush()
        with contextlib.suppress(OSError):
            print(report, end="", file=sys.stderr, flush=True)
        with contextlib.suppress(OSError):
            self.keep_report(report)
        if self._size > 1:
            time.sleep(0.2)  # The launcher drops output that it has not yet passed on.
            os.dup2(os.open(os.devnull, os.O_WRONLY), 2)  # MPI's own notice adds nothing.
            self._channel.Abort(Exit.FAILED)
        sys.exit(Exit.FAILED)
