"""One step of a network as a kernel, for which each lane has weights and a memory of its own."""

import functools
import io
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from refqd_mpi.simd import machine
from refqd_mpi.simd.codegen import write_kernel
from refqd_mpi.simd.interpreter import Interpreter
from refqd_mpi.simd.machine import Processor
from refqd_mpi.simd.perceptron import ROWS_AT_ONCE
from refqd_mpi.simd.routine import Routine, Value, aligned
from refqd_mpi.simd.rules import NETWORK_RULES
from refqd_mpi.simd.scalars import BOOL, F32
from refqd_mpi.simd.unsupported import Unsupported
from refqd_mpi.simd.weights import Buffers, Layout, Matrices

MOST_WEIGHTS = 500_000
MOST_OPERATIONS = 100_000
"""Besides those of the products with matrices of weights. More would take long to compile."""
MOST_ACTIVATIONS = 8192
"""The memory, and all products' inputs and outputs. Each takes a vector of the thread's stack."""
_FREE = ("input", "constant")


class Sizes(NamedTuple):
    """The floats that one network's step takes and gives."""

    weights: int
    memory: int
    inputs: int
    outputs: int


class Lanes(NamedTuple):
    """What a step works on, as `Buffers` describes it. The memory is changed in place."""

    memory: Value
    observations: Value
    running: Value
    outputs: Value
    busy_lanes: Value
    n_busy: Value


