"""All ranks of a job. One process without a launcher is a world of one."""

import contextlib
import json
import os
import socket
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from types import ModuleType
from typing import Any

import numpy as np

from refqd_mpi.cluster import without_mpi
from refqd_mpi.cluster.doorbell import LONGEST_SLEEP, Doorbell
from refqd_mpi.cluster.ending import Ending
from refqd_mpi.cluster.group import Group
from refqd_mpi.cluster.mpi import start_any_mpi, start_mpi, unlink_mpich_segments
from refqd_mpi.cluster.watch import Watch
from refqd_mpi.common.errors import Refusal
from refqd_mpi.common.run_settings import DEFAULT_TIMEOUT


class SharedRefusal(Refusal):
    """A refusal that every rank raises at the same point, so that none is left waiting."""


def has_a_core_each(cores: Sequence[Sequence[int]]) -> bool:
    """Return whether a node's ranks, which may run on these `cores`, get a whole one each."""
    users = Counter(core for of_rank in cores for core in of_rank)
    return all(sum(1 / users[core] for core in of_rank) > 1 - 1e-9 for of_rank in cores)


class World(Group):
    """All the ranks of a job, which must make it together.

    Attributes:
        node: the ranks that share memory with this one.
        nodes: the ranks of every node, in order.
        watch: what waits for other ranks, and ends the job when one fails.
    """

    def __init__(
        self,
        signalled: Callable[[], bool] = lambda: False,
        comm: Any = None,
        timeout: float = DEFAULT_TIMEOUT,
        watch: Watch | None = None,
        ending: Ending | None = None,
        needs_mpi: bool = True,
        alone: bool = False,
    ) -> None:
        """`comm` must carry no other messages. By default it is all ranks'.

        `watch` is that of a larger world with the same rank 0, and `ending` what a supervisor
        reads. Unless it `needs_mpi`, a process without a launcher can do without the library.
        A process that works `alone` starts no MPI, even under a launcher.
        """
        mpi: ModuleType = without_mpi if alone else start_mpi() if needs_mpi else start_any_mpi()
        channel = mpi.COMM_WORLD if comm is None else comm
        self.watch = watch or Watch(mpi, channel, signalled, timeout, ending or Ending())
        with self.watch.blocking(channel):
            comm = channel.Dup()
            node = comm.Split_type(mpi.COMM_TYPE_SHARED, comm.rank)
        super().__init__(mpi, comm, self.watch)
        self.node = Group(mpi, node, self.watch)
        leader = self.node.all_gather(np.array([self.rank]))[0]
        leaders = self.all_gather(leader)[:, 0]
        self.nodes: list[list[int]] = [
            np.flatnonzero(leaders == first).tolist() for first in np.unique(leaders)
        ]
        self._doorbell = Doorbell(self.node) if self.rank in self.nodes[0] else None
        if self.size > 1 and hasattr(os, "sched_getaffinity"):
            cores = self.node.all_gather_json(list(os.sched_getaffinity(0)))
            self.watch.has_own_core = has_a_core_each(cores)
        if watch is None:
            self.watch.hosts = self.all_gather_json(socket.gethostname())
        if channel is mpi.COMM_WORLD:
            unlink_mpich_segments()

    @property
    def library(self) -> str:
        """The MPI library's name and version."""
        name, version = self._mpi.get_vendor()
        return f"{name} {'.'.join(map(str, version))}"

    def decide(self, decision: Callable[[], Any]) -> Any:
        """Call `decision` on rank 0. All ranks get its JSON value, or raise its `Refusal`."""
        verdict: dict[str, Any] = {}
        if self.rank == 0:
            try:
                verdict = {"value": decision()}
            except Refusal as refusal:
                verdict = {"refusal": str(refusal)}
        verdict = json.loads(self.broadcast(json.dumps(verdict).encode()))
        if "refusal" in verdict:
            raise SharedRefusal(verdict["refusal"])
        return verdict["value"]

    @contextlib.contextmanager
    def busy_workers(self) -> Iterator[None]:
        """Enclose work in which a refusal ends the job, since the workers cannot be told of it."""
        try:
            yield
        except Refusal as refusal:
            if self.size > 1:
                self.watch.fail(refusal)
            raise

    @contextlib.contextmanager
    def first(self, size: int) -> Iterator["World | None"]:
        """Yield a world of the first `size` ranks, and None on the others. All must enter."""
        with self.watch.blocking(self._comm):
            comm = self._comm.Split(0 if self.rank < size else self._mpi.UNDEFINED, self.rank)
        had_own_core = self.watch.has_own_core
        few = World(comm=comm, watch=self.watch) if self.rank < size else None
        yield few
        self.watch.has_own_core = had_own_core
        if few:
            few.free()
            comm.Free()

    def free(self) -> None:
        """Give up its communicators, and leave MPI running."""
        if self._doorbell:
            self._doorbell.close()
        self.node._comm.Free()
        self._comm.Free()

    def leave(self) -> None:
        """End MPI, once every rank has finished its work and its output."""
        self.watch.close(self._comm)
        with self.watch.blocking(self._comm):
            self._mpi.Finalize()

    def _wait_for_root(self, request: Any) -> None:
        """The other ranks' long waits are all for a broadcast, so this is where they sleep."""
        if bell := self._doorbell:
            bell.next_call()
            if bell.is_heard:
                self.watch.wait_until(
                    lambda: bell.listen(0) or request.Test() or bell.listen(LONGEST_SLEEP),
                    sleeps_itself=True,
                )
        self.watch.wait(request)
