"""Which runs may be pooled: those that differ in nothing but the seed and where they ran."""

import json
import logging
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

from refqd_mpi.analysis.saved import SavedRun
from refqd_mpi.run.settings import FREE_TO_CHANGE

log = logging.getLogger(__name__)

_PHYSICS = ("brax", "mujoco", "envpool", "gymnasium", "mo-gymnasium")
_IMMATERIAL = (FREE_TO_CHANGE - {"run", "code"}) | {"seed", "typ", "engine", "device", "chunk_size"}

Traits = tuple[tuple[str, str], ...]
"""A name, then all else that must agree, as (key, value) pairs."""


class Group(NamedTuple):
    """Where namesakes differ, `task` and `method` say in what."""

    task: str
    method: str
    runs: list[SavedRun]
    """Each has a saved result and a seed of its own."""

    @property
    def finished(self) -> list[SavedRun]:
        return [run for run in self.runs if run.is_finished]


def group_runs(runs: Sequence[SavedRun]) -> list[Group]:
    """Return the groups by task and method, with a note on every run or seed that falls short."""
    by_traits: dict[tuple[Traits, Traits], dict[int, SavedRun]] = defaultdict(dict)
    for run in runs:
        if run.config and run.generation is None:
            log.warning("%s has saved nothing yet", run.name)
            continue
        seeds = by_traits[_task_traits(run), _method_traits(run)]
        if (first := seeds.setdefault(run.config["seed"], run)) is not run:
            kept, dropped = sorted((first, run), key=lambda twin: -(twin.generation or 0))
            seeds[run.config["seed"]] = kept
            log.warning("%s repeats %s, and is left out", dropped.name, kept.name)
    tasks, groups = _labels([task for task, _ in by_traits]), []
    for task, label in tasks.items():
        if label != task[0][1]:
            log.warning("runs of %s differ and are kept apart: %s", task[0][1], label)
        for method, name in _labels([method for own, method in by_traits if own == task]).items():
            groups.append(Group(label, name, list(by_traits[task, method].values())))
    groups.sort(key=lambda group: group[:2])
    _note_shortfalls(groups)
    return groups


def _note_shortfalls(groups: Sequence[Group]) -> None:
    everyones = {run.config["seed"] for group in groups for run in group.runs}
    for group in groups:
        missing = sorted(everyones - {run.config["seed"] for run in group.runs})
        problems = [f"seed {', '.join(map(str, missing))} missing"] * bool(missing) + [
            f"seed {run.config['seed']} unfinished, at generation {run.generation} of "
            f"{run.runtime['target_generations']}"
            for run in group.runs
            if not run.is_finished
        ]
        if problems:
            log.warning("%s on %s: %s", group.method, group.task, "; ".join(problems))


def _is_of_the_task(key: str) -> bool:
    return key.startswith("task.") or key in ("framework.n_centroids", "framework.grid_shape")


def _task_traits(run: SavedRun) -> Traits:
    versions = run.runtime["numerics"]["versions"]
    traits = {key: value for key, value in run.config.items() if _is_of_the_task(key)}
    sources = (*_PHYSICS, run.config["task.name"])  # A user's own task has a version too.
    return _traits(run.config["task.name"], traits | {p: versions.get(p) for p in sources})


def _method_traits(run: SavedRun) -> Traits:
    traits = {key: value for key, value in run.config.items() if not _is_of_the_task(key)}
    name = run.config.get("emitter.name", run.config["framework.name"])
    traits["source"] = run.runtime["numerics"]["versions"].get(name)
    return _traits(name, traits | {"length": run.runtime["target_generations"]})


def _traits(name: str, values: dict[str, Any]) -> Traits:
    def text(value: Any) -> str:
        return value if isinstance(value, str) else json.dumps(value, separators=(",", ":"))

    material = sorted(key for key in values if key not in _IMMATERIAL)
    return (("", str(name)), *((key, text(values[key])) for key in material))


def _labels(kinds: Sequence[Traits]) -> dict[Traits, str]:
    labels = {}
    for kind in kinds:
        namesakes = [dict(other) for other in set(kinds) if other[0] == kind[0]]
        keys = sorted({key for other in namesakes for key in other})
        own, keys = dict(kind), [k for k in keys if len({n.get(k) for n in namesakes}) > 1]
        if len({other.get("run") for other in namesakes}) == len(namesakes) > 1:
            keys = ["run"]  # The user's own labels are enough.
        differences = ", ".join(f"{key.rpartition('.')[2]}={own.get(key, 'unset')}" for key in keys)
        labels[kind] = f"{own['']} ({differences})" if keys else own[""]
    return labels
