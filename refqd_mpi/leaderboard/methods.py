"""Gives every method the same task, cells and kind of policy, and finds those that suit a task."""

import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from refqd_mpi.algorithms.config import Config, EmitterConfig
from refqd_mpi.cluster.resources import Resources
from refqd_mpi.common.errors import Refusal
from refqd_mpi.common.paths import anchored
from refqd_mpi.config.catalog import Catalog, spelling
from refqd_mpi.config.composition import Tree, compose, compose_runs, validate
from refqd_mpi.config.edits import user_versions
from refqd_mpi.config.words import split_words
from refqd_mpi.job.plan import plan_run, run_of
from refqd_mpi.leaderboard.candidates import DEFAULTS, read_candidates, words_of
from refqd_mpi.leaderboard.settings import Request
from refqd_mpi.run.settings import flatten
from refqd_mpi.tasks.base import Task
from refqd_mpi.tasks.functions import VectorTask

log = logging.getLogger(__name__)
_ENDLESS = 2**31 - 1
_OF_THE_CALENDAR = ("task.total_steps", "task.log_period", "task.reeval_period")


@dataclass(frozen=True)
class Pairing:
    """A method on a task, both by their proper names."""

    task: Task
    emitter: str
    candidates: list[str]
    obstacle: str | None
    """Why the method does not suit the task, if it does not."""
    common: dict[str, Any]
    """The settings that all methods on the task must share."""
    own: dict[str, Any]
    """The method's other settings, and the digests of users' files."""


def tree_of(
    request: Request, catalog: Catalog, task: str, emitter: str, candidate: str, seed: int
) -> Tree:
    """Return the settings of one run. What the command line gives overrides the candidate."""
    parts = [f"task={task}", f"emitter={emitter}"]
    preset = _config(compose(parts, catalog))
    shares, layers = preset.emitter.shares_trunk, str(list(request.settings.layers))
    implied = {
        "network": f"{preset.task.family}-{'Share' if shares else 'Normal'}",
        "task.random_starts": "true",
        "device": "cpu",
        "generations": str(_ENDLESS),
        "checkpoint_time": str(request.settings.checkpoint_time),
    }
    if isinstance(preset.task, VectorTask):  # It has no policy.
        del implied["network"]
    else:
        implied[f"network.{'representation_' * shares}mlp_hidden_layer_sizes"] = layers
    implied |= split_words(words_of(candidate), catalog)
    shared = (f"{key}={text}" for key, text in request.shared.items())
    return compose_runs([*parts, f"seed={seed}", *shared], catalog, implied)[0]


def pairings_of(request: Request, catalog: Catalog, here: Resources) -> list[Pairing]:
    """Return every method on every task, refusing at once what a run would refuse hours later."""
    settings = request.settings
    path = anchored(settings.candidates or catalog.folder / "leaderboard.yaml")
    listed = read_candidates(path) if settings.tuning else {}
    found: dict[tuple[str, str], Pairing] = {}
    for task in request.tasks:
        for emitter in request.emitters:
            config = _config(tree_of(request, catalog, task, emitter, DEFAULTS, request.seeds[0]))
            name = config.emitter.name
            candidates = listed.get(spelling(name, listed) or name, [DEFAULTS])
            if not (obstacle := _obstacle(config, here)):
                _check_candidates(request, catalog, config, candidates, path, here)
                if listed and not spelling(name, listed):
                    note = "%s has no candidates for %s, which runs with its defaults"
                    log.warning(note, path, name, extra={"once": True})
            flat = flatten(config.model_dump(mode="json"))
            own = {k: v for k, v in flat.items() if k.startswith(("emitter.", "network."))}
            own |= {key: flat[key] for key in _OF_THE_CALENDAR[1:]} | user_versions(config)
            pairing = Pairing(config.task, name, candidates, obstacle, common_settings(config), own)
            found[config.task.name, name] = pairing
    pairings = list(found.values())
    if all(pairing.obstacle for pairing in pairings):
        raise Refusal(str(pairings[0].obstacle))
    return pairings


def common_settings(config: Config) -> dict[str, Any]:
    """Return the settings of a run that all others on its task must share."""
    flat = flatten(config.model_dump(mode="json"))
    return {
        key: value
        for key, value in flat.items()
        if key.startswith(("task.", "framework.")) and key not in _OF_THE_CALENDAR
    } | {key: flat[key] for key in ("engine", "chunk_size", "overlap")}


def _check_candidates(
    request: Request,
    catalog: Catalog,
    preset: EmitterConfig,
    candidates: list[str],
    path: Path,
    here: Resources,
) -> None:
    task, emitter = preset.task.name, preset.emitter.name
    for number, candidate in enumerate(candidates, start=1):
        try:
            tree = tree_of(request, catalog, task, emitter, candidate, preset.seed)
            obstacle = _obstacle(_config(tree), here)
        except Refusal as refusal:
            obstacle = str(refusal)
        if obstacle:
            raise Refusal(f"{path}: candidate {number} of {emitter}, on {task}: {obstacle}")


def _config(tree: Tree) -> EmitterConfig:
    config = validate(tree)
    if not isinstance(config, EmitterConfig):
        raise Refusal(f"task={config.task.name} is not for the methods of MAP-Elites")
    return config


def _obstacle(config: EmitterConfig, here: Resources) -> str | None:
    try:
        run = run_of(config)
        if config.task.spec.n_objectives > 1:
            return "it has several objectives, and a QD score needs one"
        plan_run(run, [here]).check_memory([[0]], [here])
    except Refusal as refusal:
        return str(refusal)
    return None
