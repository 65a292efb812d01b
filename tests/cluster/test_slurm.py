"""Sweeps and the launch scripts on a real SLURM."""

import os
import re
import select
import subprocess
import sys

import psutil
import pytest

from refqd_mpi.bench.results import Results
from refqd_mpi.cli import status, sweep
from refqd_mpi.cluster.slurm import Site, Task, array_script
from refqd_mpi.common.errors import Refusal
from refqd_mpi.config.catalog import Catalog
from tests.support import slurm_nodes
from tests.support.jobs import ROOT, assert_same_run, count_rows, kill, replace, small, wait_until
from tests.support.losses import SETTINGS, losses_of
from tests.support.requirements import needs
from tests.support.slurm import command, job_facts

pytestmark = [pytest.mark.slow, needs("slurmctld", "slurmd", "munged", root=True)]

HOPPER = small("ME", "hopper_uni")
PROGRAM = (sys.executable, "-m", "refqd_mpi")


@pytest.fixture(scope="module", autouse=True)
def cluster():
    with slurm_nodes.cluster():
        yield


@pytest.fixture
def work(tmp_path, monkeypatch):
    """A working folder with an awkward name, laid out like a checkout."""
    folder = tmp_path / "it's $HOME; é"
    folder.mkdir()
    (folder / ".venv").symlink_to(sys.prefix)
    (folder / "refqd_mpi").symlink_to(ROOT / "refqd_mpi")
    monkeypatch.chdir(folder)
    yield folder
    command("scancel", "--user=root")


@pytest.fixture
def submit(work, capsys):
    def submit(*words, site=""):
        """Return the new array's id, or None."""
        (work / "site.yaml").write_text(f'sbatch:\n  time: 30\n  comment: a "b" #c\n{site}')
        assert sweep.run(replace(HOPPER, "slurm=site.yaml", *words), Catalog()) == 0
        match = re.search(r"as job array (\d+)", capsys.readouterr().out)
        return match and match[1]

    return submit


@pytest.fixture
def states(capsys):
    def states():
        status.run(["logs"], Catalog())
        return [re.split(r"  +", line)[1] for line in capsys.readouterr().out.splitlines()[1:-2]]

    return states


def folder_of(work, seed):
    return next(work.glob(f"logs/hopper_uni/**/{seed}/cfg.yaml")).parent


def wait_for(job, state, timeout=90):
    wait_until(lambda: job_facts(job)["JobState"] == state, timeout, 0.2)


def wait_for_progress(folder):
    before = count_rows(folder)
    wait_until(lambda: count_rows(folder) > before + 2)


def release(job):
    """SLURM holds a requeued job back for a while."""
    wait_for(job, "PENDING")
    command("scontrol", "update", f"JobId={job}", "StartTime=now")


def test_a_warned_task_requeues_itself_alone_and_a_cancelled_one_does_not(
    work, submit, states, train
):
    array = submit("seed=1,2", "generations=1e6", "ranks=2")
    sibling, last = f"{array}_0", f"{array}_1"  # The last task shares its job id with the array.
    for seed in (1, 2):
        wait_for_progress(folder_of(work, seed))
    assert job_facts(last)["Comment"] == "a"
    assert states() == ["running", "running"]
    assert submit("seed=1,2", "generations=1e6") is None

    command("scancel", "--batch", "--signal=USR1", last)
    wait_for(last, "PENDING")
    assert (job_facts(sibling)["JobState"], job_facts(sibling)["Restarts"]) == ("RUNNING", "0")
    assert states() == ["running", "queued"]
    assert submit("seed=1,2", "generations=1e6") is None
    command("scancel", sibling)
    release(last)
    wait_for_progress(folder_of(work, 2))
    command("scancel", last)
    for task in (sibling, last):
        wait_for(task, "CANCELLED")
    assert states() == ["stopped", "stopped"]
    assert [*work.glob("logs/**/restarts.json"), *work.glob("logs/**/.retry-*")] == []
    assert "resuming at generation" in (folder_of(work, 2) / "job.log").read_text()

    end = count_rows(folder_of(work, 2)) + 2
    wait_for(submit("seed=2", f"generations={end}"), "COMPLETED")
    assert states() == ["stopped", "finished"]
    assert submit("seed=2", f"generations={end}") is None
    train(*HOPPER, "seed=2", f"generations={end}", "out=unbroken")
    assert_same_run(work / "unbroken", folder_of(work, 2))


def test_a_preempted_task_and_one_out_of_time_come_back(work, submit):
    """This cluster cancels what it preempts, and the time ends without a warning."""
    task = submit("generations=1e6") + "_0"
    wait_for_progress(folder_of(work, 1))
    command("sbatch", "--partition=urgent", "--ntasks=8", "--output=/dev/null", "--wrap=true")
    release(task)
    wait_for_progress(folder_of(work, 1))
    command("scontrol", "update", f"JobId={task}", "EndTime=now+1")
    wait_for(task, "PENDING")
    assert job_facts(task)["Restarts"] == "2"
    assert (folder_of(work, 1) / "job.log").read_text().count("stopped and saved") == 2
    command("scontrol", "update", f"JobId={task}", "TimeLimit=30")
    release(task)
    wait_for(task, "RUNNING")
    wait_until(lambda: (folder_of(work, 1) / "job.log").read_text().count("resuming") == 2)
    command("scancel", task)
    wait_for(task, "CANCELLED")


