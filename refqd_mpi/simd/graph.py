"""A graph of scalar operations that folds constants and merges equal nodes as it grows."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from refqd_mpi.simd.scalars import BOOL, EVALUATE, F32, LANE_TYPES, convert_value
from refqd_mpi.simd.unsupported import Unsupported

Ids = NDArray[np.int64]
"""A traced array: the id of one node per element."""

MAX_NODES = 800_000
_COMMUTATIVE = frozenset({"add", "mul", "and", "or", "xor", "eq"})
_COMPARISONS = frozenset({"lt", "le", "eq"})


class Node(NamedTuple):
    """One scalar.

    `detail` is a constant's bytes, an input's (buffer, element), the (loop, position) of a loop's
    `carry` or `result`, the `Call` of a `call`, or the position of what that has `returned`.
    """

    op: str
    dtype: np.dtype[Any]
    args: tuple[int, ...] = ()
    detail: Any = None


class Call(NamedTuple):
    """A call of a routine that is linked to the kernel, and that maps floats to floats.

    The routine's two arguments are the addresses of its room and of the kernel's table of buffers,
    and its batch is `constant`. The room has a vector for each argument, and then for each result.
    """

    routine: str
    constant: int
    n_results: int


@dataclass
class Loop:
    """A body that runs at most `count` times, and no more once `again` is false in every lane."""

    initial: list[int]
    carries: list[int]
    count: int | None = None
    enter: int | None = None
    """If this is false in every lane, the body never runs."""
    updated: list[int] = field(default_factory=list)
    again: int | None = None
    going: tuple[int, ...] = ()
    """Conditions without which a lane needs nothing of an iteration, but what reads the `flag`."""
    flag: int | None = None
    """The carry that is false in finished lanes. The nodes that read it keep their results."""


class Graph:
    """Nodes in an order in which they can be computed.

    Each node has a scope: the innermost loop whose carries it depends on, or -1. So
    what does not change from one iteration to the next lies outside the loop by
    construction. An inner loop always has a higher number than the loops around it.
    """

    def __init__(self, exact: bool) -> None:
        self.exact = exact
        """Whether the nodes being added must keep the signs of zeros, and NaN from 0 * inf."""
        self.nodes: list[Node] = []
        self.scopes: list[int] = []
        self.loops: list[Loop] = []
        self.exact_nodes: set[int] = set()
        self._values: dict[int, Any] = {}
        self._known: dict[Node, int] = {}
        self._folded: dict[tuple[str, tuple[int, ...], bool], int] = {}
        self._open_loop = -1

    def add(self, node: Node, scope: int | None = None) -> int:
        """Return the id of `node`, appending it unless an equal one exists."""
        if (number := self._known.get(node)) is None:
            if len(self.nodes) >= MAX_NODES:
                raise Unsupported(f"more than {MAX_NODES:,} scalar operations")
            if node.dtype not in LANE_TYPES and node.op not in ("constant", "key"):
                raise Unsupported(f"values of type {node.dtype}")
            number = self._known[node] = self.append(node, scope)
        if self.exact:
            self.exact_nodes.add(number)
        return number

    def append(self, node: Node, scope: int | None = None) -> int:
        """Return the id of a new node, which no equal one will be merged with."""
        scopes = self.scopes
        if scope is None:
            scope = -1
            for arg in node.args:
                if scopes[arg] > scope:
                    scope = scopes[arg]
        self.nodes.append(node)
        scopes.append(scope)
        return len(scopes) - 1

    def inputs(self, buffer: int, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Ids:
        """Return new nodes, with consecutive ids, for the elements of one of a kernel's buffers."""
        ids = [self.add(Node("input", dtype, (), (buffer, k))) for k in range(math.prod(shape))]
        return np.array(ids, np.int64).reshape(shape)

    def constant(self, value: Any, dtype: np.dtype[Any]) -> int:
        """Return the node of a scalar `value`, converted to `dtype`."""
        scalar = np.asarray(value).astype(dtype)[()]
        node = self.add(Node("constant", dtype, (), scalar.tobytes()))
        self._values[node] = scalar
        return node

    def value(self, node: int) -> Any:
        """Return a constant's NumPy scalar, or None for any other node."""
        return self._values.get(node)

    def dtype(self, node: int) -> np.dtype[Any]:
        """Return the type of a node's value."""
        return self.nodes[node].dtype

    def apply(self, op: str, *args: int) -> int:
        """Return the node for an operation of `scalars.EVALUATE`."""
        values = self._values
        dtype = BOOL if op in _COMPARISONS else self.nodes[args[0]].dtype
        if values.keys().isdisjoint(args) and len(args) == 2 and args[0] != args[1]:
            is_swapped = args[0] > args[1] and op in _COMMUTATIVE
            return self.add(Node(op, dtype, args[::-1] if is_swapped else args))
        if (folded := self._folded.get(key := (op, args, self.exact))) is None:
            folded = self._folded[key] = self._fold(op, dtype, args)
        return folded

    def _fold(self, op: str, dtype: np.dtype[Any], args: tuple[int, ...]) -> int:
        if all(arg in self._values for arg in args):
            with np.errstate(all="ignore"):
                return self.constant(EVALUATE[op](*map(self.value, args)), dtype)
        if op in _COMMUTATIVE and args[0] in self._values:  # One spelling for both orders.
            args = args[::-1]
        simpler = self._simplify(op, args)
        return self.add(Node(op, dtype, args)) if simpler is None else simpler

    def select(self, condition: int, if_true: int, if_false: int) -> int:
        """Return a node that is `if_true` where `condition` holds, and otherwise `if_false`."""
        if (known := self.value(condition)) is not None:
            return if_true if known else if_false
        if if_true == if_false:
            return if_true
        return self.add(Node("select", self.dtype(if_true), (condition, if_true, if_false)))

    def convert(self, node: int, dtype: np.dtype[Any]) -> int:
        """Return a node with this one's value in another type, converted as XLA does it."""
        if self.dtype(node) == dtype:
            return node
        if (known := self.value(node)) is not None:
            return self.constant(convert_value(known, dtype), dtype)
        if dtype == BOOL:
            return self.apply("not", self.apply("eq", node, self.constant(0, self.dtype(node))))
        return self.add(Node("convert", dtype, (node,)))

    def bitcast(self, node: int, dtype: np.dtype[Any]) -> int:
        """Return a node that reads this one's bits as another type."""
        if (known := self.value(node)) is not None:
            return self.constant(known.view(dtype), dtype)
        return self.add(Node("bitcast", dtype, (node,)))

    def call(self, call: Call, args: Sequence[int]) -> list[int]:
        """Return the nodes of a routine's results. Equal calls merge, as other nodes do."""
        made = self.add(Node("call", F32, tuple(args), call))
        return [self.add(Node("returned", F32, (made,), k)) for k in range(call.n_results)]

    def loop(self, initial: Sequence[int], body: Callable[[Loop], None]) -> list[int]:
        """Add a loop, and return the last values of its carries.

        `body` traces an iteration from the loop's `carries`, and fills in its other fields.
        """
        number, outer = len(self.loops), self._open_loop

        def placeholders(op: str, scope: int, args: tuple[int, ...]) -> list[int]:
            return [
                self.add(Node(op, self.dtype(node), args, (number, position)), scope)
                for position, node in enumerate(initial)
            ]

        self.loops.append(loop := Loop(list(initial), placeholders("carry", number, ())))
        self._open_loop = number
        body(loop)
        self._open_loop = outer
        results = placeholders("result", outer, (self.add(Node("loop", BOOL, (), number), outer),))
        # What every iteration gives alike stays in sight, above all a constant.
        pairs = zip(loop.updated, results, strict=True)
        return [x if self.scopes[x] < number and loop.enter is None else last for x, last in pairs]

    def loop_flags(self) -> frozenset[int]:
        """Return the carries that tell in which lanes their loops are still going."""
        return frozenset(loop.flag for loop in self.loops if loop.flag is not None)

    def live(self, outputs: Iterable[int]) -> list[int]:
        """Return the nodes that `outputs` depend on, in order."""
        seen: set[int] = set()
        pending = list(outputs)
        while pending:
            if (node := pending.pop()) not in seen:
                seen.add(node)
                pending += self.dependencies(node)
        return sorted(seen)

    def dependencies(self, number: int) -> tuple[int, ...]:
        """Return the nodes that a node is computed from, in this iteration or an earlier one."""
        op, _, args, detail = self.nodes[number]
        if detail is None or op not in ("loop", "carry", "result"):
            return args
        if op == "loop":
            loop = self.loops[detail]
            return (*loop.going, *(test for test in (loop.enter, loop.again) if test is not None))
        loop, position = self.loops[detail[0]], detail[1]
        is_seen = op == "carry" or loop.enter is not None
        return (*args, loop.updated[position], *[loop.initial[position]] * is_seen)

    def _simplify(self, op: str, args: tuple[int, ...]) -> int | None:
        """Return a cheaper node of equal value, if there is one.

        Unless `exact`, 0 * x and 0 / x become 0 whatever x is, and x + 0 keeps a zero's sign.
        Most of a robot model's constants are 0, so this is where most of the speed comes from.
        """
        first = args[0]
        if len(args) == 1:
            undoes = op in ("neg", "not") and self.nodes[first].op == op
            return self.nodes[first].args[0] if undoes else None
        second = args[1]
        left, right = self.value(first), self.value(second)
        is_float = self.dtype(first) == F32
        if self.exact and is_float and 0 in (left, right):
            changes_nothing = right == 0 and op == ("add" if np.signbit(right) else "sub")
            return first if changes_nothing else None
        if right == 0 and op in ("add", "sub", "or", "xor"):
            return first
        if right == 0 and op in ("mul", "and"):
            return second
        if right == 1 and op in ("mul", "div"):
            return first
        if right == 1 and self.dtype(first) == BOOL and op in ("and", "or"):
            return first if op == "and" else second
        if right == -1 and op == "mul":
            return self.apply("neg", first)
        if left == 0 and op == "div" and is_float:
            return first
        if right is not None and op == "div" and is_float and 1e-30 < abs(right) < 1e30:
            return self.apply("mul", first, self.constant(1 / right, F32))
        if first == second and op in ("and", "or"):
            return first
        return None


def each(function: Callable[..., int], *arrays: Ids | int) -> Ids:
    """Apply a function of node ids to arrays of them, with NumPy's broadcasting."""
    spread = np.broadcast_arrays(*arrays)
    results = [function(*args) for args in zip(*(a.ravel().tolist() for a in spread), strict=True)]
    return np.array(results, np.int64).reshape(spread[0].shape)
