"""MuJoCo's C interface as machine code needs it: its functions' addresses and its structs."""

import ctypes
import functools
import math
from pathlib import Path
from typing import Any

from refqd_mpi.common.errors import Failure

_POINTER = ctypes.c_void_p
_C_TYPES = {
    "int": ctypes.c_int,
    "size_t": ctypes.c_size_t,
    "uint64_t": ctypes.c_uint64,
    "uintptr_t": _POINTER,
    "mjtBool": ctypes.c_bool,
    "mjtNum": ctypes.c_double,
    "mjtSize": ctypes.c_int64,
}


def address_of(function: str) -> int:
    """Return the address of one of MuJoCo's functions, or of the C library's."""
    return ctypes.cast(getattr(_library(), function), _POINTER).value or 0


def lasting(data: bytes) -> int:
    """Return the address of a copy that is never freed, since XLA cannot forget a handler."""
    address: int = ctypes.CFUNCTYPE(_POINTER, ctypes.c_size_t)(address_of("malloc"))(len(data) + 1)
    ctypes.memmove(address, data, len(data))
    return address


def batch_config() -> int:
    """Return the address of an `mjBatchConfig` for no thread but the caller's."""
    address = lasting(bytes(256))  # Later releases may add fields.
    _library().mjb_defaultConfig(_POINTER(address))
    ctypes.c_int.from_address(address).value = 1
    return address


def make_batch(model: Any, config: int) -> int:
    """Return the address of a new `mjBatch`, with one simulation of a copy of the `MjModel`."""
    make, error = _library()["mjb_makeBatch"], ctypes.create_string_buffer(1000)
    make.restype = _POINTER
    if not (batch := make(_POINTER(model._address), 1, _POINTER(config), error, len(error))):
        raise Failure(f"MuJoCo cannot simulate this model: {error.value.decode(errors='replace')}")
    return int(batch)


@functools.cache
def layout(name: str) -> Any:
    """Return for ctypes one of MuJoCo's types, as the installed release describes it."""
    from mujoco.introspect import ast_nodes, structs

    def c_type(node: Any) -> Any:
        if isinstance(node, ast_nodes.ArrayType):
            return c_type(node.inner_type) * math.prod(node.extents)
        return _POINTER if isinstance(node, ast_nodes.PointerType) else layout(node.name)

    if name in _C_TYPES:
        return _C_TYPES[name]
    fields = [(field.name, c_type(field.type)) for field in structs.STRUCTS[name].fields]
    return type(name, (ctypes.Structure,), {"_fields_": fields})


@functools.cache
def _library() -> Any:
    """Return the library that `mujoco` has loaded, which from now on logs nothing."""
    import mujoco

    config = mujoco.MjLogConfig.get()
    config.logto_console = config.logto_file = False
    config.set()
    return ctypes.CDLL(str(Path(mujoco.__file__).with_name(f"libmujoco.so.{mujoco.__version__}")))
