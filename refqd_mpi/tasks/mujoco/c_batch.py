"""MuJoCo's own batch of simulations, through its C interface, which runs without the GIL.

`mujoco.batch` wraps the same functions, but can neither read contacts nor call
`mj_rnePostConstraint` after a step. Here a few lines of machine code do that for each simulation.
"""

import ctypes
import functools
import math
import weakref
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from refqd_mpi.common.errors import Failure
from refqd_mpi.simd import Processor, machine
from refqd_mpi.simd.codegen import ENTRY
from refqd_mpi.simd.routine import Routine, Value
from refqd_mpi.tasks.mujoco.physics import Touch

_POINTER, _INT = ctypes.c_void_p, ctypes.c_int
_C_TYPES = {
    "int": _INT,
    "size_t": ctypes.c_size_t,
    "uint64_t": ctypes.c_uint64,
    "uintptr_t": _POINTER,
    "mjtBool": ctypes.c_bool,
    "mjtNum": ctypes.c_double,
    "mjtSize": ctypes.c_int64,
}
_SIGNATURES = {
    "mjb_defaultConfig": (None, _POINTER),
    "mjb_makeBatch": (_POINTER, _POINTER, _INT, _POINTER, ctypes.c_char_p, _INT),
    "mjb_deleteBatch": (None, _POINTER),
    "mjb_nstate": (_INT, _POINTER),
    "mjb_state": (_POINTER, _POINTER),
    "mjb_status": (_POINTER, _POINTER),
    "mjb_warning": (_POINTER, _POINTER),
    "mjb_apply": (_INT, _POINTER, ctypes.c_char_p, _INT, _POINTER, _POINTER, _INT),
}
"""Each function's result, and then its arguments."""
_VISIT = f"""
define void @visit(i64 %model, i64 %data, i32 %number, i64 %job) {{
  %arguments = alloca [3 x i64]
  %one = insertvalue [3 x i64] poison, i64 %model, 0
  %two = insertvalue [3 x i64] %one, i64 %data, 1
  %all = insertvalue [3 x i64] %two, i64 %job, 2
  store [3 x i64] %all, ptr %arguments
  %row = sext i32 %number to i64
  call void @{ENTRY}(ptr %arguments, i64 %row)
  ret void
}}"""
"""Gives a `Routine` the signature that `mjb_apply` calls."""


class Batch:
    """`size` simulations that share one `mjData`, for one thread at a time.

    Args:
        functions: the names of MuJoCo's functions of a model and its data, which `run` calls.
        counts: the float64 arrays of `mjData` to read after that, with their sizes.

    Attributes:
        states: the (size, state size) rows of `mjSTATE_INTEGRATION`, to be read and written.
        values: (size, any) float32: those arrays end to end, and then 0 or 1 for each touch.
    """

    def __init__(
        self,
        model: Any,
        functions: Sequence[str],
        counts: Mapping[str, int],
        touches: Sequence[Touch],
        size: int,
    ) -> None:
        import mujoco

        library = self._library = _library()
        config, error = (_INT * 64)(), ctypes.create_string_buffer(1000)
        library.mjb_defaultConfig(config)
        config[0] = 1  # Its first field counts the threads. Later releases may add others.
        batch = library.mjb_makeBatch(model._address, size, config, error, len(error))
        if not batch:
            raise Failure(
                f"MuJoCo cannot simulate this model: {error.value.decode(errors='replace')}"
            )
        weakref.finalize(self, library.mjb_deleteBatch, batch).atexit = False
        self._batch, self._visit = batch, _visit()
        self.states = _array(library.mjb_state(batch), "f8", size, library.mjb_nstate(batch))
        self._errors = _array(library.mjb_status(batch), "i4", size)
        n_warnings = int(mujoco.mjtWarning.mjNWARNING)
        warnings = _array(library.mjb_warning(batch), _layout("mjWarningStat"), size, n_warnings)
        self._warnings = warnings["number"]

        sides = np.zeros((model.ngeom, len(touches), 2), bool)
        for column, (geoms, others) in enumerate(touches):
            sides[list(geoms), column, 0] = sides[list(others), column, 1] = True
        calls = [ctypes.cast(getattr(library, name), _POINTER).value for name in functions]
        fields = [(getattr(_layout("mjData"), name).offset, n) for name, n in counts.items()]
        width = sum(counts.values()) + len(touches)
        self.values = np.zeros((size, width), np.float32)
        self._tables = (np.array(calls, np.int64), np.array(fields, np.int64), sides, self.values)
        lengths = (len(calls), len(fields), len(touches), width)
        self._job = np.array([*lengths, *(x.ctypes.data for x in self._tables)], np.int64).tobytes()

    def run(self, chosen: np.ndarray) -> np.ndarray:
        """Call the functions on the (size,) `chosen` simulations, and return which have failed.

        Any error or warning is a failure. After a warning MuJoCo goes on with something else,
        such as a reset state, zero controls or fewer contacts.
        """
        numbers = chosen.nonzero()[0].astype(np.int32)
        self._warnings[:] = self.values[:] = 0
        self._library.mjb_apply(
            self._batch, numbers.tobytes(), len(numbers), self._visit, self._job, True
        )
        return chosen & (self._warnings.any(axis=1) | (self._errors != 0))


