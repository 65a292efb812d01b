"""The leaderboard. Most tests replace the CPU's clock by one that counts episodes."""

import csv
import dataclasses
import gc
import shutil

import pytest

from refqd_mpi.analysis.names import Names
from refqd_mpi.analysis.study import Study
from refqd_mpi.cli import leaderboard
from refqd_mpi.cluster.signals import StopSignals
from refqd_mpi.common.errors import Exit, Refusal
from refqd_mpi.config.catalog import Catalog
from refqd_mpi.leaderboard import timed
from refqd_mpi.leaderboard.candidates import read_candidates
from refqd_mpi.leaderboard.figure import draw
from refqd_mpi.leaderboard.methods import pairings_of
from refqd_mpi.leaderboard.rows import read_rows, select
from refqd_mpi.leaderboard.settings import read_request
from refqd_mpi.leaderboard.tables import summary
from refqd_mpi.rollout.function import FunctionRollout
from refqd_mpi.rollout.simd_rollout import SimdRollout
from refqd_mpi.run.lock import WriterLock
from tests.support.jobs import column, replace, run_job, snapshot

pytestmark = [pytest.mark.hasty, pytest.mark.usefixtures("one_core")]

CELLS = ["framework.grid_shape=[5,6]"]
TOY = ["task=toy", *CELLS, "layers=[8,8]", "episodes=3", "points=2", "emitter.env_batch_size=23"]
OWN = ["task=noisy:task", "emitter=ME", "tuning=false", "cpu_time=400", "points=2", *CELLS]
NOISY = """
import numpy as np
import refqd_mpi

def score(x):
    return 9 - x @ x + np.random.normal(), x[:2]

task = refqd_mpi.FunctionTask(
    function=score, size=3, bounds=(-1, 1), descriptor_bounds=[(-1, 1)] * 2
)
"""
CANDIDATES = """
ME: [emitter.iso_sigma=0 emitter.line_sigma=0, emitter.iso_sigma=0.2]
Ref-PGA-ME:
  - &small emitter.critic_net.mlp_hidden_layer_sizes=[16] emitter.num_critic_training_steps=7
    emitter.num_pg_training_steps=4 emitter.batch_size=8 emitter.replay_buffer_size=701
    emitter.num_decision_updating_representation=3 emitter.reeval_factor=3
    emitter.representation_learning_rate=0.03
  - *small
"""


class Clock:
    """Each episode takes a second, whoever plays it and why. At `kill_at` the process dies."""

    def __init__(self, monkeypatch):
        self.now, self.kill_at = 0, None
        monkeypatch.setattr(timed, "cpu_seconds", lambda: self.now)
        for rollout in (SimdRollout, FunctionRollout):
            monkeypatch.setattr(rollout, "play", self._ticking(rollout.play))

    def _ticking(self, play):
        def ticking(rollout, genotypes, *others):
            self.now += len(genotypes)
            if self.kill_at and self.now > self.kill_at:
                self.kill_at = None
                raise KeyboardInterrupt
            return play(rollout, genotypes, *others)

        return ticking


@pytest.fixture
def clock(monkeypatch):
    return Clock(monkeypatch)


@pytest.fixture
def board(command, clock, write, monkeypatch):
    """The command, in a folder of its own and without the time that figures and garbage take."""
    monkeypatch.setattr(StopSignals, "install", lambda _: None)
    monkeypatch.setattr(leaderboard, "draw", lambda *_: None)
    monkeypatch.setattr(gc, "collect", lambda: 0)
    write("noisy", NOISY)
    return lambda *words: command("leaderboard", *words)


def rows_in(folder, **values):
    return select(read_rows(folder / "leaderboard.csv"), **values)


@pytest.mark.parametrize("emitter", ["Ref-PGA-ME", "Extract-ME"])
def test_a_point_is_what_reeval_finds_after_the_last_generation_within_it(
    emitter, board, command, train, tmp_path
):
    (tmp_path / "one.yaml").write_text(CANDIDATES.replace("  - *small", "").split("\n", 2)[2])
    board(*TOY, f"emitter={emitter}", "seed=4", "cpu_time=330", "candidates=one.yaml", "out=.")
    run, (half, whole) = tmp_path / "runs/toy" / emitter / "4", rows_in(tmp_path)
    assert not list(run.rglob("*.npz"))
    assert (half["cpu_time"], whole["cpu_time"]) == (165, 330)

    for point, length in ((whole, []), (half, [f"generations={half['generation']}"])):
        again = tmp_path / f"again-{point['generation']}"
        train(f"config={run / 'cfg.yaml'}", f"out={again}", *length)
        command("reeval", again, "episodes=3")
        (trials,) = Study.read(again / "study-archive-3.npz").trials
        assert point["qd_score"] == trials.corrected()["qd_score"] != trials.raw()["qd_score"]
        assert point["raw_qd_score"] == trials.raw()["qd_score"]
        # Neither the rehearsal, a measurement nor the earlier correction was charged.
        assert point["cpu_used"] == point["evaluations"] <= point["cpu_time"]
    if emitter == "Ref-PGA-ME":  # Its refreshes were.
        assert whole["evaluations"] > 23 * (whole["generation"] + 1)


