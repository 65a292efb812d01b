"""Orders a graph's nodes into blocks of straight-line code, some of which a kernel can skip."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Literal

from refqd_mpi.simd.graph import Graph
from refqd_mpi.simd.guards import Guarded
from refqd_mpi.simd.scalars import F32

_ALWAYS = -1
_FEWEST_TO_SKIP = 6
_CHEAP = frozenset({"add", "sub", "mul", "neg", "input", "returned"})


@dataclass
class Block:
    """Nodes to compute, then values to copy, and then perhaps a turn in a loop."""

    nodes: list[int] = field(default_factory=list)
    condition: tuple[int, ...] = ()
    """The block is skipped unless all of these hold in some lane."""
    copies: list[tuple[int, int]] = field(default_factory=list)
    """Pairs of a loop's carry or result, and its new value."""
    edge: tuple[Literal["enter", "test", "repeat"], int] | None = None
    """What follows the block, and the number of that loop."""
    holds: list[int] = field(default_factory=list)
    """Further values that must last until the block's end."""


def schedule(graph: Graph, guarded: Guarded, longest: float) -> list[Block]:
    """Return the blocks that compute the outputs. The last is never skipped.

    Args:
        longest: about the most nodes in a block that is never skipped.
    """
    blocks = _Scheduler(graph, guarded, longest).blocks(-1, guarded.outputs, set())
    _last_of(blocks).holds += guarded.outputs
    return blocks


def _needs(graph: Graph, guarded: Guarded) -> dict[int, int]:
    """Map each live node to the guard without which nothing reads it, or to `_ALWAYS`."""
    needs = dict.fromkeys([*guarded.outputs, *guarded.guards], _ALWAYS)
    nodes, scopes, flags = graph.nodes, graph.scopes, graph.loop_flags()

    def read(values: Iterable[int], need: int) -> None:
        for value in values:
            if needs.setdefault(value, need) != need:
                needs[value] = _ALWAYS

    for number in guarded.order:
        if nodes[number].op in ("loop", "carry", "result"):
            read([number], _ALWAYS)
            read(graph.dependencies(number), guarded.carries.get(number, _ALWAYS))
    for number in reversed(guarded.order):
        if (need := needs.get(number)) is None:
            continue
        op, dtype, args, detail = nodes[number]
        # A skipped value is any bits at all, which must not become a divisor or an address.
        can_trap = detail is not None or (op == "div" and dtype != F32)
        if need != _ALWAYS and (
            can_trap or scopes[need] > scopes[number] or not flags.isdisjoint(args)
        ):
            need = needs[number] = _ALWAYS
        if need == _ALWAYS and op in ("select", "accumulate") and args[0] in guarded.guards:
            taken, other = args[1:] if op == "select" else args[:0:-1]
            read([taken], args[0])
            read([other], _ALWAYS)
        else:
            read(args, need)
    return needs


