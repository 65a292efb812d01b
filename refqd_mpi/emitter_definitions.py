"""What users define an emitter with.

Put a definition in a module of your own, and choose it on the command line by its import path, as
in `emitter=my_emitters:greedy`. docs/own-emitter.md has examples.
"""

import inspect
import math
import numbers
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

_ARGUMENTS = {
    "init": ("genotype", "n", "rng"),
    "ask": ("state", "elites", "n", "rng"),
    "tell": ("state", "children", "elites", "rng"),
    "mutate": ("parents", "arrays", "i", "rng"),
}


@dataclass(frozen=True, kw_only=True)
class Emitter:
    """A way for MAP-Elites to choose parents and make children from them.

    A child travels between ranks as a seed, and is made again wherever it is needed. So neither
    function may keep state, and each may draw only from the NumPy generator that it is given, or
    from the global generators, which are seeded for each call.
    """

    mutate: Callable[[Any, Any], Any]
    """Maps (n_parents, size) float32 genotypes and a generator to one (size,) child."""
    n_parents: int = 1
    """The number of parents of each child: 0, 1 or 2."""
    select: Callable[[Any, Any, tuple[int, int], Any], Any] | None = None
    """Maps (fitnesses, descriptors, shape, generator) to the parents, as indices of elites.

    The elites' fitnesses are (elites,) and their descriptors (elites, dimensions). The result must
    have the given shape, (children, n_parents). By default, parents are drawn uniformly.
    """

    def __post_init__(self) -> None:
        if self.n_parents not in (0, 1, 2):
            raise ValueError(f"n_parents should be 0, 1 or 2; got {self.n_parents!r}")


@dataclass(frozen=True, kw_only=True)
class StatefulEmitter:
    """An emitter that is asked for `n` children in each generation, and told what became of them.

    All that it remembers must be in its state: a tree of dicts, lists, tuples, named tuples and
    dataclasses, whose leaves are arrays, numbers, text or None. Checkpoints hold that state. Each
    function may draw from the NumPy generator `rng`, or from the global generators, which are
    seeded for each call.
    """

    init: Callable[[Any, int, Any], Any]
    """Maps (genotype, n, rng) to the first state. The (size,) genotype is the run's first one."""
    ask: Callable[[Any, Any, int, Any], Any]
    """Maps (state, elites, n, rng) to the state and the children's (n, size) genotypes.

    With `mutate`, it returns (state, parents, arrays) instead. The parents are None, or indices of
    elites with the shape (n, 1) or (n, 2). The arrays are a tree, as the state is.

    The elites have `fitnesses`, `descriptors` and `genotypes`, and `elites[indices]` selects some.
    """
    tell: Callable[[Any, Any, Any, Any], Any]
    """Maps (state, children, elites, rng) to the next state.

    The children have what the elites have, and also `status`, `improvement` and `extras`.
    """
    mutate: Callable[[Any, Any, int, Any], Any] | None = None
    """Maps (parents, arrays, i, rng) to the (size,) child number i, which then travels as a seed.

    It runs on any rank, with that child's (0, 1 or 2, size) parents and the arrays from `ask`.
    """
    columns: Sequence[str] = ()
    """The state's entries or fields that metrics.csv records. Each is a number or None."""

    def __post_init__(self) -> None:
        for name, arguments in _ARGUMENTS.items():
            if name != "mutate" or self.mutate is not None:
                _check_function(name, getattr(self, name), arguments)
        is_list = isinstance(self.columns, list | tuple)
        if not (is_list and all(isinstance(x, str) and x.isidentifier() for x in self.columns)):
            raise ValueError(f"columns should be a list of Python names; got {self.columns!r}")


class Preset:
    """A built-in emitter as a part of a `Mixture`, as in `Preset("ME", iso_sigma=0.01)`.

    The settings are those that follow `emitter.` on the command line. A dict gives nested ones.
    """

    def __init__(self, name: str, /, **settings: Any) -> None:
        if not isinstance(name, str):
            raise ValueError(f"a Preset takes a built-in emitter's name; got {name!r}")
        self.name, self.settings = name, settings


class Mixture:
    """Emitters that share each batch and one archive, as in `Mixture(a=(mine, 1), b=("ME", 3))`.

    Each keyword names a part, and gives its emitter and its share. The emitter is an `Emitter`, a
    `StatefulEmitter`, a `Preset` or a preset's name. The batch is split in the ratio of the shares.
    """

    def __init__(self, /, **parts: tuple[Emitter | StatefulEmitter | Preset | str, float]) -> None:
        if not parts:
            raise ValueError("a Mixture needs at least one part, given as name=(emitter, share)")
        self.emitters: dict[str, Emitter | StatefulEmitter | Preset] = {}
        self.shares: dict[str, float] = {}
        for name, part in parts.items():
            if not (name.isidentifier() and isinstance(part, tuple | list) and len(part) == 2):
                raise ValueError(f"the part {name} should be given as name=(emitter, share)")
            emitter, share = part
            if not isinstance(emitter, Emitter | StatefulEmitter | Preset | str):
                raise ValueError(
                    f"the part {name} should be an Emitter, a StatefulEmitter, a Preset or a "
                    f"preset's name, and is of type {type(emitter).__name__}"
                )
            if not (isinstance(share, numbers.Real) and 0 < float(share) < math.inf):
                raise ValueError(f"the share of {name} should be a number above 0; got {share!r}")
            self.emitters[name] = Preset(emitter) if isinstance(emitter, str) else emitter
            self.shares[name] = float(share)


def _check_function(name: str, function: Any, arguments: Sequence[str]) -> None:
    try:
        inspect.signature(function).bind(*arguments)
    except TypeError:
        raise ValueError(f"{name} should be a function of ({', '.join(arguments)})") from None
    except ValueError:  # A compiled function may have no signature.
        pass
