"""A learner's team: the ranks, or the threads, that share a phase of training.

A phase is a fixed series of calls, and every member runs the same Python through it. Each call
names the member that makes it, and the others skip it. The size of the team thus decides where
a call is made and nothing else, so it changes no bit. This module has the team of one.
"""

from collections.abc import Callable, Mapping
from typing import Any, Literal, Protocol

Learning = Literal["never", "in turn", "meanwhile"]
"""Whether a learner trains never, between evaluations, or while other ranks evaluate."""
Variant = tuple[int, int, int]
"""What all members must know of a phase in order to take the same way through it."""

MOST_MEMBERS = 8
"""A learner's matrix products are too small to share among more."""


class _Absent:
    def __getattr__(self, name: str) -> "_Absent":
        return self

    def __getitem__(self, key: Any) -> "_Absent":
        return self


ABSENT: Any = _Absent()
"""Stands for a value that another member holds. So does any attribute or item of it."""


class Member:
    """One member's way through a phase. Members are named by number, modulo the team's size."""

    index, size = 0, 1

    def run(self, who: int, function: Callable[..., Any], *arguments: Any) -> Any:
        """Have one member call `function`, and hold the result. The others get `ABSENT`.

        Each argument is a constant, a value that this member holds, or what `share` returned.
        """
        return function(*arguments)

    def share(self, name: str, who: int, value: Any) -> Any:
        """Let all members pass a tree of arrays that one holds to `run`, until `name` is reused.

        An array may have fewer rows than was declared. Readers may then see stale ones too.
        """
        return value

    def move(
        self, name: str, value: Any, source: int, target: int, copy: Callable[[Any], Any]
    ) -> Any:
        """Give a member a `copy` of a value that another holds, to keep and to change."""
        return self.run(target, copy, self.share(name, source, value))


class Training(Protocol):
    """What a team trains. Every rank has an equal one."""

    def shared_shapes(self) -> Mapping[str, Any]:
        """Return the tree of `jax.ShapeDtypeStruct` of each name that a phase shares."""

    def speedups(self, variant: Variant) -> Mapping[int, float]:
        """Return about how many times as fast as one member each worthwhile size of team is."""

    def phase(self, member: Member, variant: Variant, inputs: Any, genotypes: Any) -> Any:
        """Take a member through one phase, and return the result on member 0.

        Args:
            inputs: what member 0 holds at the start.
            genotypes: the (slots, weights) store, which all members can read.
        """


class Team:
    """Runs phases of training. Only rank 0 calls `train`."""

    def train(self, training: Training, variant: Variant, inputs: Any, genotypes: Any) -> Any:
        """Return the result of one phase."""
        return training.phase(Member(), variant, inputs, genotypes)

    def head_starts(self, playing_seconds: float) -> dict[int, float]:
        """Choose the ranks that will train beside an evaluation, and return each one's seconds.

        Args:
            playing_seconds: what the evaluation is expected to take one rank, or 0 if unknown.

        Returns:
            How long each of these ranks of the world is expected to train, or infinity.
        """
        return {0: float("inf")}

    def serve(self) -> None:
        """On a rank other than 0, take part in rank 0's phases until it calls `dismiss`."""

    def dismiss(self) -> None:
        """On rank 0, let the other ranks return from `serve`."""

    def close(self) -> None:
        """Release what the team holds. All ranks call this together."""


def fastest_size(speedups: Mapping[int, float], most: int) -> int:
    """Return the smallest of the fastest teams that have at most `most` members."""
    return max(sorted(size for size in speedups if size <= most), key=speedups.__getitem__)
