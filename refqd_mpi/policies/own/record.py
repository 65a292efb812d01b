"""What a run keeps of a user's network, by which it knows that network again."""

import math
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from refqd_mpi.common.errors import Refusal
from refqd_mpi.policies.own.outline import difference

Likeness = Literal["same", "edited", "unknown"]
"""Of two networks that give the same trial outputs. Their programs may still differ: by an edit,
or for an unknown reason where the libraries or the processor differ too."""


@dataclass(frozen=True)
class Record:
    """Plain data, which JSON can hold."""

    name: str
    kwargs: dict[str, Any]
    observation_shape: tuple[int, ...]
    outputs: int
    memory: int
    params: Any
    """Their outline."""
    digest: str
    """That of its traced programs."""
    conditions: str
    """A digest of the processor and the libraries with which they were traced."""
    trial: tuple[float, ...]
    """Its outputs on fixed weights and observations, which hardly change with the conditions."""

    def likeness(self, other: "Record", then: str, now: str) -> Likeness:
        """Compare a network with this one. `then` and `now` are what a message calls the two.

        Raises:
            Refusal: if it would read a genotype as something else.
        """
        sizes = [(math.prod(x.observation_shape), x.outputs) for x in (self, other)]
        change = difference(self.params, other.params)
        if not change and sizes[0] != sizes[1]:
            change = tuple("{} inputs and {} outputs".format(*pair) for pair in sizes)
        if change:
            raise Refusal(f"{then} has {change[0]}, where {now} has {change[1]}")
        if self.digest == other.digest:
            return "same"
        ours, theirs = np.array(self.trial), np.array(other.trial)
        if not np.allclose(theirs, ours, rtol=1e-4, atol=1e-4):
            place = np.abs(theirs - ours).argmax()
            raise Refusal(
                f"{now} computes something else than {then}: on the same trial weights it gives "
                f"{theirs[place]:.5g} in place of {ours[place]:.5g}"
            )
        return "edited" if self.conditions == other.conditions else "unknown"
