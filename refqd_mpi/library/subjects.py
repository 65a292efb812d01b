"""What the public `Evaluator` scores genotypes with: a function, or a task."""

import contextlib
from typing import Any

import numpy as np

from refqd_mpi.algorithms.config import EmitterConfig
from refqd_mpi.cluster.placement import Placement
from refqd_mpi.cluster.world import World
from refqd_mpi.common import randomness
from refqd_mpi.common.trees import Arrays
from refqd_mpi.config.composition import validate
from refqd_mpi.evaluator.dealing import count_chunks
from refqd_mpi.evaluator.rollout import CHUNK_ENDS, Evaluations, Rollout
from refqd_mpi.job.network_check import require_one_network
from refqd_mpi.job.numerics import explain_device, explain_engine, settle_numerics
from refqd_mpi.job.start import agree_on_engine, agree_on_network, agree_on_task
from refqd_mpi.library.genotypes import pack, unpack
from refqd_mpi.library.parts import held_parts, holding, name_parts
from refqd_mpi.library.setup import Setup
from refqd_mpi.library.weights import Flattener
from refqd_mpi.tasks.loaded import forget_definitions
from refqd_mpi.tasks.numerics import fixed_numerics
from refqd_mpi.tasks.scorer import Scorer

_GENOTYPES_AT_ONCE = 256  # Enough to hide the cost of a rollout's call behind a cheap function.


class FunctionSubject(Rollout):
    """Scores with a user's function, in float64. Only a call tells its descriptor's length."""

    fields, descriptor_size, is_uneven = None, None, True

    def __init__(self, scorer: Scorer, chunk_size: int, is_separable: bool) -> None:
        self.fitness_shape = scorer.fitness_shape
        self.chunk_size, self._scorer, self.is_separable = chunk_size, scorer, is_separable
        self.chunks_at_once = count_chunks(_GENOTYPES_AT_ONCE, chunk_size)

    def encode(self, genotypes: Any) -> tuple[np.ndarray, Arrays]:
        """Return a batch as (n, any) bytes, and the context from which `play` restores it."""
        rows, layout = pack(genotypes)
        return rows, {"layout": layout}

    def start_keys(self, seed: int, episodes: int, n: int) -> np.ndarray:
        """Return the (episodes, n, 2) keys from which all chance in a call derives."""
        return _separate_keys(seed, episodes, n)

    def blank_steps(self, episodes: int, n: int) -> None:
        """Return nothing, since a function has no steps to record."""

    def close(self) -> None:
        """Do nothing."""

    def play(
        self, rows: np.ndarray, context: Arrays, _: bool, keys: np.ndarray | None, __: Any
    ) -> Evaluations:
        assert keys is not None
        genotypes = unpack(rows, context["layout"])
        return self._scorer(genotypes, keys, context[CHUNK_ENDS])


class TaskSubject(Rollout):
    """Scores with a task's rollout, whatever JAX's options are. All ranks make one together."""

    def __init__(
        self, world: World, setup: Setup, chunk_size: int, gpu: Any, records: bool
    ) -> None:
        """`gpu` is the device on which this rank plays, or None for a CPU."""
        self.setup, self._records, self._cleanup = setup, records, contextlib.ExitStack()
        with contextlib.ExitStack() as cleanup:
            forget_definitions()
            names = world.decide(lambda: name_parts(setup.all_parts, numbered=True))
            cleanup.enter_context(holding(held_parts(setup.all_parts, names)))
            self.tree = world.decide(fixed_numerics()(lambda: setup.compose(names, records)))
            self._start(world, chunk_size, gpu)
            self._cleanup = cleanup.pop_all()

    def _start(self, world: World, chunk_size: int, gpu: Any) -> None:
        with fixed_numerics():
            config = validate(self.tree)
            assert isinstance(config, EmitterConfig)
            task, spec = config.task, config.task.spec
            fingerprint = agree_on_task(world, task)
            policy = config.policy()
            require_one_network(world, policy)
            world.decide(lambda: self.setup.check_fit(config, policy, fingerprint))
            given = None if config.engine == "auto" else config.engine
            device = "gpu" if gpu else "cpu"
            numerics = settle_numerics(task, (), True, given, chunk_size, device)
            options = (numerics["engine"], chunk_size, Placement(1, [0] * bool(gpu), bool(gpu)))
            factory = agree_on_engine(world, task, *options, gpu=gpu)
            agree_on_network(world, factory, policy)
            if world.rank == 0 and not factory.obstacle:
                explain_device(numerics)
                explain_engine(task, numerics)
            self._rollout = factory.rollout(policy, self._records)
        self.numerics = numerics | {"engine": factory.engine_name}
        self.numerics |= {"fingerprint": fingerprint} if fingerprint else {}
        self.task, self.start_key = task, self.setup.start_key(config)
        self._network, self._spec, self.fitness_shape = policy.head, spec, spec.reward_shape
        self._flatten = Flattener(policy.head, self.setup.states_activations)
        self.descriptor_size, self._separate_starts = spec.descriptor_size, task.separate_starts
        self.chunk_size, self.chunks_at_once = chunk_size, self._rollout.chunks_at_once
        self.is_separable, self.is_uneven = self._rollout.is_separable, not task.compilable

    @property
    def fields(self) -> np.dtype[Any] | None:
        return self._rollout.fields

    @property
    def transition_dtype(self) -> np.dtype[Any]:
        return self._rollout.transition_dtype

    def encode(self, genotypes: Any) -> tuple[np.ndarray, Arrays]:
        """Return a batch as (n, weights) float32, and the context that the rollout reads."""
        return self._flatten(genotypes), {"trunk": self.setup.trunk}

    def start_keys(self, seed: int, episodes: int, n: int) -> np.ndarray:
        """Return (episodes, n, 2) keys. Unless starts are random, all genotypes have the same."""
        if self._separate_starts:
            return _separate_keys(seed, episodes, n)
        keys = self.start_key[None]
        if episodes > 1:
            seed = int.from_bytes(self.start_key.tobytes(), "little")
            keys = np.vstack([keys, randomness.keys(seed, "more starts", 0, episodes - 1)])
        return keys[:, None].repeat(n, axis=1)

    def blank_steps(self, episodes: int, n: int) -> np.ndarray | None:
        """Return room for the (episodes, n, episode length) transitions, if it records them."""
        shape = (episodes, n, self.task.episode_len)
        return np.zeros(shape, self.transition_dtype) if self._records else None

    def close(self) -> None:
        """Let go of the definitions that it was given as objects."""
        self._cleanup.close()

    def play(self, *arguments: Any) -> Evaluations:
        with fixed_numerics():
            return self._rollout.play(*arguments)

    def random_genotype(self, rng: np.random.Generator) -> np.ndarray:
        """Return a (weights,) genotype such as a run would start with."""
        spec = self._spec
        return spec.random_vector(rng) if spec.genotype_bounds else self._network.init(rng)


def _separate_keys(seed: int, episodes: int, n: int) -> np.ndarray:
    return np.array([randomness.keys(seed, "evaluator", number, n) for number in range(episodes)])
