"""Predicts a generation's time on any number of ranks, from timings on a few."""

import dataclasses
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from refqd_mpi.bench.results import Generation, Prediction, Series
from refqd_mpi.evaluator.dealing import count_chunks, deal

PLAYING, FEW_CHUNKS = "building and playing", "too few chunks"
LEARNER, ROOT, NETWORK = "the learner", "the archive", "the network"
_COLLECTIVES = 8
"""A generation's collectives: two for each announcement, and those that gather and synchronise."""


@dataclass(frozen=True)
class Wire:
    """The measured latency and bandwidth between ranks."""

    latency: float
    """A small collective's seconds for each doubling of the ranks."""
    bytes_per_second: float


@dataclass(frozen=True)
class Line:
    """A cost that is linear in the number of children."""

    fixed: float
    per_child: float

    @staticmethod
    def fit(children: Sequence[float], costs: Sequence[float]) -> "Line":
        """Fit a line by least squares of the relative errors, with neither term negative."""
        from scipy.optimize import nnls

        scale = np.maximum(costs, 1e-12)
        terms = np.column_stack([np.ones(len(children)), children]) / scale[:, None]
        return Line(*nnls(terms, np.divide(costs, scale))[0].tolist())

    def at(self, children: float) -> float:
        """Return the cost of so many children."""
        return self.fixed + self.per_child * children


@dataclass(frozen=True)
class Dealing:
    """How a batch and a learner are spread over the ranks."""

    chunk_size: int
    """The children that go to a rank together: 1, unless the engine plays whole chunks."""
    overlap: bool
    """Whether the learner trains while children are played."""
    learner_ranks: int = 1
    """The most ranks that share the learner."""
    extra_per_child: float = 0.0
    """The further evaluations for each child, such as MEMES' samples. They are dealt apart."""

    def team(self, ranks: int) -> int:
        """Return how many of the ranks may train."""
        return min(ranks, self.learner_ranks)

    def playing_ranks(self, ranks: int) -> int:
        """Return how many of the ranks play. One that trains alone beside the others does not."""
        return ranks - (self.overlap and ranks > 1 and self.learner_ranks == 1)

    def busiest(self, ranks: int, batch: int) -> int:
        """Return the evaluations of the rank that gets most."""
        return sum(self._largest_share(ranks, size) for size in self._batches(batch))

    def most_chunks(self, batch: int) -> int:
        """Return the most chunks that are dealt at once."""
        return count_chunks(max(self._batches(batch)), self.chunk_size)

    def remote(self, ranks: int, batch: int) -> float:
        """Return about how many children are played away from rank 0."""
        is_idle = self.playing_ranks(ranks) < ranks or ranks > self.most_chunks(batch)
        return batch if is_idle else batch * (ranks - 1) / ranks

    def _batches(self, batch: int) -> tuple[int, int]:
        return batch, round(self.extra_per_child * batch)

    def _largest_share(self, ranks: int, batch: int) -> int:
        """Chunks differ by one child at most."""
        n_chunks, playing_ranks = count_chunks(batch, self.chunk_size), self.playing_ranks(ranks)
        if n_chunks == batch:
            return math.ceil(batch / playing_ranks)
        sizes = batch // n_chunks + (np.arange(n_chunks) < batch % n_chunks)
        players = deal(sizes.astype(float), np.zeros(playing_ranks), np.ones(playing_ranks))
        return int(np.bincount(players, sizes).max())


