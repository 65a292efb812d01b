"""One writer per run folder. The system itself releases the lock when its holder dies."""

import errno
import fcntl
import logging
import os
import socket
import time
from pathlib import Path
from typing import BinaryIO

log = logging.getLogger(__name__)
LOCK_NAME = ".lock"
_TAKEN = (errno.EAGAIN, errno.EACCES)


class WriterLock:
    """An exclusive lock on a file, whose text names the process that holds it."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._file: BinaryIO | None = None

    def holder(self) -> str | None:
        """Return who else holds the lock, if anyone does. Writes nothing."""
        if self._file is not None or not self.path.exists():
            return None
        with self.path.open(encoding="utf-8", errors="replace") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except OSError as error:
                if error.errno in _TAKEN:
                    return file.read().strip() or "another process"
        return None

    def acquire(self) -> bool:
        """Return whether the lock is now ours. An existing lock file is not changed."""
        if self._file is not None:
            return True
        file = self.path.open("ab", buffering=0)  # On a full disk, a buffer would fail to close.
        for _ in range(20):  # Someone may only be looking, with `holder`.
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except OSError as error:
                if error.errno in _TAKEN:
                    time.sleep(0.05)
                    continue
                log.warning("%s cannot be locked, so a second writer would go unnoticed", self.path)
            self._file = file
            return True
        file.close()
        return False

    def sign(self) -> None:
        """Name this process in the lock that it holds."""
        assert self._file is not None
        self._file.truncate(0)
        self._file.write(f"process {os.getpid()} on {socket.gethostname()}\n".encode())

    def release(self) -> None:
        """Give up the lock, if this process holds it."""
        if self._file is not None:
            self._file.close()
            self._file = None
