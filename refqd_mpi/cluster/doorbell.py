"""Lets the ranks on rank 0's node sleep soundly until it calls.

MPI can only be polled, and polling ranks take time from the learner's threads.
"""

import contextlib
import socket

from refqd_mpi.cluster.group import Group

_LONGEST_SLEEP = 0.1  # Seconds. Between sleeps a rank passes on signals and watches its timeout.


class Doorbell:
    """A local datagram socket for each rank of a node. Making one is collective."""

    def __init__(self, node: Group) -> None:
        self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
        self._socket.settimeout(_LONGEST_SLEEP)
        address = ""
        with contextlib.suppress(OSError):  # Only Linux makes up a name, and leaves no file.
            self._socket.bind("")
            address = self._socket.getsockname().hex()
        self._addresses = [bytes.fromhex(a) for a in node.all_gather_json(address)[1:] if a]
        # A rank in another network namespace hears nothing, and goes on polling.
        if node.rank == 0:
            self.ring()
        node.barrier()
        self.is_heard = node.rank != 0 and self.listen()
        heard = node.all_gather_json(address if self.is_heard else "")
        self._addresses = [bytes.fromhex(a) for a in heard if a]

    def ring(self) -> None:
        for address in self._addresses:
            with contextlib.suppress(OSError):  # A dead or frozen rank is MPI's to notice.
                self._socket.sendto(b"!", address)

    def close(self) -> None:
        self._socket.close()

    def listen(self) -> bool:
        """Sleep until the next ring or for a moment, and return whether it rang."""
        try:
            return bool(self._socket.recv(1))
        except TimeoutError:
            return False
