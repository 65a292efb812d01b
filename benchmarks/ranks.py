"""What a second core gains, and what too many ranks cost. Arguments choose among the parts."""

import statistics
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from benchmarks.jobs import first_cores, run_job

ROUNDS = 3


def compare(title: str, first: Callable[[], float], second: Callable[[], float]) -> None:
    rounds = [(first(), second()) for _ in range(ROUNDS)]
    a, b = (statistics.median(seconds) for seconds in zip(*rounds, strict=True))
    ratios = ", ".join(f"{one / other:.2f}" for one, other in rounds)
    print(f"{title}: {a:.3f} s and {b:.3f} s a generation; ratios {ratios}", flush=True)


def timing(ranks: int, cores: list[int], *settings: str) -> Callable[[], float]:
    return lambda: run_job(ranks, *settings, cores=cores).generation_seconds


def independent(cores: list[int]) -> None:
    """On the half cheetah, whose episodes cost the same whatever each job has learned."""
    job = ("task=halfcheetah_uni", "emitter=ME", "generations=10")

    def halves() -> float:
        runs = [timing(1, [core], *job, "emitter.env_batch_size=256") for core in cores]
        with ThreadPoolExecutor() as threads:
            return statistics.harmonic_mean(list(threads.map(lambda run: run(), runs)))

    whole = timing(2, cores, *job, "emitter.env_batch_size=512")
    compare("ME, two processes at batch 256 and 2 ranks at 512", halves, whole)


def learner(cores: list[int]) -> None:
    for task in ("walker2d_uni", "halfcheetah_uni"):
        job = (f"task={task}", "generations=8")
        compare(f"1 rank and 2, {task}", timing(1, cores[:1], *job), timing(2, cores, *job))


def overlap(cores: list[int]) -> None:
    job = ("generations=15", "emitter.representation_lr_floor=1")
    both = timing(2, cores, *job, "overlap=true")
    compare("1 rank and 2 overlapped, with a frozen trunk", timing(1, cores[:1], *job), both)


def threads(cores: list[int]) -> None:
    job = "generations=8"
    compare("1 rank on one core and on two", timing(1, cores[:1], job), timing(1, cores, job))


def crowded(cores: list[int]) -> None:
    job = "generations=10"
    compare("8 ranks and 2, on two cores", timing(8, cores, job), timing(2, cores, job))
    # Apart from the timings, because reading the memory maps slows a job down.
    peak = run_job(8, job, watch_memory=True, cores=cores).peak_memory
    print(f"peak memory on 8 ranks, summed PSS: {peak / 1e9:.2f} GB", flush=True)


def main() -> None:
    parts = {part.__name__: part for part in (independent, learner, overlap, threads, crowded)}
    run_job(1, "generations=0")  # Fills the kernel cache.
    for name in sys.argv[1:] or parts:
        parts[name](first_cores(2))


if __name__ == "__main__":
    main()
