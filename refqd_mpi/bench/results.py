"""What `bench` finds, as it is saved in JSON. Times are in seconds."""

import json
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, NonNegativeFloat, PositiveFloat, PositiveInt, ValidationError

from refqd_mpi.common.errors import Refusal
from refqd_mpi.common.storage import FORMAT_VERSION, check_version

Series = Literal["strong", "weak", "calibration", "held out"]


class RolloutRate(BaseModel):
    task: str
    policy: str
    contender: str
    is_peer: bool
    batch: PositiveInt
    steps_per_second: PositiveFloat
    compile_seconds: NonNegativeFloat


class Generation(BaseModel):
    """A typical one of a job."""

    job: str
    ranks: PositiveInt
    threads: PositiveInt
    """Those that play, over all ranks."""
    batch: PositiveInt
    seconds: PositiveFloat
    phases: dict[str, NonNegativeFloat]
    store_seconds: NonNegativeFloat
    """The part of the commit in which all ranks write children to the store."""
    live_steps: float
    bytes: dict[str, NonNegativeFloat]
    weight_bytes: int
    """Those of all its children."""
    qdax_seconds: PositiveFloat | None = None


class Point(Generation):
    series: Series


class Prediction(BaseModel):
    series: Series
    ranks: PositiveInt
    batch: PositiveInt
    seconds: PositiveFloat
    parts: dict[str, NonNegativeFloat]
    bottleneck: str


class Scaling(BaseModel):
    job: str
    measured: list[Point]
    model: dict[str, Any] = {}
    predicted: list[Prediction] = []
    """Both stay empty if the timings were stopped."""

    def points(self, series: Series) -> list[Point]:
        return [point for point in self.measured if point.series == series]

    def predictions(self, series: Series) -> list[Prediction]:
        return [point for point in self.predicted if point.series == series]


class Results(BaseModel):
    format_version: int = FORMAT_VERSION
    command: list[str]
    machine: dict[str, Any]
    rollouts: list[RolloutRate] = []
    generations: list[Generation] = []
    scaling: list[Scaling] = []

    @staticmethod
    def read(path: Path) -> "Results":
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
