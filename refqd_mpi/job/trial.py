"""`doctor`'s trial of a task and an emitter: it plays random genotypes, and mutates some."""

from collections.abc import Iterator
from functools import cached_property, partial
from typing import Literal, NamedTuple

import numpy as np

from refqd_mpi.algorithms.config import Config, EmitterConfig
from refqd_mpi.algorithms.workload import TaskWorkload
from refqd_mpi.archives.cell_table import offset_note
from refqd_mpi.common import randomness
from refqd_mpi.common.errors import Refusal
from refqd_mpi.common.trees import Arrays
from refqd_mpi.common.user_code import blaming
from refqd_mpi.emitters.user_settings import UserEmitterSettings
from refqd_mpi.evaluator.recipes import Offspring
from refqd_mpi.evaluator.rollout import Evaluations
from refqd_mpi.job.emitter_trial import GENERATIONS, EmitterTrial
from refqd_mpi.policies.policy import Policy
from refqd_mpi.rollout.choice import choose_engine
from refqd_mpi.rollout.engines import (
    Engine,
    SimdEngine,
    XlaEngine,
    cached_kernels,
    uncompiled_engine,
)
from refqd_mpi.rollout.factory import RolloutFactory
from refqd_mpi.rollout.network_kernels import cached_network_kernel
from refqd_mpi.simd import NetworkKernel, Unsupported
from refqd_mpi.tasks.base import JaxTask, TaskSpec
from refqd_mpi.tasks.mujoco.task import MujocoTask

_COUNT = 16


class Finding(NamedTuple):
    """One line of `doctor`'s report."""

    verdict: Literal["ok", "note", "FAIL"]
    check: str
    text: str


class Engines:
    """A task's engines for the trials. Compiling is tried once, since failing can take minutes."""

    def __init__(self, config: Config, on_gpu: bool = False) -> None:
        self._task, self._asked, self._on_gpu = config.task, config.engine, on_gpu

    @cached_property
    def simd(self) -> SimdEngine | str:
        """The SIMD engine, or what it does not support."""
        assert self._task.compilable
        try:
            return SimdEngine(cached_kernels(self._task.compilable))
        except Unsupported as error:
            return str(error)

    @cached_property
    def chosen(self) -> tuple[Engine | None, Finding]:
        """The engine to try the task on, and why. A MuJoCo task gets the one that a run would."""
        if not (task := self._task.compilable):
            return None, Finding("ok", "task on simd", "not needed: that is for JAX environments")
        if isinstance(task, MujocoTask):
            return self._as_in_a_run(task)
        if isinstance(self.simd, SimdEngine):
            return self.simd, Finding("ok", "task on simd", "it compiles")
        text = f"{self.simd} is not supported, so it runs on the slower engine=xla"
        return XlaEngine(task), Finding("note", "task on simd", text)

    def _as_in_a_run(self, task: JaxTask) -> tuple[Engine, Finding]:
        asked = None if self._asked == "auto" else self._asked
        asked = "simd" if asked == "cuda" else asked  # The trials are on a CPU.
        name, reason = choose_engine(task, asked, self._on_gpu)
        engine = self.simd if name == "simd" else uncompiled_engine(task, name)
        if isinstance(engine, str):
            engine, reason = uncompiled_engine(task, name), f"simd does not support {engine}"
        if not asked:
            return engine, Finding("ok", "engine", f"auto chooses {engine.name}: {reason}")
        if reason:
            return engine, Finding("note", "engine", f"{engine.name}: {reason}")
        return engine, Finding("ok", "engine", f"{engine.name}, as you asked")


def try_out(config: EmitterConfig, engines: Engines | None = None) -> Iterator[Finding]:
    """Yield what a few evaluations and mutations show about a task and an emitter."""
    task, workload = config.task, config.framework.algorithm(config).workload
    try:
        with blaming(task.name):
            notes = task.notes()
            engine, finding = (engines or Engines(config)).chosen
            yield finding
            factory = RolloutFactory(task, engine, _COUNT)
            if factory.needs_kernel(workload.policy):
                yield _compile_network(factory, workload.policy)
            genotypes, episodes, again, alone = _play(workload, factory)
    except Refusal as refusal:
        yield Finding("FAIL", "shapes", str(refusal))
        return
    spec = task.spec
    given = f"{spec.action_size} values"
    if not spec.genotype_bounds:
        given = f"observation {list(spec.observation_shape)}, action size {spec.action_size}"
    yield Finding("ok", "shapes", f"{given}, descriptor size {spec.descriptor_size}")
    yield from (Finding("note", "task", note) for note in notes)
    advice = "draw only from the given key, generator or seed, and keep no state between calls"
    if not all(map(np.array_equal, episodes[:3], again[:3])):
        yield Finding("FAIL", "determinism", f"the same start gave other scores; {advice}")
    elif not all(np.array_equal(x[:1], y) for x, y in zip(episodes[:3], alone[:3], strict=True)):
        yield Finding("FAIL", "determinism", f"alone, a genotype gave other scores; {advice}")
    else:
        repeat = f"{_COUNT} random genotypes repeat their scores, and the first does so alone"
        yield Finding("ok", "determinism", repeat)
    fitness = episodes.fitness.reshape(_COUNT, spec.n_objectives)
    sound = np.isfinite(fitness).all(axis=1)
    if sound.all():
        reach = " and ".join(f"from {own.min():.4g} to {own.max():.4g}" for own in fitness.T)
        yield Finding("ok", "finiteness", f"all is finite, with fitnesses {reach}")
    else:
        problem = f"{(~sound).sum()} of {_COUNT} met a NaN or an infinity, and a run drops those"
        cure = "guard divisions, roots and logarithms"
        if task.compilable and task.compilable.speedometer():
            cure = f"unless the physics blew up, {cure}"
        yield Finding("FAIL", "finiteness", f"{problem}; {cure}")
    if sound.any():
        yield _range(spec, episodes.descriptors[sound])
        yield from _extras(spec, episodes, again)
        if spec.reference_point:
            yield _objectives(spec, fitness[sound])
        elif note := offset_note(float(episodes.fitness[sound].min()), spec.qd_offset):
            yield Finding("note", "QD offset", note)
    if isinstance(config.emitter, UserEmitterSettings):
        yield _emitter(config.emitter, workload, genotypes, episodes)