@dataclass(frozen=True, eq=False)
class NetworkKernel:
    """A network's compiled step. No lane's results depend on another's.

    The weights of all lanes stay in a *room* from step to step.
    """

    code: bytes
    processor: Processor
    sizes: Sizes
    layout: Layout
    matrix_floats: int
    """Those of one lane."""

    def room(self) -> np.ndarray:
        """Return a new room: the lanes' matrices, their loose weights, and then the layout."""
        copies = np.concatenate(self.layout).ravel()
        room = aligned((self._layout_start + len(copies),), np.int32)
        room[self._layout_start :] = copies
        return room

    def write_arrival(self, code: Routine, room: Value, weights: Value, lane: Value) -> None:
        """Write code that gives a lane the flat weights at an address."""
        matrices, vector = room + lane * (4 * self.matrix_floats), f"<{self.processor.lanes} x i32>"
        targets = (room + (lane + self._loose_start) * 4, matrices, matrices)
        table = room + 4 * self._layout_start
        for copies, target, type in zip(self.layout, targets, ("i32", vector, "i32"), strict=True):
            with code.loop(copies.nbytes, 8) as place:
                offsets = (code.load("i32", table + place + k) for k in (0, 4))
                source, goal = (code.compute("i64", f"zext {x} to i64") * 4 for x in offsets)
                code.store(code.load(type, weights + source), target + goal)
            table += copies.nbytes

    def write_step(self, code: Routine, room: Value, lanes: Lanes) -> None:
        """Write code that takes a step in all lanes."""
        loose = room + 4 * self._loose_start
        buffers = Buffers(loose, next_memory=lanes.memory, matrices=room, **lanes._asdict())
        code.call(self.code, code.table(*buffers), self.processor.lanes)

    def __call__(
        self, weights: np.ndarray, memory: np.ndarray, observations: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the next memory and the outputs of n networks. All arrays are (n, size)."""
        n, sizes, width = len(weights), self.sizes, self.processor.lanes
        weights = np.ascontiguousarray(weights, np.float32).reshape(n, sizes.weights)
        room, results = self.room(), []
        for part in np.split(np.arange(n), range(width, n, width)):
            kept, seen, outputs = (aligned((size, width)) for size in sizes[1:])
            kept.T[: len(part)], seen.T[: len(part)] = memory[part], observations[part]
            busy = np.minimum(np.arange(width + ROWS_AT_ONCE, dtype=np.int64), len(part) - 1)
            running = np.arange(width) < len(part)
            arrays = (room, weights[part[0] :], kept, seen, running, outputs, busy)
            self._routine([x.ctypes.data for x in arrays], len(part))
            results.append((kept.T[: len(part)], outputs.T[: len(part)]))
        memories, all_outputs = zip(*results, strict=True)
        return np.concatenate(memories), np.concatenate(all_outputs)

    def to_bytes(self) -> bytes:
        """Return the kernel as it is cached."""
        arrays: dict[str, Any] = {
            "code": np.frombuffer(self.code, np.uint8),
            "sizes": [*self.sizes, self.matrix_floats],
        }
        np.savez(file := io.BytesIO(), **arrays, **self.layout._asdict())
        return file.getvalue()

    @staticmethod
    def from_bytes(data: bytes) -> "NetworkKernel":
        """Return the kernel that `to_bytes` wrote for this processor."""
        with np.load(io.BytesIO(data)) as arrays:
            *sizes, matrix_floats = arrays["sizes"].tolist()
            code, layout = arrays["code"].tobytes(), Layout(*(arrays[k] for k in Layout._fields))
        return NetworkKernel(code, Processor.host(), Sizes(*sizes), layout, matrix_floats)

    @property
    def _loose_start(self) -> int:
        return self.processor.lanes * self.matrix_floats

    @property
    def _layout_start(self) -> int:
        return self._loose_start + self.processor.lanes * len(self.layout.loose)

    @functools.cached_property
    def _routine(self) -> Callable[[Sequence[int], int], None]:
        code = Routine(self.processor, 7)
        room, weights, *places = code.arguments
        with code.loop(code.batch) as lane:
            self.write_arrival(code, room, weights + lane * (4 * self.sizes.weights), lane)
        self.write_step(code, room, Lanes._make([*places, code.batch]))
        return code.compile()


def compile_network(
    step: Callable[[Array, Array, Array], tuple[Array, Array]],
    sizes: Sizes,
    processor: Processor | None = None,
) -> NetworkKernel:
    """Compile `step(weights, memory, inputs) -> (memory, outputs)`, with XLA's NaN and zeros.

    Raises:
        Unsupported: naming the function, type or size that stands in the way.
    """
    processor = processor or Processor.host()
    _require_at_most(MOST_WEIGHTS, sizes.weights, "weights")
    jaxpr = jax.make_jaxpr(step)(*(jax.ShapeDtypeStruct((size,), F32) for size in sizes[:3]))
    wanted = [((sizes.memory,), F32), ((sizes.outputs,), F32)]
    if [(aval.shape, aval.dtype) for aval in jaxpr.out_avals] != wanted:
        raise Unsupported(f"a step that returns {', '.join(map(str, jaxpr.out_avals))}")

    matrices = Matrices(sizes.weights, processor)
    interpreter = Interpreter({**NETWORK_RULES, "dot_general": matrices.product}, True, ())
    graph = interpreter.graph
    inputs = [matrices.weights(graph), *(graph.inputs(k, (sizes[k],), F32) for k in (1, 2))]
    running = int(graph.inputs(3, (), BOOL))
    with jax.default_device(jax.devices("cpu")[0]), interpreter.only_where(running):
        outputs = interpreter.run(jaxpr, *inputs)

    live = graph.live(np.concatenate(outputs).tolist())
    nodes = [node for number in live if (node := graph.nodes[number]).op not in _FREE]
    _require_at_most(MOST_OPERATIONS, len(nodes), "scalar operations besides the dense layers")
    in_calls = sum(len(x.args) + x.detail.n_results for x in nodes if x.op == "call")
    _require_at_most(
        MOST_ACTIVATIONS, sizes.memory + in_calls, "values in the memory and the dense layers"
    )
    layout = matrices.lay_out(graph, live)
    ir = write_kernel(graph, 4, outputs, processor.lanes, one_vector=True)
    code = machine.assemble(ir, processor, routines=matrices.routines())
    return NetworkKernel(code, processor, sizes, layout, matrices.size)


def _require_at_most(limit: int, count: int, what: str) -> None:
    if count > limit:
        raise Unsupported(f"more than {limit:,} {what}, of which it has {count:,}")
