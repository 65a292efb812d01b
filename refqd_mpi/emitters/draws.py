"""The random numbers of many children at once, each from NumPy's `SFC64` with the child's seed.

Making that generator takes longer than all the rest of a small child. So a routine in machine code
repeats its steps, which NumPy promises never to change, and calls NumPy's own normal sampler.
"""

import ctypes
import functools
import itertools
from collections.abc import Callable, Sequence
from statistics import NormalDist

import numpy as np

from refqd_mpi.common.randomness import POOL_HASH, STATE_HASH, Hash
from refqd_mpi.simd.machine import Processor
from refqd_mpi.simd.routine import Routine, Value

Draws = tuple[np.ndarray, np.ndarray]
"""(n, normals) float64 standard normals, and (n, picks) float32 values from a table."""
_Drawn = tuple[np.ndarray, np.ndarray, np.ndarray]
"""Those, and each generator's state between the two."""

_NO_TABLE = np.zeros(2**16, np.float32)
_WORD = 2**32 - 1


@functools.cache
def normal_table(deviation: float) -> np.ndarray:
    """Return the 65,536 float32 quantiles of a normal distribution, which end at 4.3 deviations.

    A pick from them takes 16 random bits and no branch, so it costs a fraction of NumPy's normal.
    """
    shares = (np.arange(2**16) + 0.5) / 2**16
    quantiles = np.array(list(map(NormalDist().inv_cdf, shares.tolist())))
    table = (deviation * quantiles).astype(np.float32)
    table.flags.writeable = False
    return table


def draw(
    seeds: np.ndarray, n_normals: int, n_picks: int = 0, table: np.ndarray = _NO_TABLE
) -> Draws:
    """For each of (n, 2) uint32 seeds, draw standard normals, then picks from a `normal_table`."""
    assert (seeds.shape[1:], table.shape, table.dtype) == ((2,), (2**16,), np.float32)
    return _fastest()(seeds, n_normals, n_picks, table)[:2]


def draw_normals(seeds: np.ndarray, n_normals: int) -> Draws:
    """Return `draw`'s normals, and the (n, 4) uint64 states from which its picks would follow."""
    normals, _, states = _fastest()(seeds, n_normals, 0, _NO_TABLE)
    return normals, states


