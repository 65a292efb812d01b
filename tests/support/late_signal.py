"""Rank 1 is told to stop while rank 0 does its last work, away from MPI."""

import time

from refqd_mpi.cluster.world import World

signals = []
world = World(lambda: bool(signals))
if world.rank == 0:
    time.sleep(0.3)
else:
    signals.append("stop")
    world.watch.stop_requested()
world.leave()
