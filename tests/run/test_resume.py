"""The run folder: exact resume, and nothing lost."""

import errno
import json
import random
import re
import shutil
import signal
import time

import numpy as np
import pytest
import yaml

from refqd_mpi.common.errors import Failure, Refusal
from refqd_mpi.common.run_settings import RunSettings
from refqd_mpi.run.save_schedule import SaveSchedule
from tests.support.jobs import (
    TWO_NODES,
    arrays,
    assert_same_run,
    column,
    count_rows,
    finish,
    newest_checkpoint,
    ranks_of,
    replace,
    run_job,
    small,
    snapshot,
    started,
    wait_until,
)

pytestmark = pytest.mark.usefixtures("one_core")


@pytest.fixture
def go(train, tmp_path):
    def go(generations, *changes, out="run", emitter="ME"):
        words = [*small(emitter), f"generations={generations}", f"out={tmp_path / out}"]
        return train(*replace(words, *changes))

    return go


@pytest.mark.parametrize(
    "settings", ["ME", "PGA-ME overlap=true", "Ref-PGA-ME overlap=true", "DCRL-ME"]
)
def test_a_run_extended_in_a_copy_of_its_folder_equals_the_unbroken_run(go, tmp_path, settings):
    emitter, *changes = settings.split()
    go(7, *changes, emitter=emitter, out="unbroken")
    go(4, *changes, emitter=emitter)
    shutil.copytree(tmp_path / "run", tmp_path / "a copy é")
    go(7, *changes, emitter=emitter, out="a copy é")
    assert_same_run(tmp_path / "unbroken", tmp_path / "a copy é")
    assert (np.diff(column(tmp_path / "a copy é", "total_time")) > 0).all()


def test_the_folder_holds_its_files_and_two_checkpoints(go, tmp_path):
    go(7, "checkpoint_generations=2")
    out = tmp_path / "run"
    assert sorted(str(path.relative_to(out)) for path in snapshot(out)) == [
        ".lock",
        "archive.npz",
        "cfg.yaml",
        "checkpoints/generation-00000006.npz",
        "checkpoints/generation-00000007.npz",
        "metrics.csv",
        "reduced.npz",
        "runtime_env.json",
    ]
    config = yaml.safe_load((out / "cfg.yaml").read_text())
    runtime = json.loads((out / "runtime_env.json").read_text())
    assert (config["format_version"], config["emitter"]["env_batch_size"]) == (1, 23)
    assert (runtime["format_version"], runtime["ranks"], runtime["numerics"]["engine"]) == (
        1,
        1,
        "simd",
    )


def test_checkpoints_also_go_by_the_clock(go, tmp_path):
    go(3, "checkpoint_time=1e-9")
    assert (tmp_path / "run/checkpoints/generation-00000002.npz").exists()


def test_max_time_stops_and_saves(go, tmp_path):
    assert go(5, "max_time=0.001") == 75
    assert arrays(tmp_path / "run/archive.npz")["generation"] == 0
    assert go(5) == 0
    go(5, out="unbroken")
    assert_same_run(tmp_path / "unbroken", tmp_path / "run")


def test_a_finished_run_does_nothing(go, tmp_path, capsys):
    go(3)
    before = snapshot(tmp_path)
    assert go(3) == go(2, "resume=must") == 0
    assert snapshot(tmp_path) == before
    assert capsys.readouterr().out.count("has finished, at generation 3") == 2


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("emitter.iso_sigma=0.01", "emitter.iso_sigma was 0.005 and is now 0.01."),
        ("seed=2", "seed was 1 and is now 2."),
        ("task=hopper_uni", 'settings: task was "toy" and is now "hopper_uni".'),
        ("engine=xla", 'engine was "simd" and is now "xla".'),
        ("chunk_size=6", "chunk_size was 5 and is now 6."),
        ("resume=never", "already holds a run"),
    ],
)
def test_a_changed_setting_is_refused_with_the_difference(go, tmp_path, change, message):
    go(2)
    before = snapshot(tmp_path)
    for generations in (2, 4):
        with pytest.raises(Refusal) as refusal:
            go(generations, change)
        assert message in str(refusal.value)
    assert snapshot(tmp_path) == before
    assert go(4, "engine=simd", "chunk_size=null", "task.total_steps=7", "timeout=1h") == 0


