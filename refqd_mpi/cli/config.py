"""From the words of a command line to validated settings.

Hydra composes the config files. Each part's file names its settings class in `_target_`.
"""

import pkgutil
import typing
from collections.abc import Mapping, Sequence
from typing import Any

import pydantic
from pydantic.fields import FieldInfo

from refqd_mpi.cli.catalog import COMMANDS, GROUPS, Catalog
from refqd_mpi.common.errors import Refusal, nearest
from refqd_mpi.common.settings import Settings
from refqd_mpi.run.settings import RunSettings

Tree = dict[str, Any]
"""Settings as plain nested values, which can be broadcast."""

_LONGEST_WORD = 4096


def compose(words: Sequence[str], catalog: Catalog) -> Tree:
    """Return the tree that the config files and the `key=value` words give."""
    overrides = _split(words, catalog)
    choices = {g: _choice(g, overrides.pop(g), catalog) for g in GROUPS if g in overrides}
    tree = _compose_files(choices, catalog)
    if "network" not in choices:
        task, emitter = _settings_class(tree["task"]), _settings_class(tree["emitter"])
        choices["network"] = f"{task.family}-{'Share' if emitter.shares_trunk else 'Normal'}"
        tree = _compose_files(choices, catalog)
    fields = settable_fields(tree)
    for key, text in overrides.items():
        if key not in fields:
            raise _unknown_key(key, fields, tree)
        *parents, name = key.split(".")
        branch = tree
        for parent in parents:
            branch = branch.setdefault(parent, {})
        branch[name] = _parse_value(key, text, fields[key])
    return tree


def validate(tree: Tree) -> Any:
    """Return the `RunSettings` of a tree, with one more attribute for each part."""
    values = {
        key: {k: v for k, v in value.items() if k != "_target_"} if key in GROUPS else value
        for key, value in tree.items()
    }
    try:
        return _model(tree).model_validate(values)
    except pydantic.ValidationError as error:
        raise Refusal(_explain(error.errors()[0])) from None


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


def _split(words: Sequence[str], catalog: Catalog) -> dict[str, str]:
    overrides: dict[str, str] = {}
    for word in words:
        if len(word) > _LONGEST_WORD:
            raise Refusal(f"{word[:40]}... is longer than {_LONGEST_WORD} characters")
        key, equals, text = word.partition("=")
        if not (key and equals):
            raise _stray_word(word, catalog)
        key = key.lstrip("+")  # Hydra's marks for a key that no file sets; most have defaults.
        if overrides.setdefault(key, text) != text:
            raise Refusal(f"{key} is given twice, as {overrides[key]!r} and as {text!r}")
    return overrides


def _stray_word(word: str, catalog: Catalog) -> Refusal:
    meanings = {
        **{name: f"{name}=..." for name in (*GROUPS, *RunSettings.model_fields)},
        **{name: f"{group}={name}" for group in GROUPS for name in catalog.choices(group)},
        **{name: f"the command {name}, as the first word" for name in COMMANDS},
    }
    guess = nearest(word.lstrip("-"), meanings)
    hint = f"Did you mean {meanings[guess]}?" if guess else "See --help"
    return Refusal(f"{word!r} is neither a command nor key=value, with no spaces around =. {hint}")


def _choice(group: str, text: str, catalog: Catalog) -> str:
    name, known = _unquote(text), catalog.choices(group)
    if name in known:
        return name
    guess = nearest(name, known)
    hint = f" Did you mean {guess}?" if guess else ""
    raise Refusal(f"unknown {group} {name!r}.{hint} The {group}s are {', '.join(known)}")


def _unknown_key(key: str, fields: Mapping[str, FieldInfo], tree: Tree) -> Refusal:
    group, last = key.partition(".")[0], key.rpartition(".")[2]
    owner = f" for {group}={tree[group]['name']}" if group in GROUPS and group in tree else ""
    # A right name in the wrong group is the likeliest slip, then a misspelling.
    by_last_part = {name.rpartition(".")[2]: name for name in fields}
    guess = by_last_part.get(last) or nearest(key.lstrip("-"), [*fields, *GROUPS])
    guess = guess or by_last_part.get(nearest(last, by_last_part) or "")
    hint = f"Did you mean {guess}?" if guess else "docs/settings.md lists them all"
    return Refusal(f"unknown setting {key!r}{owner}. {hint}")


def _compose_files(choices: Mapping[str, str], catalog: Catalog) -> Tree:
    import hydra  # Imported late: only rank 0 composes.
    from omegaconf import OmegaConf

    with hydra.initialize_config_dir(str(catalog.folder), version_base="1.3"):
        composed = hydra.compose("config", [f"{group}={name}" for group, name in choices.items()])
    return typing.cast(Tree, OmegaConf.to_container(composed, resolve=True))


def _parse_value(key: str, text: str, field: FieldInfo) -> Any:
    """Read a value in Hydra's grammar. Text stays text, whatever characters it has."""
    from hydra.core.override_parser.overrides_parser import OverridesParser
    from hydra.errors import HydraException

    if _is_text(field.annotation):
        return None if text == "null" and field.default is None else _unquote(text)
    if text.lower() == "none":
        return None
    try:
        override = OverridesParser.create().parse_override(f"value={text}")
    except (HydraException, RecursionError):
        return text  # Validation then says what was expected.
    if override.is_sweep_override():
        raise Refusal(f"{key}={text}: give one value, or a list in brackets such as [64,64]")
    return override.value()


def _is_text(annotation: Any) -> bool:
    return annotation is str or any(map(_is_text, typing.get_args(annotation)))


def _unquote(text: str) -> str:
    quoted = len(text) >= 2 and text[0] == text[-1] and text[0] in "'\""
    return text[1:-1] if quoted else text


def _settings_class(part: Tree) -> Any:
    return pkgutil.resolve_name(part["_target_"])


def _model(tree: Tree) -> type[RunSettings]:
    parts: dict[str, Any] = {g: (_settings_class(tree[g]), ...) for g in GROUPS if g in tree}
    return pydantic.create_model("Config", __base__=RunSettings, **parts)


def _explain(error: Any) -> str:
    """Put one of pydantic's errors in the command line's terms."""
    message = error["msg"].removeprefix("Value error, ").removeprefix("Input ")
    key = ".".join(part for part in error["loc"] if isinstance(part, str))
    if key in GROUPS:  # A rule over several fields, which names them itself.
        return str(message)
    message = message.replace("a valid tuple", "a list such as [64,64]")
    message = message.replace("a valid boolean", "true or false").replace("a valid ", "a ")
    message = message.replace("a integer", "a whole number").replace("Tuple should", "should")
    shown = "null" if error["input"] is None else repr(error["input"])
    return f"{key} {message.removeprefix('String ').removeprefix('Value ')}; got {shown}"
