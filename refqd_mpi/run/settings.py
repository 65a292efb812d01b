"""The settings of a run that belong to no one algorithm."""

from typing import Annotated, Any, Literal

from pydantic import AfterValidator, Field

from refqd_mpi.cluster.placement import DeviceChoice
from refqd_mpi.cluster.watch import DEFAULT_TIMEOUT
from refqd_mpi.common.settings import Count, Duration, Integer, Natural, Settings


def _one_folder(name: str) -> str:
    if name in ("", ".", "..") or "/" in name:
        raise ValueError("should be the name of one folder, without a slash")
    return name


FolderName = Annotated[str, AfterValidator(_one_folder)]


class RunSettings(Settings):
    seed: Integer = Field(1, ge=0, lt=2**63)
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
    resume: Literal["auto", "never", "must"] = "auto"
    checkpoint_generations: Count | None = None
    checkpoint_time: Duration | None = None
    wandb: bool = False


FREE_TO_CHANGE = frozenset(
    {
        "generations",
        "task.total_steps",
        "max_time",
        "timeout",
        "out",
        "code",
        "run",
        "resume",
        "checkpoint_generations",
        "checkpoint_time",
        "wandb",
    }
)
"""Settings that cannot affect a generation's result. All others must stay as a run began."""


def flatten(tree: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """Return nested settings by their dotted names."""
    flat = {}
    for name, value in tree.items():
        if isinstance(value, dict):
            flat.update(flatten(value, f"{prefix}{name}."))
        else:
            flat[f"{prefix}{name}"] = value
    return flat
