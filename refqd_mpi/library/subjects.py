"""What the public `Evaluator` scores genotypes with: a function, or a task."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from refqd_mpi.algorithms.config import EmitterConfig
from refqd_mpi.cluster.placement import Placement
from refqd_mpi.cluster.world import World
from refqd_mpi.common.errors import Refusal
from refqd_mpi.common.trees import Arrays
from refqd_mpi.config.catalog import Catalog
from refqd_mpi.config.composition import Tree, compose, validate
from refqd_mpi.config.words import split_words
from refqd_mpi.evaluator.dealing import count_chunks
from refqd_mpi.evaluator.rollout import CHUNK_ENDS, Evaluations, Rollout
from refqd_mpi.job.plan import explain_engine, settle_numerics
from refqd_mpi.job.start import agree_on_engine, agree_on_task
from refqd_mpi.library.genotypes import flat_weights, pack, unpack
from refqd_mpi.tasks.loaded import forget_definitions
from refqd_mpi.tasks.numerics import fixed_numerics
from refqd_mpi.tasks.scorer import Scorer

_SETTINGS = ("task.", "network", "seed", "engine")
_GENOTYPES_AT_ONCE = 256  # Enough to hide the cost of a rollout's call behind a cheap function.


class FunctionSubject(Rollout):
    """Scores with a user's function, in float64. Only a call tells its descriptor's length."""

    fields, descriptor_size, separate_starts, is_uneven = None, None, True, True

    def __init__(self, scorer: Scorer, chunk_size: int, is_separable: bool) -> None:
        self.fitness_shape = scorer.fitness_shape
        self.chunk_size, self._scorer, self.is_separable = chunk_size, scorer, is_separable
        self.chunks_at_once = count_chunks(_GENOTYPES_AT_ONCE, chunk_size)

    def encode(self, genotypes: Any) -> tuple[np.ndarray, Arrays]:
        """Return a batch as (n, any) bytes, and the context from which `play` restores it."""
        rows, layout = pack(genotypes)
        return rows, {"layout": layout}

    def play(
        self, rows: np.ndarray, context: Arrays, _: bool, keys: np.ndarray | None, __: Any
    ) -> Evaluations:
        assert keys is not None
        genotypes = unpack(rows, context["layout"])
        return self._scorer(genotypes, keys, context[CHUNK_ENDS])


class TaskSubject(Rollout):
    """Scores with a task's rollout, whatever JAX's options are. All ranks make one together."""

    def __init__(
        self, world: World, name: str, settings: Sequence[str], chunk_size: int, on_gpu: bool
    ) -> None:
        forget_definitions()
        with fixed_numerics():
            config = validate(world.decide(lambda: _compose(name, settings)))
            assert isinstance(config, EmitterConfig)
            task, spec = config.task, config.task.spec
            agree_on_task(world, task)
            policy = config.network.policy(spec.observation_shape, spec.action_size)
            self._start_key = task.start_key(config.seed)
            given = None if config.engine == "auto" else config.engine
            device = "gpu" if on_gpu else "cpu"
            numerics = settle_numerics(task, (), True, given, chunk_size, device)
            placement = Placement(1, ["0"] * on_gpu, on_gpu)
            factory = agree_on_engine(world, task, numerics["engine"], chunk_size, placement)
            if world.rank == 0 and not factory.obstacle:
                explain_engine(task, numerics)
            self._rollout = factory.rollout(policy, records=False)
        self._network, self._spec, self.fitness_shape = policy.head, spec, spec.reward_shape
        self.descriptor_size, self.separate_starts = spec.descriptor_size, task.separate_starts
        self.chunk_size, self.chunks_at_once = chunk_size, self._rollout.chunks_at_once
        self.is_separable, self.is_uneven = self._rollout.is_separable, not task.compilable

    @property
    def fields(self) -> np.dtype[Any] | None:
        return self._rollout.fields

    def encode(self, genotypes: Any) -> tuple[np.ndarray, Arrays]:
        """Return a batch as (n, weights) float32, and the context that the rollout reads."""
        context = {"trunk": np.zeros(0, np.float32), "start_key": self._start_key}
        return flat_weights(genotypes, self._network), context

    def play(self, *arguments: Any) -> Evaluations:
        with fixed_numerics():
            return self._rollout.play(*arguments)

    def random_genotype(self, rng: np.random.Generator) -> np.ndarray:
        """Return a (weights,) genotype such as a run would start with."""
        spec = self._spec
        return spec.random_vector(rng) if spec.genotype_bounds else self._network.init(rng)


def _compose(name: str, settings: Sequence[str]) -> Tree:
    for key in split_words(settings, Catalog()):
        if not key.startswith(_SETTINGS):
            raise Refusal(f"an Evaluator takes the settings {', '.join(_SETTINGS)}, and not {key}")
    tree = compose([f"task={name}", "emitter=ME", *settings], Catalog())
    config = validate(tree)
    assert isinstance(config, EmitterConfig)
    config.task.check_new_run()
    if config.network.shares_trunk or config.network.family != config.task.family:
        raise Refusal(f"network={config.network.name} does not suit an Evaluator on {name}")
    return tree
