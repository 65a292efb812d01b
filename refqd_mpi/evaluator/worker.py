"""One rank's part in evaluating: it builds and plays its children, and keeps its node's store."""

import itertools
import time
from collections.abc import Callable, Iterable, Sequence
from traceback import format_exception, walk_tb
from typing import Any, NamedTuple

import jax
import numpy as np

from refqd_mpi.cluster.group import SharedArray
from refqd_mpi.cluster.reports import name_of
from refqd_mpi.cluster.signals import is_in_a_signal_handler
from refqd_mpi.cluster.tickets import Tickets
from refqd_mpi.cluster.world import World
from refqd_mpi.common.accelerator import Accelerator
from refqd_mpi.common.errors import Refusal
from refqd_mpi.common.team import Team
from refqd_mpi.evaluator.building import Builder
from refqd_mpi.evaluator.gathering import Gathered, Gatherer, Share
from refqd_mpi.evaluator.given import Given, pass_out
from refqd_mpi.evaluator.messages import Message
from refqd_mpi.evaluator.pieces import Pieces, Pool, number_chunks, number_groups
from refqd_mpi.evaluator.recipes import RECIPE
from refqd_mpi.evaluator.returning import return_built
from refqd_mpi.evaluator.rollout import CHUNK_ENDS, Evaluations, Rollout
from refqd_mpi.evaluator.storing import Accepted, Transfers, digests_of, store_foreign
from refqd_mpi.evaluator.submission import Submission
from refqd_mpi.evaluator.threads import Threads
from refqd_mpi.evaluator.workload import Workload


class Report(NamedTuple):
    """What rank 0 has gathered."""

    gathered: Gathered
    root_transitions: list[np.ndarray]
    """Rank 0's, by episode. They may be a gigabyte of frames, so they are not gathered."""
    transitions: list[np.ndarray]
    """Each other rank's, end to end."""


class _Played(NamedTuple):
    """One pool, after its rollout."""

    children: np.ndarray
    digests: np.ndarray
    found: Evaluations
    seconds: tuple[float, float]
    """By the clock: for all else, and for building costly children."""