def state_of(model: Any, data: Any) -> np.ndarray:
    """Return an `MjData`'s row of `Batch.states`."""
    import mujoco

    everything = int(mujoco.mjtState.mjSTATE_INTEGRATION)
    state = np.zeros(mujoco.mj_stateSize(model, everything))
    mujoco.mj_getState(model, data, state, everything)
    return state


def columns_of(model: Any, field: str) -> slice:
    """Return where qpos, qvel, act or ctrl lies in such a row."""
    import mujoco

    bit = int(getattr(mujoco.mjtState, f"mjSTATE_{field.upper()}"))
    return slice(mujoco.mj_stateSize(model, bit - 1), mujoco.mj_stateSize(model, 2 * bit - 1))


@functools.cache
def _library() -> Any:
    """Return the library that `mujoco` has loaded, which from now on logs nothing."""
    import mujoco

    config = mujoco.MjLogConfig.get()
    config.logto_console = config.logto_file = False
    config.set()
    library = ctypes.CDLL(
        str(Path(mujoco.__file__).with_name(f"libmujoco.so.{mujoco.__version__}"))
    )
    for name, (result, *arguments) in _SIGNATURES.items():
        getattr(library, name).restype, getattr(library, name).argtypes = result, arguments
    return library


@functools.cache
def _visit() -> int:
    """Return the address of the code that does a `Batch`'s job on one simulation."""
    routine = Routine(Processor.host(), 3)
    model, data, job = routine.arguments
    n_calls, n_fields, n_touches, width, calls, fields, sides, values = (
        routine.load("i64", job + 8 * i) for i in range(8)
    )
    with routine.loop(n_calls) as call:
        routine.call_address(routine.load("i64", calls + call * 8), model, data)

    end = routine.variable(values + routine.batch * width * 4)
    with routine.loop(n_fields) as field:
        offset, count = (routine.load("i64", fields + field * 16 + 8 * i) for i in range(2))
        source = routine.load("i64", data + offset)
        with routine.loop(count) as index:
            exact = routine.load("double", source + index * 8)
            routine.store(routine.compute("float", f"fptrunc {exact} to float"), end.get())
            end.set(end.get() + 4)

    def integer(kind: str, address: Value) -> Value:
        return routine.compute("i64", f"sext {routine.load(kind, address)} to i64")

    of_data, of_contact = _layout("mjData"), _layout("mjContact")
    contacts = routine.load("i64", data + of_data.contact.offset)
    with routine.loop(integer("i32", data + of_data.ncon.offset)) as number:
        contact = contacts + number * ctypes.sizeof(of_contact)
        distance = routine.load("double", contact + of_contact.dist.offset)
        margin = routine.load("double", contact + of_contact.includemargin.offset)
        geoms = [integer("i32", contact + of_contact.geom.offset + 4 * i) for i in range(2)]
        is_active = routine.compute("i1", f"fcmp olt {distance}, {margin.name}")
        # A flex has the geom -1.
        with routine.when(is_active & (geoms[0] > -1) & (geoms[1] > -1)):  # noqa: SIM117
            with routine.loop(n_touches) as touch:
                a, b = (sides + (geom * n_touches + touch) * 2 for geom in geoms)
                forwards = integer("i8", a) & integer("i8", b + 1)
                backwards = integer("i8", b) & integer("i8", a + 1)
                with routine.when((forwards | backwards) > 0):
                    routine.store(Value(routine, "float", "1.0"), end.get() + touch * 4)
    return machine.load(machine.optimised(routine.ir() + _VISIT, routine.processor), "visit")


@functools.cache
def _layout(name: str) -> Any:
    """Return for ctypes one of MuJoCo's types, as the installed release describes it."""
    from mujoco.introspect import ast_nodes, structs

    def c_type(node: Any) -> Any:
        if isinstance(node, ast_nodes.ArrayType):
            return c_type(node.inner_type) * math.prod(node.extents)
        return _POINTER if isinstance(node, ast_nodes.PointerType) else _layout(node.name)

    if name in _C_TYPES:
        return _C_TYPES[name]
    fields = [(field.name, c_type(field.type)) for field in structs.STRUCTS[name].fields]
    return type(name, (ctypes.Structure,), {"_fields_": fields})


def _array(address: int, dtype: Any, *shape: int) -> np.ndarray:
    memory = ctypes.c_char * (math.prod(shape) * np.dtype(dtype).itemsize)
    return np.frombuffer(memory.from_address(address), dtype).reshape(shape)