@pytest.mark.parametrize(
    "name", ["archive.npz", "reduced.npz", "metrics.csv", "cfg.yaml", "runtime_env.json"]
)
def test_the_checkpoint_alone_brings_back_a_file_that_is_lost_or_damaged(go, tmp_path, name):
    go(3)
    shutil.copytree(tmp_path / "run", tmp_path / "before")
    path = tmp_path / "run" / name
    whole = path.read_bytes()
    as_text = [b"", b"\xff" + whole[1:]] * (path.suffix in (".yaml", ".json"))
    for damaged in (None, whole[: len(whole) // 2], *as_text):
        path.unlink() if damaged is None else path.write_bytes(damaged)
        assert go(3) == 0
        started_at = rb'"started": ".*"'
        assert re.sub(started_at, b"", path.read_bytes()) == re.sub(started_at, b"", whole)
    assert_same_run(tmp_path / "before", tmp_path / "run")


@pytest.mark.parametrize(
    ("words", "name"),
    [
        ([*small("ME"), "typ=time"], "tm.csv"),
        (["framework=GA", "task=toy", "generations=1"], "generations/1/population.npz"),
    ],
)
def test_a_timing_and_the_last_save_point_come_back_too(train, tmp_path, capsys, words, name):
    train(*words, f"out={tmp_path}")
    whole = (tmp_path / name).read_bytes()
    (tmp_path / name).write_bytes(b"")
    assert train(*words, f"out={tmp_path}") == train(*words, f"out={tmp_path}") == 0
    assert (tmp_path / name).read_bytes() == whole
    assert capsys.readouterr().out.count("has finished") == 1


def test_a_damaged_newest_checkpoint_falls_back_with_a_warning(go, tmp_path, capsys):
    go(6, out="unbroken")
    go(5, "checkpoint_generations=3")
    newest = newest_checkpoint(tmp_path / "run")
    newest.write_bytes(newest.read_bytes()[:-200])
    assert go(6) == 0
    assert "is damaged" in capsys.readouterr().err
    assert_same_run(tmp_path / "unbroken", tmp_path / "run")


def damage_all_checkpoints(out):
    for path in (out / "checkpoints").iterdir():
        path.write_bytes(b"")


def make_newer(out):
    np.savez(newest_checkpoint(out), format_version=2)


def leave_foreign_metrics(out):
    shutil.rmtree(out)
    out.mkdir()
    (out / "metrics.csv").write_text("somebody's results")


def make_a_file(out):
    shutil.rmtree(out)
    out.write_text("a file")


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (damage_all_checkpoints, "no checkpoint can be read"),
        (make_newer, "format version 2"),
        (lambda out: shutil.rmtree(out / "checkpoints"), "a new run would overwrite it"),
        (leave_foreign_metrics, "belongs to something else"),
        (make_a_file, "run folder"),
    ],
)
def test_what_cannot_be_resumed_is_left_alone(go, tmp_path, spoil, message):
    go(2)
    spoil(tmp_path / "run")
    before = snapshot(tmp_path)
    with pytest.raises(Refusal, match=message):
        go(4)
    assert snapshot(tmp_path) == before


def test_a_run_killed_before_its_first_checkpoint_starts_again(go, tmp_path):
    go(3, out="unbroken")
    go(2)
    shutil.rmtree(tmp_path / "run/checkpoints")
    (tmp_path / "run/archive.npz").unlink()
    with pytest.raises(Refusal, match="seed was 1"):
        go(3, "seed=2")
    assert go(3) == 0
    assert_same_run(tmp_path / "unbroken", tmp_path / "run")


