"""A function compiled for a GPU: how to make one, and call it inside `jax.jit`."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from refqd_mpi.common import cuda_driver
from refqd_mpi.simd import machine
from refqd_mpi.simd.codegen import ENTRY
from refqd_mpi.simd.cuda.launch import write_launcher
from refqd_mpi.simd.cuda.ptx import write_ptx
from refqd_mpi.simd.handler import HANDLER, Header, read_header, register
from refqd_mpi.simd.kernel import Kernel, trace
from refqd_mpi.simd.machine import Processor


class CudaKernel(Kernel):
    """A kernel whose code is PTX, with one call in each thread. Its arrays are on a GPU."""

    def _target(self) -> str:
        return _register(self.code, len(self.inputs), len(self.outputs))

    def _reused_buffers(self) -> dict[int, int]:
        """In a loop, XLA would otherwise copy each array of a state, with a kernel for each."""
        pairs = enumerate(zip(self.inputs, self.outputs, strict=False))
        return {n: n for n, (given, result) in pairs if given == result}


def compile_for_cuda(
    function: Callable[..., Any],
    examples: Sequence[Any],
    exact: bool = False,
    except_in: tuple[str, ...] = (),
) -> CudaKernel:
    """Like `compile_function`. It needs no GPU, and its kernel suits any that JAX runs on."""
    graph, results, inputs, outputs = trace(function, examples, exact, except_in)
    return CudaKernel(write_ptx(graph, len(examples), results), 1, inputs, outputs)


@functools.cache
def _register(ptx: bytes, n_inputs: int, n_outputs: int) -> str:
    loaded = cuda_driver.load_kernel(ptx, ENTRY)
    launcher = write_launcher(Header(read_header()), n_inputs, n_outputs, loaded)
    code = machine.assemble(launcher, Processor.host())
    return register(ptx, machine.load(code, HANDLER), "CUDA")
