"""Brings every rank's results to rank 0: a header, and a record for each child."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from refqd_mpi.cluster.group import PIECE_BYTES, Group
from refqd_mpi.common.extras import Shapes, extras_in, require_alike, stored
from refqd_mpi.common.trees import Arrays
from refqd_mpi.evaluator.rollout import Evaluations

FAILED, NEW_LAYOUT = -1, -2
"""As a header's count, they say that its rank met an error, or has results of another layout."""
_HEADER = np.dtype([("count", np.int32), ("seconds", np.float32, (2,))])
_IDENTITY = [("child", np.int32), ("digest", np.uint64)]

Layout = tuple[tuple[str, str, tuple[int, ...]], ...]
"""The name, type and shape of each field."""


class Share(NamedTuple):
    """What one rank has played."""

    children: np.ndarray
    digests: np.ndarray
    """(children,) of their weights, or zeros if no other node will rebuild them."""
    results: Sequence[Evaluations]
    """Theirs, in the same order but in several parts."""
    seconds: tuple[float, float]
    """Of its threads: for all else, and for building costly children."""


class Gathered(NamedTuple):
    """What all ranks have played. It is empty except on rank 0."""

    counts: np.ndarray
    """(ranks,): each one's children, or `FAILED` or `NEW_LAYOUT`."""
    seconds: np.ndarray
    """(ranks, 2), as in a `Share`."""
    records: np.ndarray
    """(children,), rank after rank. Each has its `child`, its `digest` and the results' fields."""
    n_bytes: int
    """What came from the other ranks."""

    def in_order(self) -> dict[str, np.ndarray]:
        """Return the (children, ...) fields in the children's order, and each one's `player`."""
        places = np.full(len(self.records), -1)
        places[self.records["child"]] = np.arange(len(places))
        assert places.min() >= 0, "the ranks disagree on who plays which child"
        names = (self.records.dtype.names or ())[1:]
        fields = {name: self.records[name].take(places, axis=0) for name in names}
        return fields | {"player": np.repeat(np.arange(len(self.counts)), self.counts)[places]}


