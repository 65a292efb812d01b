"""Lets a stored run go on with the episodes' length that it was given by default."""

import pkgutil

from refqd_mpi.common.errors import Refusal
from refqd_mpi.config.composition import Tree, validate
from refqd_mpi.job.plan import run_of
from refqd_mpi.run.settings import flatten
from refqd_mpi.tasks.gym import WITHOUT_A_LIMIT, Gym


def with_stored_length(tree: Tree) -> Tree:
    """Return the settings with the episodes' length that the stored run has.

    Release 0.1.0 cut episodes at 1,000 steps even if a `TimeLimit` wrapper allowed more.
    """
    task = tree["task"]
    if "episode_len" in task or not issubclass(pkgutil.resolve_name(task["_target_"]), Gym):
        return tree
    config = validate(tree)
    assert isinstance(config.task, Gym)
    if config.task.episode_len <= WITHOUT_A_LIMIT or not config.task.has_its_wrappers_length:
        return tree
    try:
        stored = flatten(run_of(config).folder.read_config())
    except (OSError, Refusal):  # A new run, or one whose folder is examined later.
        return tree
    if stored.get("task.episode_len") != WITHOUT_A_LIMIT:
        return tree
    return tree | {"task": task | {"episode_len": WITHOUT_A_LIMIT}}
