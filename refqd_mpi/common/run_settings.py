"""The settings of a run that belong to no task or algorithm."""

from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from refqd_mpi.common.settings import Count, Duration, Integer, Natural, Settings

DEFAULT_TIMEOUT = 1800.0
"""The seconds that a rank waits for the others before it gives the job up."""
DeviceChoice = Literal["cpu", "gpu", "learner_gpu"]


def _one_folder(name: str) -> str:
    if name in ("", ".", "..") or "/" in name:
        raise ValueError("should be the name of one folder, without a slash")
    return name


FolderName = Annotated[str, AfterValidator(_one_folder)]


class RunSettings(Settings):
    """The settings whose names have no dot. docs/settings.md says what each one does."""

    seed: Integer = Field(default=1, ge=0, lt=2**63)
    typ: Literal["main", "dry", "time"] = "main"
    overlap: bool = False
    engine: Literal["auto", "simd", "xla", "mujoco"] = "auto"
    chunk_size: Count | None = None
    device: Literal["auto", DeviceChoice] = "auto"
    learner_ranks: Count | None = None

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
