"""The runs of a sweep: one for each combination of values."""

import itertools
import logging
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import NamedTuple

from refqd_mpi.algorithms.config import Config
from refqd_mpi.common.errors import Refusal, located
from refqd_mpi.config.catalog import GROUPS, Catalog
from refqd_mpi.config.composition import Tree, compose_runs, validate
from refqd_mpi.config.words import UnknownSetting, alternatives
from refqd_mpi.job.plan import default_folder, run_of
from refqd_mpi.job.stored_length import with_stored_length
from refqd_mpi.run.loop import Run

log = logging.getLogger(__name__)

_MOST_RUNS = 1000  # SLURM's default limit on an array.
_IN_THE_PATH = (*GROUPS, "seed")
_TEXT = ("code", "run", "config")


class _Combination(NamedTuple):
    """One value of each key, as the settings of a run for each of its seeds."""

    words: dict[str, str]
    """The `key=value` words that it takes, by key."""
    trees: list[Tree]
    lacks: dict[str, Refusal]
    """The keys that its parts do not have, with what a run alone would be told."""


def expand(texts: Mapping[str, str], root: Path, catalog: Catalog) -> list[Run]:
    """Return every combination, validated. A swept key that the path lacks joins the run's name."""
    values = {
        k: [text] if k in _TEXT else alternatives(text, _MOST_RUNS) for k, text in texts.items()
    }
    if not 0 < math.prod(map(len, values.values())) <= _MOST_RUNS:
        raise Refusal(f"a sweep takes from 1 to {_MOST_RUNS:,} runs")
    swept = [key for key in sorted(values) if len(values[key]) > 1]
    combinations = []
    for chosen in itertools.product(*values.values()):
        words = {key: f"{key}={text}" for key, text in zip(values, chosen, strict=True)}
        with _naming(words, swept):
            combination = _composed(words, catalog)
        # Parts that lack a swept setting have one run, and not one for each of its values.
        if all(words[key] == f"{key}={values[key][0]}" for key in combination.lacks):
            combinations.append(combination)
    notes = _notes_on_lacking(combinations, swept)
    runs: dict[Path, Run] = {}
    for words, trees, _ in combinations:
        marks = [words[key] for key in swept if key in words and key not in _IN_THE_PATH]
        with _naming(words, swept):
            for tree in trees:
                config = validate(tree)
                _require_sweepable(config)
                name = ",".join([config.run, *marks])
                folder = default_folder(config.model_copy(update={"run": name}), root)
                if folder in runs:
                    raise Refusal("this run is in the sweep twice")
                if len(runs) == _MOST_RUNS:
                    raise Refusal(f"a sweep takes from 1 to {_MOST_RUNS:,} runs")
                config = validate(with_stored_length(tree | {"out": str(folder)}))
                runs[folder] = run_of(config.model_copy(update={"run": name}))
    for note in notes:
        log.warning("%s", note)
    return list(runs.values())


def _composed(words: Mapping[str, str], catalog: Catalog) -> _Combination:
    kept, lacks = dict(words), dict[str, Refusal]()
    while True:
        try:
            return _Combination(kept, compose_runs(list(kept.values()), catalog), lacks)
        except UnknownSetting as unknown:
            if unknown.key not in kept or unknown.key.partition(".")[0] not in GROUPS:
                raise
            del kept[unknown.key]
            lacks[unknown.key] = unknown


def _notes_on_lacking(combinations: Sequence[_Combination], swept: Sequence[str]) -> list[str]:
    """Say which parts take a setting that others lack. One that all lack is refused."""
    notes = []
    for key in dict.fromkeys(key for combination in combinations for key in combination.lacks):
        group, names = key.partition(".")[0], defaultdict[bool, dict[str, None]](dict)
        for combination in combinations:
            tree = combination.trees[0]
            part = tree[group if group in tree else "framework"]
            names[key in combination.lacks][part["name"]] = None
        if not names[False]:
            with _naming(combinations[0].words, swept):
                raise combinations[0].lacks[key]
        having, lacking = (", ".join(names[lacks]) for lacks in (False, True))
        notes.append(f"{key} applies to {having}, and is no setting of {lacking}")
    return notes


def _naming(words: Mapping[str, str], swept: Sequence[str]) -> AbstractContextManager[None]:
    """Begin a refusal with the combination that it is about."""
    which = " ".join(words[key] for key in swept if key in words)
    return located(which and f"for {which}")


def _require_sweepable(config: Config) -> None:
    if config.resume != "auto":
        raise Refusal("a sweep needs resume=auto, so that its runs can go on by themselves")
    if config.typ == "dry":
        raise Refusal("typ=dry is for one run; a sweep has dry_run=true")