def test_a_task_that_fails_does_not_requeue(work, submit, states):
    folder = "logs/hopper_uni/ME/ME/QDaxBrax-Normal/wang-refqd-icml24/normal/1"
    broken = f"setup: mkdir -p {folder}/runtime_env.json"
    task = submit("generations=1", site=broken) + "_0"
    wait_for(task, "FAILED")
    assert job_facts(task)["Restarts"] == "0"
    assert states() == ["failed"]
    assert not (work / folder / "restarts.json").exists()


def test_a_task_outlives_a_rank_a_node_and_its_first_node(work, monkeypatch, capsys, train):
    """SLURM requeues the job for the last of these, and the count goes on."""
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    monkeypatch.setenv("MISHAPS", "1 killed,0 hangs,0 hangs")
    monkeypatch.setenv("WATCHED", "logs/**")
    (work / "site.yaml").write_text("ranks: 2\nsbatch:\n  partition: pair\n  nodes: 2\n")
    words = [*SETTINGS, "generations=20"]

    def fail_when_due(node):
        wait_until((work / "hanging-0").exists, 200)
        (work / "hanging-0").unlink()
        node.fail()

    with slurm_nodes.pair() as (first, second):
        assert sweep.run([*words, "slurm=site.yaml"], Catalog()) == 0
        task = re.search(r"as job array (\d+)", capsys.readouterr().out)[1] + "_0"
        fail_when_due(second)
        fail_when_due(first)
        first.start()
        second.start()
        release(task)
        wait_for(task, "COMPLETED", 200)
    (folder,) = (path.parent for path in work.glob("logs/**/cfg.yaml"))
    assert losses_of(folder) == [
        ("rank 1 on node2 was killed", 2, 2),
        ("no answer from node2", 2, 1),
        ("the job lost a node, and SLURM requeued it", 1, 2),
    ]
    assert "restart 3 of 3" in (folder / "job.log").read_text()
    train(*words, "out=unbroken")
    assert_same_run(work / "unbroken", folder)


def test_what_slurm_would_reject_is_refused_before_anything_is_written(work, submit):
    with pytest.raises(Refusal, match="partition"):
        submit(site="  partition: nowhere")
    assert not (work / "logs").exists()


@pytest.mark.parametrize("protocol", ["none", "pmix"])
def test_srun_with_the_wrong_protocol_is_refused_with_the_right_one(work, protocol):
    srun = ["srun", f"--mpi={protocol}", "-n2", "-K", *PROGRAM]
    done = subprocess.run(srun, capture_output=True, text=True, timeout=120)
    assert done.returncode != 0
    assert done.stderr.count("srun --mpi=pmi2") == 1
    assert not (work / "logs").exists()


def test_what_setup_loads_reaches_the_ranks_under_export_none(work):
    site = Site(ranks=2, setup=["export MODULE=loaded"], sbatch={"export": "NONE"})
    tasks = [Task(["/usr/bin/printenv", "MODULE"], work / "log")]
    # Under --export=NONE the job must be told again where this cluster's settings are.
    site.setup.append(f"export SLURM_CONF={os.environ['SLURM_CONF']}")
    wait_for(command("sbatch", "--parsable", input=array_script(site, "a", tasks)), "COMPLETED")
    assert (work / "log").read_text() == "loaded\n" * 2


@pytest.mark.parametrize("protocol", ["none", "pmi2"])
def test_a_command_typed_into_the_shell_of_a_step_runs_on_one_rank(work, protocol):
    script = "from refqd_mpi.cluster.world import World; print('size', World().size)"
    keyboard, terminal = os.openpty()
    srun = ["srun", f"--mpi={protocol}", "-n4", "--pty", "bash", "--norc"]
    job = psutil.Popen(
        srun, stdin=terminal, stdout=terminal, stderr=terminal, env=os.environ | {"PS1": "# "}
    )
    try:
        screen = b""
        while not screen.endswith(b"# "):  # What is typed before the prompt is lost.
            assert select.select([keyboard], [], [], 30)[0], screen
            screen += os.read(keyboard, 4096)
        os.write(keyboard, f'{sys.executable} -c "{script}" >said 2>&1; exit\n'.encode())
        job.wait(60)
    finally:
        kill(job)
        os.close(keyboard)
        os.close(terminal)
    assert (work / "said").read_text() == "size 1\n"


def test_doctor_under_srun():
    assert "2 ranks in one world" in command("srun", "--mpi=pmi2", "-n2", *PROGRAM, "doctor")


def test_the_launch_scripts(work, monkeypatch):
    # mpi4py expands variables in its own path, and would miss the MPI library in this .venv.
    work = work.rename(work.with_name("it's; é"))
    monkeypatch.chdir(work)

    def sbatch(script, *options):
        words = (*options, "--parsable", f"--output={script}.log", str(ROOT / "launch" / script))
        job = command("sbatch", *words, *HOPPER, *(["generations=2"] * (script == "job.sbatch")))
        wait_for(job, "COMPLETED")
        return (work / f"{script}.log").read_text()

    assert "finished: " in sbatch("job.sbatch", "--nodes=1", "--ntasks-per-node=2")
    assert "Predicted, not measured" in sbatch("scaling.sbatch", "--ntasks=2")
    (saved,) = (work / "logs").glob("scaling-*.json")
    assert [point.ranks for point in Results.read(saved).scaling[0].points("strong")] == [1, 2]
