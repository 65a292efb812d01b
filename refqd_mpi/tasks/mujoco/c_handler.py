"""The machine code through which XLA has MuJoCo in C advance a batch of states.

A callback into Python would need the GIL in every step, and JAX caches no program that has one.
Each thread borrows an `mjBatch` of one simulation. That holds an `mjData`, and `mjb_apply` returns
from a fatal error, which would otherwise end the process.
"""

import ctypes
import functools
import hashlib
import operator
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np

from refqd_mpi.simd import Processor, machine
from refqd_mpi.simd.codegen import ENTRY
from refqd_mpi.simd.handler import HANDLER, Header, read_header, write_handler
from refqd_mpi.simd.routine import Number, Routine, Value
from refqd_mpi.tasks.mujoco.c_library import address_of, batch_config, lasting, layout, make_batch
from refqd_mpi.tasks.mujoco.physics import Touch

_SLOTS, _BORROWED = 4096, 1
"""A slot holds an idle batch's address, or 0 until a thread needs it."""
_VISIT = f"""
define void @visit(i64 %model, i64 %data, i32 %number, i64 %rows) {{
  %arguments = alloca [3 x i64]
  %one = insertvalue [3 x i64] poison, i64 %model, 0
  %two = insertvalue [3 x i64] %one, i64 %data, 1
  %all = insertvalue [3 x i64] %two, i64 %rows, 2
  store [3 x i64] %all, ptr %arguments
  call void @{ENTRY}(ptr %arguments, i64 1)
  ret void
}}"""
"""Gives a `Routine` the signature that `mjb_apply` calls."""

Arrays = tuple[tuple[str, int], ...]
"""The names and sizes of some float64 arrays of `mjData`."""


@dataclass(frozen=True)
class Job:
    """Loads a state, overwrites some arrays, calls MuJoCo's `functions`, and reads the results."""

    model: Any = field(compare=False, repr=False)
    model_digest: str
    state_bytes: int
    written: Arrays
    functions: tuple[str, ...]
    read: Arrays
    touches: tuple[Touch, ...]

    @property
    def n_values(self) -> int:
        """The length of the results: the arrays that are read, and then 0 or 1 for each touch."""
        return sum(size for _, size in self.read) + len(self.touches)


@functools.cache
def register(job: Job) -> str:
    """Make the job known to XLA, and return its name there, which is the same in any process.

    Its operands are any (n,) array, the (n, any) states as `mjSTATE_INTEGRATION`, and the (n, any)
    float32 values to write. It returns the new states and the (n, values) float32 results.

    Those results are NaN after any error or warning, since MuJoCo then goes on with something
    else, such as a reset state, zero controls or fewer contacts. Rows that equal the first are
    copied from it.
    """
    processor = Processor.host()
    visit = machine.load(machine.assemble(_write_visit(job, processor), processor), "visit")
    ir = f"{_write_rows(job, processor, visit)}\n{write_handler(Header(read_header()), 3, 2)}"
    address = machine.load(machine.assemble(ir, processor), HANDLER)
    handler = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p)(address)
    name = f"refqd_mpi_mujoco_{hashlib.sha256(repr(job).encode()).hexdigest()[:24]}"
    jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(handler), platform="cpu")
    return name


def _write_rows(job: Job, processor: Processor, visit: int) -> str:
    routine = Routine(processor, 5)
    buffers, rows = routine.arguments[1:], routine.scratch(4 * 8)
    n_written = sum(size for _, size in job.written)
    sizes = (job.state_bytes, 4 * n_written, job.state_bytes, 4 * job.n_values)
    slot, batch = _borrow_batch(routine, job.model)
    with routine.loop(routine.batch) as row:
        own = [buffer + row * size for buffer, size in zip(buffers, sizes, strict=True)]
        state, values = (_call(routine, "memcmp", own[i], buffers[i], sizes[i]) for i in (0, 1))
        repeats = (row > 0) & ((state | values) & 0xFFFFFFFF).equals(0)
        with routine.when(repeats):
            for i in (2, 3):
                _call(routine, "memcpy", own[i], buffers[i], sizes[i])
        with routine.when(repeats ^ 1):
            _call(routine, "memcpy", own[2], own[0], sizes[0])
            _call(routine, "memset", own[3], 0xFF, sizes[3])  # NaN, unless all goes well.
            for i, address in enumerate(own):
                routine.store(address, rows + 8 * i)
            _call(routine, "mjb_apply", batch, 0, 0, visit, rows, 0)
    _swap(routine, slot, batch)
    return routine.ir()


