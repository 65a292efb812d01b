"""What RefQD's users are used to: seed lists, typ, RESUME, profiles, history and ignored keys."""

import gzip
import json

import numpy as np
import pytest

from refqd_mpi.common.errors import Refusal
from refqd_mpi.job.forecast import expected_bytes
from refqd_mpi.job.plan import plan_run, run_of
from refqd_mpi.run.checkpoints import Checkpoints
from refqd_mpi.run.loop_time import loop_time_line
from tests.cluster.test_placement import machine
from tests.support.jobs import (
    arrays,
    assert_same_run,
    column,
    configure,
    replace,
    run_job,
    small,
    snapshot,
)


@pytest.fixture
def go(train, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda *changes: train(*replace(small("ME"), "generations=3", "out=run", *changes))


def test_each_listed_seed_equals_that_seed_alone(go, tmp_path):
    assert go("seed=[3,1]", "out=null") == go("seed=[1, 2]", "out=listed") == 0
    default = tmp_path / "logs/toy/ME/ME/QDaxBrax-Normal/wang-refqd-icml24/normal"
    assert sorted(path.name for path in default.iterdir()) == ["1", "3"]
    go("seed=2")
    assert_same_run("run", "listed/2")
    assert_same_run(default / "1", "listed/1")


def test_a_stopped_list_goes_on_and_a_later_seeds_refusal_comes_first(go, tmp_path):
    assert go("seed=[1,2]", "max_time=0.001") == 75
    assert not (tmp_path / "run/2").exists()
    assert go("seed=[1,2]") == 0
    before = snapshot(tmp_path)
    with pytest.raises(Refusal, match="iso_sigma was"):
        go("seed=[7,2]", "emitter.iso_sigma=1")
    assert snapshot(tmp_path) == before


def test_a_dry_run_prints_the_sizes_and_writes_nothing(train, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert train("task=hopper_uni", "typ=dry", "wandb=True") == 0
    printed = capsys.readouterr().out
    for part in (
        "5000 generations",
        "68,864",
        "771",
        "11 > 256 > 256",
        "memory",
        "disk",
        "traffic",
    ):
        assert part in printed
    assert list(tmp_path.iterdir()) == []


@pytest.mark.slow
def test_the_forecast_of_disk_and_traffic_is_within_a_fifth(catalog, tmp_path):
    """The half cheetah never falls, and one cell is full at once."""
    common = ["task=halfcheetah_uni", "framework.n_centroids=1", "emitter.env_batch_size=40"]
    common += ["framework.n_init_cvt_samples=600", "generations=3", "checkpoint_generations=2"]
    short = ["emitter.num_critic_training_steps=2", "emitter.replay_buffer_size=20000"]
    runs = {
        tmp_path / emitter: [*common, f"emitter={emitter}", *short * (emitter != "ME")]
        for emitter in ("ME", "Ref-PGA-ME")
    }
    jobs = [word for out, words in runs.items() for word in (*words, f"out={out}", "::")]
    run_job(*jobs, ranks=3, env={"TEST_HASTY": "1", "TEST_EQUAL_SHARES": "1"}, forked=True)
    for out, words in runs.items():
        plan = plan_run(run_of(configure(catalog, *words)[0]), [machine()] * 3)
        assert column(out, "coverage")[2] == 100
        expected = expected_bytes(plan, [[0, 1, 2]])
        moved = sum(column(out, f"bytes_{kind}") for kind in ("genotypes", "context", "results"))
        assert expected["traffic"] == pytest.approx(moved[1:].mean(), rel=0.2)
        assert expected["disk"] == pytest.approx(sum(map(len, snapshot(out).values())), rel=0.2)


def test_the_loop_time_on_paper():
    # Loops of 4, 2, 6 and 2 s have means of 4, 3, 4 and 4 s over periods of two.
    totals = [0, 1, 4, 5, 6, 7, 12, 13, 14]
    lines = (f"{-(-i // 2)},{10 * i},{total}\n" for i, total in enumerate(totals))
    loops, evaluations, seconds = loop_time_line(
        "n_loops,n_evals,total_time\n" + "".join(lines)
    ).split(",")
    smoothed = 0
    for mean in (4, 3, 4, 4):
        smoothed = 0.3 * smoothed + 0.7 * mean
    assert (loops, evaluations) == ("4", "80")
    assert float(seconds) == pytest.approx(smoothed / (1 - 0.3**4), rel=1e-5)


def test_a_timing_lasts_two_periods_and_may_become_a_main_run(go, tmp_path):
    timing = ("typ=time", "generations=null", "out=timed/1")
    assert go(*timing) == 0
    loops, evaluations, seconds = (tmp_path / "timed/tm.csv").read_text().split(",")
    assert (loops, evaluations) == ("6", "138")
    assert 0 < float(seconds) < column("timed/1", "total_time")[-1]
    assert go("generations=7", "out=timed/1") == 0
    with pytest.raises(Refusal, match='typ was "main" and is now "time"'):
        go(*timing)


@pytest.mark.parametrize(("n_profile", "generations"), [(2, 4), (-1, 1)])
def test_a_profile_traces_the_first_loops(go, tmp_path, capfd, n_profile, generations):
    assert go(f"n_profile={n_profile}", "task.log_period=2", "generations=5") == 0
    (trace,) = (tmp_path / "run/tensorboard").rglob("*.trace.json.gz")
    events = json.loads(gzip.decompress(trace.read_bytes()))["traceEvents"]
    assert sum(event.get("name") == "evaluate_time" for event in events) == generations
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize(
    ("word", "new", "same", "changed"),
    [
        ("never", 0, "already holds a run", "already holds a run"),
        ("overwrite", 0, "delete it", "delete it"),
        ("allow", 0, 0, "other settings"),
        ("", 0, 0, "other settings"),
        ("MUST", "has no checkpoint", 0, "other settings"),
        ("force-allow", 0, 0, 0),
        ("force-must", "has no checkpoint", 0, 0),
        ("yes", *["variable RESUME is 'yes'"] * 3),
    ],
)
def test_the_resume_variable(go, monkeypatch, capsys, word, new, same, changed):
    def check(expected, *words):
        if expected == 0:
            assert go(*words) == 0
        else:
            with pytest.raises(Refusal, match=expected):
                go(*words)

    go()
    monkeypatch.setenv("RESUME", word)
    check(new, "out=new")
    check(same, "generations=4")
    check(changed, "generations=5", "emitter.iso_sigma=0.5")
    assert ("iso_sigma was 0.005" in capsys.readouterr().err) == (changed == 0)


def test_force_cannot_change_shapes_and_no_cfg_yaml_keeps_it(go, train):
    go("resume=force-allow")
    with pytest.raises(Refusal, match=r"not even force can change: emitter\.env_batch_size"):
        go("resume=force-allow", "emitter.env_batch_size=5", "emitter.iso_sigma=1")
    with pytest.raises(Refusal, match="other settings"):
        train("config=run/cfg.yaml", "emitter.iso_sigma=1")


def test_a_setting_that_a_stored_run_lacks_counts_as_its_default(go, tmp_path):
    go()
    checkpoints = Checkpoints(tmp_path / "run/checkpoints")
    older = checkpoints.load()
    del older.config["emitter"]["line_sigma"], older.config["overlap"]
    checkpoints.save(older, previous=None)
    with pytest.raises(Refusal, match=r"line_sigma was 0\.05 and is now 0\.5"):
        go("emitter.line_sigma=0.5")
    assert go("generations=4") == 0


def test_the_reduced_result_has_each_loops_and_each_measurements_cells(train, tmp_path):
    words = replace(small("Ref-PGA-ME"), "task.log_period=2", "emitter.reeval_factor=2")
    train(*words, "generations=9", "checkpoint_saving_interval=3", f"out={tmp_path}")
    assert list(Checkpoints(tmp_path / "checkpoints").paths()) == [6, 9]
    reduced, result = (arrays(tmp_path / name) for name in ("reduced.npz", "archive.npz"))
    assert not {"genotypes", "trunk"} & set(reduced)
    np.testing.assert_array_equal(reduced["fitnesses"], result["fitnesses"])
    for prefix, generations in (("", [0, 2, 4, 6, 8]), ("reeval_", [0, 4, 8])):
        assert reduced[f"{prefix}history_generations"].tolist() == generations
        fitnesses = reduced[f"{prefix}history_fitnesses"]
        filled = np.isfinite(fitnesses)
        scores = np.where(filled, fitnesses + reduced["qd_offset"], 0).sum(axis=1)
        np.testing.assert_allclose(scores, column(tmp_path, f"{prefix}qd_score")[generations])
        offsets = reduced[f"{prefix}history_descriptors"][filled][:, None] - reduced["centroids"]
        assert (np.linalg.norm(offsets, axis=2).argmin(axis=1) == np.nonzero(filled)[1]).all()


def test_keys_that_mean_nothing_here_are_accepted_with_one_line(go, capsys):
    assert go("pdb=True", "+fork_final=false", "metrics_filename=m.csv", "seed=[1,2]") == 0
    assert capsys.readouterr().err == (
        "note: ignored, as meaningless here: pdb, fork_final, metrics_filename\n"
    )
