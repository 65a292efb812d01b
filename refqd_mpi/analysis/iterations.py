"""The policies that a GPI run has kept with `framework.save_interval`."""

from pathlib import Path

from refqd_mpi.analysis.saved import SavedRun
from refqd_mpi.common.errors import Refusal
from refqd_mpi.results.stored import FRONT


def kept_iterations(run: SavedRun) -> dict[int, Path]:
    """Return their files, by iteration."""
    each = (
        run.config["framework.timesteps_per_iter"] // run.config["framework.steps_per_generation"]
    )
    return {generation // each: path for generation, path in run.save_points(FRONT).items()}


def policy_file(run: SavedRun, iteration: int | None) -> Path:
    """Return the file of that iteration's policy, or the run's result."""
    if iteration is None:
        return run.path / FRONT
    if "framework.timesteps_per_iter" not in run.config:
        raise Refusal(f"framework={run.config['framework.name']} has no iterations; GPI does")
    kept = kept_iterations(run)
    if iteration not in kept:
        others = ", ".join(map(str, kept)) or "none; framework.save_interval=1 keeps each"
        raise Refusal(f"{run.path} has not kept iteration {iteration}; it has {others}")
    return kept[iteration]
