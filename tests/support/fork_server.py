"""Does the slow imports once, and then forks a process for each `relay.py` that calls.

Such a process is a real rank, but it is no child of its launcher, gets none of its signals, and
shares the server's hash seed. Tests of how jobs start and end must therefore do without it.
"""

import contextlib
import gc
import importlib
import json
import os
import runpy
import select
import signal
import socket
import sys
import threading

from refqd_mpi.cluster.environment import prepare_environment


def preload():
    prepare_environment()
    gc.disable()
    for name in ("refqd_mpi.cli.main", "refqd_mpi.cli.train", "scipy.spatial"):
        importlib.import_module(name)
    from refqd_mpi.config.catalog import Catalog
    from refqd_mpi.config.composition import compose

    compose([], Catalog())  # Hydra and the default parts are imported at their first use.
    gc.freeze()
    gc.enable()


def next_caller(listener):
    """Return a connection in a new process. The server itself ends when its input does."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while sys.stdin not in select.select([sys.stdin, listener], [], [])[0]:
        connection, _ = listener.accept()
        if not os.fork():
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            listener.close()
            return connection
        connection.close()
    os._exit(0)


def report_on(child, connection):
    """Tell the relay how the child has ended. If the relay ends first, so does the child."""

    def kill_with_the_relay():
        with contextlib.suppress(OSError):
            connection.recv(1)
        with contextlib.suppress(ProcessLookupError):
            os.kill(child, signal.SIGKILL)

    threading.Thread(target=kill_with_the_relay, daemon=True).start()
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    with contextlib.suppress(OSError):
        connection.sendall(b"%d" % status)
    os._exit(0)


def take_the_place_of_the_relay(connection):
    """Return in a process that has the relay's streams, variables, folder and words."""
    _, files, _, _ = socket.recv_fds(connection, 1, 4)
    with connection.makefile() as lines:
        words, env, folder = json.loads(lines.readline())
    if child := os.fork():
        for file in files:
            os.close(file)
        report_on(child, connection)
    connection.close()
    os.setsid()  # As a launcher does for its ranks.
    for number, file in enumerate(files[:3]):
        os.dup2(file, number)
        os.close(file)
    os.environ.clear()
    os.environ.update(env)
    if "PMI_FD" in env:
        os.environ["PMI_FD"] = str(files[3])
    os.chdir(folder)
    sys.path[0], sys.argv[:] = folder, words
    sys.modules["numpy"].random.seed()  # A new process has numbers of its own.


if __name__ == "__main__":
    preload()
    take_the_place_of_the_relay(next_caller(socket.socket(fileno=int(sys.argv[1]))))
    runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
