"""The default job on a node with a GPU: seconds a generation, for each use of its devices."""

import os
import statistics

from benchmarks.jobs import run_job

PHASES = ("ask", "evaluate", "commit", "train")
JOBS = (
    (8, "device=cpu"),
    (1, "device=gpu"),
    (8, "device=learner_gpu"),
    (8, "device=learner_gpu", "overlap=true"),
)


def main() -> None:
    print(f"{len(os.sched_getaffinity(0))} cores")
    for ranks, *settings in JOBS:
        job = run_job(ranks, "generations=40", *settings)
        steady = job.rows[3:]  # The first generations include compiling.
        each = {p: statistics.mean(float(row[f"{p}_time"]) for row in steady) for p in PHASES}
        listing = ", ".join(f"{phase} {seconds:.3f}" for phase, seconds in each.items())
        print(
            f"-n {ranks} {' '.join(settings)}: {sum(each.values()):.3f} s a generation "
            f"({listing}); {job.seconds:.0f} s in all; QD score {job.rows[-1]['qd_score']}",
            flush=True,
        )


if __name__ == "__main__":
    main()
