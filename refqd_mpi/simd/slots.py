"""Finds a place on the stack for each value that outlives its block.

Kernels wait mostly for memory. So a slot is used again as soon as it is free, and values that
would only be copied to one another share one.
"""

import heapq
from dataclasses import dataclass

from refqd_mpi.simd.graph import Graph
from refqd_mpi.simd.schedule import Block


@dataclass(eq=False)
class _Span:
    """Values that share a slot, from its first write to its last read. A node takes one tick."""

    values: list[int]
    start: int
    end: int
    is_local: bool = True


def allot_slots(graph: Graph, blocks: list[Block], reuses: bool) -> dict[int, int]:
    """Return the slot of each value that needs one. Unless it `reuses` them, each has one type."""
    spans, block_ends = _lifetimes(graph, blocks)
    _Sharing(graph, spans).share(blocks, block_ends)
    slots: dict[int, int] = {}
    busy, free = list[tuple[int, int]](), list[int]()
    for span in sorted(dict.fromkeys(spans.values()), key=lambda span: span.start):
        if span.is_local:
            continue
        while reuses and busy and busy[0][0] < span.start:
            free.append(heapq.heappop(busy)[1])
        slot = free.pop() if free else len(busy)  # The latest to be freed is still in the cache.
        heapq.heappush(busy, (span.end, slot))
        slots |= dict.fromkeys(span.values, slot)
    return slots


def _lifetimes(graph: Graph, blocks: list[Block]) -> tuple[dict[int, _Span], list[int]]:
    """Return a span for each value, and the tick at which each block makes its copies."""
    spans: dict[int, _Span] = {}
    now, block_ends = 0, list[int]()

    def read(values: tuple[int, ...]) -> None:
        for value in values:
            if span := spans.get(value):
                span.end = now
                if span.start <= began:
                    span.is_local = False

    for block in blocks:
        began, now = now, now + 1
        read(block.condition)
        for number in block.nodes:
            now += 1
            read(graph.nodes[number].args)
            spans[number] = _Span([number], now, now)
        block_ends.append(now := now + 1)
        read((*block.holds, *(value for _, value in block.copies)))
        for target, _ in block.copies:
            spans.setdefault(target, _Span([target], now, now, is_local=False))
    return spans, block_ends


class _Sharing:
    """Joins the spans of values that would only be copied to one another."""

    def __init__(self, graph: Graph, spans: dict[int, _Span]) -> None:
        self._nodes, self._spans = graph.nodes, spans

    def share(self, blocks: list[Block], block_ends: list[int]) -> None:
        open_loops: list[tuple[int, list[tuple[int, int]]]] = []
        for block, now in zip(blocks, block_ends, strict=True):
            for number in block.nodes if block.condition else ():
                op, _, args, _ = self._nodes[number]
                if op == "accumulate":  # If the block is skipped, the old total stands.
                    self._join(args[1], number)
            if not block.edge:  # Any copies are a counted loop's results.
                for result, value in self._of("result", block.copies):
                    self._join(value, result)
            elif block.edge[0] == "enter":
                open_loops.append((now, []))
                for carry, value in self._of("carry", block.copies):
                    if self._spans[value].end == now:
                        self._join(value, carry)
            else:
                open_loops[-1][1].extend(block.copies)
                if block.edge[0] == "repeat":
                    self._close_loop(*open_loops.pop(), now)

    def _close_loop(self, start: int, copies: list[tuple[int, int]], end: int) -> None:
        """Let an iteration compute its new values in place, where the old ones are done with."""
        spans, carries = self._spans, self._of("carry", copies)
        for carry, value in carries:
            if max(start + 1, spans[carry].end) <= spans[value].start:
                self._join(carry, value)
        beside = {self._nodes[carry].detail: spans[carry] for carry, _ in carries}
        for result, value in self._of("result", copies):
            if spans[value].start > start or spans[value] is beside.get(self._nodes[result].detail):
                self._join(value, result)
        for target, _ in copies:
            spans[target].end = max(spans[target].end, end)

    def _of(self, op: str, copies: list[tuple[int, int]]) -> list[tuple[int, int]]:
        """Return the copies to a carry or to a result, but for those of constants."""
        return [(to, x) for to, x in copies if self._nodes[to].op == op and x in self._spans]

    def _join(self, one: int, other: int) -> None:
        kept, gone = self._spans[one], self._spans[other]
        if kept is not gone:
            kept.start, kept.end = min(kept.start, gone.start), max(kept.end, gone.end)
            kept.values += gone.values
            kept.is_local = False
            self._spans.update(dict.fromkeys(gone.values, kept))
