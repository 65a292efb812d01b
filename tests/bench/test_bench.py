"""`bench`: what it counts, saves and refuses. No test judges a time."""

import json
import os
import signal

import pytest

from refqd_mpi.bench.peers import qdax_has_job
from refqd_mpi.bench.results import Results
from refqd_mpi.cluster.resources import survey
from refqd_mpi.common.errors import Refusal
from refqd_mpi.config.catalog import Catalog
from tests.run.test_stored_runs import STORED
from tests.support import contract
from tests.support.jobs import (
    HASTY,
    TWO_NODES,
    configure,
    finish,
    replace,
    run_job,
    small,
    started,
    wait_until,
)

QUICK = ("rounds=1", "warmup=1", "task.episode_len=10")
OWN_EMITTER = "tests.support.own_functions:noisy"


@pytest.fixture
def scaling_of(command, tmp_path):
    def run(*words):
        saved = tmp_path / "b.json"
        assert command("bench", "scaling", *words, "rounds=1", "warmup=1", f"json={saved}") == 0
        return Results.read(saved).scaling[0]

    return run


@pytest.mark.slow
def test_all_parts_on_three_ranks_of_two_nodes(command, tmp_path):
    saved = tmp_path / "new folder" / "b.json"
    words = ["bench", *small("ME"), *QUICK, f"json={saved}"]
    printed = run_job(*words, ranks=3, env=TWO_NODES, cwd=tmp_path, forked=True).stdout
    assert [path.name for path in tmp_path.rglob("*")] == ["new folder", "b.json"]
    found = Results.read(saved)
    assert (found.machine["ranks"], found.machine["nodes"]) == (3, 2)
    assert [rate.contender for rate in found.rollouts] == ["simd", "xla"] * 3

    (generation,) = found.generations
    assert generation.weight_bytes == 23 * 4 * (4 * 8 + 9 * 8 + 9 * 2)
    assert 23 * 24 < generation.bytes["genotypes"] < generation.weight_bytes / 4
    assert sum(generation.phases.values()) > 0 and 23 <= generation.live_steps <= 230

    (scaling,) = found.scaling
    assert [(point.series, point.ranks, point.batch) for point in scaling.measured] == [
        *(("strong", ranks, 23) for ranks in (1, 2, 3)),
        *(("weak", ranks, ranks * 23) for ranks in (1, 2, 3)),
        ("calibration", 1, 5),
        ("held out", 3, 104),
    ]
    assert [point.bytes["results"] > 0 for point in scaling.points("strong")] == [False, True, True]
    for point in scaling.measured:
        assert (point.threads, point.dealt_together) == (point.ranks, 1)
        assert 0 < point.critical_phases["evaluate"] < point.critical_path
    assert scaling.predictions("weak")[-1].ranks == 1024
    assert printed.count("Predicted, not measured") == printed.count("not fitted to") == 1

    assert command("plot", saved) == 0
    assert sorted(path.stem for path in (saved.parent / "figures").iterdir()) == [
        "b-generations",
        "b-rollouts",
        "b-scaling-ME_on_toy",
    ]


