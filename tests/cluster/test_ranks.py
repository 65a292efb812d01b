"""Real MPI jobs: the same bits on any ranks, and no hang when one of them fails."""

import itertools
import json
import re
import socket
import sys
import time

import numpy as np
import pytest

from refqd_mpi.cluster.launcher import launched_size
from refqd_mpi.cluster.resources import survey
from tests.support.jobs import (
    TWO_NODES,
    assert_same_run,
    column,
    finish,
    ranks_of,
    replace,
    rows,
    run_job,
    small,
    started,
)

pytestmark = pytest.mark.slow

VARIANTS = {
    f"{emitter} overlap={overlap}": [*small(emitter, "hopper_uni"), f"overlap={overlap}"]
    for emitter, overlap in itertools.product(["ME", "PGA-ME", "Ref-PGA-ME"], ["false", "true"])
} | {
    "xla": [*small("Ref-PGA-ME"), "engine=xla"],
    "DCRL-ME": [*small("DCRL-ME"), "emitter.proportion_actor_rollouts=0.3"],
}

LAYOUTS = {"2 ranks": (2, {}), "3 ranks": (3, {}), "2 nodes": (4, TWO_NODES)}


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """Every variant, past two refreshes, in one new process and on each layout."""
    folder = tmp_path_factory.mktemp("layouts")
    for layout, (ranks, env) in {"alone": (None, {}), **LAYOUTS}.items():
        words = [
            word
            for name, settings in VARIANTS.items()
            for word in (*settings, "generations=7", f"out={folder / layout / name}", "::")
        ]
        run_job(*words, ranks=ranks, env=env, forked=layout != "alone")
    return folder


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_same_bits_on_any_ranks(runs, layout, variant):
    folder = runs / layout / variant
    nodes = json.loads((folder / "runtime_env.json").read_text())["nodes"]
    assert (
        nodes == {"2 ranks": [[0, 1]], "3 ranks": [[0, 1, 2]], "2 nodes": [[0, 2], [1, 3]]}[layout]
    )
    assert column(folder, "coverage")[-1] > 10
    assert (column(folder, "bytes_results") > 0).all()
    assert not column(folder, "digest_repairs").any()
    assert_same_run(runs / "alone" / variant, folder)


def test_only_gradient_children_travel_as_weights_and_only_between_nodes(runs):
    def extra_genotypes(variant):
        between, within = (
            column(runs / at / variant, "bytes_genotypes") for at in ("2 nodes", "3 ranks")
        )
        return (between - within) / (4 * (12 * 8 + 9 * 8 + 9 * 3))

    assert not extra_genotypes("ME overlap=false").any()
    assert not column(runs / "2 nodes" / "ME overlap=false", "bytes_context")[1:].any()
    sent = extra_genotypes("PGA-ME overlap=false")
    assert sent[0] == 0 and 0 < sent.max() <= 11
    np.testing.assert_array_equal(sent, sent.round())


def test_the_default_job_at_full_size_on_one_and_on_eight_ranks(tmp_path):
    """Large enough for XLA to split sums among threads, were it allowed to."""
    program = ("-m", "refqd_mpi")
    run_job("generations=4", f"out={tmp_path / 'one'}", program=program)
    result = run_job("generations=4", ranks=8, program=program, cwd=tmp_path, forked=True)
    out = tmp_path / "logs/walker2d_uni/ME/Ref-PGA-ME/QDaxBrax-Share/wang-refqd-icml24/normal/1"
    assert_same_run(tmp_path / "one", out)
    assert column(out, "qd_score")[-1] > 2 * column(out, "qd_score")[0]
    assert re.search(rf"-7 +{re.escape(socket.gethostname())} +cpu.* simd", result.stdout)


def test_a_corrupted_rebuild_is_caught_and_repaired(tmp_path, train):
    words = [*small("Faulty"), "generations=6"]
    train(*words, f"out={tmp_path / 'sound'}")
    corrupt = TWO_NODES | {"FAULT_CORRUPT": "0,1,2"}
    run_job(*words, f"out={tmp_path / 'repaired'}", ranks=3, env=corrupt, forked=True)
    assert column(tmp_path / "repaired", "digest_repairs").sum() > 10
    assert_same_run(tmp_path / "sound", tmp_path / "repaired")


def test_more_ranks_than_children_work_and_say_what_to_raise(tmp_path):
    words = replace(small("PGA-ME"), "emitter.env_batch_size=1", "generations=3", f"out={tmp_path}")
    result = run_job(*words, ranks=3, forked=True)
    assert len(rows(tmp_path)) == 4
    (note,) = result.stderr.splitlines()
    assert "3 ranks but a batch of 1" in note and "raise emitter.env_batch_size" in note


