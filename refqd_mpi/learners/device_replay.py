"""The replay buffer on a GPU. Its checkpoints and its draws are those of the one on the host."""

import itertools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from refqd_mpi.common.accelerator import MOST_BYTES_A_CALL
from refqd_mpi.common.rows import padded
from refqd_mpi.common.trees import Arrays
from refqd_mpi.learners.replay import Minibatch, ReplayBuffer
from refqd_mpi.rollout.transitions import RECORDED, DeviceEpisode

Columns = dict[str, Array]
"""Each field of the transitions, as an array of its own."""


class DeviceReplayBuffer(ReplayBuffer):
    """Takes in a generation, or gives out a phase's minibatches, in one call."""

    def __init__(self, capacity: int, dtype: np.dtype[Any], device: Any) -> None:
        self.capacity, self._dtype, self._appended = capacity, dtype, 0
        self._columns = {
            name: jnp.zeros((capacity, *dtype[name].shape), dtype[name].base, device=device)
            for name in dtype.names or ()
        }

    def append(self, episodes: Sequence[Any]) -> None:
        lengths = np.fromiter(map(len, episodes), np.intp, len(episodes))
        starts = self._appended + lengths.cumsum() - lengths
        self._appended += int(lengths.sum())
        # An episode that later ones would overwrite altogether is left out.
        kept = np.flatnonzero((starts + lengths > self._appended - self.capacity) & (lengths > 0))
        if len(kept) and isinstance(episodes[0], DeviceEpisode):
            self._from_records([episodes[i] for i in kept.tolist()], int(starts[kept[0]]))
            return
        calls = (starts - starts[kept[:1]].sum()) * self._dtype.itemsize // MOST_BYTES_A_CALL
        for _, group in itertools.groupby(kept.tolist(), calls.__getitem__):
            places = list(group)
            self._upload(np.concatenate([episodes[i] for i in places]), int(starts[places[0]]))

    def take(self, indices: np.ndarray) -> Minibatch:
        return _take(self._columns, indices.astype(np.int32))

    def save(self, prefix: str) -> dict[str, np.ndarray]:
        rows = np.empty(len(self), self._dtype)
        for block in self._blocks(len(rows)):  # A whole column would stay on the host, in JAX.
            for name, column in self._columns.items():
                rows[name][block] = np.asarray(column[block])[: len(rows[block])]
        return {f"{prefix}/rows": rows, f"{prefix}/appended": np.array(self._appended, np.int64)}

    def restore(self, prefix: str, arrays: Arrays) -> None:
        self._appended, rows = int(arrays[f"{prefix}/appended"]), arrays[f"{prefix}/rows"]
        for block in self._blocks(len(rows)):
            self._upload(rows[block], block.start)

    def _blocks(self, n_rows: int) -> list[slice]:
        size = max(1, MOST_BYTES_A_CALL // self._dtype.itemsize)
        return [slice(start, start + size) for start in range(0, n_rows, size)]

    def _upload(self, rows: np.ndarray, start: int) -> None:
        sources = np.arange(len(rows)) - self._surplus(rows)
        values = {name: self._padded(rows[name]) for name in RECORDED}
        self._write(start, values, sources, rows["done"], rows["truncated"])

    def _from_records(self, episodes: Sequence[DeviceEpisode], start: int) -> None:
        """Write episodes in a row. They are the columns of one record for each chunk."""
        lengths = np.array([episode.length for episode in episodes])
        ends, owners = lengths.cumsum(), np.repeat(np.arange(len(episodes)), lengths)
        times = np.arange(ends[-1]) - (ends - lengths)[owners]
        done, truncated = np.zeros((2, ends[-1]), bool)
        done[ends - 1], truncated[ends - 1] = True, [episode.is_truncated for episode in episodes]
        columns = np.array([episode.column for episode in episodes])[owners]
        for record in {id(episode.record): episode.record for episode in episodes}.values():
            is_here = np.array([episode.record is record for episode in episodes])[owners]
            sources = np.where(is_here, times * record["reward"].shape[1] + columns, -1)
            self._write(start, record, sources, done, truncated)

    def _write(
        self, start: int, values: Any, sources: np.ndarray, done: np.ndarray, truncated: np.ndarray
    ) -> None:
        """Write (n,) steps from `start` on. Each is that row of the `values`, or none if -1."""
        first = np.int32((start + self._surplus(sources)) % self.capacity)
        flags = {"done": self._padded(done), "truncated": self._padded(truncated)}
        sources = self._padded(sources.astype(np.int32) + 1) - 1
        self._columns = _put(self._columns, first, values, sources, flags)

    def _surplus(self, steps: np.ndarray) -> int:
        """Return how many of the first steps the last ones would overwrite."""
        return max(0, len(steps) - self.capacity)

    def _padded(self, steps: np.ndarray) -> np.ndarray:
        return padded(steps[self._surplus(steps) :])


@jax.jit
def _take(columns: Columns, indices: Array) -> Minibatch:
    rows = {name: column[indices] for name, column in columns.items()}
    following = jnp.where(rows["done"], indices, (indices + 1) % len(columns["done"]))
    flags = {name: rows[name].astype(jnp.float32) for name in ("done", "truncated")}
    return Minibatch(**(rows | flags), next_observation=columns["observation"][following])


def _with_steps(
    columns: Columns, first: Array, values: Columns, sources: Array, flags: Columns
) -> Columns:
    """Each row fetches its new value. Where bits must repeat, some scatters become slow loops."""
    capacity = len(columns["done"])
    steps = (jnp.arange(capacity) - first) % capacity
    sources = sources.at[steps].get(mode="fill", fill_value=-1)
    new = {name: flag[steps] for name, flag in flags.items()}
    new |= {name: x.reshape(-1, *columns[name].shape[1:])[sources] for name, x in values.items()}
    return {name: jnp.where(sources >= 0, new[name].T, old.T).T for name, old in columns.items()}


_put = jax.jit(_with_steps, donate_argnums=0)
