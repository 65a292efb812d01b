"""A user's emitter with state.

Between calls the state is held as a checkpoint holds it, and each call gets a new copy. So a
resumed run sees the very types and values of an unbroken one, whatever the user changes in place.
"""

import contextlib
import dataclasses
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from refqd_mpi import emitter_definitions
from refqd_mpi.archives.base import Archive
from refqd_mpi.common.errors import Refusal
from refqd_mpi.common.memory import FLOAT, Need
from refqd_mpi.common.packing import pack, unpack
from refqd_mpi.common.randomness import Streams
from refqd_mpi.common.storage import pack_json, unpack_json
from refqd_mpi.common.trees import Arrays
from refqd_mpi.emitters.base import Batch, Emitter, Feedback, Footprint
from refqd_mpi.emitters.solutions import Solutions
from refqd_mpi.emitters.user import call_seeded, mutated
from refqd_mpi.evaluator.recipes import Offspring, Operator, OperatorTable
from refqd_mpi.policies.policy import Policy
from refqd_mpi.tasks.base import TaskSpec

_CHECKED_GENERATIONS = 3
"""In so many, `ask` and `tell` are called twice, and must repeat what they returned."""
_CHECKED_CHILDREN = 4
_KEEP_NOTHING = "keep all that changes in the state, and draw only from rng"


class _Asked(NamedTuple):
    archive: Archive
    state: Arrays
    batch: Batch


@dataclasses.dataclass(repr=False)
class Held:
    """The user's packed state, the store, and what the last `ask` has left for `tell`."""

    packed: Arrays
    store: np.ndarray = dataclasses.field(default_factory=lambda: np.zeros((0, 0), np.float32))
    asked: _Asked | None = None


