"""One rank's part in evaluating: it builds and plays its chunks, and keeps its node's store."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from queue import LifoQueue
from traceback import format_exception, walk_tb
from typing import Any, NamedTuple

import jax
import numpy as np

from refqd_mpi.cluster.group import SharedArray
from refqd_mpi.cluster.reports import name_of
from refqd_mpi.cluster.signals import is_in_a_signal_handler
from refqd_mpi.cluster.world import World
from refqd_mpi.common.team import Team
from refqd_mpi.evaluator.dealing import children_of, deal, make_chunks, pool
from refqd_mpi.evaluator.device_store import DeviceStore
from refqd_mpi.evaluator.gathering import Gatherer
from refqd_mpi.evaluator.messages import Message
from refqd_mpi.evaluator.recipes import RECIPE, digest
from refqd_mpi.evaluator.rollout import Evaluations, Rollout
from refqd_mpi.evaluator.workload import Workload


@dataclass
class Submission:
    """The children of one call of `Evaluator.submit`, as every rank knows them."""

    recipes: np.ndarray
    assignments: list[list[np.ndarray]]
    """Each rank's chunks."""
    keeps: bool
    transitions: bool
    separate_starts: bool = False
    given: dict[int, np.ndarray] = field(default_factory=dict)
    """This rank's chunks of genotypes by their first child, if rank 0 has dealt them out."""
    built: dict[int, np.ndarray] = field(default_factory=dict)
    """If it `keeps` them, the weights of the children that this rank played."""
    played: list[Evaluations] = field(default_factory=list)
    """This rank's results without their transitions, in the order of its chunks."""
    error: BaseException | None = None
    """This rank's first error, if the workload survives errors."""

    def __post_init__(self) -> None:
        self.children = list(map(children_of, self.assignments))
        """Each rank's children, in the order of its chunks."""
        self.digests = np.zeros(len(self.recipes), np.uint64)


class Report(NamedTuple):
    """What rank 0 has gathered."""

    records: np.ndarray
    """(ranks, most children of any rank), in the order of each rank's chunks."""
    root_transitions: list[np.ndarray]
    """Rank 0's, by episode. They may be a gigabyte of frames, so they are not gathered."""
    transitions: list[np.ndarray]
    """Each other rank's, end to end."""


class Transfers(NamedTuple):
    """Counts what a commit had to send."""

    sent: int
    """Genotypes that crossed between nodes as weights."""
    repaired: int
    """Those among them whose rebuild had the wrong digest."""


