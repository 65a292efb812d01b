"""A recipe is all that it takes to build one child: operator, parents' slots, seed and row."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import xxhash
from jax import Array

from refqd_mpi.common.trees import Arrays

RECIPE = np.dtype(
    [("operator", "<i4"), ("parents", "<i4", (2,)), ("seed", "<u4", (2,)), ("row", "<i4")]
)
"""`row` is a row of the context's tables, by default the child's position in its batch."""
_BLOCK_WEIGHTS = 2**16
"""The weights that a vectorised operator makes in one call, so that its arrays stay in cache."""


class DeviceOperator(NamedTuple):
    """An operator for a GPU, which makes all of its children in a chunk at once.

    Attributes:
        arguments: picks or makes a tree of arrays, given (n,) recipes, the context and the number
            of weights. It runs on the host, and should not download the context's arrays.
        build: maps (n, n_parents, weights) parents and that tree to (n, weights) children, in JAX.
            A cheap operator must give the bits that it gives on the host.
        own_context: the entries that only this operator reads. CPUs that play need not get them.
    """

    arguments: Callable[[np.ndarray, Arrays, int], Any]
    build: Callable[[Array, Any], Array]
    own_context: tuple[str, ...] = ()


@dataclass(frozen=True)
class Operator:
    """A pure function that makes children.

    Attributes:
        build: maps (n, n_parents, weights) parents, (n,) recipes and the context
            to (n, weights) children. A cheap operator may overwrite its copy of the parents.
        costly: any rank can repeat a cheap operator's child bit for bit. A costly one builds all
            the children that it is given at once, and those that are kept travel as weights.
        group_size: the most children that a costly operator wants to build at once. Above 1, a
            child's last bits may depend on its group, so the groups depend on the recipes alone.
        vectorised: whether a cheap operator takes many children at once, and gives each the bits
            that it has alone, in an array that it does not keep. Otherwise it is called for one
            child at a time.
        makes_genotypes: if not, its vectors are only for `Evaluator.build`, as parts of a gradient
            are, and a task's bounds do not apply to them.
        on_device: the same for a GPU. Without it, the parents and children pass through the host.
    """

    build: Callable[[np.ndarray, np.ndarray, Arrays], Any]
    n_parents: int
    costly: bool = False
    group_size: int = 1
    vectorised: bool = False
    makes_genotypes: bool = True
    on_device: DeviceOperator | None = None


class Offspring(NamedTuple):
    """Children of one operator."""

    operator: str
    parents: np.ndarray
    """(children, the operator's n_parents) slots."""
    rows: np.ndarray | None = None
    """The (children,) `row` of their recipes, if that is not their position in the batch."""
    seeds: np.ndarray | None = None
    """Their (children, 2) uint32 seeds, if some must share their noise and their start."""

    @staticmethod
    def without_parents(operator: str, size: int) -> "Offspring":
        """Return `size` children of an operator that takes no parents."""
        return Offspring(operator, np.zeros((size, 0), np.int32))


class OperatorTable:
    """The operators of a run, in the same order on every rank."""

    def __init__(self, operators: Mapping[str, Operator]) -> None:
        self._names = list(operators)
        self._operators = list(operators.values())
        self.group_sizes = [operator.group_size for operator in self._operators]
        self._costly = np.array([operator.costly for operator in self._operators])
        self._on_device = np.array([bool(operator.on_device) for operator in self._operators])

    def __getitem__(self, number: int) -> Operator:
        return self._operators[number]

    @property
    def mutates_on_device(self) -> bool:
        """Whether some costly operator has a form for a GPU."""
        return bool((self._costly & self._on_device).any())

    @property
    def own_context(self) -> set[str]:
        """The entries of the context that only such operators read."""
        forms = (operator.on_device for operator in self._operators if operator.costly)
        return {name for form in forms if form for name in form.own_context}

    def recipes(self, groups: Sequence[Offspring], seeds: np.ndarray) -> np.ndarray:
        """Return the groups' recipes in order, given a (2,) seed for each place in the batch."""
        recipes, start = np.zeros(sum(len(group.parents) for group in groups), RECIPE), 0
        for offspring in groups:
            part = recipes[start : start + len(offspring.parents)]
            part["operator"] = self._names.index(offspring.operator)
            part["parents"][:, : offspring.parents.shape[1]] = offspring.parents
            part["row"] = start + np.arange(len(part)) if offspring.rows is None else offspring.rows
            own = offspring.seeds
            part["seed"] = seeds[start : start + len(part)] if own is None else own
            start += len(part)
        return recipes

    def costly(self, recipes: np.ndarray) -> np.ndarray:
        """Return whether each of the (n,) recipes has a costly operator."""
        return self._costly[recipes["operator"]]

    def on_device(self, recipes: np.ndarray) -> np.ndarray:
        """Return whether each of the (n,) recipes has an operator with a form for a GPU."""
        return self._on_device[recipes["operator"]]

    def costly_on_device(self, recipes: np.ndarray) -> np.ndarray:
        """Return whether each of the (n,) recipes is both."""
        return self.costly(recipes) & self.on_device(recipes)

    def groups(self, recipes: np.ndarray, among: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
        """Yield the number of each operator among some (n,) places, and its own of those."""
        numbers = recipes["operator"][among]
        return ((number, among[numbers == number]) for number in np.unique(numbers).tolist())

    def build(self, recipes: np.ndarray, store: np.ndarray, context: Arrays) -> np.ndarray:
        """Return the (len(recipes), weights) children of parents in the (slots, weights) store."""
        numbers = np.bincount(recipes["operator"]).nonzero()[0]
        shape = (len(recipes), store.shape[1])
        is_one_block = len(numbers) == 1 and math.prod(shape) <= _BLOCK_WEIGHTS
        if is_one_block and (operator := self._operators[numbers[0]]).vectorised:  # No copy.
            return np.ascontiguousarray(_cheap(operator, recipes, store, context), np.float32)
        children = np.empty(shape, np.float32)
        for number in numbers:
            operator = self._operators[number]
            chosen = np.flatnonzero(recipes["operator"] == number)
            if operator.costly:
                parents = store[recipes["parents"][chosen, : operator.n_parents]]
                children[chosen] = operator.build(parents, recipes[chosen], context)
                continue
            size = max(1, _BLOCK_WEIGHTS // store.shape[1]) if operator.vectorised else 1
            for start in range(0, len(chosen), size):
                block = recipes.take(rows := chosen[start : start + size])
                # A slice is quicker to fill, and most batches have one operator.
                place = slice(start, start + size) if len(chosen) == len(recipes) else rows
                children[place] = _cheap(operator, block, store, context)
        return children


def _cheap(operator: Operator, recipes: np.ndarray, store: np.ndarray, context: Arrays) -> Any:
    # In memory all first parents come before all second ones, which sums prefer.
    parents = store.take(recipes["parents"].T[: operator.n_parents], axis=0)
    return operator.build(parents.swapaxes(0, 1), recipes, context)


def digest(genotype: np.ndarray) -> int:
    """Return 64 bits that tell whether two ranks built the same weights."""
    return xxhash.xxh3_64_intdigest(genotype.data)
