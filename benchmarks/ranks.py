"""The default job on 8 ranks beside 2 ranks, both on the same two cores, and its memory."""

import os
import statistics

from benchmarks.jobs import run_job

JOB = "generations=40"
ROUNDS = 2


def main() -> None:
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
    run_job(1, "generations=0")  # Fills the kernel cache.
    rounds = [{ranks: run_job(ranks, JOB) for ranks in (2, 8)} for _ in range(ROUNDS)]
    whole, each = {}, {}
    for ranks in (2, 8):
        jobs = [by_ranks[ranks] for by_ranks in rounds]
        # Generations 1 and 2 include compiling.
        steady = [float(j.rows[-1]["total_time"]) - float(j.rows[2]["total_time"]) for j in jobs]
        whole[ranks] = statistics.median(job.seconds for job in jobs)
        each[ranks] = statistics.median(steady) / (len(jobs[0].rows) - 3)
        listing = ", ".join(f"{job.seconds:.1f}" for job in jobs)
        print(f"{ranks} ranks: {listing} s in all; median {each[ranks]:.3f} s a generation")
    print(
        f"8 ranks / 2 ranks: {whole[8] / whole[2]:.2f} in all, {each[8] / each[2]:.2f} a generation"
    )
    # Apart from the timings, because reading the memory maps slows a job down.
    peak = run_job(8, JOB, watch_memory=True).peak_memory
    print(f"peak memory on 8 ranks, summed PSS: {peak / 1e9:.2f} GB", flush=True)


if __name__ == "__main__":
    main()