def test_a_full_disk_in_mid_save_leaves_the_last_checkpoint(go, tmp_path, monkeypatch):
    def fill_the_disk(file, *_, **__):
        file.write(b"half a checkpoint")
        raise OSError(errno.ENOSPC, "No space left on device")

    go(5, out="unbroken")
    go(2)
    before = snapshot(tmp_path / "run/checkpoints")
    with monkeypatch.context() as patch, pytest.raises(Failure, match="No space left"):
        patch.setattr(np.lib.format, "write_array", fill_the_disk)
        go(4)
    assert snapshot(tmp_path / "run/checkpoints") == before
    assert go(5) == 0
    assert_same_run(tmp_path / "unbroken", tmp_path / "run")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("number", "rank"), [(signal.SIGUSR1, None), (signal.SIGINT, None), (signal.SIGTERM, 1)]
)
def test_a_signal_to_the_launcher_or_a_rank_saves_and_exits_75(go, tmp_path, number, rank):
    out = tmp_path / "run"
    with started(*small("ME"), "generations=1e6", f"out={out}", ranks=2) as job:
        wait_until(lambda: count_rows(out) > 3)
        with pytest.raises(Refusal, match=f"in use by process {ranks_of(job)[0].pid} "):
            go(5)
        (job if rank is None else ranks_of(job)[rank]).send_signal(number)
        assert finish(job, timeout=60).returncode == 75
    reached = count_rows(out) - 1
    assert arrays(out / "archive.npz")["generation"] == reached
    go(reached + 2)
    go(reached + 2, out="unbroken")
    assert_same_run(tmp_path / "unbroken", out)


@pytest.mark.slow
def test_20_kills_at_random_moments_on_changing_ranks_end_in_the_unbroken_run(go, tmp_path):
    """It saves every other generation, so that many of the kills fall in mid-save."""
    out, rng = tmp_path / "run", random.Random(0)
    words = [*small("Ref-PGA-ME"), "overlap=true", "checkpoint_generations=2", f"out={out}"]
    layouts = [(2, {}), (None, {}), (3, TWO_NODES), (1, {}), (2, TWO_NODES)] * 4
    for ranks, env in layouts:
        goal = count_rows(out) + rng.randrange(1, 8)
        with started(*words, "generations=1e6", ranks=ranks, env=env, forked=True) as job:
            if rng.random() < 0.25:  # While it starts, locks or restores.
                time.sleep(rng.uniform(0, 2))
            else:
                wait_until(lambda goal=goal, job=job: count_rows(out) >= goal or job.poll())
                time.sleep(rng.uniform(0, 0.05))
            assert job.poll() is None, job.stderr.read()
    last = count_rows(out) + 3
    run_job(*words, f"generations={last}", ranks=3, env=TWO_NODES, forked=True)
    go(last, "overlap=true", emitter="Ref-PGA-ME", out="unbroken")
    assert_same_run(tmp_path / "unbroken", out)
    assert not list(out.rglob("*.partial"))


def saves_in(settings, seconds_per_generation, seconds_per_save):
    """Return the generations of 5,000 that are saved, and the share of the time that takes."""
    schedule, now, saved = SaveSchedule(settings, 0.0), 0.0, []
    for generation in range(1, 5001):
        now += seconds_per_generation
        if schedule.is_due(generation, now):
            schedule.note_save(now, now + seconds_per_save)
            now += seconds_per_save
            saved.append(generation)
    return saved, len(saved) * seconds_per_save / now


def test_default_checkpoints_go_by_count_and_clock_but_stay_cheap_on_a_slow_disk():
    assert saves_in(RunSettings(), 0.125, 0.1)[0] == [1000, 2000, 3000, 4000, 5000]
    assert saves_in(RunSettings(), 1.0, 0.5)[0][:5] == [300, 600, 900, 1000, 1300]
    assert 0 < saves_in(RunSettings(), 1.0, 20.0)[1] < 0.02
    assert len(saves_in(RunSettings(checkpoint_generations=10), 0.01, 20.0)[0]) == 500
