"""Turns a command line into validated settings.

Hydra composes the config files. Each part's file names its settings class in `_target_`.
"""

import copy
import functools
import logging
import os
import pkgutil
import re
import typing
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import pydantic
from pydantic.fields import FieldInfo

from refqd_mpi.algorithms.config import Config, EmitterConfig, Framework
from refqd_mpi.common.errors import Refusal, located, nearest
from refqd_mpi.common.kwargs import Kwargs
from refqd_mpi.common.paths import anchored
from refqd_mpi.common.settings import Settings, explain
from refqd_mpi.common.source import Source
from refqd_mpi.common.storage import check_version
from refqd_mpi.common.user_code import is_import_path
from refqd_mpi.common.yaml_files import Entry, read_entries
from refqd_mpi.config.arguments import (
    ArgumentReader,
    Arguments,
    entry_name,
    entry_value,
    listing,
    refuse_clashes,
)
from refqd_mpi.config.catalog import DEFINITIONS, GROUPS, Catalog, Choice, spelling
from refqd_mpi.config.refqd_habits import counterpart, meaningless
from refqd_mpi.config.words import (
    UnknownSetting,
    is_text,
    parse_value,
    split_words,
    unquote,
)
from refqd_mpi.emitters.settings import EmitterSettings
from refqd_mpi.run.settings import flatten

log = logging.getLogger(__name__)
_MOST_SEEDS = 1000
_RIVALS = {
    "generations": ("task.total_steps", "typ=time"),
    "framework.grid_shape": ("framework.n_centroids",),
    "emitter.n_emitters": ("emitter.env_batch_size",),
}
"""Other ways to say what a setting says. A default that a task implies gives way to them too."""

Tree = dict[str, Any]
"""Settings as plain nested values, which can be broadcast."""


def compose(words: Sequence[str], catalog: Catalog) -> Tree:
    """Return the tree of the first run that `compose_runs` gives."""
    return compose_runs(words, catalog)[0]


def compose_runs(
    words: Sequence[str],
    catalog: Catalog,
    unless_typed: Mapping[str, str] | None = None,
    without: Collection[str] = (),
) -> list[Tree]:
    """Return a valid tree for each seed, from the configs, a `config=FILE` and the other words.

    Args:
        unless_typed: the text of settings that the words override.
        without: keys to pass over, in the words and in the file.
    """
    typed = {**(unless_typed or {}), **split_words(words, catalog)}
    filed = _read_file(unquote(typed.pop("config")), typed) if "config" in typed else {}
    was_saved = "format_version" in filed
    filed = {k: v for k, v in filed.items() if k not in (*typed, *without, "format_version")}
    typed = {key: text for key, text in typed.items() if key not in without}
    origins = {key: entry.where for key, entry in filed.items()}
    tree = _chosen_parts(typed, filed, was_saved, catalog)
    implied = _take_implied(tree)

    fields, fixed = settable_fields(tree), flatten(tree)
    unused = _class_of(tree, "framework").unused_settings
    ignored = meaningless(key for key in (*filed, *typed) if key not in fields)
    by_name = [key for key, field in fields.items() if field.annotation is Kwargs]
    for key in (key for key in (*filed, *typed) if key not in ignored):
        with located(origins.get(key)):
            if key in unused and (key in typed or not was_saved):
                raise Refusal(f"{key} means nothing to framework={tree['framework']['name']}")
            if owner := next((owner for owner in by_name if entry_name(key, owner)), None):
                value = entry_value(key, typed[key] if key in typed else filed[key], was_saved)
                group, name = owner.split(".")
                tree[group].setdefault(name, {})[entry_name(key, owner)] = value
            elif key in fields:
                text = typed[key] if key in typed else _as_typed(filed[key], fields[key])
                _assign(tree, key, parse_value(key, text, fields[key]))
            elif key in typed or key not in fixed:
                raise _unknown_key(key, fields, tree)
            elif filed[key].value != str(fixed[key]):  # A saved cfg.yaml records these too.
                raise Refusal(f"{key} is {fixed[key]} and cannot be changed")
    given = {*filed, *typed, *["typ=time"] * (tree.get("typ") == "time")}
    for key, value in implied.items():
        if given.isdisjoint((key, *_RIVALS.get(key, ()))):
            _assign(tree, key, value)
    cells = "emitter" in tree and _class_of(tree, "emitter").default_cells
    if cells and not tree["framework"].get("grid_shape"):
        tree["framework"].setdefault("n_centroids", cells)
    trees = _for_each_seed(tree, origins)
    if ignored:
        log.warning("ignored, as meaningless here: %s", ", ".join(ignored), extra={"once": True})
    return trees


