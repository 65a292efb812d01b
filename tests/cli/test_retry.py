"""`retry`: what is started again and what is not, under real launchers."""

import contextlib
import json
import os
import re
import signal
import socket
import sys
from pathlib import Path

import psutil
import pytest

from refqd_mpi.cluster.events import ELAPSED_VARIABLE, FOLDER_VARIABLE
from refqd_mpi.cluster.hosts import Hosts
from refqd_mpi.common.errors import Refusal
from refqd_mpi.run.lock import WriterLock
from tests.cluster.test_transports import OPEN_MPI, two_hosts
from tests.support.jobs import (
    MPIRUN,
    assert_same_run,
    count_rows,
    finish,
    kill,
    run_job,
    started,
    wait_until,
)
from tests.support.losses import SETTINGS, losses_of
from tests.support.requirements import needs
from tests.support.slurm import command as shell

HOST = socket.gethostname()
PROGRAM = ("-m", "refqd_mpi")
BARE = (sys.executable, "-m", "tests.support.losses")
MPICH = {"launcher": [MPIRUN], "env": {}}
BOTH = [
    pytest.param(MPICH, id="MPICH"),
    pytest.param(OPEN_MPI, id="Open MPI", marks=needs("mpirun.openmpi")),
]
VANISHED = "a rank or the launcher's daemon vanished"


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    yield
    assert list(tmp_path.glob("**/.retry-*")) == []


def retrying(mishaps, *settings, job=(*BARE, 600), mpi=MPICH, **env):
    """Return the running `retry` of a job on two ranks."""
    words = ["retry", *settings, "--", *mpi["launcher"], "-n", 2, *job]
    return started(*words, program=PROGRAM, env=mpi["env"] | env | {"MISHAPS": mishaps})


def retried(*arguments, status, **options):
    with retrying(*arguments, **options) as job:
        result = finish(job)
    assert result.returncode == status, result.stdout + result.stderr
    return result


def hanging(rank):
    path = Path(f"hanging-{rank}")
    wait_until(lambda: path.exists() and path.read_text())
    return int(path.read_text())


def is_gone(pid):
    with contextlib.suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    return True


@pytest.mark.slow
def test_seeds_that_lose_ranks_end_with_the_bits_of_unbroken_ones(train, command, capsys):
    """Seed 1 has finished by then, and resume=never must refuse neither it nor seed 2."""
    words = [*SETTINGS, "generations=16", "seed=[1,2]"]
    job = [sys.executable, *PROGRAM, *words, "out=runs", "resume=never"]
    mishaps = "0 killed after a fork,1 killed"  # The launcher waits for the fork.
    result = retried(mishaps, "patience=2", job=job, status=0, WATCHED="runs/2")
    assert result.stdout.count("resuming at generation") == 2
    assert is_gone(hanging(0))
    train(*words, "out=unbroken")
    for seed in (1, 2):
        assert_same_run(Path(f"unbroken/{seed}"), Path(f"runs/{seed}"))
    assert losses_of("runs/2") == [(f"rank {rank} on {HOST} was killed", 2, 2) for rank in (0, 1)]
    capsys.readouterr()
    command("status", "runs")
    titles, first, second = (re.split("  +", x) for x in capsys.readouterr().out.splitlines()[:3])
    assert (titles[-1], first[1], len(first)) == ("restarts", "finished", 4)
    assert second[-2:] == ["2", f"last loss: rank 1 on {HOST} was killed"]


@pytest.mark.slow
def test_a_sweep_restarts_a_run_that_was_killed_before_its_first_checkpoint(train):
    words = [*SETTINGS[:-1], "generations=8"]
    env = {"MISHAPS": "0 killed", "WATCHED": "logs/**"}
    result = run_job("sweep", *words, program=PROGRAM, env=env)
    (folder,) = (path.parent for path in Path("logs").glob("**/cfg.yaml"))
    assert losses_of(folder) == [(f"rank 0 on {HOST} was killed", 1, 1)]
    assert "resuming" not in result.stdout
    train(*words, "out=unbroken")
    assert_same_run(Path("unbroken"), folder)


