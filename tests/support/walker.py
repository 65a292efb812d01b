"""A task that is made inside a function, as a notebook would, and the same in plain NumPy."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np

import refqd_mpi

SMALL = {"engine": "xla", "network.mlp_hidden_layer_sizes": [4]}
LENGTH = 6


def start(key):
    return jax.random.uniform(key, (2,), minval=-0.1, maxval=0.1)


def walker(pace=0.2):
    """A point that earns its y, and falls off where |x| > 0.7."""

    def step(point, action):
        point = point + pace * action
        return (
            point,
            point,
            point[1],
            jnp.abs(point[0]) > 0.7,
            point,
            {"end": point, "steps": refqd_mpi.Sum(1.0)},
        )

    return refqd_mpi.JaxTask(
        reset=lambda key: (start(key),) * 2,
        step=step,
        action_size=2,
        descriptor_bounds=[(-1, 1), (-1.3, 1.3)],
        episode_len=LENGTH,
        qd_offset=6,
    )


def by_hand(weights, start_key, pace=0.2, sizes=(2, 4, 2)):
    """Return an episode's (steps, 2) observations, actions and next observations."""
    point, steps = np.asarray(start(jax.random.wrap_key_data(start_key)), float), []
    while len(steps) < LENGTH and abs(point[0]) <= 0.7:
        action, rest = point, weights
        for inputs, outputs in itertools.pairwise(sizes):
            kernel, bias, rest = np.split(rest, [inputs * outputs, (inputs + 1) * outputs])
            action = np.tanh(action @ kernel.reshape(inputs, outputs) + bias)
        steps.append((point, action, point := point + pace * action))
    return np.swapaxes(steps, 0, 1)


def bowl(size=3, height=0.0):
    """A function in float64, whose descriptors have names and different units."""

    def score(x):
        return height - np.square(x - 0.3, dtype=float).sum(), x[:2] * [1, 100], {"first": x[:2]}

    bounds, names = [(0, 1), (0, 100)], ["x", "fitness"]
    return refqd_mpi.FunctionTask(
        function=score, size=size, descriptor_bounds=bounds, descriptor_names=names, qd_offset=3
    )
