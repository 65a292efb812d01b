"""Stands in for a GPU: a CPU device for JAX, and `driver.c` for NVIDIA's driver.

As a program it is `tests.support.launch`, on ranks that each see the driver's made-up cards.
"""

import contextlib
import ctypes
import functools
import hashlib
import os
import runpy
import subprocess
import traceback
from pathlib import Path
from unittest import mock

from refqd_mpi.cluster.environment import prepare_environment

prepare_environment()

import jax  # noqa: E402

from refqd_mpi.cluster import devices, gpus, resources  # noqa: E402
from refqd_mpi.common import cuda_driver  # noqa: E402
from refqd_mpi.common.cache import cache_folder  # noqa: E402
from tests.support.ptx import to_c  # noqa: E402

POINTER = ctypes.c_void_p


def built(source, name):
    """Return the path of a shared library, which is kept in the tests' cache."""
    path = cache_folder() / "libraries" / hashlib.sha256(source.encode()).hexdigest() / name
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        own = path.with_name(str(os.getpid()))
        options = ["-shared", "-fPIC", "-fwrapv", "-ffp-contract=off", "-I", jax.ffi.include_dir()]
        command = ["gcc", *options, "-o", own, "-xc", "-", "-lm"]
        subprocess.run(command, input=source, text=True, check=True, timeout=300)
        own.replace(path)
    return path


def driver_path():
    return built(Path(__file__).with_name("driver.c").read_text(), "libcuda.so.1")


@functools.cache
def driver():
    """Return the stand-in library, which runs each kernel's own PTX."""

    def compile(ptx):
        try:
            kernel = ctypes.CDLL(str(built(to_c(ptx.decode()), "kernel.so"))).kernel
        except Exception:  # No error can pass through C.
            return traceback.print_exc()
        return ctypes.cast(kernel, POINTER).value

    library = ctypes.CDLL(str(driver_path()))
    library.compiler = ctypes.CFUNCTYPE(POINTER, ctypes.c_char_p)(compile)
    POINTER.in_dll(library, "compile").value = ctypes.cast(library.compiler, POINTER).value
    library.call_with_stream.argtypes, library.call_with_stream.restype = [POINTER] * 2, POINTER
    library.handlers = []  # XLA never forgets one.
    return library


def counter(name):
    return ctypes.c_int.in_dll(driver(), name)


def device():
    return _device(0)


@functools.cache
def _device(number):
    """Return the CPU device that stands for a card. It has a client of its own, as a GPU has."""
    return devices.cpu_device()


def register_for_the_cpu(register, name, capsule, platform):
    if platform == "CUDA":
        unwrap = ctypes.PYFUNCTYPE(POINTER, ctypes.py_object, ctypes.c_char_p)
        handler = unwrap(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, None)
        call = functools.partial(driver().call_with_stream, handler)
        driver().handlers.append(ctypes.CFUNCTYPE(POINTER, POINTER)(call))
        capsule = jax.ffi.pycapsule(driver().handlers[-1])
    register(name, capsule, platform="cpu")


@contextlib.contextmanager
def only_the_driver():
    """Let this process, and those that it starts, find the stand-in driver."""
    with (
        mock.patch.dict(os.environ, LD_LIBRARY_PATH=str(driver_path().parent)),
        mock.patch.object(cuda_driver, "_library", driver),
        mock.patch.object(resources, "_cuda_version", lambda: 13),
        mock.patch.object(gpus, "trial_start", lambda _: None),
    ):
        os.environ.pop("CUDA_VISIBLE_DEVICES", None)
        yield


@contextlib.contextmanager
def standing_in():
    """Let JAX find the driver's cards too."""
    register = functools.partial(register_for_the_cpu, jax.ffi.register_ffi_target)

    def start(numbers):
        return [_device(number) for number in numbers]

    with (
        only_the_driver(),
        mock.patch.object(jax.ffi, "register_ffi_target", register),
        mock.patch.object(devices, "_start_backends", start),
    ):
        yield


if __name__ == "__main__":
    with standing_in():
        runpy.run_module("tests.support.launch", run_name="__main__")
