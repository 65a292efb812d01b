"""Notices when a user's own definition is no longer the one that a run was made with."""

import logging
from collections.abc import Mapping
from pathlib import Path

from refqd_mpi.algorithms.config import Config
from refqd_mpi.common.errors import Refusal
from refqd_mpi.common.spaces import describe_spaces
from refqd_mpi.common.user_code import is_import_path, short_digest, source_digest
from refqd_mpi.common.user_files import user_sources
from refqd_mpi.config.catalog import is_model_file
from refqd_mpi.tasks.base import Task
from refqd_mpi.tasks.identity import Fingerprint, differ

log = logging.getLogger(__name__)


def user_versions(config: Config) -> dict[str, str]:
    """Return a digest of each file behind a user's definitions, and their task's sizes."""
    names = [*config.part_names.values(), *config.task.user_descriptors]
    versions = {name: source_digest(name) for name in names if is_import_path(name)}
    for name in (name for name in names if ":" in name and not is_model_file(name)):
        module = name.partition(":")[0]
        versions |= {
            f"module {imported}": short_digest(source)
            for imported, source in user_sources(module).items()
            if imported != module or name not in versions
        }
    if files := config.task.digest_of_files():
        versions["model files"] = files
    if config.task.is_users:
        spec = config.task.spec
        bounds = list(zip(spec.descriptor_low, spec.descriptor_high, strict=True))
        versions["task sizes"] = (
            f"observation {list(spec.observation_shape)}, size {spec.action_size}, "
            f"descriptor bounds {bounds} and offset {spec.qd_offset}"
        )
        if spec.genotype_scales:
            ranges = short_digest(repr((spec.genotype_bounds, spec.genotype_scales)).encode())
            versions["task sizes"] += f", with bounds for each value whose hash is {ranges}"
        if spec.observation_space or spec.action_space:
            versions["task sizes"] += f", with {describe_spaces(spec.layout())}"
        if spec.reference_point:
            versions["task sizes"] += f", with the reference point {list(spec.reference_point)}"
    return versions


def check_edits(config: Config, recorded: Mapping[str, str], folder: Path, tolerated: bool) -> None:
    """Refuse a task whose sizes changed. Refuse other edits too, or note them if `tolerated`."""
    now = user_versions(config)
    # A module that the run has no record of is either new, so that another was edited to import
    # it, or the run is from a release that recorded none.
    edited = [name for name in now if recorded.get(name, now[name]) != now[name]]
    if "task sizes" in edited:
        raise Refusal(
            f"{folder} was made when {config.task.name} had {recorded.get('task sizes')}, and it "
            f"now has {now['task sizes']}. Undo that, or start a new run with another out"
        )
    if "model files" in edited:
        edited.remove("model files")
        model = f"the MJCF file of task={config.task.name}, an include or an asset"
        refuse_or_note(f"{model} was edited after {folder} stored its scores", tolerated)
    if edited:
        change = f"the file of {' and '.join(edited)} was edited after {folder} stored its scores"
        refuse_or_note(change, tolerated)


def check_fingerprint(
    task: Task, then: Fingerprint | None, now: Fingerprint | None, folder: Path, tolerated: bool
) -> None:
    """Do as `check_edits` does, for a change outside Python, such as in a robot's model."""
    if differs := differ(then, now):
        change = f"{task.name} computes something else than it did when {folder} stored its scores"
        causes = "a model, a data file, a parameter or the order of a set has changed"
        refuse_or_note(f"{change}: {causes}", tolerated)
    elif not then and (fault := task.correction()):
        note = "%s may hold wrong scores of %s, which do not compare with new ones: %s"
        log.warning(note, folder, task.name, fault, extra={"once": True})
    elif differs is None and (task.is_users or ":" in task.name):
        why = "the run is from another release, processor or set of libraries"
        note = "whether %s still computes what it did for %s cannot be checked, since %s"
        why = why if now else "its trial did not repeat"
        log.warning(note, task.name, folder, why, extra={"once": True})


def refuse_or_note(change: str, tolerated: bool) -> None:
    """Refuse to resume after a change to users' code, or only note it."""
    if not tolerated:
        raise Refusal(
            f"{change}. Start a new run with another out or, if the edit changes no score, add "
            "resume=force-allow"
        )
    log.warning("%s", change, extra={"once": True})
