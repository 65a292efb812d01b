"""A whole job's time and memory with ten times the cells, the batch or the generations.

The arguments are settings for every job, such as `emitter=ME`.
"""

import sys

from benchmarks.jobs import first_cores, run_job

BASE = {"framework.n_centroids": 1000, "emitter.env_batch_size": 100, "generations": 6}


def measure(**changes: int) -> tuple[float, float, int]:
    words = [*sys.argv[1:], *(f"{key}={value}" for key, value in (BASE | changes).items())]
    job = run_job(1, *words, watch_memory=True, cores=first_cores(1))
    return job.seconds, job.generation_seconds, job.peak_memory


def main() -> None:
    measure(generations=3)
    base = measure()
    print(f"{base[0]:.1f} s in all, {base[1]:.3f} s a generation, {base[2] / 1e6:,.0f} MB")
    for key, value in BASE.items():
        ratios = (f"{a / b:.2f}" for a, b in zip(measure(**{key: 10 * value}), base, strict=True))
        print(f"{key}={10 * value}, as ratios: {', '.join(ratios)}", flush=True)


if __name__ == "__main__":
    main()
