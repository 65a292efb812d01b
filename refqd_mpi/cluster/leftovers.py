"""Ends what is left of a launch on this host, since it may hold a run's lock."""

import contextlib
import os

import psutil

from refqd_mpi.cluster.events import FOLDER_VARIABLE, Event, Events


def end_leftovers(launch: Events) -> None:
    """Kill the launch's ranks on this host, frozen or not, and the processes that they forked."""
    started = launch.read(Event.STARTED)[Event.STARTED]
    groups = {report.facts["group"] for report in started.values()}
    for pid in psutil.pids():
        with contextlib.suppress(psutil.Error, OSError):
            if os.getpgid(pid) in groups:
                process = psutil.Process(pid)
                # The group's id may be another host's, or have been used again.
                if process.environ().get(FOLDER_VARIABLE) == str(launch.folder):
                    process.kill()
