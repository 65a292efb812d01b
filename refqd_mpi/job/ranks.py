"""What the commands that run on all ranks share."""

import time
from collections.abc import Callable
from dataclasses import asdict

import jax
import psutil

from refqd_mpi.algorithms.config import Config, EmitterConfig
from refqd_mpi.cluster.events import seconds_in_earlier_launches
from refqd_mpi.cluster.resources import Resources, survey
from refqd_mpi.cluster.world import World
from refqd_mpi.common.errors import Failure, Refusal
from refqd_mpi.config.composition import Tree, validate


def survey_all(world: World) -> list[Resources]:
    """Return every rank's resources. All ranks call this together."""
    own = asdict(survey(world.rank == 0))
    return list(map(Resources.from_json, world.all_gather_json(own)))


def validate_on_this_rank(tree: Tree, trains: bool = True) -> Config:
    """Validate settings that rank 0 has accepted.

    If this rank cannot, that is a `Failure`, so that the others do not wait for it. Unless it
    `trains`, the emitter and the cells need not suit the task.
    """
    try:
        config = validate(tree)
        if trains or not isinstance(config, EmitterConfig):
            config.framework.algorithm(config)
        else:
            config.policy()
    except Refusal as refusal:
        raise Failure(str(refusal)) from None
    # A user's module may turn this on as it is imported, also after JAX has been started.
    jax.config.update("jax_enable_x64", False)
    return config


def stop_check(world: World, max_time: float | None) -> Callable[[], bool]:
    """Return what tells rank 0 that a signal has come or the time is up."""
    # The limit counts from the first launch's start, as a scheduler's does.
    spent = time.time() - psutil.Process().create_time() + seconds_in_earlier_launches()
    deadline = time.monotonic() - spent + (max_time or float("inf"))
    return lambda: world.watch.stop_requested() or time.monotonic() >= deadline
