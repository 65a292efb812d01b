"""Runs the parts of a benchmark on all ranks, a step at a time."""

from collections.abc import Iterator, Sequence

import jax

from refqd_mpi.bench import peers
from refqd_mpi.bench.cores import ranks_with_own_cores, unshared
from refqd_mpi.bench.cost_model import Dealing, Wire
from refqd_mpi.bench.generations import Timing, measure_generations
from refqd_mpi.bench.jobs import Job
from refqd_mpi.bench.mujoco_rollouts import measure_mujoco
from refqd_mpi.bench.results import Generation, Point, Results, Scaling
from refqd_mpi.bench.rollouts import NETWORKS, measure_rollouts
from refqd_mpi.bench.scaling import Size, conclude, measure_wire, plan_sizes
from refqd_mpi.bench.settings import BenchSettings
from refqd_mpi.cluster.devices import cpu_device, start_jax
from refqd_mpi.cluster.placement import Placement, place
from refqd_mpi.cluster.resources import Resources
from refqd_mpi.cluster.world import World
from refqd_mpi.common.team import MOST_MEMBERS
from refqd_mpi.rollout.engines import EngineName
from refqd_mpi.tasks.mujoco.task import MujocoTask

_WARMUP, _SCALING_WARMUP = 5, 2


def place_job(
    job: Job, nodes: Sequence[Sequence[int]], resources: Sequence[Resources]
) -> list[Placement]:
    """Return every rank's placement, as `train` would make it on these nodes."""
    return place(
        job.numerics["device"], nodes, resources, job.algorithm().learns, job.config.learner_ranks
    )


class Parts:
    """Runs the parts on all ranks. Each adds to rank 0's results, and yields where all may stop."""

    def __init__(
        self,
        world: World,
        resources: Sequence[Resources],
        settings: BenchSettings,
        results: Results,
    ) -> None:
        self._world, self._resources = world, resources
        self._settings, self._results = settings, results
        self._most_with_own_cores = ranks_with_own_cores(world.nodes, resources)

    def rollouts(self, jobs: Sequence[Job]) -> Iterator[None]:
        """Time each JAX task's rollouts on rank 0, for each network and engine."""
        settings, placement = self._settings, self._placements(jobs[0])[self._world.rank]
        devices, on_gpu = start_jax(placement), placement.evaluates_on_gpu
        # A CPU device of its own has no cache of programs, so that compiling is timed truly.
        device = devices.for_rollouts[0] if on_gpu else cpu_device()
        batches = settings.brax_batches if settings.peers else ()
        for job in {job.config.task: job for job in jobs}.values():
            if not (task := (config := job.config).task.compilable):
                continue
            second: EngineName = "mujoco" if isinstance(task, MujocoTask) else "xla"
            engines: Sequence[EngineName] = ("xla",) if on_gpu else ("simd", second)
            engines = engines if config.engine == "auto" else (config.engine,)
            if isinstance(task, MujocoTask):
                if self._world.rank == 0:
                    sizes = jobs[0].batch, job.numerics["chunk_size"]
                    with jax.default_device(devices.for_rollouts[0]):
                        self._results.mujoco += measure_mujoco(task, engines, *sizes, settings)
                yield
                continue
            rates = measure_rollouts(task, engines, jobs[0].batch, batches, settings.rounds)
            for _ in NETWORKS:
                if self._world.rank == 0:
                    with jax.default_device(device):
                        self._results.rollouts += next(rates)
                yield

    def generations(self, jobs: Sequence[Job]) -> Iterator[None]:
        """Time each job's whole generations, beside QDax's where it has the same job."""
        world, settings = self._world, self._settings
        for job in jobs:
            timing = Timing(
                self._placements(job)[world.rank],
                shares_cores=world.size > self._most_with_own_cores,
                warmup=settings.warmup or _WARMUP,
                rounds=settings.rounds,
                with_qdax=settings.peers and peers.qdax_has_job(job.config),
            )
            if found := measure_generations(world, job, timing):
                self._results.generations.append(found)
            yield

    def scaling(self, jobs: Sequence[Job]) -> Iterator[None]:
        """Time each job on growing numbers of ranks, and fit the cost model to those times."""
        wire = self._wire() if self._settings.predict else None
        for job in jobs:
            timed: dict[Size, Generation | None] = {}
            sizes = plan_sizes(job, self._settings, self._world.size)
            earlier = list(self._results.scaling)
            for size in dict.fromkeys(size for _, size in sizes):
                timed[size] = self._on_first_ranks(job.with_batch(size.batch), size.ranks)
                points = [
                    Point(series=s, **dict(found)) for s, z in sizes if (found := timed.get(z))
                ]
                if len(points) == len(sizes) and self._settings.predict:
                    algorithm = job.algorithm()
                    dealing = Dealing(
                        points[0].dealt_together or 1,
                        algorithm.learns == "meanwhile",
                        self._largest_team(job),
                        algorithm.workload.n_extra / job.batch,
                    )
                    self._results.scaling = [*earlier, conclude(points, dealing, wire)]
                elif points:
                    self._results.scaling = [*earlier, Scaling(job=job.name, measured=points)]
                yield

    def _largest_team(self, job: Job) -> int:
        """Return the most ranks that could share the learner, if more ranks came on like nodes."""
        if job.algorithm().learns == "never" or job.numerics["device"] != "cpu":
            return 1
        first, *others = self._world.nodes
        most = min(job.config.learner_ranks or MOST_MEMBERS, MOST_MEMBERS)
        return min(most, len(first)) if others else most

    def _wire(self) -> Wire | None:
        """Ranks that take turns on a core would time the scheduler, so they are left out."""
        with self._world.first(self._most_with_own_cores) as few:
            wire = measure_wire(few) if few else None
        self._world.broadcast()  # The others sleep here, and would poll in the next `first`.
        return wire

    def _on_first_ranks(self, job: Job, count: int) -> Generation | None:
        settings, resources = self._settings, unshared(self._resources, self._placements(job))
        with self._world.first(count) as few:
            if few is None:
                return None
            timing = Timing(
                place_job(job, few.nodes, resources[:count])[few.rank],
                shares_cores=count > self._most_with_own_cores,
                warmup=settings.warmup or _SCALING_WARMUP,
                rounds=settings.rounds,
                stops_early=not settings.whole_episodes,
                with_critical_path=job.numerics["device"] == "cpu",
            )
            return measure_generations(few, job, timing)

    def _placements(self, job: Job) -> list[Placement]:
        return place_job(job, self._world.nodes, self._resources)
