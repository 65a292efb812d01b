"""Rank 0's handle on all ranks."""

import contextlib
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
import xxhash

from refqd_mpi.cluster.group import PIECE_BYTES
from refqd_mpi.cluster.world import World
from refqd_mpi.common.accelerator import Accelerator
from refqd_mpi.common.errors import Refusal
from refqd_mpi.common.extras import Shapes, extras_in, require_alike, shapes_of
from refqd_mpi.common.finite import finite_rows
from refqd_mpi.common.team import Team
from refqd_mpi.common.trees import Arrays
from refqd_mpi.evaluator.dealer import Dealer
from refqd_mpi.evaluator.gathering import FAILED, NEW_LAYOUT, Gathered
from refqd_mpi.evaluator.given import announced_rows, queueable
from refqd_mpi.evaluator.messages import Message
from refqd_mpi.evaluator.rollout import Evaluations
from refqd_mpi.evaluator.worker import Report, Worker


@dataclass
class Traffic:
    """Counts the bytes between ranks. A broadcast counts once, and rank 0's share not at all."""

    bytes_genotypes: int = 0
    """Recipes, placements and weights."""
    bytes_context: int = 0
    bytes_results: int = 0
    digest_repairs: int = 0
    """Rebuilt children that differed from the evaluated ones, and were replaced by them."""


class RolloutFailed(RuntimeError):
    """An error in a rollout, after which the ranks are still in step."""


class RolloutRefused(RolloutFailed, Refusal, ValueError):
    """Results that cannot be used, such as an extra that has changed its shape."""


