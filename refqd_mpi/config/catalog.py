"""The frameworks, tasks, emitters and networks that a command line can choose from."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from refqd_mpi.common.errors import Refusal
from refqd_mpi.common.kwargs import Kwargs
from refqd_mpi.common.paths import anchored
from refqd_mpi.common.source import Source
from refqd_mpi.common.user_code import is_import_path
from refqd_mpi.definitions import BraxTask, FunctionTask, GymTask, JaxTask, MujocoTask
from refqd_mpi.emitter_definitions import Emitter, Mixture, StatefulEmitter
from refqd_mpi.network_definitions import Network

GROUPS = ("framework", "task", "emitter", "network")
DEFINITIONS = {
    "task": (FunctionTask, JaxTask, BraxTask, GymTask, MujocoTask),
    "emitter": (Emitter, StatefulEmitter, Mixture),
    "network": (Network,),
}
_RECORDED = {" (recorded)": "own/Recorded", " (recorded fronts)": "own/RecordedFronts"}
"""The templates for a loop outside the package, by how its name ends."""


class Choice(NamedTuple):
    """A part as the user chose it, in its proper spelling."""

    name: str
    file: str
    """The config file of that name, or else the template for parts of its kind."""
    model: str | None = None
    """The absolute path of an MJCF file."""


class Catalog:
    """A folder of config files, and the names of the `commands`, for hints on a misspelt word."""

    def __init__(self, folder: Path | None = None, commands: Iterable[str] = ()) -> None:
        self.commands = tuple(commands)
        package = Path(__file__).resolve().parents[1]
        # A wheel has the configs inside the package, and a checkout beside it.
        installed = package / "configs"
        self.folder = folder or (installed if installed.is_dir() else package.parent / "configs")

    def choices(self, group: str) -> list[str]:
        """Return the names of a group's config files, without the templates."""
        return sorted(path.stem for path in (self.folder / group).glob("*.yaml"))

    def find(self, group: str, name: str, kwargs: Kwargs | None = None) -> Choice | None:
        """Return the part that `name` means, in any letter case and with - for _, or None."""
        if spelt := spelling(name, self.choices(group)):
            return Choice(spelt, spelt)
        if group == "task" and is_model_file(name):
            # Many models are called scene.xml, so their folder is part of the name.
            parts = [part for part in Path(name).parts if part not in ("/", "..", "~")]
            return Choice("/".join(parts[-2:]), "own/MJCF", str(anchored(name)))
        if group == "emitter" and (template := recorded_template(name)):
            return Choice(name, template)
        if group in DEFINITIONS and is_import_path(name):
            kinds = DEFINITIONS[group]
            found = Source(name, kwargs or Kwargs()).find(*kinds)
            return Choice(name, next(f"own/{k.__name__}" for k in kinds if isinstance(found, k)))
        if group != "task" or not re.fullmatch(r"[\w.:/-]+[-_][vV]\d+", name):
            return None
        # Imported late, for the sake of --help.
        from refqd_mpi.tasks.atari import game_names
        from refqd_mpi.tasks.gym import registry

        module, colon, env_id = name.rpartition(":")
        spelt = spelling(env_id, registry(name))
        if not spelt and re.fullmatch(r"\w+[-_][vV]5", name):
            return Choice(spelling(name, game_names()) or name, "GAME-v5")
        return Choice(module + colon + (spelt or env_id), "GYMNASIUM-ID")


def recorded_name(method: str, has_fronts: bool) -> str:
    """Return the emitter's name in a run that is recorded from an outside loop."""
    name = f"{method}{list(_RECORDED)[has_fronts]}"
    if not (isinstance(method, str) and recorded_template(name)):
        raise Refusal(f"a method's name should be one line without / or :, and is {method!r}")
    return name


def recorded_template(name: str) -> str | None:
    """Return the config file of an emitter that stands for an outside loop, or else None."""
    is_plain = name.isprintable() and not re.search(r"^ |[/:]", name)
    return next((file for end, file in _RECORDED.items() if is_plain and name.endswith(end)), None)


def is_model_file(name: str) -> bool:
    """Return whether a task's name is the path of a file for MuJoCo."""
    return name.lower().endswith((".xml", ".mjcf", ".urdf"))


def spelling(name: str, known: Iterable[str]) -> str | None:
    """Return the known name that differs at most in letter case, and in - for _."""
    matches = [k for k in known if k.lower().replace("_", "-") == name.lower().replace("_", "-")]
    return name if name in matches else next(iter(matches), None)
