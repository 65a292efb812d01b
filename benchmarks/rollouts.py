"""Whole rollouts on one core: the SIMD engine beside XLA at each of several batch sizes.

Every episode is simulated for all 250 steps, with the shared 256-256 trunk, and its
transitions are recorded. Name tasks as arguments to measure only those.
"""

import statistics
import sys
import time
from collections.abc import Callable

from benchmarks.alone import algorithm_of, start_on_one_core

ROBOTS = ("hopper", "walker2d", "halfcheetah", "ant", "humanoid")
XLA_BATCHES = (25, 100, 200, 400)
SIMD_BATCH, SIMD_CHUNK = 100, 16
ROUNDS = 5


def contenders(task_name: str) -> dict[str, Callable[[], float]]:
    """Return functions that each play one batch and give its steps per second."""
    import numpy as np
    from refqd_mpi.rollout.rollout import Rollout

    from refqd_mpi.evaluator.dealing import make_chunks
    from refqd_mpi.rollout.engines import Engine, SimdEngine, XlaEngine, cached_kernels

    workload = algorithm_of(f"task={task_name}").workload
    task, policy = workload.task, workload.policy
    rng = np.random.default_rng(0)
    context = {"trunk": policy.trunk.init(rng), "start_key": np.zeros(2, np.uint32)}

    def player(engine: Engine, batch: int, chunk_size: int) -> Callable[[], float]:
        rollout = Rollout(task, policy, engine, chunk_size, records=True, stops_early=False)
        genotypes = np.stack([policy.head.init(rng) for _ in range(batch)])
        rollout.play(genotypes[:1], context)  # Compiles.

        def play() -> float:
            start = time.perf_counter()
            for chunk in make_chunks(np.zeros(batch, bool), chunk_size):
                rollout.play(genotypes[chunk], context, transitions=True)
            return batch * task.episode_len / (time.perf_counter() - start)

        return play

    xla = XlaEngine(task)
    return {
        "simd": player(SimdEngine(cached_kernels(task)), SIMD_BATCH, SIMD_CHUNK),
        **{f"xla {batch}": player(xla, batch, batch) for batch in XLA_BATCHES},
    }


def main() -> None:
    start_on_one_core()
    print(f"steps per second, median of {ROUNDS} alternating rounds")
    for task_name in sys.argv[1:] or [f"{robot}_uni" for robot in ROBOTS]:
        players = contenders(task_name)
        rounds = [{name: play() for name, play in players.items()} for _ in range(ROUNDS)]
        rates = {name: statistics.median(each[name] for each in rounds) for name in players}
        best_xla = max(rate for name, rate in rates.items() if name != "simd")
        listing = ", ".join(f"{name}: {rate:,.0f}" for name, rate in rates.items())
        print(
            f"{task_name}: {listing}; simd / best xla: {rates['simd'] / best_xla:.1f}", flush=True
        )


if __name__ == "__main__":
    main()
