"""What the Evaluator adds to a call: `mpirun -n 2 python -m benchmarks.library`."""

import statistics
import timeit

import numpy as np

import refqd_mpi


def sphere(x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    return -np.square(x).sum(axis=1), x[:, :2]


def main() -> None:
    genotypes = np.random.default_rng(0).random((100, 100))
    with refqd_mpi.Evaluator(sphere, batched=True) as evaluate:
        direct, through = (
            1000 * statistics.median(timeit.repeat(work, number=1, repeat=2000))
            for work in (lambda: sphere(genotypes), lambda: evaluate(genotypes))
        )
        print(
            f"{through:.3f} ms a call, against {direct:.3f} ms: it adds {through - direct:.2f} ms"
        )


if __name__ == "__main__":
    main()