class Worker:
    """Does one rank's work. All ranks call each public method together, with the same message.

    Attributes:
        threads: how many threads play on each of the (ranks,).
        deals_chunks: whether the pieces are chunks.
        builder: builds this rank's children, and holds what of the store is on its GPU.
        team: this rank's part in the learner's team. It is set once the store exists.
    """

    def __init__(
        self,
        world: World,
        workload: Workload,
        rollout: Rollout,
        devices: Sequence[Any],
        accelerator: Accelerator | None = None,
    ) -> None:
        """Allocate the node's store. Each of the `devices` gets a thread that plays."""
        self.store = SharedArray(world.node, (workload.n_slots, workload.genotype_size))
        self.team, self.accelerator = Team(), accelerator
        self._world, self._operators, self._rollout = world, workload.operators, rollout
        self._workload, self._gatherer = workload, Gatherer(world, rollout.fields)
        self._threads = Threads(workload.usable(devices))
        use = (accelerator, self._threads.devices, rollout.device_width, world.size)
        self.builder = Builder(workload, self.store.array, *use)
        facts = world.all_gather(np.array([len(self._threads.devices), self.builder.builds_ahead]))
        self.threads, self._root_builds_ahead = facts[:, 0], bool(facts[0, 1])
        self._nodes_threads = [int(self.threads[ranks].sum()) for ranks in world.nodes]
        self._tickets = Tickets(world) if workload.is_uneven and world.size > 1 else None
        self.deals_chunks = not rollout.is_separable or workload.match_size > 1
        self._context: dict[str, np.ndarray] = {}
        self._last_cut: dict[bytes, Pieces] = {}
        self._current: Submission
        self._given: Given | None = None
        self._kept: list[tuple[np.ndarray, Any]] = []  # Of the last batch with `keep`.
        self._share: Share
        self._error: BaseException | None = None  # The first, if the workload survives errors.

    @property
    def can_queue(self) -> bool:
        """Whether children may wait in queues, for whichever rank is free first.

        Not while the critical path is measured: the ranks may then be taking turns on few cores.
        """
        return self._tickets is not None and not self._world.watch.clock.is_running

    def serve(self) -> None:
        """On ranks other than 0, do as announced until told to close."""
        actions: dict[str, Callable[[Message], Any]]
        actions = {"play": self._accept_and_play, "commit": self.commit, "load": self.load}
        actions |= {"explain": lambda _: self.explain(), "regather": lambda _: self.regather()}
        actions |= {"build": self.build, "fetch": self.fetch, "train": lambda _: self.team.serve()}
        while (message := Message.from_bytes(self._world.broadcast())).command != "close":
            actions[message.command](message)
        self.close()

    def cut(self, recipes: np.ndarray) -> Pieces:
        """Return the pieces of a batch. Unlike the other methods, any rank may call this alone."""
        operators = recipes["operator"].tobytes()
        if operators not in self._last_cut:  # Most batches have the operators of the one before.
            self._last_cut = {operators: self._cut(recipes)}
        return self._last_cut[operators]

    def group(self, recipes: np.ndarray) -> Pieces:
        """Return the pieces of a batch that needs no chunks. Any rank may call this alone."""
        rollout, costly = self._rollout, self._operators.costly(recipes)
        grouped = costly & ~self.built_ahead(recipes)
        numbers = number_groups(recipes["operator"], grouped, self._operators.group_sizes)
        return Pieces(numbers, costly, rollout.chunk_size * rollout.chunks_at_once)

    def built_ahead(self, recipes: np.ndarray) -> np.ndarray:
        """Return which of the (n,) children rank 0 builds on its GPU. Any rank may call this."""
        return self._operators.costly_on_device(recipes) & self._root_builds_ahead

    def given_children(self, recipes: np.ndarray) -> np.ndarray:
        """Return the (n,) mask of those for which a batch's `given` genotypes stand."""
        return self.built_ahead(recipes) if self._root_builds_ahead else np.ones(len(recipes), bool)

    def accept(self, message: Message, given: np.ndarray | None = None) -> None:
        """Take in recipes, their players and changed context. Rank 0 sends out any `given` rows."""
        arrays = dict(message.arrays)
        recipes, players = arrays.pop("recipes").view(RECIPE), arrays.pop("players")
        least_take = int(arrays.pop("least_take"))
        self._given, self._error = None, None
        if message.options["keep"]:
            self._kept = []
        if "given" in arrays:
            is_given = self.given_children(recipes)
            self._given = pass_out(self._world, players, is_given, arrays.pop("given"), given)
        self._context.update(arrays)
        self._current = Submission(
            recipes, self.cut(recipes), players, least_take, **message.options
        )

    def build(self, message: Message) -> np.ndarray:
        """Build this rank's share of the recipes, and return all (n, weights) vectors on rank 0."""
        arrays, world = dict(message.arrays), self._world
        recipes, builders = arrays.pop("recipes").view(RECIPE), arrays.pop("players")
        self._context.update(arrays)
        self._given, self._current = None, Submission(recipes, self.group(recipes), builders)
        pools = self._current.pieces.pools_of(builders == world.rank, len(self._threads.devices))
        with world.busy_workers():
            built = self._threads.map(
                lambda pool, _: (pool.children, self._build(pool.children)[0]), pools
            )
        size = self._workload.genotype_size
        return return_built(world, built, np.arange(len(recipes)), builders, size)

    def fetch(self, message: Message) -> np.ndarray:
        """Return on rank 0 the (n, weights) genotypes of some children that were kept."""
        children, players = message.arrays["children"], message.arrays["players"]
        size = self._workload.genotype_size
        return return_built(self._world, self._kept, children, players, size)

    def explain(self) -> tuple[str, bool]:
        """Return the first report of a rank's error with these children, and if it is a refusal."""
        name, error = name_of(self._world.rank), self._error
        report = error and (f"{name} failed:\n{''.join(format_exception(error))}", False)
        report = (str(error), True) if isinstance(error, Refusal) else report
        text, is_refusal = next(filter(None, self._world.all_gather_json(report)))
        return text, is_refusal

    def play(self) -> Report:
        """Play this rank's children, and gather everyone's results on rank 0."""
        episodes = self._play_share()
        gathered = self._gather()
        if not self._current.transitions:
            return Report(gathered, [], [])
        sent = np.zeros(0, self._rollout.transition_dtype)
        if self._world.rank != 0:
            sent, episodes = np.concatenate([sent, *episodes]), []
        return Report(gathered, episodes, self._world.gather_uneven(sent)[1:])

    def regather(self) -> Gathered | None:
        """Gather the last results in their new layout, or return None if they have several."""
        return self._gather() if self._gatherer.learn_layout(self._share.results) else None

    def commit(self, message: Message) -> Transfers:
        """Write the accepted children into their slots, on every node."""
        accepted, store, transfers = Accepted(**message.arrays), self.store.array, Transfers()
        on_host = self.builder.store_played(accepted, self._kept, len(self._current.recipes))
        if len(self._world.nodes) > 1:
            costly = self._current.pieces.costly[accepted.children]
            transfers = store_foreign(self._world, store, accepted, costly, self._rebuild)
        self._publish(on_host)
        return transfers

    def load(self, message: Message) -> None:
        """Write given weights into given slots, on every node."""
        if self._world.node.rank == 0:
            self.store.array[message.arrays["slots"]] = message.arrays["genotypes"]
        self._publish(message.arrays["slots"])

    def close(self) -> None:
        """Stop the threads and free the store."""
        self._threads.close()
        del self.builder
        self._kept = []
        self.team.close()
        if self._tickets:
            self._tickets.free()
        self.store.free()
        self._world.watch.ending.beat(timeout=0)  # What follows may be a long wait for wandb.

    def _cut(self, recipes: np.ndarray) -> Pieces:
        if not self.deals_chunks:
            return self.group(recipes)
        rollout, costly = self._rollout, self._operators.costly(recipes)
        numbers = number_chunks(costly, rollout.chunk_size, self._workload.match_size)
        return Pieces(numbers, costly, rollout.chunks_at_once)

    def _accept_and_play(self, message: Message) -> None:
        self.accept(message)
        if self._current.training:
            self.team.serve()
        self.play()

    def _play_share(self) -> list[np.ndarray]:
        """Play what was dealt and then from the queues. Keep the share, and return its episodes."""
        current, devices = self._current, self._threads.devices
        # CPU time leaves out what other processes took. But a user's function may sleep.
        by_cpu = self._world.size > 1 and devices[0].platform == "cpu" and not self.can_queue
        began = time.process_time() if by_cpu else 0.0
        is_mine = current.players == self._world.rank
        pools: Iterable[Pool] = current.pieces.pools_of(is_mine, len(devices))
        if self._tickets and current.has_queues:
            pools = itertools.chain(pools, current.queued_pools(self._tickets, self._nodes_threads))
        with self._world.busy_workers():
            played = list(filter(None, self._threads.map(self._play_pool, pools)))
        plain, costly = (sum(pool.seconds[kind] for pool in played) for kind in range(2))
        scale = (time.process_time() - began) / (plain + costly) if played and by_cpu else 1.0
        results = [pool.found for pool in played]
        self._share = Share(
            np.concatenate([np.zeros(0, np.intp), *(pool.children for pool in played)]),
            np.concatenate([np.zeros(0, np.uint64), *(pool.digests for pool in played)]),
            [part._replace(transitions=[]) for part in results],
            (scale * plain, scale * costly),
        )
        return [rows for part in results for rows in part.transitions]

    def _play_pool(self, pool: Pool, device: Any) -> _Played | None:
        """Return a pool's results, or None after an error that the workload survives."""
        current, children, began = self._current, pool.children, time.perf_counter()
        recipes, context = current.recipes.take(children), self._context | {CHUNK_ENDS: pool.ends}
        starts, rows = recipes["seed"] if current.separate_starts else None, recipes["row"]
        try:
            chunk = None if self._given else self.builder.for_rollout(recipes, context, device)
            genotypes, costly_seconds = self._build(children) if chunk is None else (chunk, 0.0)
            found = self._rollout.play(genotypes, context, current.transitions, starts, rows)
            self._gatherer.check(found, len(children))
        except BaseException as error:
            self._world.watch.ending.leave_if_forked(error)
            if not self._workload.survives_errors or _is_an_interruption(error):
                raise
            self._error = error if self._error is None else self._error
            return None
        if current.keep:
            self._kept.append((children, genotypes))
        is_compared = current.keep and len(self._world.nodes) > 1
        digests = np.zeros(len(children), np.uint64)
        if is_compared:
            digests = digests_of(np.asarray(genotypes)[: len(children)])
        if chunk is not None and not (self.builder.is_resident and self._workload.stays_on_device):
            found = found._replace(transitions=list(map(np.asarray, found.transitions)))
        seconds = time.perf_counter() - began
        return _Played(children, digests, found, (seconds - costly_seconds, costly_seconds))

    def _build(self, children: np.ndarray) -> tuple[np.ndarray, float]:
        """Return the children's (n, weights) genotypes, and the seconds that costly ones took."""

        def built(children: np.ndarray) -> tuple[np.ndarray, float]:
            recipes, pieces = self._current.recipes, self._current.pieces.numbers
            return self.builder.on_host(recipes.take(children), self._context, pieces[children])

        if not self._given:
            return built(children)
        is_given = (places := self._given.places[children]) >= 0
        if is_given.all():
            return self._given.rows[places], 0.0
        genotypes = np.empty((len(children), self._workload.genotype_size), np.float32)
        genotypes[is_given] = self._given.rows[places[is_given]]
        genotypes[~is_given], seconds = built(children[~is_given])
        return genotypes, seconds

    def _rebuild(self, children: np.ndarray) -> np.ndarray:
        with jax.default_device(self._threads.devices[0]):
            recipes = self._current.recipes.take(children)
            return self._operators.build(recipes, self.store.array, self._context)

    def _gather(self) -> Gathered:
        current = self._current
        longest = None if current.has_queues else int(np.bincount(current.players).max())
        return self._gatherer.gather(self._share if self._error is None else None, longest)

    def _publish(self, slots: np.ndarray) -> None:
        self.store.synchronise()
        self.builder.publish(slots)


def _is_an_interruption(error: BaseException) -> bool:
    if isinstance(error, SystemExit):
        return is_in_a_signal_handler(walk_tb(error.__traceback__))
    return isinstance(error, KeyboardInterrupt)