def _borrow_batch(routine: Routine, model: Any) -> tuple[Value, Value]:
    """Write what takes an idle batch from a slot, or makes one. Return the slot and the batch."""
    config = batch_config()
    first = make_batch(model, config)
    slots = lasting(np.array([first, *[0] * (_SLOTS - 1)], np.int64).tobytes())
    tries, slot, batch = (routine.variable(0) for _ in range(3))
    with routine.as_long_as(lambda: batch.get() < _BORROWED + 1):
        slot.set(tries.get() % _SLOTS * 8 + slots)
        batch.set(_swap(routine, slot.get(), _BORROWED))
        with routine.when(batch.get().equals(0)):  # Without the memory, it waits for another's.
            shared = _call(routine, "mjb_model", first)
            batch.set(_call(routine, "mjb_makeBatch", shared, 1, config, 0, 0))
        tries.set(tries.get() + 1)
    return slot.get(), batch.get()


def _write_visit(job: Job, processor: Processor) -> str:
    import mujoco

    routine, everything = Routine(processor, 3), int(mujoco.mjtState.mjSTATE_INTEGRATION)
    model, data, rows = routine.arguments
    state, given, next_state, results = (routine.load("i64", rows + 8 * i) for i in range(4))
    of_data, warning = layout("mjData"), layout("mjWarningStat")

    def array(name: str) -> Value:
        return routine.load("i64", data + getattr(of_data, name).offset)

    _call(routine, "mj_setState", model, data, state, everything)
    _call(routine, "memset", data + of_data.warning.offset, 0, of_data.warning.size)
    for name, size in job.written:
        target = array(name)
        with routine.loop(size) as index:
            value = routine.load("float", given + index * 4)
            routine.store(routine.compute("double", f"fpext {value} to double"), target + index * 8)
        given += 4 * size
    functions = np.array(list(map(address_of, job.functions)), np.int64)
    with routine.loop(functions.nbytes, 8) as offset:
        routine.call_address(
            routine.load("i64", offset + lasting(functions.tobytes())), model, data
        )
    _call(routine, "mj_getState", model, data, next_state, everything)

    warnings = range(0, of_data.warning.size, ctypes.sizeof(warning))
    counts = data + of_data.warning.offset + warning.number.offset
    warned = functools.reduce(operator.or_, (routine.load("i32", counts + x) for x in warnings))
    with routine.when(warned.equals(0)):
        for name, size in job.read:
            source = array(name)
            with routine.loop(size) as index:
                value = routine.load("double", source + index * 8)
                rounded = routine.compute("float", f"fptrunc {value} to float")
                routine.store(rounded, results + index * 4)
            results += 4 * size
        if job.touches:
            _write_touches(routine, job, data, results)
    return routine.ir() + _VISIT


def _write_touches(routine: Routine, job: Job, data: Value, flags: Value) -> None:
    of_data, of_contact, count = layout("mjData"), layout("mjContact"), len(job.touches)
    sides = np.zeros((1 + job.model.ngeom, count, 2), bool)  # A flex has the geom -1.
    for touch, (geoms, others) in enumerate(job.touches):
        sides[1:][list(geoms), touch, 0] = sides[1:][list(others), touch, 1] = True
    table = lasting(sides.tobytes())

    def integer(kind: str, address: Value) -> Value:
        return routine.compute("i64", f"sext {routine.load(kind, address)} to i64")

    _call(routine, "memset", flags, 0, 4 * count)
    contacts = routine.load("i64", data + of_data.contact.offset)
    with routine.loop(integer("i32", data + of_data.ncon.offset)) as number:
        contact = contacts + number * ctypes.sizeof(of_contact)
        distance = routine.load("double", contact + of_contact.dist.offset)
        margin = routine.load("double", contact + of_contact.includemargin.offset)
        pair = [integer("i32", contact + of_contact.geom.offset + 4 * i) + 1 for i in range(2)]
        is_active = routine.compute("i1", f"fcmp olt {distance}, {margin.name}")
        with routine.when(is_active), routine.loop(count) as column:
            a, b = ((geom * count + column) * 2 + table for geom in pair)
            forwards = integer("i8", a) & integer("i8", b + 1)
            backwards = integer("i8", b) & integer("i8", a + 1)
            with routine.when((forwards | backwards) > 0):
                routine.store(Value(routine, "float", "1.0"), flags + column * 4)


def _call(routine: Routine, function: str, *arguments: Number) -> Value:
    """Write a call of a C function. Integers and pointers pass alike on 64-bit processors."""
    listed = ", ".join(str(x) if isinstance(x, Value) else f"i64 {x}" for x in arguments)
    return routine.compute(
        "i64", f"call i64 inttoptr (i64 {address_of(function)} to ptr)({listed})"
    )


def _swap(routine: Routine, slot: Value, value: Number) -> Value:
    pointer = routine.compute("ptr", f"inttoptr {slot} to ptr")
    operand = value.name if isinstance(value, Value) else value
    return routine.compute("i64", f"atomicrmw xchg {pointer}, i64 {operand} acq_rel")
