"""Writes a graph as LLVM IR in which every scalar is a vector of lanes."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np

from refqd_mpi.simd.graph import Graph, Ids, Node
from refqd_mpi.simd.instructions import Instructions
from refqd_mpi.simd.scalars import BOOL

ENTRY = "kernel"


def write_kernel(graph: Graph, n_inputs: int, outputs: Sequence[Ids], lanes: int) -> str:
    """Return the IR of `void kernel(void **buffers, int64_t batch)`.

    `buffers` lists the inputs and then the outputs. Each is a row-major array of shape
    (elements, batch), so that one vector load fetches an element for `lanes` calls.
    `batch` must be a positive multiple of `lanes`.
    """
    return _Writer(graph, lanes).write(n_inputs, outputs)


def function_attributes(lanes: int) -> str:
    """Return attribute group `#0`, without which LLVM may split 512-bit vectors on Intel."""
    return f'attributes #0 = {{ nounwind "prefer-vector-width"="{32 * lanes}" }}'


class _Writer:
    def __init__(self, graph: Graph, lanes: int) -> None:
        self._graph, self._lanes = graph, lanes
        self._lines: list[str] = []
        self._spell = Instructions(graph, lanes, self._register)
        self._by_scope: dict[int, list[int]] = defaultdict(list)
        self._block = ""

    def write(self, n_inputs: int, outputs: Sequence[Ids]) -> str:
        for node in self._graph.live(int(node) for ids in outputs for node in ids.flat):
            self._by_scope[self._graph.scopes[node]].append(node)
        emit = self._lines.append
        emit(f"define dso_local void @{ENTRY}(ptr %buffers, i64 %batch) #0 {{\nentry:")
        for buffer in range(n_inputs + len(outputs)):
            emit(f"%slot{buffer} = getelementptr ptr, ptr %buffers, i64 {buffer}")
            emit(f"%buffer{buffer} = load ptr, ptr %slot{buffer}")
        self._enter("group")
        emit("%first = phi i64 [0, %entry], [%next, %stored]")
        # Opaque to LLVM, which would otherwise keep one pointer per element across groups.
        emit('%stride = call i64 asm sideeffect "", "=r,0"(i64 %batch)')
        self._scope(-1)
        for buffer, ids in enumerate(outputs, start=n_inputs):
            for element, node in enumerate(ids.ravel().tolist()):
                self._store(node, buffer, element)
        self._enter("stored")
        emit(f"%next = add i64 %first, {self._lanes}")
        emit("%more = icmp slt i64 %next, %batch")
        emit("br i1 %more, label %group, label %end\nend:\nret void\n}")
        emit(function_attributes(self._lanes))
        return "\n".join([*self._lines, *self._spell.helpers.values()])

    def _enter(self, block: str) -> None:
        self._lines.append(f"br label %{block}\n{block}:")
        self._block = block

    def _scope(self, scope: int) -> None:
        for number in self._by_scope[scope]:
            node = self._graph.nodes[number]
            if node.op == "loop":
                self._loop(node.detail)
            elif node.op == "input":
                self._load(number, node)
            elif node.op not in ("constant", "carry", "result"):
                self._lines.append(f"%n{number} = {self._spell.expression(node)}")

    def _loop(self, number: int) -> None:
        loop, name, emit = self._graph.loops[number], f"loop{number}", self._lines.append
        before, live = self._block, set(self._by_scope[number])
        self._enter(name)
        emit(f"%{name}.i = phi i32 [1, %{before}], [%{name}.next, %{name}.test]")
        for carry, initial, updated in zip(loop.carries, loop.initial, loop.updated, strict=True):
            if carry in live:
                emit(
                    f"%n{carry} = phi {self._spell.type(self._graph.dtype(carry))} "
                    f"[{self._spell.name(initial)}, %{before}], "
                    f"[{self._spell.name(updated)}, %{name}.test]"
                )
        self._scope(number)
        self._enter(f"{name}.test")
        emit(f"%{name}.next = add i32 %{name}.i, 1")
        if loop.again is None:
            emit(f"%{name}.again = icmp ult i32 %{name}.i, {loop.count}")
        else:
            any_lane = f"llvm.vector.reduce.or.v{self._lanes}i1"
            emit(f"%{name}.again = {self._spell._intrinsic(any_lane, 'i1', loop.again)}")
        emit(f"br i1 %{name}.again, label %{name}, label %{name}.end\n{name}.end:")
        self._block = f"{name}.end"

    def _address(self, buffer: int, element: int, dtype: np.dtype[Any]) -> str:
        name = f"%at{buffer}.{element}"
        self._lines += [
            f"{name}.row = mul i64 %stride, {element}",
            f"{name}.index = add i64 {name}.row, %first",
            f"{name} = getelementptr i{8 * dtype.itemsize}, ptr %buffer{buffer}, i64 {name}.index",
        ]
        return f"ptr {name}, align {dtype.itemsize}"

    def _load(self, number: int, node: Node) -> None:
        address = self._address(node.detail[0], node.detail[1], node.dtype)
        if node.dtype == BOOL:
            self._lines += [
                f"%bytes{number} = load <{self._lanes} x i8>, {address}",
                f"%n{number} = icmp ne <{self._lanes} x i8> %bytes{number}, zeroinitializer",
            ]
        else:
            self._lines.append(f"%n{number} = load {self._spell.type(node.dtype)}, {address}")

    def _store(self, node: int, buffer: int, element: int) -> None:
        dtype, value = self._graph.dtype(node), self._spell.typed(node)
        if dtype == BOOL:
            widened = f"%out{buffer}.{element}"
            self._lines.append(f"{widened} = zext {value} to <{self._lanes} x i8>")
            value = f"<{self._lanes} x i8> {widened}"
        self._lines.append(f"store {value}, {self._address(buffer, element, dtype)}")

    def _register(self, number: int) -> str:
        node = self._graph.nodes[number]
        if node.op == "result":  # A loop runs at least once, so its last values are at hand.
            return self._spell.name(self._graph.loops[node.detail[0]].updated[node.detail[1]])
        return f"%n{number}"
