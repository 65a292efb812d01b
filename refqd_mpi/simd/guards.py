"""Finds values that are zero unless a condition holds, so that a kernel can skip them.

Code written for `vmap` switches work off by multiplying with a flag. MJX does so for every contact
that could happen, and then solves for all of them, though few are active. Such a flag is the
*guard* of everything that it makes zero. Like the folding of `0 * x`, this applies only to nodes
that need not be exact.

A guarded value is masked wherever it meets one that has not the same guard. So a lane's results
are the same whether the work was skipped, or done for the sake of another lane.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable
from functools import reduce
from typing import NamedTuple

from refqd_mpi.simd.graph import Graph, Node
from refqd_mpi.simd.scalars import BOOL, F32

_FEWEST_NODES = 100
"""A guard of fewer saves less than its branches cost."""


class Guarded(NamedTuple):
    """What `mask_guarded` made of a graph."""

    outputs: list[int]
    order: list[int]
    """The nodes that may be needed, each after its arguments."""
    guards: frozenset[int]
    carries: dict[int, int]
    """The guard of each loop carry that has one."""


def mask_guarded(graph: Graph, outputs: Iterable[int]) -> Guarded:
    """Rewrite the graph in place, so that a guarded value is read only where its guard holds.

    The terms of a sum are grouped by their guards. Each group is added to a running total by an
    `accumulate` node, whose arguments are the guard, the total so far and the group's sum.
    """
    live = graph.live(outputs := list(outputs))
    counts = Counter(_infer(graph, live, None).values())
    worthwhile = frozenset(guard for guard, count in counts.items() if count >= _FEWEST_NODES)
    if not worthwhile:
        return Guarded(outputs, live, worthwhile, {})
    return _Rewriter(graph, _infer(graph, live, worthwhile)).rewrite(live, outputs)


def _infer(graph: Graph, live: list[int], allowed: Collection[int] | None) -> dict[int, int]:
    """Return each node's guard. A carry keeps its first one, unless an iteration loses that."""
    nodes = graph.nodes
    carries = {nodes[node].detail: node for node in live if nodes[node].op == "carry"}
    barred = {nodes[node].detail for node in live if nodes[node].op == "result"}
    while True:
        guards = _propagate(graph, live, allowed, barred)
        lost = {
            (loop, position)
            for (loop, position), carry in carries.items()
            if carry in guards and guards[carry] != guards.get(graph.loops[loop].updated[position])
        }
        if not lost:
            return guards
        barred |= lost


def _propagate(
    graph: Graph, live: list[int], allowed: Collection[int] | None, barred: set[tuple[int, int]]
) -> dict[int, int]:
    guards: dict[int, int] = {}
    flags, has_guard = graph.loop_flags(), guards.keys()
    for number in live:
        op, dtype, args, detail = graph.nodes[number]
        guard = None
        if op == "carry":
            if detail not in barred and number not in flags:
                guard = guards.get(graph.loops[detail[0]].initial[detail[1]])
        elif number in graph.exact_nodes:
            continue
        elif not has_guard.isdisjoint(args):
            if flags.isdisjoint(args):
                guard = _of_result(graph, op, args, [guards.get(arg) for arg in args])
        elif op == "convert" and dtype == F32 and graph.dtype(args[0]) == BOOL:
            guard = args[0] if allowed is None or args[0] in allowed else None
        if guard is not None:
            guards[number] = guard
    return guards


def _of_result(
    graph: Graph, op: str, args: tuple[int, ...], guards: list[int | None]
) -> int | None:
    """Return the guard of an operation on arguments of which some have one."""
    if op in ("mul", "and"):  # The older guard is the one that more nodes are likely to share.
        return min(guard for guard in guards if guard is not None)
    if op in ("neg", "abs", "convert") or (op == "div" and graph.dtype(args[0]) == F32):
        return guards[0]
    if op in ("add", "sub", "or", "lt", "select"):
        pairs = zip(args[-2:], guards[-2:], strict=True)
        distinct = {guard for arg, guard in pairs if graph.value(arg) != 0}
        return distinct.pop() if len(distinct) == 1 else None
    return None


