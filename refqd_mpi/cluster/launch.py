"""One start of a launcher, watched from outside."""

import contextlib
import os
import signal
import subprocess
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import psutil

from refqd_mpi.cluster.events import (
    ELAPSED_VARIABLE,
    FOLDER_VARIABLE,
    PROBE,
    Event,
    Events,
    Reports,
)
from refqd_mpi.cluster.hosts import Hosts
from refqd_mpi.cluster.launcher import LAUNCHERS
from refqd_mpi.cluster.leftovers import end_leftovers
from refqd_mpi.common.errors import Refusal
from refqd_mpi.common.paths import start_folder

_FATAL = (Event.FAILED, Event.REFUSED, Event.KILLED, Event.TIMED_OUT, Event.CUT_OFF)
_SIGNALS = (Event.ASKED_TO_STOP, Event.SIGNALLED)
_TICK, _BETWEEN_LOOKS, _TIME_TO_END = 0.1, 1.0, 3.0
_PROBES_AT_ONCE = 32


class Launch:
    """A running command, whose ranks report their events to a folder.

    It has a session of its own, since Open MPI's launcher answers a Ctrl-C by killing its ranks.
    """

    def __init__(self, command: Sequence[str], folder: Path, elapsed: float = 0.0) -> None:
        self.events = Events(folder)
        self._began = time.monotonic()
        variables = {FOLDER_VARIABLE: str(folder), ELAPSED_VARIABLE: f"{elapsed:.1f}"}
        output = subprocess.DEVNULL if self.events.is_probe else None
        if self.events.is_probe:  # SLURM may still count the old step's cores as taken.
            variables["SLURM_OVERLAP"] = "1"
        try:
            self._process = psutil.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
                cwd=start_folder(),
                env=os.environ | variables,
            )
        except OSError as error:
            raise Refusal(f"cannot start {command[0]}: {error.strerror}") from None

    def wait(self, should_stop: Callable[[], bool], patience: float) -> tuple[Reports, int]:
        """Return the ranks' reports and the launcher's status, once the job is over.

        A request to stop goes on as USR1, which every launcher forwards. A launcher may wait for
        ever for a node that is gone, so it gets `patience` seconds after a rank's fatal event.
        """
        looked, deadline = 0.0, float("inf")
        while (status := self._status_within(_TICK)) is None:
            if (now := time.monotonic()) < looked + _BETWEEN_LOOKS:
                continue
            looked = now
            if should_stop() and not self._has_reported(*_SIGNALS):  # Some may be starting.
                self._signal(signal.SIGUSR1)
            if should_stop() and self._has_reported(Event.STOPPED):  # All is saved by now.
                deadline = min(deadline, now + _TIME_TO_END)
            if self._has_reported(*_FATAL):
                deadline = min(deadline, now + patience)
            if now > deadline:
                reports = self.events.read()  # Without the signals that now follow.
                self.end()
                return reports, 1
        return self.events.read(), status

    def is_over(self, patience: float) -> bool:
        """Return whether the launcher has exited, or has had that many seconds to."""
        return self._process.poll() is not None or time.monotonic() > self._began + patience

    def end(self) -> None:
        """End the launcher, and what is left of the job on this host."""
        if self._process.poll() is None:
            family = [self._process, *self._descendants()]
            self._signal(signal.SIGTERM)  # It may yet tell the other nodes.
            self._status_within(_TIME_TO_END)
            for process in family:
                with contextlib.suppress(psutil.Error):
                    process.kill()
            self._status_within(_TIME_TO_END)
        end_leftovers(self.events)

    def _has_reported(self, *events: Event) -> bool:
        return any(self.events.read(*events).values())

    def _status_within(self, seconds: float) -> int | None:
        deadline = time.monotonic() + seconds
        while (status := self._process.poll()) is None and time.monotonic() < deadline:
            time.sleep(_TICK / 2)
        return None if status is None else int(status)

    def _descendants(self) -> list[psutil.Process]:
        with contextlib.suppress(psutil.Error):
            return list(self._process.children(recursive=True))
        return []

    def _signal(self, number: int) -> None:
        """A shell script, as Intel's mpirun is, would die and leave the ranks unwarned."""
        with contextlib.suppress(psutil.Error):
            target: psutil.Process = self._process
            if Path(target.exe()).name in ("sh", "bash", "dash", "ksh", "zsh"):
                inner = (
                    p for p in self._descendants() if p.name().startswith((*LAUNCHERS, "srun"))
                )
                target = next(inner, target)
            target.send_signal(number)


def probe(
    hosts: Hosts,
    names: Sequence[str],
    ended: Path,
    should_stop: Callable[[], bool],
    patience: float,
) -> dict[str, str]:
    """Return those of the named hosts that answer, each with the name that it gives itself.

    The job's own command is started on each host alone. There it only ends the leftovers of the
    launch whose folder is `ended`, and reports.
    """
    waiting, answers = list(enumerate(names)), {}
    running: dict[str, Launch] = {}
    try:
        while (waiting or running) and not should_stop():
            while waiting and len(running) < _PROBES_AT_ONCE:
                index, name = waiting.pop()
                (folder := ended / f"{PROBE}{index}").mkdir()
                running[name] = Launch(hosts.command([name], 1, folder), folder)
            time.sleep(_TICK)
            for name in [name for name, launch in running.items() if launch.is_over(patience)]:
                (launch := running.pop(name)).end()
                for report in launch.events.read(Event.STARTED)[Event.STARTED].values():
                    answers[name] = report.facts["host"]
    finally:
        for launch in running.values():
            launch.end()
    return answers
