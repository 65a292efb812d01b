"""The picks of `draws`, in JAX: so that a child has the same bits on a GPU as on a CPU."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

FEWEST_CHILDREN = 512
"""A child's numbers follow one another, so for fewer children the host is expected to be faster."""
_STEPS_TOGETHER = 4
"""A GPU starts its kernels anew for each iteration. XLA splits more steps into more kernels."""

Word = tuple[Array, Array]
"""The low and the high half of (n,) 64-bit integers, which JAX has only as an option."""


def picks(states: Array, n_picks: int, table: np.ndarray) -> Array:
    """Return (n, n_picks) values of a `normal_table`, from the (n, 8) halves of SFC64's states."""

    def several(words: list[Word], _: None) -> tuple[list[Word], Array]:
        halves: list[Array] = []
        for _step in range(_STEPS_TOGETHER):
            words, bits = _next(*words)
            halves += bits
        return words, jnp.stack(halves)

    words = [(states[:, place], states[:, place + 1]) for place in range(0, 8, 2)]
    _, drawn = jax.lax.scan(several, words, length=-(-n_picks // (4 * _STEPS_TOGETHER)))
    halves = drawn.reshape(-1, len(states)).T
    indices = jnp.stack([halves & 0xFFFF, halves >> 16], axis=-1).reshape(len(states), -1)
    return jnp.asarray(table)[indices[:, :n_picks]]


def _next(a: Word, b: Word, c: Word, counter: Word) -> tuple[list[Word], Word]:
    bits = _add(_add(a, b), counter)
    right = (b[0] >> 11 | b[1] << 21, b[1] >> 11)
    times_8 = (c[0] << 3, c[1] << 3 | c[0] >> 29)
    rotated = (c[0] << 24 | c[1] >> 8, c[1] << 24 | c[0] >> 8)
    after = [(b[0] ^ right[0], b[1] ^ right[1]), _add(c, times_8), _add(rotated, bits)]
    return [*after, (counter[0] + 1, counter[1])], bits  # No genotype has 2**34 weights.


def _add(x: Word, y: Word) -> Word:
    low = x[0] + y[0]
    return low, x[1] + y[1] + (low < x[0])
