"""A job that meets one mishap in each launch.

`MISHAPS` lists them, as in `1 killed,0 raises`. As a program, this is the real entry point around
a command that does nothing else, and starts without JAX.
"""

import ctypes
import json
import os
import signal
import sys
import threading
import time
import types
from pathlib import Path

import numpy as np
import psutil

import refqd_mpi
from refqd_mpi.cli import main
from refqd_mpi.cluster.events import Events
from refqd_mpi.cluster.launcher import launched_rank
from refqd_mpi.common.errors import Refusal

SETTINGS = [
    "task=tests.support.losses:task",
    "framework.grid_shape=[6]",
    "emitter.env_batch_size=12",
    "chunk_size=2",
    "checkpoint_generations=2",
]


def _raise(error):
    raise error


def _launcher():
    return psutil.Process().parent().parent()


def _hang():
    Path(f"hanging-{launched_rank()}").write_text(str(os.getpid()))
    time.sleep(999)


def _fork_and_die():
    """The fork holds whatever lock the rank holds."""
    if os.fork() == 0:
        os.closerange(0, 3)
        _hang()
    signal.raise_signal(signal.SIGKILL)


MISHAPS = {
    "killed": lambda: signal.raise_signal(signal.SIGKILL),
    "killed with its supervisor": lambda: os.killpg(0, signal.SIGKILL),
    "killed after a fork": _fork_and_die,
    "loses its daemon": lambda: _launcher().kill() or _hang(),
    "frozen": lambda: signal.raise_signal(signal.SIGSTOP),
    "frozen with its supervisor": lambda: os.killpg(0, signal.SIGSTOP),
    "hangs": _hang,
    "raises": lambda: 1 / 0,
    "refuses": lambda: _raise(Refusal("not this")),
    "exits": lambda: ctypes.CDLL(None)._exit(0),
    "crashes": lambda: ctypes.string_at(0),
}


def launch_number():
    folder = Events.of_this_launch().folder
    return int(folder.name) if folder else 0


def mishap():
    """Return what is to befall this rank in this launch, if anything."""
    planned = dict(enumerate(os.environ.get("MISHAPS", "").split(","), start=1))
    rank, _, name = planned.get(launch_number(), "").partition(" ")
    return name if rank == str(launched_rank()) else None


def function(x):
    """Each launch gets 4 generations further in the folder `WATCHED` before its mishap."""
    metrics = Path().glob(f"{os.environ['WATCHED']}/metrics.csv") if mishap() else ()
    if any(path.read_text().count("\n") > 4 * launch_number() for path in metrics):
        MISHAPS[mishap()]()
    time.sleep(0.002 * bool(launch_number()))  # So that every rank gets some of the work.
    return x.sum(), x[:1]


task = refqd_mpi.FunctionTask(function=function, size=3, descriptor_bounds=[(0, 1)])


def losses_of(folder):
    """Return each loss's cause, and the ranks before and after it."""
    losses = json.loads(Path(folder, "restarts.json").read_text())["losses"]
    return [(loss["cause"], loss["ranks"], loss["restarted_on"]) for loss in losses]


def _run(world, words, catalog):
    if world.rank == 0:
        Events.of_this_launch().report_claim(Path())
        print(f"launch on {' '.join(world.watch.hosts)}", flush=True)
    pids = world.all_gather_json(os.getpid())
    world.watch.timeout = float(words[0])
    if mishap() in ("misuses MPI", "meets an MPI error as rank 0 dies"):
        if "dies" in mishap():
            threading.Timer(0.5, os.kill, (int(pids[0]), signal.SIGKILL)).start()
        world.exchange([(world.size, np.zeros(1))], [])
    elif mishap():
        MISHAPS[mishap()]()
    world.barrier()
    return 0


if __name__ == "__main__":
    main._load = lambda _: types.SimpleNamespace(run=_run)
    sys.exit(main.main())
