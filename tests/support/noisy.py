"""A function with noise on its fitness and descriptor, which records its calls."""

import refqd_mpi

CALLS = []


def function(genotype, rng):
    fitness, descriptor = genotype[:2] + rng.normal(0, 0.05, 2)
    CALLS.append((genotype.tobytes(), fitness, descriptor))
    return fitness, [descriptor]


task = refqd_mpi.FunctionTask(
    function=function, size=3, descriptor_bounds=[(0, 1)], qd_offset=1, stochastic=True
)
