"""What the ranks of one launch tell `retry`, as small files in a folder that it has made.

A launcher's exit status does not say why a job ended, and a lost node says nothing at all. So each
rank reports its start and any ending that it lives to see, and a loss shows as an ending that no
rank accounts for.
"""

import contextlib
import json
import os
import socket
from enum import StrEnum, auto
from pathlib import Path
from typing import Any, NamedTuple

from refqd_mpi.cluster.launcher import (
    has_lost_launcher,
    launched_rank,
    launched_size,
    launcher_kind,
)

# Open MPI passes on to other nodes only the variables that begin with OMPI_.
FOLDER_VARIABLE = "OMPI_REFQD_MPI_EVENTS"
ELAPSED_VARIABLE = "OMPI_REFQD_MPI_ELAPSED"
PROBE = "probe-"
"""How the name of a probe's folder begins. It lies in the folder of the launch that has ended."""


class Event(StrEnum):
    """What a rank may report. Only its latest report of each kind is kept."""

    STARTED = auto()
    CLAIMED = auto()
    """It has become the writer of these run folders."""
    SIGNALLED = auto()
    """It got TERM or HUP, which launchers also send to the survivors of a loss."""
    ASKED_TO_STOP = auto()
    """It got USR1 or INT, which only a user or a scheduler sends."""
    BUSY = auto()
    """It is alive, and has been away from MPI for long. This is repeated while it holds."""
    FROZEN = auto()
    """The system does not run it. This is repeated too."""
    FINISHED = auto()
    STOPPED = auto()
    REFUSED = auto()
    FAILED = auto()
    KILLED = auto()
    TIMED_OUT = auto()
    """It waited in vain for these ranks."""
    CUT_OFF = auto()
    """MPI itself raised an error, crashed or hung, as it may when another rank is gone."""


class Report(NamedTuple):
    """One rank's report of an event."""

    time: float
    """By the file system's clock."""
    facts: Any


Reports = dict[Event, dict[int, Report]]
"""The reports of every kind of event, by rank."""


class Events:
    """The folder of one launch. Without a folder, nobody is listening and nothing is written."""

    def __init__(self, folder: Path | None = None) -> None:
        self.folder = folder
        self._rank = launched_rank()

    @classmethod
    def of_this_launch(cls) -> "Events":
        """Return the folder that `retry` gave this process, if it started it."""
        folder = os.environ.get(FOLDER_VARIABLE)
        return cls(Path(folder) if folder else None)

    @property
    def is_probe(self) -> bool:
        """Whether this launch is only to show that its host answers."""
        return self.folder is not None and self.folder.name.startswith(PROBE)

    @property
    def is_orphaned(self) -> bool:
        """Whether `retry` is listening, and the launcher's process on this node has died."""
        return self.folder is not None and has_lost_launcher()

    def sign_in(self) -> None:
        """Report this rank's start, and where it runs."""
        if self.folder is None:
            return
        with contextlib.suppress(OSError):  # A script may run several commands in one launch.
            self._path(Event.FINISHED).unlink()
        kind = launcher_kind()
        # Under other launchers this variable is inherited from the job's first node.
        host = os.environ.get("SLURMD_NODENAME") if kind == "srun" else None
        facts = {"host": host or socket.gethostname(), "launcher": kind, "group": os.getpgrp()}
        self.report(Event.STARTED, facts | {"size": 1 if self.is_probe else launched_size()})

    def report(self, event: Event, facts: Any = None) -> None:
        """Report an event with its JSON facts. What befalls an orphan is only a consequence."""
        if self.folder is None or self.is_orphaned:
            return
        partial = self.folder / f".{self._rank}-{os.getpid()}"
        try:
            partial.write_text(json.dumps(facts))
            partial.replace(self._path(event))
        except OSError:  # Its silence would now pass for a loss, so it withdraws its start.
            with contextlib.suppress(OSError):
                self._path(Event.STARTED).unlink()

    def report_claim(self, run_folder: Path) -> None:
        """Report that this rank has become a run folder's writer."""
        self.report(Event.CLAIMED, [*self.claims(), os.path.realpath(run_folder)])

    def claims(self) -> list[str]:
        """Return the run folders that this launch has written to, in that order."""
        reports = self.read(Event.CLAIMED)[Event.CLAIMED].values()
        return [path for report in reports for path in report.facts]

    def continues(self, run_folder: Path) -> bool:
        """Return whether the same `retry` has already worked on this run folder."""
        launches = self.folder.parent.iterdir() if self.folder and self.folder.exists() else ()
        return any(os.path.realpath(run_folder) in Events(path).claims() for path in launches)

    def read(self, *events: Event) -> Reports:
        """Return the reports of these events, or of all if none is named."""
        reports: Reports = {event: {} for event in events or Event}
        for path in self.folder.glob("[0-9]*.*") if self.folder else ():
            with contextlib.suppress(OSError, ValueError):
                if (event := Event(path.suffix[1:])) in reports:
                    facts = json.loads(path.read_bytes())
                    reports[event][int(path.stem)] = Report(path.stat().st_mtime, facts)
        return reports

    def _path(self, event: Event) -> Path:
        assert self.folder is not None
        return self.folder / f"{self._rank}.{event}"


def seconds_in_earlier_launches() -> float:
    """Return how long `retry` had been at work when it started this launch."""
    return float(os.environ.get(ELAPSED_VARIABLE) or 0)
