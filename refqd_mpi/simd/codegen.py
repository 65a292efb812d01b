"""Writes a graph as a function in LLVM IR, in which every scalar is a vector of lanes.

Values pass from block to block through the stack. In a small kernel, LLVM then moves them back to
registers. In a large one they stay in slots, so that LLVM allocates registers within blocks only,
and its time grows no faster than the kernel.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from refqd_mpi.simd.graph import Graph, Ids
from refqd_mpi.simd.guards import Guarded, mask_guarded
from refqd_mpi.simd.instructions import Instructions
from refqd_mpi.simd.scalars import BOOL, F32
from refqd_mpi.simd.schedule import Block, schedule
from refqd_mpi.simd.slots import allot_slots

ENTRY = "kernel"
_LARGEST_IN_REGISTERS = 30_000
_LONGEST_BLOCK = 600
"""Both count nodes."""

Places = dict[tuple[int, int], int]
"""The node that goes to each buffer and element of a kernel's outputs."""


def write_kernel(
    graph: Graph, n_inputs: int, outputs: Sequence[Ids], lanes: int, one_vector: bool = False
) -> str:
    """Return the IR of `void kernel(void **buffers, int64_t batch)`. This alters the graph.

    `buffers` lists the inputs and then the outputs. Each is a row-major array of shape
    (elements, batch), so that one vector load fetches an element for `lanes` calls.
    `batch` must be a positive multiple of `lanes`. With `one_vector` it must equal `lanes`, and
    the elements' places are constants.
    """
    guarded, places = guard_outputs(graph, n_inputs, outputs)
    is_large = bool(guarded.guards) or len(guarded.order) > _LARGEST_IN_REGISTERS
    blocks = schedule(graph, guarded, _LONGEST_BLOCK if is_large else math.inf)
    writer = Writer(graph, lanes, blocks, is_large, one_vector)
    return writer.write(n_inputs + len(outputs), places)


def guard_outputs(graph: Graph, n_inputs: int, outputs: Sequence[Ids]) -> tuple[Guarded, Places]:
    """Rewrite the graph for these outputs, so that it can be scheduled."""
    guarded = mask_guarded(graph, (node for ids in outputs for node in ids.ravel().tolist()))
    places = [(n_inputs + k, i) for k, ids in enumerate(outputs) for i in range(ids.size)]
    return guarded, dict(zip(places, guarded.outputs, strict=True))


def function_attributes(lanes: int) -> str:
    """Return attribute group `#0`, without which LLVM may split 512-bit vectors on Intel."""
    return f'attributes #0 = {{ nounwind "prefer-vector-width"="{32 * lanes}" }}'


