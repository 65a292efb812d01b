"""Policies that are no MLPs on one core, beside the same ones on Brax under `jit(vmap)`.

All steps of `ant_uni` are simulated and recorded. The contenders take turns, and are timed by CPU
time. The first run compiles Brax for each policy and batch size, and later ones find that cached.
"""

import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from benchmarks.alone import config_of, start_on_one_core

ROUNDS, BATCH, BRAX_BATCHES, LEAST_SECONDS = 5, 100, (8, 16, 32, 100), 0.25
MLP = "MLP 32-32"
POLICIES = {
    MLP: "network.mlp_hidden_layer_sizes=[32,32]",
    "Sine": "network=Sine",
    "GRU of 32": "network=GRU",
    "LayerNorm MLP 64-64": "network=benchmarks.layer_norm:network",
}
TARGETS = {"Sine": 25, "GRU of 32": 12, "LayerNorm MLP 64-64": 12}


class Contender(NamedTuple):
    work: Callable[[], Any]
    steps: int

    def rate(self) -> float:
        start, calls = time.process_time(), 0
        while (seconds := time.process_time() - start) < LEAST_SECONDS:
            self.work()
            calls += 1
        return calls * self.steps / seconds


def contenders() -> dict[tuple[str, int | None], Contender]:
    """Return each policy here, with None for a batch size, and on Brax at each batch size."""
    import numpy as np

    from refqd_mpi.bench.peers import brax_rollouts
    from refqd_mpi.rollout.engines import SimdEngine, cached_kernels
    from refqd_mpi.rollout.factory import RolloutFactory

    found: dict[tuple[str, int | None], Contender] = {}
    for name, word in POLICIES.items():
        config, rng = config_of("task=ant_uni", "emitter=ME", word), np.random.default_rng(0)
        task, network = config.task, config.network
        policy = network.policy(task.spec.observation_shape, task.spec.action_size)
        factory = RolloutFactory(task, SimdEngine(cached_kernels(task)), BATCH)
        rollout = factory.rollout(policy, records=True, stops_early=False)
        heads = np.stack([policy.head.init(rng) for _ in range(BATCH)])
        context = {"trunk": policy.trunk.init(rng), "start_key": task.start_key(0)}
        play = partial(rollout.play, heads, context, True, None, None)
        found[name, None] = Contender(play, BATCH * task.episode_len)
        for size in BRAX_BATCHES if name in TARGETS else ():
            (work := brax_rollouts(task, network, size))()
            found[name, size] = Contender(work, size * task.episode_len)
    return found


def main() -> None:
    start_on_one_core()
    rivals = contenders()
    rounds = [{key: rival.rate() for key, rival in rivals.items()} for _ in range(ROUNDS)]
    rates = {key: statistics.median(each[key] for each in rounds) for key in rivals}
    print("| Policy | Steps a second | On Brax (its best batch) | Ratio | Target |")
    print("|---|---|---|---|---|")
    for name, target in TARGETS.items():
        brax, size = max((rates[name, size], size) for size in BRAX_BATCHES)
        here = rates[name, None]
        verdict = f"{target}, {'met' if here >= target * brax else 'MISSED'}"
        print(f"| {name} | {here:,.0f} | {brax:,.0f} ({size}) | {here / brax:.1f} | {verdict} |")
    ratio = rates["Sine", None] / rates[MLP, None]
    print(f"\nSine is {ratio:.2f} times as fast as the {MLP} here, with {rates[MLP, None]:,.0f}")


if __name__ == "__main__":
    main()
