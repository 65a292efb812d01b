"""The table of commands. Each is the module of this package that has its name."""

from collections.abc import Mapping
from typing import NamedTuple


class Command(NamedTuple):
    """What `--help` says of a command, and how it is started."""

    summary: str
    on_all_ranks: bool
    """If so its module has `run(world, words, catalog)`, and otherwise `run(words, catalog)`."""
    usage: str = ""
    """The words that follow its name."""
    page: str = "settings"
    """The manual's page on it."""
    settings: str = ""
    """The import path of its own settings' class, below the package."""
    more: str = ""
    """What else it takes."""
    needs_mpi: bool = True
    """If not, and it runs on all ranks, one process can run it without an MPI library."""
    needs_jax: bool = True
    """If not, it stays small, and prints its notes itself."""


_ANOTHER_TASK = (
    "task=NAME or task.* plays an archive on another task of the same shapes, or with other "
    "settings, such as task.strength.NAME=0 for a broken actuator (docs/reuse.md)."
)

COMMANDS: Mapping[str, Command] = {
    "train": Command("start a run, or go on with it (the default)", True),
    "sweep": Command(
        "many runs: sweep task=a,b seed=1,2,3 [ranks=N] [slurm=SITE.yaml]",
        False,
        usage="[key=value[,value...] ...]",
        page="cluster",
        settings="cli.sweep_settings:SweepSettings",
        more="It also takes a run's settings, and makes one run for each combination of their "
        "values. A setting that only some emitters, tasks or networks have applies to those.",
    ),
    "retry": Command(
        "restart after a lost rank or node: retry [restarts=3] -- mpirun ...",
        False,
        usage="[key=value ...] -- COMMAND",
        page="cluster",
        settings="run.retry:RetrySettings",
        needs_jax=False,
    ),
    "status": Command(
        "where each run under a folder stands: status logs",
        False,
        usage="[FOLDER]",
        page="cluster",
        more="It has no settings. The default folder is logs.",
    ),
    "reeval": Command(
        "many episodes of each elite: reeval logs episodes=N [mode=actor]",
        True,
        usage="FOLDER... [key=value ...]",
        page="results",
        settings="analysis.settings.reeval:StudySettings",
        more=_ANOTHER_TASK,
        needs_mpi=False,
    ),
    "report": Command(
        "a table over seeds: report logs [out=table.tex]",
        False,
        usage="FOLDER... [key=value ...]",
        page="results",
        settings="analysis.settings.report:ReportSettings",
    ),
    "plot": Command(
        "curves, maps and box plots: plot logs [format=pdf]",
        False,
        usage="FOLDER... [key=value ...]",
        page="results",
        settings="analysis.settings.plot:PlotSettings",
    ),
    "render": Command(
        "one elite's episode: render RUN [descriptor=[x,y]] [out=a.gif]",
        False,
        usage="RUN [key=value ...]",
        page="results",
        settings="analysis.settings.render:RenderSettings",
        more=_ANOTHER_TASK,
    ),
    "leaderboard": Command(
        "the methods at equal CPU time: leaderboard task=a,b cpu_time=2m",
        False,
        usage="[key=value ...], or FOLDER to show a finished one",
        page="leaderboard",
        settings="leaderboard.settings:LeaderboardSettings",
        more="task, emitter and seed take values with commas between them. engine, chunk_size, "
        "overlap and dotted settings go to the runs.",
    ),
    "bench": Command(
        "speed: bench [rollouts] [generations] [scaling] [json=FILE]",
        True,
        usage="[rollouts] [generations] [scaling] [key=value ...]",
        page="bench",
        settings="bench.settings:BenchSettings",
        more="json=FILE saves the figures, for plot. A run's settings describe the jobs, and "
        "values with commas between them give several.",
    ),
    "doctor": Command(
        "check the launcher, MPI, devices, cores and memory",
        True,
        usage="[key=value ...]",
        page="cluster",
        more="It takes a run's settings, and checks for that run. Given task, emitter, network or "
        "config, it also tries those with random genotypes.",
    ),
}