@dataclass(frozen=True)
class CostModel:
    """A generation's seconds, as the sum of playing, learning, rank 0's archive and messages."""

    dealing: Dealing
    playing: Line
    """Seconds of building and playing, against the busiest rank's evaluations."""
    root: Line
    """Seconds of rank 0's work on the archive, against all children."""
    learner: float
    """Its seconds on one rank."""
    shared_learner: float
    """The part of those that a team divides among its ranks, as in Amdahl's law."""
    wire: Wire | None
    """None unless two ranks had cores of their own to measure it on."""
    broadcast_bytes: Line
    result_bytes_per_child: float

    @staticmethod
    def fit(points: Sequence[Generation], dealing: Dealing, wire: Wire | None) -> "CostModel":
        """Fit the model to generations that were timed at several batch sizes and rank counts."""
        spread = [p for p in points if p.ranks > 1]
        sent = [p.bytes["genotypes"] + p.bytes["context"] for p in spread]
        returned = [p.bytes["results"] / dealing.remote(p.ranks, p.batch) for p in spread]
        nothing = Line(0, 0)
        traffic = CostModel(
            dealing,
            playing=nothing,
            root=nothing,
            learner=0,
            shared_learner=0,
            wire=wire,
            broadcast_bytes=Line.fit([p.batch for p in spread], sent) if spread else nothing,
            result_bytes_per_child=float(np.mean(returned)) if spread else 0,
        )
        costs = [(point, traffic._costs(point)) for point in points]
        # Beside training, the time of playing does not show.
        seen = [(p, parts) for p, parts in costs if p.ranks == 1 or not dealing.overlap]
        teams, training = [dealing.team(p.ranks) for p in points], [x[LEARNER] for _, x in costs]
        learner = Line(float(np.median(training)), 0)
        if max(teams) > 1:
            learner = Line.fit([1 / team for team in teams], training)
        return dataclasses.replace(
            traffic,
            playing=Line.fit(
                [dealing.busiest(p.ranks, p.batch) for p, _ in seen], [x[PLAYING] for _, x in seen]
            ),
            root=Line.fit([p.batch for p in points], [x[ROOT] for _, x in costs]),
            learner=learner.at(1),
            shared_learner=learner.per_child,
        )

    def predict(self, series: Series, ranks: int, batch: int) -> Prediction:
        """Return a generation's seconds and its bottleneck, for this many ranks and children."""
        parts = {
            PLAYING: self.playing.at(self.dealing.busiest(ranks, batch)),
            LEARNER: self.learner - self.shared_learner * (1 - 1 / self.dealing.team(ranks)),
            ROOT: self.root.at(batch),
            NETWORK: self._network(ranks, batch),
        }
        playing_ranks = self.dealing.playing_ranks(ranks)
        both = parts[PLAYING] + parts[LEARNER]
        if self.dealing.overlap:
            # A team's ranks play once they have trained, so all ranks share that work too.
            share = self.learner / ranks if playing_ranks == ranks else 0
            both = max(parts[LEARNER], parts[PLAYING] + share)
        bottleneck = max(parts, key=parts.__getitem__)
        if bottleneck == PLAYING and playing_ranks > self.dealing.most_chunks(batch):
            bottleneck = FEW_CHUNKS
        seconds = both + parts[ROOT] + parts[NETWORK]
        return Prediction(
            series=series,
            ranks=ranks,
            batch=batch,
            seconds=seconds,
            parts=parts,
            bottleneck=bottleneck,
        )

    def _costs(self, point: Generation) -> dict[str, float]:
        """Go by the clock, or by the critical path if the ranks had to share cores."""
        if point.shares_cores and (path := point.critical_phases):
            playing = path["evaluate"] + path["store"]
            return {PLAYING: playing, LEARNER: path["train"], ROOT: path["alone"]}
        clock, network = point.phases, self._network(point.ranks, point.batch)
        return {
            PLAYING: max(0, clock["evaluate"] + point.store_seconds - network),
            LEARNER: clock["train"],
            ROOT: max(0, clock["ask"] + clock["commit"] - point.store_seconds),
        }

    def _network(self, ranks: int, batch: int) -> float:
        """A broadcast goes down a tree, and all results come in over rank 0's one link."""
        if self.wire is None or ranks == 1:
            return 0
        depth = math.ceil(math.log2(ranks))
        results = self.result_bytes_per_child * self.dealing.remote(ranks, batch)
        n_bytes = depth * self.broadcast_bytes.at(batch) + results
        return _COLLECTIVES * depth * self.wire.latency + n_bytes / self.wire.bytes_per_second
