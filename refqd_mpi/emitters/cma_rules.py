"""How CMA-ME and CMA-MAE rank a strategy's children, select its parents and decide to restart it.

The rules and their names are those of pyribs (Tjanaka et al., GECCO 2023).
"""

from typing import Literal, NamedTuple

import numpy as np

from refqd_mpi.archives.base import AddInfo, Entries, Status

Ranker = Literal["imp", "2imp", "obj", "2obj", "rd", "2rd"]
SelectionRule = Literal["mu", "filter"]
RestartRule = Literal["basic", "no_improvement"]

_FLAT = 1e-12
"""Values closer than this give no direction. For those below 1, it is a share of them."""


class Rules(NamedTuple):
    """The rules of all an emitter's strategies.

    Attributes:
        ranker: by improvement, by fitness (`obj`) or along a random direction of the descriptors
            (`rd`). After a 2, children in new cells come first, and then the others that passed.
        selection_rule: the parents are the better half (`mu`), or as many as passed (`filter`).
        restart_rule: with `no_improvement`, a strategy also restarts if none passed.
        restart_period: the generations after which all restart, if ever.
    """

    ranker: Ranker = "imp"
    selection_rule: SelectionRule = "mu"
    restart_rule: RestartRule = "basic"
    restart_period: int | None = None

    def select(
        self, children: Entries, added: AddInfo, sizes: np.ndarray, directions: np.ndarray
    ) -> list[np.ndarray | None]:
        """Return the indices of each strategy's parents, best first, or None to restart it.

        The children are those of each strategy in turn, which has (strategies,) `sizes` of them
        and one of (strategies, descriptor size) `directions`. Failures come last, and ties go to
        the earlier child.
        """
        owners, firsts = np.arange(len(sizes)).repeat(sizes), sizes.cumsum() - sizes
        values = self._values(children, added, directions[owners])
        stages = added.status * self.ranker.startswith("2")
        ranking = np.lexsort((-values, -stages, owners))

        best, worst = ranking[firsts], ranking[firsts + sizes - 1]
        tolerance = _FLAT * np.minimum(1, np.abs(values[best]))
        restarts = (stages[best] == stages[worst]) & (values[best] <= values[worst] + tolerance)
        passed = np.bincount(owners[added.status != Status.NOT_ADDED], minlength=len(sizes))
        if self.restart_rule == "no_improvement":
            restarts |= passed == 0
        ends = firsts + (passed if self.selection_rule == "filter" else sizes // 2)
        spans = zip(firsts.tolist(), ends.tolist(), restarts.tolist(), strict=True)
        return [None if restart else ranking[first:end] for first, end, restart in spans]

    @np.errstate(invalid="ignore", over="ignore")  # A failure's descriptors may be anything.
    def _values(self, children: Entries, added: AddInfo, directions: np.ndarray) -> np.ndarray:
        if self.ranker.endswith("imp"):
            return added.improvement
        by_fitness = self.ranker.endswith("obj")
        values = children.fitness if by_fitness else (children.descriptors * directions).sum(axis=1)
        return np.where(children.finite, values.astype(np.float64), -np.inf)
