"""CPU time beside pyribs for the cheapest children: iso-line on the 100-D sphere, at batch 540.

Each command runs for a short and a long number of generations. Their difference gives the time of
a generation without the start, in which pyribs compiles with Numba and this project with XLA.
"""

import argparse
import csv
import os
import resource
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

SIZE, BATCH, OFFSET, SIDE = 100, 540, 2500.0, 32
SHORT, LONG = 200, 2200
ROOT = Path(__file__).parents[1]
OWN_TASK = f"""
import refqd_mpi
from benchmarks.sphere import sphere

task = refqd_mpi.FunctionTask(
    function=sphere, batched=True, size={SIZE}, descriptor_bounds=[(0, 1)] * 2, qd_offset={OFFSET}
)
"""


def sphere(x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    return -np.square(10 * x - 5).sum(axis=1), x[:, :2]


def pyribs(generations: int, centroids: str | None) -> None:
    """Print the QD score. It is given its centroids, as this project's are in the cache."""
    from ribs.archives import CVTArchive, GridArchive
    from ribs.emitters import IsoLineEmitter
    from ribs.schedulers import Scheduler

    cells = {"centroids": np.load(centroids)["centroids"]} if centroids else {"dims": [SIDE] * 2}
    archive = (CVTArchive if centroids else GridArchive)(
        solution_dim=SIZE,
        ranges=[(0, 1)] * 2,
        qd_score_offset=-OFFSET,
        dtype=np.float32,
        seed=0,
        **cells,
    )
    emitter = IsoLineEmitter(
        archive,
        iso_sigma=0.005,
        line_sigma=0.05,
        initial_solutions=np.random.default_rng(0).random((BATCH, SIZE)),
        bounds=[(0, 1)] * SIZE,
        batch_size=BATCH,
        seed=0,
    )
    scheduler = Scheduler(archive, [emitter])
    for _ in range(generations + 1):
        scheduler.tell(*sphere(scheduler.ask()))
    print(archive.stats.qd_score)


def timed(folder: Path, *words: str) -> tuple[float, str]:
    """Return the CPU seconds and the output of a Python command on one core."""
    command = ["taskset", "--cpu-list", str(min(os.sched_getaffinity(0))), sys.executable, *words]
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    output = subprocess.check_output(command, cwd=folder, env=environment, text=True)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime, output


def ours(folder: Path, task: str, generations: int, is_grid: bool) -> tuple[float, float, Path]:
    """Return a run's CPU seconds, QD score and archive."""
    out = Path(tempfile.mkdtemp(dir=folder))
    cells = f"grid_shape=[{SIDE},{SIDE}]" if is_grid else f"n_centroids={SIDE**2}"
    settings = f"task={task} framework.{cells} emitter.env_batch_size={BATCH} {generations=}"
    seconds, _ = timed(folder, "-m", "refqd_mpi", *settings.split(), f"out={out}")
    with (out / "metrics.csv").open(newline="") as file:
        *_, last = csv.DictReader(file)
    return seconds, float(last["qd_score"]), out / "archive.npz"


def compare(folder: Path, is_grid: bool, rounds: int) -> None:
    """Noise only ever adds time, so each command counts with its quickest round."""
    tasks = {"task=sphere": "sphere", "batched=True": "own_sphere:task"}
    *_, archive = ours(folder, "sphere", 1, is_grid)  # Fills the caches.
    runs: dict[tuple[str, int], list[tuple[float, float]]] = {}
    for generations in (SHORT, LONG) * rounds:
        call = f"pyribs({generations}, {None if is_grid else str(archive)!r})"
        seconds, score = timed(folder, "-c", f"from benchmarks.sphere import pyribs; {call}")
        runs.setdefault(("pyribs", generations), []).append((seconds, float(score)))
        for name, task in tasks.items():
            run = ours(folder, task, generations, is_grid)
            runs.setdefault((name, generations), []).append(run[:2])

    def times(name: str) -> np.ndarray:
        short, long = (min(runs[name, generations])[0] for generations in (SHORT, LONG))
        return np.array([1e3 * (long - short) / (LONG - SHORT), short, long])

    print(f"{SIDE**2:,} cells of a {'grid' if is_grid else 'tessellation'}")
    for name in ("pyribs", *tasks):
        (each, short, long), ratios = times(name), times(name) / times("pyribs")
        print(
            f"  {name:12} {each:.2f} ms a generation, {short:.1f} s for {SHORT} and {long:.1f} s "
            f"for {LONG:,}; over pyribs {', '.join(f'{ratio:.2f}' for ratio in ratios)}; "
            f"QD score {runs[name, LONG][0][1]:,.0f}",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--cells", nargs="+", choices=("cvt", "grid"), default=["cvt", "grid"])
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "own_sphere.py").write_text(OWN_TASK)
        for cells in given.cells:
            compare(Path(folder), cells == "grid", given.rounds)


if __name__ == "__main__":
    main()
