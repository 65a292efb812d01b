"""Observations and actions that are more than one array, and the flat vectors that policies use.

A `Space` describes them without Gymnasium, so that a result can store it. Its vector is laid out as
by `gymnasium.spaces.flatten`.
"""

import dataclasses
import itertools
import json
import math
import numbers
from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property
from typing import Any, Literal, NamedTuple

import numpy as np
from pydantic import TypeAdapter, ValidationError

from refqd_mpi.common.errors import Refusal


class Misfit(ValueError):
    """A value does not fit its space, or cannot have one."""


class Leaf(NamedTuple):
    """One array of a `Space`, and its place in the flat vector."""

    path: str
    """Such as `['arm'][0]`. It is empty if the array is the whole."""
    space: "Space"
    columns: slice


@dataclasses.dataclass(frozen=True)
class Space:
    """A tree whose leaves are arrays. Each choice is one-hot in the flat vector.

    Attributes:
        kind: the name of Gymnasium's class.
        keys: those of a Dict's `parts`, in order.
        counts: for each value of a Discrete or MultiDiscrete, the number of its choices.
        starts: the lowest of those choices.
        low, high: the bounds of each value of a Box, in an action.
    """

    kind: Literal["Dict", "Tuple", "Box", "Discrete", "MultiDiscrete", "MultiBinary"]
    parts: tuple["Space", ...] = ()
    keys: tuple[str | int, ...] = ()
    shape: tuple[int, ...] = ()
    dtype: str = "float32"
    counts: tuple[int, ...] = ()
    starts: tuple[int, ...] = ()
    low: tuple[float, ...] = ()
    high: tuple[float, ...] = ()

    @staticmethod
    def of_dict(items: Iterable[tuple[Any, "Space"]]) -> "Space":
        """Return the Dict of these keys and parts, in this order."""
        parts = {int(k) if isinstance(k, numbers.Integral) else k: part for k, part in items}
        for key in (key for key in parts if not isinstance(key, str | int)):
            raise Misfit(f"has the key {key!r}, which is neither a string nor an integer")
        return Space("Dict", tuple(parts.values()), tuple(parts))

    @staticmethod
    def stored(arrays: Mapping[str, np.ndarray], name: str) -> "Space | None":
        """Return the space that `to_array` gave under this name, if there is one."""
        try:
            return TypeAdapter(Space).validate_json(str(arrays[name])) if name in arrays else None
        except ValidationError:
            raise Refusal(f"its {name} is none that this release knows") from None

    def to_array(self) -> np.ndarray:
        """Return it as JSON."""

        def given(fields: list[tuple[str, Any]]) -> dict[str, Any]:
            return {name: value for name, value in fields if value not in ((), "float32")}

        return np.array(json.dumps(dataclasses.asdict(self, dict_factory=given)))

    def __str__(self) -> str:
        if self.kind == "Dict":
            return f"Dict({', '.join(map('{}: {}'.format, self.keys, self.parts))})"
        if self.kind == "Tuple":
            return f"Tuple({', '.join(map(str, self.parts))})"
        if not self.counts:
            return f"{self.kind}{list(self.shape)}"
        counts, starts = (np.reshape(x, self.shape).tolist() for x in (self.counts, self.starts))
        return f"{self.kind}({counts}{f', start={starts}' * any(self.starts)})"

    @cached_property
    def size(self) -> int:
        """The length of the flat vector."""
        if self._is_tree:
            return sum(part.size for part in self.parts)
        return sum(self.counts) or math.prod(self.shape)

    @cached_property
    def leaves(self) -> list[Leaf]:
        """Its arrays, in the order of the flat vector."""
        found = list(self._walk(""))
        edges = itertools.pairwise(itertools.accumulate((x.size for _, x in found), initial=0))
        return [Leaf(*leaf, slice(*ends)) for leaf, ends in zip(found, edges, strict=True)]

    def split(self, value: Any, path: str = "") -> list[Any]:
        """Return a value's part for each of the `leaves`. A Dict ignores keys that it lacks."""
        if not self._is_tree:
            return [value]
        if self.kind == "Dict":
            fits = isinstance(value, Mapping) and all(key in value for key in self.keys)
        else:
            is_row = isinstance(value, tuple | list) or getattr(value, "ndim", 0) > 0
            fits = is_row and len(value) == len(self.parts)
        if not fits:
            got = f"has the keys {list(value)}" if isinstance(value, Mapping) else f"is {value!r}"
            raise Misfit(f"the observation{path} should fit {self}, and {got:.200}")
        return [x for k, part in self._items for x in part.split(value[k], f"{path}[{k!r}]")]

    def join(self, arrays: Iterable[Any]) -> Any:
        """Undo `split`."""
        arrays = iter(arrays)
        if not self._is_tree:
            return next(arrays)
        parts = tuple(part.join(arrays) for part in self.parts)
        return dict(zip(self.keys, parts, strict=True)) if self.kind == "Dict" else parts

    def batch_size(self, value: Any) -> int | None:
        """Return n if each of a value's arrays has n rows, as a vector environment gives them."""
        shapes = [np.shape(part) for part in self.split(value)]
        if self.kind == "Tuple" and not isinstance(value, tuple):
            return None  # Its rows might be whole observations.
        rows = shapes[0][:1]
        fits = shapes == [(*rows, *leaf.space.shape) for leaf in self.leaves]
        return rows[0] if rows and fits else None

    def flatten(self, value: Any, n: int = 1, checks_choices: bool = True) -> np.ndarray:
        """Return a new (n, size) array of an observation, or of a batch of n, without rounding.

        Unless it `checks_choices`, one that lies outside its space is all zeros.
        """
        columns = []
        for (path, space, _), part in zip(self.leaves, self.split(value), strict=True):
            array = _numbers(part)
            if array is None or array.size != n * (width := math.prod(space.shape)):
                got = f"is {part!r:.80}" if array is None else f"has shape {array.shape}"
                raise Misfit(f"the observation{path} should fit {space}, and {got}")
            array = array.reshape(n, width)
            if space.counts:
                array = array.repeat(space.counts, axis=1) == space._choices
                if checks_choices and np.count_nonzero(array) != n * width:
                    raise Misfit(f"the observation{path} is {part}, outside its space, {space}")
            columns.append(array)
        return np.concatenate(columns, axis=1)

    def observations(self, flat: np.ndarray) -> Any:
        """Undo `flatten`. Each new array has its space's type, unless that would change a value."""
        arrays = []
        for _, space, columns in self.leaves:
            own = space._chosen(flat[:, columns]) if space.counts else flat[:, columns]
            with np.errstate(invalid="ignore", over="ignore"):
                typed = own.astype(space.dtype)
            kept = typed if np.array_equal(typed, own) else own.copy()
            arrays.append(kept.reshape(len(flat), *space.shape))
        return self.join(arrays)

    def actions(self, outputs: np.ndarray) -> Any:
        """Return the batch of actions that a policy's (n, size) outputs stand for."""
        return self.join(self._action_arrays(outputs))

    def each_action(self, outputs: np.ndarray) -> list[Any]:
        """Return those n actions one by one, each as an environment's `step` takes it."""
        columns = [
            array.tolist() if leaf.space.kind == "Discrete" else list(map(np.asarray, array))
            for leaf, array in zip(self.leaves, self._action_arrays(outputs), strict=True)
        ]
        return [self.join(row) for row in zip(*columns, strict=True)]

    def is_in(self, *kinds: str) -> np.ndarray:
        """Return (size,) flags: whether each value of the flat vector belongs to such an array."""
        flags = [leaf.space.kind in kinds for leaf in self.leaves]
        return np.repeat(flags, [leaf.space.size for leaf in self.leaves])

    @property
    def is_continuous(self) -> bool:
        """Whether all of its arrays are Boxes."""
        return all(leaf.space.kind == "Box" for leaf in self.leaves)

    @property
    def n_combinations(self) -> int:
        """The number of its actions; 0 if any part is continuous."""
        return 0 if self.is_in("Box").any() else math.prod(map(len, self._alternatives()))

    @cached_property
    def combinations(self) -> np.ndarray:
        """The (n_combinations, size) outputs for every action. The last value varies fastest."""
        rows = itertools.product(*self._alternatives())
        return np.array([np.concatenate(row) for row in rows], np.float32)

    def _alternatives(self) -> Iterator[Any]:
        """Yield for each value of a discrete action the outputs that stand for its choices."""
        for _, space, _ in self.leaves:
            yield from (np.eye(n, dtype=bool) for n in space.counts)
            yield from [([0], [1])] * (space.size * (space.kind == "MultiBinary"))

    def _action_arrays(self, outputs: np.ndarray) -> list[np.ndarray]:
        arrays = []
        for _, space, columns in self.leaves:
            own = outputs[:, columns]
            if space.kind == "Box":
                own = to_bounds(own, *np.array([space.low, space.high], space.dtype))
            else:
                own = (space._chosen(own) if space.counts else own > 0).astype(space.dtype)
            arrays.append(own.reshape(len(outputs), *space.shape))
        return arrays

    def _chosen(self, flat: np.ndarray) -> np.ndarray:
        """Return the (n, values) choices that have the highest of their (n, size) columns."""
        edges = itertools.pairwise(itertools.accumulate(self.counts, initial=0))
        return np.array([flat[:, a:b].argmax(axis=1) for a, b in edges]).T + self.starts

    @cached_property
    def _choices(self) -> np.ndarray:
        """The (size,) number that each column stands for."""
        pairs = zip(self.starts, self.counts, strict=True)
        return np.concatenate([start + np.arange(count) for start, count in pairs])

    @property
    def _is_tree(self) -> bool:
        return self.kind in ("Dict", "Tuple")

    @property
    def _items(self) -> Iterator[tuple[Any, "Space"]]:
        return zip(self.keys or itertools.count(), self.parts, strict=False)

    def _walk(self, path: str) -> Iterator[tuple[str, "Space"]]:
        if not self._is_tree:
            yield path, self
        for key, part in self._items:
            yield from part._walk(f"{path}[{key!r}]")


def to_bounds(actions: np.ndarray, low: np.ndarray, high: np.ndarray) -> np.ndarray:
    """Scale (n, size) actions in [-1, 1] to a Box's bounds, shape and type."""
    middle, reach = (high.astype(float) + low) / 2, (high.astype(float) - low) / 2
    scaled = middle + actions.reshape(len(actions), *low.shape) * reach
    return scaled.clip(low, high).astype(low.dtype)


def describe_spaces(layout: Mapping[str, np.ndarray]) -> str:
    """Name a task's or a result's spaces. A policy suits every task that gives the same text."""
    seen, done = (Space.stored(layout, name) for name in ("observation_space", "action_space"))
    kind = "discrete" if layout["actions_are_discrete"] else "continuous"
    observations = f"in {seen}" if seen else f"of shape {layout['observation_shape'].tolist()}"
    actions = f"actions in {done}" if done else f"{layout['action_size']} {kind} actions"
    return f"observations {observations} and {actions}"


def _numbers(value: Any) -> np.ndarray | None:
    try:
        array = np.asarray(value)
    except ValueError:  # Its rows differ in length.
        return None
    return array if array.dtype.kind in "biuf" else None