def validate(tree: Tree, origins: Mapping[str, str] | None = None) -> Config:
    """Return the typed settings of a tree. `origins` has the file and line of a key."""
    values = {
        key: {k: v for k, v in value.items() if k != "_target_"} if key in GROUPS else value
        for key, value in tree.items()
    }
    try:
        return _model(tree).model_validate(values)
    except pydantic.ValidationError as error:
        key, message = explain(error)
        with located((origins or {}).get(key)):
            raise Refusal(message) from None


def settable_fields(tree: Tree) -> dict[str, FieldInfo]:
    """Return the settings that a user may give, by their dotted names."""

    def walk(model: type[pydantic.BaseModel], prefix: str) -> dict[str, FieldInfo]:
        found = {}
        for name, field in model.model_fields.items():
            if isinstance(field.annotation, type) and issubclass(field.annotation, Settings):
                found.update(walk(field.annotation, f"{prefix}{name}."))
            elif not field.frozen:
                found[prefix + name] = field
        return found

    return walk(_model(tree), "")


def _chosen_parts(
    typed: dict[str, str], filed: dict[str, Entry], was_saved: bool, catalog: Catalog
) -> Tree:
    """Return the parts with their parameters, and take the keys for those out of the settings."""
    choices, arguments = {}, dict[str, Arguments]()
    for group in (group for group in GROUPS if group in typed or group in filed):
        where = filed[group].where if group in filed else None
        name = unquote(typed.pop(group)) if group in typed else str(filed.pop(group).value)
        kwargs = Kwargs()
        if group in DEFINITIONS and is_import_path(name):  # Its kind may depend on its arguments.
            with located(where):
                reader = ArgumentReader(group, name, Source(name).signature(*DEFINITIONS[group]))
            arguments[group] = reader.take(typed, filed, was_saved)
            kwargs = arguments[group].kwargs
        with located(where):
            choices[group] = _choice(group, name, kwargs, catalog)
    tree = _compose_parts(choices, catalog)
    task, name = _class_of(tree, "task"), tree["task"]["name"]
    has_keys = any(key.startswith("task.kwargs") for key in (*typed, *filed))
    if has_keys and (signature := task.signature(name)):
        arguments["task"] = ArgumentReader("task", name, signature).take(typed, filed, was_saved)
    for group, found in arguments.items():
        refuse_clashes(group, tree[group]["name"], found, _class_of(tree, group).model_fields)
        if found.kwargs:
            tree[group] |= {"kwargs": dict(found.kwargs), "given_kwargs": found.given}
    return tree


def _for_each_seed(tree: Tree, origins: Mapping[str, str]) -> list[Tree]:
    if not isinstance(listed := tree.get("seed"), list):
        validate(tree, origins)
        return [tree]
    seeds = [validate(tree | {"seed": seed}, origins).seed for seed in listed[: _MOST_SEEDS + 1]]
    if not 0 < len(set(seeds)) == len(seeds) <= _MOST_SEEDS:
        with located(origins.get("seed")):
            raise Refusal(f"a list of seeds takes from 1 to {_MOST_SEEDS:,}, each of them once")
    out = tree.get("out")
    return [tree | {"seed": seed, "out": out and os.path.join(out, str(seed))} for seed in seeds]


