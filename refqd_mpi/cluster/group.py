"""Transfers among a set of ranks. Nothing is pickled, and no message is too large."""

import contextlib
import itertools
import json
from collections.abc import Iterable
from types import ModuleType
from typing import Any

import numpy as np

from refqd_mpi.cluster.watch import Watch

PIECE_BYTES = 1 << 24
"""Larger messages go in pieces. Open MPI cannot count past 2 GiB."""
GATHERED_BYTES = 1 << 30
"""The most that one `Gatherv` brings to the root. Each call costs time for every rank."""

Buffer = bytes | np.ndarray


def _as_bytes(data: Buffer) -> np.ndarray:
    if isinstance(data, np.ndarray):
        return data.reshape(-1).view(np.uint8)
    return np.frombuffer(data, np.uint8)


def _pieces(data: np.ndarray) -> Iterable[np.ndarray]:
    return (data[start : start + PIECE_BYTES] for start in range(0, len(data), PIECE_BYTES))


class Group:
    """Ranks that call each collective method together. Their root is their rank 0.

    While the watch's clock runs, a rank catches up with the clock of every rank that it waits for.
    """

    def __init__(self, mpi: ModuleType, comm: Any, watch: Watch) -> None:
        self.rank: int = comm.rank
        self.size: int = comm.size
        self._mpi, self._comm, self._watch, self._clock = mpi, comm, watch, watch.clock

    def barrier(self) -> None:
        """Wait until every rank has come here, or end the job after the timeout."""
        if self._clock.is_running:
            self._wait_for_all()
        else:
            self._watch.wait(self._comm.Ibarrier())

    def broadcast(self, data: bytes = b"") -> bytes:
        """Return the root's `data` on every rank."""
        header = np.array([len(data), self._clock.now()], np.float64)
        self._wait_for_root(self._comm.Ibcast(header))
        length, reading = header.tolist()
        if self._clock.is_running:
            self._clock.catch_up(reading)
        buffer = _as_bytes(data) if self.rank == 0 else np.empty(int(length), np.uint8)
        for piece in _pieces(buffer):
            self._watch.wait(self._comm.Ibcast(piece), bulk=True)
        return data if self.rank == 0 else buffer.tobytes()

    def gather(self, records: np.ndarray) -> np.ndarray:
        """Return all ranks' like-shaped `records` as (size, ...) on the root, else (0, ...)."""
        gathered = np.empty((self.size if self.rank == 0 else 0, *records.shape), records.dtype)
        self.barrier()  # A rank can sleep in this, and only spin in the `Gather`.
        with self._spinning():
            self._comm.Gather(_as_bytes(records), _as_bytes(gathered))
        return gathered

    def gather_uneven(self, rows: np.ndarray) -> list[np.ndarray]:
        """Return each rank's (any,) `rows` on the root, and an empty list elsewhere."""
        sent = _as_bytes(rows)
        lengths = self.all_gather(np.array([len(sent)], np.int64))[:, 0]  # It is a barrier too.
        edges = np.concatenate([[0], lengths.cumsum()])
        gathered = np.empty(edges[-1] if self.rank == 0 else 0, np.uint8)
        for start in range(0, edges[-1], GATHERED_BYTES):
            within = np.clip(edges, start, start + GATHERED_BYTES)
            first, last = np.maximum(within[self.rank : self.rank + 2] - edges[self.rank], 0)
            piece = gathered[start : start + GATHERED_BYTES]
            target = (piece, np.diff(within).tolist()) if self.rank == 0 else None
            with self._spinning():
                self._comm.Gatherv(sent[first:last], target)
        parts = itertools.pairwise(edges.tolist() if self.rank == 0 else ())
        return [gathered[start:end].view(rows.dtype) for start, end in parts]

    def all_gather(self, values: np.ndarray) -> np.ndarray:
        """Return every rank's equally shaped `values` as (size, ...) on every rank."""
        gathered = np.empty((self.size, *values.shape), values.dtype)
        self._wait_for_all(self._comm.Iallgather(_as_bytes(values), _as_bytes(gathered)))
        return gathered

    def all_gather_json(self, value: Any) -> list[Any]:
        """Return every rank's JSON value on every rank, in the order of the ranks."""
        parts = self.gather_uneven(_as_bytes(json.dumps(value).encode()))
        return list(json.loads(self.broadcast(b"[" + b",".join(map(bytes, parts)) + b"]")))

    def exchange(
        self, sends: Iterable[tuple[int, np.ndarray]], receives: Iterable[tuple[int, np.ndarray]]
    ) -> None:
        """Send and fill (peer, contiguous array) pairs. Two peers list theirs in the same order."""
        sends, receives = list(sends), list(receives)
        readings = np.zeros((len(receives) * self._clock.is_running, 1))
        if self._clock.is_running:
            sends += [(peer, np.array([self._clock.now()])) for peer, _ in sends]
            receives += [(peer, x) for (peer, _), x in zip(receives, readings, strict=True)]
        self._watch.wait(
            *(self._comm.Irecv(p, peer) for peer, x in receives for p in _pieces(_as_bytes(x))),
            *(self._comm.Isend(p, peer) for peer, x in sends for p in _pieces(_as_bytes(x))),
            bulk=True,
        )
        if readings.size:
            self._clock.catch_up(readings.max())

    def _wait_for_all(self, *requests: Any) -> None:
        """Wait for a collective that no rank leaves before the last has come."""
        if not self._clock.is_running:
            self._watch.wait(*requests)
            return
        own, latest = np.array([self._clock.now()]), np.zeros(1)
        self._watch.wait(*requests, self._comm.Iallreduce(own, latest, self._mpi.MAX))
        self._clock.catch_up(latest.item())

    def _spinning(self) -> contextlib.AbstractContextManager[None]:
        """Enclose a blocking call that all ranks have come to. One rank alone cannot hang in it."""
        return self._watch.spinning() if self.size > 1 else contextlib.nullcontext()

    def _wait_for_root(self, request: Any) -> None:
        self._watch.wait(request)


class SharedArray:
    """One float32 array that all ranks of a node can read and write."""

    def __init__(self, node: Group, shape: tuple[int, int]) -> None:
        self._node = node
        self._window: Any = None
        if node.size == 1:
            self.array = np.zeros(shape, np.float32)
            return
        size = 4 * shape[0] * shape[1]
        with node._watch.blocking(node._comm):
            local_size = size if node.rank == 0 else 0
            self._window = node._mpi.Win.Allocate_shared(local_size, 4, comm=node._comm)
            self._window.Lock_all(node._mpi.MODE_NOCHECK)
        memory, _ = self._window.Shared_query(0)
        self.array = np.ndarray(shape, np.float32, memory)

    def fence(self) -> None:
        """Finish this rank's reads and writes before any that follow."""
        if self._window is not None:
            self._window.Sync()

    def synchronise(self) -> None:
        """Return once what each rank of the node has written is visible to all of them."""
        if self._window is not None:
            self._window.Sync()
            self._node.barrier()
            self._window.Sync()

    def free(self) -> None:
        """Release the memory. All ranks of the node must call this together."""
        self.array = np.zeros((0, 0), np.float32)
        if self._window is not None:
            with self._node._watch.blocking(self._node._comm):
                self._window.Unlock_all()
                self._window.Free()
            self._window = None
