"""What the commands that read saved runs share."""

import importlib
import logging
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from refqd_mpi.analysis.frameworks import Analysis
from refqd_mpi.analysis.groups import Group, group_runs
from refqd_mpi.analysis.saved import SavedRun, find_runs
from refqd_mpi.common.errors import Refusal, nearest
from refqd_mpi.common.files import replacing
from refqd_mpi.common.paths import anchored
from refqd_mpi.config.catalog import Catalog, recorded_template
from refqd_mpi.config.composition import Tree, compose, emitter_class, framework_class, validate
from refqd_mpi.config.edits import check_edits, check_fingerprint
from refqd_mpi.config.words import CommandSettings, command_settings, split_words
from refqd_mpi.tasks.base import Task
from refqd_mpi.tasks.identity import Fingerprint, differ

log = logging.getLogger(__name__)


def places_and_settings(
    words: Sequence[str], model: type[CommandSettings], catalog: Catalog
) -> tuple[list[Path], CommandSettings]:
    """Tell folders from `key=value`. A sweep's folders have = in their names too."""
    names = list(model.model_fields)
    given = [word for word in words if "=" in word and word.partition("=")[0] in names]
    typed = [word for word in words if word not in given]
    places = list(map(anchored, typed))
    for word, place in zip(typed, places, strict=True):
        key, equals, _ = word.partition("=")
        if equals and "/" not in key and not os.path.exists(place):
            guess = nearest(key, names)
            hint = f"Did you mean {guess}?" if guess else f"This command has {', '.join(names)}"
            raise Refusal(f"unknown setting {key!r}. {hint}")
    if not places:
        raise Refusal("name a run's folder, or one that holds runs, such as logs")
    return places, command_settings(split_words(given, catalog), model)


def without_task(words: Sequence[str]) -> tuple[list[str], list[str]]:
    """Return the other words, and those that set `task` or `task.*` and are no folder's name."""
    of_task = [
        word
        for word in words
        if re.match(r"\+*task(\.[^=]*)?=", word) and not os.path.isdir(anchored(word))
    ]
    return [word for word in words if word not in of_task], of_task


def tree_of(run: SavedRun, catalog: Catalog) -> Tree:
    """Return a run's saved settings as a tree, with a note if users' code has been edited."""
    assert run.config  # Reading it refuses a damaged or newer file.
    tree = compose([f"config={run.path / 'cfg.yaml'}"], catalog)
    check_edits(validate(tree), run.runtime["numerics"]["versions"], run.path, tolerated=True)
    return tree


def task_has_changed(run: SavedRun, task: Task, now: Fingerprint | None) -> bool:
    """Return whether a user's task is known to compute something else, and say so."""
    then = run.runtime["numerics"].get("fingerprint")
    if then:
        check_fingerprint(task, then, now, run.path, tolerated=True)
    return bool(differ(then, now))


def groups_by_framework(
    places: Sequence[Path], catalog: Catalog
) -> tuple[Path, list[tuple[Analysis, list[Group]]]]:
    """Return the folder that holds the runs, and each framework's analysis and groups."""
    root, runs = find_runs(places)
    for run in runs:
        if run.config and run.generation is None:
            log.warning("%s has saved nothing yet", run.name)
    found = by_framework([run for run in runs if run.generation is not None], catalog)
    if not found:
        raise Refusal(f"no run under {root} has saved a result yet")
    return root, [
        (analysis, group_runs(its_runs, analysis.TASK_SETTINGS, analysis.TASK_ARRAYS, catalog))
        for analysis, its_runs in found.items()
    ]


def by_framework(runs: Sequence[SavedRun], catalog: Catalog) -> dict[Analysis, list[SavedRun]]:
    """Group the runs by the analysis of their framework."""
    found: dict[Analysis, list[SavedRun]] = {}
    for run in runs:
        found.setdefault(analysis_of(run, catalog), []).append(run)
    return found


def analysis_of(run: SavedRun, catalog: Catalog) -> Any:
    """Return the module that is the `Analysis` of the run's emitter, or else of its framework."""
    name, emitter = run.config["framework.name"], run.config.get("emitter.name")
    if name not in catalog.choices("framework"):
        raise Refusal(f"{run.path / 'cfg.yaml'} has the unknown framework {name!r}")
    module = framework_class(name, catalog).analysis
    file = emitter if emitter in catalog.choices("emitter") else recorded_template(str(emitter))
    if file:
        module = emitter_class(file, catalog).analysis or module
    return importlib.import_module(module)


def write_output(path: Path, data: bytes) -> None:
    """Write a file whole or not at all, making its folder if need be."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path) as file:
            file.write(data)
    except OSError as error:
        raise Refusal(f"cannot write {path}: {error.strerror}; choose another out") from None
