"""The machine code that plays many episodes on a few vector lanes, policies included.

Every episode has a column in a table, which holds its statistics, its state and its policy's
memory. Episodes take turns of a few steps in the lanes, so that no lane idles while any waits.
"""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from refqd_mpi.rollout.actors import Actor
from refqd_mpi.rollout.episode import EpisodeStats
from refqd_mpi.simd import Kernel, Processor
from refqd_mpi.simd.network import Lanes
from refqd_mpi.simd.perceptron import ROWS_AT_ONCE
from refqd_mpi.simd.routine import Number, Routine, Value, aligned

_TURN = 50
"""Steps. Longer turns leave more lanes idle at the end, and shorter ones copy more."""


class Table:
    """A kernel's arrays for `size` episodes, in two blocks of rows: of words, and of flags.

    The last rows of words are the policies' memory, which begins as zeros.
    """

    def __init__(self, kernel: Kernel, memory_size: int, size: int) -> None:
        self.first_rows: list[int] = []
        counts = [0, 0]
        for shape, dtype in kernel.outputs:
            self.first_rows.append(counts[dtype == "bool"])
            counts[dtype == "bool"] += math.prod(shape)
        self.memory_row = counts[0]
        self.words = aligned((counts[0] + memory_size, size), np.int32)
        self.flags = aligned((counts[1], size), np.bool_)
        self.arrays: list[np.ndarray] = []
        for (shape, dtype), first in zip(kernel.outputs, self.first_rows, strict=True):
            block = self.flags if dtype == "bool" else self.words
            self.arrays.append(block[first:][: math.prod(shape)].view(dtype).reshape(*shape, size))

    @property
    def stats(self) -> Any:
        """The `EpisodeStats`, as views that have the episodes last."""
        return EpisodeStats(*self.arrays[: len(EpisodeStats._fields)])  # type: ignore[arg-type]


class Arguments(NamedTuple):
    """The arguments of the machine code. All but the first three are addresses."""

    table_size: Any
    last_step: Any
    """Episodes pause once their clock has reached it."""
    ignores_ends: Any
    clocks: Any
    """(episodes,) int64 steps taken."""
    queue: Any
    """(episodes,) int64 of room."""
    words: Any
    flags: Any
    lane_words: Any
    lane_flags: Any
    """The blocks of the episodes' table, and of the lanes'."""
    lane_actions: Any
    advance_buffers: Any
    heads: Any
    records: Any
    """(episodes, episode length) transitions, or 0."""
    room: Any
    """The actor's."""


class Shapes(NamedTuple):
    """The sizes that the machine code is written for."""

    head_weights: int
    memory_size: int
    episode_len: int
    transition: np.dtype[Any]


def write_start(start: Kernel, processor: Processor) -> Routine:
    """Write the routine that starts episodes, given the address of its kernel's buffers."""
    code = Routine(processor, 1)
    code.call(start.code, code.arguments[0], code.batch)
    return code


