"""How the ranks of a learner's team pass arrays, through shared memory and in microseconds.

All members count the calls of `share`, and each publishes its count. A value is ready once its
owner's count has reached it. Each name has two buffers, which are used in turn, so that an owner
seldom waits for readers. A member only ever waits for a lower count than its own, or for the
owner of a value that it has passed, so there is no deadlock.
"""

import math
import os
import time
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from refqd_mpi.cluster.group import SharedArray
from refqd_mpi.cluster.world import World
from refqd_mpi.common.team import ABSENT, MOST_MEMBERS, Member

_ALIGNMENT = 64
"""A cache line. XLA reads an array that begins on one without copying it."""
_SPIN_SECONDS = 0.02
"""Longer waits nap, and watch for failures and the timeout."""
_COUNTS = jax.ShapeDtypeStruct((MOST_MEMBERS, _ALIGNMENT // 8), np.int64)
_READING = jax.ShapeDtypeStruct((1,), np.float64)


class _Buffer(NamedTuple):
    value: Any
    leaves: list[np.ndarray]
    reading: np.ndarray
    """The owner's critical-path clock, from when it wrote the value."""


class Exchange:
    """A team's shared memory. All ranks of the node make it, and free it, together.

    Attributes:
        fields: the arrays that are read and written freely, in the tree of their shapes.
    """

    def __init__(self, world: World, shapes: Mapping[str, Any], fields: Any) -> None:
        """`shapes` has a tree of `jax.ShapeDtypeStruct` for each name, and `fields` is one more."""
        self.clock, self._watch = world.watch.clock, world.watch
        layout = _layout(shapes, fields)
        self._memory = SharedArray(world.node, (1, self.bytes_for(shapes, fields) // 4))
        raw = self._memory.array[0].view(np.uint8)
        # Each rank maps the memory at the start of a page, so all find the same offset.
        offset, leaves = -raw.ctypes.data % _ALIGNMENT, []
        for leaf in jax.tree.leaves(layout):
            leaves.append(np.ndarray(leaf.shape, leaf.dtype, raw, offset))
            offset += _padded(leaf)
        counts, self.fields, pairs = jax.tree.unflatten(jax.tree.structure(layout), leaves)
        self._counts = counts[:, 0].data  # A memoryview is the fastest to index.
        self.buffers = {
            name: [_Buffer(value, jax.tree.leaves(value), reading) for value, reading in pair]
            for name, pair in pairs.items()
        }
        if world.node.rank == 0:
            raw[:] = 0
        self._memory.synchronise()

    @staticmethod
    def bytes_for(shapes: Mapping[str, Any], fields: Any) -> int:
        """Return the size of the shared memory."""
        return _ALIGNMENT + sum(map(_padded, jax.tree.leaves(_layout(shapes, fields))))

    def publish(self, index: int, count: int) -> None:
        """Set a member's count, after all that it has read and written."""
        self._memory.fence()
        self._counts[index] = count

    def wait_for(self, members: slice, count: int) -> None:
        """Return once these members have all reached `count`, and their writes are visible."""
        counts = self._counts[members]

        def have_reached() -> bool:
            return min(counts, default=count) >= count

        if not have_reached():
            with self.clock.waiting():
                deadline = time.monotonic() + _SPIN_SECONDS
                while not have_reached() and time.monotonic() < deadline:
                    os.sched_yield()
                self._watch.wait_until(have_reached)
        self._memory.fence()

    def free(self) -> None:
        """Release the memory."""
        del self.buffers, self.fields, self._counts
        self._memory.free()


class _Shared(NamedTuple):
    name: str
    owner: int
    number: int
    """The call of `share` that it came from."""
    turn: int


class RankMember(Member):
    """A member that is a rank. All begin with the same `count`, above any that was published."""

    def __init__(self, exchange: Exchange, index: int, size: int, count: int) -> None:
        self.index, self.size, self._exchange, self._count = index, size, exchange, count
        self._latest: dict[str, _Shared] = {}

    def run(self, who: int, function: Callable[..., Any], *arguments: Any) -> Any:
        if who % self.size != self.index:
            return ABSENT
        result = function(*[self._receive(x) if type(x) is _Shared else x for x in arguments])
        # XLA must be done with the buffers, which will be written again.
        return result if type(result) is np.ndarray else jax.block_until_ready(result)

    def share(self, name: str, who: int, value: Any) -> Any:
        exchange, before = self._exchange, self._latest.get(name)
        self._count += 1
        turn = 1 - before.turn if before else 0
        shared = self._latest[name] = _Shared(name, who % self.size, self._count, turn)
        if shared.owner == self.index:
            if before:  # A member that has passed that call is done with the value before it.
                exchange.wait_for(slice(self.size), before.number)
            buffer = exchange.buffers[name][turn]
            for target, leaf in zip(buffer.leaves, jax.tree.leaves(value), strict=True):
                np.copyto(target[: len(leaf)], leaf, casting="no")
            if exchange.clock.is_running:
                buffer.reading[0] = exchange.clock.now()
        exchange.publish(self.index, self._count)
        return value if shared.owner == self.index else shared

    def _receive(self, shared: _Shared) -> Any:
        assert shared is self._latest[shared.name], f"{shared.name} has been shared again"
        exchange = self._exchange
        exchange.wait_for(slice(shared.owner, shared.owner + 1), shared.number)
        buffer = exchange.buffers[shared.name][shared.turn]
        if exchange.clock.is_running:
            exchange.clock.catch_up(float(buffer.reading[0]))
        return buffer.value


def _layout(shapes: Mapping[str, Any], fields: Any) -> Any:
    return _COUNTS, fields, {name: [(tree, _READING)] * 2 for name, tree in shapes.items()}


def _padded(leaf: Any) -> int:
    return -(-math.prod(leaf.shape) * leaf.dtype.itemsize // _ALIGNMENT) * _ALIGNMENT
