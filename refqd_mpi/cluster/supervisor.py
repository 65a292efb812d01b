"""A small parent process for each rank, which outlives whatever users' code does to it.

A process cannot soundly report its own crash, nor stop a C library from calling `_exit(0)`.
Its parent can do both, and it is the parent's status that a shell or a launcher sees.
"""

import contextlib
import ctypes
import faulthandler
import os
import signal
import sys
import time
from typing import NoReturn

import psutil

from refqd_mpi.cluster.ending import Ending
from refqd_mpi.cluster.events import Event, Events
from refqd_mpi.cluster.launcher import abort_launcher
from refqd_mpi.cluster.reports import at_line, crashed_in_mpi, name_of, report_crash
from refqd_mpi.common.errors import Exit


def _signals(names: str) -> frozenset[signal.Signals]:
    return frozenset(signal.Signals[f"SIG{name}"] for name in names.split())


_FORWARDED = _signals("HUP INT QUIT TERM USR1 USR2 ALRM XCPU")
_CRASHES = _signals("SEGV BUS ILL FPE ABRT TRAP SYS ALRM")
_STOPS = {
    **dict.fromkeys(_signals("INT USR1"), Event.ASKED_TO_STOP),
    **dict.fromkeys(_signals("HUP TERM"), Event.SIGNALLED),
}
_DUMP_STACKS = signal.SIGURG  # It is ignored by default, so it can never kill.
_PR_SET_PDEATHSIG, _MFD_CLOEXEC, _SI_KERNEL = 1, 1, 0x80
_TICK = 0.5
_PATIENCE_AT_THE_END = 30.0
_TIME_FOR_A_ROLL_CALL = 5.0
_REPORTS_PER_TIMEOUT = 20


