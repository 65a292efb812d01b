"""Reads what a command line or a file gives by name: a part's parameters, or `task.strength`.

`task.kwargs.wind` is the full key, which a run records, so that no later setting of ours can take
its name. For a user's own function, `task.wind` means the same.
"""

import copy
from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple

from refqd_mpi.common.errors import Refusal, located, nearest
from refqd_mpi.common.kwargs import Kwargs, as_text
from refqd_mpi.common.parameters import Parameter, Signature
from refqd_mpi.common.yaml_files import Entry, data_of
from refqd_mpi.config.words import UnknownSetting, parse_data, unquote

_LONGEST_RECORD = 10_000


class Arguments(NamedTuple):
    """What a part's parameters come to."""

    kwargs: Kwargs
    given: list[str]
    """The names whose values were given, and are not just the defaults."""
    short_keys: dict[str, str | None]
    """The keys that were given without `kwargs`, each with its file and line if it has one."""


class ArgumentReader:
    """Takes the keys of the parameters of `group=name` out of a command's settings."""

    def __init__(self, group: str, name: str, signature: Signature) -> None:
        self._group, self._name, self._signature = group, name, signature

    def take(self, typed: dict[str, str], filed: dict[str, Entry], was_saved: bool) -> Arguments:
        """Remove the parameters' keys from `typed` and `filed`, and return their checked values."""
        signature, short_keys, places = self._signature, {}, {}
        defaults = {name: parameter.default for name, parameter in signature.parameters.items()}
        values = copy.deepcopy(defaults) if signature.records_defaults else {}
        layers: list[tuple[dict[str, Any], bool]] = [(filed, not was_saved), (typed, True)]
        for layer, may_be_short in layers:
            for key, path in self._paths(layer, may_be_short):
                given = layer.pop(key)
                where = given.where if isinstance(given, Entry) else None
                if key.split(".")[1] != "kwargs":
                    short_keys[key] = where
                with located(where):
                    is_text = self._parameter(key, path[0]).is_text and len(path) == 1
                    _put(values, path, entry_value(key, given, was_saved, is_text), key)
                places[path[0]] = (key.removesuffix("".join(f".{x}" for x in path[1:])), where)
        for name, (key, where) in places.items():
            with located(where):
                values[name] = self._parameter(key, name).checked(key, values[name])
        if len(as_text(values)) > _LONGEST_RECORD:
            raise Refusal(
                f"the parameters of {self._group}={self._name} take more than {_LONGEST_RECORD:,} "
                "characters; keep large data in a file, and make its path the parameter"
            )
        order = [*(name for name in defaults if name in values), *sorted(values.keys() - defaults)]
        given_names = [name for name in order if name in places]
        return Arguments(Kwargs({name: values[name] for name in order}), given_names, short_keys)

    def _paths(self, keys: Collection[str], may_be_short: bool) -> Iterator[tuple[str, list[str]]]:
        """Yield each key of a parameter, with its name and any keys within it, shortest first."""
        signature, found = self._signature, dict[tuple[str, ...], str]()
        names = (*signature.parameters, *signature.fixed) if signature.records_defaults else ()
        for key in keys:
            group, *path = key.split(".")
            if group != self._group or not path:
                continue
            if entry_name(key, f"{group}.kwargs"):
                del path[0]
            elif not (may_be_short and path[0] in names):
                continue
            if (first := found.setdefault(tuple(path), key)) != key:
                raise Refusal(f"{first} is given twice, the second time as {key}")
        return ((found[path], list(path)) for path in sorted(found, key=len))

    def _parameter(self, key: str, name: str) -> Parameter:
        if parameter := self._signature.parameter(name):
            return parameter
        owner = f"{self._group}={self._name}"
        if why := self._signature.fixed.get(name):
            raise Refusal(f"{key} cannot be set for {owner}: {why}")
        known = list(self._signature.parameters)
        guess = nearest(name, known)
        hint = f" Did you mean {self._group}.kwargs.{guess}?" if guess else ""
        raise UnknownSetting(key, f"unknown setting {key!r} for {owner}.{hint} {listing(known)}")


def listing(names: Collection[str]) -> str:
    """Return a sentence on which parameters a part has."""
    if names:
        return f"Its parameters are {', '.join(names)}"
    return "It has no parameters; a function that returns a definition has its keyword arguments"


def refuse_clashes(group: str, name: str, arguments: Arguments, ours: Collection[str]) -> None:
    """Refuse a short key that is also one of `ours`, the names of the part's own settings."""
    for key, where in arguments.short_keys.items():
        if (word := key.split(".")[1]) in ours:
            with located(where):
                raise Refusal(
                    f"{group}.{word} is both a parameter of {name} and a setting of refqd_mpi's. "
                    f"For the parameter, give {group}.kwargs.{word}; to reach the setting, rename "
                    "the parameter"
                )


def entry_name(key: str, owner: str) -> str | None:
    """Return NAME if the key is `owner.NAME`. The setting `owner` cannot be given whole."""
    if key == owner:
        raise Refusal(f"give each entry of {key} by itself, as {key}.NAME=VALUE")
    return key.removeprefix(f"{owner}.") if key.startswith(f"{owner}.") else None


def entry_value(key: str, given: str | Entry, was_saved: bool, is_text: bool = False) -> Any:
    """Return a typed or a filed value as plain data. A file that `was_saved` is a run's own."""
    if isinstance(given, str):
        is_null = given in ("null", "None")
        return unquote(given) if is_text and not is_null else parse_data(key, given)
    if was_saved:
        return data_of(given)
    if is_text and isinstance(given.value, str):
        return given.value
    return data_of(given, lambda text: parse_data(key, text, in_a_file=True))


def _put(values: Any, path: list[str], value: Any, key: str) -> None:
    *parents, last = path
    for parent in parents:
        if values.get(parent) is None:
            values[parent] = {}
        if not isinstance(values := values[parent], Mapping):
            raise Refusal(f"{key}: {parent} is {as_text(values)}, and has no keys")
    values[last] = value
