"""`render RUN`: one policy's episode, as a page, a video or a filmstrip."""

import html
import logging
from collections.abc import Sequence

from refqd_mpi.analysis.other_task import other_task
from refqd_mpi.analysis.reading import (
    analysis_of,
    places_and_settings,
    task_has_changed,
    tree_of,
    without_task,
    write_output,
)
from refqd_mpi.analysis.replay import Replay, Shown
from refqd_mpi.analysis.saved import find_runs
from refqd_mpi.analysis.settings.render import STRIPS, RenderSettings
from refqd_mpi.analysis.video import encode, require_encoder
from refqd_mpi.cluster.devices import start_jax
from refqd_mpi.cluster.placement import Placement
from refqd_mpi.common.errors import Exit, Refusal
from refqd_mpi.common.paths import anchored
from refqd_mpi.config.catalog import Catalog
from refqd_mpi.config.composition import validate
from refqd_mpi.rollout.choice import choose_engine
from refqd_mpi.tasks.base import Task
from refqd_mpi.tasks.identity import fingerprint_of

log = logging.getLogger(__name__)


def run(words: Sequence[str], catalog: Catalog) -> Exit:
    """Play the chosen policy of one run, write its episode, and print the file's path."""
    words, of_task = without_task(words)
    places, settings = places_and_settings(words, RenderSettings, catalog)
    saved, *others = find_runs(places)[1]
    if others:
        raise Refusal(f"that is {len(others) + 1} runs; name one, such as {saved.path}")
    tree, analysis = tree_of(saved, catalog), analysis_of(saved, catalog)
    start_jax(Placement(threads=1, gpus=[], evaluates_on_gpu=False))
    other = other_task(saved, tree, of_task, catalog) if of_task else None
    config = other.config if other else validate(tree)
    group = "framework" if analysis.__name__ == config.framework.analysis else "emitter"
    settings.require_among(analysis.CHOICES, config.part_names[group])
    task = config.task
    suffix = settings.ending(task.name, task.has_page)
    require_encoder(suffix)

    numerics, mark = saved.runtime["numerics"], other.ending if other else ""
    if other:
        engine, _ = choose_engine(task, other.engine(None, numerics["engine"]), False)
        numerics = numerics | {"engine": engine}
    else:
        task_has_changed(saved, task, fingerprint_of(task))
    replay = Replay(task, numerics, suffix == ".html", other)
    name, shown = analysis.perform(saved, config, settings, replay)
    default = saved.path / "figures" / f"{name.replace(' ', '-')}{mark}{suffix}"
    out = anchored(settings.out) if settings.out else default
    write_output(out, _contents(shown, suffix, f"{saved.name}, {name}", task, settings))
    print(f"{out}")
    return Exit.FINISHED


def _contents(shown: Shown, suffix: str, title: str, task: Task, settings: RenderSettings) -> bytes:
    if shown is None:
        raise Refusal(f"{task.name} cannot draw its episodes")
    if isinstance(shown, str):
        before, _, rest = shown.partition("<title>")
        head = f'<meta charset="utf-8"><title>{html.escape(title)}</title>'
        return (before + head + rest.partition("</title>")[2]).encode(errors="replace")
    if settings.colours == "model" and shown.in_own_colours:
        shown = shown.in_own_colours()
    last = shown.length - 1
    start, end = settings.steps or (0, last)
    if start > last:
        raise Refusal(f"steps begins at {start}, and this episode ends at step {last}")
    if end > last:
        log.warning("this episode ends at step %d", end := last)
    if suffix not in STRIPS:
        return encode(shown, suffix, start, end)
    # Imported late: Matplotlib takes a second, and videos do not need it.
    from refqd_mpi.analysis.figures.filmstrip import filmstrip

    return filmstrip(shown, start, end, settings.frames, settings.width).to_bytes(suffix[1:])
