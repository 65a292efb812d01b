"""Waiting for other ranks without spinning or hanging, and ending all ranks when one fails."""

import contextlib
import faulthandler
import os
import sys
import time
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any, NoReturn

import numpy as np

from refqd_mpi.cluster.clock import PathClock
from refqd_mpi.cluster.ending import Ending
from refqd_mpi.cluster.events import Event
from refqd_mpi.cluster.reports import list_ranks, report_error
from refqd_mpi.common.errors import Exit, Refusal
from refqd_mpi.common.run_settings import DEFAULT_TIMEOUT

_FAILED, _REFUSED, _STOP, _TIMED_OUT, _ROLL_CALL, _PRESENT = range(1, 7)
_SHORTEST_NAP, _LONGEST_NAP = 1e-4, 5e-3
_EAGER = 2e-4  # Most answers come sooner than the shortest nap would end.
_BULK_TESTS = 50  # MPICH moves only a little of a large message per test.
_TIME_TO_ANSWER = 3.0


@contextlib.contextmanager
def exit_if_stuck(seconds: float) -> Iterator[None]:
    """Enclose a call that Python cannot interrupt. If it lasts, print where and exit with 1."""
    faulthandler.dump_traceback_later(seconds, exit=True, file=2)
    try:
        yield
    finally:
        faulthandler.cancel_dump_traceback_later()


