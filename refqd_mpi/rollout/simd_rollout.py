"""Whole episodes of many policies on the SIMD engine, in one call of machine code."""

import numpy as np

from refqd_mpi.common.memory import FLOAT
from refqd_mpi.common.trees import Arrays
from refqd_mpi.evaluator.rollout import Evaluations
from refqd_mpi.policies.policy import Policy
from refqd_mpi.rollout import lanes
from refqd_mpi.rollout.actors import Actor, CompiledNetwork, Perceptrons
from refqd_mpi.rollout.base import TaskRollout, starts_of
from refqd_mpi.rollout.engines import SimdEngine
from refqd_mpi.rollout.episode import EpisodeStats
from refqd_mpi.rollout.lanes import Table
from refqd_mpi.rollout.transitions import episodes_of, transition_dtype
from refqd_mpi.simd import NetworkKernel, Processor
from refqd_mpi.simd.routine import aligned
from refqd_mpi.tasks.base import JaxTask

POOL_BYTES, _POOL_EPISODES = 40_000_000, 512
"""The most that is played together: enough to keep the lanes busy, whenever episodes end."""


class SimdRollout(TaskRollout):
    """Plays any number of policies. No episode's bits depend on the others, or on their number.

    Args:
        records: whether transitions can be asked for.
        stops_early: whether an episode that has ended gives up its lane. It changes no result.
        network: the kernel of the policy's head, unless the policy is a perceptron.
    """

    engine_name, is_separable = "simd", True

    def __init__(
        self,
        task: JaxTask,
        policy: Policy,
        engine: SimdEngine,
        chunk_size: int,
        records: bool,
        stops_early: bool = True,
        processor: Processor | None = None,
        network: NetworkKernel | None = None,
    ) -> None:
        self.spec, self.chunk_size = task.spec, chunk_size
        self._kernel, self._stops_early = engine.advance_kernel, stops_early
        head, spec = policy.head, task.spec
        self._shapes = shapes = lanes.Shapes(
            head.n_weights, head.memory_size, task.episode_len, transition_dtype(spec)
        )
        each = FLOAT * shapes.head_weights + records * task.episode_len * shapes.transition.itemsize
        self.chunks_at_once = max(1, min(POOL_BYTES // each, _POOL_EPISODES) // chunk_size)
        processor = processor or Processor.host()
        assert processor.lanes == engine.lanes
        # The code trusts the sizes.
        given = (head.n_weights, head.memory_size, spec.observation_size, spec.action_size)
        assert not network or (network.sizes, network.processor.lanes) == (given, engine.lanes)
        self._actor: Actor = CompiledNetwork(network) if network else Perceptrons(policy, processor)
        self._start = lanes.write_start(engine.start_kernel, processor).compile()
        writer = lanes.EpisodeWriter(self._kernel, self._actor, shapes, processor)
        self._play = writer.write().compile()

    def play(
        self,
        genotypes: np.ndarray,
        context: Arrays,
        transitions: bool = False,
        start_keys: np.ndarray | None = None,
        rows: np.ndarray | None = None,
    ) -> Evaluations:
        n, shapes = len(genotypes), self._shapes
        table, clocks = self._begin(starts_of(n, context, start_keys), n)
        records = np.zeros((n, shapes.episode_len), shapes.transition) if transitions else None
        self._go_on(table, clocks, genotypes, context["trunk"], shapes.episode_len, records)
        stats = EpisodeStats(*(field.T[:n].copy() for field in table.stats))
        return episodes_of(stats, records, self.spec)

    def trace(self, genotype: np.ndarray, context: Arrays) -> list[np.ndarray]:
        """Play one head, and return the leaves of its task's state, with time first."""
        (table, clock), states = self._begin(context["start_key"][None], 1), []
        for step in range(self._shapes.episode_len + 1):
            self._go_on(table, clock, genotype[None], context["trunk"], step, None)
            if table.stats.steps[0] == step:
                states.append(
                    [leaf[..., 0].copy() for leaf in table.arrays[len(EpisodeStats._fields) :]]
                )
        return [np.stack(leaves) for leaves in zip(*states, strict=True)]

    def _begin(self, keys: np.ndarray, n: int) -> tuple[Table, np.ndarray]:
        """Return a table of episodes that start from the (n, 2) `keys`, and their clocks."""
        size = n + -n % self._kernel.lanes
        table = Table(self._kernel, self._shapes.memory_size, size)
        words = np.zeros((2, size), np.uint32)
        words[:, :n] = keys.T
        buffers = _addresses(words, *table.arrays)
        if size:  # A kernel always writes one vector.
            self._start([buffers.ctypes.data], size)
        return table, np.zeros(n, np.int64)

    def _go_on(
        self,
        table: Table,
        clocks: np.ndarray,
        heads: np.ndarray,
        trunk: np.ndarray,
        last_step: int,
        records: np.ndarray | None,
    ) -> None:
        n, width, shapes = len(clocks), self._kernel.lanes, self._shapes
        # The code trusts these sizes, so they are checked here.
        heads = np.ascontiguousarray(heads, np.float32).reshape(n, shapes.head_weights)
        in_lanes = Table(self._kernel, shapes.memory_size, width)
        actions = aligned((self.spec.action_size, width), np.float32)
        arguments = lanes.Arguments(
            table_size=table.words.shape[1],
            last_step=last_step,
            ignores_ends=not self._stops_early,
            clocks=clocks,
            queue=np.zeros(n, np.int64),
            words=table.words,
            flags=table.flags,
            lane_words=in_lanes.words,
            lane_flags=in_lanes.flags,
            lane_actions=actions,
            # In place: a kernel reads all of its inputs before it writes anything.
            advance_buffers=_addresses(*in_lanes.arrays, actions, *in_lanes.arrays),
            heads=heads,
            records=0 if records is None else records,
            room=self._actor.room(trunk),
        )
        if n:
            self._play([x.ctypes.data if isinstance(x, np.ndarray) else x for x in arguments], n)


def _addresses(*arrays: np.ndarray) -> np.ndarray:
    return np.array([array.ctypes.data for array in arrays], np.int64)
