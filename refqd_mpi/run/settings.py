"""The settings of a run that belong to no one algorithm."""

from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BaseModel, Field, model_validator

from refqd_mpi.cluster.placement import DeviceChoice
from refqd_mpi.cluster.watch import DEFAULT_TIMEOUT
from refqd_mpi.common.settings import Count, Duration, Integer, Natural, Settings


def _one_folder(name: str) -> str:
    if name in ("", ".", "..") or "/" in name:
        raise ValueError("should be the name of one folder, without a slash")
    return name


FolderName = Annotated[str, AfterValidator(_one_folder)]


class RunSettings(Settings):
    seed: Integer = Field(default=1, ge=0, lt=2**63)
    typ: Literal["main", "dry", "time"] = "main"
    overlap: bool = False
    engine: Literal["auto", "simd", "xla"] = "auto"
    chunk_size: Count | None = None
    device: Literal["auto", DeviceChoice] = "auto"

    generations: Natural | None = None
    max_time: Duration | None = None
    timeout: Duration = DEFAULT_TIMEOUT

    out: Annotated[str, Field(min_length=1)] | None = None
    code: FolderName = "wang-refqd-icml24"
    run: FolderName = "normal"
    resume: Literal["auto", "never", "must", "force-allow", "force-must", "overwrite"] = "auto"
    checkpoint_generations: Count | None = None
    checkpoint_saving_interval: Count | None = None
    checkpoint_time: Duration | None = None
    wandb: bool = False
    n_profile: Integer = 0

    @model_validator(mode="after")
    def _no_two_answers_to_one_question(self) -> Self:
        if self.typ == "time" and self.generations is not None:
            raise ValueError("typ=time runs for two periods, so leave out generations")
        if self.checkpoint_generations and self.checkpoint_saving_interval:
            raise ValueError(
                "give checkpoint_generations or checkpoint_saving_interval, which counts loops, "
                "but not both"
            )
        return self


FREE_TO_CHANGE = frozenset(
    {
        "generations",
        "task.total_steps",
        "framework.total_num_gens",
        "framework.save_interval",
        "framework.save_first_gen",
        "max_time",
        "timeout",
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
    plain = settings.model_copy(
        update={k: f.default for k, f in fields.items() if not f.is_required()}
    )
    parts = {name for name, value in settings if isinstance(value, BaseModel)}
    required = {name for name, field in fields.items() if field.is_required()}
    nested = {name: defaults_of(getattr(settings, name)) for name in parts}
    return plain.model_dump(mode="json", exclude=parts | required) | nested


def flatten(tree: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """Return nested settings by their dotted names."""
    flat = {}
    for name, value in tree.items():
        if isinstance(value, dict):
            flat.update(flatten(value, f"{prefix}{name}."))
        else:
            flat[f"{prefix}{name}"] = value
    return flat