class _Scheduler:
    def __init__(self, graph: Graph, guarded: Guarded, longest: float) -> None:
        self._graph, self._needs, self._longest = graph, _needs(graph, guarded), longest
        self._ranks = {guard: rank for rank, guard in enumerate([_ALWAYS, *sorted(guarded.guards)])}
        self._ends: dict[tuple[str, int], list[tuple[int, int]]] = defaultdict(list)
        """The live carries and results of each loop, with their positions."""
        for number in guarded.order:
            if (node := graph.nodes[number]).op in ("carry", "result"):
                self._ends[node.op, node.detail[0]].append((number, node.detail[1]))
        self._loops: dict[int, list[Block]] = {}
        self._positions = {node: position for position, node in enumerate(guarded.order)}

    def blocks(self, scope: int, wanted: Iterable[int], done: set[int]) -> list[Block]:
        """Return the blocks for the scope's nodes that `wanted` need, and add those to `done`."""
        graph, reads = self._graph, dict[int, tuple[int, ...]]()

        def inputs(node: int) -> Iterable[int]:
            reads[node] = self._reads(node)
            return reads[node]

        def is_due(node: int) -> bool:
            has_code = graph.nodes[node].op not in ("constant", "carry")
            return graph.scopes[node] == scope and node not in done and has_code

        order = _depth_first(wanted, inputs, is_due, done)
        blocks: list[Block] = []
        for nodes in self._by_guard(order, reads):
            condition = self._condition(nodes[0])
            if condition and len(nodes) >= _FEWEST_TO_SKIP:
                blocks.append(Block(nodes, condition))
                continue
            for number in nodes:
                if (node := graph.nodes[number]).op == "loop":
                    entry, *others = self._loops.pop(node.detail)
                    last = _last_of(blocks)
                    last.copies, last.edge, last.holds = entry.copies, entry.edge, entry.holds
                    blocks += others
                elif node.op != "result":
                    # A product stays with the sum that follows it, to be fused with it.
                    is_full = blocks and len(blocks[-1].nodes) >= self._longest
                    if is_full and graph.nodes[blocks[-1].nodes[-1]].op != "mul":
                        blocks.append(Block())
                    _last_of(blocks).nodes.append(number)
        return blocks

    def _by_guard(self, order: list[int], reads: dict[int, tuple[int, ...]]) -> list[list[int]]:
        """Group the nodes, as late as can be, into rounds of plain work and then each guard's."""
        places: dict[int, int] = {}
        groups: dict[int, list[int]] = defaultdict(list)
        for node in reversed(order):
            latest = places.get(node, 0)
            place = latest - (latest - self._ranks[self._guard(node)]) % len(self._ranks)
            groups[place].append(node)
            for value in reads[node]:
                if place < places.get(value, 0):
                    places[value] = place
        return [self._as_traced(groups[place], reads) for place in sorted(groups)]

    def _as_traced(self, nodes: list[int], reads: dict[int, tuple[int, ...]]) -> list[int]:
        """Work on whole arrays keeps the processor busier than one element's long chain does.

        Only a cheap value with one reader waits for that reader, and so needs no register.
        """
        uses, graph = Counter(value for node in nodes for value in reads[node]), self._graph
        members, done = set(nodes), set[int]()
        roots = [node for node in nodes if uses[node] != 1 or graph.nodes[node].op not in _CHEAP]
        roots.sort(key=self._positions.__getitem__)
        return _depth_first(
            roots, reads.__getitem__, lambda x: x in members and x not in done, done
        )

    def _guard(self, number: int) -> int:
        """A skipped `accumulate` leaves the total as it was, so it can stay with its terms."""
        need, node = self._needs.get(number, _ALWAYS), self._graph.nodes[number]
        return node.args[0] if need == _ALWAYS and node.op == "accumulate" else need

    def _condition(self, node: int) -> tuple[int, ...]:
        if (guard := self._guard(node)) == _ALWAYS:
            return ()
        scope = self._graph.scopes[node]
        return (guard, *(self._graph.loops[scope].going if scope >= 0 else ()))

    def _reads(self, number: int) -> tuple[int, ...]:
        node = self._graph.nodes[number]
        if node.op != "loop":
            return (*self._condition(number), *node.args)
        blocks = self._loops[node.detail] = self._loop(node.detail)
        read = dict.fromkeys(value for block in blocks for value in _reads_of(self._graph, block))
        return tuple(value for value in read if self._graph.scopes[value] < node.detail)

    def _loop(self, number: int) -> list[Block]:
        """Leave out of each iteration what it can do without.

        In a counted loop, what only the results need comes after the last iteration. In any other,
        what only the next iteration needs comes after the test.
        """
        graph, loop, done = self._graph, self._graph.loops[number], set[int]()

        def copies(op: str, values: list[int]) -> list[tuple[int, int]]:
            return [(node, values[position]) for node, position in self._ends[op, number]]

        def computing(pairs: list[tuple[int, int]], *tests: int) -> list[Block]:
            blocks = self.blocks(number, [*(value for _, value in pairs), *tests], done)
            _last_of(blocks).holds += tests
            return blocks

        entry = Block(copies=copies("carry", loop.initial), edge=("enter", number))
        results, carries = copies("result", loop.updated), copies("carry", loop.updated)
        if loop.enter is None or loop.again is None:
            before, after, ending = computing(carries), [Block()], computing(results)
            ending[-1].copies = results
        else:
            before, after, ending = computing(results, loop.again), computing(carries), []
            entry.copies += copies("result", loop.initial)
            entry.holds, before[-1].copies = [loop.enter], results
        before[-1].edge = ("test", number)
        after[-1].copies, after[-1].edge = carries, ("repeat", number)

        # What comes from outside is read in every iteration, and so must outlast the last.
        read = {value for block in before + after for value in _reads_of(graph, block)}
        after[-1].holds = sorted(value for value in read if graph.scopes[value] < number)
        return [entry, *before, *after, *ending]


def _reads_of(graph: Graph, block: Block) -> Iterable[int]:
    """Yield the values that a block reads, its own among them."""
    arguments = itertools.chain.from_iterable(graph.nodes[node].args for node in block.nodes)
    return itertools.chain(block.condition, arguments, (x for _, x in block.copies), block.holds)


def _last_of(blocks: list[Block]) -> Block:
    """Return the last block, after adding one if that can be skipped or ends in a jump."""
    if not blocks or blocks[-1].condition or blocks[-1].edge or blocks[-1].copies:
        blocks.append(Block())
    return blocks[-1]


def _depth_first(
    roots: Iterable[int],
    inputs: Callable[[int], Iterable[int]],
    is_due: Callable[[int], bool],
    done: set[int],
) -> list[int]:
    """List the nodes that are due, each right after its inputs."""
    order, stack = [], [(-1, iter(roots))]
    while stack:
        for node in stack[-1][1]:
            if is_due(node):
                done.add(node)
                stack.append((node, iter(inputs(node))))
                break
        else:
            order.append(stack.pop()[0])
    return order[:-1]
