"""Users' emitters with state, and their mixtures. The contract suite covers ranks and resumes."""

import importlib
import re

import numpy as np
import pytest

import refqd_mpi
from refqd_mpi.common.errors import Refusal
from refqd_mpi.config.mixture import apportion
from refqd_mpi.job.trial import try_out
from tests.support.jobs import arrays, assert_same_run, column, configure, count_rows, rows
from tests.support.manual import examples

SOURCE = "\n".join(examples("own-emitter"))
TASK = """
def score(x):
    return -np.inf if x[3] > 0.9 else 1 - float(np.square(x - 0.5).sum()), x[:2]

task = refqd_mpi.FunctionTask(function=score, size=4, descriptor_bounds=[(0, 1)] * 2)
"""
WORDS = ["task=mine:task", "framework.grid_shape=[5,5]", "emitter.env_batch_size=20"]
SPY = """
SEEN = {}

def listing(state, elites, n, rng):
    genotypes = rng.uniform(-0.2, 1.2, (n, 4))
    return {"turn": state["turn"] + 1, "asked": genotypes, "elites": table(elites)}, genotypes

def seeding(state, elites, n, rng):
    state, genotypes = listing(state, elites, n, rng)
    parents = rng.integers(len(elites), size=(n, 2))
    state["asked"] = genotypes + np.diff(elites[parents].genotypes, axis=1)[:, 0]
    return state, parents, genotypes

def table(some):
    return np.column_stack([some.fitnesses, some.descriptors, some.genotypes])

def spying(state, children, elites, rng):
    SEEN[state["turn"], len(children)] = (
        state, table(children), children.status, children.improvement, table(elites)
    )
    return state

same = dict(init=lambda genotype, n, rng: {"turn": 0}, tell=spying, columns=["turn"])
weights = refqd_mpi.StatefulEmitter(ask=listing, **same)
shift = lambda parents, genotypes, i, rng: genotypes[i] + (parents[1] - parents[0])
seeds = refqd_mpi.StatefulEmitter(ask=seeding, mutate=shift, **same)
spied = refqd_mpi.Mixture(a=(weights, 0.3), me=("ME", 0.2), b=(seeds, 0.5))
"""
OLD_UPDATE = 'state["restarts"] += 1\n    return state'
HIDDEN = {
    "a counter of asks": ("0, 0.05, (n", "0, 0.05 / next(COUNT), (n"),
    "a global that tell changes": (
        "def update(state, children, elites, rng):",
        "def update(state, children, elites, rng):\n    SCALE[0] *= 0.9",
    ),
    "a counter of tells": (OLD_UPDATE, OLD_UPDATE + ' | {"turn": next(COUNT)}'),
    "a generator of its own": ("rng.normal(0, arrays", "OWN.normal(0, arrays"),
}
SUBTLE = {
    "init leaves a global": (
        'return {"mean": genotype,',
        'SCALE[0] = 2\n    return {"mean": genotype,',
        "after a resume, the same seed gave other children",
    ),
    "only a restart changes a global": (
        'state["restarts"] += 1',
        'state["restarts"] += 1\n        SCALE[0] = 1 + state["restarts"]',
        "after a resume, the same seed gave other children",
    ),
    "mutate reads what ask left": (
        'state["tried"] = state',
        'SCALE[0] = 2\n    state["tried"] = state',
        "mutate gave other children",
    ),
    "it draws as it is imported": (
        "SCALE = [1]",
        "SCALE = [np.random.default_rng().random()]",
        "in another process",
    ),
}
GLOBALS = "import itertools, numpy as np\nCOUNT, OWN = itertools.count(1), np.random.default_rng(0)"
SCALED = f"{GLOBALS}\nSCALE = [1]\n" + SOURCE.replace("+ rng.normal(", "+ SCALE[0] * rng.normal(")


@pytest.fixture
def define(write):
    def define(old="", new="", source=SOURCE):
        assert old in source
        write("mine", (source.replace(old, new) if old else source) + TASK)

    return define


def verdict(catalog, name):
    return list(try_out(configure(catalog, *WORDS, f"emitter=mine:{name}")[0]))[-1]