@pytest.mark.slow
def test_a_signal_keeps_the_finished_figures_and_exits_75(tmp_path):
    saved = tmp_path / "b.json"
    jobs = replace(small("Ref-PGA-ME"), "task=" + ",".join(["toy"] * 50), "overlap=true")
    with started("bench", "generations", *jobs, "rounds=20", f"json={saved}", ranks=2) as job:
        wait_until(lambda: saved.exists() or job.poll() is not None)
        os.kill(job.pid, signal.SIGTERM)
        result = finish(job)
    assert result.returncode == 75, result.stderr
    kept = Results.read(saved).generations
    assert 0 < len(kept) < 50 and kept[0].job == "Ref-PGA-ME on toy, overlapped"
    assert kept[0].bytes["context"] > 0 and kept[0].job in result.stdout


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [None, 2])
def test_a_signal_is_heeded_in_a_call_that_would_take_hours(tmp_path, ranks):
    jobs = replace(small("ME"), "emitter=ME,tests.support.stuck:emitter", *QUICK, "json=b.json")
    with started("bench", "generations", *jobs, ranks=ranks, cwd=tmp_path) as job:
        wait_until(lambda: (tmp_path / "stuck").exists() or job.poll() is not None)
        os.kill(job.pid, signal.SIGTERM)
        result = finish(job, timeout=30)
    assert result.returncode == 75, result.stdout + result.stderr
    assert [kept.job for kept in Results.read(tmp_path / "b.json").generations] == ["ME on toy"]
    assert result.stdout.count("ME on toy") == 1 + bool(ranks)  # With ranks, also its traffic.
    assert result.stdout.endswith("stopped; the figures that were complete are above\n")


@pytest.mark.slow
def test_more_ranks_than_cores_are_timed_by_the_critical_path_alone(command, tmp_path):
    words = ["bench", "scaling", *small("ME"), *QUICK, "ranks=[3]", "predict=false"]
    on_one_core = ("taskset", "-c", str(survey().cores[0]))
    result = run_job(*words, "json=b.json", ranks=4, within=on_one_core, cwd=tmp_path)
    (scaling,) = Results.read(tmp_path / "b.json").scaling
    assert [(p.ranks, p.shares_cores) for p in scaling.measured] == [(1, False), (3, True)]
    one, three = scaling.measured
    cells = result.stdout.splitlines()[3].split()
    assert cells[:3] == ["strong", "3", "23"] and cells[4:6] == ["shared", "cores"]
    assert float(cells[7]) == pytest.approx(one.critical_path / three.critical_path, rel=0.01)
    assert "more than 1 rank must share cores" in result.stderr
    assert not scaling.predicted and command("plot", tmp_path / "b.json") == 0


@pytest.mark.parametrize("preset", Catalog().choices("emitter"))
def test_every_preset_is_accepted_at_every_size(command, catalog, monkeypatch, preset):
    batches = []
    monkeypatch.setattr(
        "refqd_mpi.bench.parts.measure_generations", lambda _, job, __: batches.append(job.batch)
    )
    assert command("bench", "scaling", *contract.tiny(preset, catalog)) == 0
    assert len(set(batches)) == 3


@pytest.mark.parametrize("preset", ["DCRL-ME", "DNS", "DQN-ME", OWN_EMITTER])
def test_the_kinds_of_emitter_that_no_other_test_has_are_timed(scaling_of, catalog, preset):
    (point,) = scaling_of(*contract.tiny(preset, catalog), "predict=false").measured
    assert point.job.startswith(f"{preset} on toy") and point.live_steps > 0
    assert (point.phases["train"] > 0) == preset.endswith("-ME")


@pytest.mark.parametrize(
    ("words", "batches"),
    [
        ("framework=GA task=toy framework.population_size=10 chunk_size=3", [10, 10, 4, 16]),
        # A chunk has too few children for this emitter.
        (" ".join([*small("CMA-MAE"), "emitter.n_emitters=4"]), [23, 23, 46, 69]),
    ],
)
def test_the_model_is_fitted_to_batches_that_the_job_can_take(scaling_of, words, batches):
    scaling = scaling_of(*words.split(), "task.episode_len=10")
    assert [point.batch for point in scaling.measured] == batches and scaling.predicted
    assert all(p.batch <= p.live_steps <= 10 * p.batch for p in scaling.measured)


