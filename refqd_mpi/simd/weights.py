"""Finds the matrices among a network's weights, and lays the weights out for its kernel.

Spelled out term by term, a dense layer would take long to compile and to run. So a product with a
matrix of weights becomes a call of a loop, for which each lane keeps its matrices in one piece.
The other weights, such as biases and gains, are *loose*: plain inputs, side by side in the lanes.
"""

from typing import Any, NamedTuple

import numpy as np

from refqd_mpi.simd.graph import Call, Graph, Ids
from refqd_mpi.simd.interpreter import Interpreter
from refqd_mpi.simd.machine import Processor
from refqd_mpi.simd.perceptron import Operands, write_products
from refqd_mpi.simd.routine import Routine, Value
from refqd_mpi.simd.rules import RULES
from refqd_mpi.simd.rules.elementwise import convert
from refqd_mpi.simd.rules.products import as_matrices
from refqd_mpi.simd.scalars import F32

_FEWEST_TERMS = 4
"""With fewer, a call takes longer to turn its results around than to compute them."""


class Buffers(NamedTuple):
    """A network's table of buffers: its kernel's inputs and outputs, and what its products read."""

    loose: Any
    memory: Any
    observations: Any
    running: Any
    """Flags. The other lanes may hold anything, and keep no loop going."""
    next_memory: Any
    outputs: Any
    matrices: Any
    """(lanes, floats)."""
    busy_lanes: Any
    """The int64 lanes whose products are wanted. The last repeats, to fill `ROWS_AT_ONCE`."""
    n_busy: Any


class Layout(NamedTuple):
    """How flat weights are copied to a lane, as (copies, 2) int32 sources and targets."""

    loose: np.ndarray
    vectors: np.ndarray
    floats: np.ndarray
    """Both go to the matrices: whole vectors, and single weights that had other neighbours."""


class Matrices:
    """The rule for products, which notes the matrices that it meets."""

    def __init__(self, n_weights: int, processor: Processor) -> None:
        self._n_weights, self._processor = n_weights, processor
        self._first = 0
        self._calls: dict[tuple[tuple[int, ...], bytes], Call] = {}
        self._positions: list[np.ndarray] = []
        """Each matrix's places in the flat weights. Its rows are padded to vectors with -1."""
        self.size = 0
        """The floats that they take in each lane."""

    def weights(self, graph: Graph) -> Ids:
        """Add the nodes of the flat weights."""
        self._first = len(graph.nodes)
        return graph.inputs(0, (self._n_weights,), F32)

    def product(self, interpreter: Interpreter, equation: Any, *operands: Ids) -> Any:
        """Interpret `dot_general`. A matrix has to fill more than half of a vector."""
        result = equation.outvars[0].aval
        sides = [as_matrices(x, equation, side) for side, x in enumerate(operands)]
        usable = [side for side in (1, 0) if self._are_matrices(sides[side])]
        if not usable or not result.size or result.dtype != F32:
            return RULES["dot_general"](interpreter, equation, *operands)
        side, products = max(usable, key=lambda side: sides[side].size), []
        others = convert(interpreter, sides[1 - side], F32)
        for matrix, rows in zip(sides[side], others, strict=True):
            call = self._call(matrix.T - self._first)
            products.append([interpreter.graph.call(call, x)[: len(matrix)] for x in rows.tolist()])
        ids = np.array(products, np.int64)
        return (ids if side else ids.swapaxes(1, 2)).reshape(result.shape)

    def lay_out(self, graph: Graph, live: list[int]) -> Layout:
        """Renumber the weights among the `live` nodes, so that the kernel reads only those."""
        loose = [number for number in live if 0 <= number - self._first < self._n_weights]
        for row, number in enumerate(loose):
            graph.nodes[number] = graph.nodes[number]._replace(detail=(0, row))
        lanes = self._processor.lanes
        sources = np.concatenate([np.zeros(0, int), *(x.ravel() for x in self._positions)])
        sources, targets = sources.reshape(-1, lanes), np.arange(self.size).reshape(-1, lanes)
        run, is_padding = sources[:, :1] + np.arange(lanes), sources < 0
        is_whole = ((sources == run) | is_padding).all(axis=1) & (run[:, -1] < self._n_weights)
        is_single = ~is_whole[:, None] & ~is_padding
        pairs = (
            (np.array(loose, int) - self._first, lanes * np.arange(len(loose))),
            (sources[is_whole, 0], targets[is_whole, 0]),
            (sources[is_single], targets[is_single]),
        )
        return Layout(*(np.column_stack(pair).astype(np.int32) for pair in pairs))

    def routines(self) -> list[str]:
        """Return the IR of the routines that the products call."""
        shapes = dict.fromkeys(x.shape for x in self._positions)
        return [_write_product(x, self.size, self._processor).ir(_name(x)) for x in shapes]

    def _are_matrices(self, x: Ids) -> bool:
        _, n_outputs, n_terms = x.shape
        is_large = 2 * n_outputs > self._processor.lanes and n_terms >= _FEWEST_TERMS
        return is_large and bool(((x >= self._first) & (x < self._first + self._n_weights)).all())

    def _call(self, positions: np.ndarray) -> Call:
        if (key := (positions.shape, positions.tobytes())) not in self._calls:
            spare = -positions.shape[1] % self._processor.lanes
            padded = np.pad(positions, ((0, 0), (0, spare)), constant_values=-1)
            self._calls[key] = Call(_name(padded.shape), self.size, padded.shape[1])
            self._positions.append(padded)
            self.size += padded.size
        return self._calls[key]


def _name(shape: tuple[int, ...]) -> str:
    return "product.{}.{}".format(*shape)


def _write_product(shape: tuple[int, ...], size: int, processor: Processor) -> Routine:
    """Write the routine of a `Call`, whose constant is where its matrix begins in a lane's."""
    code, lanes, (n_terms, width) = Routine(processor, 2), processor.lanes, shape
    room, table = code.arguments
    given = Buffers(*(code.load("i64", table + 8 * k) for k in range(len(Buffers._fields))))
    rows, results = code.scratch(4 * lanes * width), room + 4 * lanes * n_terms

    def operands(row: Value) -> Operands:
        lane = code.load("i64", given.busy_lanes + row * 8)
        matrix = given.matrices + (lane * size + code.batch) * 4
        return Operands(room + lane * 4, matrix, rows + lane * (4 * width))

    # What idle lanes found on the stack could send a sine the slow way.
    with code.when(given.n_busy < lanes), code.loop(4 * lanes * width, 4 * lanes) as place:
        code.store(code.load_floats(rows, 0), rows + place)
    write_products(code, (n_terms, width), operands, given.n_busy, inputs_apart=lanes)
    with code.loop(width, lanes) as left:
        square = [code.load_floats(rows + (left + k * width) * 4, lanes) for k in range(lanes)]
        for column, vector in enumerate(code.transposed(square)):
            code.store(vector, results + (left + column) * (4 * lanes))
    return code
