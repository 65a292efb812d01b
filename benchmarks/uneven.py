"""How well uneven times are shared out: `mpirun -n 8 python -m benchmarks.uneven [SECONDS]`.

One call in 20 sleeps 50 times as long as the others' SECONDS, so the ranks need no cores. The
ideal is the time that all calls slept, divided by the ranks.
"""

import heapq
import statistics
import sys
import time

import numpy as np
from mpi4py import MPI

import refqd_mpi

BATCH, ROUNDS = 400, 30


def sleeper(seconds: np.ndarray, rng: np.random.Generator) -> float:
    """Return how long it slept."""
    start = time.perf_counter()
    time.sleep(seconds[0] * (50 if rng.random() < 1 / 20 else 1))
    return time.perf_counter() - start


def one_by_one(slept: np.ndarray, ranks: int) -> float:
    """Return the time if each call went, at no cost, to the first rank that is free."""
    ends = [0.0] * ranks
    for seconds in slept:
        heapq.heapreplace(ends, ends[0] + seconds)
    return max(ends)


def main() -> None:
    genotypes = np.full((BATCH, 1), float(sys.argv[1]) if sys.argv[1:] else 0.004)
    ranks, rounds = MPI.COMM_WORLD.size, []
    with refqd_mpi.Evaluator(sleeper, stochastic=True) as evaluate:
        evaluate(genotypes)
        for _ in range(ROUNDS):
            start = time.perf_counter()
            slept = evaluate(genotypes).fitness
            taken = time.perf_counter() - start
            rounds.append((taken, slept.sum() / ranks, one_by_one(slept, ranks)))
    taken, ideal, blind = map(statistics.mean, zip(*rounds, strict=True))
    print(
        f"{taken:.3f} s a batch on {ranks} ranks: {ideal / taken:.1%} of the ideal. Dealing each "
        f"call to the first free rank at no cost would reach {ideal / blind:.1%}"
    )


if __name__ == "__main__":
    main()
