"""MAP-Elites on a budget of CPU time, corrected at some points of that budget."""

import resource
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from refqd_mpi.algorithms.base import Algorithm, Forecast, Row
from refqd_mpi.algorithms.map_elites.algorithm import MapElites
from refqd_mpi.algorithms.map_elites.state import State
from refqd_mpi.common.errors import Refusal
from refqd_mpi.common.memory import Need
from refqd_mpi.common.storage import pack_json, unpack_json
from refqd_mpi.common.trees import Arrays, Storable
from refqd_mpi.evaluator.evaluator import Evaluator

Point = dict[str, Any]
"""What a run had reached within some CPU time, by the names of the leaderboard's columns."""

_COMPILING_GENERATIONS = 2
"""No method compiles anything after this generation."""
_NOTHING = dict.fromkeys(("qd_score", "coverage", "raw_qd_score", "raw_coverage"), 0.0)


def cpu_seconds() -> float:
    """Return the user and system time of this process, and of its children that have ended."""
    children = resource.getrusage(resource.RUSAGE_CHILDREN)
    return time.process_time() + children.ru_utime + children.ru_stime


class Account(NamedTuple):
    """What a run has spent and reached, and the kinds of processor that it ran on."""

    cpu_used: float
    evaluations: int
    points: list[Point]
    processors: list[str]


class BudgetSpent(Exception):
    """Ends the run loop without the generation that overshot, and without a last checkpoint."""

    def __init__(self, account: Account) -> None:
        self.account = account


class TimedState(NamedTuple):
    """The search's own state, and its account."""

    search: State
    account: Account


class Timed(Algorithm[TimedState]):
    """Charges a search the CPU time of its generations, and of nothing between them.

    A point of the budget gets the archive of the last generation that ended within it.

    Args:
        search: one that takes no measurements, since those would be charged.
        budgets: the points' CPU seconds, in rising order.
        correct: returns the scores of a result file's arrays.
        count: returns the episodes that the search's evaluator has played so far.
    """

    def __init__(
        self,
        search: MapElites,
        budgets: Sequence[float],
        correct: Callable[[Storable], Point],
        count: Callable[[], int],
        processor: str,
    ) -> None:
        self._search, self._budgets, self._processor = search, budgets, processor
        self._correct, self._count = correct, count
        self.workload, self.generations = search.workload, search.generations
        self.result_name, self.headline = search.result_name, search.headline

    def memory_needs(self) -> list[Need]:
        return self._search.memory_needs()

    def forecast(self, generations: int) -> Forecast:
        return self._search.forecast(generations)

    def prepare(self, report: Callable[[str], None]) -> None:
        self._search.prepare(report)

    def init(self, evaluator: Evaluator) -> tuple[TimedState, Row]:
        self._rehearse(evaluator)
        return self._advance(evaluator, None, Account(0.0, 0, [], [self._processor]), 0)

    def step(
        self, evaluator: Evaluator, state: TimedState, generation: int
    ) -> tuple[TimedState, Row]:
        return self._advance(evaluator, *state, generation)

    def save(self, evaluator: Evaluator, state: TimedState) -> Storable:
        account = pack_json(state.account._asdict())
        return {**self._search.save(evaluator, state.search), "leaderboard": account}

    def restore(self, evaluator: Evaluator, arrays: Arrays) -> TimedState:
        if "leaderboard" not in arrays:
            raise Refusal("train went on with this run, off the clock; delete the run's folder")
        self._rehearse(evaluator)
        account = Account(**unpack_json(np.array(arrays["leaderboard"])))
        account = account._replace(processors=sorted({*account.processors, self._processor}))
        return TimedState(self._search.restore(evaluator, arrays), account)

    def result(self, evaluator: Evaluator, state: TimedState) -> Storable:
        return self._search.result(evaluator, state.search)

    def reduced_result(self, state: TimedState) -> Arrays:
        return self._search.reduced_result(state.search)

    def _rehearse(self, evaluator: Evaluator) -> None:
        """Run the generations that compile, off the clock, and throw their state away."""
        state, _ = self._search.init(evaluator)
        for generation in range(1, _COMPILING_GENERATIONS + 1):
            state, _ = self._search.step(evaluator, state, generation)

    def _advance(
        self, evaluator: Evaluator, old: State | None, account: Account, generation: int
    ) -> tuple[TimedState, Row]:
        search, played, began = self._search, self._count(), cpu_seconds()
        new, row = (
            search.init(evaluator) if old is None else search.step(evaluator, old, generation)
        )
        used = account.cpu_used + cpu_seconds() - began
        points = account.points
        if passed := [budget for budget in self._budgets[len(points) :] if budget < used]:
            reached: Point = {"cpu_used": account.cpu_used, "evaluations": account.evaluations}
            if old is None:
                reached |= {"generation": None, **_NOTHING}
            else:
                # An archive is immutable, and a generation overwrites no slot that it began with.
                before = search.result(
                    evaluator, new._replace(archive=old.archive, trunk=old.trunk)
                )
                scores = self._correct({**before, "generation": np.array(generation - 1)})
                reached |= {"generation": generation - 1, **scores}
            points = [*points, *({"cpu_time": budget, **reached} for budget in passed)]
        if len(points) == len(self._budgets):
            raise BudgetSpent(account._replace(points=points))
        evaluations = account.evaluations + self._count() - played
        return TimedState(new, Account(used, evaluations, points, account.processors)), row
