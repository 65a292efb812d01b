"""Tasks whose genotype is the argument of a function."""

import functools
import time
from collections.abc import Iterable
from typing import Any, ClassVar, Self

import numpy as np
from pydantic import Field, model_validator

from refqd_mpi import definitions
from refqd_mpi.common import randomness
from refqd_mpi.common.errors import Failure, Refusal
from refqd_mpi.common.extras import shapes_of
from refqd_mpi.common.settings import Count, Integer
from refqd_mpi.common.user_code import blaming, is_import_path
from refqd_mpi.tasks.base import Task, TaskSpec, Video, descriptor_fields
from refqd_mpi.tasks.fingerprint import digest_of, fingerprint, require_pure, with_extras
from refqd_mpi.tasks.genotype_ranges import axes_for, first_ranges, genotype_fields
from refqd_mpi.tasks.numerics import fixed_numerics, float64_is_on, narrow_bounds
from refqd_mpi.tasks.scorer import Scorer

_SAMPLE_SIZE = 4
_SLOW_SECONDS = 3.0


class VectorTask(Task):
    """A task that scores a vector. Its name is the import path of a user's `FunctionTask`."""

    family: ClassVar[str] = "Vector"
    default_emitter: ClassVar[str] = "ME"

    episode_len: Count = Field(1, le=1)
    total_steps: Integer = Field(1_000_000, ge=1)

    @model_validator(mode="after")
    def _with_a_seed_for_each_child(self) -> Self:
        assert self.definition
        float64_is_on(self.name)  # Before the run turns it off.
        if "random_starts" in self.model_fields_set:
            return self
        return self.model_copy(update={"random_starts": self.definition.stochastic})

    @property
    def definition(self) -> definitions.FunctionTask:
        """The function and its bounds. A built-in task overrides this."""
        return self.source.find(definitions.FunctionTask)

    @property
    def holds_interpreter(self) -> bool:
        return not self.definition.jit

    @property
    def wants_large_chunks(self) -> bool:
        return self.definition.batched

    @property
    def is_separable(self) -> bool:
        """Whether a genotype's scores are the same beside any others."""
        return not (self.definition.jit or self.definition.batched)

    @property
    def is_deterministic(self) -> bool:
        return self.definition.jit and not self.definition.stochastic

    @property
    def separate_starts(self) -> bool:
        """A Python function may draw from the global generators, which its start key seeds."""
        return self.random_starts or not (self.definition.jit or self.definition.stochastic)

    @property
    def spec(self) -> TaskSpec:
        definition = self.definition
        is_float32 = definition.jit and not float64_is_on(self.name)
        return TaskSpec(
            (0,),
            int(definition.size),
            fitness_dtype=np.float32 if is_float32 else np.float64,
            **genotype_fields(definition),
            **descriptor_fields(definition),
        )

    def scorer(self, chunk_size: int) -> Scorer:
        """Return what calls the function on chunks of at most `chunk_size` genotypes."""
        definition = self.definition
        return Scorer(
            definition.function,
            chunk_size,
            definition.jit,
            batched=definition.batched,
            stochastic=definition.stochastic,
            descriptor_size=len(definition.descriptor_bounds),
            float64=float64_is_on(self.name),
            name=f"task={self.name}",
            n_objectives=len(definition.reference_point) or 1,
        )

    def check_new_run(self) -> None:
        if is_import_path(self.name) and self.definition.jit:
            with blaming(self.name):
                require_pure(f"task={self.name}", fingerprint(self._trace()), self._trace)

    def notes(self) -> list[str]:
        definition = self.definition
        notes = narrow_bounds(self.name, "genotypes", first_ranges(self.spec))
        notes += narrow_bounds(self.name, "descriptors", definition.descriptor_bounds)
        if not definition.jit and len(set(_sampled(self))) > 1:
            notes.append(
                f"{self.name} gives other results when it is called again, so the run depends on "
                "its ranks and does not resume exactly. Keep nothing between calls, and draw from "
                "the generator that stochastic=True gives it"
            )
        return notes

    def fingerprint(self) -> str | None:
        if not is_import_path(self.name):
            return None
        if self.definition.jit:
            return fingerprint(self._trace())
        digests = set(_sampled(self))
        return digests.pop() if len(digests) == 1 else None

    def _trace(self) -> Any:
        with fixed_numerics():
            return self.scorer(1).trace(*_sample(self.spec, 1))

    def video(self, genotype: np.ndarray) -> Video:
        """Return one picture of a (size,) genotype: the definition's own, or else bars."""
        from refqd_mpi.tasks.pictures import as_picture, draw_ranges, draw_values

        def draw(_: int) -> Any:
            definition = self.definition
            if definition.draw:
                return as_picture(definition.draw(genotype))
            low, high = axes_for(self.spec, genotype)
            if np.ndim(low):
                return draw_ranges(genotype, low, high)
            return draw_values(genotype, float(low), float(high))

        return Video(1, 1.0, draw)


def _sample(spec: TaskSpec, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return (count, size) genotypes and (count, 2) keys, which are always the same."""
    rng = randomness.generator(0, "sample")
    genotypes = np.array([spec.random_vector(rng) for _ in range(count)], np.float32)
    return genotypes, randomness.keys(0, "sample", 0, count)


@functools.cache
def _sampled(task: VectorTask) -> list[str]:
    """Score a few genotypes twice, or one if the function is slow, and return both digests."""
    genotypes, keys = _sample(task.spec, _SAMPLE_SIZE)
    score = task.scorer(1)

    def digests(rows: Iterable[int]) -> str:
        with fixed_numerics():
            found = (score(genotypes[[row]], keys[[row]]) for row in rows)
            return "".join(with_extras(digest_of(x[:3]), shapes_of(x.extras)) for x in found)

    try:
        first, began = digests([0]), time.monotonic()  # The first call may load or compile.
        found = [first, digests([0])]
        if time.monotonic() - began > _SLOW_SECONDS:
            return found
        return [start + digests(range(1, _SAMPLE_SIZE)) for start in found]
    except (Failure, Refusal):
        raise
    except Exception:  # It may refuse these genotypes, or a repeat. A real fault shows in the run.
        return []
