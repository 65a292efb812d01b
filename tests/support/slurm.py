"""A real one-node SLURM cluster on loopback, in a folder of its own."""

import contextlib
import ipaddress
import os
import socket
import subprocess
import tempfile
from pathlib import Path

import psutil
import pytest

from tests.support.jobs import kill, wait_until

_CONFIG = """\
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={ports[0]}
SlurmdPort={ports[1]}
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
SlurmUser=root
AuthInfo=socket={folder}/munge.sock,cred_expire=10
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0,sched_interval=1
PreemptType=preempt/partition_prio
PreemptMode=CANCEL
KillWait=15
ReturnToService=2
FirstJobId={first_job}
NodeName={host} NodeAddr=127.0.0.1 CPUs=8 RealMemory=16000
PartitionName=usual Nodes=ALL Default=YES MaxTime=INFINITE State=UP PriorityTier=1
PartitionName=urgent Nodes=ALL MaxTime=INFINITE State=UP PriorityTier=2
"""


def command(*words, **options):
    done = subprocess.run(words, capture_output=True, text=True, timeout=120, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout.strip()


def job_facts(job):
    words = command("scontrol", "show", "job", job).split()
    return dict(word.split("=", 1) for word in words if "=" in word)


def _free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@contextlib.contextmanager
def cluster():
    host = socket.gethostname().partition(".")[0]
    if not ipaddress.ip_address(socket.gethostbyname(host)).is_loopback:
        stop = pytest.fail if os.environ.get("CI") else pytest.skip
        stop("SLURM listens on the host name's address, which here is not loopback")
    with contextlib.ExitStack() as stack:
        # Not under pytest's folder: munge wants every parent open to all.
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="slurm")))
        folder.chmod(0o755)
        for name in ("state", "spool"):
            (folder / name).mkdir()
        ports, first_job = (_free_port(), _free_port()), 100 * (os.getpid() % 100_000) + 1
        text = _CONFIG.format(host=host, ports=ports, folder=folder, first_job=first_job)
        (folder / "slurm.conf").write_text(text)
        stack.enter_context(pytest.MonkeyPatch.context()).setenv(
            "SLURM_CONF", f"{folder}/slurm.conf"
        )
        log = stack.enter_context((folder / "daemons.log").open("w"))

        def start(*words):
            stack.callback(kill, psutil.Popen(words, stdout=log, stderr=log, cwd=folder))

        command("mungekey", "--create", f"--keyfile={folder}/munge.key")
        files = {"key-file": "key", "socket": "sock", "pid-file": "pid", "seed-file": "seed"}
        start("munged", "--foreground", *(f"--{k}={folder}/munge.{v}" for k, v in files.items()))
        wait_until((folder / "munge.sock").exists, 20)
        start("slurmctld", "-D", "-c")
        start("slurmd", "-D")
        wait_until(lambda: set(command("sinfo", "-h", "-o", "%T").split()) == {"idle"}, 30, 0.2)
        try:
            yield
        finally:
            command("scancel", "--user=root")
            wait_until(lambda: not command("squeue", "-h"), 60, 0.2)
