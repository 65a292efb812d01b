"""What each JAX primitive means for arrays of scalar nodes."""

from collections.abc import Mapping

from refqd_mpi.simd.interpreter import Rule
from refqd_mpi.simd.rules import control, elementwise, indexing, movement, prng, reductions

RULES: Mapping[str, Rule] = {
    **control.RULES,
    **elementwise.RULES,
    **indexing.RULES,
    **movement.RULES,
    **prng.RULES,
    **reductions.RULES,
}