def test_the_manuals_emitters_learn_resume_and_are_shown(define, train, command, catalog):
    define()
    for name in ("strategy", "adaptive", "mixed"):
        assert verdict(catalog, name)[:2] == ("ok", "emitter")
        for out, generations in (("whole", 30), ("resumed", 9), ("resumed", 30)):
            train(*WORDS, f"emitter=mine:{name}", f"generations={generations}", f"out={out}/{name}")
        assert_same_run(f"whole/{name}", f"resumed/{name}")
        score = column(f"whole/{name}", "qd_score")
        assert score[-1] > 1.3 * score[0]
    assert column("whole/strategy", "emitter/restarts")[-1] > 0
    assert [rows("whole/adaptive")[0][f"emitter/{x}"] for x in ("sigma", "added")] == ["0.1", ""]
    assert len(set(column("whole/mixed", "emitter/noise/sigma"))) == 31
    assert command("reeval", "whole/mixed", "episodes=1") == command("report", "whole") == 0
    assert refqd_mpi.load("whole/mixed").metrics["emitter/es/restarts"].shape == (31,)


def test_each_part_is_told_the_truth_about_its_own_children(define, train):
    define(source=SOURCE + SPY)
    train(*WORDS, "emitter=mine:spied", "generations=6", "out=run")
    mine, statuses = importlib.import_module("mine"), set()
    assert set(mine.SEEN) == {(turn, n) for turn in range(1, 7) for n in (6, 10)}
    assert column("run", "emitter/b/turn").tolist() == list(range(7))

    def cell(row):
        return tuple(np.minimum(5 * row[1:3], 4).astype(int))

    for (turn, n), (state, children, status, improvement, elites) in mine.SEEN.items():
        np.testing.assert_array_equal(children[:, 3:], np.float32(state["asked"]).clip(0, 1))
        for row in (*children, *elites):
            assert row[0] == mine.score(np.float32(row[3:]))[0]
        before = {cell(row): row[0] for row in state["elites"]}
        for row, its_status, gain in zip(children, status, improvement, strict=True):
            failed = row[0] == -np.inf
            assert gain == (-np.inf if failed else row[0] - before.get(cell(row), 0))
            assert its_status == (0 if failed else gain > 0 if cell(row) in before else 2)
            statuses.add("failed" if failed else its_status)
        if turn < 6:
            np.testing.assert_array_equal(elites, mine.SEEN[turn + 1, n][0]["elites"])
    result = arrays("run/archive.npz")
    filled = result["fitnesses"] > -np.inf
    np.testing.assert_array_equal(mine.SEEN[6, 6][-1][:, 3:], result["genotypes"][filled])
    assert statuses == {0, 1, 2, "failed"}


@pytest.mark.parametrize("fault", HIDDEN)
def test_a_run_and_doctor_refuse_hidden_state(define, train, catalog, fault):
    source = SCALED.replace("SCALE[0] * rng.normal(0, arrays", "rng.normal(0, arrays")
    define(*HIDDEN[fault], source)
    with pytest.raises(Refusal, match=r"the part \w+ of mine:mixed: .* draw only from rng"):
        train(*WORDS, "emitter=mine:mixed", "generations=5", "out=run")
    assert count_rows("run") <= 3 and verdict(catalog, "mixed").verdict == "FAIL"


@pytest.mark.parametrize("fault", SUBTLE)
def test_doctor_finds_state_that_only_another_process_would_lack(define, catalog, fault):
    old, new, message = SUBTLE[fault]
    define(source=SCALED)
    name = "adaptive" if "mutate" in fault else "strategy"
    assert verdict(catalog, name).verdict == "ok"
    define(old, new, SCALED)
    module, found = importlib.import_module("mine"), verdict(catalog, name)
    assert found.verdict == "FAIL" and message in found.text
    assert importlib.import_module("mine") is module