def random_genotypes(workload: TaskWorkload, count: int) -> tuple[np.ndarray, Arrays, np.ndarray]:
    """Return (count, weights) seeded genotypes, a context to play them in, and (count, 2) keys."""
    keys, policy = randomness.keys(0, "trial", 0, count), workload.policy
    recipes = workload.operators.recipes([Offspring.without_parents("random", count)], keys)
    genotypes = workload.operators.build(recipes, np.zeros((1, policy.head.n_weights)), {})
    return genotypes, {"trunk": policy.trunk.init(np.random.default_rng(0))}, keys


def _compile_network(factory: RolloutFactory, policy: Policy) -> Finding:
    try:
        factory.networks[policy] = NetworkKernel.from_bytes(cached_network_kernel(policy))
    except Unsupported as error:
        factory.networks[policy] = None
        return Finding("note", "network on simd", f"it stays in XLA: simd does not support {error}")
    return Finding("ok", "network on simd", "it compiles")


def _play(
    workload: TaskWorkload, factory: RolloutFactory
) -> tuple[np.ndarray, Evaluations, Evaluations, Evaluations]:
    """Return random genotypes, their scores from two plays, and the first one's by itself."""
    genotypes, context, keys = random_genotypes(workload, _COUNT)
    rollout = factory.rollout(workload.policy, records=False)
    first, second, alone = (
        rollout.play(genotypes[:count], context, False, keys[:count], None)
        for count in (_COUNT, _COUNT, 1)
    )
    return genotypes, first, second, alone


def _range(spec: TaskSpec, descriptors: np.ndarray) -> Finding:
    lowest, highest = descriptors.min(axis=0), descriptors.max(axis=0)
    bounds = np.array([spec.descriptor_low, spec.descriptor_high], np.float32)
    seen = ", ".join(f"{low:.3g} to {high:.3g}" for low, high in zip(lowest, highest, strict=True))
    if len(outside := np.flatnonzero((lowest < bounds[0]) | (highest > bounds[1]))):
        advice = f"dimension {outside[0]} leaves its bounds; widen descriptor_bounds, or clip it"
        return Finding("FAIL", "descriptor", f"{seen}: {advice}")
    if len(constant := np.flatnonzero(lowest == highest)):
        return Finding("note", "descriptor", f"{seen}: dimension {constant[0]} did not vary")
    return Finding("ok", "descriptor", f"{seen}, within its bounds")


def _extras(spec: TaskSpec, played: Evaluations, again: Evaluations) -> Iterator[Finding]:
    reductions = {extra.name: f", the steps' {extra.reduction}" for extra in spec.extras}
    for name, rows in played.extras.items():
        values, doubts = rows[played.sound], []
        text = f"{name}{list(rows.shape[1:]) or ''}{reductions.get(name, '')}"
        if (finite := values[np.isfinite(values)]).size:
            text += f", from {finite.min():.4g} to {finite.max():.4g}"
        if finite.size < values.size:
            doubts.append("it is not always finite")
        if not np.array_equal(rows, again.extras.get(name, ()), equal_nan=True):
            doubts.append("it does not repeat")
        yield Finding("note" if doubts else "ok", "extra", "; ".join([text, *doubts]))


def _objectives(spec: TaskSpec, fitness: np.ndarray) -> Finding:
    point = ", ".join(f"{value:g}" for value in spec.reference_point)
    for name, values, least in zip(
        spec.objective_names, fitness.T, spec.reference_point, strict=True
    ):
        if count := np.count_nonzero(values <= least):
            text = (
                f"{count} of {len(values)} are not above the reference point ({point}) in {name}, "
                f"and add nothing to the MOQD score; the lowest is {values.min():.4g}"
            )
            return Finding("note", "objectives", text)
    names = " and ".join(spec.objective_names)
    return Finding("ok", "objectives", f"{names}, all above the reference point ({point})")


def _emitter(
    settings: UserEmitterSettings, workload: TaskWorkload, store: np.ndarray, played: Evaluations
) -> Finding:
    spec = workload.task.spec
    build = partial(settings.build_users_parts, spec, workload.policy)
    if build() is None:
        return Finding("ok", "emitter", "not tried: all its parts are presets")
    try:
        trial = EmitterTrial(settings.name, build, spec, store, played.fitness, played.extras)
        was_imported_anew = trial.run()
    except Refusal as refusal:
        return Finding("FAIL", "emitter", str(refusal))
    sound = f"its children are finite, and repeat over {GENERATIONS} generations and a resume"
    if was_imported_anew:
        return Finding("ok", "emitter", sound)
    doubt = "its module cannot be imported twice, so state in a global may have been missed"
    return Finding("note", "emitter", f"{sound}; but {doubt}")
