"""How one rank ends. Only this package may choose its status, whatever users' code does."""

import contextlib
import ctypes
import mmap
import os
import sys
import time
import traceback
from collections.abc import Sequence
from pathlib import Path

from refqd_mpi.cluster.events import Event, Events
from refqd_mpi.cluster.exits import before_any_exit
from refqd_mpi.cluster.launcher import abort_launcher, launched_rank
from refqd_mpi.cluster.reports import is_from_mpi, report_exit
from refqd_mpi.cluster.signals import is_in_a_signal_handler
from refqd_mpi.common.errors import Exit
from refqd_mpi.common.files import replace_text

_UNSETTLED = -1
_TIME_FOR_THE_LAUNCHER = 5.0


class _Record(ctypes.Structure):
    _fields_ = (
        ("status", ctypes.c_int),
        ("rank", ctypes.c_int),
        ("beats", ctypes.c_uint64),
        ("timeout", ctypes.c_double),
        ("must_beat", ctypes.c_bool),
        ("is_inside_mpi", ctypes.c_bool),
        ("error_path", ctypes.c_char * 8192),
    )


class Ending:
    """What a rank's supervisor must know of it, in memory that the two share after a fork."""

    def __init__(self) -> None:
        self.record = _Record.from_buffer(mmap.mmap(-1, ctypes.sizeof(_Record)))
        self.record.status, self.record.rank = _UNSETTLED, launched_rank()
        self.process = os.getpid()
        """The id of the rank's process, to tell it from those that users' code forks."""
        self.events = Events()
        """Where `retry` learns how this rank has ended."""

    @property
    def status(self) -> Exit | None:
        """The exit status that has been settled, if any."""
        return None if self.record.status == _UNSETTLED else Exit(self.record.status)

    def settle(self, status: Exit) -> None:
        """Fix the status that the supervisor exits with, however this process then ends."""
        if self.status is None and (status != Exit.FINISHED or self.record.rank == 0):
            self.events.report(Event[status.name])
        self.record.status = status
        self.beat(timeout=0)

    def beat(self, timeout: float, must_beat: bool = False) -> None:
        """Say that this rank is alive, and will say so again within `timeout` seconds, if not 0.

        If it does not, the supervisor prints its line, and with `must_beat` later ends it.
        """
        record = self.record
        record.timeout, record.must_beat = timeout, must_beat
        record.beats += 1

    def keep_reports_in(self, path: str | None) -> None:
        """Name the file that `fail` writes its report to, or None for no file."""
        self.record.error_path = os.fsencode(path or "")

    def blame_others(self, event: Event, ranks: Sequence[int] = ()) -> None:
        """Settle on a failure that is a timeout or MPI's own, and so perhaps another's loss."""
        self.events.report(event, list(ranks))
        self.record.status = Exit.FAILED

    def outwait(self, error: BaseException) -> bool:
        """Return whether the error is MPI's own, after waiting if so.

        Such an error usually means that another rank is gone. The launcher is then about to kill
        this one, and the loss should not look like this rank's failure.
        """
        if not is_from_mpi(error):
            return False
        self.beat(self.record.timeout)
        time.sleep(_TIME_FOR_THE_LAUNCHER)
        self.blame_others(Event.CUT_OFF)
        return True

    def fail(self, report: str, status: Exit = Exit.FAILED) -> None:
        """Settle the status and print the report. The job's first failure is also kept."""
        self.settle(status)
        with contextlib.suppress(OSError, ValueError):
            sys.stdout.flush()
        with contextlib.suppress(OSError):  # Users' code may have replaced `sys.stderr`.
            os.write(2, report.encode(errors="backslashreplace"))
        path = "" if self.events.is_orphaned else os.fsdecode(self.record.error_path)
        if status == Exit.FAILED and path and not os.path.exists(path):
            with contextlib.suppress(OSError):
                replace_text(Path(path), report.encode(errors="backslashreplace").decode())

    def forbidding_exits(self) -> contextlib.AbstractContextManager[None]:
        """Enclose users' code. If it ends the process, the job fails and names their line."""
        return before_any_exit(self._notice_exit)

    def leave_if_forked(self, error: BaseException) -> None:
        """End a process that users' code has forked, before it goes on as a second rank."""
        if os.getpid() != self.process:
            if not isinstance(error, SystemExit):
                sys.excepthook(type(error), error, error.__traceback__)
            code = getattr(error, "code", 1) or 0
            sys.stdout.flush()
            os._exit(code if isinstance(code, int) else 1)

    def _notice_exit(self, call: str, status: int | None) -> None:
        if isinstance(status, Exit):  # The call is this package's own.
            self.settle(status)
        elif self.status is None and not is_in_a_signal_handler(
            traceback.walk_stack(sys._getframe())
        ):
            if self.record.is_inside_mpi:  # MPI's fatal errors end in C's exit().
                self.blame_others(Event.CUT_OFF)
            self.fail(report_exit(call, self.record.rank))
            abort_launcher()
            os._exit(Exit.FAILED)