class StatefulUserEmitter(Emitter):
    """Calls `init`, `ask` and `tell` on rank 0, and any `mutate` wherever a child is made.

    Its context is all bytes, so that a change of type or of a zero's sign is sent as a change.
    """

    def __init__(
        self,
        name: str,
        definition: emitter_definitions.StatefulEmitter,
        n_children: int,
        spec: TaskSpec,
        policy: Policy,
    ) -> None:
        """Messages call it `name`."""
        self._name, self._definition, self.n_children = name, definition, n_children
        self._size, self._clip = policy.head.n_weights, spec.clip
        self._columns = list(definition.columns)
        if definition.mutate is None:
            self.operators = {"listed": Operator(_listed, n_parents=0, vectorised=True)}
        else:
            self.operators = {f"mutate {n}": Operator(self._child, n) for n in range(3)}

    def init(self, first_child: np.ndarray, streams: Streams) -> Held:
        rng = streams.generator("init")
        state = call_seeded(self._definition.init, first_child.copy(), self.n_children, rng=rng)
        with self._naming("init"):
            packed = pack("state", state)
        self._figures(packed)  # So that a wrong column is refused before anything is evaluated.
        return Held(packed)

    def with_store(self, state: Held, store: np.ndarray) -> Held:
        return Held(state.packed, store)

    def ask(self, state: Held, archive: Archive, streams: Streams) -> Batch:
        state.asked = self._ask(state, archive, streams)
        return state.asked.batch

    def tell(
        self, state: Held, feedback: Feedback, streams: Streams
    ) -> tuple[Held, dict[str, Any]]:
        if feedback.rows.start == feedback.rows.stop:
            return state, self._figures(state.packed)
        assert state.asked is not None
        packed = self._tell(state.asked, feedback, streams)
        if streams.generation <= _CHECKED_GENERATIONS:
            self._check_repeats(state, packed, feedback, streams)
        return Held(packed, state.store), self._figures(packed)

    def save(self, state: Held) -> dict[str, np.ndarray]:
        return {**state.packed, "columns": pack_json(self._columns)}

    def restore(self, arrays: Arrays) -> Held:
        if "state/layout" not in arrays or unpack_json(arrays["columns"]) != self._columns:
            raise Refusal(
                f"{self._name} had other columns, or no state, when the run was saved. Undo that, "
                "or start a new run with another out"
            )
        with self._naming("resuming"):
            return Held(pack("state", unpack("state", arrays, copy=False)))

    def memory_needs(self) -> list[Need]:
        remedy = "emitter.env_batch_size, or give the emitter a mutate"
        sent = self.footprint().context_bytes
        return [Need("the genotypes from ask", 3 * sent, "rank", remedy)] if sent else []

    def footprint(self) -> Footprint:
        sent = 0 if self._definition.mutate else FLOAT * self.n_children * self._size
        return Footprint({}, saved_bytes=0, context_bytes=sent)

    def _ask(self, held: Held, archive: Archive, streams: Streams) -> _Asked:
        state, elites = unpack("state", held.packed), _elites(archive, held.store)
        rng, as_seeds = streams.generator("ask"), self._definition.mutate is not None
        answer = call_seeded(self._definition.ask, state, elites, self.n_children, rng=rng)
        with self._naming("ask"):
            if type(answer) is not tuple or len(answer) != 2 + as_seeds:
                wanted = "parents, arrays), since it has a mutate" if as_seeds else "genotypes)"
                raise Refusal(f"it should return (state, {wanted}")
            packed = _packed_successor(state, answer[0])
            batch = self._seeds(archive, *answer[1:]) if as_seeds else self._weights(answer[1])
            return _Asked(archive, packed, batch)

    def _weights(self, genotypes: Any) -> Batch:
        table, shape = _as_array(genotypes), (self.n_children, self._size)
        if table.shape != shape or table.dtype.kind not in "biuf":
            raise Refusal(f"the genotypes should be numbers of shape {shape}; got {_what(table)}")
        context = {"genotypes": np.array(table, np.float32, order="C").view(np.uint8)}
        return Batch([Offspring.without_parents("listed", self.n_children)], context)

    def _seeds(self, archive: Archive, parents: Any, arrays: Any) -> Batch:
        n, slots = self.n_children, archive.elite_slots
        chosen = np.zeros((n, 0), int) if parents is None else _as_array(parents)
        if chosen.shape not in ((n, 0), (n, 1), (n, 2)) or chosen.dtype.kind not in "iu":
            raise Refusal(
                f"the parents should be None, or integers of shape ({n}, 1) or ({n}, 2); got "
                f"{_what(chosen)}"
            )
        for stray in chosen[(chosen >= len(slots)) | (chosen < -len(slots))]:
            raise Refusal(f"it chose the parent {stray}, and there are {len(slots)} elites")
        group = Offspring(f"mutate {chosen.shape[1]}", slots[chosen])
        return Batch([group], pack("arrays", arrays))

    def _child(self, parents: np.ndarray, recipes: np.ndarray, context: Arrays) -> np.ndarray:
        assert self._definition.mutate is not None
        rng = np.random.Generator(np.random.SFC64(recipes["seed"][0]))
        arrays, number = unpack("arrays", context, copy=False), int(recipes["row"][0])
        return mutated(self._definition.mutate, parents[0], arrays, number, rng=rng)[None]

    def _tell(self, asked: _Asked, feedback: Feedback, streams: Streams) -> Arrays:
        state, elites = unpack("state", asked.state), _elites(feedback.archive, feedback.store)
        rng = streams.generator("tell")
        after = call_seeded(self._definition.tell, state, _children(feedback), elites, rng=rng)
        with self._naming("tell"):
            return _packed_successor(state, after)

    def _figures(self, packed: Arrays) -> dict[str, Any]:
        state, figures = unpack("state", packed, copy=False) if self._columns else None, {}
        for name in self._columns:
            if not (name in state if isinstance(state, dict) else hasattr(state, name)):
                raise Refusal(
                    f"{self._name} has the column {name}, so the states from init and tell need "
                    "an entry of that name. None leaves the column blank"
                )
            value = state[name] if isinstance(state, dict) else getattr(state, name)
            array = _as_array(value)
            if value is not None and (array.shape or array.dtype.kind not in "biuf"):
                raise Refusal(
                    f"{self._name}: the column {name} should be a number; got {_what(array)}"
                )
            figures[name] = int(array) if array.dtype.kind == "b" else array.item()
        return figures

    def _check_repeats(
        self, held: Held, told: Arrays, feedback: Feedback, streams: Streams
    ) -> None:
        """Go through the generation again. What `tell` has left elsewhere then reaches `ask`."""
        assert held.asked is not None
        asked = self._ask(held, held.asked.archive, streams)
        if not _are_same(_contents(asked), _contents(held.asked)):
            raise Refusal(f"{self._name}: asked twice, it gave other children; {_KEEP_NOTHING}")
        if self._definition.mutate and not self._makes_again(asked.batch, feedback):
            raise Refusal(
                f"{self._name}: from the same seed, mutate gave other children; it may read only "
                "its arguments, and draw only from rng"
            )
        if not _are_same(self._tell(asked, feedback, streams), told):
            raise Refusal(f"{self._name}: told twice, it gave another state; {_KEEP_NOTHING}")

    def _makes_again(self, batch: Batch, feedback: Feedback) -> bool:
        """Return whether some children come out here as they did on the ranks that played them."""
        rows = np.unique(np.linspace(0, self.n_children - 1, _CHECKED_CHILDREN).astype(int))
        operators, (group,) = OperatorTable(self.operators), batch.groups
        recipes = operators.recipes([group], feedback.seeds[feedback.rows])
        made = self._clip(operators.build(recipes[rows], feedback.store, batch.context))
        slack = 1e-4 * np.abs(made[np.isfinite(made)]).max(initial=0)  # For another processor.
        played = feedback.fetch(feedback.rows.start + rows)
        return np.allclose(played, made, 0, slack, equal_nan=True)

    @contextlib.contextmanager
    def _naming(self, step: str) -> Iterator[None]:
        try:
            yield
        except Refusal as refusal:
            raise Refusal(f"{self._name}, in {step}: {refusal}") from None


