"""QD score and CPU time beside pyribs, on the standard benchmarks at their published settings.

Each job is a whole process on one core, from its start to its end. Its result is appended to a
file, and a job that is already there is skipped, so the same command goes on after a stop.
"""

import argparse
import csv
import itertools
import statistics
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from benchmarks.sphere import timed

SIZE, SIDE, N_EMITTERS, BATCH = 100, 100, 15, 36
SIGMAS = {"sphere_proj": 0.5, "rastrigin_proj": 0.5, "arm_proj": 0.1}
RULES = {"CMA-ME": ("2imp", "filter", "no_improvement"), "CMA-MAE": ("imp", "mu", "basic")}
EMITTERS, LIBRARIES = ("ME", *RULES), ("refqd_mpi", "pyribs")


class Job(NamedTuple):
    seed: int
    task: str
    emitter: str
    library: str
    generations: int


class Outcome(NamedTuple):
    qd_score: float
    coverage: float
    cpu_seconds: float


def objective(task: str, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Score (n, size) genotypes from the paper's formulas, as a user of pyribs would."""
    if task == "arm_proj":
        headings = np.cumsum(x, axis=1)
        tip = np.cos(headings).sum(axis=1), np.sin(headings).sum(axis=1)
        return 100 * (1 - x.var(axis=1)), np.stack(tip, axis=1)

    def cost(values: np.ndarray) -> Any:
        u = values - 2.048
        squares = np.square(u).sum(axis=-1)
        if task == "sphere_proj":
            return squares
        return squares + 10 * (u.shape[-1] - np.cos(2 * np.pi * u).sum(axis=-1))

    size, inside, is_outside = x.shape[1], x.copy(), np.abs(x) > 5.12
    inside[is_outside] = 5.12 / x[is_outside]
    halves = inside[:, : size // 2].sum(axis=1), inside[:, size // 2 :].sum(axis=1)
    return 100 * (1 - cost(x) / cost(np.full(size, -5.12))), np.stack(halves, axis=1)


def in_pyribs(task: str, emitter: str, generations: int, seed: int) -> None:
    """Print the QD score and the coverage, at the settings of pyribs' own example."""
    from ribs.archives import GridArchive
    from ribs.emitters import EvolutionStrategyEmitter, IsoLineEmitter
    from ribs.schedulers import Scheduler

    reach, sigma = SIZE if task == "arm_proj" else SIZE / 2 * 5.12, SIGMAS[task]
    grid: Any = {"solution_dim": SIZE, "dims": (SIDE, SIDE), "ranges": [(-reach, reach)] * 2}
    annealing: Any = {"learning_rate": 0.01, "threshold_min": 0.0} if emitter == "CMA-MAE" else {}
    archive = GridArchive(**grid, **annealing, seed=seed)
    seeds, start = np.random.SeedSequence(seed).generate_state(N_EMITTERS).tolist(), np.zeros(SIZE)
    emitters: list[Any]
    if emitter == "ME":
        line: Any = {"iso_sigma": sigma, "line_sigma": 0.2, "batch_size": N_EMITTERS * BATCH}
        emitters = [IsoLineEmitter(archive, x0=start, seed=seeds[0], **line)]
    else:
        names = ("ranker", "selection_rule", "restart_rule")
        rules: Any = dict(zip(names, RULES[emitter], strict=True))
        emitters = [
            EvolutionStrategyEmitter(
                archive, x0=start, sigma0=sigma, batch_size=BATCH, seed=own, **rules
            )
            for own in seeds
        ]
    scheduler = Scheduler(archive, emitters, GridArchive(**grid) if annealing else None)
    for _ in range(generations + 1):  # This project's generation 0 is not counted.
        scheduler.tell(*objective(task, scheduler.ask()))
    stats = scheduler.result_archive.stats
    print(stats.qd_score, 100 * stats.coverage)


def perform(job: Job, folder: Path) -> Outcome:
    """This project's job is given no setting of the method: the task's defaults are under test."""
    seed, task, emitter, library, generations = job
    if library == "pyribs":
        call = f"in_pyribs{task, emitter, generations, seed}"
        seconds, text = timed(folder, "-c", f"from benchmarks.projections import in_pyribs; {call}")
        qd_score, coverage = map(float, text.split())
        return Outcome(qd_score, coverage, seconds)
    settings = f"task={task} emitter={emitter} {generations=} {seed=} out=run"
    seconds, _ = timed(folder, "-m", "refqd_mpi", *settings.split())
    with (folder / "run" / "metrics.csv").open(newline="") as file:
        *_, last = csv.DictReader(file)
    return Outcome(float(last["qd_score"]), float(last["coverage"]), seconds)


def read(path: Path) -> dict[Job, Outcome]:
    """Return each job's latest outcome."""
    rows = list(csv.reader(path.read_text().splitlines()))[1:]
    return {
        Job(int(seed), task, emitter, library, int(generations)): Outcome(*map(float, rest))
        for seed, task, emitter, library, generations, *rest in rows
    }


def show(results: dict[Job, Outcome]) -> None:
    """Print the means over the seeds that both libraries have finished."""
    pairs: dict[tuple[int, str, str], list[tuple[Outcome, Outcome]]] = {}
    for job, ours in results.items():
        if job.library != "pyribs" and (theirs := results.get(job._replace(library="pyribs"))):
            pairs.setdefault((job.generations, job.task, job.emitter), []).append((ours, theirs))
    print("| Task | Emitter | Generations | Seeds | QD score | pyribs' | Ratio ", end="")
    print("| CPU seconds | pyribs' | Ratio |\n" + "|---" * 10 + "|")
    for (generations, task, emitter), found in sorted(pairs.items()):
        cells = [task, emitter, f"{generations:,}", str(len(found))]
        for field, digits in (("qd_score", 0), ("cpu_seconds", 1)):
            one, other = (statistics.fmean(getattr(p[i], field) for p in found) for i in range(2))
            cells += [f"{one:,.{digits}f}", f"{other:,.{digits}f}", f"{one / other:.3f}"]
        print("|", " | ".join(cells), "|")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path, help="the CSV file of results")
    parser.add_argument("--seeds", nargs="*", type=int, default=[1], help="none prints the table")
    parser.add_argument("--tasks", nargs="+", choices=SIGMAS, default=list(SIGMAS)[1:])
    parser.add_argument("--emitters", nargs="+", choices=EMITTERS, default=EMITTERS)
    parser.add_argument("--libraries", nargs="+", choices=LIBRARIES, default=LIBRARIES)
    parser.add_argument("--generations", type=int, default=10_000)
    parser.add_argument("--again", action="store_true", help="repeat jobs that are in the file")
    given = parser.parse_args()
    if not given.file.exists():
        given.file.write_text(",".join([*Job._fields, *Outcome._fields]) + "\n")
    choices = (given.seeds, given.tasks, given.emitters, given.libraries, [given.generations])
    for job in itertools.starmap(Job, itertools.product(*choices)):
        if given.again or job not in read(given.file):
            with tempfile.TemporaryDirectory() as folder:
                line = ",".join(map(str, [*job, *perform(job, Path(folder))]))
            with given.file.open("a") as file:
                print(line, file=file)
            print(line, flush=True)
    show(read(given.file))


if __name__ == "__main__":
    main()
