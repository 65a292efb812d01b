"""Trains, scores and records as a script would, on any number of ranks, into one folder."""

import sys
from pathlib import Path

import numpy as np

import refqd_mpi
from tests.support.walker import bowl

CELLS = {"framework.grid_shape": [6, 5], "emitter.reeval_factor": 1}


def main(folder):
    run = refqd_mpi.train(bowl(), settings=CELLS, generations=3, out=folder / "trained")
    with run.evaluator(episodes=2, exit_workers=False) as evaluate:
        if evaluate.is_root:
            with refqd_mpi.Recorder(evaluate, "random", out=folder / "recorded") as record:
                for batch in np.random.default_rng(0).random((3, 50, 3)):
                    record(batch, evaluate(batch))
    refqd_mpi.train(bowl(), settings=CELLS, generations=5, out=folder / "trained")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
