"""Every random draw derives from (run seed, purpose, generation), never from a rank or a clock.

So no generator is carried from step to step, and none has to be saved.
"""

import zlib
from typing import NamedTuple

import numpy as np


class Hash(NamedTuple):
    """A hash of NumPy's `SeedSequence`. Its constant is multiplied by `factor` at each word."""

    first: int
    factor: int

    def constants(self, n_words: int) -> np.ndarray:
        """Return the (n_words + 1,) uint32 values of the constant, before and after each word."""
        factors = np.full(n_words + 1, self.factor, np.uint32)
        factors[0] = self.first
        return np.multiply.accumulate(factors, out=factors, dtype=np.uint32)


POOL_HASH, STATE_HASH = Hash(0x43B0D7E5, 0x931E8875), Hash(0x8B51F9DD, 0x58F38DED)
"""Those for the words that go into its pool, and for the words that it generates."""


def _sequence(seed: int, purpose: str, generation: int) -> np.random.SeedSequence:
    return np.random.SeedSequence(seed, spawn_key=(zlib.crc32(purpose.encode()), generation))


def generator(seed: int, purpose: str, generation: int = 0) -> np.random.Generator:
    """Return a new NumPy generator, whose numbers depend on these three arguments alone."""
    return np.random.Generator(np.random.PCG64(_sequence(seed, purpose, generation)))


def keys(seed: int, purpose: str, generation: int, count: int) -> np.ndarray:
    """Return (count, 2) uint32 keys, for NumPy or JAX. Key `i` does not depend on `count`."""
    # This is the sequence's `generate_state(2 * count)`, which takes a Python step for each word.
    pool, constants = _sequence(seed, purpose, generation).pool, STATE_HASH.constants(2 * count)
    cycled = pool[None].repeat(count // 2 + 1, axis=0).ravel()[: 2 * count]
    words = (cycled ^ constants[:-1]) * constants[1:]
    return (words ^ words >> 16).reshape(count, 2)


def key(seed: int, purpose: str, generation: int = 0) -> np.ndarray:
    """Return one (2,) uint32 key."""
    return keys(seed, purpose, generation, 1)[0]


class Streams(NamedTuple):
    """The random streams of one generation of a run, one for each purpose."""

    seed: int
    generation: int = 0
    prefix: str = ""

    def generator(self, purpose: str) -> np.random.Generator:
        """Return a new generator, which for the same purpose always gives the same numbers."""
        return generator(self.seed, self.prefix + purpose, self.generation)

    def within(self, prefix: str) -> "Streams":
        """Return streams of their own, for one of several parts that may have the same purposes."""
        return self._replace(prefix=self.prefix + prefix)
