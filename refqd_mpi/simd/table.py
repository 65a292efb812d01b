"""A constant array that a kernel holds as data, and reads at indices that differ by lane."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from refqd_mpi.simd.graph import Graph, Ids, Node
from refqd_mpi.simd.scalars import F32, I32, LANE_TYPES
from refqd_mpi.simd.unsupported import Unsupported

MOST_AS_NODES = 2**14
"""A constant array with more elements stays a table until some rule needs its nodes."""
MAX_TABLE = 5_000_000


@dataclass(frozen=True, eq=False)
class Table:
    """Stands for an array of constant nodes, without making them."""

    values: np.ndarray

    def window(self, graph: Graph, starts: Sequence[int], sizes: Sequence[int]) -> Ids:
        """Return the block of these `sizes` whose first corner is at the int32 nodes `starts`.

        The block must fit. If it does not, the results are other elements of the table.
        """
        shape, corner, reach = self.values.shape, graph.constant(0, I32), []
        for start, length, size in zip(starts, shape, sizes, strict=True):
            corner = graph.apply("mul", corner, graph.constant(length, I32))
            corner, known = graph.apply("add", corner, start), graph.value(start)
            reach.append((0, length - size + 1) if known is None else (int(known), int(known) + 1))

        block = np.empty(sizes, np.int64)
        for offset in np.ndindex(block.shape):
            ranges = (
                slice(low + k, high + k) for (low, high), k in zip(reach, offset, strict=True)
            )
            candidates = self.values[tuple(ranges)]
            if _are_all_alike(candidates):  # A constant folds, above all a zero.
                block[offset] = graph.constant(candidates.flat[0], candidates.dtype)
            else:
                apart = graph.constant(np.ravel_multi_index(offset, shape), I32)
                block[offset] = self._look_up(graph, graph.apply("add", corner, apart))
        return block

    def _look_up(self, graph: Graph, position: int) -> int:
        word = F32 if self.values.dtype == F32 else I32
        node = graph.add(Node("look_up", word, (position,), self._words))
        return graph.convert(node, self.values.dtype)

    @cached_property
    def _words(self) -> bytes:
        """Processors gather no element that is narrower than 32 bits."""
        if self.values.dtype not in LANE_TYPES:
            raise Unsupported(f"values of type {self.values.dtype}")
        if self.values.size > MAX_TABLE:
            raise Unsupported(f"a table of more than {MAX_TABLE:,} elements")
        return (self.values if self.values.dtype == F32 else self.values.astype(I32)).tobytes()


def _are_all_alike(values: np.ndarray) -> bool:
    is_small = values.size <= MOST_AS_NODES
    return is_small and values.tobytes() == values.flat[0].tobytes() * values.size
