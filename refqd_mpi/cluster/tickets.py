"""Numbered tickets, which ranks draw as they become free.

Each node has a counter in its shared memory, so drawing waits for no other rank, however busy.
Between nodes MPI promises no such progress. There a rank that has nothing left to do asks a rank
of another node, which draws for it between two tickets of its own.
"""

from collections.abc import Callable, Collection, Iterator
from typing import Any

import numpy as np

from refqd_mpi.cluster.world import World

_QUESTION, _ANSWER = 1, 2
_NONE_LEFT = -1
_NODES_ASKED = 2  # Each costs a round trip at the end of a round.


class Tickets:
    """Hands out each node's tickets of a round exactly once. All ranks make one together.

    Attributes:
        node: the number of this rank's node.
    """

    def __init__(self, world: World) -> None:
        self._world, self._mpi, self._watch = world, world._mpi, world.watch
        self.node = next(i for i, ranks in enumerate(world.nodes) if world.rank in ranks)
        self._rounds = self._count = 0
        self._channel: Any = None
        self._window: Any = None
        self._own = [0, 0]  # A rank alone on its node needs no window, which some MPIs lack.
        with self._watch.blocking(world._comm):
            # Two counters of 8 bytes take turns, so that one can be reset while the other counts.
            if world.node.size > 1:
                size = 16 * (world.node.rank == 0)
                self._window = self._mpi.Win.Allocate_shared(size, 8, comm=world.node._comm)
                self._window.Lock_all(self._mpi.MODE_NOCHECK)
            if len(world.nodes) > 1:
                self._channel = world._comm.Dup()
        self._reset(0)
        world.node.barrier()

    def draw(self, count: int, busy: Collection[int] = ()) -> Iterator[tuple[int, int]]:
        """Yield the node and number of each ticket that this rank gets in a round.

        All ranks run through this, and none may begin the next round before all have ended it.

        Args:
            count: how many tickets this rank's node has.
            busy: ranks that come late, and so are best not asked.
        """
        self._count = count
        self._reset((self._rounds + 1) % 2)
        while (number := self._next()) != _NONE_LEFT:
            self._answer()
            yield self.node, number
        if self._channel is not None:
            for node, rank in self._whom_to_ask(busy):
                while (number := self._ask(rank)) != _NONE_LEFT:
                    yield node, number
            # Once all have come here, no question is left unanswered.
            self._answer_until(self._channel.Ibarrier().Test)
        self._rounds += 1

    def free(self) -> None:
        """Release the counters. All ranks must call this together."""
        with self._watch.blocking(self._world._comm):
            if self._window is not None:
                self._window.Unlock_all()
                self._window.Free()
            if self._channel is not None:
                self._channel.Free()

    def _next(self) -> int:
        counter = self._rounds % 2
        if self._window is None:
            number, self._own[counter] = self._own[counter], self._own[counter] + 1
        else:
            number = self._update(counter, 1, self._mpi.SUM)
        return number if number < self._count else _NONE_LEFT

    def _reset(self, counter: int) -> None:
        if self._window is None:
            self._own[counter] = 0
        elif self._world.node.rank == 0:
            self._update(counter, 0, self._mpi.REPLACE)
            self._window.Flush(0)

    def _update(self, counter: int, operand: int, operation: Any) -> int:
        """Change one of the node's counters atomically, and return its value from before."""
        given, before = np.array([operand], np.int64), np.zeros(1, np.int64)
        self._watch.wait(self._window.Rget_accumulate(given, before, 0, counter, operation))
        return int(before[0])

    def _whom_to_ask(self, busy: Collection[int]) -> Iterator[tuple[int, int]]:
        """Yield some other nodes, each with a rank. The ranks of a node spread their questions."""
        nodes, place = self._world.nodes, self._world.node.rank
        for turn in range(min(_NODES_ASKED, len(nodes) - 1)):
            node = (self.node + 1 + (place * _NODES_ASKED + turn) % (len(nodes) - 1)) % len(nodes)
            ranks = [rank for rank in nodes[node] if rank not in busy] or nodes[node]
            yield node, ranks[place % len(ranks)]

    def _ask(self, rank: int) -> int:
        number = np.zeros(1, np.int64)
        requests = [
            self._channel.Irecv(number, rank, _ANSWER),
            self._channel.Isend(b"", rank, _QUESTION),
        ]
        self._answer_until(lambda: self._mpi.Request.Testall(requests))
        return int(number[0])

    def _answer_until(self, is_done: Callable[[], bool]) -> None:
        def poll() -> bool:
            self._answer()
            return is_done()

        self._watch.wait_until(poll)

    def _answer(self) -> None:
        if self._channel is None:
            return
        status = self._mpi.Status()
        # A first probe may only fetch the question from the network.
        while any(self._channel.Iprobe(tag=_QUESTION, status=status) for _ in range(2)):
            number = np.array([self._next()], np.int64)
            self._watch.wait(
                self._channel.Irecv(bytearray(), status.source, _QUESTION),
                self._channel.Isend(number, status.source, _ANSWER),
            )
