"""The cores of the ranks that are timed: those that they have, and those that they are told of."""

import bisect
from collections.abc import Sequence
from dataclasses import replace

from refqd_mpi.cluster.placement import Placement
from refqd_mpi.cluster.resources import Resources
from refqd_mpi.cluster.world import has_a_core_each


def ranks_with_own_cores(nodes: Sequence[Sequence[int]], resources: Sequence[Resources]) -> int:
    """Return how many of the first ranks can run at once, each with a core to itself."""

    def is_crowded(count: int) -> bool:
        first = ([resources[rank].cores for rank in node if rank < count] for node in nodes)
        return not all(map(has_a_core_each, first))

    return bisect.bisect(range(1, len(resources) + 1), False, key=is_crowded)


def unshared(resources: Sequence[Resources], placements: Sequence[Placement]) -> list[Resources]:
    """Return resources in which each rank has one core of its own, and the GPUs it was placed on.

    So a few ranks do not spread over the cores of the idle ones, and a learner's team does not
    shrink to the real cores. A rank that plays on GPUs keeps the threads that serve them.
    """
    found, n_cores = [], 0
    for real, placed in zip(resources, placements, strict=True):
        threads = placed.threads if placed.evaluates_on_gpu else 1
        cores, n_cores = list(range(n_cores, n_cores + threads)), n_cores + threads
        gpus = [gpu for gpu in real.gpus if gpu.number in placed.gpus]
        found.append(replace(real, cores=cores, core_limit=None, gpus=gpus))
    return found
