"""Compares a run's settings with those that it began with."""

from typing import Any

from pydantic import BaseModel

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


def flatten(tree: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """Return nested settings by their dotted names."""
    flat = {}
    for name, value in tree.items():
        if isinstance(value, dict):
            flat.update(flatten(value, f"{prefix}{name}."))
        else:
            flat[f"{prefix}{name}"] = value
    return flat
