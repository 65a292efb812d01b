"""The settings of `reeval`."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Literal

from refqd_mpi.analysis.settings.values import ArchiveName
from refqd_mpi.common.errors import Refusal
from refqd_mpi.common.run_settings import DEFAULT_TIMEOUT, DeviceChoice
from refqd_mpi.common.settings import Count, Described, Duration, Natural

if TYPE_CHECKING:
    from refqd_mpi.analysis.saved import SavedRun


class ReevalSettings(Described):
    """What `reeval` is asked."""

    episodes: Count | None = None
    """For each policy. The default is 512, or 2 for the GA and 20 for GPI."""
    mode: Literal["archive", "actor"] = "archive"
    """Play the elites, or DCRL's actor with each filled cell's centroid as its target."""
    archive: ArchiveName = "stored"
    """With a shared trunk: archive.npz or measured.npz."""
    starts: Literal["random", "scored"] = "random"
    """Start afresh, or repeat the episode that put each elite in the archive."""
    test_num_steps: Natural = 0
    """For the GA: the most steps of an episode, where 0 sets no limit."""
    out: str | None = None
    """The study's file. By default it is in the folder that holds all the runs."""
    engine: Literal["auto", "simd", "xla", "mujoco", "cuda"] = "auto"
    """What runs the physics, by default the run's own. `mujoco` checks a run on MuJoCo in C."""

    @property
    def in_c(self) -> bool:
        """Whether it checks the runs on MuJoCo in C, which is kept apart from their own study."""
        return self.engine == "mujoco"

    def require_only(self, names: Sequence[str], run: "SavedRun") -> None:
        """Refuse any other question, as meaningless to the run's framework."""
        for name, field in ReevalSettings.model_fields.items():
            if name not in (*names, "engine") and getattr(self, name) != field.default:
                framework = run.config["framework.name"]
                raise Refusal(f"{name} means nothing to a {framework} run, such as {run.path}")


class StudySettings(ReevalSettings):
    """The settings of `reeval`: what to play, and where and for how long."""

    device: Literal["auto", DeviceChoice] = "auto"
    """Where the episodes are played."""
    chunk_size: Count | None = None
    """The episodes that one thread plays together, by default as in the run."""
    max_time: Duration | None = None
    """Save and exit 75 after this long, such as 90, 15m or 02:00:00."""
    timeout: Duration = DEFAULT_TIMEOUT
    """The longest that a rank waits for the others."""
