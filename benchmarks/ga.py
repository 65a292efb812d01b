"""The GA on Acrobot-v1 beside `benchmarks.plain_ga`: steps a second, and bytes between ranks.

The PyTorch baseline, which is how the published code computes, runs if PyTorch is installed.
"""

import os
import statistics
import subprocess
import sys
import timeit
from importlib.util import find_spec

import gymnasium

from benchmarks.jobs import run_job

POPULATION, GENERATIONS, RANKS, ROUNDS = 256, 2, 2, 2


def ours(chunk_size: int) -> tuple[float, float]:
    words = [f"framework.population_size={POPULATION}", f"generations={GENERATIONS + 1}"]
    words.append(f"chunk_size={chunk_size}")
    _, first, *rows = run_job(RANKS, "framework=GA", *words).rows  # The first one compiles.
    steps, seconds = (
        float(rows[-1][k]) - float(first[k]) for k in ("total_num_env_steps", "total_time")
    )
    sent = sum(int(value) for row in rows for name, value in row.items() if "bytes" in name)
    return steps / seconds, sent / GENERATIONS


def plain(library: str) -> tuple[float, float]:
    program = [sys.executable, "-m", "benchmarks.plain_ga", library, POPULATION, GENERATIONS]
    output = subprocess.check_output(
        list(map(str, ["mpirun", "-n", RANKS, *program])), env=os.environ | {"OMP_NUM_THREADS": "1"}
    )
    steps, seconds, sent = map(float, output.split())
    return steps / seconds, sent / GENERATIONS


def environment_alone() -> tuple[float, float]:
    env = gymnasium.make("Acrobot-v1").unwrapped
    env.reset(seed=0)
    return RANKS * 20_000 / timeit.timeit(lambda: env.step(1), number=20_000), 0


def main() -> None:
    contenders = {"refqd_mpi": lambda: ours(POPULATION // RANKS), "chunk_size=16": lambda: ours(16)}
    contenders["the environment alone"] = environment_alone
    contenders |= {name: lambda n=name: plain(n) for name in ("numpy", "torch") if find_spec(name)}
    rounds = [{name: measure() for name, measure in contenders.items()} for _ in range(ROUNDS)]
    rates, sent = (
        {k: statistics.median(r[k][i] for r in rounds) for k in contenders} for i in (0, 1)
    )
    for name in contenders:
        speed, traffic = rates["refqd_mpi"] / rates[name], sent[name] / sent["refqd_mpi"]
        print(
            f"{name}: {rates[name]:,.0f} steps/s (ours is {speed:.2f} times that), "
            f"{sent[name]:,.0f} bytes a generation ({traffic:.1f} times ours)"
        )


if __name__ == "__main__":
    main()
