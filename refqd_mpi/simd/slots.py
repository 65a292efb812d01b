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
    _share(graph, blocks, block_ends, spans)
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


def _share(
    graph: Graph, blocks: list[Block], block_ends: list[int], spans: dict[int, _Span]
) -> None:
    def join(one: int, other: int) -> None:
        kept, gone = spans[one], spans[other]
        if kept is not gone:
            kept.start, kept.end = min(kept.start, gone.start), max(kept.end, gone.end)
            kept.values += gone.values
            kept.is_local = False
            spans.update(dict.fromkeys(gone.values, kept))

    entries: dict[int, int] = {}
    updates: dict[int, list[tuple[int, int]]] = {}
    for block, now in zip(blocks, block_ends, strict=True):
        for number in block.nodes if block.condition else ():
            op, _, args, _ = graph.nodes[number]
            if op == "accumulate":  # If the block is skipped, the old total stands.
                join(args[1], number)
        if not block.edge:
            for result, value in block.copies:
                if value in spans:
                    join(value, result)
            continue
        kind, loop = block.edge
        if kind == "enter":
            entries[loop], updates[loop] = now, []
            for target, value in block.copies:
                is_last_use = value in spans and spans[value].end == now
                if graph.nodes[target].op == "carry" and is_last_use:
                    join(value, target)
            continue
        updates[loop] += block.copies
        if kind == "test":
            continue
        carries = {
            graph.nodes[x].detail: x for x, _ in updates[loop] if graph.nodes[x].op == "carry"
        }
        for target, value in updates[loop]:
            is_free = value in spans and spans[target].end <= spans[value].start
            if graph.nodes[target].op == "carry" and is_free:
                join(target, value)
        for target, value in updates[loop]:
            if graph.nodes[target].op == "result" and value in spans:
                carry = carries.get(graph.nodes[target].detail, -1)
                if spans[value] is spans.get(carry) or spans[value].start > entries[loop]:
                    join(value, target)
        for target, _ in updates[loop]:  # The next iteration begins with these.
            spans[target].end = max(spans[target].end, now)
