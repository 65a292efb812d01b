"""Notices when a user's own task or emitter is no longer the one that a run was made with."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from refqd_mpi.common.errors import Refusal
from refqd_mpi.common.own_code import is_import_path, source_digest

log = logging.getLogger(__name__)


def own_versions(config: Any) -> dict[str, str]:
    """Return what a run records of them, by their import paths."""
    names = (getattr(config, group).name for group in ("task", "emitter") if hasattr(config, group))
    versions = {name: source_digest(name) for name in names if is_import_path(name)}
    if config.task.name in versions:
        spec = config.task.spec
        bounds = list(zip(spec.descriptor_low, spec.descriptor_high, strict=True))
        versions["task sizes"] = (
            f"observation {list(spec.observation_shape)}, size {spec.action_size}, "
            f"descriptor bounds {bounds} and offset {spec.qd_offset}"
        )
    return versions


def check_edits(config: Any, recorded: Mapping[str, str], folder: Path, tolerated: bool) -> None:
    """Refuse other sizes. Any other edit gets a note if `tolerated`, and else is refused too."""
    now = own_versions(config)
    edited = [name for name in now if recorded.get(name) != now[name]]
    if "task sizes" in edited:
        raise Refusal(
            f"{folder} was made when {config.task.name} had {recorded.get('task sizes')}, and it "
            f"now has {now['task sizes']}. Undo that, or start a new run with another out"
        )
    if not edited:
        return
    news = f"the file of {' and '.join(edited)} was edited after {folder} stored its scores"
    if not tolerated:
        raise Refusal(
            f"{news}. Start a new run with another out or, if the edit changes no score, add "
            "resume=force-allow"
        )
    log.warning("%s", news, extra={"once": True})
