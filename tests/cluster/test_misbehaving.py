"""Users' code that exits, crashes, freezes or changes directory, and machines that lack things."""

import os
import re
import signal
import socket
import subprocess
import time
from pathlib import Path

import numpy as np
import pytest

from refqd_mpi.common.errors import Refusal
from refqd_mpi.common.paths import anchored, starting_here
from tests.cluster.test_transports import OPEN_MPI
from tests.support.forked import run_forked
from tests.support.jobs import arrays, finish, run_job, started, wait_until
from tests.support.mischief import line_of
from tests.support.requirements import needs

HOST = socket.gethostname()
SMALL = ["generations=1", "framework.grid_shape=[4]", "emitter.env_batch_size=8", "chunk_size=2"]
TASK, CART = (f"task=tests.support.mischief:{name}" for name in ("task", "cart"))
BARE = {"program": ("-m", "tests.support.bare_job"), "timeout": 90}
TOLD = {
    "exit": "{line}: it called sys.exit()",
    "exit 2": "{line}: it called sys.exit(2)",
    "exit 75": "{line}: it called sys.exit(75)",
    "interrupt": "KeyboardInterrupt",
    "os._exit": "{line}: it called os._exit(0)",
    "os._exit 75": "{line}: it called os._exit(75)",
    "C exit": "{line}: it called C's exit()",
    "C _exit": "exited with status 0 before its work was done",
    "segfault": "crashed with SIGSEGV (Segmentation fault) at {line}",
    "abort": "crashed with SIGABRT (Aborted) at {line}",
    "memory": "ran out of memory",
}


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def told(act):
    return TOLD[act].format(line=line_of(act))


def assert_reported(act, rank, stderr, path="error.txt"):
    report = Path(path).read_text()
    assert report in stderr and f"rank {rank} on {HOST}" in report
    assert told(act) in report.splitlines()[-1]


@pytest.mark.slow
@pytest.mark.parametrize("act", TOLD)
def test_no_way_out_gives_another_status_than_1(act):
    assert_reported(act, 0, run_job(60, env={"ACT": act}, status=1, **BARE).stderr)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("act", "rank"), [("exit 75", 0), ("exit", 1), ("os._exit", 1), ("C exit", 0), ("C _exit", 1)]
)
def test_nor_does_it_under_a_launcher(act, rank):
    result = run_job(60, env={"ACT": act, "RANKS": str(rank)}, ranks=2, status=1, **BARE)
    assert_reported(act, rank, result.stderr)
    assert len((result.stdout + result.stderr).splitlines()) == 1


@pytest.mark.slow
@needs("mpirun.openmpi")
def test_a_segfault_under_open_mpi():
    options = {**OPEN_MPI, "env": OPEN_MPI["env"] | {"ACT": "segfault"}}
    assert told("segfault") in run_job(60, ranks=2, status=1, **options, **BARE).stderr


@pytest.mark.slow
def test_a_refusal_on_one_worker_is_heard():
    result = run_job(60, env={"ACT": "refuse", "RANKS": "1"}, ranks=2, status=2, **BARE)
    assert result.stderr == f"error: rank 1 on {HOST}: not on this rank\n"


@pytest.mark.slow
@pytest.mark.parametrize("frozen", ["0", "2"])
def test_a_timeout_names_the_frozen_rank_and_its_line(frozen):
    result = run_job(2, env={"ACT": "freeze", "RANKS": frozen}, ranks=3, status=1, **BARE)
    assert set(re.findall(r"rank (\d)", result.stderr)) == {frozen}
    assert f"busy for 2 s at {line_of('freeze')}\n" in result.stderr
    assert f"rank {frozen} on {HOST} is frozen" in Path("error.txt").read_text()


@pytest.mark.slow
def test_ranks_that_all_freeze_end_too():
    run_job(1, env={"ACT": "freeze", "RANKS": "01"}, ranks=2, status=1, **BARE)
    assert f"is frozen at {line_of('freeze')}" in Path("error.txt").read_text()


@pytest.mark.slow
def test_a_kill_looks_like_one_and_takes_the_rank_with_its_supervisor():
    result = run_job(60, env={"ACT": "kill"}, status=-signal.SIGKILL, **BARE)
    assert "was killed" in result.stderr and not os.path.exists("error.txt")
    with started(0.1, env={"ACT": "freeze"}, program=BARE["program"]) as job:
        assert "busy" in job.stderr.readline()
        (rank,) = job.children()
        job.kill()
        finish(job, 10)
        wait_until(lambda: not rank.is_running() or rank.status() == "zombie", 10)


@pytest.mark.slow
def test_a_thread_that_never_ends_does_not_keep_a_finished_job():
    with started(60, env={"ACT": "linger"}, program=BARE["program"]) as job:
        (rank,) = wait_until(job.children) or job.children()
        wait_until(lambda: rank.num_threads() > 1)
        # A signal counts as impatience only once the job has finished.
        wait_until(lambda: job.terminate() or job.poll() is not None, 25, pause=5)
        assert finish(job).returncode == 0


@pytest.mark.slow
def test_a_second_ctrl_c_passes_through_the_supervisor_and_exits_75():
    with started(0.1, env={"ACT": "freeze"}, program=BARE["program"]) as job:
        assert "busy" in job.stderr.readline()
        job.send_signal(signal.SIGINT)
        time.sleep(1.5)
        assert job.poll() is None
        job.send_signal(signal.SIGINT)
        assert finish(job, 10).returncode == 75


