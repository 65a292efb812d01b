"""Another MPI library, a real network, and very large messages."""

import contextlib
import os
import signal
import sys

import pytest

from tests.support.jobs import (
    MPIRUN,
    TEST_LAUNCHER,
    assert_same_run,
    column,
    count_rows,
    finish,
    run_job,
    small,
    started,
    wait_until,
)
from tests.support.requirements import needs
from tests.support.slurm import command

pytestmark = pytest.mark.slow

OPEN_MPI = {
    "launcher": ["mpirun.openmpi", "--allow-run-as-root", "--oversubscribe"],
    "env": {
        "MPI4PY_LIBMPI": "libmpi.so.40",
        "OMPI_MCA_btl": "self,vader",
        "OMPI_MCA_oob_tcp_if_include": "lo",
    },
}


@needs("mpirun.openmpi")
def test_open_mpi_stops_on_a_signal_and_gives_the_same_bits(tmp_path, train):
    out, words = tmp_path / "run", small("Ref-PGA-ME")
    with started(*words, "generations=1e6", f"out={out}", ranks=3, **OPEN_MPI) as job:
        wait_until(lambda: count_rows(out) > 4)
        job.send_signal(signal.SIGUSR1)
        result = finish(job, 60)
    assert result.returncode == 75
    assert "generation 0/1000000" in result.stdout, "its pseudo-terminal must not get a bar"
    assert "Open MPI" in (out / "runtime_env.json").read_text()
    train(*words, f"generations={count_rows(out) - 1}", f"out={tmp_path / 'alone'}")
    assert_same_run(tmp_path / "alone", out)


@needs("mpirun.openmpi")
def test_under_open_mpi_an_error_ends_all_ranks(tmp_path):
    options = {**OPEN_MPI, "env": OPEN_MPI["env"] | {"FAULT_RAISE": "1"}}
    result = run_job(*small("Faulty"), f"out={tmp_path}", ranks=2, status=1, timeout=90, **options)
    assert result.stderr.count("Traceback") == 1


@needs("mpirun.openmpi")
@pytest.mark.parametrize(
    ("half", "library"), [("launcher", "MPICH"), ("env", "Open MPI")], ids=["launcher", "library"]
)
def test_a_launcher_of_the_other_mpi_is_refused(tmp_path, half, library):
    result = run_job("doctor", ranks=2, status=2, cwd=tmp_path, **{half: OPEN_MPI[half]})
    assert result.stderr.count(f"does not match the {library} library") == 1


@pytest.mark.parametrize("mpi", [{}, pytest.param(OPEN_MPI, marks=needs("mpirun.openmpi"))])
def test_messages_over_2_gib_pass(mpi):
    run_job("huge", ranks=2, program=("-m", "tests.support.transfers"), **mpi)


@pytest.mark.parametrize("mpi", [{}, pytest.param(OPEN_MPI, marks=needs("mpirun.openmpi"))])
def test_a_signal_at_the_last_moment_does_not_spoil_the_ending(mpi):
    assert run_job(ranks=2, program=("-m", "tests.support.late_signal"), **mpi).stderr == ""


@contextlib.contextmanager
def two_hosts():
    """Two network namespaces that a cable joins, and that reach nothing else."""
    names = [f"refqd{os.getpid()}{side}" for side in "ab"]
    with contextlib.ExitStack() as stack:
        for name in names:
            command("ip", "netns", "add", name)
            stack.callback(command, "ip", "netns", "delete", name)
        ends = [("name", "wire", "netns", name) for name in names]
        command("ip", "link", "add", *ends[0], "type", "veth", "peer", *ends[1])
        for number, name in enumerate(names, start=1):
            command("ip", "-n", name, "addr", "add", f"10.77.0.{number}/24", "dev", "wire")
            for device in ("wire", "lo"):
                command("ip", "-n", name, "link", "set", device, "up")
        for name in names:  # The carrier comes a moment later, and MPI would pass the link over.
            show = ("ip", "-n", name, "link", "show", "wire")
            wait_until(lambda show=show: "state UP" in command(*show), 10, 0.1)
        yield [["nsenter", f"--net=/run/netns/{name}"] for name in names]


@needs("ip", "nsenter", "sysctl", root=True)
def test_the_bytes_in_the_metrics_are_the_bytes_on_the_wire(tmp_path):
    """With the paper's networks, where gradient children, context and transitions all count."""
    words = ["task=hopper_uni", "emitter=PGA-ME", "generations=3", f"out={tmp_path}"]
    words += ["framework.n_centroids=100", "framework.n_init_cvt_samples=1000"]
    words += ["emitter.proportion_mutation_ga=0.85", "emitter.num_pg_training_steps=30"]
    words += ["emitter.num_critic_training_steps=10"]
    tcp = {"MPIR_CVAR_NOLOCAL": "1", "MPIR_CVAR_CH4_NETMOD": "ofi", "FI_PROVIDER": "tcp"}
    tcp["FI_TCP_IFACE"] = "wire"
    with two_hosts() as (first, second):
        # TCP would send up to 64 kB again whenever a busy machine is late to acknowledge it.
        for host in (first, second):
            command(*host, "sysctl", "net.ipv4.tcp_early_retrans=0")
            command(*host, "ip", "route", "replace", "10.77.0.0/24", "dev", "wire", "rto_min", "9s")
        launcher = [*first, MPIRUN, "-n", "1", sys.executable, *TEST_LAUNCHER, *words, ":"]
        run_job(*words, ranks=1, launcher=launcher, within=second, env=tcp)
        counters = command(*first, "cat", "/proc/self/net/dev").partition("wire:")[2].split()
    on_the_wire = int(counters[0]) + int(counters[8])
    parts = [
        column(tmp_path, f"bytes_{kind}").sum() for kind in ("genotypes", "context", "results")
    ]
    assert min(parts) > 0.05 * sum(parts), "each kind must be large enough to be missed"
    assert sum(parts) <= on_the_wire <= 1.03 * sum(parts)
