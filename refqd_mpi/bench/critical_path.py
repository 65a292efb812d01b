"""Splits rank 0's critical path into phases, by which of the evaluator's calls it is in."""

import contextlib
from collections.abc import Iterator
from typing import Any

from refqd_mpi.cluster.clock import PathClock
from refqd_mpi.evaluator.evaluator import Evaluator

PHASES = ("evaluate", "store", "train", "alone")
"""Building and playing, writing to the store, the learner, and what rank 0 does by itself."""
_PHASE_OF = dict.fromkeys(("submit", "collect", "evaluate", "build", "fetch"), "evaluate")
_PHASE_OF["commit"] = "store"


class TimedEvaluator:
    """Stands in for an evaluator, and reads the clock around the calls that involve other ranks."""

    def __init__(self, evaluator: Evaluator, clock: PathClock) -> None:
        self._evaluator, self._clock = evaluator, clock
        self._seconds = dict.fromkeys(PHASES, 0.0)
        self._phase, self._since = "alone", clock.now()

    def __getattr__(self, name: str) -> Any:
        found = getattr(self._evaluator, name)
        return self._in(_PHASE_OF[name])(found) if name in _PHASE_OF else found

    @contextlib.contextmanager
    def learning(self, *args: Any, **options: Any) -> Iterator[Any]:
        """Yield what the evaluator's `learning` does, and count the block as training."""
        with self._in("train"), self._evaluator.learning(*args, **options) as team:
            yield team

    def take_seconds(self) -> dict[str, float]:
        """Return each phase's part of the critical path since the last call."""
        self._switch_to(self._phase)
        seconds, self._seconds = self._seconds, dict.fromkeys(PHASES, 0.0)
        return seconds

    @contextlib.contextmanager
    def _in(self, phase: str) -> Iterator[None]:
        outer = self._phase
        self._switch_to(phase)
        yield
        self._switch_to(outer)

    def _switch_to(self, phase: str) -> None:
        now = self._clock.now()
        self._seconds[self._phase] += now - self._since
        self._phase, self._since = phase, now
