"""Several emitters as one, each with its share of the batch."""

import dataclasses
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from refqd_mpi.archives.base import Archive
from refqd_mpi.common.accelerator import Accelerator, Work
from refqd_mpi.common.memory import Need
from refqd_mpi.common.randomness import Streams
from refqd_mpi.common.trees import Arrays
from refqd_mpi.emitters.base import Batch, Build, Emitter, Evaluate, Feedback, Footprint
from refqd_mpi.evaluator.evaluator import Evaluator
from refqd_mpi.evaluator.recipes import Operator
from refqd_mpi.evaluator.rollout import Evaluations

Value = TypeVar("Value")


class Part(NamedTuple):
    """One emitter of a `Mixture`.

    Its `prefix` goes before the names of its operators, context, saved arrays, columns and random
    streams. Parts that have none of those names in common may all have the empty one.
    """

    emitter: Emitter
    prefix: str = ""

    def outward(self, named: Mapping[str, Value]) -> dict[str, Value]:
        """Return its own values under the names that they have in the mixture."""
        return {self.prefix + name: value for name, value in named.items()}

    def inward(self, named: Mapping[str, Value]) -> Mapping[str, Value]:
        """Return the mixture's values, with its own also under the names that it knows."""
        names = (name for name in named if self.prefix and name.startswith(self.prefix))
        return {**named, **{name.removeprefix(self.prefix): named[name] for name in names}}


class Mixture(Emitter):
    """Its batch is its parts' batches in turn, and its state is the tuple of their states.

    An operator's `row` counts within its part's batch. At most one part may have a trunk.
    """

    def __init__(self, parts: Sequence[Part]) -> None:
        self.parts = parts
        emitters = [part.emitter for part in parts]
        self.operators = _merged([p.outward(_operators_of(p)) for p in parts])
        self._ends = list(itertools.accumulate((e.n_children for e in emitters), initial=0))
        self.n_children, self.n_extra = self._ends[-1], sum(e.n_extra for e in emitters)
        self.needs_parents = any(e.needs_parents for e in emitters)
        self.learns = any(e.learns for e in emitters)
        self.needs_transitions = any(e.needs_transitions for e in emitters)
        self.stays_on_device = all(e.stays_on_device for e in emitters)
        self.learner = next((e.learner for e in emitters if e.learner), None)
        self.measured_columns = [p.prefix + n for p in parts for n in p.emitter.measured_columns]

    def init(self, first_child: np.ndarray, streams: Streams) -> tuple[Any, ...]:
        return tuple(p.emitter.init(first_child, streams.within(p.prefix)) for p in self.parts)

    def with_trunk(self, state: Any, trunk: np.ndarray) -> tuple[Any, ...]:
        return self._each(state, lambda emitter, its_state: emitter.with_trunk(its_state, trunk))

    def with_store(self, state: Any, store: np.ndarray) -> tuple[Any, ...]:
        return self._each(state, lambda emitter, its_state: emitter.with_store(its_state, store))

    def on_device(self, state: Any, accelerator: Accelerator) -> tuple[Any, ...]:
        return self._each(
            state, lambda emitter, its_state: emitter.on_device(its_state, accelerator)
        )

    def ask(self, state: Any, archive: Archive, streams: Streams) -> Batch:
        batches = [
            _outward(part, part.emitter.ask(its_state, archive, streams.within(part.prefix)))
            for part, its_state in zip(self.parts, state, strict=True)
        ]
        groups = [group for batch in batches for group in batch.groups]
        return Batch(groups, _merged([batch.context for batch in batches]))

    def tell(
        self, state: Any, feedback: Feedback, streams: Streams
    ) -> tuple[Any, dict[str, float]]:
        rows, states, columns = range(feedback.rows.start, feedback.rows.stop), [], []
        for part, its_state, ends in zip(
            self.parts, state, itertools.pairwise(self._ends), strict=True
        ):
            share = rows[slice(*ends)]
            told = feedback._replace(
                batch=_inward(part, feedback.batch),
                rows=slice(share.start, share.stop),
                evaluate=_evaluating(part, feedback.evaluate),
                build=_building(part, feedback.build),
            )
            after, figures = part.emitter.tell(its_state, told, streams.within(part.prefix))
            states.append(after)
            columns.append(part.outward(figures))
        return tuple(states), _merged(columns)

    def train(self, state: Any, archive: Archive, evaluator: Evaluator, streams: Streams) -> Any:
        return tuple(
            part.emitter.train(its_state, archive, evaluator, streams.within(part.prefix))
            for part, its_state in zip(self.parts, state, strict=True)
        )

    def trunk(self, state: Any) -> np.ndarray:
        trunks = (
            part.emitter.trunk(its_state) for part, its_state in zip(self.parts, state, strict=True)
        )
        return max(trunks, key=len)

    def measure(
        self, state: Any, archive: Archive, elites: Evaluations, evaluate: Evaluate
    ) -> list[float | None]:
        return [
            figure
            for part, its_state in zip(self.parts, state, strict=True)
            for figure in part.emitter.measure(
                its_state, archive, elites, _evaluating(part, evaluate)
            )
        ]

    def result(self, state: Any) -> dict[str, np.ndarray]:
        pairs = zip(self.parts, state, strict=True)
        return _merged([part.outward(part.emitter.result(its_state)) for part, its_state in pairs])

    def save(self, state: Any) -> dict[str, np.ndarray]:
        pairs = zip(self.parts, state, strict=True)
        return _merged([part.outward(part.emitter.save(its_state)) for part, its_state in pairs])

    def restore(self, arrays: Arrays) -> tuple[Any, ...]:
        return tuple(part.emitter.restore(part.inward(arrays)) for part in self.parts)

    def memory_needs(self) -> list[Need]:
        return [need for part in self.parts for need in part.emitter.memory_needs()]

    def gradient_work(self) -> tuple[Work, Work]:
        return max(part.emitter.gradient_work() for part in self.parts)  # One part has it all.

    def footprint(self) -> Footprint:
        networks, *sizes = zip(*(part.emitter.footprint() for part in self.parts), strict=True)
        return Footprint(_merged(list(map(Part.outward, self.parts, networks))), *map(sum, sizes))

    def _each(self, state: Any, change: Callable[[Emitter, Any], Any]) -> tuple[Any, ...]:
        pairs = zip(self.parts, state, strict=True)
        return tuple(change(part.emitter, its_state) for part, its_state in pairs)