@pytest.mark.slow
def test_a_process_that_users_code_forks_may_exit():
    assert run_job(60, env={"ACT": "fork"}, **BARE).stderr == ""


@pytest.mark.slow
def test_a_segfault_on_a_worker_shows_as_failed(command, capsys):
    env = {"ACT": "segfault", "RANKS": "1", "WHEN": "generation"}
    result = run_job(TASK, *SMALL, "out=run", env=env, ranks=2, status=1, timeout=90)
    assert_reported("segfault", 1, result.stderr, "run/error.txt")
    command("status", "run")
    assert re.search(f"failed .*{re.escape(told('segfault'))}", capsys.readouterr().out)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("words", "when", "status"),
    [
        ([TASK, "out=run"], "generation", 1),
        (["task=tests.support.mischief:in_threads", "out=run"], "generation", 1),
        ([TASK], "import", 2),
        (["sweep", TASK], "import", 2),
        (["doctor", TASK], "function", 1),
        ([TASK, "emitter=tests.support.mischief:emitter"], "emitter", 1),
        ([CART], "descriptor", 1),
    ],
)
def test_an_exit_in_any_part_names_its_line(words, when, status):
    result = run_forked(*words, *SMALL, status=status, ACT="exit 75", WHEN=when)
    assert told("exit 75") in result.stdout + result.stderr
    assert "Traceback" not in result.stderr


@pytest.fixture
def moving(tmp_path):
    """The variables for code that moves into a folder, which must stay empty."""
    (elsewhere := tmp_path / "elsewhere").mkdir()
    yield {"ACT": "chdir", "ELSEWHERE": str(elsewhere)}
    assert list(elsewhere.iterdir()) == []


@pytest.mark.slow
@pytest.mark.parametrize("when", ["import", "function"])
def test_a_change_of_directory_moves_no_run_and_no_cache(moving, when):
    words = [TASK, *SMALL[::2], "chunk_size=2", "framework.n_centroids=5", "seed=[1,2]", "out=runs"]
    words.append("framework.n_init_cvt_samples=50")
    result = run_forked(*words, WHEN=when, REFQD_MPI_CACHE="cache", **moving)
    assert "folder: runs/2\n" in result.stdout and "finished: runs/2/archive.npz" in result.stdout
    assert [arrays(f"runs/{seed}/archive.npz")["generation"] for seed in (1, 2)] == [1, 1]
    assert any(Path("cache").iterdir())


@pytest.mark.slow
def test_commands_that_play_a_stored_run(train, moving):
    train(CART, *SMALL, "out=run")
    run_forked("render", "run", "out=a.gif", WHEN="import", **moving)
    assert os.path.exists("a.gif")
    assert "finished" in run_forked("status", ".", WHEN="import", **moving).stdout
    for name in ("render", "reeval"):
        result = run_forked(name, "run", status=1, ACT="os._exit", WHEN="make")
        assert told("os._exit") in result.stderr

    words = ["reeval", "run", "episodes=2"]
    run_forked(*words, "out=with.npz", WHEN="import", **moving)
    run_forked(*words, "out=without.npz", MPI4PY_LIBMPI="absent.so")
    one, other = (arrays(name) for name in ("with.npz", "without.npz"))
    del one["study"], other["study"]  # It holds a duration.
    np.testing.assert_equal(one, other)


def test_a_run_that_an_earlier_release_put_where_its_module_went_goes_on(train, tmp_path, capsys):
    (tmp_path / "moved").mkdir()
    train(TASK, *SMALL, "out=moved/run")
    with starting_here():
        os.chdir("moved")
        train(TASK, *SMALL, "out=run")
    assert "has finished" in capsys.readouterr().out and not (tmp_path / "run").exists()


def test_an_anchored_path_is_printed_as_it_was_typed(tmp_path):
    with starting_here():
        os.chdir("/")
        paths = [anchored(typed) / "x" for typed in ("a/b", "../c", ".", tmp_path / "d")]
        assert [f"{path}" for path in paths] == ["a/b/x", "../c/x", "x", f"{tmp_path}/d/x"]
    assert os.fspath(paths[0]) == f"{tmp_path}/a/b/x"


@needs("mount", root=True)
def test_a_full_disk_is_refused_in_plain_words(train, tmp_path):
    (disk := tmp_path / "disk").mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=4k", "tmpfs", disk], check=True)
    try:
        (disk / "fill").write_bytes(bytes(os.sysconf("SC_PAGE_SIZE")))
        with pytest.raises(Refusal, match="run folder disk/run: No space left"):
            train(TASK, *SMALL, "out=disk/run")
    finally:
        subprocess.run(["umount", disk], check=True)


def test_a_python_without_memfd_create_will_do(tmp_path):
    """Conda's is built for a C library that lacks it."""
    start = "import os, runpy; vars(os).pop('memfd_create', 0)\n"
    start += "runpy.run_module('refqd_mpi', run_name='__main__')"
    result = run_job("status", tmp_path, program=("-c", start), status=2)
    assert result.stderr.startswith("error: ") and "Traceback" not in result.stderr