class Writer:
    """Writes a kernel for a CPU. One for another processor puts another frame around the blocks."""

    instructions = Instructions

    def __init__(
        self, graph: Graph, lanes: int, blocks: list[Block], is_large: bool, one_vector: bool
    ) -> None:
        self._graph, self._lanes, self._blocks, self._one_vector = graph, lanes, blocks, one_vector
        self._slots = allot_slots(graph, blocks, reuses=is_large)
        self._is_large, self._access = is_large, "volatile " * is_large
        self._spell = self.instructions(graph, lanes, self._register, self._value)
        self._lines: list[str] = []
        self._registers: dict[int, str] = {}
        """The values that the present block has computed or loaded."""

    def write(self, n_buffers: int, outputs: Places) -> str:
        """Return the IR of the kernel and of its helpers."""
        emit, lanes = self._lines.append, self._lanes
        emit(f"define dso_local void @{ENTRY}(ptr %buffers, i64 %batch) #0 {{\nentry:")
        self._make_room()
        for buffer in range(n_buffers):
            emit(f"%entry{buffer} = getelementptr ptr, ptr %buffers, i64 {buffer}")
            emit(f"%buffer{buffer} = load ptr, ptr %entry{buffer}")
        self._go_to("group")
        emit("%first = phi i64 [0, %entry], [%next, %stored]")
        # Opaque to LLVM, which would otherwise keep one pointer per element across groups.
        emit('%stride = call i64 asm sideeffect "", "=r,0"(i64 %batch)')
        self._one_group(outputs)
        self._go_to("stored")
        emit(f"%next = add i64 %first, {lanes}")
        emit("%more = icmp slt i64 %next, %batch")
        emit("br i1 %more, label %group, label %end\nend:\nret void\n}")
        emit(function_attributes(lanes))
        return "\n".join([*self._lines, *self._spell.helpers.values()])

    def _make_room(self) -> None:
        emit, lanes = self._lines.append, self._lanes
        if self._is_large:
            # Its address escapes, so LLVM leaves the array in memory.
            n_slots = max(self._slots.values(), default=0) + 1
            emit(f"%slots = alloca [{n_slots} x <{lanes} x i32>], align {4 * lanes}")
            emit('call void asm sideeffect "", "r"(ptr %slots)')
        else:
            types = {slot: self._slot_type(value) for value, slot in self._slots.items()}
            self._lines += [f"%slot{slot} = alloca {type}" for slot, type in types.items()]
        self._lines += [f"%loop{n}.count = alloca i32" for n in range(len(self._graph.loops))]
        for number in (number for block in self._blocks for number in block.nodes):
            if (node := self._graph.nodes[number]).op == "call":
                room = f"[{len(node.args) + node.detail.n_results} x {self._spell.type(F32)}]"
                emit(f"%room{number} = alloca {room}, align 64\n%given{number} = alloca [2 x ptr]")

    def _one_group(self, outputs: Places) -> None:
        """Compute the calls from `%first` on. All inputs are read before any output is written."""
        for number, block in enumerate(self._blocks):
            self._block(f"block{number}", block)
        for (buffer, element), number in outputs.items():
            self._output(number, buffer, element)

    def _block(self, label: str, block: Block) -> None:
        self._registers = {}
        if block.condition:
            self._branch(self._any_lane(block.condition), label, f"{label}.end")
        elif self._is_large:
            self._barrier(label)
        for number in block.nodes:
            self._registers[number] = self._compute(number)
            if number in self._slots:
                self._keep(number, number)
        slots = self._slots
        copies = [(to, value) for to, value in block.copies if slots[to] != slots.get(value)]
        overwritten = {slots[target] for target, _ in copies}
        for _, value in copies:
            if slots.get(value) in overwritten:
                self._register(value)
        for target, value in copies:
            self._keep(target, value)
        if block.condition:
            self._go_to(f"{label}.end")
        if block.edge:
            self._turn(*block.edge)

    def _barrier(self, label: str) -> None:
        """LLVM would join two blocks that a plain jump connects."""
        self._lines.append(f'callbr void asm sideeffect "", ""() to label %{label} []\n{label}:')

    def _turn(self, kind: str, number: int) -> None:
        loop, name = self._graph.loops[number], f"loop{number}"
        if kind == "enter":
            self._lines.append(f"store i32 0, ptr %{name}.count")
            enters = "true" if loop.enter is None else self._any_lane([loop.enter])
            self._branch(enters, name, f"{name}.end")
        elif kind == "test":
            again = "true" if loop.again is None else self._any_lane([loop.again])
            if loop.count is not None:
                count = self._value(f"add i32 {self._value(f'load i32, ptr %{name}.count')}, 1")
                self._lines.append(f"store i32 {count}, ptr %{name}.count")
                more = self._value(f"icmp ult i32 {count}, {loop.count}")
                again = self._value(f"and i1 {again}, {more}")
            self._branch(again, f"{name}.again", f"{name}.end")
        else:
            self._lines.append(f"br label %{name}\n{name}.end:")

    def _any_lane(self, conditions: Sequence[int]) -> str:
        """Return whether all of the conditions hold in some lane."""
        flags, all_hold = self._spell.type(BOOL), self._spell.name(conditions[0])
        for condition in conditions[1:]:
            all_hold = self._value(f"and {flags} {all_hold}, {self._spell.name(condition)}")
        bits = self._value(f"bitcast {flags} {all_hold} to i{self._lanes}")
        return self._value(f"icmp ne i{self._lanes} {bits}, 0")

    def _compute(self, number: int) -> str:
        node, spell = self._graph.nodes[number], self._spell
        if node.op == "input":
            return self._input(node.detail[0], node.detail[1], node.dtype)
        if node.op == "copy":
            return spell.name(node.args[0])
        if node.op == "call":
            return self._call(number)
        if node.op == "returned":
            position = len(self._graph.nodes[node.args[0]].args) + node.detail
            return self._value(f"load {spell.type(F32)}, {self._in_room(node.args[0], position)}")
        if node.op == "accumulate":
            guard, total, term = node.args
            more = self._value(f"fadd contract {spell.typed(total)}, {spell.name(term)}")
            cases = f"{spell.type(node.dtype)} {more}, {spell.typed(total)}"
            return self._value(f"select {spell.typed(guard)}, {cases}")
        return self._value(spell.expression(node))

    def _call(self, number: int) -> str:
        """The call itself has no value. Its `returned` nodes read its room."""
        _, _, args, call = self._graph.nodes[number]
        for position, value in enumerate(map(self._spell.typed, args)):
            self._lines.append(f"store {value}, {self._in_room(number, position)}")
        for position, address in enumerate((f"%room{number}", "%buffers")):
            place = self._value(f"getelementptr ptr, ptr %given{number}, i64 {position}")
            self._lines.append(f"store ptr {address}, ptr {place}")
        self._spell.helpers[call.routine] = f"declare void @{call.routine}(ptr, i64)"
        self._lines.append(f"call void @{call.routine}(ptr %given{number}, i64 {call.constant})")
        return "zeroinitializer"

    def _in_room(self, call: int, position: int) -> str:
        place = f"getelementptr {self._spell.type(F32)}, ptr %room{call}, i64 {position}"
        return f"ptr {self._value(place)}, align {4 * self._lanes}"

    def _register(self, number: int) -> str:
        if number not in self._registers:
            kept, wanted = self._slot_type(number), self._spell.type(self._graph.dtype(number))
            value = self._value(f"load {self._access}{kept}, {self._slot(number)}")
            if kept != wanted:
                value = self._value(f"icmp slt {kept} {value}, zeroinitializer")
            self._registers[number] = value
        return self._registers[number]

    def _keep(self, target: int, source: int) -> None:
        kept, value = self._slot_type(target), self._spell.typed(source)
        if kept != self._spell.type(self._graph.dtype(source)):
            value = f"{kept} {self._value(f'sext {value} to {kept}')}"
        self._lines.append(f"store {self._access}{value}, {self._slot(target)}")

    def _slot_type(self, number: int) -> str:
        """Only AVX-512 has registers of flags. Elsewhere a flag fills its lane."""
        dtype = self._graph.dtype(number)
        is_widened = dtype == BOOL and self._lanes < 16 and self._is_large
        return f"<{self._lanes} x i32>" if is_widened else self._spell.type(dtype)

    def _slot(self, number: int) -> str:
        if not self._is_large:
            return f"ptr %slot{self._slots[number]}"
        place = f"getelementptr <{self._lanes} x i32>, ptr %slots, i64 {self._slots[number]}"
        return f"ptr {self._value(place)}, align {4 * self._lanes}"

    def _address(self, buffer: int, element: int, dtype: np.dtype[Any]) -> str:
        if self._one_vector:
            index = str(element * self._lanes)
        else:
            index = self._value(f"add i64 {self._value(f'mul i64 %stride, {element}')}, %first")
        place = f"getelementptr i{8 * dtype.itemsize}, ptr %buffer{buffer}, i64 {index}"
        return f"ptr {self._value(place)}, align {dtype.itemsize}"

    def _input(self, buffer: int, element: int, dtype: np.dtype[Any]) -> str:
        address, as_bytes = self._address(buffer, element, dtype), f"<{self._lanes} x i8>"
        if dtype != BOOL:
            return self._value(f"load {self._spell.type(dtype)}, {address}")
        value = self._value(f"load {as_bytes}, {address}")
        return self._value(f"icmp ne {as_bytes} {value}, zeroinitializer")

    def _output(self, node: int, buffer: int, element: int) -> None:
        dtype, value = self._graph.dtype(node), self._spell.typed(node)
        if dtype == BOOL:
            value = f"<{self._lanes} x i8> " + self._value(f"zext {value} to <{self._lanes} x i8>")
        self._lines.append(f"store {value}, {self._address(buffer, element, dtype)}")

    def _value(self, expression: str) -> str:
        name = f"%v{len(self._lines)}"
        self._lines.append(f"{name} = {expression}")
        return name

    def _branch(self, condition: str, taken: str, otherwise: str) -> None:
        self._lines.append(f"br i1 {condition}, label %{taken}, label %{otherwise}\n{taken}:")

    def _go_to(self, label: str) -> None:
        self._lines.append(f"br label %{label}\n{label}:")
