"""A user's emitter without state, and how any user's functions are given their randomness."""

import threading
from collections.abc import Callable
from typing import Any

import numpy as np

from refqd_mpi import emitter_definitions
from refqd_mpi.archives.base import Archive
from refqd_mpi.common import global_generators
from refqd_mpi.common.randomness import Streams
from refqd_mpi.emitters.base import Batch, Emitter
from refqd_mpi.evaluator.operators import seeded
from refqd_mpi.evaluator.recipes import Offspring

_ONE_AT_A_TIME = threading.Lock()
"""A rank's threads share the global generators, and any array that a `mutate` reuses."""


class UserEmitter(Emitter):
    """Calls the definition's `select` on rank 0, and its `mutate` wherever a child is made."""

    def __init__(self, definition: emitter_definitions.Emitter, n_children: int) -> None:
        self._definition, self.n_children = definition, n_children
        self.operators = {"mutate": seeded(self._child, definition.n_parents)}

    def ask(self, state: None, archive: Archive, streams: Streams) -> Batch:
        rng, elites = streams.generator("own parents"), archive.elites
        select, shape = self._definition.select, (self.n_children, self._definition.n_parents)
        if select is None:
            return Batch([Offspring("mutate", elites.slots[archive.sample(rng, shape)])], {})
        scores = (elites.fitness.copy(), elites.descriptors.copy())
        chosen = np.asarray(call_seeded(select, *scores, shape, rng=rng))
        if chosen.shape != shape or chosen.dtype.kind not in "iu":
            raise ValueError(
                f"select should give integers of shape {shape}, and gave {chosen.dtype} of shape "
                f"{chosen.shape}"
            )
        return Batch([Offspring("mutate", elites.slots[chosen])], {})

    def _child(self, parents: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        return mutated(self._definition.mutate, parents, rng=rng)


def call_seeded(function: Callable[..., Any], *arguments: Any, rng: np.random.Generator) -> Any:
    """Call a user's function with `rng` last, once its seed has seeded the global generators."""
    words = rng.bit_generator.seed_seq.generate_state(18)
    global_generators.seed(np.asarray(words[-2:]))  # `rng` itself began from the first few.
    return function(*arguments, rng)


def mutated(
    mutate: Callable[..., Any], parents: np.ndarray, *others: Any, rng: np.random.Generator
) -> np.ndarray:
    """Return a copy of the (size,) child that a user's `mutate` makes of (any, size) parents."""
    shape = parents.shape[1:]
    with _ONE_AT_A_TIME:
        child = np.array(call_seeded(mutate, parents, *others, rng=rng), np.float32)
    if child.shape != shape:
        raise ValueError(f"mutate should give shape {shape}, and gave {child.shape}")
    return child
