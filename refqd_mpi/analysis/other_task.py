"""Another task, or other settings of a run's own, on which `reeval` and `render` play its elites.

This is the experiment of Cully, Clune, Tarapore and Mouret (Nature 2015): damage the robot, and
look in the archive for a gait that still works.
"""

import logging
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from refqd_mpi.algorithms.config import EmitterConfig
from refqd_mpi.algorithms.map_elites.settings import MapElitesSettings
from refqd_mpi.analysis.saved import SavedRun
from refqd_mpi.archives.cells import Cells, Tessellation
from refqd_mpi.common import randomness
from refqd_mpi.common.errors import Refusal
from refqd_mpi.common.kwargs import for_a_folder
from refqd_mpi.common.text import plural, printable
from refqd_mpi.common.trees import Arrays
from refqd_mpi.common.user_code import short_digest
from refqd_mpi.config.catalog import Catalog, spelling
from refqd_mpi.config.composition import Tree, compose, validate
from refqd_mpi.config.edits import user_versions
from refqd_mpi.config.words import split_words, unquote
from refqd_mpi.results.elites import require_fit
from refqd_mpi.results.stored import ARCHIVE
from refqd_mpi.rollout.engines import EngineName
from refqd_mpi.tasks.base import Task
from refqd_mpi.tasks.identity import Fingerprint
from refqd_mpi.tasks.mujoco.task import MujocoTask

log = logging.getLogger(__name__)


class OtherTask(NamedTuple):
    """The task that a command's `task` and `task.*` make of one run's."""

    label: str
    """Those words in short, which are the same for all runs of the command."""
    tree: Tree
    """The run's settings with this task in place of its own."""
    config: EmitterConfig
    keeps_descriptor: bool
    """Whether its descriptor measures the same, so that the run's cells hold for it."""

    @property
    def ending(self) -> str:
        """What marks the files of its studies and pictures."""
        return f"-{for_a_folder(self.label.replace(', ', ','))}"

    def version(self, fingerprint: Fingerprint | None) -> str:
        """Return a digest of what the user's own part of it computes; empty if it has none."""
        if not (fingerprint or self.config.task.is_users):
            return ""
        # A task that does not repeat has no fingerprint, and is known by its files.
        return short_digest(
            repr(fingerprint["digest"] if fingerprint else user_versions(self.config)).encode()
        )

    def engine(self, asked: EngineName | None, trained: EngineName) -> EngineName | None:
        """Return the engine to ask for. A robot that trained on MuJoCo in C stays there."""
        stays_in_c = trained == "mujoco" and isinstance(self.config.task, MujocoTask)
        return asked or (trained if stays_in_c else None)

    def cells(self) -> Cells:
        """Return as many cells as the run has, laid out as a run on this task would have them."""
        task, framework = self.config.task, self.config.framework
        assert isinstance(framework, MapElitesSettings)
        spec, shape, count = task.spec, framework.grid_shape, framework.n_centroids
        shape = shape if shape and len(shape) == spec.descriptor_size else None
        samples = max(framework.n_init_cvt_samples, count)
        rng = randomness.generator(self.config.seed, "cells")
        tessellation = Tessellation(count, samples, shape, task.cells_ignore_units)
        return tessellation.cells(spec.descriptor_low, spec.descriptor_high, rng, lambda _: None)

    def recast(self, archive: Arrays) -> dict[str, np.ndarray]:
        """Return the archive with this task's bounds on its genotypes and its descriptors."""
        spec = self.config.task.spec
        arrays = dict(archive, genotypes=spec.clip(archive["genotypes"]))
        if not self.keeps_descriptor:
            arrays.pop("grid_bounds", None)
            arrays["descriptor_scale"] = np.subtract(spec.descriptor_high, spec.descriptor_low)
            arrays["descriptors"] = np.zeros((len(archive["descriptors"]), spec.descriptor_size))
        return arrays


def other_task(run: SavedRun, own: Tree, words: Sequence[str], catalog: Catalog) -> OtherTask:
    """Return the task that the words give a run with the settings `own`, if its elites fit it."""
    before, texts = validate(own), split_words(words, catalog)
    if not isinstance(before, EmitterConfig):
        raise Refusal(
            f"only an archive is played on another task, and {run.path} is a run of "
            f"framework={before.framework.name}; leave out {words[0]}"
        )
    if "task" in texts and not spelling(unquote(texts["task"]), [before.task.name]):
        emitter = "MOME" if before.task.spec.n_objectives > 1 else "ME"
        tree = own | {"task": compose([*words, f"emitter={emitter}"], catalog)["task"]}
    else:
        tree = compose([f"config={run.path / 'cfg.yaml'}", *words], catalog)
    config = validate(tree)
    assert isinstance(config, EmitterConfig)
    _require_playable(run, before.task, config)
    lengths = config.task.episode_len, before.task.episode_len
    if len(set(lengths)) > 1 and "task.episode_len" not in texts:
        note = "episodes on %s have %d steps, and the run's had %d; task.episode_len sets that"
        log.warning(note, config.task.name, *lengths, extra={"once": True})
    settings = (
        f"{key.removeprefix('task.')}={texts[key]}" for key in sorted(texts.keys() - {"task"})
    )
    label = ", ".join([*[config.task.name] * ("task" in texts), *settings])
    keeps_descriptor = _descriptor_of(config.task) == _descriptor_of(before.task)
    return OtherTask(printable(label), tree, config, keeps_descriptor)


def _require_playable(run: SavedRun, own: Task, config: EmitterConfig) -> None:
    task, spec = config.task, config.task.spec
    if spec.n_objectives != own.spec.n_objectives:
        raise Refusal(
            f"the elites of {run.path} have {plural(own.spec.n_objectives, 'objective')}, and "
            f"task={task.name} has {spec.n_objectives}"
        )
    task.require_descriptor()
    if not config.network.suits(task.family):
        raise Refusal(
            f"the elites of {run.path} are for {own.name}, with network={config.network.name}, "
            f"which does not suit task={task.name}"
        )
    policy = config.policy()
    require_fit(run.path / ARCHIVE, run.arrays(ARCHIVE), task, policy)
    task.check_new_run()


def _descriptor_of(task: Task) -> tuple[object, ...]:
    """Return all that is known of what a task's descriptor measures."""
    spec, chosen = task.spec, getattr(task, "descriptor", ())
    return spec.descriptor_low, spec.descriptor_high, spec.descriptor_names, chosen
