"""Writes a graph as PTX: the CPU's code with one lane, in a frame that gives each thread a call."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from functools import cached_property

from refqd_mpi.simd import machine
from refqd_mpi.simd.codegen import ENTRY, Places, Writer, guard_outputs
from refqd_mpi.simd.cuda.libdevice import PREFIX, link_libdevice
from refqd_mpi.simd.graph import Graph, Ids
from refqd_mpi.simd.instructions import Instructions
from refqd_mpi.simd.machine import Processor
from refqd_mpi.simd.scalars import LARGEST_ANGLE
from refqd_mpi.simd.schedule import Block, schedule
from refqd_mpi.simd.unsupported import Unsupported

# The driver compiles PTX for any later card, so the oldest that JAX runs on serves them all.
_GPU = Processor("nvptx64-nvidia-cuda", "sm_52")
_MOST_BUFFERS = 511
"""A kernel's parameters have 4 kB."""
_MOST_NODES = 150_000
"""The driver's time grows faster than the kernel, and is already minutes at 100,000."""
_INDICES = ("ctaid", "ntid", "tid")


def write_ptx(graph: Graph, n_inputs: int, outputs: Sequence[Ids]) -> bytes:
    """Return the PTX of `kernel(buffer0, buffer1, ..., int64_t batch)`. This alters the graph.

    The buffers are those of `write_kernel`, and an output may have the place of an input. The batch
    may be any number, and threads beyond it do nothing.
    """
    if (n_buffers := n_inputs + len(outputs)) > _MOST_BUFFERS:
        raise Unsupported(f"more than {_MOST_BUFFERS} arrays in a call")
    guarded, places = guard_outputs(graph, n_inputs, outputs)
    if len(guarded.order) > _MOST_NODES:
        raise Unsupported(f"more than {_MOST_NODES:,} operations")
    # The driver allocates the registers, so LLVM's time is no reason to keep values in memory.
    writer = _ThreadWriter(graph, 1, schedule(graph, guarded, math.inf), False, False)
    target = machine.target_machine(_GPU)
    module = machine.module_of(writer.write(n_buffers, places), _GPU, target, optimise=False)
    link_libdevice(module, target)
    return str(target.emit_assembly(module)).encode()


class _ThreadInstructions(Instructions):
    libm_prefix = PREFIX

    def _wrap_angle(self) -> str:
        """Reduce an angle in integers, so that no robot needs NVIDIA's library.

        A float is a whole number of units in its last place. The table has that unit for each
        exponent, in 2**-64 of a turn, and the product drops whole turns as it overflows.
        """
        units = (2.0 ** (exponent - 150) for exponent in range(256))
        turns = (math.atan2(math.sin(unit), math.cos(unit)) / math.tau for unit in units)
        table = ", ".join(f"i64 {round(turn * 2**64)}" for turn in turns)
        self.helpers["wrap_angle"] = f"""@turns = private constant [256 x i64] [{table}]
        define internal <1 x float> @wrap_angle(<1 x float> %lane) alwaysinline {{
            %x = extractelement <1 x float> %lane, i32 0
            %size = call float @llvm.fabs.f32(float %x)
            %is_large = fcmp ogt float %size, {LARGEST_ANGLE}
            br i1 %is_large, label %slow, label %fast
        fast:
            ret <1 x float> %lane
        slow:
            %word = bitcast float %size to i32
            %bits = zext i32 %word to i64
            %exponent = lshr i64 %bits, 23
            %fraction = and i64 %bits, {2**23 - 1}
            %units = or i64 %fraction, {2**23}
            %place = getelementptr i64, ptr @turns, i64 %exponent
            %unit = load i64, ptr %place
            %turn = mul i64 %units, %unit
            %wide = sitofp i64 %turn to double
            %radians = fmul double %wide, {math.tau / 2**64:.17e}
            %positive = fptrunc double %radians to float
            %sign = fdiv float %x, %size ; NaN for an infinity.
            %wrapped = fmul float %positive, %sign
            %result = insertelement <1 x float> poison, float %wrapped, i32 0
            ret <1 x float> %result
        }}"""
        return "wrap_angle"


class _ThreadWriter(Writer):
    instructions = _ThreadInstructions

    def write(self, n_buffers: int, outputs: Places) -> str:
        emit, buffers = self._lines.append, "".join(f"ptr %buffer{n}, " for n in range(n_buffers))
        emit(f"define ptx_kernel void @{ENTRY}({buffers}i64 %stride) #0 {{\nentry:")
        self._make_room()
        # A skipped block's values are masked. But LLVM may make anything of an undefined one.
        self._clear(self._slots)
        block, size, thread = (
            self._value(f"call i32 @llvm.nvvm.read.ptx.sreg.{name}.x()") for name in _INDICES
        )
        index = self._value(f"add i32 {self._value(f'mul i32 {block}, {size}')}, {thread}")
        emit(f"%first = zext i32 {index} to i64")
        self._branch(self._value("icmp slt i64 %first, %stride"), "call", "end")
        self._one_group(outputs)
        self._go_to("end")
        emit("ret void\n}\nattributes #0 = { nounwind }")
        return "\n".join([*self._lines, *self._spell.helpers.values()])

    def _block(self, label: str, block: Block) -> None:
        if block.condition:  # Or each of its values would keep a register all around its loop.
            own = (n for n in block.nodes if n in self._slots and self._users[self._slots[n]] == 1)
            self._clear(own)
        super()._block(label, block)

    @cached_property
    def _users(self) -> Counter[int]:
        """How many values share each slot."""
        return Counter(self._slots.values())

    def _clear(self, values: Iterable[int]) -> None:
        for value in values:
            self._lines.append(
                f"store {self._slot_type(value)} zeroinitializer, {self._slot(value)}"
            )
