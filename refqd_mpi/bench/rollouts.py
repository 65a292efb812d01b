"""Recorded steps a second on one thread or GPU, for the JAX tasks that are not MuJoCo's."""

import logging
import statistics
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from refqd_mpi.bench import peers
from refqd_mpi.bench.peers import Work
from refqd_mpi.bench.results import RolloutRate
from refqd_mpi.common.memory import FLOAT, Need
from refqd_mpi.policies.control import MLPSettings, SharedMLPSettings
from refqd_mpi.rollout.cuda_engine import cuda_engine_alone
from refqd_mpi.rollout.engines import Engine, SimdEngine, XlaEngine, compile_kernels
from refqd_mpi.rollout.factory import RolloutFactory
from refqd_mpi.rollout.transitions import transition_dtype
from refqd_mpi.simd import Unsupported
from refqd_mpi.tasks.base import JaxTask
from refqd_mpi.tasks.mujoco.task import MujocoTask
from refqd_mpi.tasks.robots import RobotTask

log = logging.getLogger(__name__)

NETWORKS: Mapping[str, MLPSettings] = {
    "shared 256-256": SharedMLPSettings(name=""),
    "own 64-64": MLPSettings(name="", mlp_hidden_layer_sizes=(64, 64)),
    "own 256-256": MLPSettings(name=""),
}


def seconds_of(work: Callable[[], Any]) -> float:
    """Call `work`, and return the wall-clock time that it took."""
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


@dataclass
class _Contender:
    name: str
    batch: int
    work: Work
    first_seconds: float
    """From nothing to the end of the first batch."""
    live_steps: int | None
    """Those of a batch, if an episode that has ended is not stepped."""
    seconds: list[float] = field(default_factory=list)

    @staticmethod
    def start(name: str, batch: int, make: Callable[[int], Work], spent: float = 0) -> "_Contender":
        start = time.perf_counter()
        found = (work := make(batch))()
        live_steps = found if isinstance(found, int) else None
        return _Contender(name, batch, work, spent + time.perf_counter() - start, live_steps)


def rollouts_memory_need(task: JaxTask, batch: int) -> Need:
    """Return the memory for three contenders' weights and transitions, and one copy of each."""
    spec = task.spec
    heads = (x.policy(spec.observation_shape, spec.action_size).head for x in NETWORKS.values())
    each = FLOAT * max(head.n_weights for head in heads)
    each += task.episode_len * transition_dtype(spec).itemsize
    cure = f"emitter.env_batch_size or {'mjx' if isinstance(task, MujocoTask) else 'brax'}_batches"
    return Need("the rollouts", 6 * batch * each, "root", cure)


def measure_rollouts(
    task: JaxTask, engines: Sequence[str], batch: int, brax_batches: Sequence[int], rounds: int
) -> Iterator[list[RolloutRate]]:
    """Yield each network's rates. Contenders take turns, since a machine's speed drifts.

    Without `brax_batches` there are no peers. Compile times are true only on a device whose
    programs are not cached.
    """
    built = dict(_engines(task, engines))
    for label, network in NETWORKS.items():
        rivals = [
            _Contender.start(name, batch, partial(_rollouts, task, engine, network), spent)
            for name, (engine, spent) in built.items()
        ]
        if brax_batches and isinstance(task, RobotTask):
            rivals.append(_peer(task, network, batch, brax_batches))
        for _ in range(rounds):
            for contender in rivals:
                contender.seconds.append(seconds_of(contender.work))
        yield [
            RolloutRate(
                task=task.label,
                policy=label,
                contender=rival.name,
                is_peer=rival.name not in built,
                batch=rival.batch,
                steps_per_second=(rival.live_steps or rival.batch * task.episode_len)
                / statistics.median(rival.seconds),
                compile_seconds=max(0, rival.first_seconds - statistics.median(rival.seconds)),
                live_steps=rival.live_steps or None,
            )
            for rival in rivals
        ]


def _engines(task: JaxTask, names: Sequence[str]) -> Iterator[tuple[str, tuple[Engine, float]]]:
    task.dynamics()  # So that no contender pays for importing the physics.
    makers: dict[str, Callable[[JaxTask], Engine]]
    makers = {"simd": lambda task: SimdEngine(compile_kernels(task)), "cuda": cuda_engine_alone}
    for name in names:
        start = time.perf_counter()
        try:
            engine = makers.get(name, XlaEngine)(task)
        except Unsupported as error:
            note = "%s has no figure for %s, which does not support %s"
            log.warning(note, task.label, name, error)
        else:
            yield name, (engine, time.perf_counter() - start)


def _rollouts(task: JaxTask, engine: Engine, network: MLPSettings, batch: int) -> Work:
    policy = network.policy(task.spec.observation_shape, task.spec.action_size)
    # A user's task is never stepped after its episode's end, so only its live steps may count.
    rollout = RolloutFactory(task, engine, batch).rollout(policy, True, stops_early=task.is_users)
    rng = np.random.default_rng(0)
    context = {"trunk": policy.trunk.init(rng), "start_key": task.start_key(0)}
    heads = np.stack([policy.head.init(rng) for _ in range(batch)])
    play = partial(rollout.play, heads, context, True, None, None)
    return (lambda: int(play().steps.sum())) if task.is_users else play


def _peer(task: RobotTask, network: MLPSettings, batch: int, batches: Sequence[int]) -> _Contender:
    """QDax has no shared trunk. For that, Brax gets the batch size that suits it best."""
    if peers.has_qdax() and peers.qdax_has_task(task) and not network.shares_trunk:
        return _Contender.start("QDax", batch, partial(peers.qdax_rollouts, task, network))
    make, sizes = (
        partial(peers.brax_rollouts, task, network),
        batches if network.shares_trunk else [batch],
    )
    tried = [_Contender.start("Brax", size, make) for size in sizes]
    return min(tried, key=lambda x: seconds_of(x.work) / x.batch) if tried[1:] else tried[0]