def _by_numpy(seeds: np.ndarray, n_normals: int, n_picks: int, table: np.ndarray) -> _Drawn:
    normals, picks = np.empty((len(seeds), n_normals)), np.empty((len(seeds), n_picks), np.float32)
    states = np.empty((len(seeds), 4), np.uint64)
    for child, bits in enumerate(map(np.random.SFC64, seeds)):
        normals[child] = np.random.Generator(bits).standard_normal(n_normals)
        states[child] = bits.state["state"]["state"]
        picks[child] = table[bits.random_raw(-(-n_picks // 4)).view(np.uint16)[:n_picks]]
    return normals, picks, states


@functools.cache
def _fastest() -> Callable[[np.ndarray, int, int, np.ndarray], _Drawn]:
    """Return the routine, unless this build of NumPy hides its sampler or draws other numbers."""
    try:  # As in NumPy's manual, under "Extending".
        sampler = ctypes.CDLL(np.random._generator.__file__).random_standard_normal_fill
    except (AttributeError, OSError):
        return _by_numpy
    source = np.random.SFC64(0).ctypes
    functions = (sampler, source.next_uint64, source.next_uint32, source.next_double)
    addresses = [ctypes.cast(function, ctypes.c_void_p).value or 0 for function in functions]
    by_routine = functools.partial(_by_routine, _write_routine().compile(), addresses)
    trial = (np.arange(6, dtype=np.uint32).reshape(3, 2), 5, 5, np.arange(2**16, dtype=np.float32))
    agrees = all(map(np.array_equal, by_routine(*trial), _by_numpy(*trial)))
    return by_routine if agrees else _by_numpy


def _by_routine(
    routine: Callable[[Sequence[int], int], None],
    functions: Sequence[int],
    seeds: np.ndarray,
    n_normals: int,
    n_picks: int,
    table: np.ndarray,
) -> _Drawn:
    n = len(seeds)
    # Picks come in fours. A child's spare ones are overwritten by the next child's.
    normals, picks = np.empty((n, n_normals)), np.empty(n * n_picks + 3, np.float32)
    given = (np.ascontiguousarray(seeds, np.uint32), np.ascontiguousarray(table))
    arrays = (*given, normals, picks, states := np.empty((n, 4), np.uint64))
    routine([*functions, n_normals, n_picks, *(array.ctypes.data for array in arrays)], n)
    return normals, picks[: n * n_picks].reshape(n, n_picks), states


def _write_routine() -> Routine:
    routine = Routine(Processor.host(), n_arguments=11)
    sampler, *sources, n_normals, n_picks, seeds, table, normals, picks, states = routine.arguments
    state, bitgen = routine.scratch(64), routine.scratch(40)  # NumPy's `sfc64_state`, `bitgen_t`.
    for place, field in enumerate([state, *sources, sources[0]]):
        routine.store(field, bitgen + 8 * place)
    with routine.loop(routine.batch) as child:
        generator = _Sfc64(routine, routine.load("i64", seeds + child * 8))

        for place, word in enumerate(generator.words):
            routine.store(word.get(), state + 8 * place)
        function, source, out = (
            routine.compute("ptr", f"inttoptr {address} to ptr")
            for address in (sampler, bitgen, normals + child * n_normals * 8)
        )
        routine.emit(f"call void {function.name}({source}, {n_normals}, {out})")
        for place, word in enumerate(generator.words):
            word.set(routine.load("i64", state + 8 * place))
            routine.store(word.get(), states + child * 32 + 8 * place)

        with routine.loop(n_picks, 4) as first:
            bits, four = generator.next(), picks + (child * n_picks + first) * 4
            for place in range(4):
                index = _right(bits, 16 * place) & 0xFFFF
                routine.store(routine.load("i32", table + index * 4), four + 4 * place)
    return routine


class _Sfc64:
    """Writes the steps of Doty-Humphrey's generator, seeded as NumPy does it."""

    def __init__(self, routine: Routine, seed: Value) -> None:
        halves = _seed_sequence(seed)
        start = [low | high * 2**32 for low, high in zip(halves[::2], halves[1::2], strict=True)]
        self.words = [*map(routine.variable, start), routine.variable(1)]
        with routine.loop(12):
            self.next()

    def next(self) -> Value:
        """Write one step, and return its 64 bits."""
        a, b, c, counter = (word.get() for word in self.words)
        bits = a + b + counter
        after = (b ^ _right(b, 11), c * 9, (c * 2**24 | _right(c, 40)) + bits, counter + 1)
        for word, value in zip(self.words, after, strict=True):
            word.set(value)
        return bits


def _seed_sequence(seed: Value) -> list[Value]:
    """Return `SeedSequence(seed).generate_state(6)`, for a seed's two words in one integer."""

    def hashing(hash: Hash) -> Callable[[Value], Value]:
        constants = itertools.pairwise(hash.constants(16).tolist())

        def hashed(word: Value) -> Value:
            before, after = next(constants)
            return _folded((word ^ before) * after)

        return hashed

    into_pool, out_of_pool = hashing(POOL_HASH), hashing(STATE_HASH)
    pool = [into_pool(word) for word in (seed & _WORD, _right(seed, 32), seed & 0, seed & 0)]
    for source, target in itertools.permutations(range(4), 2):
        pool[target] = _folded(pool[target] * 0xCA01F9DD + into_pool(pool[source]) * -0x4973F715)
    return [out_of_pool(pool[place % 4]) for place in range(6)]


def _folded(product: Value) -> Value:
    word = product & _WORD
    return word ^ _right(word, 16)


def _right(value: Value, places: int) -> Value:
    return value.routine.compute("i64", f"lshr {value}, {places}")