class EpisodeWriter:
    """Writes the routine that plays a table's batch of episodes. It takes the `Arguments`."""

    def __init__(self, advance: Kernel, actor: Actor, shapes: Shapes, processor: Processor) -> None:
        self._code = code = Routine(processor, len(Arguments._fields))
        self._advance, self._shapes, self._lanes = advance, shapes, advance.lanes
        self._actor, self._given = actor, Arguments(*code.arguments)
        self._table = Table(advance, shapes.memory_size, 1)
        self._row_of = dict(zip(EpisodeStats._fields, self._table.first_rows, strict=False))
        self._joined, self._left = code.variable(0), code.variable(0)  # The queue is a ring.
        # Each lane's episode or -1, and for the busy ones in a row, their lanes and heads.
        self._episodes, self._busy_lanes, self._heads = (
            code.scratch(8 * (self._lanes + ROWS_AT_ONCE)) for _ in range(3)
        )
        self._n_busy = code.variable(0)
        self._last_episodes = code.scratch(8 * self._lanes)
        """Whose weights the actor has in each lane, or -1."""

    def write(self) -> Routine:
        """Return the finished routine."""
        code = self._code
        with code.loop(code.batch) as episode:
            self._join_queue(episode)
        with code.loop(self._lanes) as lane:
            self._copy(0, lane, into_lane=True)  # Idle lanes need a sound state to step.
            self._make_idle(lane)
            code.store(-1, self._last_episodes + lane * 8)
        rounds = code.variable(0)

        def any_lane_is_busy() -> Value:
            rounds.set(rounds.get() + 1)
            return self._fill_lanes(backwards=(rounds.get() & 1) > 0) > 0

        with code.as_long_as(any_lane_is_busy):
            self._step(self._n_busy.get())
        return code

    def _fill_lanes(self, backwards: Value) -> Value:
        """Going to and fro, a step begins with the weights that are still in the cache."""
        code, given, n_busy = self._code, self._given, self._n_busy
        n_busy.set(0)
        with code.loop(self._lanes) as turn:
            lane = turn ^ code.choose(backwards, self._lanes - 1, 0)
            place = self._episodes + lane * 8
            with code.when((episode := code.load("i64", place)) > -1):
                clock = code.load("i64", given.clocks + episode * 8)
                running = self._running(lane)
                with code.when((clock % _TURN).equals(0) | self._goes_on(clock, running) ^ 1):
                    self._copy(episode, lane, into_lane=False)
                    self._make_idle(lane)
                    self._join_queue(episode)
            with code.when((code.load("i64", place) < 0) & (self._left.get() < self._joined.get())):
                episode = code.load("i64", self._queue_place(self._left.get()))
                self._left.set(self._left.get() + 1)
                self._enter(episode, lane)
            with code.when((episode := code.load("i64", place)) > -1):
                head = self._head_of(episode)
                for ahead in range(ROWS_AT_ONCE):
                    code.store(lane, self._busy_lanes + (n_busy.get() + ahead) * 8)
                    code.store(head, self._heads + (n_busy.get() + ahead) * 8)
                n_busy.set(n_busy.get() + 1)
        return n_busy.get()

    def _enter(self, episode: Value, lane: Value) -> None:
        """If no other waits, an episode gets its own lane back, and its weights are still there."""
        code, last = self._code, self._last_episodes + lane * 8
        self._copy(episode, lane, into_lane=True)
        with code.when(code.load("i64", last).equals(episode) ^ 1):
            self._actor.write_arrival(code, self._given.room, self._head_of(episode), lane)
        for place in (self._episodes + lane * 8, last):
            code.store(episode, place)

    def _head_of(self, episode: Value) -> Value:
        return self._given.heads + episode * (4 * self._shapes.head_weights)

    def _running(self, lane: Value) -> Value:
        return self._given.lane_flags + lane + self._row_of["running"] * self._lanes

    def _make_idle(self, lane: Value) -> None:
        """What is left in the lane counts as ended, so that it cannot keep a task's loop going."""
        self._code.store(-1, self._episodes + lane * 8)
        self._code.store(Value(self._code, "i8", "0"), self._running(lane))

    def _goes_on(self, clock: Value, running: Value) -> Value:
        wanted = (self._code.load("i8", running) > 0) | (self._given.ignores_ends > 0)
        return wanted & (clock < self._given.last_step)

    def _join_queue(self, episode: Value) -> None:
        code, given = self._code, self._given
        running = given.flags + given.table_size * self._row_of["running"] + episode
        with code.when(self._goes_on(code.load("i64", given.clocks + episode * 8), running)):
            code.store(episode, self._queue_place(self._joined.get()))
            self._joined.set(self._joined.get() + 1)

    def _queue_place(self, count: Value) -> Value:
        return self._given.queue + count % self._code.batch * 8

    def _copy(self, episode: Number, lane: Value, into_lane: bool) -> None:
        code, given = self._code, self._given
        for type, size, n_rows, table, lanes in (
            ("i32", 4, len(self._table.words), given.words, given.lane_words),
            ("i8", 1, len(self._table.flags), given.flags, given.lane_flags),
        ):
            with code.loop(n_rows) as row:
                ends = [table + (row * given.table_size + episode) * size]
                ends.insert(into_lane, lanes + (row * self._lanes + lane) * size)
                code.store(code.load(type, ends[0]), ends[1])

    def _step(self, n_busy: Value) -> None:
        code, given, width = self._code, self._given, self._lanes
        observations, rewards, memory = (
            given.lane_words + 4 * width * row
            for row in (self._row_of["observation"], self._row_of["reward"], self._table.memory_row)
        )
        running = given.lane_flags + self._row_of["running"] * width
        lanes = Lanes(memory, observations, running, given.lane_actions, self._busy_lanes, n_busy)

        def each_busy_lane() -> Iterator[tuple[Value, Value]]:
            """Yield a lane and its episode, inside a loop."""
            with code.loop(n_busy) as row:
                lane = code.load("i64", self._busy_lanes + row * 8)
                yield lane, code.load("i64", self._episodes + lane * 8)

        self._actor.write_step(code, given.room, lanes, self._head)
        for lane, episode in each_busy_lane():
            self._record(episode, "observation", observations + lane * 4)
            self._record(episode, "action", given.lane_actions + lane * 4)
        code.call(self._advance.code, given.advance_buffers, width)
        for lane, episode in each_busy_lane():
            self._record(episode, "reward", rewards + lane * 4)
            clock = given.clocks + episode * 8
            code.store(code.load("i64", clock) + 1, clock)

    def _head(self, row: Value) -> Value:
        return self._code.load("i64", self._heads + row * 8)

    def _record(self, episode: Value, field: str, source: Value) -> None:
        """Copy a lane's values to the field of the episode's present transition."""
        code, given, shapes = self._code, self._given, self._shapes
        assert shapes.transition.fields
        dtype, offset = shapes.transition.fields[field][:2]
        with code.when(given.records > 0):
            step = episode * shapes.episode_len + code.load("i64", given.clocks + episode * 8)
            record = given.records + step * shapes.transition.itemsize
            code.move(math.prod(dtype.shape), source, self._lanes, record + offset, 1)
