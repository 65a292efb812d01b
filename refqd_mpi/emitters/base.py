"""What MAP-Elites needs of an emitter: it is asked for children, and told what became of them."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from types import MappingProxyType
from typing import Any, NamedTuple, Protocol

import numpy as np

from refqd_mpi.archives.base import AddInfo, Archive, Entries
from refqd_mpi.common.accelerator import Accelerator, Work
from refqd_mpi.common.memory import Need
from refqd_mpi.common.randomness import Streams
from refqd_mpi.common.team import Training
from refqd_mpi.common.trees import Arrays
from refqd_mpi.evaluator.evaluator import Evaluator
from refqd_mpi.evaluator.recipes import Offspring, Operator
from refqd_mpi.evaluator.rollout import Evaluations
from refqd_mpi.policies.network import Network


class Batch(NamedTuple):
    """Children to make, in groups by operator, and the arrays that those operators read."""

    groups: list[Offspring]
    context: Arrays

    def made_by(self, operator: str) -> np.ndarray:
        """Return the (children,) mask of that operator's children."""
        sizes = [len(group.parents) for group in self.groups]
        return np.repeat([group.operator == operator for group in self.groups], sizes)


class Evaluate(Protocol):
    """Scores a batch that does not enter the archive. Its seeds derive from the `purpose`."""

    def __call__(self, batch: Batch, purpose: str, transitions: bool = False) -> Evaluations: ...


class Build(Protocol):
    """Has all ranks build a batch that is not played, and returns its (n, weights) vectors."""

    def __call__(self, batch: Batch, purpose: str) -> np.ndarray: ...


class Feedback(NamedTuple):
    """What became of a generation's children. It covers those of all parts of a `Mixture`."""

    batch: Batch
    seeds: np.ndarray
    """The (children, 2) seeds of their recipes."""
    evaluations: Evaluations
    """Each child's first episode."""
    entries: Entries
    """What the archive was offered: the children's mean scores, and the slots of those it kept."""
    added: AddInfo
    rows: slice
    """The children that this emitter was asked for: none, if the batch was random or `init`'s."""
    archive: Archive
    """As it is after this generation."""
    fetch: Callable[[np.ndarray], np.ndarray]
    """Gives the (n, weights) genotypes that (n,) children were played with, even rejected ones."""
    store: np.ndarray
    """The (slots, weights) genotypes, which the archive's slots index. It is read-only.

    It is empty for an emitter that `stays_on_device`.
    """
    evaluate: Evaluate
    build: Build
    extras: Arrays = MappingProxyType({})
    """The task's (slots, ...) extras, of the evaluations that the slots' scores are of."""


class Footprint(NamedTuple):
    """An emitter's sizes, for the forecast of `typ=dry`."""

    networks: dict[str, Network]
    saved_bytes: int
    """Its part of a checkpoint, at most."""
    context_bytes: int
    """What it sends each generation."""
    slot_bytes: int = 0
    """What it keeps besides for each slot in use, on rank 0 and in a checkpoint."""


class Emitter(ABC):
    """Makes the children of MAP-Elites. Every rank uses its `operators`, and rank 0 its methods.

    It keeps no state of its own: each method takes the state, and those that change it return a
    new one. All chance comes from the `streams`. Only `ask` is required; the defaults are those of
    an emitter that has no state and learns nothing.
    """

    operators: Mapping[str, Operator]
    n_children: int
    """The size of the batch that `ask` returns."""
    needs_parents = True
    """If so, random genotypes take the place of its children while the archive has no elite."""
    learns = False
    """Whether it needs the children's transitions, and has something to `train`."""
    needs_transitions = False
    """Whether it needs them although it has nothing to train."""
    stays_on_device = False
    """Whether `tell` leaves the store and the transitions unread, so that a GPU can keep them."""
    learner: Training | None = None
    """What `train` passes to the evaluator's team, so that several ranks can share it."""
    n_extra = 0
    """The evaluations that `tell` asks for in a generation. They count against the budget."""
    measured_columns: Sequence[str] = ()
    """The names of the figures from `measure`."""

    def init(self, first_child: np.ndarray, streams: Streams) -> Any:
        """Return the first state, given a (weights,) genotype: a random one, or `init`'s best."""
        return None

    def with_trunk(self, state: Any, trunk: np.ndarray) -> Any:
        """Return a first state whose `trunk` is that of the run named by `init`."""
        return state

    def with_store(self, state: Any, store: np.ndarray) -> Any:
        """Return a new or restored state that can read the run's (slots, weights) genotypes."""
        return state

    def on_device(self, state: Any, accelerator: Accelerator) -> Any:
        """Return a new or restored state that lives on rank 0's GPU, as its context then may."""
        return state

    @abstractmethod
    def ask(self, state: Any, archive: Archive, streams: Streams) -> Batch:
        """Return this generation's children."""

    def tell(
        self, state: Any, feedback: Feedback, streams: Streams
    ) -> tuple[Any, dict[str, float]]:
        """Return the next state, and its columns of metrics.csv, which are always the same."""
        return state, {}

    def train(self, state: Any, archive: Archive, evaluator: Evaluator, streams: Streams) -> Any:
        """Learn from all that it was told. The evaluator may be at work, so submit nothing."""
        return state

    def trunk(self, state: Any) -> np.ndarray:
        """Return the (weights,) trunk that all policies share, or an empty one."""
        return np.zeros(0, np.float32)

    def measure(
        self, state: Any, archive: Archive, elites: Evaluations, evaluate: Evaluate
    ) -> list[float | None]:
        """Return its `measured_columns`, given fresh evaluations of the archive's `elites`."""
        return []

    def result(self, state: Any) -> dict[str, np.ndarray]:
        """Return what it adds to archive.npz."""
        return {}

    def save(self, state: Any) -> dict[str, np.ndarray]:
        """Return all that `restore` needs, for a checkpoint."""
        return {}

    def restore(self, arrays: Arrays) -> Any:
        """Return the state that saved these arrays."""
        return None

    def memory_needs(self) -> list[Need]:
        """Return what it needs much memory for, so that a job too large is refused at once."""
        return []

    def gradient_work(self) -> tuple[Work, Work]:
        """Return what a GPU could take over of its training, and of its mutations."""
        return Work(), Work()

    def footprint(self) -> Footprint:
        """Return its sizes."""
        return Footprint({}, saved_bytes=0, context_bytes=0)