def test_a_generation_that_overshoots_counts_for_nothing(board, tmp_path, capsys):
    board(*replace(OWN, "cpu_time=399", "points=4"), "seed=1", "out=.")
    found = [(row["generation"], row["evaluations"]) for row in rows_in(tmp_path)]
    assert found == [(None, 0), (None, 0), (0, 100), (2, 300)]
    assert [row["qd_score"] > 0 for row in rows_in(tmp_path)] == [False, False, True, True]
    assert column(tmp_path / "runs/noisy:task/ME/1", "n_iters").tolist() == [0, 1, 2]
    assert "had not ended generation 0 at 99.75 s" in capsys.readouterr().out


def test_tuning_comes_first_and_its_best_is_used_seed_by_seed(board, tmp_path, capsys):
    (tmp_path / "two.yaml").write_text(CANDIDATES)
    words = replace(OWN, "tuning=true", "emitter=ME,PGA-ME,DNS", "emitter.env_batch_size=10")
    board(*words, "seed=1,2", "candidates=two.yaml", "tuning_time=200", "out=.")
    printed = capsys.readouterr().out
    started = [line.partition(": running")[0] for line in printed.split("\n") if "running" in line]
    assert [name.replace(" on noisy:task,", "") for name in started] == [
        *("ME tuning candidate 1", "ME tuning candidate 2"),
        *("ME seed 1", "DNS seed 1", "ME seed 2", "DNS seed 2"),
    ]
    still, moving = rows_in(tmp_path, stage="tuning")
    assert (still["seed"], still["evaluations"], moving["evaluations"]) == (0, 200, 200)
    assert moving["qd_score"] > still["qd_score"]
    assert {row["candidate"] for row in rows_in(tmp_path, stage="board", emitter="ME")} == {2}
    assert "iso_sigma: 0.2\n" in (tmp_path / "runs/noisy:task/ME/2/cfg.yaml").read_text()
    assert "skipped: PGA-ME on noisy:task: emitter=PGA-ME has no learner" in printed
    assert "not tuned: DNS" in printed


def test_a_candidate_that_ends_no_generation_loses_to_negative_scores(
    board, write, tmp_path, capsys
):
    write("noisy", NOISY.replace("9 -", "-9 -"))
    (tmp_path / "two.yaml").write_text("ME: [emitter.env_batch_size=201, defaults]")
    words = replace(OWN, "tuning=true", "emitter=ME,DNS")
    board(*words, "seed=1", "candidates=two.yaml", "tuning_time=200", "out=.")
    assert rows_in(tmp_path, stage="board", emitter="ME")[0]["candidate"] == 2
    printed = capsys.readouterr()
    assert "noisy:task has negative QD scores" in printed.out
    assert "has no candidates for DNS" in printed.err


def test_tuning_does_not_go_on_with_another_commands_settings(board, tmp_path, capsys):
    (tmp_path / "two.yaml").write_text(CANDIDATES)
    words = [*replace(OWN, "tuning=true"), "seed=1", "candidates=two.yaml", "out=."]
    assert board(*words, "max_time=1e-9") == Exit.STOPPED
    assert board(*replace(words, "task=arm", "framework.grid_shape=[2,2]")) == Exit.FAILED
    assert "grid_shape was [5, 6] and is now [2, 2]" in capsys.readouterr().err
    assert len(rows_in(tmp_path, stage="tuning", status="finished")) == 1


def test_a_function_is_the_same_task_for_a_method_that_wants_random_starts(board, tmp_path):
    board(*replace(OWN, "emitter=ME,Extract-ME"), "seed=1", "out=.")
    assert {row["status"] for row in rows_in(tmp_path)} == {"finished"}


