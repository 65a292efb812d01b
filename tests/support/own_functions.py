"""Small tasks and emitters as a user would define them."""

import random

import jax.numpy as jnp
import numpy as np

import refqd_mpi


def _task(function, bounds=((0, 1),), **options):
    return refqd_mpi.FunctionTask(function=function, size=4, descriptor_bounds=bounds, **options)


def _in_units(unit, zero=0.0):
    """The second descriptor is one of 11 marks, of which 9 are borders of a grid of 10."""

    def function(x):
        return float(x[2]), [x[0], zero + unit * round(10 * float(x[1])) / 10]

    return _task(function, [(0, 1), (zero, zero + unit)])


metres, millimetres, nanometres = _in_units(1), _in_units(1e3), _in_units(1e9)
timestamps = _in_units(100, zero=2e9)
dates = _in_units(2e5, zero=2e9)
cost = _task(lambda x: (-10 - x[2], x[:1]))
cost_with_offset = _task(cost.function, qd_offset=11)
plain = _task(lambda x: (-np.square(x.astype(float) - 0.5).sum(), x[:1]), qd_offset=1)
shifted = _task(lambda x: (1e8 + plain.function(x)[0], x[:1]))
shifted_in_float32 = _task(lambda x: (1e8 - np.square(x - 0.5).sum(), x[:1]))
shifted_in_jax = _task(lambda x: (1e6 - jnp.square(x - 0.5).sum(), x[:1]), jit=True)

_CHILD = np.zeros(4, np.float32)


def _careless_mutate(parents, rng):
    return np.add(parents[0], np.random.normal(0, 0.1, 4) * random.random(), out=_CHILD)


careless = refqd_mpi.Emitter(
    mutate=_careless_mutate,
    select=lambda fitnesses, _, shape, rng: np.random.randint(len(fitnesses), size=shape),
)
noisy = refqd_mpi.Emitter(
    mutate=lambda parents, rng: parents[0] + rng.normal(0, 0.1, parents.shape[1]),
    select=careless.select,
)
