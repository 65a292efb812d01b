"""Times the same jobs in both versions, in turns and on the same cores."""

import csv
import re
import shutil

import numpy as np

from benchmarks.jobs import first_cores
from benchmarks.release.versions import Version
from refqd_mpi.common.text import format_table
from tests.support.manual import examples

_SLOWEST = 1.03
_SMALL = "emitter=ME network.mlp_hidden_layer_sizes=[64,64]"
_JOBS = {
    "Ref-PGA-ME": (1, "generations=5"),
    "Ref-PGA-ME-overlap": (2, "overlap=true generations=5"),
    "Ref-PGA-ME-frozen": (1, "emitter.representation_lr_floor=1 generations=5"),
    "PGA-ME": (1, "emitter=PGA-ME generations=4"),
    "ME": (1, f"{_SMALL} generations=20"),
    "ME-two-ranks": (2, f"{_SMALL} generations=30"),
    "ME-xla": (1, f"{_SMALL} task=pointmaze engine=xla generations=30"),
    "ME-function": (1, "task=sphere generations=100"),
    "DQN-ME": (
        1,
        "task=Pong-v5 emitter=Ref-DQN-ME emitter.env_batch_size=4 task.episode_len=100 "
        "emitter.num_dqn_training_steps=2 emitter.num_mutation_steps=2 generations=5",
    ),
    "GA": (1, "framework=GA task=Acrobot-v1 task.episode_len=100 generations=8"),
    "GPI-LS": (1, "framework=GPI-LS generations=6"),
    "own-function": (1, "task=my_tasks:smooth generations=100"),
    "own-brax": (1, f"{_SMALL} task=my_tasks:pendulum generations=40"),
    "own-gym": (1, f"{_SMALL} task=my_tasks:cart task.episode_len=50 generations=12"),
}
"""The ranks and the settings."""


def compare(release: Version, tree: Version, pattern: str, rounds: int) -> bool:
    """Print each matching job's time in the tree over that in the release; return if all are fine.

    Both versions play the same generations. Noise only ever adds time, so a generation counts with
    its quickest round.
    """
    jobs = {name: job for name, job in _JOBS.items() if re.search(pattern, name)}
    seconds = {(version, name): list[np.ndarray]() for version in (release, tree) for name in jobs}
    for number in range(rounds):
        for ranks in sorted({ranks for ranks, _ in jobs.values()}):
            lines = {name: line for name, (own, line) in jobs.items() if own == ranks}
            for version in (release, tree)[:: -1 if number % 2 else 1]:
                for name, times in _time(version, lines, ranks).items():
                    seconds[version, name].append(times)
    rows, ratios = [("job", "ms a generation", "in the release", "ratio", "by round")], []
    for name in jobs:
        ours, theirs = (np.array(seconds[version, name]) for version in (tree, release))
        new, old = ours.min(axis=0).mean(), theirs.min(axis=0).mean()
        each = " ".join(f"{ratio:.2f}" for ratio in ours.sum(axis=1) / theirs.sum(axis=1))
        rows.append((name, f"{1e3 * new:.1f}", f"{1e3 * old:.1f}", f"{new / old:.3f}", each))
        ratios.append(new / old)
    print(format_table(rows), flush=True)
    return max(ratios, default=0) <= _SLOWEST


def _time(version: Version, lines: dict[str, str], ranks: int) -> dict[str, np.ndarray]:
    """Return the seconds of each job's generations after the second, up to which some compile."""
    folder = version.folder / "timed"
    shutil.rmtree(folder, ignore_errors=True)
    (version.folder / "my_tasks.py").write_text(examples("own-task")[0])
    jobs = ([*line.split(), f"out={folder / name}"] for name, line in lines.items())
    version.run(jobs, ranks, first_cores(ranks))
    times = {}
    for name in lines:
        with (folder / name / "metrics.csv").open(newline="") as file:
            times[name] = np.diff([float(row["total_time"]) for row in csv.DictReader(file)][2:])
    return times
