"""The manual's emitters, and one that takes every liberty that the manual allows."""

import dataclasses
import random
from typing import NamedTuple

import numpy as np

import refqd_mpi
from tests.support.manual import examples

_MANUAL = {}
exec("\n".join(examples("own-emitter")), _MANUAL)
strategy, adaptive = _MANUAL["strategy"], _MANUAL["adaptive"]


class Step(NamedTuple):
    sigma: float
    wins: np.ndarray


@dataclasses.dataclass
class Memory:
    steps: list
    centre: np.ndarray
    total: float = 0.0


_CHILDREN = {}


def _ask(state, elites, n, rng):
    """The parents' number, and the arrays' names and types, change. Zeros change their sign."""
    count, elites.descriptors[:], elites.fitnesses[:] = len(state.steps), 0, 0
    state.centre += 0.1 * elites[::2].genotypes.mean(axis=0)
    parents = np.random.randint(len(elites), size=(n, count % 3)).tolist() if count % 3 else None
    arrays = {f"only {count}": (), "centre": state.centre, "zero": np.array([0.0 * (-1) ** count])}
    return state, parents, arrays | {"third": np.ones(1, "f8" if count % 2 else "f4")}


def _mutate(parents, arrays, i, rng):
    centre, name = arrays.pop("centre"), next(iter(arrays))
    scale = np.copysign(arrays["third"] / 3, arrays["zero"]) * len(arrays) / int(name[5:])
    noise = np.random.normal(0, 0.1, len(centre)) * random.random() + i / 100
    parents *= 0.5
    reused = _CHILDREN.setdefault(len(centre), np.zeros(len(centre)))
    return np.add(parents.sum(axis=0), scale * (centre + noise), out=reused)


def _tell(state, children, elites, rng):
    state.total += float(children.genotypes.sum(dtype=float)) + np.random.rand()
    state.steps.append(Step(random.random(), np.flatnonzero(children.status)))
    assert children[:0].genotypes.shape == (0, len(state.centre))
    children.genotypes[:], children.fitnesses[:], elites.genotypes[:] = 0, 0, 0
    return state


careless = refqd_mpi.StatefulEmitter(
    init=lambda genotype, n, rng: Memory([Step(0.1, np.zeros(0))], genotype),
    ask=_ask,
    mutate=_mutate,
    tell=_tell,
    columns=["total"],
)
_PGA = refqd_mpi.Preset(
    "PGA-ME",
    critic_net={"mlp_hidden_layer_sizes": [16]},
    num_critic_training_steps=7,
    num_pg_training_steps=4,
    batch_size=8,
    replay_buffer_size=701,
)
mixed = refqd_mpi.Mixture(
    crossover=(_MANUAL["greedy"], 1), gradient=(_PGA, 3), es=(strategy, 2), careless=(careless, 1)
)
modern = refqd_mpi.Mixture(
    memes=(refqd_mpi.Preset("MEMES", n_pairs=2), 1),
    adaptive=(adaptive, 2),
    cma=("CMA-ME", 2),
    ascii=("ASCII-ME", 2),
)