class Watch:
    """A side channel on which workers tell rank 0 of a failure or of a request to stop.

    After a timeout rank 0 calls the roll on it. A rank that waits answers, and a frozen one cannot.
    """

    def __init__(
        self,
        mpi: ModuleType,
        channel: Any,
        signalled: Callable[[], bool],
        timeout: float,
        ending: Ending,
    ) -> None:
        self.ending, self.clock = ending, PathClock()
        self.hosts = ["an unknown host"] * channel.size
        """Each rank's, once the ranks have met."""
        self.has_own_core = False
        """If so, its polling takes time from no other rank, and its naps are shorter."""
        self._mpi = mpi
        self._channel = channel  # All other traffic is on duplicates of it.
        self._rank, self._size = channel.rank, channel.size  # MPI may be gone when they are needed.
        self._signalled = signalled
        self._stops = 0  # The requests that a worker has sent, or that rank 0 has read.
        self._is_closed = self._was_called = False
        ending.record.rank = self._rank
        self.timeout = timeout

    @property
    def timeout(self) -> float:
        """The longest that this rank waits for the others, in seconds."""
        return self._timeout

    @timeout.setter
    def timeout(self, seconds: float) -> None:
        """Change the timeout, and tell the supervisor of it."""
        self._timeout = seconds
        self._beat()

    def wait(self, *requests: Any, bulk: bool = False) -> None:
        """Wait for MPI requests, napping for a small part of the time waited so far.

        `bulk` is for transfers that are known to be under way, and works harder between naps.
        """
        pending, tests = list(requests), range(_BULK_TESTS if bulk else 2)
        self.wait_until(lambda: any(self._mpi.Request.Testall(pending) for _ in tests))

    def wait_until(self, is_done: Callable[[], bool], sleeps_itself: bool = False) -> None:
        """Poll `is_done`, napping unless it `sleeps_itself`, and end the job after the timeout."""
        self._beat()
        if not is_done():
            with self.clock.waiting():
                self._poll(is_done, sleeps_itself)

    def _poll(self, is_done: Callable[[], bool], sleeps_itself: bool) -> None:
        waited, last = 0.0, time.monotonic()
        while not is_done():
            self._exchange_news()
            if waited > _LONGEST_NAP:  # No earlier, to keep short waits short.
                self._answer_roll_call()
            if waited > self.timeout:
                self._time_out()
            if waited < _EAGER:
                os.sched_yield()
            elif not sleeps_itself:
                nap = waited / (200 if self.has_own_core else 10)
                time.sleep(min(max(nap, _SHORTEST_NAP), _LONGEST_NAP))
            now = time.monotonic()
            waited, last = waited + min(now - last, 1.0), now  # A suspended job is no frozen rank.

    @contextlib.contextmanager
    def blocking(self, comm: Any) -> Iterator[None]:
        """Enclose a blocking collective: sleep until all have come, and exit if it hangs."""
        if comm.size == 1:
            yield
            return
        self.wait(comm.Ibarrier())
        with self.spinning():
            yield

    @contextlib.contextmanager
    def spinning(self) -> Iterator[None]:
        """Enclose a blocking call that all its ranks have come to, and exit if it hangs."""
        self.ending.record.is_inside_mpi = True
        try:
            with self.clock.waiting(), exit_if_stuck(self.timeout):
                yield
        finally:
            self.ending.record.is_inside_mpi = False

    def stop_requested(self) -> bool:
        """On rank 0, return whether any rank has had a signal to stop."""
        self._exchange_news()
        return self._signalled() or self._stops > 0

    def close(self, comm: Any) -> None:
        """With all ranks of `comm`, leave no request unread: MPICH fails to end if one is."""
        self._is_closed = True
        local, sent = np.array([self._stops * (self._rank != 0)]), np.array([0])
        self.wait(comm.Iallreduce(local, sent))
        self.wait_until(lambda: self._rank != 0 or self._stops == sent[0])

    def fail(self, error: BaseException) -> NoReturn:
        """End every rank, with one report of `error` however many ranks have met it."""
        self.ending.leave_if_forked(error)
        report, is_refusal = report_error(error, self._rank), isinstance(error, Refusal)
        if self.ending.outwait(error):
            self._abort(report)
        # At once, since the launcher may end this rank while it waits for rank 0.
        self.ending.events.report(Event.REFUSED if is_refusal else Event.FAILED)
        if self._rank != 0:
            self._leave_to_root(report, _REFUSED if is_refusal else _FAILED)
        self._abort(report, Exit.REFUSED if is_refusal else Exit.FAILED)

    def _beat(self) -> None:
        # If all ranks freeze, none times out. But by default they may all be slow together.
        self.ending.beat(self.timeout, self._size > 1 and self.timeout != DEFAULT_TIMEOUT)

    def _exchange_news(self) -> None:
        self._beat()
        if self._rank != 0:
            if self._signalled() and not (self._stops or self._is_closed):
                self._stops += 1
                self._channel.Isend(b"", 0, _STOP).Free()
            return
        for _, tag in self._read_news():
            if tag == _TIMED_OUT:
                self._time_out()
            self._stops += 1

    def _read_news(self) -> Iterator[tuple[int, int]]:
        """On rank 0, yield the sender and tag of each message, unless one ends the job."""
        status = self._mpi.Status()
        while self._channel.Iprobe(status=status):
            message = bytearray(status.Get_count())
            self._channel.Recv(message, status.source, status.tag)
            if status.tag in (_FAILED, _REFUSED):
                self._abort(
                    message.decode(), Exit.FAILED if status.tag == _FAILED else Exit.REFUSED
                )
            yield status.source, status.tag

    def _leave_to_root(self, text: str, tag: int) -> None:
        """Ask rank 0 to end the job. If it is too busy, the workers return one after another."""
        request = self._channel.Isend(text.encode(errors="replace"), 0, tag)
        start, patience = time.monotonic(), _TIME_TO_ANSWER + 0.6 * ((self._rank - 1) % 8)
        while time.monotonic() < start + patience + 2 * _TIME_TO_ANSWER * self._was_called:
            request.Test()
            self._beat()
            self._answer_roll_call()
            time.sleep(0.01)

    def _answer_roll_call(self) -> None:
        if self._rank != 0 and self._channel.Iprobe(0, _ROLL_CALL):
            self._channel.Recv(bytearray(), 0, _ROLL_CALL)
            self._channel.Isend(b"", 0, _PRESENT).Free()
            self._was_called = True

    def _call_the_roll(self) -> list[int]:
        """On rank 0, return the ranks that do not answer."""
        silent = set(range(1, self._size))
        for rank in silent:
            self._channel.Isend(b"", rank, _ROLL_CALL).Free()
        deadline = time.monotonic() + _TIME_TO_ANSWER
        while silent and time.monotonic() < deadline:
            silent -= {rank for rank, tag in self._read_news() if tag == _PRESENT}
            self._beat()
            time.sleep(0.01)
        return sorted(silent)

    def _time_out(self) -> NoReturn:
        if self._rank != 0:
            self._leave_to_root("", _TIMED_OUT)
        frozen = self._call_the_roll() if self._rank == 0 else [0]
        self.ending.blame_others(Event.TIMED_OUT, frozen)
        names = list_ranks({rank: self.hosts[rank] for rank in frozen})
        cause = f"{names} {'is' if len(frozen) == 1 else 'are'} frozen or gone"
        self._abort(
            f"error: no answer from the other ranks for {self.timeout:g} s: "
            f"{cause if frozen else 'all are alive, so one was slow'}. "
            "If a step really takes this long, raise timeout\n"
        )

    def _abort(self, report: str, status: Exit = Exit.FAILED) -> NoReturn:
        self.ending.fail(report, status)
        if self._size > 1:
            time.sleep(0.2)  # The launcher drops output that it has not yet passed on.
            os.dup2(os.open(os.devnull, os.O_WRONLY), 2)  # MPI's own notice adds nothing.
            self._channel.Abort(status)
        sys.exit(status)