def test_only_a_run_that_this_retry_began_escapes_resume_never(train, tmp_path, monkeypatch):
    def as_launch(number, *words):
        (launch := tmp_path / "launches" / str(number)).mkdir(parents=True, exist_ok=True)
        monkeypatch.setenv(FOLDER_VARIABLE, str(launch))
        train(*SETTINGS, *words)

    train(*SETTINGS, "generations=1", "out=older")
    as_launch(1, "generations=1", "out=own", "resume=overwrite")
    as_launch(2, "generations=2", "out=own", "resume=overwrite")
    assert count_rows("own") == 3
    with pytest.raises(Refusal, match="already holds a run"):
        as_launch(2, "generations=2", "out=older", "resume=never")


@pytest.mark.slow
@pytest.mark.parametrize("mpi", BOTH)
def test_restarts_are_bounded(mpi):
    mishaps = "1 killed with its supervisor,0 loses its daemon,1 killed,0 killed"
    result = retried(mishaps, "restarts=2", mpi=mpi, status=1)
    first, second, third = losses_of(".")
    assert first == (VANISHED, 2, 2) and second[1:] == (2, 2)
    assert third == (f"rank 1 on {HOST} was killed", 2, None)
    assert "restarts=2 allows no more" in result.stderr.splitlines()[-1]
    assert is_gone(hanging(0))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("mishap", "status", "mpi"),
    [
        ("1 raises", 1, MPICH),
        ("0 refuses", 2, MPICH),
        ("1 exits", 1, MPICH),
        ("1 misuses MPI", 1, MPICH),
        pytest.param("1 crashes", 1, OPEN_MPI, marks=needs("mpirun.openmpi")),
    ],
)
def test_an_error_is_not_retried(mishap, status, mpi):
    """The second launch would have finished."""
    result = retried(mishap, mpi=mpi, status=status)
    assert result.stdout.count("launch on") == 1 and not os.path.exists("restarts.json")


@pytest.mark.slow
def test_frozen_ranks_are_lost_and_a_function_that_hangs_is_not():
    Path("error.txt").write_text("An old report decides nothing.")
    mishaps = "1 frozen,0 frozen with its supervisor,1 hangs"
    result = retried(mishaps, job=(*BARE, 1), status=1)
    assert losses_of(".") == [
        (f"rank 1 on {HOST} was frozen", 2, 2),
        (f"rank 0 on {HOST} was unreachable", 2, 2),
    ]
    assert result.stdout.count("launch on") == 3


@pytest.mark.slow
def test_a_loss_after_a_request_to_stop_is_not_retried():
    with retrying("1 hangs") as job:
        rank = hanging(1)
        (launch,) = Path().glob(".retry-*/1")
        os.kill(psutil.Process(rank).ppid(), signal.SIGUSR1)
        wait_until((launch / "1.asked_to_stop").exists)
        os.kill(rank, signal.SIGKILL)
        assert finish(job).returncode == 75


@pytest.mark.slow
@needs("mpirun.openmpi")
def test_ranks_that_open_mpi_kills_for_its_own_term_are_not_lost():
    with retrying("1 hangs", mpi=OPEN_MPI) as job:
        psutil.Process(hanging(1)).parent().parent().terminate()
        assert finish(job).returncode == 75


@pytest.mark.slow
def test_a_second_ctrl_c_leaves_no_rank_behind():
    with retrying("1 hangs") as job:
        rank = hanging(1)
        wait_until(lambda: job.poll() is not None or job.send_signal(signal.SIGINT), 60, 1.5)
        assert finish(job).returncode == 75
        wait_until(lambda: is_gone(rank), 10)


@pytest.mark.slow
def test_an_error_of_mpi_that_comes_with_a_loss_is_no_bug():
    result = retried("1 meets an MPI error as rank 0 dies", status=0)
    assert losses_of(".") == [(f"rank 0 on {HOST} was killed", 2, 2)]
    assert "Traceback" not in result.stderr