def _listed(_parents: np.ndarray, recipes: np.ndarray, context: Arrays) -> np.ndarray:
    return context["genotypes"].view(np.float32)[recipes["row"]]


def _elites(archive: Archive, store: np.ndarray) -> Solutions:
    fitness, descriptors, slots = archive.elites
    scores = {"fitnesses": fitness, "descriptors": descriptors}
    return Solutions(scores, lambda rows: store[slots[rows]], np.arange(len(slots)))


def _children(feedback: Feedback) -> Solutions:
    entries, added = feedback.entries, feedback.added
    scores = {
        "fitnesses": np.where(entries.finite, entries.fitness, -np.inf),
        "descriptors": entries.descriptors,
        "status": added.status.astype(int),
        "improvement": added.improvement,
        "extras": {name: rows[entries.slots] for name, rows in feedback.extras.items()},
    }
    return Solutions(scores, feedback.fetch, np.arange(len(entries.slots))[feedback.rows])


def _packed_successor(state: Any, after: Any) -> Arrays:
    """A state of another kind shows a forgotten `return`, or further values beside the state."""

    def kind(value: Any) -> type | None:
        is_leaf = isinstance(value, int | float) or hasattr(type(value), "dtype")
        return None if is_leaf else type(value)

    if state is not None and kind(after) is not kind(state):
        raise Refusal(
            f"it was given a state of type {type(state).__name__}, and returned one of type "
            f"{type(after).__name__}"
        )
    return pack("state", after)


def _as_array(value: Any) -> np.ndarray:
    try:
        return np.asarray(value)
    except ValueError:  # Its rows differ in length.
        return np.empty(len(value), object)


def _what(array: np.ndarray) -> str:
    return f"{array.dtype} of shape {array.shape}"


def _contents(asked: _Asked) -> Arrays:
    return {**asked.state, **asked.batch.context, "parents": asked.batch.groups[0].parents}


def _are_same(one: Arrays, other: Arrays) -> bool:
    pairs = zip(one.values(), other.values(), strict=True)
    return list(one) == list(other) and all(itertools.starmap(np.array_equal, pairs))
