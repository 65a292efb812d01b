"""`typ=dry`: the sizes to expect of a run, on this job's ranks."""

from collections.abc import Sequence

from refqd_mpi.cluster.resources import needs_on_node
from refqd_mpi.common.memory import format_bytes
from refqd_mpi.common.text import format_table, plural
from refqd_mpi.job.numerics import explain_engine
from refqd_mpi.job.plan import Plan


def expected_bytes(plan: Plan, nodes: Sequence[Sequence[int]]) -> dict[str, int]:
    """Return the sizes for a full archive and buffer, and episodes that reach their time limit."""
    algorithm, n_ranks = plan.run.algorithm, sum(map(len, nodes))
    forecast = algorithm.forecast(plan.run.target)
    memory = sum(need.size for need in needs_on_node(plan.memory_needs(n_ranks), nodes[0]))
    traffic = algorithm.workload.traffic(
        plan.numerics["chunk_size"], n_ranks, root_is_busy=algorithm.learns == "meanwhile"
    )
    return {
        "memory": memory + forecast.history_bytes,
        "disk": forecast.disk_bytes,
        "traffic": traffic + forecast.context_bytes if n_ranks > 1 else 0,
    }


def print_forecast(plan: Plan, nodes: Sequence[Sequence[int]]) -> None:
    """Print the networks' sizes, and the memory, disk and traffic to expect."""
    run, n_ranks = plan.run, sum(map(len, nodes))
    sizes = {name: format_bytes(size) for name, size in expected_bytes(plan, nodes).items()}
    networks = [
        (name, f"{layers.n_weights:,}", " > ".join(map(str, layers.widths)))
        for name, layers in run.algorithm.forecast(run.target).networks.items()
        if layers.n_weights
    ]
    alone = "; start this under mpirun to see a job's" if n_ranks == 1 else ""
    rows = [
        ("memory", sizes["memory"], "on rank 0's node, without GPUs' own"),
        ("disk", sizes["disk"], "with two checkpoints; a save needs room for a third"),
        ("traffic", sizes["traffic"], f"a generation{alone}"),
    ]
    print(f"dry run of {run.folder.path}: {plural(run.target, 'generation')}\n")
    print(format_table([("network", "weights", "widths"), *networks]))
    print(
        f"\nexpected on {plural(n_ranks, 'rank')}, once the archive and any buffer are full and "
        "episodes reach their time limit:"
    )
    print(format_table(rows), flush=True)
    explain_engine(run.algorithm.workload.task, plan.numerics)
