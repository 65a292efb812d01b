"""A network's dense layer as a kernel, with one environment per lane.

Straight-line code would be far too long for 256 x 256 weights, and XLA's own product is
slow for a batch of 16, above all when each lane has its own weights.
"""

import functools

from jax import Array

from refqd_mpi.simd import machine
from refqd_mpi.simd.codegen import ENTRY, function_attributes
from refqd_mpi.simd.handler import Header, read_header, write_handler
from refqd_mpi.simd.kernel import Kernel
from refqd_mpi.simd.machine import Processor


def dense(x: Array, kernel: Array, bias: Array, processor: Processor | None = None) -> Array:
    """Map (inputs, batch) to (outputs, batch), adding each output's terms in order.

    `kernel` is (inputs, outputs) and `bias` is (outputs,). If each member of the batch has
    weights of its own, both have a last batch axis too.
    """
    n_inputs, n_outputs = kernel.shape[:2]
    compiled = _compile(n_inputs, n_outputs, bias.ndim == 1, processor or Processor.host())
    return compiled(x, kernel, bias)[0]


@functools.cache
def _compile(n_inputs: int, n_outputs: int, shared: bool, processor: Processor) -> Kernel:
    ir = _write(n_inputs, n_outputs, shared, processor.lanes)
    code = machine.assemble(f"{ir}\n{write_handler(Header(read_header()), 3, 1)}", processor)
    inputs = tuple((s, "float32") for s in ((n_inputs,), (n_inputs, n_outputs), (n_outputs,)))
    return Kernel(code, processor.lanes, inputs, (((n_outputs,), "float32"),), 2 * shared)


def _write(n_inputs: int, n_outputs: int, shared: bool, lanes: int) -> str:
    """Return IR that goes through the outputs in blocks whose sums stay in registers."""
    vector = f"<{lanes} x float>"
    width = min(n_outputs, 16 if lanes != 8 else 12)  # AVX2 has 16 registers, the others 32.
    lines = [f"define dso_local void @{ENTRY}(ptr %buffers, i64 %batch) #0 {{\nentry:"]
    emit = lines.append
    for number, name in enumerate(("x", "kernel", "bias", "y")):
        emit(f"%{name}.slot = getelementptr ptr, ptr %buffers, i64 {number}")
        emit(f"%{name} = load ptr, ptr %{name}.slot")

    def address(name: str, array: str, element: str, offset: int, per_lane: bool) -> str:
        """Emit the address of row `element + offset`, at this group's lanes if it has any."""
        stride, lane = ("%batch", "%first") if per_lane else ("1", "0")
        emit(f"%{name}.row = mul i64 {element}, {stride}")
        emit(f"%{name}.index = add i64 %{name}.row, {lane}")
        emit(f"%{name}.base = getelementptr float, ptr %{array}, i64 %{name}.index")
        emit(f"%{name}.offset = mul i64 {offset}, {stride}")
        emit(f"%{name}.at = getelementptr float, ptr %{name}.base, i64 %{name}.offset")
        return f"ptr %{name}.at, align 4"

    def load(name: str, array: str, element: str, offset: int, per_lane: bool) -> None:
        where = address(name, array, element, offset, per_lane)
        if per_lane:
            emit(f"%{name} = load {vector}, {where}")
            return
        emit(f"%{name}.one = load float, {where}")
        emit(f"%{name}.low = insertelement {vector} poison, float %{name}.one, i32 0")
        mask = f"<{lanes} x i32> zeroinitializer"
        emit(f"%{name} = shufflevector {vector} %{name}.low, {vector} poison, {mask}")

    emit("br label %group\ngroup:\n%first = phi i64 [0, %entry], [%next.first, %grouped]")
    emit("br label %block\nblock:\n%wanted = phi i64 [0, %group], [%next.wanted, %summed]")
    # The last block steps back to fit, and so repeats a few outputs.
    emit(f"%overhangs = icmp sgt i64 %wanted, {n_outputs - width}")
    emit(f"%output = select i1 %overhangs, i64 {n_outputs - width}, i64 %wanted")
    for j in range(width):
        load(f"bias{j}", "bias", "%output", j, not shared)
    emit("br label %term\nterm:\n%input = phi i64 [0, %block], [%next.input, %term]")
    for j in range(width):
        emit(f"%sum{j} = phi {vector} [%bias{j}, %block], [%more{j}, %term]")
    load("value", "x", "%input", 0, per_lane=True)
    emit(f"%start = mul i64 %input, {n_outputs}\n%weight = add i64 %start, %output")
    for j in range(width):
        load(f"weight{j}", "kernel", "%weight", j, not shared)
        emit(f"%product{j} = fmul contract {vector} %weight{j}, %value")
        emit(f"%more{j} = fadd contract {vector} %product{j}, %sum{j}")

    def repeat(counter: str, step: int, end: int | str, loop: str, after: str) -> None:
        emit(f"%next.{counter} = add i64 %{counter}, {step}")
        emit(f"%again.{counter} = icmp slt i64 %next.{counter}, {end}")
        emit(f"br i1 %again.{counter}, label %{loop}, label %{after}\n{after}:")

    repeat("input", 1, n_inputs, "term", "summed")
    for j in range(width):
        emit(f"store {vector} %more{j}, {address(f'y{j}', 'y', '%output', j, per_lane=True)}")
    repeat("wanted", width, n_outputs, "block", "grouped")
    repeat("first", lanes, "%batch", "group", "end")
    return "\n".join([*lines, "ret void\n}", function_attributes(lanes)])
