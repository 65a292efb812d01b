"""A user's communicator, borrowed for a while and without touching their own messages."""

import atexit
import contextlib
import functools
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

from refqd_mpi.cluster.mpi import load_mpi, start_mpi
from refqd_mpi.cluster.watch import exit_if_stuck
from refqd_mpi.cluster.world import SharedRefusal, World
from refqd_mpi.common.errors import Exit, Refusal


@functools.cache
def _mark() -> int:
    """Return the key of the attribute that says why a communicator cannot be borrowed."""
    return int(load_mpi().Comm.Create_keyval())


class BorrowedComm:
    """A `World` on a duplicate of the user's communicator. All its ranks must make one together."""

    def __init__(
        self, comm: Any, timeout: float, signalled: Callable[[], bool] = lambda: False
    ) -> None:
        mpi = start_mpi(for_library=True)
        self._comm = mpi.COMM_WORLD if comm is None else comm
        if not isinstance(self._comm, mpi.Intracomm) or not self._comm:
            raise Refusal("comm should be an mpi4py intracommunicator that this rank is in")
        if reason := self._comm.Get_attr(_mark()):
            raise Refusal(reason)
        with exit_if_stuck(timeout):
            self._channel = self._comm.Dup()
        self.world = World(signalled, self._channel, timeout)
        self._ranks_stay = False
        if self._comm.size > 1:
            atexit.register(self._end_all_after_an_error)
            self._comm.Set_attr(_mark(), "the other ranks still work for an Evaluator; close it")

    def give_back(self, ranks_stay: bool) -> None:
        """Free the duplicate. Unless the other `ranks_stay`, refuse to borrow it again."""
        self._ranks_stay = ranks_stay
        self.world.watch.close(self._channel)
        self.world.free()
        self._channel.Free()
        gone = "the other ranks left with an earlier Evaluator; give that one exit_workers=False"
        self._comm.Set_attr(_mark(), None if ranks_stay or self._comm.size == 1 else gone)

    @contextlib.contextmanager
    def failing_together(self, *harmless: type[Exception]) -> Iterator[None]:
        """End the job on an error that leaves the ranks out of step, since they would hang.

        An exit that raises no exception ends it too, since a launcher might report success.
        """
        try:
            with self.world.watch.ending.forbidding_exits():
                yield
        except harmless:
            raise
        except BaseException as error:
            if self.world.size > 1 and not isinstance(error, SharedRefusal):
                self.world.watch.fail(error)
            if isinstance(error, Refusal):
                self.give_back(ranks_stay=True)
            raise

    def _end_all_after_an_error(self) -> None:
        """Ranks that stayed may be waiting for this one, and MPI's ending would wait for them."""
        if self._ranks_stay and hasattr(sys, "last_value") and not load_mpi().Is_finalized():
            sys.stdout.flush()
            time.sleep(0.2)  # The launcher drops output that it has not yet passed on.
            load_mpi().COMM_WORLD.Abort(Exit.FAILED)
