"""The compiler's target for NVIDIA's GPUs, where a thread takes the place of a lane.

`ptx` writes a graph as PTX, which the driver compiles for its card. `launch` is the function
through which XLA starts that code, and `kernel` calls it from inside `jax.jit`.
"""

from refqd_mpi.simd.cuda.kernel import CudaKernel, compile_for_cuda

__all__ = ["CudaKernel", "compile_for_cuda"]