def _read_file(name: str, typed: Mapping[str, str]) -> dict[str, Entry]:
    path = anchored(name)
    parts = {f"{group}.name": group for group in GROUPS}
    read = read_entries(path, is_whole=re.compile(r"\w+\.kwargs\..").match)
    entries = {parts.get(key, key): entry for key, entry in read.items()}
    if version := entries.get("format_version"):  # A run wrote this file.
        if str(version.value).isdecimal():
            check_version(path, int(str(version.value)))
        entries.pop("resume", None)  # That was for one start only.
        for group in GROUPS:
            if (
                group in typed
                and group in entries
                and not spelling(unquote(typed[group]), [str(entries[group].value)])
            ):
                raise Refusal(
                    f"{path} spells out every setting of {group}={entries[group].value}, which "
                    f"would override those of {group}={typed[group]}; leave out one or the other"
                )
        if "task" in typed:  # That path holds, and not the one that the run had.
            entries.pop("task.file", None)
        if path.name == "cfg.yaml":  # The folder may have been copied or moved since.
            entries["out"] = Entry(f"{path.parent}", version.where)
    return entries


def _as_typed(entry: Entry, field: FieldInfo) -> str:
    if isinstance(entry.value, list):
        items = (x if isinstance(x, str) else f"[{','.join(x)}]" for x in entry.value)
        return f"[{','.join(items)}]"
    return "null" if entry.value is None else f"'{entry.value}'" if is_text(field) else entry.value


def _assign(tree: Tree, key: str, value: Any) -> None:
    *parents, name = key.split(".")
    for parent in parents:
        tree = tree.setdefault(parent, {})
    tree[name] = value


def _choice(group: str, name: str, kwargs: Kwargs, catalog: Catalog) -> Choice:
    known = catalog.choices(group)
    if found := catalog.find(group, name, kwargs):
        return found
    guess = nearest(name, known)
    hint = f" Did you mean {guess}?" if guess else ""
    if ".py" in name:
        hint = " Name your own by its import path, as in my_file:name."
    if "," in name:
        hint = " For one run per name, use the command sweep."
    raise Refusal(f"unknown {group} {name!r}.{hint} The {group}s are {', '.join(known)}")


def _unknown_key(key: str, fields: Mapping[str, FieldInfo], tree: Tree) -> Refusal:
    group, last = key.partition(".")[0], key.rpartition(".")[2]
    part = tree[group] if group in GROUPS and group in tree else {}
    owner = f" for {group}={part['name']}" if part else ""
    # A right name in the wrong group is the likeliest slip, then a misspelling.
    known = [*fields, *_parameter_keys(tree)]
    by_last_part = {name.rpartition(".")[2]: name for name in known}
    guess = counterpart(key, fields) or by_last_part.get(last)
    guess = guess or nearest(key.lstrip("-"), [*known, *GROUPS, "config"])
    guess = guess or by_last_part.get(nearest(last, by_last_part) or "")
    hint = f"Did you mean {guess}?" if guess else "docs/settings.md lists them all"
    if is_import_path(part.get("name", "")) and "kwargs" in part:
        ours = "" if guess else ", and docs/settings.md lists its other settings"
        hint = f"{hint} " * bool(guess) + listing(part["kwargs"]) + ours
    return UnknownSetting(key, f"unknown setting {key!r}{owner}. {hint}")


def _parameter_keys(tree: Tree) -> list[str]:
    if signature := _class_of(tree, "task").signature(tree["task"]["name"]):
        of_task = [f"task.kwargs.{name}" for name in signature.parameters]
    else:
        of_task = [f"task.{name}" for name in tree["task"].get("kwargs", ())]
    others = (group for group in GROUPS if group in tree and group != "task")
    return of_task + [f"{g}.{name}" for g in others for name in tree[g].get("kwargs", ())]


