"""Which devices and how many threads each rank gets."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from refqd_mpi.cluster.gpus import deal_gpus, gpu_obstacle
from refqd_mpi.cluster.resources import Resources, usable_memory
from refqd_mpi.common.cuda_driver import Gpu
from refqd_mpi.common.errors import Refusal
from refqd_mpi.common.run_settings import DeviceChoice
from refqd_mpi.common.team import MOST_MEMBERS, Learning

_RANKS_BEAT_THREADS = 4
"""Threads take turns in the interpreter, so this many ranks are better than any number of them."""


@dataclass(frozen=True)
class Placement:
    """One rank's share of its node."""

    threads: int
    gpus: list[int]
    """By their numbers among those that the rank sees."""
    evaluates_on_gpu: bool
    """Whether rollouts use the GPUs. If not, a GPU is for the learner and gradient mutation."""
    learner_threads: int = 1
    team: Sequence[int] = (0,)
    """The ranks that may share the learner."""
    team_is_fixed: bool = False
    """Whether they all do, even where fewer would be as fast."""
    gpu_memory: int = 0
    """The bytes of its first GPU that are free for it to keep things in."""

    def describe(self) -> str:
        """Return this rank's devices and threads, as the start-up table shows them."""
        cpu = f"cpu, {self.threads} thread{'s' * (self.threads > 1)}"
        gpus = f"gpu {','.join(map(str, self.gpus))}"
        if self.gpus:
            return gpus if self.evaluates_on_gpu else f"{cpu}; learner on {gpus}"
        if self.team[1:]:
            return f"{cpu}; learner on {'up to ' * (not self.team_is_fixed)}{len(self.team)} ranks"
        if self.learner_threads > self.threads:
            return f"{cpu}; learner on up to {self.learner_threads}"
        return cpu


def place(
    choice: DeviceChoice,
    nodes: Sequence[Sequence[int]],
    resources: Sequence[Resources],
    learns: Learning = "never",
    learner_ranks: int | None = None,
) -> list[Placement]:
    """Return every rank's placement.

    Ranks of a node that were granted the same GPUs deal them out in turn: a rank gets
    several if there are more GPUs than ranks, and shares one if there are fewer.
    Ranks share the cores that they are bound to equally. A learner on CPUs gets a team of
    `learner_ranks` ranks of rank 0's node. By default its members are the ranks there that have a
    core each, or threads of rank 0 if that has many more cores.
    """
    placements = {}
    for ranks in nodes:
        users = Counter(core for rank in ranks for core in resources[rank].cores)
        dealt = _gpus_of(choice, ranks, resources)
        sharers = Counter(gpu.uuid for gpus in dealt.values() for gpu in gpus)
        for rank in ranks:
            found, gpus = resources[rank], dealt.get(rank, [])
            memory = usable_memory(gpus[0]) // sharers[gpus[0].uuid] if gpus else 0
            share = int(sum(1 / users[core] for core in found.cores) + 1e-9)
            threads = max(1, min(share, found.core_limit or share))
            numbers = [gpu.number for gpu in gpus]
            placements[rank] = Placement(threads, numbers, choice == "gpu", gpu_memory=memory)
    if learns != "never" and choice == "cpu":
        threads = _learner_threads(nodes[0], resources, placements, learns)
        team = _with_own_cores(nodes[0], resources)
        if learner_ranks:
            team = list(nodes[0][:learner_ranks])
        elif learns == "meanwhile" and len(team) < len(nodes[0]):
            team = [0]  # The ranks that play would take the members' cores.
        elif len(team) < min(threads, _RANKS_BEAT_THREADS):
            team = [0]
        for rank in nodes[0]:
            placements[rank] = replace(
                placements[rank], team=team[:MOST_MEMBERS], team_is_fixed=bool(learner_ranks)
            )
        if not (team[1:] or learner_ranks):
            placements[0] = replace(placements[0], learner_threads=threads)
    return [placements[rank] for rank in sorted(placements)]


def _learner_threads(
    node: Sequence[int],
    resources: Sequence[Resources],
    placements: Mapping[int, Placement],
    learns: Learning,
) -> int:
    """Return the cores that rank 0 may take for itself. Between evaluations the others sleep."""
    root, cores = resources[0], set(resources[0].cores)
    neighbours = [rank for rank in node[1:] if cores & set(resources[rank].cores)]
    granted = min(len(cores), (root.core_limit or len(cores)) * (1 + len(neighbours)))
    busy = sum(placements[rank].threads for rank in neighbours) if learns == "meanwhile" else 0
    return max(1, min(granted - busy, MOST_MEMBERS))


def _with_own_cores(node: Sequence[int], resources: Sequence[Resources]) -> list[int]:
    """Return ranks that can all run at once."""
    taken: dict[int, int] = {}
    for rank in node:
        if free := set(resources[rank].cores) - taken.keys():
            taken[min(free)] = rank
    return list(taken.values())


def _gpus_of(
    choice: DeviceChoice, node: Sequence[int], resources: Sequence[Resources]
) -> dict[int, list[Gpu]]:
    """Return the GPUs of those ranks of a node that get any, or raise a `Refusal`."""
    users = [rank for rank in node if choice == "gpu" or (choice == "learner_gpu" and rank == 0)]
    for rank in users:
        if obstacle := gpu_obstacle(rank, resources[rank]):
            raise Refusal(f"device={choice}, but {obstacle}. Or use device=cpu")
    dealt = deal_gpus(users, resources)
    return dealt if choice == "gpu" else {rank: gpus[:1] for rank, gpus in dealt.items()}
