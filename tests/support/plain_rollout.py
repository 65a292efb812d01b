"""A rollout that knows no task, and a job that evaluates with it on any number of ranks."""

import sys
from unittest import mock

import jax
import numpy as np

from refqd_mpi.cluster.devices import Devices
from refqd_mpi.cluster.world import World
from refqd_mpi.evaluator import gathering
from refqd_mpi.evaluator.operators import from_table
from refqd_mpi.evaluator.recipes import Offspring, OperatorTable
from refqd_mpi.evaluator.rollout import Evaluations, Rollout, declare_fields
from refqd_mpi.evaluator.workload import Workload
from refqd_mpi.job.start import start_evaluator

FIELDS = declare_fields((np.float32, (2,)), 1, third=np.float64, tag=(np.int64, (2,)))
OPERATORS = OperatorTable({"row": from_table("table")})
N = 11


class Arithmetic(Rollout):
    """Genotype (i, 2i) takes i % 3 steps, and fails in one objective if i is 4."""

    chunk_size, chunks_at_once, fields, transition_dtype = 2, 1, None, np.dtype(np.int16)

    def __init__(self, fields):
        self.fields = fields

    def play(self, genotypes, context, transitions, start_keys, rows):
        numbers = genotypes[:, 0].astype(np.int64)
        fitness, steps = genotypes.copy(), (numbers % 3).astype(np.int32)
        fitness[numbers == 4, 1] = np.nan
        descriptors = np.tile(-genotypes[:, :1], int(context["descriptor_size"]))
        episodes = [np.full(i % 3 * (i != 4), i, np.int16) for i in numbers if transitions]
        extras = {"third": numbers / 3, "tag": np.stack([2**60 + numbers, rows], axis=1)}
        return Evaluations(fitness, descriptors, steps, episodes, extras)


def start(world, fields):
    workload = Workload(genotype_size=2, n_slots=1, operators=OPERATORS, survives_errors=True)
    devices = Devices(jax.devices()[:1], None, None)
    return start_evaluator(world, workload, Arithmetic(fields), devices)


def evaluate(evaluator, descriptor_size=1, **options):
    recipes = OPERATORS.recipes([Offspring.without_parents("row", N)], np.zeros((N, 2), np.uint32))
    table = np.outer(np.arange(N), [1, 2])
    context = {"table": table, "descriptor_size": np.array(descriptor_size)}
    return evaluator.evaluate(recipes, context, **options)


class Counting:
    """Stands for a communicator, and notes the name of each call."""

    def __init__(self, comm):
        self.calls, self._comm = [], comm

    def __getattr__(self, name):
        self.calls.append(name)
        return getattr(self._comm, name)


def findings(world):
    """Return rank 0's results by case, each with the MPI calls that brought data to it."""
    comm, found = world._comm, {}
    world._comm = counting = Counting(comm)

    def note(case, evaluator, **options):
        counting.calls.clear()
        result = evaluate(evaluator, **options)
        found.update({f"{case}/{name}": rows for name, rows in result.columns.items()})
        calls = [name for name in counting.calls if name not in ("size", "Ibarrier", "Ibcast")]
        found[f"{case}/calls"], found["ranks"] = np.array(calls, str), np.array(world.size)
        return result

    try:
        if evaluator := start(world, FIELDS):
            note("declared", evaluator)
            note("busy", evaluator, busy=True)
            episodes = note("transitions", evaluator, transitions=True).transitions
            found["episodes"] = np.array(repr([rows.tolist() for rows in episodes]))
            evaluator.close()
        with mock.patch.object(gathering, "PIECE_BYTES", 2 * (12 + FIELDS.itemsize)):
            if evaluator := start(world, FIELDS):
                note("pieces", evaluator)
                evaluator.close()
        if evaluator := start(world, None):
            for case, size in {"first": 1, "learned": 1, "changed": 3, "relearned": 3}.items():
                note(case, evaluator, descriptor_size=size)
            evaluator.close()
    finally:
        world._comm = comm
    return found


if __name__ == "__main__":
    world = World()
    try:
        if found := findings(world):
            np.savez(sys.argv[1], **found)
        world.leave()
    except Exception as error:
        world.watch.fail(error)