class Evaluator:
    """Evaluates children on all ranks, and stores those that rank 0 accepts.

    A generation calls `submit`, `collect` and `commit`. Rank 0 is free between the first two.

    Attributes:
        commit_seconds: the time that all calls of `commit` have taken.
    """

    def __init__(self, world: World, worker: Worker) -> None:
        self.commit_seconds = 0.0
        self._world, self._worker = world, worker
        self._sent: dict[str, tuple[Any, ...]] = {}  # What identifies each entry of the context.
        self._dealer = Dealer(world.nodes, worker.threads)
        self._costly, self._keeps = np.zeros(0, bool), False  # Of the last batch.
        # Of the last batch that was submitted with `keep`.
        self._players, self._digests = np.zeros(0, np.intp), np.zeros(0, np.uint64)
        self._traffic, self._is_busy = Traffic(), False
        self._genotype_bytes = worker.store.array[0].nbytes
        self._extras: Shapes | None = None  # Those of the first batch that showed them.

    @property
    def genotypes(self) -> np.ndarray:
        """The (slots, weights) store, read-only. Asking for it brings it up to date from a GPU."""
        view = self._worker.builder.host_store.view()
        view.flags.writeable = False
        return view

    @property
    def learners_genotypes(self) -> Any:
        """The store or, where there is one, its copy on rank 0's GPU. Index it with slots."""
        return self._worker.builder.device_store or self.genotypes

    @property
    def accelerator(self) -> Accelerator | None:
        """Rank 0's GPU, on which an emitter may keep its state and the arrays of its context."""
        return self._worker.accelerator

    @property
    def deals_chunks(self) -> bool:
        """Whether a rank gets whole chunks, and not single children."""
        return self._worker.deals_chunks

    @contextlib.contextmanager
    def learning(self) -> Iterator[Team]:
        """Yield the learner's team. Between `submit` and `collect`, that must have been `busy`."""
        team = self._worker.team
        if not self._is_busy:
            self._announce(Message("train", {}, {}))
        yield team
        if not self._is_busy:
            team.dismiss()

    def submit(
        self,
        recipes: np.ndarray,
        context: Arrays,
        *,
        keep: bool = False,
        transitions: bool = False,
        busy: bool = False,
        separate_starts: bool = False,
        given: np.ndarray | None = None,
    ) -> None:
        """Set the workers going.

        Args:
            recipes: one or more `RECIPE` records.
            context: what the operators and the rollout read. Only changed entries are sent.
            keep: whether some of the children may be committed or fetched afterwards.
            transitions: whether to gather the live steps.
            busy: whether rank 0 has other work until `collect`, with the learner's team.
            separate_starts: whether each child starts from its recipe's seed, not the start key.
            given: (children, any) genotypes to deal out, in place of building the recipes.
        """
        builder = self._worker.builder
        if builder.builds_ahead and self._worker.built_ahead(recipes).any():
            given = builder.ahead(recipes, context)
        changed = self._take_changes(builder.for_players(context))
        self._is_busy, self._keeps = busy, keep
        pieces, dealer = self._worker.cut(recipes), self._dealer
        self._costly = pieces.costly
        head_starts = self._worker.team.head_starts(dealer.seconds_alone(pieces)) if busy else {}
        most_queued = queueable(given) if self._worker.can_queue else 0.0
        players, least_take = dealer.deal(pieces, head_starts, most_queued)
        options = {
            "training": sorted({0, *head_starts}) if busy else [],
            "keep": keep,
            "transitions": transitions,
            "separate_starts": separate_starts,
        }
        arrays = {"recipes": recipes.view(np.uint8), "players": players, **changed}
        arrays["least_take"] = np.array(least_take)  # As text, its length would depend on timings.
        if given is not None:
            receivers = players[self._worker.given_children(recipes)]
            arrays["given"] = announced_rows(given, receivers)
            if builder.builds_ahead and len(arrays["given"]) < len(given):
                self._traffic.bytes_genotypes += self._bytes_from(receivers > 0)
        message = Message("play", options, arrays)
        self._announce(message, context_bytes=sum(array.nbytes for array in changed.values()))
        self._worker.accept(message, given)

    def collect(self) -> Evaluations:
        """Play rank 0's share, wait for the others, and return all in the recipes' order."""
        if self._is_busy:
            self._worker.team.dismiss()
            self._is_busy = False
        report = self._worker.play()
        gathered = self._complete(report.gathered)
        fields = gathered.in_order()
        players, digests = fields.pop("player"), fields.pop("digest")
        if self._keeps:
            self._players, self._digests = players, digests
        if self._world.size > 1:
            costly = np.bincount(players[self._costly], minlength=self._world.size)
            self._dealer.costs.learn(np.column_stack([gathered.counts, costly]), gathered.seconds)
        self._traffic.bytes_results += sum(rows.nbytes for rows in report.transitions)
        fitness, descriptors, steps = map(fields.pop, ("fitness", "descriptors", "steps"))
        episodes, extras = _episodes(report, gathered), extras_in(fields)
        found = Evaluations(fitness, descriptors, steps, episodes, extras)
        self._check_extras(found)
        return found

    def evaluate(self, recipes: np.ndarray, context: Arrays, **options: Any) -> Evaluations:
        """Submit and collect recipes whose children are not to be kept."""
        self.submit(recipes, context, **options)
        return self.collect()

    def commit(self, children: np.ndarray, slots: np.ndarray) -> None:
        """Store some of the last collected `children` in `slots` that hold no parent of theirs."""
        if len(children) == 0:
            return
        started = time.perf_counter()
        arrays = {
            "children": children.astype(np.int32),
            "slots": slots.astype(np.int32),
            "players": self._players[children].astype(np.int32),
            "digests": self._digests[children],
        }
        message = Message("commit", {}, arrays)
        self._announce(message)
        transfers = self._worker.commit(message)
        self._traffic.bytes_genotypes += transfers.sent * self._genotype_bytes
        self._traffic.digest_repairs += transfers.repaired
        self.commit_seconds += time.perf_counter() - started

    def fetch(self, children: np.ndarray) -> np.ndarray:
        """Return the (n, weights) genotypes of (n,) children of the last batch that had `keep`.

        The ranks that played them still have them, so nothing is built again.
        """
        children = np.arange(len(self._players), dtype=np.int32)[children]
        players = self._players[children].astype(np.int32)
        message = Message("fetch", {}, {"children": children, "players": players})
        self._announce(message)
        self._traffic.bytes_results += self._bytes_from(players)
        return self._worker.fetch(message)

    def build(self, recipes: np.ndarray, context: Arrays) -> np.ndarray:
        """Have all ranks build (n,) recipes without playing them; return the (n, weights) vectors.

        Call it between batches, after any `commit`.
        """
        changed = self._take_changes(jax.device_get(context))
        builders, _ = self._dealer.deal(self._worker.group(recipes), {})
        arrays = {"recipes": recipes.view(np.uint8), "players": builders, **changed}
        message = Message("build", {}, arrays)
        self._announce(message, context_bytes=sum(array.nbytes for array in changed.values()))
        self._traffic.bytes_results += self._bytes_from(builders)
        return self._worker.build(message)

    def load(self, slots: np.ndarray, genotypes: np.ndarray) -> None:
        """Store (n, weights) `genotypes` in (n,) `slots`."""
        rows = max(1, PIECE_BYTES // self._genotype_bytes)
        for start in range(0, len(slots), rows):
            part = slice(start, start + rows)
            message = Message("load", {}, {"slots": slots[part], "genotypes": genotypes[part]})
            self._announce(message)
            self._worker.load(message)

    def take_traffic(self) -> Traffic:
        """Return the traffic since the last call."""
        traffic, self._traffic = self._traffic, Traffic()
        return traffic

    def close(self) -> None:
        """Release the workers and the store."""
        self._announce(Message("close", {}, {}))
        self._worker.close()

    def _take_changes(self, context: Arrays) -> dict[str, np.ndarray]:
        """Return the entries that the workers do not have yet, and note that they will."""
        changed = {}
        for name, array in context.items():
            if isinstance(array, jax.Array):  # It is on the GPU of the only rank.
                self._sent[name], changed[name] = (), array
                continue
            contents = np.asarray(array).ravel().view(np.uint8).data
            identity = (array.shape, array.dtype, xxhash.xxh3_128_digest(contents))
            if identity != self._sent.get(name):
                self._sent[name], changed[name] = identity, array.copy()
        return changed

    def _bytes_from(self, ranks: np.ndarray) -> int:
        """Return the traffic of one vector from each of the (n,) ranks."""
        return int(np.count_nonzero(ranks)) * self._genotype_bytes

    def _complete(self, gathered: Gathered) -> Gathered:
        """Return what was gathered, after another round if it only asked for a new layout."""
        self._traffic.bytes_results += gathered.n_bytes
        if FAILED in gathered.counts:
            self._announce(Message("explain", {}, {}))
            report, is_refusal = self._worker.explain()
            raise (RolloutRefused if is_refusal else RolloutFailed)(report)
        if NEW_LAYOUT not in gathered.counts:
            return gathered
        self._announce(Message("regather", {}, {}))
        with _refusing_in_step():
            again = self._worker.regather()
        if again is None:
            raise RolloutFailed("the results of some genotypes are longer than those of others")
        self._traffic.bytes_results += again.n_bytes
        return again

    def _check_extras(self, found: Evaluations) -> None:
        shapes = shapes_of(found.extras)
        if shapes == self._extras or not found.sound.any():
            return
        if self._extras is not None:
            with _refusing_in_step():
                require_alike(self._extras, shapes, "in an earlier batch", "in this one")
        self._extras = shapes

    def _announce(self, message: Message, context_bytes: int = 0) -> None:
        if self._world.size > 1:
            sent = self._world.broadcast(message.to_bytes())
            self._traffic.bytes_context += context_bytes
            self._traffic.bytes_genotypes += len(sent) - context_bytes


@contextlib.contextmanager
def _refusing_in_step() -> Iterator[None]:
    try:
        yield
    except Refusal as refusal:
        raise RolloutRefused(str(refusal)) from None


def _episodes(report: Report, gathered: Gathered) -> list[np.ndarray]:
    """Return each child's transitions in the children's order, if they were asked for."""
    if not (report.root_transitions or report.transitions):
        return []
    records, episodes = gathered.records, list(report.root_transitions)
    is_sound = finite_rows(records["fitness"])
    lengths = np.split(records["steps"] * is_sound, gathered.counts.cumsum())
    for rows, of_rank in zip(report.transitions, lengths[1:], strict=False):
        episodes += np.split(rows, of_rank.cumsum())[:-1]
    return [episodes[place] for place in np.argsort(records["child"]).tolist()]
