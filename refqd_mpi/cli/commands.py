"""The table of commands. Each is the module of this package that has its name."""

from collections.abc import Mapping
from typing import NamedTuple


class Command(NamedTuple):
    """What `--help` says of a command, and how it is started."""

    summary: str
    on_all_ranks: bool
    """If so its module has `run(world, words, catalog)`, and otherwise `run(words, catalog)`."""
    needs_mpi: bool = True
    """If not, and it runs on all ranks, one process can run it without an MPI library."""
    needs_jax: bool = True
    """If not, it stays small, and prints its notes itself."""


COMMANDS: Mapping[str, Command] = {
    "train": Command("start a run, or go on with it (the default)", True),
    "sweep": Command("many runs: sweep task=a,b seed=1,2,3 [ranks=N] [slurm=SITE.yaml]", False),
    "retry": Command(
        "restart after a lost rank or node: retry [restarts=3] -- mpirun ...",
        False,
        needs_jax=False,
    ),
    "status": Command("where each run under a folder stands: status logs", False),
    "reeval": Command(
        "many episodes of each elite: reeval logs episodes=N [mode=actor]", True, needs_mpi=False
    ),
    "report": Command("a table over seeds: report logs [out=table.tex]", False),
    "plot": Command("curves, maps and box plots: plot logs [format=pdf]", False),
    "render": Command("one elite's episode: render RUN [descriptor=[x,y]] [out=a.gif]", False),
    "leaderboard": Command(
        "the methods at equal CPU time: leaderboard task=a,b cpu_time=2m", False
    ),
    "bench": Command("speed: bench [rollouts] [generations] [scaling] [json=FILE]", True),
    "doctor": Command("check the launcher, MPI, devices, cores and memory", True),
}