class Supervisor:
    """Forks a parent that watches this rank. Until `start` is called, the rank is unsupervised."""

    def __init__(self) -> None:
        self.ending = Ending()
        self._dumps: int | None = None
        self._read = 0
        self._reported_at = 0.0

    def start(self, events: Events) -> None:
        """Fork, before any thread or MPI exists, and return in the child only."""
        if sys.platform != "linux":
            return
        libc, parent = ctypes.CDLL(None), os.getpid()
        self._dumps = libc.memfd_create(b"stacks", _MFD_CLOEXEC)  # Conda's `os` lacks this.
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, {*_FORWARDED, signal.SIGCHLD})
        self.ending.events = events
        events.sign_in()
        if child := os.fork():
            self._end(self._wait_for(child))
        libc.prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        if os.getppid() != parent:  # It was killed before that took hold.
            signal.raise_signal(signal.SIGKILL)
        self.ending.process = os.getpid()
        self.catch_crashes()
        faulthandler.register(_DUMP_STACKS, self._dumps)
        os.register_at_fork(after_in_child=faulthandler.disable)
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    def catch_crashes(self) -> None:
        """Have a crash leave its Python stacks. MPI puts in handlers of its own as it starts."""
        if self._dumps is not None:
            faulthandler.disable()
            faulthandler.enable(self._dumps)

    def _wait_for(self, child: int) -> int:
        """Pass on signals and watch the child's beats. Return its exit code, or minus a signal."""
        record, has_told = self.ending.record, False
        beats, silence, last = 0, 0.0, time.monotonic()
        while not (ended := os.waitpid(child, os.WNOHANG))[0]:
            got = signal.sigtimedwait({*_FORWARDED, signal.SIGCHLD}, _TICK)
            if got and got.si_signo in _FORWARDED and not _is_from_the_keyboard(got):
                if got.si_signo in _STOPS:
                    self.ending.events.report(_STOPS[signal.Signals(got.si_signo)])
                os.kill(child, got.si_signo)
            if self.ending.events.is_orphaned:  # It would keep the next launch out of the folder.
                os.kill(child, signal.SIGKILL)
            now = time.monotonic()
            silence, last = silence + min(now - last, 1.0), now  # A suspended job is not frozen.
            if record.beats != beats:
                beats, silence = record.beats, 0.0
            elif self.ending.status is not None:
                if silence > _PATIENCE_AT_THE_END or (got and got.si_signo in _FORWARDED):
                    os.kill(child, signal.SIGKILL)  # A thread of the user's keeps it from ending.
            elif 0 < record.timeout < silence and not has_told:
                has_told, line = True, self._line_of(child)
                _say(f"note: {self._name} has been busy for {record.timeout:g} s{line}")
            elif record.must_beat and silence > 2 * record.timeout + _TIME_FOR_A_ROLL_CALL:
                line = self._line_of(child)
                self.ending.blame_others(Event.TIMED_OUT)
                self._fail(
                    f"error: {self._name} is frozen{line}. If a step really takes this long, "
                    "raise timeout\n"
                )
            self._report_silence(child, silence)
        return os.waitstatus_to_exitcode(ended[1])

    def _report_silence(self, child: int, silence: float) -> None:
        """Tell `retry` whether a silent rank is at work, which a roll call cannot find out."""
        record, events, now = self.ending.record, self.ending.events, time.monotonic()
        period = max(record.timeout / _REPORTS_PER_TIMEOUT, _TICK)
        if events.folder and record.timeout and min(silence, now - self._reported_at) >= period:
            self._reported_at, lasts = now, 2 * period + _TIME_FOR_A_ROLL_CALL / 2
            if psutil.Process(child).status() == psutil.STATUS_STOPPED:
                events.report(Event.FROZEN, lasts)
            elif not record.is_inside_mpi:
                events.report(Event.BUSY, lasts)

    def _end(self, code: int) -> NoReturn:
        if (status := self.ending.status) is not None:
            os._exit(status)
        dump = self._new_dump()
        was_stuck = code == Exit.FAILED and self.ending.record.is_inside_mpi
        if was_stuck or (-code in _CRASHES and crashed_in_mpi(dump)):
            self.ending.blame_others(Event.CUT_OFF)
            time.sleep(2 * _TICK)  # If another rank was killed, its supervisor must get to say so.
        if code >= 0:
            self._fail(
                f"error: {self._name} exited with status {code} before its work was done"
                f"{at_line(dump)}\n"
            )
        if -code in _CRASHES:
            self._fail(report_crash(-code, dump, self.ending.record.rank))
        # A kill is no fault of the run's, so it leaves no error.txt and looks like a kill.
        if -code == signal.SIGKILL:
            time.sleep(0.2)  # A scheduler that kills the job is about to kill this process too.
            self.ending.events.report(Event.KILLED)
            _say(f"error: {self._name} was killed, perhaps for lack of memory")
        else:
            self.ending.events.report(_STOPS.get(signal.Signals(-code), Event.FAILED))
            signal.signal(-code, signal.SIG_DFL)
            signal.pthread_sigmask(signal.SIG_UNBLOCK, {-code})
        signal.raise_signal(-code)
        os._exit(128 - code)  # The first process of a container cannot be signalled to death.

    def _fail(self, report: str) -> NoReturn:
        self.ending.fail(report)
        abort_launcher()
        os._exit(Exit.FAILED)

    @property
    def _name(self) -> str:
        return name_of(self.ending.record.rank)

    def _line_of(self, child: int) -> str:
        os.kill(child, _DUMP_STACKS)
        time.sleep(_TICK)
        return at_line(self._new_dump())

    def _new_dump(self) -> str:
        assert self._dumps is not None
        dump = os.pread(self._dumps, 1 << 20, self._read)
        self._read += len(dump)
        return dump.decode(errors="replace")


def _is_from_the_keyboard(got: signal.struct_siginfo) -> bool:
    """The terminal has then signalled the child too."""
    return got.si_code == _SI_KERNEL and got.si_signo in (signal.SIGINT, signal.SIGQUIT)


def _say(line: str) -> None:
    with contextlib.suppress(OSError):
        print(line, file=sys.stderr, flush=True)
