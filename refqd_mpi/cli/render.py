"""`render RUN`: one elite's episode, as a page or a video."""

import html
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, Self

import numpy as np
from pydantic import BeforeValidator, model_validator

from refqd_mpi.analysis.replay import Replay, Shown
from refqd_mpi.analysis.saved import SavedRun, find_runs
from refqd_mpi.analysis.video import encode, require_encoder
from refqd_mpi.cli.catalog import Catalog
from refqd_mpi.cli.config import validate
from refqd_mpi.cli.console import log
from refqd_mpi.cli.reading import places_and_settings, tree_of, write_output
from refqd_mpi.cluster.devices import start_jax
from refqd_mpi.cluster.placement import Placement
from refqd_mpi.common.errors import Exit, Refusal
from refqd_mpi.common.settings import Natural, Settings
from refqd_mpi.common.trees import Arrays
from refqd_mpi.tasks.base import JaxTask

_SUFFIXES = (".html", ".gif", ".mp4")
Point = Annotated[
    tuple[float, ...], BeforeValidator(lambda x: tuple(x) if isinstance(x, list) else (x,))
]


class RenderSettings(Settings):
    cell: Natural | None = None
    descriptor: Point | None = None
    out: str | None = None

    @model_validator(mode="after")
    def _one_choice(self) -> Self:
        if self.cell is not None and self.descriptor is not None:
            raise ValueError("give cell or descriptor, but not both")
        if self.out is not None and not self.out.lower().endswith(_SUFFIXES):
            raise ValueError(f"out={self.out} should end in {', '.join(_SUFFIXES)}")
        return self


def run(words: Sequence[str], catalog: Catalog) -> Exit:
    places, settings = places_and_settings(words, RenderSettings, catalog)
    saved, *others = find_runs(places)[1]
    if others:
        raise Refusal(f"that is {len(others) + 1} runs; name one, such as {saved.path}")
    config = validate(tree_of(saved, catalog))
    task, archive = config.task, saved.arrays("archive.npz")
    has_page = isinstance(task, JaxTask) and type(task).page is not JaxTask.page
    suffix = Path(settings.out).suffix.lower() if settings.out else ".html" if has_page else ".gif"
    if suffix == ".html" and not has_page:
        raise Refusal(f"{task.name} has no interactive page; let out end in .gif or .mp4")
    require_encoder(suffix)
    cells = _candidates(settings, saved, archive)

    start_jax(Placement(threads=1, gpus=[], plays_on_gpu=False))
    policy = config.framework.algorithm(config).workload.policy
    replay = Replay(task, policy, saved.runtime["numerics"])
    cell = _choose(settings, cells, archive, replay)
    inputs = (np.array(archive["genotypes"][cell]), archive["trunk"], archive["start_keys"][cell])
    shown = replay.show(*inputs, as_page=suffix == ".html")
    out = Path(os.path.expanduser(settings.out or saved.path / "figures" / f"cell-{cell}{suffix}"))
    write_output(out, _contents(shown, suffix, f"{saved.name}, cell {cell}", task))

    place = ",".join(f"{x:.4g}" for x in shown.descriptor)
    print(f"cell {cell}: fitness {shown.fitness:.7g}, descriptor [{place}], {shown.steps} steps")
    if shown.fitness != (stored := archive["fitnesses"][cell]):
        moved = "it was scored on an older trunk; this episode is on the saved one"
        rounding = "this machine rounds otherwise than the one that scored it"
        log.warning("its stored fitness is %.7g: %s", stored, moved if len(inputs[1]) else rounding)
    print(out)
    return Exit.FINISHED


def _candidates(settings: RenderSettings, saved: SavedRun, archive: Arrays) -> np.ndarray:
    filled, (n_cells, size) = (
        np.flatnonzero(np.isfinite(archive["fitnesses"])),
        archive["centroids"].shape,
    )
    if len(filled) == 0:
        raise Refusal(f"{saved.path / 'archive.npz'} has no elite")
    if settings.descriptor is not None and len(settings.descriptor) != size:
        raise Refusal(
            f"descriptor has {len(settings.descriptor)} values, and this task's has {size}"
        )
    if settings.cell is None:
        return filled
    if settings.cell not in filled:
        problem = "is empty" if settings.cell < n_cells else f"is past the last, {n_cells - 1}"
        raise Refusal(f"cell={settings.cell} {problem}; descriptor=[...] finds the nearest elite")
    return np.array([settings.cell])


def _choose(settings: RenderSettings, cells: np.ndarray, archive: Arrays, replay: Replay) -> int:
    fitness, descriptors = archive["fitnesses"][cells], archive["descriptors"][cells]
    if len(archive["trunk"]) and len(cells) > 1:  # The stored scores may be of older trunks.
        print(f"scoring {len(cells)} elites on the saved trunk", flush=True)
        fitness, descriptors, _, _ = replay.score(archive, cells)
    if settings.descriptor is None:
        return int(cells[fitness.argmax()])
    distances = np.linalg.norm(descriptors - np.array(settings.descriptor), axis=1)
    return int(cells[np.where(np.isfinite(fitness), distances, np.inf).argmin()])


def _contents(shown: Shown, suffix: str, title: str, task: Any) -> bytes:
    if shown.picture is None:
        raise Refusal(f"{task.name} cannot draw its episodes")
    if isinstance(shown.picture, str):
        before, _, rest = shown.picture.partition("<title>")
        head = f'<meta charset="utf-8"><title>{html.escape(title)}</title>'
        return (before + head + rest.partition("</title>")[2]).encode(errors="replace")
    return encode(shown.picture, suffix)
