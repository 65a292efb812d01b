"""What a process remembers of users' definitions, so that it tries and traces each only once."""

from refqd_mpi.common.source import forget_results
from refqd_mpi.tasks import changeable, functions, gym, numerics, user_jax
from refqd_mpi.tasks.mujoco import model, task, user


def forget_definitions() -> None:
    """Look at every definition afresh from here on: a notebook may have changed it."""
    forget_results()
    for remembered in (
        *(gym._facts, gym._trial, functions._sampled, user_jax._load),
        *(numerics._was_on, user._load, model._load, task._rules, changeable._traced),
    ):
        remembered.cache_clear()