def test_stops_kills_and_later_additions_change_no_result(board, clock, tmp_path):
    board(*replace(OWN, "emitter=ME,DNS"), "seed=1,2", "out=whole")
    words = [*OWN, "out=parts", "checkpoint_time=1e-9"]
    for _ in range(2):
        assert board(*words, "seed=1", "max_time=1e-9") == Exit.STOPPED
    assert [row["status"] for row in rows_in(tmp_path / "parts")] == ["missing"]
    clock.kill_at = clock.now + 450  # After the rehearsal, and in the first correction.
    with pytest.raises(KeyboardInterrupt):
        board(*words, "seed=1")
    assert board(*words, "seed=1,2") == Exit.FINISHED
    before = clock.now
    assert board(*words, "seed=1,2") == Exit.FINISHED
    assert clock.now == before
    board(*replace(words, "emitter=DNS"), "seed=1,2")
    assert rows_in(tmp_path / "parts") == rows_in(tmp_path / "whole")


def test_each_kind_of_method_resumes_on_a_task_with_episodes(board, tmp_path):
    words = [*replace(TOY, "emitter.env_batch_size=6"), "tuning=false", "seed=1", "cpu_time=120"]
    for emitter, *own in (["ASCII-ME"], ["MEMES", "emitter.n_pairs=2"], ["sep-CMA-MAE"]):
        whole, parts = (tmp_path / f"{emitter}-{name}" for name in ("whole", "parts"))
        own += [*words, f"emitter={emitter}"]
        board(*own, f"out={whole}")
        assert board(*own, f"out={parts}", "max_time=1e-9") == Exit.STOPPED
        assert board(*own, f"out={parts}") == Exit.FINISHED
        assert rows_in(parts) == rows_in(whole)
        assert all(0 < row["evaluations"] == row["cpu_used"] for row in rows_in(whole))


def test_a_run_that_another_process_holds_is_left_to_it(board, tmp_path, capsys):
    (taken := tmp_path / "runs/noisy:task/ME/1").mkdir(parents=True)
    lock = WriterLock(taken / ".lock")
    assert lock.acquire()
    assert board(*OWN, "seed=1,2", "out=.") == Exit.FINISHED
    lock.release()
    assert "other processes are at 1 run" in capsys.readouterr().out
    board(tmp_path)
    assert "missing: ME on noisy:task, seed 1\n" in capsys.readouterr().out


@pytest.mark.parametrize("fault", ["mutate=lambda *_: 1 / 0", "mutate=0, select=lambda *_: exit()"])
def test_an_emitter_that_fails_costs_the_others_nothing(fault, board, write, tmp_path, capsys):
    write("mine", f"from sys import exit\nimport refqd_mpi\nemitter = refqd_mpi.Emitter({fault})\n")
    assert board(*replace(OWN, "emitter=mine:emitter,ME"), "seed=1", "out=.") == Exit.FAILED
    assert "failed: mine:emitter on noisy:task, seed 1" in capsys.readouterr().err
    assert [row["status"] for row in rows_in(tmp_path)] == ["missing", "finished", "finished"]


def test_results_on_other_terms_are_not_mixed(board, write, tmp_path, monkeypatch, capsys):
    board(*OWN, "seed=1", "out=a")
    before = snapshot(tmp_path / "a")
    for change, message in {
        "cpu_time=500": "cpu_time was 400.0 and is now 500.0",
        "episodes=9": "episodes was 8",
        "emitter.iso_sigma=0.5": "for ME on noisy:task: emitter.iso_sigma was",
        "framework.grid_shape=[6,5]": "framework.grid_shape was",
    }.items():
        with pytest.raises(Refusal, match=message):
            board(*replace(OWN, change), "seed=2", "out=a")
    write("noisy", NOISY.replace("9 -", "8 -"))
    with pytest.raises(Refusal, match="noisy:task"):
        board(*OWN, "seed=2", "out=a")
    assert snapshot(tmp_path / "a") == before

    write("noisy", NOISY)
    elsewhere = dataclasses.replace(leaderboard.survey(), processor="Abacus")
    monkeypatch.setattr(leaderboard, "survey", lambda: elsewhere)
    board(*OWN, "seed=2", "out=a")
    printed = capsys.readouterr()
    assert "this is Abacus" in printed.err
    assert "different processors" in printed.out


@pytest.mark.parametrize(
    ("word", "candidates", "message"),
    [
        ("seed=0,1", "", "the one that methods are tuned on"),
        ("cpu_tim=3", "", "Did you mean cpu_time"),
        ("generations=3", "", "has no setting 'generations'"),
        ("network.mlp_hidden_layer_sizes=[4]", "", "give layers="),
        ("emitter=PGA-ME", "ME: [defaults]", "has no learner"),
        ("seed=1", "ME: defaults", "line 1: a method should have a list"),
        ("seed=1", "ME: [task.size=3]", "only emitter.KEY=VALUE"),
        ("seed=1", "ME: [defaults]\nDNS: [defaults, defaults]", "the same effort"),
        ("seed=1", "ME: [defaults, emitter.sigma=1]", "candidate 2 of ME, on noisy:task: unknown"),
    ],
)
def test_bad_input_is_refused_before_anything_is_written(
    word, candidates, message, board, tmp_path
):
    (tmp_path / "mine.yaml").write_text(candidates)
    with pytest.raises(Refusal, match=message):
        board(*replace(OWN, "tuning=true", word), "candidates=mine.yaml", "out=a")
    assert not (tmp_path / "a").exists()


