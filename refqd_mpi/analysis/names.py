"""What tables and figures call methods, tasks and scores."""

import logging
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import yaml

from refqd_mpi.analysis.groups import Group
from refqd_mpi.common.errors import Refusal, nearest
from refqd_mpi.common.paths import anchored
from refqd_mpi.common.text import printable
from refqd_mpi.common.trees import Arrays
from refqd_mpi.common.yaml_files import read_entries

log = logging.getLogger(__name__)

_TITLES = {
    "qd_score": "QD score",
    "moqd_score": "MOQD score",
    "coverage": "coverage (%)",
    "max_fitness": "max fitness",
    "min_fitness": "min fitness",
    "mean_fitness": "mean fitness",
    "fitnesses_max": "max fitness",
    "fitnesses_mean": "mean fitness",
    "global_hypervolume": "global hypervolume",
    "max_hypervolume": "max hypervolume",
    "expected_utility": "expected utility",
    "mean_utility": "mean utility",
    "max_utility_loss": "max utility loss",
    "igd": "IGD",
    "n_evals": "evaluations",
    "n_steps": "environment steps",
    "total_num_env_steps": "environment steps",
    "n_iters": "generations",
    "total_time": "wall time (s)",
}


class Names(NamedTuple):
    """The user's names, by what they replace. Their order is that of rows, panels and legends."""

    given: Mapping[str, str]
    file: str | None = None

    @staticmethod
    def read(setting: str | Mapping[str, str] | None) -> "Names":
        """Take a mapping, the text of one in braces, or the path of a YAML file that holds one."""
        file = None
        if not isinstance(setting, str):
            pairs: Mapping[str, object] = setting or {}
        elif setting.startswith("{"):
            pairs = _in_braces(setting)
        else:
            file = setting
            pairs = {key: entry.value for key, entry in read_entries(anchored(file)).items()}
        for key, name in pairs.items():
            if not (isinstance(name, str) and name.strip()):
                raise Refusal(f"names should give {key!r} a name, as in {{ME: MAP-Elites}}")
        return Names({key: printable(str(name)) for key, name in pairs.items()}, file)

    def require_among(self, known: Sequence[str], listed: Iterable[str]) -> None:
        """Refuse a name for nothing. A file may serve other runs too, and only gets a note."""
        if not (unknown := [key for key in self.given if key not in known]):
            return
        if self.file:
            log.warning("%s also names what is not here: %s", self.file, "; ".join(unknown))
            return
        guess = nearest(unknown[0], known)
        hint = f"Did you mean {guess}?" if guess else f"There are {'; '.join(listed)}"
        raise Refusal(f"names has {unknown[0]!r}, which is nothing that is shown here. {hint}")

    def of(self, label: str) -> str:
        """Return the name of a method, a task or a descriptor's dimension."""
        return self.given.get(label, label)

    def of_score(self, title: str) -> str:
        """Return a column's title, or any text that mentions columns, in words."""

        def in_words(found: re.Match[str]) -> str:
            column = found[0].removeprefix("reeval_")
            words = self.given.get(column) or _TITLES.get(column)
            own = "re-evaluated " * (column != found[0]) + words if words else found[0]
            return self.given.get(found[0], own)

        head, bracket, study = title.partition(" (")
        if study.removesuffix(")") in self.given:
            return f"{self.of_score(head)}{bracket}{self.of(study.removesuffix(')'))})"
        return re.sub(r"[\w/]+", in_words, title)

    def in_order(self, labels: Iterable[str]) -> list[str]:
        """Return each label once: those that were named as they were, and then the others."""
        places = {key: place for place, key in enumerate(self.given)}
        return sorted(dict.fromkeys(labels), key=lambda label: places.get(label, len(places)))

    def methods(self, groups: Sequence[Group]) -> list[str]:
        """Return the names of all methods, in order."""
        labels = self.in_order(sorted(group.method for group in groups))
        return list(dict.fromkeys(map(self.of, labels)))

    def applied(self, groups: Sequence[Group]) -> list[Group]:
        """Return the groups under their names, by task and method. Nothing is pooled anew."""
        tasks, methods = self.in_order(group.task for group in groups), self.methods(groups)
        self.require_distinct(tasks)
        for task in tasks:
            self.require_distinct(group.method for group in groups if group.task == task)
        ordered = sorted(
            groups,
            key=lambda group: (tasks.index(group.task), methods.index(self.of(group.method))),
        )
        return [Group(self.of(task), self.of(method), runs) for task, method, runs in ordered]

    def require_distinct(self, labels: Iterable[str]) -> None:
        """Refuse one name for two things that stand side by side."""
        first: dict[str, str] = {}
        for label in labels:
            if (other := first.setdefault(self.of(label), label)) != label:
                raise Refusal(f"names would call both {other} and {label} {self.of(label)!r}")


def read_names(
    setting: str | Mapping[str, str] | None, groups: Sequence[Group], studied: Iterable[str] = ()
) -> Names:
    """Return the names for the runs' methods, tasks, columns, descriptors and `studied` tasks."""
    if (names := Names.read(setting)).given:
        labels = list(dict.fromkeys(label for group in groups for label in group[:2]))
        labels += studied
        others = []
        for run in (group.runs[0] for group in groups):
            saved = run.arrays("reduced.npz", [], optional=["centroids", "descriptor_names"])
            others += [*run.metrics, *(dimensions_of(saved) if "centroids" in saved else ())]
        names.require_among([*labels, *others], labels)
    return names


def dimensions_of(saved: Arrays) -> list[str]:
    """Return what a result file calls its descriptor's dimensions, or else their numbers."""
    if "descriptor_names" in saved:
        return [printable(name) for name in saved["descriptor_names"].tolist()]
    size = saved["centroids"].shape[1]
    return [f"descriptor {number + 1}" for number in range(size)] if size > 1 else ["descriptor"]


def _in_braces(text: str) -> dict[str, object]:
    """Read YAML's `{a: b}`, and Hydra's `{a:b}`, in which YAML sees a key without a value."""
    try:
        found = yaml.load(text, yaml.BaseLoader)  # Every value stays text.
    except (yaml.YAMLError, RecursionError):
        raise Refusal(
            f"names={text} cannot be read. Write it as '{{ME: MAP-Elites, PGA-ME: Ours}}', with "
            'text that has commas or brackets in "quotes"'
        ) from None
    pairs = (
        key.rsplit(":", 1) if name == "" and ":" in key else (key, name)
        for key, name in found.items()
    )
    return dict(pairs)
