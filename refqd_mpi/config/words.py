"""Reads the `key=value` words of a command line, in Hydra's grammar."""

import itertools
import typing
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

from pydantic import ValidationError
from pydantic.fields import FieldInfo

from refqd_mpi.common.errors import Refusal, nearest
from refqd_mpi.common.run_settings import RunSettings
from refqd_mpi.common.settings import Settings, explain
from refqd_mpi.config.catalog import GROUPS, Catalog

_LONGEST_WORD = 4096
CommandSettings = TypeVar("CommandSettings", bound=Settings)


class UnknownSetting(Refusal):
    """A key that a run does not have, although a run of another task or emitter might."""

    def __init__(self, key: str, message: str) -> None:
        super().__init__(message)
        self.key = key


def split_words(words: Sequence[str], catalog: Catalog) -> dict[str, str]:
    """Return each key's value as it was typed."""
    texts: dict[str, str] = {}
    for word in words:
        if len(word) > _LONGEST_WORD:
            raise Refusal(f"{word[:40]}... is longer than {_LONGEST_WORD} characters")
        key, equals, text = word.partition("=")
        if not (key and equals):
            raise _stray_word(word, catalog)
        key = key.lstrip("+")  # Hydra's marks for a key that no file sets; most have defaults.
        if texts.setdefault(key, text) != text:
            raise Refusal(f"{key} is given twice, as {texts[key]!r} and as {text!r}")
    return texts


def parse_value(key: str, text: str, field: FieldInfo) -> Any:
    """Return one setting's value. Text stays text, whatever characters it has."""
    if is_text(field):
        return None if text == "null" and field.default is None else unquote(text)
    if text.lower() == "none" and field.default is None:
        return None
    if (override := _parse(text)) is None:
        return text  # Validation then says what was expected.
    return _one_value(key, text, override)


def parse_data(key: str, text: str, in_a_file: bool = False) -> Any:
    """Return a value that may be of any type. Commas are text if it is `in_a_file`."""
    if text == "None":
        return None
    override = _parse(text)
    if override is None and text.startswith(("[", "{", "(")):
        raise Refusal(
            f"{key}={text} cannot be read. Write a list as [1,2] and a mapping as {{a:1,b:2}}, "
            "and put text with other marks in quotes"
        )
    if override is None or (in_a_file and override.is_sweep_override()):
        return text
    value = _one_value(key, text, override)
    return unquote(text) if isinstance(value, str) else value


def _one_value(key: str, text: str, override: Any) -> Any:
    if override.is_sweep_override():
        raise Refusal(
            f"{key}={text}: give one value, or a list in brackets such as [64,64]. "
            "For one run per value, use the command sweep"
        )
    return override.value()


def command_settings(texts: Mapping[str, str], model: type[CommandSettings]) -> CommandSettings:
    """Return a command's own settings, from those of `texts` that it has."""
    fields = model.model_fields
    values = {key: parse_value(key, texts[key], fields[key]) for key in fields if key in texts}
    try:
        return model.model_validate(values)
    except ValidationError as error:
        raise Refusal(explain(error)[1]) from None


def alternatives(text: str, most: int) -> list[str]:
    """Return the values of `a,b,c` or `range(1,6)`, stopping after `most` + 1 of them."""
    override = _parse(text)
    if override is None or not override.is_discrete_sweep():
        return [text]
    values = itertools.islice(override.sweep_string_iterator(), most + 1)
    # Hydra escapes MODULE:NAME, and the spaces in a path.
    return [value.replace("\\:", ":").replace("\\ ", " ") for value in values]


def is_text(field: FieldInfo) -> bool:
    """Return whether a setting takes a string, so that its value must not be parsed."""

    def admits_text(annotation: Any) -> bool:
        return annotation is str or any(map(admits_text, typing.get_args(annotation)))

    return admits_text(field.annotation)


def unquote(text: str) -> str:
    """Return the text without the one pair of quotes that encloses it, if there is one."""
    quoted = len(text) >= 2 and text[0] == text[-1] and text[0] in "'\""
    return text[1:-1] if quoted else text


def _parse(text: str) -> Any:
    # Imported late: only rank 0 parses.
    from hydra.core.override_parser.overrides_parser import OverridesParser
    from hydra.errors import HydraException

    try:
        return OverridesParser.create().parse_override(f"value={text}")
    except (HydraException, RecursionError):
        return None


def _stray_word(word: str, catalog: Catalog) -> Refusal:
    if word in ("-m", "--multirun"):
        return Refusal(
            f"leave out Hydra's {word}. For one run per value, use the command sweep, as in "
            "sweep task=ant_uni,hopper_uni seed=1,2"
        )
    meanings = {
        **{name: f"{name}=..." for name in (*GROUPS, *RunSettings.model_fields)},
        **{name: f"{group}={name}" for group in GROUPS for name in catalog.choices(group)},
        **{name: f"the command {name}, as the first word" for name in catalog.commands},
    }
    guess = nearest(word.lstrip("-"), meanings)
    hint = f"Did you mean {meanings[guess]}?" if guess else "See --help"
    return Refusal(f"{word!r} is neither a command nor key=value, with no spaces around =. {hint}")