def test_bad_input_is_refused_once(tmp_path):
    result = run_job("task=walker", ranks=3, status=2, cwd=tmp_path)
    assert result.stdout == ""
    (message,) = result.stderr.splitlines()
    assert message.startswith("error: unknown task 'walker'. Did you mean walker2d_uni?")
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("failing", ["0", "2", "1,2", "0,1,2"])
def test_an_error_ends_all_ranks_with_one_traceback(tmp_path, failing):
    words = [*small("Faulty"), "generations=50", f"out={tmp_path}"]
    result = run_job(*words, ranks=3, env={"FAULT_RAISE": failing}, status=1, timeout=90)
    assert result.stderr.count("Traceback") == 1
    lines = result.stderr.splitlines()
    host = socket.gethostname()
    assert (tmp_path / "error.txt").read_text() == result.stderr
    assert lines[-1] == "ZeroDivisionError: the operator broke"
    assert any(f"error: rank {rank} on {host} failed:" in lines for rank in failing.split(","))


def test_a_killed_rank_ends_the_job(tmp_path):
    words = [*small("Faulty"), f"out={tmp_path}"]
    assert run_job(*words, ranks=3, env={"FAULT_DIE": "1"}, status=None, timeout=90).returncode != 0


def test_a_frozen_rank_ends_the_job_after_the_timeout(tmp_path):
    words = [*small("Faulty"), f"out={tmp_path}", "timeout=8"]
    result = run_job(*words, ranks=3, env={"FAULT_FREEZE": "2"}, status=1, timeout=90)
    message = f"no answer from the other ranks for 8 s: rank 2 on {socket.gethostname()} is frozen"
    assert result.stderr.count("no answer") == result.stderr.count(message) == 1
    assert message in (tmp_path / "error.txt").read_text()


def test_waiting_ranks_sleep(tmp_path):
    """A rank that spins is always runnable, however busy the machine is."""
    words = [*small("Faulty"), "generations=2", f"out={tmp_path}"]
    with started(*words, ranks=3, env={"FAULT_SLOW": "0"}) as job:
        assert "idle\n" in iter(job.stdout.readline, "")
        workers, states = [ranks_of(job)[rank] for rank in (1, 2)], []
        for _ in range(100):
            states += [worker.status() for worker in workers]
            time.sleep(0.011)
        assert finish(job).returncode == 0
    assert states.count("sleeping") > len(states) / 2


def test_broadcasts_arrive_although_their_rings_are_lost():
    run_job(ranks=3, program=("-m", "tests.support.unread_rings"), timeout=90)


@pytest.mark.skipif(survey().memory < 10e9, reason="needs 10 GB of memory")
def test_48_ranks_on_one_node_start_and_give_the_bits_of_one(tmp_path, train):
    """Rank 0 goes ahead while the others still import, and leaves its rings unread."""
    words = ["task=tests.support.late_import:task", "emitter.env_batch_size=48", "chunk_size=1"]
    words += ["framework.grid_shape=[9]", "generations=1"]
    env = {"PLANNED": str(tmp_path / "48" / ".lock")}
    run_job(*words, f"out={tmp_path / '48'}", ranks=48, env=env, timeout=500, forked=True)
    train(*words, f"out={tmp_path / '1'}")
    assert_same_run(tmp_path / "1", tmp_path / "48")


def test_transfers_in_many_pieces_and_of_nothing():
    run_job(ranks=3, program=("-m", "tests.support.transfers"), timeout=90)


def test_processes_that_are_each_alone_are_refused(tmp_path):
    """As under `srun --mpi=none`, where all would write to one folder."""
    step = {"SLURM_STEP_NUM_TASKS": "4", "SLURM_PROCID": "0"}
    assert "srun --mpi=pmi2" in run_job(env=step, status=2, cwd=tmp_path).stderr
    assert list(tmp_path.iterdir()) == []


def test_a_shell_in_a_step_of_several_tasks_runs_one_rank(monkeypatch):
    for name, value in {"STEP_NUM_TASKS": "4", "PROCID": "0", "PTY_PORT": "1234"}.items():
        monkeypatch.setenv(f"SLURM_{name}", value)
    assert launched_size() == 1
    with monkeypatch.context() as inside_mpirun:
        inside_mpirun.setenv("PMI_SIZE", "3")
        inside_mpirun.setenv("MPI_LOCALRANKID", "0")
        assert launched_size() == 3
    monkeypatch.setenv("SLURM_PROCID", "1")
    assert launched_size() == 4


@pytest.mark.skipif(sys.platform != "linux", reason="names a Linux library")
def test_a_missing_mpi_library_names_the_extra(tmp_path):
    result = run_job(env={"MPI4PY_LIBMPI": str(tmp_path / "libmpi.so")}, status=2, cwd=tmp_path)
    assert "[mpich]" in result.stderr
