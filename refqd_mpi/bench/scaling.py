"""Which sizes of a job to time, and what follows from their times."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import asdict
from typing import NamedTuple

import numpy as np

from refqd_mpi.bench.cost_model import CostModel, Dealing, Wire
from refqd_mpi.bench.jobs import Job
from refqd_mpi.bench.results import Point, Scaling, Series
from refqd_mpi.bench.rollouts import seconds_of
from refqd_mpi.bench.settings import BenchSettings
from refqd_mpi.cluster.world import World

_MOST_RANKS = 1024
_PROBE_BYTES, _PROBES = 1 << 23, 9


class Size(NamedTuple):
    """A number of ranks, and the children that they evaluate in a generation."""

    ranks: int
    batch: int


def doublings(most: int) -> list[int]:
    """Return 1, 2, 4 and so on, ending with `most`."""
    return sorted({most, *(1 << power for power in range(most.bit_length()))})


def sizes_to_time(counts: Sequence[int], batch: int, other: int) -> list[tuple[Series, Size]]:
    """Return the sizes that the model needs, each with its series, given rising rank counts.

    An `other` batch on one rank tells the fixed costs from those of a child. The last size is
    larger than all that the model is fitted to, so that it is a real check.
    """
    return [
        *(("strong", Size(ranks, batch)) for ranks in counts),
        *(("weak", Size(ranks, ranks * batch)) for ranks in counts),
        ("calibration", Size(1, other)),
        ("held out", Size(counts[-1], math.ceil(1.5 * max(counts[-1] * batch, other)))),
    ]


def plan_sizes(job: Job, settings: BenchSettings, n_ranks: int) -> list[tuple[Series, Size]]:
    """Return the sizes of a job that the settings ask for."""
    counts = sorted({1, *settings.ranks}) if settings.ranks else doublings(n_ranks)
    batch, small = job.batch, job.numerics["chunk_size"]
    if not settings.predict:
        return [("strong", Size(ranks, batch)) for ranks in counts]
    other = small if batch >= 2 * small and job.takes_batch(small) else 2 * batch
    return sizes_to_time(counts, batch, other)


def measure_wire(world: World) -> Wire | None:
    """Measure latency and bandwidth on all ranks together. Only rank 0's answer counts."""
    if world.size == 1:
        return None
    share = np.zeros(_PROBE_BYTES // (world.size - 1) * (world.rank != 0), np.uint8)
    rounds = [
        (seconds_of(lambda: world.gather_uneven(share)), seconds_of(world.barrier))
        for _ in range(_PROBES)
    ]
    gather, barrier = map(statistics.median, zip(*rounds, strict=True))
    return Wire(barrier / math.ceil(math.log2(world.size)), _PROBE_BYTES / gather)


def conclude(points: Sequence[Point], dealing: Dealing, wire: Wire | None) -> Scaling:
    """Fit the cost model to the points that are not held out, and predict larger jobs."""
    fitted = {(p.ranks, p.batch): p for p in points if p.series != "held out"}
    model, batch = CostModel.fit(list(fitted.values()), dealing, wire), points[0].batch
    counts = doublings(max(_MOST_RANKS, points[-1].ranks))
    predicted = [
        *(model.predict("strong", ranks, batch) for ranks in counts),
        *(model.predict("weak", ranks, ranks * batch) for ranks in counts),
        *(model.predict(p.series, p.ranks, p.batch) for p in points if p.series == "held out"),
    ]
    return Scaling(
        job=points[0].job, measured=list(points), model=asdict(model), predicted=predicted
    )
