"""A study's rollout rate beside training's, on the half cheetah, which never falls."""

import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.jobs import run_job
from refqd_mpi.analysis.study import Study

ROUNDS, RANKS = 3, 2


def rates(emitter: str) -> tuple[float, float]:
    """Return the steps per second of training's evaluation phase, and of a whole study."""
    with tempfile.TemporaryDirectory() as folder:
        words = ["task=halfcheetah_uni", f"emitter={emitter}", "generations=20"]
        # Without gradient children, whose mutation would count as evaluation.
        words += ["emitter.num_pg_training_steps=1"] * (emitter != "ME")
        rows = run_job(RANKS, *words, folder=folder).rows[3:]
        study = [sys.executable, "-m", "refqd_mpi", "reeval", folder, "episodes=64"]
        subprocess.run(["mpirun", "-n", str(RANKS), *study], check=True, stdout=subprocess.DEVNULL)
        (trials,) = Study.read(Path(folder, "study-archive-64.npz")).trials
    steps, seconds = (sum(float(row[k]) for row in rows) for k in ("live_steps", "evaluate_time"))
    return steps / seconds, trials.live_steps / trials.seconds


def main() -> None:
    for emitter in ("Ref-PGA-ME", "ME"):
        rounds = [rates(emitter) for _ in range(ROUNDS)]
        training, study = (statistics.median(each) for each in zip(*rounds, strict=True))
        print(
            f"{emitter}: {training:,.0f} and {study:,.0f} steps/s: {study / training:.0%}",
            flush=True,
        )


if __name__ == "__main__":
    main()
