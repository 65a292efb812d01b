"""Compiles a policy that is no MLP for the SIMD engine, or says why it stays in XLA."""

import logging
from pathlib import Path

from jax import Array

from refqd_mpi.policies.network import Network
from refqd_mpi.policies.policy import Policy
from refqd_mpi.rollout import kernel_check
from refqd_mpi.rollout.kernel_cache import cached_outcome, failing_as_unsupported
from refqd_mpi.simd import NetworkKernel, Processor, Unsupported, compile_network, compiler_identity
from refqd_mpi.simd.network import Sizes
from refqd_mpi.tasks.numerics import fixed_numerics

log = logging.getLogger(__name__)

NETWORK_ENGINE = "network_engine"
"""The key under which a run's numerics say what computes such a policy beside a task's kernel."""


def network_kernel(network: Network, processor: Processor | None = None) -> NetworkKernel:
    """Compile a network's step, and check it against XLA.

    Raises:
        Unsupported: if `simd` cannot, for whatever reason.
    """

    def step(weights: Array, memory: Array, observation: Array) -> tuple[Array, Array]:
        return network.step(network.unflatten(weights), memory, observation)

    sizes = Sizes(network.n_weights, network.memory_size, network.widths[0], network.widths[-1])
    with failing_as_unsupported(), fixed_numerics():
        kernel = compile_network(step, sizes, processor)
        kernel_check.check_network(kernel, step, network.init)
    return kernel


def cached_network_kernel(policy: Policy) -> bytes:
    """`network_kernel` of a policy's head, for this host through the disk cache."""
    if policy.trunk.n_weights:
        raise Unsupported("a shared trunk under a head that is no MLP")
    sources = (Path(path).read_text(encoding="utf-8") for path in (__file__, kernel_check.__file__))
    with failing_as_unsupported():
        identity = [*policy.head.identity(), *compiler_identity(), *sources]
    return cached_outcome("network", identity, lambda: network_kernel(policy.head).to_bytes())


def network_kernel_alone(policy: Policy) -> NetworkKernel | None:
    """Return the kernel, or None after a note, for a process that need agree with no other."""
    try:
        return NetworkKernel.from_bytes(cached_network_kernel(policy))
    except Unsupported as error:
        note_network(str(error))
        return None


def note_network(obstacle: str) -> None:
    """Tell the user why their network is not compiled with the task."""
    note = "the network runs in XLA beside the task's kernel: simd does not support %s"
    log.warning(note, obstacle, extra={"once": True})