class Gatherer:
    """Holds the records' layout, which the rollout has declared or the ranks have agreed on."""

    def __init__(self, ranks: Group, declared: np.dtype[Any] | None) -> None:
        self._ranks, self._is_declared = ranks, declared is not None
        fields = {} if declared is None else {name: declared[name] for name in declared.names or ()}
        extras = stored(extras_in(fields))
        self._scores = tuple((k, x.base.str, x.shape) for k, x in fields.items() if k not in extras)
        self._extras = tuple((name, x.base.str, x.shape) for name, x in extras.items())
        self._learns_extras = not extras

    def check(self, found: Evaluations, n: int) -> None:
        """Raise an error unless n genotypes' results have the declared fields, and valid steps."""
        layout = self._scores_of(found) + self._extras_of(found)
        wanted = {name: (n, *shape) for name, _, shape in layout}
        if (shapes := {name: x.shape for name, x in found.columns.items()}) != wanted:
            raise TypeError(f"the rollout should return the fields {wanted}, and gave {shapes}")
        if found.steps.min() < 0:
            raise ValueError("a number of steps is negative, or too large for its type")

    def gather(self, share: Share | None, longest: int | None) -> Gathered:
        """Bring all ranks' shares to rank 0. All call this together.

        Args:
            share: this rank's, or None if it met an error.
            longest: the most children that any rank has, if all ranks know that. Then one `Gather`
                is enough.
        """
        record = np.dtype([*_IDENTITY, *self._scores, *self._extras])
        sent, start = self._pack(share, record, longest), _HEADER.itemsize
        if self._ranks.size == 1:
            parts = [sent]
        elif longest is None:
            parts = self._hand_in(sent)
        else:
            starts = range(0, len(sent), PIECE_BYTES)
            pieces = [self._ranks.gather(sent[i : i + PIECE_BYTES]) for i in starts]
            parts = list(np.concatenate(pieces, axis=1) if pieces[1:] else pieces[0])
        headers = np.frombuffer(b"".join([part[:start].data for part in parts]), _HEADER)
        ends = start + np.maximum(headers["count"], 0).astype(np.intp) * record.itemsize
        bodies = [part[start:end].data for part, end in zip(parts, ends.tolist(), strict=True)]
        records, n_bytes = np.frombuffer(b"".join(bodies), record), sum(map(len, parts[1:]))
        return Gathered(headers["count"], headers["seconds"], records, n_bytes)

    def learn_layout(self, results: Sequence[Evaluations]) -> bool:
        """Adopt the layout of all ranks' results, or return False on all if they have several.

        Raises:
            Refusal: on rank 0 in place of False, if it is their extras that differ.
        """
        scores = self._of_all_ranks(map(self._scores_of, results))
        extras = self._of_all_ranks(self._extras_of(x) for x in results if x.shows_extras)
        if extras[1:] and self._ranks.rank == 0:
            require_alike(_shapes(extras[0]), _shapes(extras[1]))
        if scores[1:] or extras[1:]:
            return False
        self._scores, self._extras = scores[0], extras[0] if extras else self._extras
        return True

    def _of_all_ranks(self, layouts: Iterable[Layout]) -> list[Layout]:
        """Return the different layouts that the ranks have, sorted."""
        found = (x for own in self._ranks.all_gather_json(list(set(layouts))) for x in own)
        return sorted({tuple((name, kind, tuple(shape)) for name, kind, shape in x) for x in found})

    def _scores_of(self, found: Evaluations) -> Layout:
        return self._scores if self._is_declared else _layout_of(found._replace(extras={}).columns)

    def _extras_of(self, found: Evaluations) -> Layout:
        return _layout_of(stored(found.extras)) if self._learns_extras else self._extras

    def _fits(self, found: Evaluations) -> bool:
        extras_fit = self._extras_of(found) == self._extras or not found.shows_extras
        return extras_fit and self._scores_of(found) == self._scores

    def _hand_in(self, sent: np.ndarray) -> list[np.ndarray]:
        """Return each rank's bytes on rank 0, sent straight to it.

        After uneven times most ranks have waited long, and so nap long. In a collective the last
        rank's news would pass through several of them, and wait for each to wake.
        """
        ranks, others = self._ranks, range(1, self._ranks.size)
        if ranks.rank != 0:
            ranks.exchange([(0, np.array([len(sent)], np.int64))], [])
            ranks.exchange([(0, sent)], [])
            return []
        lengths = np.zeros((len(others), 1), np.int64)
        ranks.exchange([], zip(others, lengths, strict=True))
        parts = [np.empty(length, np.uint8) for length in lengths[:, 0].tolist()]
        ranks.exchange([], zip(others, parts, strict=True))
        return [sent, *parts]

    def _pack(self, share: Share | None, record: np.dtype[Any], longest: int | None) -> np.ndarray:
        """Return a rank's header and records as bytes, padded to `longest` records."""
        count = len(share.children) if share else 0
        packed = np.zeros(_HEADER.itemsize + (longest or count) * record.itemsize, np.uint8)
        header = packed[: _HEADER.itemsize].view(_HEADER)
        if share is None:
            header["count"] = FAILED
        elif not all(map(self._fits, share.results)):
            header["count"] = NEW_LAYOUT
        elif count:
            header["count"], header["seconds"] = count, share.seconds
            records = packed[_HEADER.itemsize :].view(record)[:count]
            records["child"], records["digest"] = share.children, share.digests
            parts = [part.columns for part in share.results]
            for name, _, _ in self._scores:
                records[name] = np.concatenate([part[name] for part in parts])
            for name, _, shape in self._extras:
                records[name] = np.concatenate([_or_blank(part, name, shape) for part in parts])
        return packed


def _layout_of(columns: Arrays) -> Layout:
    return tuple((name, x.dtype.str, x.shape[1:]) for name, x in columns.items())


def _shapes(extras: Layout) -> Shapes:
    return extras_in({name: shape for name, _, shape in extras})


def _or_blank(part: Arrays, name: str, shape: tuple[int, ...]) -> np.ndarray:
    """Evaluations that all failed may lack the extras."""
    return part[name] if name in part else np.full((len(part["steps"]), *shape), np.nan)
