"""The settings of a run that belong to no task or algorithm."""

import os
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from refqd_mpi.common.paths import anchored
from refqd_mpi.common.settings import Count, Duration, Integer, Natural, Settings

DEFAULT_TIMEOUT = 1800.0
"""The seconds that a rank waits for the others before it gives the job up."""
DeviceChoice = Literal["cpu", "gpu", "learner_gpu"]


def _one_folder(name: str) -> str:
    if name in ("", ".", "..") or "/" in name:
        raise ValueError("should be the name of one folder, without a slash")
    return name


FolderName = Annotated[str, AfterValidator(_one_folder)]
_WholePath = Annotated[
    str, Field(min_length=1), AfterValidator(lambda path: os.path.abspath(anchored(path)))
]


class RunSettings(Settings):
    """The settings whose names have no dot. docs/settings.md says what each one does."""

    seed: Integer = Field(default=1, ge=0, lt=2**63)
    """Every random draw derives from it. A list such as [1,2,3] gives one run for each."""
    init: _WholePath | None = Field(default=None, exclude_if=lambda path: path is None)
    """Another run, whose elites are evaluated afresh as generation 0."""
    typ: Literal["main", "dry", "time"] = "main"
    """`dry` prints the sizes to expect, and `time` times two periods."""
    overlap: bool = False
    """Train on some ranks while the others evaluate. It changes results."""
    engine: Literal["auto", "simd", "xla", "mujoco", "cuda"] = "auto"
    """What runs the physics."""
    chunk_size: Count | None = None
    """The children that one thread evaluates together: by default 16, or all on a GPU."""
    device: Literal["auto", DeviceChoice] = "auto"
    """Where the rollouts and the learner run."""
    learner_ranks: Count | None = None
    """The ranks that share the learner on CPUs, by default as many as gain time."""

    generations: Natural | None = None
    """Stop after this many, in place of task.total_steps. Raise it to extend a run."""
    max_time: Duration | None = None
    """Save and exit 75 after this long, such as 90, 15m or 02:00:00."""
    timeout: Duration = DEFAULT_TIMEOUT
    """The longest that a rank waits for the others."""

    out: Annotated[str, Field(min_length=1)] | None = None
    """The run folder, by default under logs/."""
    code: FolderName = "wang-refqd-icml24"
    """A label in the default folder and in the wandb id."""
    run: FolderName = "normal"
    """Another such label."""
    resume: Literal["auto", "never", "must", "force-allow", "force-must", "overwrite"] = "auto"
    """What to do with a run that is already in the folder."""
    checkpoint_generations: Count | None = None
    """Save after so many generations, by default 1,000."""
    checkpoint_saving_interval: Count | None = None
    """The same, counted in loops."""
    checkpoint_time: Duration | None = None
    """Save after this long, by default 5m."""
    wandb: bool = False
    """Send the metrics to Weights & Biases."""
    n_profile: Integer = 0
    """The loops to trace for TensorBoard."""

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
