"""The learner's team, of ranks and of threads."""

import json
import random
import signal
import threading
import time

import jax
import numpy as np
import pytest

from refqd_mpi.cluster.rank_team import Sizing
from refqd_mpi.cluster.thread_team import ThreadTeam
from refqd_mpi.common.team import Team
from tests.support.jobs import (
    TWO_NODES,
    assert_same_run,
    count_rows,
    finish,
    ranks_of,
    replace,
    run_job,
    small,
    started,
    wait_until,
)
from tests.support.teams import KINDS, digest_of_training, learner_of


@pytest.fixture(scope="module")
def alone():
    return {kind: digest_of_training(*learner_of(kind), Team()) for kind in KINDS}


@pytest.mark.slow
def test_teams_of_any_ranks_get_the_bits_of_one(alone):
    teams = [[0, 1], [0, 3, 7], [0, 1, 2, 3, 4], list(range(8))]
    job = run_job(json.dumps(teams), ranks=8, program=("-m", "tests.support.teams"), forked=True)
    assert json.loads(job.stdout) == {kind: [alone[kind]] * len(teams) for kind in KINDS}


@pytest.mark.parametrize("kind", KINDS)
def test_teams_of_threads_get_the_bits_of_one(alone, kind, monkeypatch):
    learner, heads = learner_of(kind)
    phase, threads = learner.training.phase, set()
    monkeypatch.setattr(learner.training, "speedups", lambda _: {n: n for n in range(1, 9)})
    monkeypatch.setattr(
        learner.training, "phase", lambda *a: threads.add(threading.get_ident()) or phase(*a)
    )
    for size in (2, 4):
        threads.clear()
        team = ThreadTeam(jax.devices() * (size - 1))
        assert digest_of_training(learner, heads, team) == alone[kind]
        assert len(threads) == size
        team.close()


@pytest.mark.parametrize("culprit", [0, 1, 2])
def test_a_threads_error_is_raised_and_leaves_none_waiting(culprit):
    class Relay:
        def speedups(self, variant):
            return {1: 1, 3: 3}

        def phase(self, member, *_):
            value = 1
            for who in (0, 1, 2, 0):
                found = member.run(who, lambda x, who=who: np.array([1 // (who != culprit)]), value)
                value = member.share("value", who, found)

    team = ThreadTeam(jax.devices() * 2)
    with pytest.raises(ZeroDivisionError):
        team.train(Relay(), (0, 0, 0), None, None)
    team.close()


def test_beside_the_players_a_team_has_the_size_that_ends_both_soonest():
    speedups, sizing = {1: 1, 2: 1.6, 3: 2}, Sizing(most=8, is_fixed=False)
    sizing.record(speedups, size=3, seconds=2, work=5)  # So one rank would take 4 s.
    assert sizing.in_turn(speedups) == 3
    assert sizing.meanwhile(speedups, playing=8, n_ranks=8) == (3, 2)
    assert sizing.meanwhile(speedups, playing=16, n_ranks=8) == (2, 2.5)  # 2.63 s, not 2.75 s.
    assert sizing.meanwhile(speedups, playing=40, n_ranks=8) == (1, 4)


@pytest.mark.parametrize("is_fixed", [False, True])
def test_a_team_that_is_slower_than_one_rank_rests_and_tries_again(is_fixed):
    speedups, sizing, sizes = {1: 1, 2: 1.6}, Sizing(2, is_fixed), []
    for _ in range(24):
        sizes.append(sizing.in_turn(speedups))
        sizing.record(speedups, sizes[-1], seconds=3, work=2)
    assert sizes == ([2] * 24 if is_fixed else [2, 2, *[1] * 20, 2, 2])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("emitter", "task", "overlap"),
    [("Ref-PGA-ME", "toy", True), ("DCRL-ME", "toy", False), ("Ref-DQN-ME", "toy-v5", False)],
)
def test_a_run_with_a_team_on_one_of_two_nodes_equals_one_ranks(
    train, one_core, tmp_path, emitter, task, overlap
):
    words = [*small(emitter, task), f"overlap={overlap}", "generations=4"]
    train(*words, f"out={tmp_path / 'one'}")
    words += ["learner_ranks=2", f"out={tmp_path / 'team'}"]
    job = run_job(*words, ranks=3, env=TWO_NODES, forked=True)
    assert "learner on 2 ranks" in job.stdout
    assert_same_run(tmp_path / "one", tmp_path / "team")


@pytest.mark.slow
def test_kills_while_the_team_trains_end_the_job_and_it_resumes_exactly(train, one_core, tmp_path):
    # Nearly all of such a generation is training.
    words = replace(small("Ref-PGA-ME"), "emitter.num_critic_training_steps=1500")
    words, chance, folder = (
        [*words, "checkpoint_generations=1"],
        random.Random(0),
        tmp_path / "team",
    )
    for ranks, victim, sent in [
        (3, 2, signal.SIGKILL),
        (2, 0, signal.SIGKILL),
        (3, 1, signal.SIGSTOP),
    ]:
        before = count_rows(folder)
        options = (f"learner_ranks={ranks}", "generations=1000", f"out={folder}")
        patience = ["timeout=8"] * (sent == signal.SIGSTOP)
        with started(*words, *options, *patience, ranks=ranks) as job:
            wait_until(lambda before=before: count_rows(folder) >= before + 2)
            time.sleep(chance.uniform(0.02, 0.2))
            ranks_of(job)[victim].send_signal(sent)
            ended = finish(job, timeout=90)
        assert ended.returncode != 0
        assert sent != signal.SIGSTOP or "rank 1" in ended.stderr
    end = f"generations={count_rows(folder) + 1}"
    for out in (folder, tmp_path / "one"):
        assert train(*words, end, f"out={out}") == 0
    assert_same_run(tmp_path / "one", folder)
