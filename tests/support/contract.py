"""What every method of MAP-Elites must satisfy, as checks that need nothing but its name."""

import contextlib
import dataclasses
import math
import os
from collections import defaultdict
from pathlib import Path

import jax.monitoring
import numpy as np
import pytest

from refqd_mpi.algorithms.map_elites.algorithm import MapElites
from refqd_mpi.algorithms.map_elites.generation import recipes_of
from refqd_mpi.archives.base import Entries, Status
from refqd_mpi.archives.cells import Cells
from refqd_mpi.cli import train
from refqd_mpi.common.randomness import Streams
from refqd_mpi.config.composition import compose, settable_fields, validate
from refqd_mpi.run.settings import flatten
from tests.support.jobs import assert_same_run, column, replace, small

SAVED_AT, LAST = 4, 7
"""A period has 3 generations, so the checkpoint is in mid-period, and a period ends after it."""


def tiny(emitter, catalog):
    """Return the words of a quick run, from the preset's own settings and the actions it needs."""
    preset = validate(compose([f"emitter={emitter}", "task=toy"], catalog)).emitter
    task = "toy-v5" if preset.needs_actions == "discrete" else "toy"
    chosen = [f"emitter={emitter}", f"task={task}"]
    fields = settable_fields(compose(chosen, catalog))
    # The square root shrinks a count whose meaning is not known here, and keeps counts in order.
    counts = flatten({"emitter": preset.model_dump()}).items()
    roots = [f"{key}={math.ceil(n**0.5)}" for key, n in counts if type(n) is int and n > 4]
    known = [word for other in ("PGA-ME", "Ref-DQN-ME") for word in small(other, task)]
    # Some of the toy's episodes fail. Its rewards are not negative, which DCRL requires.
    toy = ["task.clips=true", "task.poison=reward", "task.poisoned_above=0.6"]
    # The game is played in Python, so its episodes are short. The buffer still wraps around.
    game = ["task.episode_len=9", "emitter.replay_buffer_size=251"] * (task == "toy-v5")
    words = replace(roots, *known, *toy, *game, "task.random_starts=false")
    return chosen + [word for word in words if word.partition("=")[0] in fields]


@dataclasses.dataclass
class Record:
    """What was seen of a run in this process. The lists have one item for each generation."""

    words: list
    folder: Path
    capacity: int = 0
    n_slots: int = 0
    archives: list = dataclasses.field(default_factory=list)
    unearned: list = dataclasses.field(default_factory=list)
    """The slots of elites whose stored genotype has never been seen to get the stored score."""
    compiled: list = dataclasses.field(default_factory=list)
    """The names of the functions that were compiled, or fetched from the disk cache."""
    batches: tuple = ()
    """The recipes, context and children of the batch after the last, asked for twice."""


def recorded_run(words, folder, world, catalog):
    """Run to generation `LAST`, keep the checkpoint of `SAVED_AT`, and return the `Record`."""
    record, earned, step = Record(words, folder), defaultdict(set), MapElites.step

    def watched(algorithm, evaluator, state, number):
        with _compilations() as compiled:
            state, row = step(algorithm, evaluator, state, number)
            now = algorithm._generation(evaluator, state, number + 1)
            replaying = dataclasses.replace(now, trunk=state.trunk)
            record.unearned.append(_unearned(state.archive, replaying, earned))
        record.compiled.append(compiled)
        record.archives.append(state.archive)
        record.capacity = algorithm._settings.capacity(len(state.cells))
        record.n_slots = len(evaluator.genotypes)
        if number == LAST:
            record.batches = tuple(_batch(algorithm._emitter, state, now, n) for n in (1, -1))
        return state, row

    with pytest.MonkeyPatch.context() as patch:
        # Each thread compiles for itself, as it first meets a chunk, which is up to chance.
        patch.setattr(os, "sched_getaffinity", lambda _: {0}, raising=False)
        patch.setattr(MapElites, "step", watched)
        length = [f"generations={LAST}", f"checkpoint_generations={SAVED_AT}"]
        assert train.run(world, [*words, *length, f"out={folder}"], catalog) == 0
    return record


@contextlib.contextmanager
def _compilations():
    names = []

    def listen(event, _seconds, fun_name=None, **_):
        if event.endswith("backend_compile_duration"):
            names.append(fun_name)

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield names
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)


def _scores(entries):
    """Return each entry's slot, with its fitness and descriptor as one tuple."""
    columns = np.column_stack([entries.fitness, entries.descriptors])
    return list(zip(entries.slots.tolist(), map(tuple, columns.tolist()), strict=True))


def _unearned(archive, generation, earned):
    """Play all that is stored. A shared trunk changes, so `earned` keeps the earlier scores too."""
    store = generation.evaluator.genotypes
    for slot, score in _scores(generation.replay(archive.slots, "contract")[0]):
        earned[store[slot].tobytes()].add(score)
    claimed = _scores(archive.elites) + _scores(archive.reported.elites)
    return [slot for slot, score in claimed if score not in earned[store[slot].tobytes()]]


def _batch(emitter, state, generation, direction):
    """Ask for a batch. Make its cheap children in that direction, and its costly ones at once."""
    batch = emitter.ask(state.emitter, state.archive, generation.streams)
    recipes = recipes_of(batch, generation.operators, generation.streams, "children")
    costly, order = generation.operators.costly(recipes), np.arange(len(recipes))
    order[~costly] = order[~costly][::direction]
    store, context = generation.evaluator.genotypes, generation.context_of(batch)
    children = generation.operators.build(recipes[order], store, context)[np.argsort(order)]
    return _bits({"recipes": recipes, **batch.context, "children": children})


