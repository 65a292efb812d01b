"""`render RUN`: one policy's episode, as a page or a video."""

import html
from collections.abc import Sequence
from pathlib import Path

from refqd_mpi.analysis.reading import (
    analysis_of,
    places_and_settings,
    task_has_changed,
    tree_of,
    write_output,
)
from refqd_mpi.analysis.replay import Replay, Shown
from refqd_mpi.analysis.saved import find_runs
from refqd_mpi.analysis.settings.render import RenderSettings
from refqd_mpi.analysis.video import encode, require_encoder
from refqd_mpi.cluster.devices import start_jax
from refqd_mpi.cluster.placement import Placement
from refqd_mpi.common.errors import Exit, Refusal
from refqd_mpi.common.paths import anchored
from refqd_mpi.config.catalog import Catalog
from refqd_mpi.config.composition import validate
from refqd_mpi.tasks.base import Task
from refqd_mpi.tasks.identity import fingerprint_of


def run(words: Sequence[str], catalog: Catalog) -> Exit:
    """Play the chosen policy of one run, write its page or video, and print the file's path."""
    places, settings = places_and_settings(words, RenderSettings, catalog)
    saved, *others = find_runs(places)[1]
    if others:
        raise Refusal(f"that is {len(others) + 1} runs; name one, such as {saved.path}")
    config, analysis = validate(tree_of(saved, catalog)), analysis_of(saved, catalog)
    group = "framework" if analysis.__name__ == config.framework.analysis else "emitter"
    settings.require_among(analysis.CHOICES, config.part_names[group])
    task = config.task
    has_page = task.has_page
    suffix = Path(settings.out).suffix.lower() if settings.out else ".html" if has_page else ".gif"
    if suffix == ".html" and not has_page:
        raise Refusal(f"{task.name} has no interactive page; let out end in .gif or .mp4")
    require_encoder(suffix)

    start_jax(Placement(threads=1, gpus=[], evaluates_on_gpu=False))
    task_has_changed(saved, task, fingerprint_of(task))
    replay = Replay(task, saved.runtime["numerics"], as_page=suffix == ".html")
    name, shown = analysis.perform(saved, config, settings, replay)
    default = saved.path / "figures" / f"{name.replace(' ', '-')}{suffix}"
    out = anchored(settings.out) if settings.out else default
    write_output(out, _contents(shown, suffix, f"{saved.name}, {name}", task))
    print(f"{out}")
    return Exit.FINISHED


def _contents(shown: Shown, suffix: str, title: str, task: Task) -> bytes:
    if shown is None:
        raise Refusal(f"{task.name} cannot draw its episodes")
    if isinstance(shown, str):
        before, _, rest = shown.partition("<title>")
        head = f'<meta charset="utf-8"><title>{html.escape(title)}</title>'
        return (before + head + rest.partition("</title>")[2]).encode(errors="replace")
    return encode(shown, suffix)