@pytest.mark.slow
def test_brax_and_qdax_are_timed_beside_a_robot(tmp_path):
    words = ["bench", "rollouts", "generations", *small("ME", "hopper_uni"), *QUICK]
    words += ["engine=xla", "json=b.json", "brax_batches=[3]"]
    program = ("-m", "tests.support.still_brax")
    printed = run_job(*words, env=HASTY, program=program, cwd=tmp_path).stdout
    found = Results.read(tmp_path / "b.json")
    assert [(rate.contender, rate.batch) for rate in found.rollouts if rate.is_peer] == [
        ("Brax", 3),
        *[("QDax", 23)] * 2,
    ]
    ours, theirs = (rate.steps_per_second for rate in found.rollouts[:2])
    assert f"{float(f'{ours / theirs:.3g}'):,g}" in printed.splitlines()[2].split()
    assert found.generations[0].qdax_seconds > 0


@pytest.mark.parametrize(
    ("words", "can"),
    [
        ("emitter=ME", True),
        ("emitter=PGA-ME task=ant_uni", True),
        ("emitter=Ref-PGA-ME", False),
        ("emitter=PGA-ME emitter.proportion_mutation_ga=0", False),
        ("emitter=ME framework.grid_shape=[32,32] framework.n_init_cvt_samples=1000", False),
        ("emitter=ME network=QDaxBrax-DCRL", False),
        ("emitter=ME task.random_starts=true", False),
        ("emitter=ME task=pointmaze", False),
    ],
)
def test_qdax_is_a_peer_only_for_jobs_that_it_can_match(catalog, words, can):
    assert qdax_has_job(configure(catalog, *words.split())[0]) == can


def test_a_stopped_scaling_keeps_its_points(command, world, tmp_path, monkeypatch, capsys):
    saved = tmp_path / "b.json"
    monkeypatch.setattr(world.watch, "stop_requested", saved.exists)
    assert command("bench", "scaling", *small("ME"), *QUICK, f"json={saved}") == 75
    (scaling,) = Results.read(saved).scaling
    assert [point.series for point in scaling.measured] == ["strong", "weak"]
    assert "Predicted" not in capsys.readouterr().out and command("plot", saved) == 0


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("rolouts", "Did you mean rollouts"),
        ("generations=5", "means nothing to bench"),
        ("out=somewhere", "means nothing to bench"),
        ("rounds=0", "rounds"),
        ("brax_batches=[]", "brax_batches"),
        ("json=b.txt", r"ends in \.json"),
        ("json=/dev/null/b.json", "cannot write"),
        ("seed=[1,2]", "one seed"),
        ("framework=GPI-LS", "times framework=ME and framework=GA"),
        ("ranks=[1,2]", "mpirun -n 2"),
        ("task=hopper_uni,hoper_uni", "hoper_uni"),
        ("rollouts task=Pong-v5 emitter=Ref-DQN-ME", "has only one"),
        ("scaling emitter=ME emitter.env_batch_size=900000", "memory"),
        ("rollouts emitter.env_batch_size=900000", "for the rollouts"),
    ],
)
def test_refusals(command, words, message):
    with pytest.raises(Refusal, match=message):
        command("bench", *words.split())


def test_a_stored_file_is_drawn(command, tmp_path):
    assert command("plot", STORED / "v1" / "bench.json", f"out={tmp_path}", "format=svg") == 0
    assert "predicted" in next(tmp_path.glob("*scaling*")).read_text()
    assert not any("mathdefault" in path.read_text() for path in tmp_path.iterdir())


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda text: text[:200], "not a file that bench"),
        (lambda text: "[]", "not a file that bench"),
        (lambda text: text.replace('"batch": ', '"batch": -'), "batch"),
        (lambda text: json.dumps(json.loads(text) | {"format_version": 99}), "upgrade refqd_mpi"),
    ],
)
def test_a_damaged_file_is_named(command, tmp_path, change, message):
    (path := tmp_path / "b.json").write_text(change((STORED / "v1" / "bench.json").read_text()))
    with pytest.raises(Refusal, match=message) as refusal:
        command("plot", path)
    assert "b.json" in str(refusal.value) and list(tmp_path.iterdir()) == [path]
