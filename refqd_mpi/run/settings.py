"""Compares a run's settings with those that it began with."""

from typing import Any

from pydantic import BaseModel

from refqd_mpi.common.kwargs import as_text
from refqd_mpi.common.settings import OpenPart

FREE_TO_CHANGE = frozenset(
    {
        "generations",
        "task.total_steps",
        "task.file",  # What it holds is compared by its digest.
        "framework.total_num_gens",
        "framework.save_interval",
        "framework.save_first_gen",
        "max_time",
        "timeout",
        "learner_ranks",
        "out",
        "code",
        "run",
        "resume",
        "checkpoint_generations",
        "checkpoint_time",
        "checkpoint_saving_interval",
        "wandb",
        "n_profile",
        "emitter.repertoire_type",
    }
)
"""Settings that cannot affect a generation's result. All others must stay as a run began."""
UNSET = object()
"""In a change, the value of a parameter that one side lacks."""


def can_be_forced(key: str, value: Any) -> bool:
    """Return whether a stored state still makes sense after this change: rates and step counts."""
    counts = key.startswith("emitter.num_") or key == "emitter.batch_size"
    return counts or (key.startswith("emitter.") and isinstance(value, float))


def defaults_of(settings: BaseModel) -> dict[str, Any]:
    """Return the default of each setting that has one, nested, as `model_dump` would."""
    fields = type(settings).model_fields
    defaults = {name: field.default for name, field in fields.items() if not field.is_required()}
    nested = {name: defaults_of(part) for name, part in settings if isinstance(part, BaseModel)}
    plain = defaults.keys() - nested.keys()
    return settings.model_copy(update=defaults).model_dump(mode="json", include=plain) | nested


def is_parameter(key: str) -> bool:
    """Return whether a dotted key lies within a part's `kwargs`."""
    return key.split(".")[1:2] == ["kwargs"]


def changed_parameters(stored: dict[str, Any], settings: BaseModel) -> dict[str, tuple[Any, Any]]:
    """Return the old and the new value of each parameter that differs, if only in its type.

    A parameter that a function has gained since counts as having had its default.
    """
    changes = {}
    for group, part in settings:
        if isinstance(part, OpenPart):
            new, then = dict(part.kwargs), stored.get(group)
            old = {name: value for name, value in new.items() if name not in part.given_kwargs}
            old |= then.get("kwargs", {}) if isinstance(then, dict) else {}
            for name in new | old:
                if name not in old.keys() & new.keys() or as_text(old[name]) != as_text(new[name]):
                    changes[f"{group}.kwargs.{name}"] = (old.get(name, UNSET), new.get(name, UNSET))
    return changes


def flatten(tree: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """Return nested settings by their dotted names."""
    flat = {}
    for name, value in tree.items():
        if isinstance(value, dict):
            flat.update(flatten(value, f"{prefix}{name}."))
        else:
            flat[f"{prefix}{name}"] = value
    return flat