def _compose_parts(choices: Mapping[str, Choice], catalog: Catalog) -> Tree:
    files = {group: f"{group}={choice.file}" for group, choice in choices.items()}
    tree = _compose_files(catalog.folder, *(files[g] for g in ("framework", "task") if g in files))
    framework = _class_of(tree, "framework")
    for group in ("emitter", "network"):
        if group in choices and not framework.has_emitter:
            why = f": {framework.why_no_network}" * (group == "network")
            name = tree["framework"]["name"]
            raise Refusal(f"framework={name} has no {group} to choose, so leave it out{why}")
    suitable = _class_of(tree, "task").default_emitter
    if "network" in choices:
        network_class = _class_of(_compose_files(catalog.folder, files["network"]), "network")
        suitable = suitable or network_class.default_emitter
    if framework.has_emitter and suitable:
        files.setdefault("emitter", f"emitter={suitable}")
    if framework.has_emitter and "network" not in choices:
        tree = _compose_files(catalog.folder, *files.values())
        task, emitter = _class_of(tree, "task"), _class_of(tree, "emitter")
        network = f"{task.family}-{emitter.network_kind}"
        # Without such a network the emitter does not suit the task, and will say so itself.
        suits = network in catalog.choices("network")
        files["network"] = f"network={network if suits else f'{task.family}-Normal'}"
    tree = copy.deepcopy(_compose_files(catalog.folder, *files.values()))
    for group, choice in choices.items():
        tree[group]["name"] = choice.name  # Where the file is a template.
        if choice.model:
            tree[group]["file"] = choice.model
    if framework.has_emitter:
        implied, task = _class_of(tree, "emitter").task_defaults, _class_of(tree, "task")
        tree["task"] |= {key: value for key, value in implied.items() if key in task.model_fields}
    # A task's file may hold tuned settings for another framework.
    known = (*framework.model_fields, "_target_")
    tree["framework"] = {key: value for key, value in tree["framework"].items() if key in known}
    return tree


def _take_implied(tree: Tree) -> dict[str, Any]:
    """Take out the defaults that a task's file has for other parts; return those of its emitter."""
    rules = tree.pop("implied", [])
    implied: dict[str, Any] = {}
    if emitter := tree.get("emitter", {}).get("name"):
        for rule in rules:
            if emitter in rule.get("emitters", [emitter]):
                implied |= rule["settings"]
    return implied


def framework_class(name: str, catalog: Catalog) -> type[Framework]:
    """Return the class of the settings that `framework=name` stands for."""
    return _class_of(_compose_files(catalog.folder, f"framework={name}"), "framework")


def emitter_class(name: str, catalog: Catalog) -> type[EmitterSettings]:
    """Return the class of the settings that the preset `emitter=name` stands for."""
    return _class_of(_compose_files(catalog.folder, f"emitter={name}"), "emitter")


def _class_of(tree: Tree, group: str) -> Any:
    return pkgutil.resolve_name(tree[group]["_target_"])


@functools.cache  # A sweep asks for the same few again and again.
def _compose_files(folder: Path, *overrides: str) -> Tree:
    import hydra  # Imported late: only rank 0 composes.
    from omegaconf import OmegaConf

    with hydra.initialize_config_dir(str(folder), version_base="1.3"):
        composed = hydra.compose("config", list(overrides))
    return typing.cast(Tree, OmegaConf.to_container(composed, resolve=True))


def _model(tree: Tree) -> type[Config]:
    return _model_of(*((group, tree[group]["_target_"]) for group in GROUPS if group in tree))


@functools.cache
def _model_of(*targets: tuple[str, str]) -> type[Config]:
    parts: dict[str, Any] = {group: (pkgutil.resolve_name(name), ...) for group, name in targets}
    base = EmitterConfig if "emitter" in parts else Config
    return pydantic.create_model("Config", __base__=base, **parts)