def _merged(mappings: Sequence[Mapping[str, Value]]) -> dict[str, Value]:
    names = [name for mapping in mappings for name in mapping]
    if len(set(names)) < len(names):
        twice = sorted({name for name in names if names.count(name) > 1})
        raise ValueError(f"several parts of a Mixture use {', '.join(twice)}; give them prefixes")
    return {name: value for mapping in mappings for name, value in mapping.items()}


def _operators_of(part: Part) -> Mapping[str, Operator]:
    def reading_its_own(operator: Operator) -> Operator:
        def build(parents: np.ndarray, recipes: np.ndarray, context: Arrays) -> Any:
            return operator.build(parents, recipes, part.inward(context))

        if form := operator.on_device:
            arguments = form.arguments
            form = form._replace(
                arguments=lambda recipes, context, n: arguments(recipes, part.inward(context), n),
                own_context=tuple(part.prefix + name for name in form.own_context),
            )
        return dataclasses.replace(operator, build=build, on_device=form)

    operators = part.emitter.operators
    return {k: reading_its_own(x) for k, x in operators.items()} if part.prefix else operators


def _outward(part: Part, batch: Batch) -> Batch:
    """The shared operators, such as `stored`, keep their names."""
    groups, start = [], 0
    for group in batch.groups:
        name = part.prefix * (group.operator in part.emitter.operators) + group.operator
        rows = start + np.arange(len(group.parents)) if group.rows is None else group.rows
        groups.append(group._replace(operator=name, rows=rows))
        start += len(group.parents)
    return Batch(groups, part.outward(batch.context))


def _inward(part: Part, batch: Batch) -> Batch:
    groups = [g._replace(operator=g.operator.removeprefix(part.prefix)) for g in batch.groups]
    return Batch(groups, part.inward(batch.context))


def _building(part: Part, build: Build) -> Build:
    return lambda batch, purpose: build(_outward(part, batch), part.prefix + purpose)


def _evaluating(part: Part, evaluate: Evaluate) -> Evaluate:
    return lambda batch, purpose, transitions=False: evaluate(
        _outward(part, batch), part.prefix + purpose, transitions
    )
