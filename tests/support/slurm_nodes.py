"""More nodes for the tests' SLURM cluster, which can be made to fail. All are on loopback."""

import contextlib
import os
import socket
import subprocess
from pathlib import Path

import psutil
import pytest

from tests.support import slurm
from tests.support.jobs import kill, wait_until
from tests.support.slurm import command

NAMES = ("node1", "node2")


@contextlib.contextmanager
def cluster():
    """The usual cluster, with room for two more nodes."""
    config = slurm._CONFIG.replace("Nodes=ALL", "Nodes={host}")
    config = config.replace("/spool", "/spool/%n").replace("slurmd.pid", "slurmd-%n.pid")
    for name in NAMES:
        where = f"NodeAddr=127.0.0.1 Port={slurm._free_port()}"
        config += f"NodeName={name} {where} CPUs=2 RealMemory=16000\n"
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(slurm, "_CONFIG", config)
        with slurm.cluster():
            command("scontrol", "create", "PartitionName=pair", f"Nodes={','.join(NAMES)}")
            yield


class Node:
    """One node of the partition `pair`."""

    def __init__(self, name):
        self.name = name

    def start(self):
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        self._daemon = psutil.Popen(["slurmd", "-D", "-c", "-N", self.name], **quiet)
        state = ("sinfo", "-h", "-o", "%T", "-n", self.name)
        wait_until(lambda: command(*state) in ("idle", "allocated", "mixed"), 60, 0.2)

    def fail(self):
        """Take it down at once, so that nothing on it gets to write or say anything."""
        steps = [psutil.Process(pid) for pid in self._steps()]
        for step in steps:
            for process in (step, *step.children(recursive=True)):
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.suspend()
        for process in (self._daemon, *steps):
            kill(process)
        # As the controller would after SlurmdTimeout.
        command("scontrol", "update", f"NodeName={self.name}", "State=DOWN", "Reason=test")

    def stop(self):
        kill(self._daemon)

    def _steps(self):
        """Return the ids of its step daemons, which leave slurmd and listen in its folder."""
        spool = Path(os.environ["SLURM_CONF"]).with_name("spool") / self.name
        for path in spool.glob(f"{self.name}_*"):
            with socket.socket(socket.AF_UNIX) as line, contextlib.suppress(OSError):
                line.connect(str(path))
                peer = line.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
                yield memoryview(peer).cast("i")[0]


@contextlib.contextmanager
def pair():
    """Yield the two nodes, running."""
    nodes = [Node(name) for name in NAMES]
    with contextlib.ExitStack() as stack:
        for node in nodes:
            node.start()
            stack.callback(node.stop)
        try:
            yield nodes
        finally:
            command("scancel", "--partition=pair")
            wait_until(lambda: not command("squeue", "-h", "--partition=pair"), 60, 0.2)
