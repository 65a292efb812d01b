"""Which elite of a saved archive is meant, and its episode."""

import logging
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from refqd_mpi.analysis.frameworks import Choice
from refqd_mpi.analysis.replay import Replay, Shown
from refqd_mpi.analysis.saved import SavedRun
from refqd_mpi.common.errors import Refusal
from refqd_mpi.common.trees import Arrays
from refqd_mpi.rollout.base import Episodes

log = logging.getLogger(__name__)


def perform(run: SavedRun, config: Any, choice: Choice, replay: Replay) -> tuple[str, Shown]:
    archive, policy = run.arrays("archive.npz"), config.framework.algorithm(config).workload.policy
    cell = _choose(
        choice, _candidates(choice, run, archive), archive, partial(replay.score, policy)
    )
    ((fitness,), (descriptor,), (steps,), *_), shown = replay.show_elite(policy, archive, cell)
    place = ",".join(f"{x:.4g}" for x in descriptor)
    print(f"cell {cell}: fitness {fitness:.7g}, descriptor [{place}], {steps} steps")
    if fitness != (stored := archive["fitnesses"][cell]):
        moved = "it was scored on an older trunk; this episode is on the saved one"
        rounding = (
            "the task has changed, or this machine rounds otherwise than the one that scored it"
        )
        cause = moved if len(archive["trunk"]) else rounding
        log.warning("its stored fitness is %.7g: %s", stored, cause)
    return f"cell {cell}", shown


def _candidates(choice: Choice, saved: SavedRun, archive: Arrays) -> np.ndarray:
    filled, (n_cells, size) = (
        np.flatnonzero(np.isfinite(archive["fitnesses"])),
        archive["centroids"].shape,
    )
    if len(filled) == 0:
        raise Refusal(f"{saved.path / 'archive.npz'} has no elite")
    if choice.descriptor is not None and len(choice.descriptor) != size:
        raise Refusal(f"descriptor has {len(choice.descriptor)} values, and this task's has {size}")
    if choice.cell is None:
        return filled
    if choice.cell not in filled:
        problem = "is empty" if choice.cell < n_cells else f"is past the last, {n_cells - 1}"
        raise Refusal(f"cell={choice.cell} {problem}; descriptor=[...] finds the nearest elite")
    return np.array([choice.cell])


def _choose(
    choice: Choice, cells: np.ndarray, archive: Arrays, score: Callable[..., Episodes]
) -> int:
    fitness, descriptors = archive["fitnesses"][cells], archive["descriptors"][cells]
    if len(archive["trunk"]) and len(cells) > 1:  # The stored scores may be of older trunks.
        print(f"scoring {len(cells)} elites on the saved trunk", flush=True)
        fitness, descriptors, *_ = score(archive, cells)
    if choice.descriptor is None:
        return int(cells[fitness.argmax()])
    distances = np.linalg.norm(descriptors - np.array(choice.descriptor), axis=1)
    return int(cells[np.where(np.isfinite(fitness), distances, np.inf).argmin()])
