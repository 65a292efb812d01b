"""Rank 1 is told to stop while rank 0 does its last work, away from MPI."""

import time

from refqd_mpi.cluster.world import World

world = World(lambda: True)
if world.rank == 0:
    time.sleep(0.3)
else:
    world.watch.stop_requested()
world.leave()
