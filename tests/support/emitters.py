"""Archives and feedback for asking and telling an emitter outside a run."""

import numpy as np

from refqd_mpi.archives.base import AddInfo, Entries
from refqd_mpi.archives.cell_archive import CellArchive
from refqd_mpi.archives.cell_table import CellTable
from refqd_mpi.archives.cells import Cells
from refqd_mpi.emitters.base import Batch, Feedback
from refqd_mpi.evaluator.recipes import Offspring
from refqd_mpi.evaluator.rollout import Evaluations


def archive_of(descriptors, slots):
    """Return an archive with one elite at each of the (n, size) descriptors."""
    table = CellTable(np.zeros((len(slots), 1)), descriptors[:, None], np.array(slots)[:, None])
    return CellArchive(Cells(descriptors), table)


def evaluations_of(descriptors, transitions):
    n = len(transitions)
    return Evaluations(np.zeros(n), np.asarray(descriptors), np.ones(n, int), transitions)


def feedback_on(evaluations, archive, batch=None, evaluate=None):
    """Without a `batch`, the children were random. The archive took none of them."""
    n = len(evaluations.fitness)
    added = AddInfo(np.zeros(n, np.int8), np.zeros(n), np.zeros(n, bool))
    rows = slice(0, n if batch else 0)
    batch = batch or Batch([Offspring.without_parents("random", n)], {})
    seeds = np.zeros((n, 2), np.uint32)
    entries = Entries(evaluations.fitness, evaluations.descriptors, np.arange(n))
    tools = (None, None, evaluate, None)
    return Feedback(batch, seeds, evaluations, entries, added, rows, archive, *tools)