@pytest.mark.slow
def test_a_launcher_that_hangs_is_ended_but_a_lock_is_never_broken():
    hangs = {"launcher": ["sh", "-c", '"$@"; sleep 999', "-", MPIRUN], "env": {}}
    lock = WriterLock(Path(".lock"))
    assert lock.acquire()
    lock.sign()
    result = retried("1 killed", "patience=1", mpi=hangs, status=1)
    lock.release()
    assert f"process {os.getpid()} on {HOST} still holds the run's lock" in result.stderr
    assert [loss[2] for loss in losses_of(".")] == [None]


@pytest.mark.slow
def test_a_stop_does_not_wait_for_an_mpi_that_never_ends():
    """As under an srun that was cancelled. SLURM would kill `retry` before it has tidied up."""
    script = """
import sys, time
from refqd_mpi.cli.main import main
from refqd_mpi.cluster import world
world.World.leave = lambda _: time.sleep(999)
sys.exit(main())
"""
    words = ("task=arm", "framework.grid_shape=[2,2]", "generations=1e6", "out=run")
    with retrying("", job=(sys.executable, "-c", script, *words)) as job:
        wait_until(lambda: count_rows(Path("run")) > 2)
        job.send_signal(signal.SIGTERM)
        result = finish(job)
    assert result.returncode == 75 and "stopped and saved" in result.stdout, result.stderr


@pytest.mark.slow
def test_a_rank_that_cannot_report_is_not_taken_for_lost():
    """As on a node that does not share the folder. Its crash is then all silence."""
    job = ["sh", "-c", f'[ $PMI_RANK = 0 ] || export {FOLDER_VARIABLE}=absent/1; exec "$@"', "-"]
    result = retried("1 crashes", job=(*job, *BARE, 600), status=1)
    assert result.stdout.count("launch on") == 1 and "scratch=" in result.stderr


AGENT = """\
#!/bin/sh
# Stands in for ssh. The second namespace is a host called far, until the file "down" exists.
while [ "$1" != 10.77.0.2 ]; do shift || exit 255; done
shift
[ ! -e {folder}/down ] || exit 255
exec {enter} unshare --uts sh -c "hostname far; $*"
"""


@pytest.mark.slow
@needs("ip", "nsenter", "unshare", "mpirun.openmpi", root=True)
@pytest.mark.parametrize(("library", "fate"), [("MPICH", "cut off"), ("Open MPI", "dead")])
def test_a_lost_host_is_left_out(tmp_path, library, fate):
    """The host that is lost has rank 0 and rank 1. Its ranks go on if only its network fails."""
    agent, hosts = tmp_path / "agent", tmp_path / "hosts"
    hosts.write_text("10.77.0.2 slots=2  # far\n10.77.0.1 slots=1\n")
    if library == "MPICH":
        env = {"MPIR_CVAR_CH4_NETMOD": "ofi", "FI_PROVIDER": "tcp", "FI_TCP_IFACE": "wire"}
        launcher = [MPIRUN, "-launcher", "ssh", "-launcher-exec", agent, "-iface", "wire"]
        launcher += ["-hosts", "10.77.0.2:2,10.77.0.1:1"]
    else:
        env = {"MPI4PY_LIBMPI": "libmpi.so.40", "OMPI_MCA_btl": "self,tcp"}
        launcher = [*OPEN_MPI["launcher"], "--mca", "plm_rsh_agent", agent, "--hostfile", hosts]
    env |= {"MISHAPS": "1 hangs"}
    with two_hosts() as (near, far):
        agent.write_text(AGENT.format(folder=tmp_path, enter=" ".join(far)))
        agent.chmod(0o755)
        words = [*near, *launcher, "-n", 3, *BARE, 3 if fate == "cut off" else 600]
        with started("retry", "patience=20", "--", *words, program=PROGRAM, env=env) as job:
            rank = psutil.Process(hanging(1))
            Path("down").touch()
            daemon = rank.parent().parent()
            if fate == "dead":
                daemon.suspend()
                kill(daemon)
            else:
                shell(*far, "ip", "address", "flush", "dev", "wire")
            result = finish(job)
    assert result.returncode == 0, result.stdout + result.stderr
    assert re.findall("launch on (.*)", result.stdout)[1:] == [HOST]
    assert losses_of(".") == [("no answer from 10.77.0.2", 3, 1)]
    (loss,) = json.loads(Path("restarts.json").read_text())["losses"]
    assert loss["hosts_left_out"] == ["10.77.0.2"]


