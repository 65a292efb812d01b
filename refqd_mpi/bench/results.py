"""What `bench` finds, as it is saved in JSON. Times are in seconds."""

import json
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, NonNegativeFloat, PositiveFloat, PositiveInt, ValidationError

from refqd_mpi.common.errors import Refusal
from refqd_mpi.common.storage import FORMAT_VERSION, check_version

Series = Literal["strong", "weak", "calibration", "held out"]
PHYSICS = "physics alone"
"""What stands in place of a policy, where recorded actions are played."""


class RolloutRate(BaseModel):
    """The speed of one contender, an engine or a peer, on one task and shape of policy."""

    task: str
    policy: str
    contender: str
    is_peer: bool
    batch: PositiveInt
    steps_per_second: PositiveFloat
    compile_seconds: NonNegativeFloat
    live_steps: PositiveInt | None = None
    """Those of a batch, if only they count. Otherwise every step of an episode is simulated."""


class MujocoRate(RolloutRate):
    """A contender's speed on a MuJoCo task. It has compiled only what the disk cache lacked."""

    frame_skip: PositiveInt
    step_difference: NonNegativeFloat | None = None
    """The 99th percentile of a peer's difference from the kernel, one step after the same state."""


class Generation(BaseModel):
    """The times and the traffic of a job's typical generation."""

    job: str
    ranks: PositiveInt
    threads: PositiveInt
    """The threads that play, over all ranks."""
    batch: PositiveInt
    seconds: PositiveFloat
    phases: dict[str, NonNegativeFloat]
    store_seconds: NonNegativeFloat
    """The part of the commit in which all ranks write children to the store."""
    live_steps: float
    bytes: dict[str, NonNegativeFloat]
    weight_bytes: int
    """The bytes of the weights of all its evaluations."""
    qdax_seconds: PositiveFloat | None = None
    dealt_together: PositiveInt | None = None
    """The children that go to a rank together: 1, unless the engine plays whole chunks."""
    shares_cores: bool = False
    """Whether some node had more ranks than cores, so that the clock says nothing of scaling."""
    critical_path: PositiveFloat | None = None
    """The seconds if each rank had a core of its own. Only `scaling` on CPUs measures it."""
    critical_phases: dict[str, NonNegativeFloat] = {}


class Point(Generation):
    """A generation that was timed for one of the scaling series."""

    series: Series


class Prediction(BaseModel):
    """The cost model's seconds for a generation, in all and by part."""

    series: Series
    ranks: PositiveInt
    batch: PositiveInt
    seconds: PositiveFloat
    parts: dict[str, NonNegativeFloat]
    bottleneck: str


class Scaling(BaseModel):
    """A job's timings on several rank counts, the fitted cost model and its predictions."""

    job: str
    measured: list[Point]
    model: dict[str, Any] = {}
    predicted: list[Prediction] = []
    """These two stay empty if they were not wanted or a signal came."""

    def points(self, series: Series) -> list[Point]:
        """Return the measured generations of one series."""
        return [point for point in self.measured if point.series == series]

    def predictions(self, series: Series) -> list[Prediction]:
        """Return the predicted generations of one series."""
        return [point for point in self.predicted if point.series == series]


class Results(BaseModel):
    """Everything that one `bench` command found, and the machine that it ran on."""

    format_version: int = FORMAT_VERSION
    command: list[str]
    machine: dict[str, Any]
    rollouts: list[RolloutRate] = []
    mujoco: list[MujocoRate] = []
    generations: list[Generation] = []
    scaling: list[Scaling] = []

    @staticmethod
    def read(path: Path) -> "Results":
        """Read a file that `bench json=` saved. Any other file raises a `Refusal`."""
        try:
            found = json.loads(path.read_bytes())
            if isinstance(found, dict) and isinstance(found.get("format_version"), int):
                check_version(path, found["format_version"])
            return Results.model_validate(found)
        except OSError as error:
            raise Refusal(f"cannot read {path}: {error.strerror}") from None
        except ValidationError as error:
            first = error.errors()[0]
            problem = f"{'.'.join(map(str, first['loc']))}: {first['msg']}"
        except (ValueError, RecursionError) as error:
            problem = str(error)
        raise Refusal(f"{path} is not a file that bench json= has saved ({problem})")
