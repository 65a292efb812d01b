"""The commands, and the choices that the config files offer."""

from collections.abc import Mapping
from pathlib import Path

COMMANDS: Mapping[str, str] = {
    "train": "start a run, or go on with it (the default)",
}
"""Each is a module of this package with `run(world, words, catalog)`."""

GROUPS = ("framework", "task", "emitter", "network")


class Catalog:
    def __init__(self, folder: Path | None = None) -> None:
        package = Path(__file__).resolve().parents[1]
        # A wheel has the configs inside the package, and a checkout beside it.
        installed = package / "configs"
        self.folder = folder or (installed if installed.is_dir() else package.parent / "configs")

    def choices(self, group: str) -> list[str]:
        return sorted(path.stem for path in (self.folder / group).glob("*.yaml"))