@pytest.mark.parametrize(
    ("launcher", "before", "after"),
    [
        ("MPICH", "mpirun -n 6 -hosts a:2,b:2,c:2 x", "mpirun -hosts a:2,c:2 -n 4 x"),
        ("MPICH", "time mpiexec -hosts=a,b,c -ppn 2 x", "time mpiexec -hosts a,c -n 4 -ppn 2 x"),
        ("MPICH", "mpirun nice -n 5 x", "mpirun -hosts a:2,c:2 -n 4 nice -n 5 x"),
        ("Open MPI", "mpirun -H a,a -H b,b,c:2 -np 6 x", "mpirun --host a,a,c:2 -n 4 x"),
        ("srun", "srun -N3 -n6 -w [a-c] -K x", "srun --nodelist=a,c --nodes=2 -n 4 -K x"),
        ("srun", "srun --ntasks=6 --nodes 3 x", "srun --nodelist=a,c --nodes=2 -n 4 x"),
    ],
)
def test_a_command_is_rewritten_for_the_hosts_that_remain(
    tmp_path, monkeypatch, launcher, before, after
):
    monkeypatch.setenv("SLURM_JOB_ID", "1")
    hosts = Hosts(before.split(), launcher, dict.fromkeys("abc", 2), tmp_path)
    assert hosts.names == ["a", "b", "c"]
    assert hosts.command(["a", "c"], 4, tmp_path) == after.split()


@pytest.mark.parametrize(
    ("launcher", "line"), [("MPICH", "./job.sh"), ("MPICH", "mpirun x : y"), ("srun", "srun -n2 x")]
)
def test_a_command_that_cannot_be_rewritten_has_no_hosts(tmp_path, monkeypatch, launcher, line):
    monkeypatch.delenv("SLURM_JOB_ID", raising=False)
    assert Hosts(line.split(), launcher, {"a": 1, "b": 1}, tmp_path).names == []


@pytest.fixture
def keeping_handlers():
    numbers = (signal.SIGUSR1, signal.SIGTERM, signal.SIGINT, signal.SIGHUP)
    handlers = {number: signal.getsignal(number) for number in numbers}
    yield
    for number, handler in handlers.items():
        signal.signal(number, handler)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("mpirun -n 2 x", "retry needs --"),
        ("restarts=2 --", "retry needs --"),
        ("restart=2 -- true", "Did you mean restarts"),
        ("generations=2 -- true", "settings go at the end"),
        ("restarts=-1 -- true", "restarts should be greater"),
        ("scratch=absent -- true", "cannot write to absent"),
        ("-- ./absent", "cannot start ./absent"),
    ],
)
def test_bad_input_is_refused(command, keeping_handlers, line, message):
    with pytest.raises(Refusal, match=message):
        command("retry", *line.split())


@pytest.mark.parametrize(("code", "status"), [(0, 0), (2, 2), (75, 75), (137, 1)])
def test_a_command_in_which_no_rank_starts_runs_once(command, keeping_handlers, code, status):
    assert command("retry", "--", "sh", "-c", f"echo >>runs; exit {code}") == status
    assert Path("runs").read_text() == "\n"


def test_max_time_counts_from_the_first_launch(train, monkeypatch):
    monkeypatch.setenv(ELAPSED_VARIABLE, "2e6")
    assert train(*SETTINGS, "generations=3", "max_time=1e6", "out=run") == 75
    assert count_rows("run") == 1
