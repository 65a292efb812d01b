"""Tasks with extras, which tell of what evaluation they came."""

import jax
import jax.numpy as jnp
import numpy as np

import refqd_mpi
from refqd_mpi import Max, Mean, Min, Sum

LARGE = 2**30 + 1
"""float32 would round it."""


def noisy(objectives=1):
    """A function whose extras repeat its scores and its genotype. Some evaluations fail."""

    def function(x, rng):
        fitness = -np.square(x - [[0.2], [0.8]]).sum(axis=1)[:objectives] + rng.normal(0, 0.1)
        fitness, place = fitness.squeeze(), x[:2] + rng.normal(0, 0.05, 2)
        if rng.random() < 0.05:
            return np.nan, place
        return fitness, place, {"fitness": fitness, "place": place, "genotype": x}

    return refqd_mpi.FunctionTask(
        function=function,
        size=3,
        stochastic=True,
        descriptor_bounds=[(0, 1)] * 2,
        reference_point=[-9, -9] if objectives > 1 else (),
        qd_offset=9,
    )


def _reset(key):
    x = jax.random.uniform(key, (2,), minval=-0.3, maxval=0.3)
    return (x, 0), x


def _step(state, action):
    x, steps = state[0] + 0.3 * action, state[1] + 1
    reward = 1 + x[0] * x[1]
    extras = {
        "fitness": Sum(reward),
        "place": x,
        "spread": Mean(jnp.outer(x, action)),
        "highest": Max(x - 5),
        "lowest": Min(x + 5),
        "rightwards": Sum(action[0] > 0),
        "tag": Min(LARGE - steps),
        "unknown": jnp.nan,
    }
    return (x, steps), x, reward, jnp.abs(x).max() > 0.6, x, extras


glider = refqd_mpi.JaxTask(
    reset=_reset, step=_step, action_size=2, episode_len=8, descriptor_bounds=[(-1, 1)] * 2
)


def growing(after=0.9):
    """Its extra is longer where the first value is above `after`, which the search seeks."""
    return refqd_mpi.FunctionTask(
        function=lambda x: (x[0], x[1:], {"gaps": np.ones(2 + (x[0] > after))}),
        size=2,
        start=0.5,
        descriptor_bounds=[(0, 1)],
    )
