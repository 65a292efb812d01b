"""A job that evaluates with uneven times on any ranks, and saves what rank 0 found."""

import sys
import time
from pathlib import Path

import numpy as np

import refqd_mpi
from refqd_mpi.cluster.devices import Devices, cpu_device
from refqd_mpi.cluster.world import World
from refqd_mpi.common import randomness
from refqd_mpi.evaluator.dealing import RESERVE
from refqd_mpi.evaluator.operators import STORED, seeded
from refqd_mpi.evaluator.recipes import Offspring, Operator, OperatorTable
from refqd_mpi.evaluator.rollout import CHUNK_ENDS, Evaluations, Rollout, declare_fields
from refqd_mpi.evaluator.workload import Workload
from refqd_mpi.job.start import start_evaluator

N = 60
GENERATIONS = 6
WANTED = np.array([59, 3, 41, 3, *range(10, 30)])


def _with_companions(parents, recipes, _):
    return parents[:, 0] / 2 + recipes["row"][:, None] + recipes["row"].sum() / 7


OPERATORS = OperatorTable(
    {
        "stored": STORED,
        "noise": seeded(lambda parents, rng: parents[0] + rng.random(3), n_parents=1),
        "grouped": Operator(_with_companions, n_parents=1, costly=True, group_size=3),
    }
)


class Uneven(Rollout):
    """Spends its time by `spend(rows)`. Unless it is separable, a score depends on its chunk."""

    chunk_size, chunks_at_once, transition_dtype = 4, 3, np.dtype(np.float32)
    fields = declare_fields(np.float32, rank=np.int32)

    def __init__(self, rank, spend, is_separable):
        self.is_separable, self._rank, self._spend = is_separable, rank, spend

    def play(self, genotypes, context, transitions, start_keys, rows):
        self._spend(rows)
        n, fitness, steps = len(rows), genotypes.sum(axis=1), rows % 4
        for chunk in () if self.is_separable else np.split(fitness, context[CHUNK_ENDS]):
            chunk += chunk.cumsum() / 100
        episodes = [np.full(k, x) for k, x in zip(steps, fitness, strict=True) if transitions]
        extras = {"rank": np.full(n, self._rank)}
        return Evaluations(fitness, np.zeros((n, 0)), steps, episodes, extras)


def evolve(world, spend, is_uneven, is_separable=True, n_threads=1):
    """Return some generations' results, by name. Every third has a busy rank 0."""
    workload = Workload(genotype_size=3, n_slots=2 * N, operators=OPERATORS, is_uneven=is_uneven)
    devices = Devices([cpu_device() for _ in range(n_threads)], None, None)
    rollout, found = Uneven(world.rank, spend, is_separable), []
    if not (evaluator := start_evaluator(world, workload, rollout, devices)):
        return {}
    for generation in range(GENERATIONS):
        parents = (np.arange(N)[::-1, None] * 7) % N + generation % 2 * N
        groups = [Offspring("noise", parents[:40]), Offspring("grouped", parents[40:])]
        recipes = OPERATORS.recipes(groups, randomness.keys(0, "test", generation, N))
        evaluator.submit(recipes, {}, keep=True, transitions=True, busy=generation % 3 == 1)
        found.append(evaluator.collect())
        accepted = np.flatnonzero(np.arange(N) % 5 != generation % 5)
        evaluator.commit(accepted, accepted + (1 - generation % 2) * N)
    built = evaluator.build(recipes, {})
    evaluator.evaluate(recipes[:2], {})  # The kept children must outlast other batches.
    fetched, store = evaluator.fetch(WANTED), evaluator.genotypes.copy()
    evaluator.close()
    return {
        "fitness": [own.fitness for own in found],
        "transitions": [np.concatenate(own.transitions) for own in found],
        "lengths": [list(map(len, own.transitions)) for own in found],
        "store": store,
        "built": built,
        "fetched": fetched,
        "ranks": [own.extras["rank"] for own in found],
    }


def nap(rows):
    time.sleep(0.001 * len(rows) + 0.02 * np.count_nonzero(rows % 17 == 0))


def burn(seconds):
    end = time.process_time() + seconds
    while time.process_time() < end:
        pass


def held_up(world, tally, ranks, until, width):
    """Score a batch whose calls on some `ranks` end only after so many calls on the others.

    Genotypes of a large `width` reach their ranks in another way than small ones.
    """

    def score(x, rng):
        if world.rank in ranks:
            while not tally.exists() or tally.stat().st_size < until:
                time.sleep(0.01)
            time.sleep(0.05)
        else:
            with tally.open("a") as file:
                file.write(".")
        return x.sum() + rng.random(), [world.rank]

    with refqd_mpi.Evaluator(score, stochastic=True, exit_workers=False) as evaluate:
        if not evaluate.is_root:
            return {}
        scores = evaluate(np.arange(float(width * N)).reshape(N, width))
        return {"fitness": scores.fitness, "ranks": scores.descriptors[:, 0].astype(int)}


def findings(world, folder):
    """Return rank 0's results, as "case/name"."""
    far = world.nodes[1] if world.nodes[1:] else []
    root = [0] if world.nodes[0][1:] else []  # Alone on its node, it alone can hand out its queue.
    factor = 4 if world.rank in far else 1
    cases = {
        "dealt": evolve(world, lambda rows: burn(5e-4 * factor * len(rows)), is_uneven=False),
        "queued": evolve(world, nap, is_uneven=True),
        "threads": evolve(world, nap, is_uneven=True, n_threads=2 + world.rank % 2),
        "chunks": evolve(world, nap, is_uneven=True, is_separable=False),
        # All but rank 0's first take.
        "root held": held_up(world, folder / "a", root, N - N // world.size // RESERVE, 2),
        "node held": held_up(world, folder / "b", far, N // 2, 3000),
    }
    return {f"{case}/{name}": np.array(x) for case in cases for name, x in cases[case].items()}


if __name__ == "__main__":
    world, folder = World(), Path(sys.argv[1])
    try:
        if found := findings(world, folder):
            np.savez(folder / "found.npz", **found)
        world.leave()
    except Exception as error:
        world.watch.fail(error)
