"""Uses the Evaluator as users would, under any number of ranks. Rank 0 saves what it got."""

import functools
import sys
from typing import NamedTuple
from unittest import mock

import jax
import numpy as np
import pytest
from mpi4py import MPI

import refqd_mpi


class Parts(NamedTuple):
    scale: np.ndarray
    rest: dict


def qdax_archive(scoring_function):
    from qdax.core.containers.mapelites_repertoire import compute_euclidean_centroids
    from qdax.core.emitters.mutation_operators import isoline_variation
    from qdax.core.emitters.standard_emitters import MixingEmitter
    from qdax.core.map_elites import MAPElites

    vary = functools.partial(isoline_variation, iso_sigma=0.05, line_sigma=0.1, minval=0, maxval=1)
    search = MAPElites(scoring_function, MixingEmitter(None, vary, 1.0, 37), lambda _: {})
    key, cells = jax.random.key(3), compute_euclidean_centroids((9, 9), 0, 1)
    repertoire, state, _ = jax.jit(search.init)(jax.random.uniform(key, (37, 6)), cells, key)
    (repertoire, *_), _ = jax.lax.scan(search.scan_update, (repertoire, state, key), length=20)
    return np.hstack([repertoire.genotypes, repertoire.fitnesses, repertoire.descriptors])


def ribs_archive(evaluate):
    from numpy_groupies import aggregate_np
    from ribs.archives import GridArchive
    from ribs.emitters import IsoLineEmitter
    from ribs.schedulers import Scheduler

    archive = GridArchive(solution_dim=6, dims=[9, 9], ranges=[(-1, 1)] * 2, seed=1)
    emitter = IsoLineEmitter(archive, x0=np.zeros(6), iso_sigma=0.2, batch_size=37, seed=2)
    scheduler = Scheduler(archive, [emitter])
    with mock.patch("ribs.archives._grid_archive.aggregate", aggregate_np):  # Numba starts slowly.
        for _ in range(20):
            scheduler.tell(*evaluate(scheduler.ask())[:2])
    return np.column_stack(archive.data(["solution", "objective", "measures"], "tuple"))


def sphere(x):
    return -np.square(x).sum(axis=-1), x[..., :2]


def fails_above_30(x):
    return 1 / 0 if x[0] > 30 else (x[0], np.zeros(1 + (x[0] < 0)))


def serving(subject, **options):
    """Yield the Evaluator on rank 0, and nothing elsewhere."""
    with refqd_mpi.Evaluator(subject, exit_workers=False, **options) as evaluate:
        if evaluate.is_root:
            yield evaluate


def main(path):
    from qdax.tasks.standard_functions import rastrigin

    world, found = MPI.COMM_WORLD, {}
    mail = world.isend("the user's own", 0, tag=1)
    for evaluate in serving(rastrigin, jit=True):
        found["qdax"] = qdax_archive(evaluate.scoring_function)
    for evaluate in serving(sphere):
        found["ribs"] = ribs_archive(evaluate)
    for evaluate in serving(
        lambda p, rng: (p.scale * p.rest["n"].sum(), [rng.random()], 7), stochastic=True
    ):
        tree = Parts(np.arange(40) / 3, {"n": np.ones((40, 2, 3), np.int8)})
        found["tree"] = np.column_stack(evaluate(tree, seed=5))
    for evaluate in serving(fails_above_30, chunk_size=1):
        for bad in range(3):  # On each rank in turn.
            with pytest.raises(RuntimeError, match=r"(?s)rank \d on .*ZeroDivisionError"):
                evaluate(40 * np.eye(3)[:, [bad]])
        with pytest.raises(RuntimeError, match=r"longer than|differ in length"):
            evaluate(np.array([[1], [-1]]))
        found["after errors"] = evaluate(np.arange(9.0)[:, None]).fitness
    with pytest.raises(ValueError, match="Did you mean arm"):
        refqd_mpi.Evaluator("armm")
    apart = world.Split(min(world.rank, 1))
    for evaluate in serving(sphere, batched=True, comm=apart):
        assert evaluate(np.ones((50, 3))).fitness.tolist() == [-3] * 50
    if world.rank == 0:
        assert {world.recv(source=rank) for rank in range(world.size)} == {"the user's own"}
        np.savez(path, **found)
    mail.wait()


if __name__ == "__main__":
    main(sys.argv[1])
