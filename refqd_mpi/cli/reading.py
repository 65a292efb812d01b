"""What the commands that read saved runs share."""

import importlib
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from refqd_mpi.analysis.frameworks import Analysis
from refqd_mpi.analysis.groups import Group, group_runs
from refqd_mpi.analysis.saved import SavedRun, find_runs
from refqd_mpi.cli.catalog import Catalog
from refqd_mpi.cli.config import Tree, compose, framework_class, validate
from refqd_mpi.cli.edits import check_edits
from refqd_mpi.cli.words import Own, own_settings, split_words
from refqd_mpi.common.errors import Refusal, nearest
from refqd_mpi.common.files import replacing


def places_and_settings(
    words: Sequence[str], model: type[Own], catalog: Catalog
) -> tuple[list[Path], Own]:
    """Tell folders from `key=value`. A sweep's folders have = in their names too."""
    names = list(model.model_fields)
    given = [word for word in words if "=" in word and word.partition("=")[0] in names]
    places = [Path(os.path.expanduser(word)) for word in words if word not in given]
    for place in places:
        key, equals, _ = str(place).partition("=")
        if equals and "/" not in key and not os.path.exists(place):
            guess = nearest(key, names)
            hint = f"Did you mean {guess}?" if guess else f"This command has {', '.join(names)}"
            raise Refusal(f"unknown setting {key!r}. {hint}")
    if not places:
        raise Refusal("name a run's folder, or one that holds runs, such as logs")
    return places, own_settings(split_words(given, catalog), model)


def tree_of(run: SavedRun, catalog: Catalog) -> Tree:
    assert run.config  # Reading it refuses a damaged or newer file.
    tree = compose([f"config={run.path / 'cfg.yaml'}"], catalog)
    check_edits(validate(tree), run.runtime["numerics"]["versions"], run.path, tolerated=True)
    return tree


def groups_by_framework(
    places: Sequence[Path], catalog: Catalog
) -> tuple[Path, list[tuple[Analysis, list[Group]]]]:
    """Return the folder that holds the runs, and each framework's analysis and groups."""
    root, runs = find_runs(places)
    found: dict[Analysis, list[Group]] = {}
    for group in group_runs(runs):
        found.setdefault(analysis_of(group.runs[0], catalog), []).append(group)
    if not found:
        raise Refusal(f"no run under {root} has saved a result yet")
    return root, list(found.items())


def analysis_of(run: SavedRun, catalog: Catalog) -> Any:
    """Return the module that is the `Analysis` of the run's framework."""
    name = run.config["framework.name"]
    if name not in catalog.choices("framework"):
        raise Refusal(f"{run.path / 'cfg.yaml'} has the unknown framework {name!r}")
    return importlib.import_module(framework_class(name, catalog).analysis)


def write_output(path: Path, data: bytes) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path) as file:
            file.write(data)
    except OSError as error:
        raise Refusal(f"cannot write {path}: {error.strerror}; choose another out") from None
