"""A user's network as the rollouts and the learners see it, and as results store it."""

import contextlib
import dataclasses
import functools
import json
import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from importlib.metadata import version
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from refqd_mpi import network_definitions as definitions
from refqd_mpi.common.processor import host_name_and_features
from refqd_mpi.common.source import Source, remembered
from refqd_mpi.common.user_code import blame, short_digest
from refqd_mpi.policies.network import Trainable, clip_actions, split
from refqd_mpi.policies.own import memory as memories
from refqd_mpi.policies.own.outline import Outline, outline_of, shapes_in
from refqd_mpi.policies.own.record import Record
from refqd_mpi.policies.own.tracing import Traced, trace
from refqd_mpi.tasks.numerics import fixed_numerics

_TRIAL_STEPS = 8


@dataclass(frozen=True)
class OwnNetwork(Trainable):
    """Plays the traced programs of a `refqd_mpi.Network`. Its `params` are the tree's leaves.

    Its memory begins with a flag. While that is 0, the user's first memory stands for the rest.
    """

    is_users = True

    source: Source
    observation_shape: tuple[int, ...]
    outputs: int
    digest: str
    """That of all three programs."""
    traced: Traced = field(compare=False, repr=False)
    clips: bool = True

    @staticmethod
    def of(
        source: Source,
        observation_shape: tuple[int, ...],
        action_size: int,
        definition: definitions.Network | None = None,
    ) -> "OwnNetwork":
        """Return the network of a `definition`, by default the `source`'s, or raise a `Refusal`."""
        definition = definition or source.find(definitions.Network)
        return _traced(source, definition, tuple(observation_shape), action_size)

    @cached_property
    def outline(self) -> Outline:
        """That of its parameters."""
        return outline_of(self.traced.init.results)

    @cached_property
    def n_weights(self) -> int:
        return sum(math.prod(shape) for _, shape in shapes_in(self.outline))

    @property
    def widths(self) -> tuple[int, ...]:
        return (math.prod(self.observation_shape), self.outputs)

    @cached_property
    def memory_size(self) -> int:
        size = jax.eval_shape(memories.pack, self._memory_like).size
        return size + 1 if size else 0

    def init(self, rng: np.random.Generator) -> np.ndarray:
        with _on_the_cpu():
            return np.array(self._draw(rng.integers(2**32, size=2, dtype=np.uint32)))

    def unflatten(self, weights: Array | np.ndarray) -> list[Any]:
        return split(weights, (shape for _, shape in shapes_in(self.outline)))

    def flatten(self, params: list[Any], xp: Any = np) -> Any:
        return xp.concatenate([xp.asarray(leaf).ravel() for leaf in params])

    def as_tree(self, weights: np.ndarray) -> Any:
        structure = jax.tree.structure(self.traced.init.results)
        return jax.tree.unflatten(structure, self.unflatten(weights))

    def step(self, params: list[Any], memory: Array, observation: Array) -> tuple[Array, Array]:
        leaves = self.traced.first_memory(params)
        if self.memory_size:
            floats = jnp.where(memory[0] > 0, memory[1:], memories.pack(leaves))
            leaves = memories.unpack(floats, self._memory_like)
        seen = observation.astype(jnp.float32).reshape(self.observation_shape)
        *leaves, outputs = self.traced.apply(params, leaves, seen)
        if self.memory_size:
            memory = memories.pack([jnp.ones(1, jnp.float32), *leaves])
        return memory, clip_actions(outputs) if self.clips else outputs

    def apply(self, params: list[Any], x: Array) -> Array:
        step = functools.partial(self.step, params, jnp.zeros(self.memory_size, jnp.float32))
        return jnp.vectorize(lambda observation: step(observation)[1], signature="(i)->(o)")(x)

    def unclipped(self) -> "OwnNetwork":
        return dataclasses.replace(self, clips=False)

    def clipping_note(self) -> str | None:
        if np.abs(self._trial(gain=30)).max() <= 1 + 1e-5:
            return None
        return (
            f"network={self.source} can give actions outside [-1, 1], which are clipped; unless "
            "that is meant, end it with tanh"
        )

    @cached_property
    def gradient_obstacle(self) -> str | None:
        def total(weights: Array, observations: Array) -> Array:
            return self._episode(weights, observations).sum()

        shapes = (self.n_weights,), (2, self.widths[0])
        try:
            with fixed_numerics():
                jax.eval_shape(jax.grad(total), *(jax.ShapeDtypeStruct(x, "f4") for x in shapes))
        except Exception as error:
            return blame(error, f"network={self.source}")
        return None

    @cached_property
    def record(self) -> Record:
        """What a run keeps of it. This compiles, so JAX must have been started."""
        libraries = map(version, ("jax", "jaxlib", "flax", "numpy"))
        return Record(
            name=self.source.name,
            kwargs=dict(self.source.kwargs),
            observation_shape=self.observation_shape,
            outputs=self.outputs,
            memory=self.memory_size,
            params=self.outline,
            digest=self.digest,
            conditions=short_digest(repr([*libraries, host_name_and_features()]).encode()),
            trial=tuple(float(f"{x:.7g}") for x in self._trial(gain=1).flat),
        )

    def layout(self, prefix: str) -> dict[str, np.ndarray]:
        fields = json.dumps(dataclasses.asdict(self.record))
        return {f"{prefix}_kind": np.array("own"), f"{prefix}_fields": np.array(fields)}

    def _trial(self, gain: float) -> np.ndarray:
        """Return the (steps, outputs) unclipped outputs on fixed weights, times a `gain`."""
        waves = np.sin(np.arange(1.0, 1 + self.n_weights + _TRIAL_STEPS * self.widths[0]) ** 1.5)
        weights, observations = np.split(waves.astype(np.float32), [self.n_weights])
        for leaf in self.unflatten(weights):
            leaf *= gain / math.sqrt(math.prod(leaf.shape[:-1]) or 1)
        with _on_the_cpu():
            return np.nan_to_num(self._play(weights, observations.reshape(_TRIAL_STEPS, -1)))

    def _episode(self, weights: Array, observations: Array) -> Array:
        step = functools.partial(self.unclipped().step, self.unflatten(weights))
        return jax.lax.scan(step, jnp.zeros(self.memory_size), observations)[1]

    @property
    def _memory_like(self) -> list[Any]:
        return jax.tree.leaves(self.traced.first_memory.results)

    @cached_property
    def _draw(self) -> Any:
        return jax.jit(lambda words: self.flatten(self.traced.init(words), jnp))

    @cached_property
    def _play(self) -> Any:
        return jax.jit(self._episode)


@contextlib.contextmanager
def _on_the_cpu() -> Iterator[None]:
    """Compute at once and as any rank would, also inside a user's `jit`."""
    cpu = jax.local_devices(backend="cpu")[0]
    with fixed_numerics(), jax.default_device(cpu), jax.core.eval_context():
        yield


@remembered
def _traced(
    source: Source,
    definition: definitions.Network,
    observation_shape: tuple[int, ...],
    action_size: int,
) -> OwnNetwork:
    traced = trace(f"network={source}", definition, observation_shape, action_size)
    return OwnNetwork(source, observation_shape, action_size, traced.digest(), traced)