def test_doctor_says_when_it_cannot_import_a_module_anew(define, catalog, monkeypatch):
    monkeypatch.setenv("ONCE", "1")
    define(source=f"import os; del os.environ['ONCE']\n{SOURCE}")
    found = verdict(catalog, "strategy")
    assert found.verdict == "note" and "imported twice" in found.text


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("start(genotype, n, rng)", "start(genotype)", "init should be a function of (genotype,"),
        ('["restarts"])', '"restarts")', "columns should be a list of Python names"),
        ('["restarts"])', '["restart"])', "has the column restart, so the states"),
        ('["restarts"])', '["mean"])', "column mean should be a number; got float32 of shape (4,)"),
        ('"restarts": 0}', '"restarts": 0, "rng": rng}', "in init: state['rng'] is of type Gen"),
        ('return state, state["mean"]', 'return state["mean"]', "return (state, genotypes)"),
        ("(n, len(", "(n + 1, len(", "of shape (4, 4); got float64 of shape (5, 4)"),
        (OLD_UPDATE, "pass", "in tell: it was given a state of type dict, and returned one of"),
        (OLD_UPDATE, OLD_UPDATE + ", {}", "returned one of type tuple"),
        (', {"sigmas": state["tried"]}', "", "return (state, parents, arrays)"),
        ("size=(n, 1))", "size=n)", "integers of shape (4, 1) or (4, 2); got int64 of shape (4,)"),
        ("size=(n, 1))", "size=(n, 1)) + 99", "it chose the parent"),
        ('"sigmas": state["tried"]', '"sigmas": {1}', "arrays['sigmas'] is of type set"),
        ("(greedy, 1)", "greedy", "crossover should be given as name=(emitter, share)"),
        ("(greedy, 1)", "(mutate, 1)", "and is of type function"),
        ("(greedy, 1)", "(greedy, 0)", "the share of crossover should be a number above 0"),
        ("(greedy, 1)", "(greedy, 1e-3)", "leaves no child for the part crossover"),
        ("(greedy, 1)", "('mine:greedy', 1)", "give the emitter itself"),
        ("(greedy, 1)", "('PGA-MEE', 1)", "Did you mean PGA-ME?"),
        ("(greedy, 1)", "('PGA-ME', 1)", "emitter=PGA-ME has no learner for task=mine:task"),
        ("(greedy, 1)", "('Ref-PGA-ME', 1)", "crossover of mine:mixed: Ref-PGA-ME cannot be mixed"),
        ("(greedy, 1)", "('DNS', 1)", "DNS cannot be mixed: it has an archive of its own"),
        ("(greedy, 1)", "('sep-CMA-MAE', 1)", "sep-CMA-MAE cannot be mixed: it has an archive"),
        ("(greedy, 1)", "('Extract-ME', 1)", "Extract-ME cannot be mixed: it has an archive"),
        ("(greedy, 1)", "('MOME', 1)", "MOME cannot be mixed: it has an archive"),
        ("iso_sigma=0.01", "iso_sgima=0.01", "Did you mean emitter.iso_sigma?"),
        ("iso_sigma=0.01", "iso_sigma=-1", "line of mine:mixed: emitter.iso_sigma should be"),
        ("iso_sigma=0.01", "repertoire_kwargs={'depth': 2}", "belongs to the whole mixture"),
    ],
)
def test_a_mistake_gets_one_message_by_generation_1(define, train, old, new, message):
    define(old, new)
    with pytest.raises(Refusal, match=re.escape(message)):
        train(*WORDS, "emitter=mine:mixed", "generations=1", "out=run")


def test_a_presets_settings_apply_and_two_learners_are_refused(define, train, catalog):
    still = "refqd_mpi.Preset('me', iso_sigma=np.float32(0), line_sigma=0)"
    two = "refqd_mpi.Mixture(a=('PGA-ME', 1), b=('PGA-ME', 1))"
    define(source=f"{SOURCE}\nstill = refqd_mpi.Mixture(a=({still}, 1))\ntwo = {two}\n")
    train(*WORDS, "emitter=mine:still", "generations=3", "out=run")
    assert len(set(column("run", "qd_score"))) == 1
    assert verdict(catalog, "still").verdict == "ok"
    with pytest.raises(Refusal, match="a learner in each of its parts a and b"):
        configure(catalog, "task=toy", "emitter=mine:two")


def test_an_edit_ends_a_run_and_force_cannot_change_its_columns(define, train):
    words = [*WORDS, "emitter=mine:strategy", "out=run"]
    define()
    train(*words, "generations=2")
    define(', columns=["restarts"]', "")
    with pytest.raises(Refusal, match="mine:strategy was edited"):
        train(*words, "generations=4")
    with pytest.raises(Refusal, match="had other columns"):
        train(*words, "generations=4", "resume=force-allow")
    define("0, 0.05, (n", "0, 0.04, (n")
    train(*words, "generations=4", "resume=force-allow")
    assert count_rows("run") == 5


@pytest.mark.parametrize(
    ("shares", "total", "sizes"),
    [
        ([1, 1, 1], 100, [34, 33, 33]),
        ([0.1, 0.2, 0.7], 10, [1, 2, 7]),
        ([0.29, 0.71], 100, [29, 71]),
        ([6, 6, 2], 10, [4, 4, 2]),
    ],
)
def test_the_batch_is_split_by_largest_remainders(shares, total, sizes):
    assert list(apportion(dict(enumerate(shares)), total).values()) == sizes
