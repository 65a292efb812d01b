"""`train`: start a run, or go on with it."""

from collections.abc import Sequence

from refqd_mpi.cluster.devices import start_jax
from refqd_mpi.cluster.world import World
from refqd_mpi.common.errors import Exit
from refqd_mpi.config.catalog import Catalog
from refqd_mpi.job.ranks import stop_check
from refqd_mpi.job.training import Process, train_runs


def run(world: World, words: Sequence[str], catalog: Catalog) -> Exit:
    """Train the runs that the words describe, one seed after another."""
    return train_runs(world, words, catalog, Process(start_jax, stop_check))[0]
