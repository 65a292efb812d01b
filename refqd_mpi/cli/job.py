"""What the commands that run on all ranks share."""

import time
from collections.abc import Callable
from dataclasses import asdict

import psutil

from refqd_mpi.cluster.resources import Resources, survey
from refqd_mpi.cluster.world import World


def survey_all(world: World) -> list[Resources]:
    return [Resources(**found) for found in world.all_gather_json(asdict(survey()))]


def stop_check(world: World, max_time: float | None) -> Callable[[], bool]:
    """Return what tells rank 0 that a signal has come or the time is up."""
    # The limit counts from the process's start, as a scheduler's does.
    spent = time.time() - psutil.Process().create_time()
    deadline = time.monotonic() - spent + (max_time or float("inf"))
    return lambda: world.watch.stop_requested() or time.monotonic() >= deadline