def test_the_default_methods_have_one_policy_and_three_valid_candidates(catalog):
    request = read_request([], catalog)
    pairings = pairings_of(request, catalog, leaderboard.survey())
    listed = read_candidates(Catalog().folder / "leaderboard.yaml")
    assert [pairing.emitter for pairing in pairings if not pairing.obstacle] == list(listed)
    for pairing in pairings:
        own = pairing.own
        trunk = own.get("network.representation_mlp_hidden_layer_sizes", [])
        assert trunk + own["network.mlp_hidden_layer_sizes"] == [64, 64]
        assert own["network.name"] == f"QDaxBrax-{'Share' if trunk else 'Normal'}"
        assert pairing.common == pairings[0].common
        assert pairing.common["task.random_starts"]
        assert (len(set(pairing.candidates)), pairing.candidates[0]) == (3, "defaults")


def test_the_table_and_the_figure_show_the_files_medians(board, tmp_path):
    board(*replace(OWN, "emitter=ME,DNS"), "out=a")
    scores = {"ME": [10, 40, 20], "DNS": [25, 90, 5]}
    rows = rows_in(tmp_path / "a")
    for row in rows:
        row["qd_score"] = scores[row["emitter"]][row["seed"] - 1] * row["cpu_time"] / 400
    shutil.rmtree(tmp_path / "a")
    with open(tmp_path / "edited.csv", "w", newline="") as file:
        writer = csv.DictWriter(file, rows[0])
        writer.writeheader()
        writer.writerows(rows)
    rows = read_rows(tmp_path / "edited.csv")

    first, second = (line.split() for line in summary(rows).splitlines()[2:4])
    assert first[1:7] == ["DNS", "3", "25", "5", "90", "+25.0%"]
    assert second[1:6] == ["ME", "3", "20", "10", "40"]
    by_time, by_evaluations = draw(rows, Names({}), None).axes
    assert by_time.lines[0].get_xydata().tolist() == [[200, 10], [400, 20]]
    assert by_evaluations.lines[1].get_xydata().tolist() == [[256, 25]]

    (tmp_path / "edited.csv").write_text("a,b\n1,2\n")
    with pytest.raises(Refusal, match="is no leaderboard: it has no column 'stage'"):
        board("edited.csv")


def test_a_file_that_would_mislead_is_refused(board, tmp_path):
    board(*OWN, "seed=1", "out=cpu=1")
    board("./cpu=1")
    titles, half, whole = (tmp_path / "cpu=1/leaderboard.csv").read_text().splitlines()
    for added, message in {
        whole: "seed 1 should have one row for each cpu_time of 200, 400",
        half.replace(",ME,", ",DNS,"): "DNS on noisy:task, seed 1 should have one row",
        whole.replace("finished", "done"): "line 4 has 'done' as its status",
        whole.replace(",400.0,", ",nan,"): "line 4 has 'nan' as its cpu_time",
        whole.replace(",400.0,", ",,"): "line 4 has '' as its cpu_time",
    }.items():
        (tmp_path / "joined.csv").write_text("\n".join([titles, half, whole, added, ",,"]))
        with pytest.raises(Refusal, match=message):
            board("joined.csv")

    text = "\r\n".join([titles, half, whole]).replace(",", ";").replace(".", ",")
    (tmp_path / "saved.csv").write_text(text, encoding="utf-8-sig")
    with pytest.raises(Refusal, match="has semicolons between its columns; save it with commas"):
        board("saved.csv")


@pytest.mark.slow
def test_the_processes_of_mpirun_share_out_the_runs(tmp_path):
    (tmp_path / "noisy.py").write_text(NOISY)
    (tmp_path / "two.yaml").write_text(CANDIDATES)
    words = [*replace(OWN, "cpu_time=0.2", "tuning=true"), "candidates=two.yaml", "out=."]
    printed = run_job("leaderboard", *words, ranks=2, cwd=tmp_path, forked=True).stdout
    assert printed.count(": running") == 2 + 3
    assert {row["status"] for row in rows_in(tmp_path)} == {"finished"}
    assert (tmp_path / "leaderboard.png").read_bytes().startswith(b"\x89PNG")
