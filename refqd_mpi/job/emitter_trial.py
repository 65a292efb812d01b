"""`doctor`'s trial of a user's emitter: a short run on made-up scores, unbroken and resumed.

In the second run, the user's modules are imported anew wherever a real run has another process:
for the ranks that call `mutate`, and after the checkpoint. So nothing but the state carries over.
"""

import contextlib
import dataclasses
import sys
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

from refqd_mpi.algorithms.map_elites.generation import recipes_of
from refqd_mpi.archives.base import Archive, Entries
from refqd_mpi.archives.cell_archive import CellArchive
from refqd_mpi.archives.cells import Cells
from refqd_mpi.common.errors import Refusal
from refqd_mpi.common.randomness import Streams
from refqd_mpi.common.trees import Arrays
from refqd_mpi.common.user_code import blaming, import_module_of
from refqd_mpi.common.user_files import user_sources
from refqd_mpi.emitters.base import Batch, Emitter, Feedback
from refqd_mpi.evaluator.recipes import OperatorTable, digest
from refqd_mpi.evaluator.rollout import Evaluations
from refqd_mpi.tasks.base import TaskSpec

GENERATIONS, _SAVED_AT = 24, 7
_N_CELLS = 16
_COMPARED = 8
"""The children that are made in each generation, besides those that are kept."""


@dataclasses.dataclass
class EmitterTrial:
    """Tries the emitter at the import path `name`, which `build` makes from the imported module.

    Attributes:
        genotypes: (n, weights), the random ones of generation 0.
        fitnesses: some that the task has given, near which the made-up ones lie.
        extras: (n, ...), some that it has given, which the children get in turn.
    """

    name: str
    build: Callable[[], Any]
    spec: TaskSpec
    genotypes: np.ndarray
    fitnesses: np.ndarray
    extras: Arrays

    def run(self) -> bool:
        """Raise a `Refusal` that names its fault, or return whether it could be imported anew."""
        with blaming(self.name):
            whole = list(self._generations(contextlib.nullcontext))
        try:
            with self._imported_anew():
                is_importable = True
        except Refusal:
            is_importable = False
        anew = self._imported_anew if is_importable else contextlib.nullcontext
        number = 0
        with contextlib.closing(self._generations(anew)) as resumed:
            try:
                with blaming(self.name):
                    while number < GENERATIONS and next(resumed) == whole[number]:
                        number += 1
                problem = "the same seed gave other children, or another state"
            except Refusal as refusal:
                problem = f"it failed ({refusal})"
        if number == GENERATIONS:
            return is_importable
        place = "after a resume" if number >= _SAVED_AT else "in another process"
        raise Refusal(
            f"{place}, {problem}; keep nothing in globals or on objects, and draw only from rng"
        )

    def _generations(self, anew: Callable[[], Any]) -> Any:
        """Yield the digests of each generation from 1. `anew` stands for each new process."""
        is_broken = anew is not contextlib.nullcontext
        saved, archive, store = None, *self._first_archive()
        for numbers in (range(1, _SAVED_AT + 1), range(_SAVED_AT + 1, GENERATIONS + 1)):
            with anew():
                workers = OperatorTable(self.build().operators)
            with anew():
                if saved is None:
                    emitter: Emitter = self.build()
                    state = emitter.init(self.genotypes[0], Streams(0))
                elif is_broken:
                    emitter = self.build()
                    state = emitter.restore(saved)
                state = emitter.with_store(state, store)
                for number in numbers:
                    streams = Streams(0, number)
                    batch = emitter.ask(state, archive, streams)
                    feedback, made = self._play(workers, batch, archive, store, streams)
                    state, archive = emitter.tell(state, feedback, streams)[0], feedback.archive
                    saved = emitter.save(state)
                    yield [digest(made), *map(digest, saved.values())]

    def _first_archive(self) -> tuple[Archive, np.ndarray]:
        n, size = self.genotypes.shape
        store = np.zeros((_N_CELLS + max(n, self.build().n_children), size), np.float32)
        store[:n] = self.genotypes
        cells = Cells(self._scores(np.arange(_N_CELLS), Streams(1)).descriptors)
        empty = CellArchive.empty(cells, np.dtype(self.spec.fitness_dtype))
        return empty.add(self._scores(np.arange(n), Streams(0)))[0], store

    def _scores(self, slots: np.ndarray, streams: Streams) -> Entries:
        """The fitnesses rise and fall, so that at times many children are kept, or none."""
        rng, spec, n = streams.generator("scores"), self.spec, len(slots)
        sound = self.fitnesses[np.isfinite(self.fitnesses)].astype(float)
        centre, spread = (sound.mean(), sound.std() or 1.0) if len(sound) else (0.0, 1.0)
        level = -5 if streams.generation % 10 in (5, 6) else streams.generation / 2
        fitness = centre + spread * (level + rng.standard_normal(n))
        places = rng.uniform(spec.descriptor_low, spec.descriptor_high, (n, spec.descriptor_size))
        return Entries(fitness.astype(spec.fitness_dtype), places.astype(np.float32), slots)

    def _play(
        self,
        workers: OperatorTable,
        batch: Batch,
        archive: Archive,
        store: np.ndarray,
        streams: Streams,
    ) -> tuple[Feedback, np.ndarray]:
        """Score a batch and store its elites. Return the feedback, and the children made."""
        recipes = recipes_of(batch, workers, streams, "children")
        n = len(recipes)

        def build(rows: np.ndarray) -> np.ndarray:
            children = workers.build(recipes[rows], store, batch.context)
            if not np.isfinite(children).all():
                raise Refusal("its children have values that are not finite")
            return self.spec.clip(children)

        entries = self._scores(np.setdiff1d(np.arange(len(store)), archive.slots)[:n], streams)
        archive, added = archive.add(entries)
        rows = np.flatnonzero(added.is_elite | (np.arange(n) % max(1, n // _COMPARED) == 0))
        store[entries.slots[rows]] = made = build(rows)
        if not np.array_equal(build(rows[::-1]), made[::-1]):
            raise Refusal("the same seed gave other children; draw only from rng")
        feedback = Feedback(
            batch=batch,
            seeds=recipes["seed"],
            evaluations=Evaluations(entries.fitness, entries.descriptors, np.ones(n, int), []),
            entries=entries,
            added=added,
            rows=slice(0, n),
            archive=archive,
            fetch=build,
            store=store,
            evaluate=_never_called,
            build=_never_called,
            extras={k: np.resize(x, (len(store), *x.shape[1:])) for k, x in self.extras.items()},
        )
        return feedback, made

    @contextlib.contextmanager
    def _imported_anew(self) -> Iterator[None]:
        names = [
            name
            for name in user_sources(self.name.partition(":")[0])
            if str(getattr(sys.modules.get(name), "__file__", "")).endswith(".py")
        ]
        modules = {name: sys.modules.pop(name) for name in names}
        try:
            import_module_of(self.name)
            jax.config.update("jax_enable_x64", False)  # As at any start.
            yield
        finally:
            sys.modules.update(modules)


def _never_called(*_: Any, **__: Any) -> Any:
    raise AssertionError("a user's emitter asks for nothing but its children")
