"""From the command to the end of generation 1, on one core: the default job beside QDax's PGA-ME.

The job's time includes saving its result. QDax's has no cache, as in its examples.

    python -m benchmarks.start hopper_uni mj_hopper_uni [key=value ...]

With tasks, it compares their starts instead, once a first job on each has filled the usual cache.
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence

from benchmarks.alone import config_of, start_on_one_core
from benchmarks.jobs import first_cores, run_job

ROUNDS, WARM_ROUNDS = 2, 7


def qdax() -> None:
    start_on_one_core()
    from refqd_mpi.bench.peers import qdax_generations

    qdax_generations(config_of("emitter=PGA-ME"))()


def compare_tasks(words: Sequence[str]) -> None:
    tasks, settings = [w for w in words if "=" not in w], [w for w in words if "=" in w]

    def seconds(task: str) -> float:
        # The seed is the same and its cells are cached, or one task would fit them for the next.
        job = (f"task={task}", "generations=1", *settings)
        return run_job(1, *job, cores=first_cores(1)).seconds

    _, *rounds = (list(map(seconds, tasks)) for _ in range(1 + WARM_ROUNDS))
    times = list(zip(*rounds, strict=True))
    for task, own in zip(tasks, times, strict=True):
        warm = statistics.median(own)
        print(
            f"{task}: warm {warm:.1f} s ({min(own):.1f} to {max(own):.1f}), "
            f"{warm / statistics.median(times[0]):.2f} times {tasks[0]}'s"
        )


def main() -> None:
    for _ in range(ROUNDS):
        with tempfile.TemporaryDirectory() as cache:
            command, start = [sys.executable, "-m", "benchmarks.start", "qdax"], time.perf_counter()
            subprocess.run(command, check=True, env=os.environ | {"REFQD_MPI_CACHE": f"{cache}/q"})
            theirs, variables = time.perf_counter() - start, {"REFQD_MPI_CACHE": cache}
            cold, warm = (
                run_job(
                    1, "generations=1", seed, environment=variables, cores=first_cores(1)
                ).seconds
                for seed in ("seed=1", "seed=2")
            )
        print(
            f"QDax {theirs:.1f} s; cold {cold:.1f} s, ratio {theirs / cold:.1f}; "
            f"warm with a new seed {warm:.1f} s, ratio {theirs / warm:.1f}",
            flush=True,
        )


if __name__ == "__main__":
    if sys.argv[1:] == ["qdax"]:
        qdax()
    else:
        compare_tasks(sys.argv[1:]) if sys.argv[1:] else main()
