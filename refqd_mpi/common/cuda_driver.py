"""The few calls of NVIDIA's driver that list a machine's GPUs and load a kernel.

Run as a script, it prints the list. For that it imports only the standard library.
"""

import ctypes
import json
import os
import subprocess
import sys
import uuid
from typing import Any, NamedTuple

_LIBRARY = "libcuda.so.1"
_NO_DEVICE = 100
_CAPABILITY_ATTRIBUTES = (75, 76)
_PATIENCE = 60


class DriverError(OSError):
    """A call that the driver refused."""


class Gpu(NamedTuple):
    """One card, or one MIG instance."""

    number: int
    """Among those that this process sees. Another process may give a different card that number."""
    uuid: str
    model: str
    memory: int
    capability: float
    """The compute capability, such as 7.5."""
    driver: float
    """The newest version of CUDA that its driver runs, such as 12.4."""


class LoadedKernel(NamedTuple):
    """The addresses that machine code needs to start a kernel, on any GPU of this process."""

    handle: int
    launch: int
    """`cuLaunchKernel`."""
    error_name: int
    """`cuGetErrorName`."""


def visible_gpus() -> list[Gpu]:
    """Return the GPUs that CUDA would show this process, or raise a `DriverError`.

    Another process asks, since one that has started the driver cannot use it after a fork, and a
    broken card can hang it.
    """
    if os.environ.get("CUDA_VISIBLE_DEVICES") == "":
        return []
    try:
        _library()
    except OSError:
        return []
    command = [sys.executable, "-I", "-S", __file__]
    try:
        answer = subprocess.run(command, capture_output=True, text=True, timeout=_PATIENCE)
    except subprocess.TimeoutExpired:
        raise DriverError(f"it gave no answer in {_PATIENCE} s") from None
    if answer.returncode:
        raise DriverError(answer.stderr.strip() or f"it ended with status {answer.returncode}")
    return [Gpu(*fields) for fields in json.loads(answer.stdout)]


def version() -> float:
    """Return the newest version of CUDA that the driver runs."""
    major, rest = divmod(_integer("cuDriverGetVersion"), 1000)
    return float(f"{major}.{rest // 10}")


def load_kernel(ptx: bytes, name: str) -> LoadedKernel:
    """Load a kernel for good. The driver compiles it for each card that it is launched on."""
    library, kernel = ctypes.c_void_p(), ctypes.c_void_p()
    _call("cuInit", 0)
    _call("cuLibraryLoadData", ctypes.byref(library), ptx, None, None, 0, None, None, 0)
    _call("cuLibraryGetKernel", ctypes.byref(kernel), library, name.encode())
    functions = (kernel, _library().cuLaunchKernel, _library().cuGetErrorName)
    return LoadedKernel(*(ctypes.cast(x, ctypes.c_void_p).value or 0 for x in functions))


def _library() -> ctypes.CDLL:
    return ctypes.CDLL(_LIBRARY)


def _call(function: str, *arguments: Any) -> None:
    if status := getattr(_library(), function)(*arguments):
        name = ctypes.c_char_p()
        _library().cuGetErrorName(status, ctypes.byref(name))
        raise DriverError(f"{function} gave {name.value.decode() if name.value else status}")


def _integer(function: str, *arguments: Any, kind: Any = ctypes.c_int) -> int:
    _call(function, ctypes.byref(answer := kind()), *arguments)
    return int(answer.value)


def _list_gpus() -> list[Gpu]:
    if _library().cuInit(0) == _NO_DEVICE:
        return []
    _call("cuInit", 0)
    gpus, driver = [], version()
    for number in range(_integer("cuDeviceGetCount")):
        device = _integer("cuDeviceGet", number)
        model, identity = ctypes.create_string_buffer(256), ctypes.create_string_buffer(16)
        _call("cuDeviceGetName", model, len(model), device)
        _call("cuDeviceGetUuid_v2", identity, device)
        memory = _integer("cuDeviceTotalMem_v2", device, kind=ctypes.c_size_t)
        major, minor = (_integer("cuDeviceGetAttribute", x, device) for x in _CAPABILITY_ATTRIBUTES)
        names = str(uuid.UUID(bytes=identity.raw)), model.value.decode()
        gpus.append(Gpu(number, *names, memory, float(f"{major}.{minor}"), driver))
    return gpus


if __name__ == "__main__":
    try:
        print(json.dumps(_list_gpus()))
    except (DriverError, AttributeError) as error:  # An old driver lacks some of the calls.
        sys.exit(str(error))
