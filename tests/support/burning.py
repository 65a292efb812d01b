"""Five ranks on one core burn known CPU times. Each prints its clock after every kind of call."""

import json
import os
import time

import numpy as np
from numpy.testing import assert_equal

from refqd_mpi.cluster import group
from refqd_mpi.cluster.world import World

TICK = 0.05


def burn(ticks):
    end = time.process_time() + ticks * TICK
    while time.process_time() < end:
        pass


def readings(world):
    """Yield a name after each call. tests/bench/test_critical_path.py works out the clocks."""
    rank, nothing = world.rank, np.zeros(1)
    burn([2, 0, 3, 0, 0][rank])
    world.broadcast(b"go")
    yield "broadcast"
    burn([0, 1, 0, 2, 1][rank])
    time.sleep(6 * TICK * (rank == 1))
    world.gather(nothing)
    yield "gather"
    burn([0, 1, 0, 0, 2][rank])
    world.node.barrier()
    yield "barrier"
    for sender, receiver in ((3, 2), (2, 1)):
        burn(rank == sender)
        sends, receives = [(receiver, nothing)], [(sender, np.zeros(1))]
        world.exchange(sends * (rank == sender), receives * (rank == receiver))
    yield "exchange"
    burn([1, 1, 0, 0, 0][rank])
    world.all_gather(nothing)
    yield "all_gather"
    burn([0, 0, 1, 0, 0][rank])
    group.GATHERED_BYTES = 1000  # Many blocking calls, in each of which ranks spin for their turn.
    parts = [np.arange(n, dtype=np.int32) + n for n in (300, 0, 1, 1700, 499)]
    assert_equal(world.gather_uneven(parts[rank]), parts if rank == 0 else [])
    yield "gather_uneven"


if __name__ == "__main__":
    world = World(timeout=100)
    try:
        if hasattr(os, "sched_setaffinity"):
            os.sched_setaffinity(0, world.decide(lambda: [min(os.sched_getaffinity(0))]))
        with (clock := world.watch.clock).running():
            world.barrier()
            start = clock.now()
            ticks = {name: (clock.now() - start) / TICK for name in readings(world)}
        of_ranks = world.all_gather_json(ticks)
        if world.rank == 0:
            print(json.dumps({name: [found[name] for found in of_ranks] for name in ticks}))
        world.leave()
    except Exception as error:
        world.watch.fail(error)
