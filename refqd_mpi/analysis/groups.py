"""Which runs may be pooled: those that differ in nothing but the seed and where they ran."""

import hashlib
import itertools
import json
import logging
import os
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from refqd_mpi.analysis.saved import SavedRun
from refqd_mpi.common.errors import Refusal
from refqd_mpi.common.text import printable
from refqd_mpi.config.catalog import Catalog
from refqd_mpi.config.composition import compose, validate
from refqd_mpi.results.stored import ARCHIVE
from refqd_mpi.run.settings import FREE_TO_CHANGE, defaults_of, flatten
from refqd_mpi.tasks.identity import differ

log = logging.getLogger(__name__)

_PHYSICS = ("brax", "mujoco", "envpool", "gymnasium", "mo-gymnasium")
_IMMATERIAL = (FREE_TO_CHANGE - {"run", "code"}) | {"seed", "typ", "engine", "device", "chunk_size"}
_MOST_VALUES_SHOWN = 4

Traits = tuple[tuple[str, str], ...]
"""A name, then all else that must agree, as (key, value) pairs."""


class Group(NamedTuple):
    """The seeds of one method on one task. Labels say in what namesakes differ."""

    task: str
    method: str
    runs: list[SavedRun]
    """Each has a saved result and a seed of its own."""

    @property
    def finished(self) -> list[SavedRun]:
        """Those of its runs that have reached their last generation."""
        return [run for run in self.runs if run.is_finished]

    @property
    def drawn(self) -> "Group":
        """What figures show: the finished runs, as tables do, or all until one has finished."""
        return self._replace(runs=self.finished or self.runs)

    def median(self, metric: str) -> SavedRun:
        """Return the run whose last value of a column is the median, or the lower of two."""
        return sorted(self.runs, key=lambda run: run.column(metric)[-1])[(len(self.runs) - 1) // 2]


def group_runs(
    runs: Sequence[SavedRun],
    task_settings: Sequence[str],
    task_arrays: Sequence[str],
    catalog: Catalog,
) -> list[Group]:
    """Return one framework's groups by task and method, with a note on each seed that falls short.

    Each run has a saved result. `task_settings` and `task_arrays` are as in `Analysis`. A setting
    that shares its name with one of the arrays only says where that came from.
    """
    immaterial = _IMMATERIAL | {f"framework.{name}" for name in task_arrays}
    of_task, of_method = {}, {}
    for run, config in _configs(runs, catalog).items():
        settings = {key: value for key, value in config.items() if key not in immaterial}
        keys = [key for key in settings if key.startswith("task.") or key in task_settings]
        of_task[run] = _task_traits(run, {key: settings.pop(key) for key in keys}, task_arrays)
        of_method[run] = _method_traits(run, settings)
    _part_edited(of_task, of_method)

    by_traits: dict[tuple[Traits, Traits], dict[int, SavedRun]] = defaultdict(dict)
    for run in runs:
        seeds = by_traits[of_task[run], of_method[run]]
        if (first := seeds.setdefault(run.config["seed"], run)) is not run:
            kept, dropped = sorted((first, run), key=lambda twin: -(twin.generation or 0))
            seeds[run.config["seed"]] = kept
            log.warning("%s repeats %s, and is left out", dropped.name, kept.name)
    tasks, groups = _labels([task for task, _ in by_traits]), []
    for task, label in tasks.items():
        if label != printable(task[0][1]):
            log.warning("runs of %s differ and are kept apart: %s", task[0][1], label)
        for method, name in _labels([method for on, method in by_traits if on == task]).items():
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


def _configs(runs: Sequence[SavedRun], catalog: Catalog) -> dict[SavedRun, dict[str, Any]]:
    """Return the runs' settings, completed where another run has more for the same part."""

    def part(run: SavedRun, key: str) -> tuple[str, Any]:
        return key, run.config.get(f"{key.partition('.')[0]}.name")

    known, configs = {part(run, key) for run in runs for key in run.config}, {}
    for run in runs:
        lacking = {key for key, _ in known if key not in run.config and part(run, key) in known}
        defaults = _defaults(run, catalog) if lacking else {}
        configs[run] = {key: defaults[key] for key in lacking if key in defaults} | run.config
    return configs


def _defaults(run: SavedRun, catalog: Catalog) -> dict[str, Any]:
    """Return nothing where the user's own modules are not at hand. The run is then kept apart."""
    try:
        return flatten(defaults_of(validate(compose([f"config={run.path / 'cfg.yaml'}"], catalog))))
    except Refusal:
        return {}


def _task_traits(run: SavedRun, settings: dict[str, Any], arrays: Sequence[str]) -> Traits:
    versions = run.runtime["numerics"]["versions"]
    sources = (*_PHYSICS, run.config["task.name"])  # A user's own task has a version too.
    stored = run.arrays("reduced.npz", [], optional=arrays)
    traits = settings | {name: _in_short(array) for name, array in stored.items()}
    return _traits(run.config["task.name"], traits | {p: versions.get(p) for p in sources})


def _method_traits(run: SavedRun, settings: dict[str, Any]) -> Traits:
    name = run.config.get("emitter.name", run.config["framework.name"])
    source = run.runtime["numerics"]["versions"].get(name)
    length = max(run.runtime["target_generations"], run.generation or 0)  # It may be lowered.
    if network := run.runtime["numerics"].get("network"):  # A user's, which may have been edited.
        settings = settings | {"network": network["digest"][:8]}
    return _traits(name, settings | {"source": source, "length": length} | _origin_traits(run))


def _origin_traits(run: SavedRun) -> dict[str, Any]:
    """Seeds that each started from the same seed of another method are one method too."""
    if not (origin := run.runtime["numerics"].get("init")):
        return {}
    folder, file = os.path.split(origin["file"])
    folder = folder.removesuffix(f"/{run.config['seed']}")
    path = folder if file == ARCHIVE else os.path.join(folder, file)
    nearby = os.path.relpath(path, os.path.commonpath([os.path.dirname(folder), run.path]))
    return {"init": nearby, "init_generation": origin["generation"]}


def _part_edited(of_task: dict[SavedRun, Traits], of_method: dict[SavedRun, Traits]) -> None:
    """Add the traits of users' code that changed between runs which are otherwise of one task.

    Not every run has a record of these. So each is a trait only where two records disagree, and
    until then a run without one pools with the others.
    """
    alike = defaultdict(list)
    for run, traits in of_task.items():
        alike[traits].append(run)
    for runs in alike.values():
        fingerprints = {run: run.runtime["numerics"].get("fingerprint") for run in runs}
        if any(itertools.starmap(differ, itertools.combinations(fingerprints.values(), 2))):
            for run, record in fingerprints.items():
                of_task[run] += (("computes", record["digest"][:8] if record else "unknown"),)
        modules = {run: _modules(run) for run in runs}
        recorded = [modules[run] for run in runs if modules[run] or fingerprints[run]]
        for name in sorted({name for digests in recorded for name in digests}):
            if len({digests[name] for digests in recorded if name in digests}) > 1:
                # A module that only some runs import is their emitter's.
                is_tasks = ":" in runs[0].config["task.name"] and all(name in r for r in recorded)
                for run in (run for run in runs if is_tasks or name in modules[run]):
                    trait = (name, modules[run].get(name, "unknown"))
                    (of_task if is_tasks else of_method)[run] += (trait,)


def _modules(run: SavedRun) -> dict[str, str]:
    versions = run.runtime["numerics"]["versions"]
    return {name: digest for name, digest in versions.items() if name.startswith("module ")}


def _in_short(array: np.ndarray) -> Any:
    """Return the values, or a digest of many that overlooks another machine's rounding."""
    if array.size <= _MOST_VALUES_SHOWN:
        return array.tolist()
    return hashlib.sha256(array.astype(np.float32).tobytes()).hexdigest()[:8]


def _traits(name: str, values: dict[str, Any]) -> Traits:
    def text(value: Any) -> str:
        return value if isinstance(value, str) else json.dumps(value, separators=(",", ":"))

    return (("", str(name)), *((key, text(values[key])) for key in sorted(values)))


def _labels(kinds: Sequence[Traits]) -> dict[Traits, str]:
    labels = {}
    for kind in kinds:
        namesakes = [dict(other) for other in set(kinds) if other[0] == kind[0]]
        keys = sorted({key for other in namesakes for key in other})
        traits, keys = dict(kind), [k for k in keys if len({n.get(k) for n in namesakes}) > 1]
        starts = {(n.get("init"), n.get("init_generation")) for n in namesakes}
        if len(starts) == len(dict(starts)):  # The path says it all.
            keys = [key for key in keys if key != "init_generation"]
        if len({other.get("run") for other in namesakes}) == len(namesakes) > 1:
            keys = ["run"]  # The user's own labels are enough.
        differences = ", ".join(
            f"{key.rpartition('.')[2]}={traits.get(key, 'unset')}" for key in keys
        )
        labels[kind] = printable(f"{traits['']} ({differences})" if keys else traits[""])
    return labels
