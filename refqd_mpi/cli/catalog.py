"""The commands, and the choices that the config files offer."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple


class Command(NamedTuple):
    summary: str
    on_all_ranks: bool
    """If so its module has `run(world, words, catalog)`, and otherwise `run(words, catalog)`."""


COMMANDS: Mapping[str, Command] = {
    "train": Command("start a run, or go on with it (the default)", True),
    "sweep": Command("many runs: sweep task=a,b seed=1,2,3 [ranks=N] [slurm=SITE.yaml]", False),
    "status": Command("where each run under a folder stands: status logs", False),
    "reeval": Command("many episodes of each elite: reeval logs episodes=N [mode=actor]", True),
    "report": Command("a table over seeds: report logs [out=table.tex]", False),
    "plot": Command("curves, maps and box plots: plot logs [format=pdf]", False),
    "render": Command("one elite's episode: render RUN [descriptor=[x,y]] [out=a.gif]", False),
    "doctor": Command("check the launcher, MPI, devices, cores and memory", True),
}

GROUPS = ("framework", "task", "emitter", "network")


class Catalog:
    def __init__(self, folder: Path | None = None) -> None:
        package = Path(__file__).resolve().parents[1]
        # A wheel has the configs inside the package, and a checkout beside it.
        installed = package / "configs"
        self.folder = folder or (installed if installed.is_dir() else package.parent / "configs")

    def choices(self, group: str) -> list[str]:
        return sorted(path.stem for path in (self.folder / group).glob("*.yaml"))

    def file_for(self, group: str, name: str) -> str | None:
        """Return the choice that `name` is, or else the template that stands for it."""
        if name in self.choices(group):
            return name
        if group != "task" or not re.fullmatch(r"[\w.:/-]+-v\d+", name):
            return None
        from refqd_mpi.tasks.gym import registry  # Imported late, for the sake of --help.

        is_atari = re.fullmatch(r"\w+-v5", name) and name not in registry(name)
        return "GAME-v5" if is_atari else "GYMNASIUM-ID"