class Worker:
    """Does one rank's work. All ranks call each public method together, with the same message."""

    def __init__(
        self,
        world: World,
        workload: Workload,
        rollout: Rollout,
        devices: Sequence[Any],
        accelerator: Any | None = None,
        team: Team | None = None,
    ) -> None:
        """Allocate the node's store. Each of the `devices` gets a thread that plays chunks."""
        self.store = SharedArray(world.node, (workload.n_slots, workload.genotype_size))
        self.team, self.device_store = team or Team(), None
        if workload.store_on_device and world.rank == 0 and accelerator is not None:
            self.device_store = DeviceStore(self.store.array, accelerator)
        self.current = Submission(np.zeros(0, RECIPE), [], keeps=False, transitions=False)
        self._world, self._operators, self._rollout = world, workload.operators, rollout
        self._context: dict[str, np.ndarray] = {}
        self._workload, self._gatherer = workload, Gatherer(world, rollout.fields)
        devices = self._devices = workload.usable(devices)
        self._threads = ThreadPoolExecutor(len(devices)) if len(devices) > 1 else None
        self._idle: LifoQueue[Any] = LifoQueue()  # Reuses the devices that have compiled.
        for device in reversed(devices):
            self._idle.put(device)

    def serve(self) -> None:
        """On ranks other than 0, do as announced until told to close."""
        actions: dict[str, Callable[[Message], Any]]
        actions = {"play": self._accept_and_play, "commit": self.commit, "load": self.load}
        actions |= {"explain": lambda _: self.explain(), "regather": lambda _: self.regather()}
        actions["train"] = lambda _: self.team.serve()
        while (message := Message.from_bytes(self._world.broadcast())).command != "close":
            actions[message.command](message)
        self.close()

    def accept(self, message: Message, given: np.ndarray | None = None) -> None:
        """Take in recipes and the context that has changed. Rank 0 deals out any `given` rows."""
        arrays, options = dict(message.arrays), message.options
        recipes = arrays.pop("recipes").view(RECIPE)
        self._context.update(arrays)
        costly = self._operators.costly(recipes)
        chunks = make_chunks(costly, self._rollout.chunk_size, self._workload.match_size)
        assignments = deal(chunks, self._world.size, options["root_is_busy"])
        self.current = Submission(
            recipes,
            assignments,
            options["keeps"],
            options["transitions"],
            options["separate_starts"],
        )
        if "given" not in options:
            return
        dtype, width = options["given"]
        if given is None:
            rows = np.empty((len(self.current.children[self._world.rank]), width), dtype)
            self._world.exchange([], [(0, rows)])
        else:
            rows, *others = (given[children] for children in self.current.children)
            self._world.exchange(enumerate(others, start=1), [])
        for chunk in assignments[self._world.rank]:
            self.current.given[chunk[0]], rows = rows[: len(chunk)], rows[len(chunk) :]

    def explain(self) -> list[str | None]:
        """Return each rank's report of its error with these children, or None where it had none."""
        name, error = name_of(self._world.rank), self.current.error
        report = error and f"{name} failed:\n{''.join(format_exception(error))}"
        return self._world.all_gather_json(report)

    def play(self) -> Report:
        """Play this rank's chunks, and gather everyone's results on rank 0."""
        current, chunks = self.current, self.current.assignments[self._world.rank]
        each = self._threads.map if self._threads else map
        pools = pool(chunks, self._rollout.chunks_at_once, len(self._devices))
        with self._world.busy_workers():
            played = list(filter(None, each(self._play_chunks, pools)))
        current.played = [part._replace(transitions=[]) for part in played]
        records = self._gather()
        if not current.transitions:
            return Report(records, [], [])
        episodes = [rows for part in played for rows in part.transitions]
        sent = np.zeros(0, self._rollout.transition_dtype)
        if self._world.rank != 0:
            sent, episodes, played = np.concatenate([sent, *episodes]), [], []
        return Report(records, episodes, self._world.gather_uneven(sent)[1:])

    def regather(self) -> np.ndarray | None:
        """Gather the last results in their new layout, or return None if they have several."""
        return self._gather() if self._gatherer.learn_layout(self.current.played) else None

    def commit(self, message: Message) -> Transfers:
        """Write the accepted children into their slots, on every node."""
        children, slots = message.arrays["children"], message.arrays["slots"]
        world, store = self._world, self.store.array
        rank_of = {c: rank for rank, played in enumerate(self.current.children) for c in played}
        sources = [rank_of[child] for child in children.tolist()]
        costly = self._operators.costly(self.current.recipes[children])

        def writer(node: Sequence[int], index: int) -> int:
            """Return who writes a child on a node: the rank that has it, or else each in turn."""
            return sources[index] if sources[index] in node else node[index % len(node)]

        this_node = next(node for node in world.nodes if world.rank in node)
        lacking = np.zeros(len(children), bool)
        for index, child in enumerate(children.tolist()):
            if writer(this_node, index) != world.rank:
                continue
            if child in self.current.built:
                store[slots[index]] = self.current.built[child]
            elif costly[index]:
                lacking[index] = True
            else:
                store[slots[index]] = self._rebuild(child)
                lacking[index] = digest(store[slots[index]]) != message.arrays["digests"][index]

        wanted = np.argwhere(world.all_gather(lacking)).tolist() if len(world.nodes) > 1 else []
        world.exchange(
            [
                (rank, self.current.built[children[i]])
                for rank, i in wanted
                if sources[i] == world.rank
            ],
            [(sources[i], store[slots[i]]) for rank, i in wanted if rank == world.rank],
        )
        self._publish(slots)
        return Transfers(len(wanted), sum(not costly[index] for _, index in wanted))

    def load(self, message: Message) -> None:
        """Write given weights into given slots, on every node."""
        if self._world.node.rank == 0:
            self.store.array[message.arrays["slots"]] = message.arrays["genotypes"]
        self._publish(message.arrays["slots"])

    def close(self) -> None:
        """Stop the threads and free the store."""
        if self._threads:
            self._threads.shutdown()
        self.device_store = None
        self.team.close()
        self.store.free()
        self._world.watch.ending.beat(timeout=0)  # What follows may be a long wait for wandb.

    def _gather(self) -> np.ndarray:
        current = self.current
        digests, longest = (
            current.digests[current.children[self._world.rank]],
            max(map(len, current.children)),
        )
        return self._gatherer.gather(
            current.played if current.error is None else None, digests, longest
        )

    def _publish(self, slots: np.ndarray) -> None:
        self.store.synchronise()
        if self.device_store:
            self.device_store.copy_from(self.store.array, slots)

    def _accept_and_play(self, message: Message) -> None:
        self.accept(message)
        if message.options["root_is_busy"]:
            self.team.serve()
        self.play()

    def _rebuild(self, child: int) -> np.ndarray:
        with jax.default_device(self._devices[0]):
            recipe = self.current.recipes[child : child + 1]
            return self._operators.build(recipe, self.store.array, self._context)[0]

    def _build(self, chunks: Sequence[np.ndarray], device: Any) -> np.ndarray:
        if self.current.given:
            return np.concatenate([self.current.given[chunk[0]] for chunk in chunks])
        copy, store = self.device_store, self.store.array
        near = copy if copy and copy.device == device else None
        ends = np.cumsum(list(map(len, chunks)))
        children = np.empty((ends[-1], store.shape[1]), np.float32)
        for chunk, rows in zip(chunks, np.split(children, ends), strict=False):
            self._operators.build(self.current.recipes[chunk], store, self._context, near, out=rows)
        return children

    def _play_chunks(self, chunks: Sequence[np.ndarray]) -> Evaluations | None:
        """Return the chunks' results, or None after an error that the workload survives."""
        current, children, device = self.current, np.concatenate(chunks), self._idle.get()
        try:
            with jax.default_device(device):
                recipes, genotypes = current.recipes[children], self._build(chunks, device)
                starts, rows = recipes["seed"] if current.separate_starts else None, recipes["row"]
                found = self._rollout.play(
                    genotypes, self._context, current.transitions, starts, rows
                )
            self._gatherer.check(found, len(children))
        except BaseException as error:
            self._world.watch.ending.leave_if_forked(error)
            if not self._workload.survives_errors or _is_an_interruption(error):
                raise
            current.error = error if current.error is None else current.error
            return None
        finally:
            self._idle.put(device)
        if current.keeps:
            current.built.update(zip(children.tolist(), genotypes, strict=True))
            current.digests[children] = np.fromiter(map(digest, genotypes), np.uint64)
        return found


def _is_an_interruption(error: BaseException) -> bool:
    if isinstance(error, SystemExit):
        return is_in_a_signal_handler(walk_tb(error.__traceback__))
    return isinstance(error, KeyboardInterrupt)
