"""A learner's team of ranks on rank 0's node, and how many of them it takes."""

import os
import shutil
import time
from collections import deque
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np

from refqd_mpi.cluster.exchange import Exchange, RankMember
from refqd_mpi.cluster.world import World
from refqd_mpi.common.team import ABSENT, MOST_MEMBERS, Team, Training, Variant, fastest_size

_DISMISSED = (-1, -1, -1)
"""In place of the next phase's variant."""
_FIELDS = {
    "size": jax.ShapeDtypeStruct((1,), np.int64),
    "work": jax.ShapeDtypeStruct((MOST_MEMBERS,), np.float64),
}
"""The size of the next meeting, and each member's CPU seconds in the last one."""
_COUNTS_A_MEETING = 1 << 36
_MEETINGS_ALONE = 20


class RankTeam(Team):
    """Meets once a generation: the other ranks call `serve`, until rank 0 calls `dismiss`."""

    def __init__(
        self,
        world: World,
        ranks: Sequence[int],
        learner: Training,
        genotypes: np.ndarray,
        is_fixed: bool,
    ) -> None:
        """All ranks of rank 0's node make it together.

        Args:
            ranks: those that may be members, with rank 0 first.
            genotypes: the node's (slots, weights) store.
            is_fixed: whether all `ranks` always train, or only as many as gain time.
        """
        self._ranks, self._learner, self._genotypes = list(ranks), learner, genotypes
        self._rank, self._n_ranks, self._clock = world.rank, world.size, world.watch.clock
        self._exchange = Exchange(world, _shapes(learner), _FIELDS)
        self._sizing = Sizing(len(ranks), is_fixed)
        self._meetings, self._seconds, self._work = 0, 0.0, 0.0
        self._speedups: Mapping[int, float] = {1: 1.0}
        self._member: RankMember
        if world.rank == 0:
            self._call(self._sizing.in_turn(self._speedups))
        world.node.barrier()

    @staticmethod
    def fits(learner: Training, genotypes: np.ndarray) -> bool:
        """Return whether this node's shared memory has room for the team beside a full store."""
        needed = Exchange.bytes_for(_shapes(learner), _FIELDS) + genotypes.nbytes
        return not os.path.isdir("/dev/shm") or needed < shutil.disk_usage("/dev/shm").free

    def train(self, training: Training, variant: Variant, inputs: Any, genotypes: Any) -> Any:
        if training is not self._learner:
            return super().train(training, variant, inputs, genotypes)
        started, work, member = self._now(), self._clock.now(), self._member
        self._speedups = training.speedups(variant)
        if member.size == 1:
            result = super().train(training, variant, inputs, genotypes)
        else:
            member.share("variant", 0, np.array(variant))
            result = training.phase(member, variant, inputs, genotypes)
        self._seconds += self._now() - started
        self._work += self._clock.now() - work
        return result

    def head_starts(self, playing_seconds: float) -> dict[int, float]:
        size, seconds = self._sizing.meanwhile(self._speedups, playing_seconds, self._n_ranks)
        self._call(size)
        return dict.fromkeys(self._ranks[:size], seconds)

    def serve(self) -> None:
        if self._rank not in self._ranks:
            return
        index, fields = self._ranks.index(self._rank), self._exchange.fields
        self._exchange.wait_for(slice(1), self._first_count)
        member = RankMember(self._exchange, index, int(fields["size"][0]), self._first_count)
        work = self._clock.now()
        while index < member.size:
            shared = member.share("variant", 0, ABSENT)
            if (variant := tuple(member.run(index, np.ndarray.tolist, shared))) == _DISMISSED:
                break
            self._learner.phase(member, variant, ABSENT, self._genotypes)
        fields["work"][index] = self._clock.now() - work
        self._meetings += 1
        self._exchange.publish(index, self._first_count)

    def dismiss(self) -> None:
        size = self._member.size
        self._member.share("variant", 0, np.array(_DISMISSED))
        self._meetings += 1
        self._exchange.wait_for(slice(1, len(self._ranks)), self._first_count)
        if self._seconds:
            work = self._work + float(self._exchange.fields["work"][1:size].sum())
            self._sizing.record(self._speedups, size, self._seconds, work)
        self._seconds = self._work = 0.0
        self._call(self._sizing.in_turn(self._speedups))

    def close(self) -> None:
        self._exchange.free()

    @property
    def _first_count(self) -> int:
        return (1 + self._meetings) * _COUNTS_A_MEETING

    def _call(self, size: int) -> None:
        """Set the size of the next meeting, before any other rank has heard of it."""
        self._exchange.fields["size"][0] = size
        self._member = RankMember(self._exchange, 0, size, self._first_count)
        self._exchange.publish(0, self._first_count)

    def _now(self) -> float:
        return self._clock.now() if self._clock.is_running else time.perf_counter()


class Sizing:
    """Chooses a meeting's size from the last ones' times."""

    def __init__(self, most: int, is_fixed: bool) -> None:
        self._most, self._is_fixed = most, is_fixed
        self._alone: deque[float] = deque(maxlen=3)
        """What the last meetings would have taken one rank. Some of them may have compiled."""
        self._losses = self._rest = 0

    def record(self, speedups: Mapping[int, float], size: int, seconds: float, work: float) -> None:
        """Take in how long a meeting took, and the CPU seconds that all its members worked."""
        self._alone.append(seconds * speedups[fastest_size(speedups, size)])
        # Where other programs take the members' cores, a team is slower than one rank.
        self._losses = self._losses + 1 if size > 1 and seconds > work else 0
        self._rest = _MEETINGS_ALONE if self._losses == 2 else max(0, self._rest - 1)

    def in_turn(self, speedups: Mapping[int, float]) -> int:
        """Return the size for training while no rank plays."""
        if self._is_fixed:
            return self._most
        return 1 if self._rest else fastest_size(speedups, self._most)

    def meanwhile(
        self, speedups: Mapping[int, float], playing: float, n_ranks: int
    ) -> tuple[int, float]:
        """Return the size with which training and playing both end soonest, and its seconds."""

        def training(size: int) -> float:
            return min(self._alone, default=playing) / speedups[fastest_size(speedups, size)]

        def both(size: int) -> float:
            return max(training(size), (size * training(size) + playing) / n_ranks)

        most = self.in_turn(speedups)
        size = most if self._is_fixed else min(range(1, most + 1), key=both)
        return size, training(size)


def _shapes(learner: Training) -> dict[str, Any]:
    variant = jax.ShapeDtypeStruct((len(_DISMISSED),), np.int64)
    return {"variant": variant, **learner.shared_shapes()}