class _Rewriter:
    def __init__(self, graph: Graph, guards: dict[int, int]) -> None:
        self._graph, self._guards = graph, guards
        self._order: list[int] = []
        self._masked: dict[int, int] = {}

    def rewrite(self, live: list[int], outputs: list[int]) -> Guarded:
        graph, guards = self._graph, self._guards
        partial_sums, has_guard = self._partial_sums(live, outputs), guards.keys()
        for number in live:
            if number in partial_sums:
                continue
            node = graph.nodes[number]
            if self._is_sum(number):
                self._regroup(number, partial_sums)
            elif not has_guard.isdisjoint(node.args):
                args = tuple(self._mask(arg, guards.get(number)) for arg in node.args)
                graph.nodes[number] = node._replace(args=args)
            self._order.append(number)

        for number in live:
            op, _, _, detail = graph.nodes[number]
            if op in ("carry", "result"):
                loop, position = graph.loops[detail[0]], detail[1]
                for values in (loop.initial, loop.updated)[op == "result" and loop.enter is None :]:
                    values[position] = self._mask(values[position], guards.get(number))
            elif op == "loop":
                loop = graph.loops[detail]
                loop.enter, loop.again = (
                    None if test is None else self._mask(test) for test in (loop.enter, loop.again)
                )
        outputs = [self._mask(node) for node in outputs]
        carries = {node: guard for node, guard in guards.items() if graph.nodes[node].op == "carry"}
        return Guarded(outputs, self._order, frozenset(guards.values()), carries)

    def _is_sum(self, number: int) -> bool:
        node = self._graph.nodes[number]
        is_free = number not in self._guards and number not in self._graph.exact_nodes
        return node.op == "add" and node.dtype == F32 and is_free

    def _partial_sums(self, live: list[int], outputs: list[int]) -> set[int]:
        """Return the sums that only serve as a term of a larger one in the same loop."""
        graph = self._graph
        uses = Counter([*outputs, *(arg for node in live for arg in graph.dependencies(node))])
        return {
            arg
            for node in filter(self._is_sum, live)
            for arg in graph.nodes[node].args
            if uses[arg] == 1 and self._is_sum(arg) and graph.scopes[arg] == graph.scopes[node]
        }

    def _regroup(self, root: int, partial_sums: set[int]) -> None:
        graph, inner, pending = self._graph, [], list(self._graph.nodes[root].args)
        groups: dict[int, list[int]] = defaultdict(list)
        while pending:
            if (term := pending.pop()) in partial_sums:
                inner.append(term)
                pending += graph.nodes[term].args
            else:
                groups[self._guards.get(term, -1)].append(term)
        if set(groups) == {-1}:
            self._order += sorted(inner)
            return
        scope, plain = graph.scopes[root], groups.pop(-1, None) or [graph.constant(0, F32)]
        total = self._append(Node("copy", F32, (self._sum(plain),)), scope)
        for guard in sorted(groups):
            step = Node("accumulate", F32, (guard, total, self._sum(groups[guard])))
            total = self._append(step, scope)
        graph.nodes[root] = graph.nodes[self._order.pop()]

    def _sum(self, terms: list[int]) -> int:
        return reduce(lambda a, b: self._append(Node("add", F32, (a, b))), sorted(terms))

    def _mask(self, value: int, readers_guard: int | None = None) -> int:
        if (guard := self._guards.get(value)) in (None, readers_guard):
            return value
        if value not in self._masked:
            assert guard is not None
            zero = self._graph.constant(0, dtype := self._graph.dtype(value))
            self._masked[value] = self._append(Node("select", dtype, (guard, value, zero)))
        return self._masked[value]

    def _append(self, node: Node, scope: int | None = None) -> int:
        self._order.append(number := self._graph.append(node, scope))
        return number