def _bits(arrays):
    return {name: (np.shape(x), np.asarray(x).tobytes()) for name, x in arrays.items()}


def check_children_are_repeatable(record):
    first, second = record.batches
    changed = [name for name in first | second if first.get(name) != second.get(name)]
    assert not changed, f"the second time gave other {changed}"


def check_slots_are_valid(record):
    for number, archive in enumerate(record.archives):
        _check_slots(archive, record.capacity, range(record.n_slots))
        assert not record.unearned[number], f"unearned scores in generation {number}"


def check_nothing_is_compiled_after_generation_2(record):
    late = {number: names for number, names in enumerate(record.compiled) if number > 2 and names}
    assert not late, f"compiled late: {late}"


def check_resumed_run(record, folder):
    """`folder` went on from the record's checkpoint, on 3 ranks on two nodes."""
    sent = column(folder, "bytes_results") > 0
    assert sent.tolist() == [number > SAVED_AT for number in range(LAST + 1)]
    assert not column(folder, "digest_repairs").any(), "another node built other children"
    assert_same_run(record.folder, folder)


def _check_slots(archive, capacity, allowed):
    slots, elites = archive.slots.tolist(), archive.elites.slots.tolist()
    assert archive.elite_slots.tolist() == elites, "elite_slots are not those of the elites"
    assert len(set(slots)) == len(slots), "a slot is in use twice"
    assert set(slots) <= set(allowed), "a slot is out of range"
    assert len(slots) <= capacity, "more slots are in use than the capacity"
    assert slots[: len(elites)] == elites, "the slots do not begin with those of the elites"
    assert set(archive.reported.elites.slots.tolist()) <= set(slots), "a reported slot is free"


def _contents(archive):
    views = [archive.slots, *archive.elites, *archive.reported.elites]
    return _bits(archive.save() | dict(enumerate(views)))


def _candidates(rng, spec, slots, failing):
    """Many tie, some lie outside the bounds, and that share has a value that is not finite."""
    low, high, n = np.float32(spec.descriptor_low), np.float32(spec.descriptor_high), len(slots)
    positions = low + (high - low) * rng.integers(-1, 12, (n, len(low))) / 10
    size = spec.n_objectives
    values = np.column_stack([rng.integers(-2, 9, (n, size)), positions]).astype(np.float32)
    failed = np.flatnonzero(rng.random(n) < failing)
    places = rng.integers(values.shape[1], size=len(failed))
    values[failed, places] = rng.choice([np.nan, np.inf, -np.inf], len(failed))
    fitness = values[:, :size].reshape(n, *spec.reward_shape)
    return Entries(fitness.copy(), values[:, size:].copy(), slots)


def _as_before(candidates, offered):
    """An archive that averages keeps an entry's score only if its replay has the same one."""
    earlier = np.float32([offered[slot] for slot in candidates.slots.tolist()])
    fitness = np.where(candidates.finite, earlier[:, 0], np.float32(np.nan))
    return Entries(fitness, earlier[:, 1:], candidates.slots)


def _checked_add(archive, candidates):
    before, offered, finite = _contents(archive), _bits(candidates._asdict()), candidates.finite
    after, info = archive.add(candidates)
    assert _contents(archive) == before, "add changed the archive"
    assert _bits(candidates._asdict()) == offered, "add changed the candidates"
    assert not np.isin(candidates.slots[~finite], after.slots).any(), "a failure was kept"
    assert (info.status[~finite] == Status.NOT_ADDED).all(), "a failure has a status"
    assert (info.improvement[~finite] == -np.inf).all(), "a failure has an improvement"
    without = archive.add(candidates.take(finite))[0]
    assert _contents(after) == _contents(without), "a failure left a trace"
    is_elite = np.isin(candidates.slots, after.elites.slots)
    assert (info.is_elite == is_elite).all(), "is_elite is wrong"
    return after


def check_archive(config):
    """Drive the preset's archive as generations would, until it has long been full."""
    settings, spec, rng = config.emitter, config.task.spec, np.random.default_rng(0)
    centroids = rng.uniform(spec.descriptor_low, spec.descriptor_high, (9, spec.descriptor_size))
    cells, capacity = Cells(centroids.astype(np.float32)), settings.capacity(len(centroids))
    archive = empty = settings.archive(spec, cells, np.dtype(np.float32))
    every_slot, offered = np.arange(capacity + settings.env_batch_size, dtype=np.int32), {}
    for number, failing in enumerate([1, *[0.3] * 15, 1, 0]):
        free = np.setdiff1d(every_slot, archive.slots)[: settings.env_batch_size]
        old, before = archive, _contents(archive)
        archive, extracted = archive.extract(number % 3 == 0, Streams(0, number))
        assert _contents(old) == before, "extract changed the archive"
        assert sorted([*archive.slots, *extracted]) == sorted(old.slots), "extract lost a slot"
        for slots in filter(len, (free, extracted)):
            candidates = _candidates(rng, spec, slots, failing)
            if settings.extraction_cost and slots is extracted:
                candidates = _as_before(candidates, offered)
            in_use = set(archive.slots.tolist()) & set(offered)
            archive = _checked_add(archive, candidates)
            _check_slots(archive, capacity, [*in_use, *slots])
            offered.update(_scores(candidates))
            for slot, score in _scores(archive.elites) + _scores(archive.reported.elites):
                assert score == offered[slot], "a slot has another's score"
        assert _contents(empty.restore(archive.save())) == _contents(archive), "restore differs"
    assert len(archive.elites.slots) > 1, "the archive took next to nothing"
