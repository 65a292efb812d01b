"""Turns a program's arguments into the words of a command line, and names its definitions."""

import contextlib
import functools
import inspect
import json
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from refqd_mpi.common import in_memory
from refqd_mpi.network_definitions import Network, as_network
from refqd_mpi.run.settings import flatten
from refqd_mpi.tasks.loaded import forget_definitions

Settings = Sequence[str] | Mapping[str, Any]
"""`key=value` words, or values by their dotted keys."""
Parts = Mapping[str, Any]
"""The task, the emitter or the network by its group, as a name or as a definition."""
Held = Mapping[str, Any]
"""Definitions that no module holds, by the names that they have in this process."""


def as_words(settings: Settings) -> list[str]:
    """Return settings as `key=value` words."""
    if isinstance(settings, Mapping):
        return [f"{key}={as_text(value)}" for key, value in flatten(dict(settings)).items()]
    if not (isinstance(settings, list | tuple) and all(isinstance(x, str) for x in settings)):
        raise TypeError(
            "settings should be a list of words, such as ['task.episode_len=100'], or a dict, "
            "such as {'task.episode_len': 100}"
        )
    return list(settings)


def as_text(value: Any) -> str:
    """Return a value as a user would type it."""
    if isinstance(value, str | os.PathLike):
        return os.fspath(value)
    return json.dumps(value, default=_plain, ensure_ascii=False)


def _plain(value: Any) -> Any:
    if isinstance(value, range):
        return list(value)
    if not hasattr(value, "tolist"):
        raise TypeError(
            f"a setting is a number, text or a list, and not of type {type(value).__name__}"
        )
    return value.tolist()


def given_parts(**parts: Any) -> dict[str, Any]:
    """Return the parts that are not None, with a path as text and a Flax module as a `Network`."""
    given = {group: part for group, part in parts.items() if part is not None}
    network = given.get("network", "")
    if not (isinstance(network, str | functools.partial) or inspect.isroutine(network)):
        given["network"] = as_network(network)
    return {g: os.fspath(x) if isinstance(x, os.PathLike) else x for g, x in given.items()}


def name_parts(parts: Parts, numbered: bool = False) -> dict[str, str]:
    """Return each part's name.

    Args:
        numbered: whether a definition in memory gets a name that is not in use. A run's has no
            number, since it must be the same when the run goes on.
    """
    names: dict[str, str] = {}
    for group, part in parts.items():
        name = part if isinstance(part, str) else in_memory.path_of(part, group)
        if _is_held(part, name):
            name += f"_{group}" * (name in names.values())
            name = in_memory.unused(name) if numbered else name
        names[group] = name
    return names


def held_parts(parts: Parts, names: Mapping[str, str]) -> Held:
    """Return those of the parts that no module holds."""
    return {names[group]: part for group, part in parts.items() if _is_held(part, names[group])}


@contextlib.contextmanager
def holding(held: Held, versions: Mapping[str, str] | None = None) -> Iterator[None]:
    """Enclose work that finds these definitions by their names."""
    with contextlib.ExitStack() as stack:
        for name, definition in held.items():
            stack.enter_context(in_memory.holding(name, definition, (versions or {}).get(name)))
        if held:  # The names may have meant others before.
            forget_definitions()
        yield


@contextlib.contextmanager
def versions_of(held: Held) -> Iterator[dict[str, str]]:
    """Yield what a run records in place of their files' digests, and enclose that run.

    A network needs none, since a run records what it computes.
    """
    with contextlib.ExitStack() as stack:
        untraced = {name: x for name, x in held.items() if not isinstance(x, Network)}
        yield {name: stack.enter_context(in_memory.version_of(x)) for name, x in untraced.items()}


def _is_held(part: Any, name: str) -> bool:
    return not isinstance(part, str) and in_memory.is_in_memory(name)
