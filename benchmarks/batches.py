"""Where one rank's CPU time goes in a generation of MAP-Elites, as the batch grows.

What is neither building nor playing stays with rank 0 however many ranks there are, so it must
grow no faster than the batch. The arguments are settings, such as `emitter=CMA-MAE`.
"""

import argparse
import collections
import statistics
import time
from collections.abc import Callable
from typing import Any
from unittest import mock

from benchmarks.alone import algorithm_of, evaluators_of, start_on_one_core

WARM_UP = 3


def measure(device: Any, settings: list[str], generations: int) -> dict[str, float]:
    """Return the median seconds of each part of a generation."""
    algorithm = algorithm_of(*settings)
    workload, spent = algorithm.workload, collections.defaultdict[str, float](float)

    def timing(part: str, owner: type, method: str) -> Any:
        untimed: Callable[..., Any] = getattr(owner, method)

        def timed(*arguments: Any, **options: Any) -> Any:
            start, result = time.process_time(), untimed(*arguments, **options)
            spent[part] += time.process_time() - start
            return result

        return mock.patch.object(owner, method, timed)

    evaluator = evaluators_of(algorithm, device)()
    rollout, rows = type(evaluator._worker._rollout), []
    state, _ = algorithm.init(evaluator)
    with timing("building", type(workload.operators), "build"), timing("playing", rollout, "play"):
        for generation in range(1, WARM_UP + generations + 1):
            spent.clear()
            start = time.process_time()
            state, _ = algorithm.step(evaluator, state, generation)
            rows.append(spent | {"the rest": time.process_time() - start - sum(spent.values())})
    evaluator.close()
    return {part: statistics.median(row[part] for row in rows[WARM_UP:]) for part in rows[0]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("settings", nargs="*", default=["task=sphere"])
    parser.add_argument("--batches", type=int, nargs="+", default=[1_000, 10_000, 100_000])
    parser.add_argument("--generations", type=int, default=9)
    given, device = parser.parse_args(), start_on_one_core()
    for batch in given.batches:
        settings = [*given.settings, f"emitter.env_batch_size={batch}"]
        parts = [
            f"{part} {1e3 * seconds:,.2f} ms ({1e6 * seconds / batch:.2f} us a child)"
            for part, seconds in measure(device, settings, given.generations).items()
        ]
        print(f"{batch:,} children: {', '.join(parts)}", flush=True)


if __name__ == "__main__":
    main()
