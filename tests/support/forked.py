"""Runs the program in a process of its own, forked from one that has done the slow imports."""

from tests.support.jobs import run_job


def run_forked(*words, status=0, **env):
    """Return the result of `python -m refqd_mpi` with these words and more variables."""
    program = ("-m", "refqd_mpi")
    return run_job(*words, status=status, env=env, program=program, forked=True, timeout=120)
