"""A gradient update of GPI-PD on one core, beside MORL-Baselines' at equal settings.

It needs `pip install morl-baselines`, which nothing else does. Both train on 2,000 random steps
of Deep Sea Treasure with 8 support weights, priorities on, and no model steps in the batch.
"""

import statistics
import time
from collections.abc import Callable
from typing import Any

from benchmarks.alone import start_on_one_core

UPDATES, STEPS, ROUNDS = 20, 2000, 15


def contenders(sizes: tuple[int, ...]) -> dict[str, Callable[[], Any]]:
    import mo_gymnasium
    import numpy as np
    import torch
    from morl_baselines.multi_policy.gpi_pd.gpi_pd import GPIPD

    from refqd_mpi.algorithms.gpi.settings import GPISettings
    from refqd_mpi.algorithms.gpi.training import Trainer
    from refqd_mpi.common.timing import Stopwatch
    from refqd_mpi.policies.conditioned import ConditionedQ, PreferenceAgent
    from refqd_mpi.tasks.gym import Gym

    torch.set_num_threads(1)
    support, rng = np.linspace([1, 0], [0, 1], 8), np.random.default_rng(0)
    shared: Any = {"gradient_updates": UPDATES, "dyna": False, "per": True, "gpi_pd": True}

    settings = GPISettings(name="", net_arch=sizes, learning_starts=STEPS, warmup_steps=0, **shared)
    network = ConditionedQ((2,), False, 4, 2, sizes, drop_rate=settings.drop_rate)
    trainer = Trainer(
        settings,
        Gym.model_validate({"name": "deep-sea-treasure-v0"}),
        PreferenceAgent(network, 2, True),
        1,
    )
    now, timed = trainer.init(), Stopwatch(["act_time", "train_time"])
    trainer.begin(now, support, support[3], rng)
    while now.steps < STEPS:
        trainer.step(now, rng, timed)

    env = mo_gymnasium.make("deep-sea-treasure-v0")
    theirs = GPIPD(
        env, net_arch=list(sizes), log=False, device="cpu", dynamics_rollout_starts=0, **shared
    )
    theirs.set_weight_support(list(support.astype(np.float32)))
    for row in zip(*(np.asarray(field)[:STEPS] for field in now.real), strict=True):
        theirs.replay_buffer.add(*row)
    theirs.global_step, weight = STEPS + 1, torch.tensor(support[3], dtype=torch.float32)
    # Ours also acts, steps and stores.
    return {"ours": lambda: trainer.step(now, rng, timed), "theirs": lambda: theirs.update(weight)}


def milliseconds(work: Callable[[], Any]) -> float:
    start = time.perf_counter()
    work()
    return 1000 * (time.perf_counter() - start) / UPDATES


def main() -> None:
    start_on_one_core()
    for sizes in ((256,) * 4, (64,) * 3):
        both = contenders(sizes)
        rounds = [[milliseconds(work) for work in both.values()] for _ in range(ROUNDS)]
        ours, theirs = map(statistics.median, zip(*rounds, strict=True))
        print(f"{list(sizes)}: {ours:.2f} ms against {theirs:.2f} ms: {theirs / ours:.1f} times")


if __name__ == "__main__":
    main()
