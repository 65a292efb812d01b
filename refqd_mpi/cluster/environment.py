"""Environment variables that must be set before NumPy, JAX or MPI is loaded."""

import os
from importlib.util import find_spec

XLA_THREADS = "PJRT_NPROC"
"""Read as each CPU client of XLA is made."""
_REPEATABLE_GPU_FLAGS = {
    "--xla_gpu_deterministic_ops": "true",
    "--xla_gpu_autotune_level": "0",
}
"""Without these, two processes may pick different algorithms and so get different bits."""


def prepare_environment() -> None:
    """Give every numerical library one thread, and keep JAX on the CPU until `start_jax`."""
    # XLA's and BLAS's sums depend on their thread count, which would depend on the rank
    # count. So each computation has one thread, and a rank runs several side by side.
    for name in (XLA_THREADS, "OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"):
        os.environ[name] = "1"
    # A user's own module may start JAX as it is imported, before the ranks have their GPUs.
    os.environ.update(JAX_PLATFORMS="cpu", JAX_NUM_CPU_DEVICES="1", JAX_ENABLE_X64="0")
    os.environ["JAX_CPU_ENABLE_ASYNC_DISPATCH"] = "0"
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
    os.environ.setdefault("OMPI_MCA_osc", "sm")  # Its other components print harmless errors.
    anchor_cache()
    prepare_gpus()


def prepare_gpus() -> None:
    """Set what XLA and its CUDA plugin read only once, when JAX first starts on any device."""
    if not find_spec("jax_plugins"):  # A flag that a later XLA drops would end every CPU's run too.
        return
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # Ranks may share a GPU.
    if flags := missing_gpu_flags():
        os.environ["XLA_FLAGS"] = " ".join([*flags, os.environ.get("XLA_FLAGS", "")]).strip()


def missing_gpu_flags() -> list[str]:
    """Return those flags for repeatable bits on which XLA_FLAGS is silent."""
    given = os.environ.get("XLA_FLAGS", "")
    return [f"{flag}={value}" for flag, value in _REPEATABLE_GPU_FLAGS.items() if flag not in given]


def anchor_cache() -> None:
    """Keep the cache in its place, should users' code change the working directory."""
    for name in ("REFQD_MPI_CACHE", "XDG_CACHE_HOME"):
        if folder := os.environ.get(name):
            os.environ[name] = os.path.abspath(folder)
