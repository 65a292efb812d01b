"""The one reader of results: which kind a file is, and which of its policies a choice means."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from refqd_mpi.common.errors import Refusal
from refqd_mpi.common.spaces import Space
from refqd_mpi.common.storage import Damaged, read_arrays
from refqd_mpi.common.trees import Arrays
from refqd_mpi.policies.agent import Agent, PolicyAgent
from refqd_mpi.policies.conditioned import PreferenceAgent
from refqd_mpi.policies.recurrent import Recurrent, RecurrentAgent
from refqd_mpi.results.fronts import has_fronts, member_row, shares
from refqd_mpi.results.networks import params_of, playable, policy_of

Kind = Literal["archive", "population", "front"]
RESULTS = ARCHIVE, POPULATION, FRONT = "archive.npz", "population.npz", "front.npz"
_LAYOUT = ("task", "observation", "action", "trunk", "head")
_NETWORKS = ("recurrent", "frame", "convolutions", "q_")
"""How the names begin of the arrays that every stored policy needs, and that some networks do."""


def kind_of(arrays: Arrays) -> Kind:
    """Tell the kind of a result, or of a policy out of one. In format 1 only the names say it."""
    if "q_sizes" in arrays:
        return "front"
    return "population" if "recurrent_sizes" in arrays else "archive"


class StoredPolicy(NamedTuple):
    """One policy out of a result, as plain arrays that can be sent and saved."""

    arrays: Arrays
    """The flat `trunk`, `head` and `memory`, and the layouts of its networks and its task."""
    network: Any = None
    """The name or the definition of a user's network, in place of the name in the arrays."""

    @property
    def params(self) -> Any:
        """A copy of an elite's parameters, as a tree."""
        if kind_of(self.arrays) != "archive":
            raise Refusal("only an elite of MAP-Elites has a tree of parameters; use result")
        return params_of(self.arrays, self.arrays["head"], self.network)

    @property
    def agent(self) -> Agent:
        """The agent that plays these weights."""
        arrays, discrete = self.arrays, bool(self.arrays["actions_are_discrete"])
        space = Space.stored(arrays, "action_space")
        match kind_of(arrays):
            case "front":
                return PreferenceAgent.of(arrays)
            case "population":
                network = Recurrent(*arrays["recurrent_sizes"].tolist())
                size = int(arrays["action_size"])
                return RecurrentAgent(network, size, discrete, action_space=space)
            case "archive":
                policy = playable(arrays, self.network)
                chooses = not space.is_continuous if space else discrete
                return PolicyAgent(policy.unclipped() if chooses else policy, discrete)


class Result:
    """The arrays of an archive, of a GA's population or of GPI's front."""

    def __init__(self, arrays: Arrays) -> None:
        self.arrays, self.kind = arrays, kind_of(arrays)

    @staticmethod
    def open(path: Path) -> "Result":
        """Read a result file, or the one in a folder. It must hold policies."""
        if path.is_dir():
            if not (name := result_name(path)):
                raise Refusal(f"{path} is no run with a result: it has no {' or '.join(RESULTS)}")
            path = path / name
        try:
            result = Result(read_arrays(path))
        except Damaged as error:
            raise Refusal(f"{path} is damaged or missing ({error})") from None
        if not result.has_policies:
            raise Refusal(f"{path} holds no policy")
        return result

    @property
    def has_policies(self) -> bool:
        """Whether its genotypes are policies, and not a function's arguments."""
        return "action_size" in self.arrays and bool(self.arrays["observation_shape"].all())

    def fittest(self) -> int | None:
        """Return the fittest's cell or slot; of ties the last, as the GA ranks them."""
        if self.kind == "front":  # Its policies are chosen by a weight.
            return None
        backwards = self._fitnesses()[::-1]
        return len(backwards) - 1 - int(np.where(np.isnan(backwards), -np.inf, backwards).argmax())

    def nearest(self, descriptor: ArrayLike) -> int:
        """Return the cell of the elite or the member whose stored descriptor is nearest."""
        if has_fronts(self.arrays):
            self._check_size(descriptor)
            cells = self.arrays["cells"]
            if not len(cells):
                raise Refusal("the archive has no member")
            return int(cells[self._nearest(descriptor, cells, self.arrays["descriptors"])])
        return self._nearest(descriptor, self._fitnesses(), self.arrays["descriptors"])

    def elite(
        self,
        cell: int | None,
        descriptor: Sequence[float] | None,
        rescore: Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]] | None,
    ) -> int:
        """Return the cell that `render` shows: the given, the nearest or the first of the fittest.

        Args:
            rescore: gives the fitnesses and descriptors of (n,) cells, in place of the stored ones.
        """
        fitnesses, descriptors = self._fitnesses(), self.arrays["descriptors"]
        filled, n_cells = np.flatnonzero(np.isfinite(fitnesses)), len(descriptors)
        if descriptor is not None:
            self._check_size(descriptor)
        if cell is not None:
            if cell not in filled:
                problem = "is empty" if cell < n_cells else f"is past the last, {n_cells - 1}"
                raise Refusal(f"cell={cell} {problem}; descriptor=[...] finds the nearest elite")
            return cell
        scores = fitnesses[filled], descriptors[filled]
        if rescore and len(filled) > 1:
            scores = rescore(filled)
        best = scores[0].argmax() if descriptor is None else self._nearest(descriptor, *scores)
        return int(filled[best])

    def row(
        self, index: int | None, weight: Sequence[float] | None = None, member: int | None = None
    ) -> int | None:
        """Return the row of `genotypes` that `policy` chooses; None for GPI's."""
        if has_fronts(self.arrays):
            return member_row(self.arrays, index, member, weight)
        if member is not None:
            raise Refusal("it has no fronts in cells, so it takes no member")
        if self.kind == "front":
            if index is not None:
                raise Refusal("its policies are chosen by a weight, and it has no cells")
            return None
        if weight is not None:
            raise Refusal("it has one objective, so it takes no weight")
        fitnesses, index = self._fitnesses(), self.fittest() if index is None else index
        if index is None or not (0 <= index < len(fitnesses) and np.isfinite(fitnesses[index])):
            raise Refusal(f"there is no policy at place {index} of its {len(fitnesses)}")
        return index

    def policy(
        self,
        index: int | None = None,
        weight: Sequence[float] | None = None,
        member: int | None = None,
    ) -> StoredPolicy:
        """Return the elite of a cell, the agent in a slot, or the policy for a preference.

        By default that is the `fittest`, or the preference that weighs all objectives alike. Where
        cells have fronts, the `member` or the `weight` chooses within the cell.
        """
        arrays, nothing = self.arrays, np.zeros(0, np.float32)
        chosen = {"trunk": nothing, "memory": nothing}
        chosen |= {k: np.array(arrays[k]) for k in arrays if k.startswith(_LAYOUT + _NETWORKS)}
        if (index := self.row(index, weight, member)) is None:
            preference = shares(weight, int(arrays["q_objectives"])).astype(np.float32)
            return StoredPolicy(chosen | {"head": preference})
        if self.kind == "population":
            chosen["memory"] = np.array(arrays["memories"][index])
        else:
            chosen["memory"] = np.zeros(policy_of(chosen).head.memory_size, np.float32)
        return StoredPolicy(chosen | {"head": np.array(arrays["genotypes"][index])})

    def _check_size(self, descriptor: ArrayLike) -> None:
        given, size = np.size(descriptor), self.arrays["descriptors"].shape[1]
        if given != size:
            raise Refusal(f"descriptor has {given} values, and this task's has {size}")

    def _fitnesses(self) -> np.ndarray:
        """Return those of the cells, or of a GA's first population."""
        return self.arrays["fitnesses"].reshape(len(self.arrays["fitnesses"]), -1)[:, 0]

    def _nearest(self, wanted: ArrayLike, fitnesses: np.ndarray, descriptors: np.ndarray) -> int:
        """The distance is that by which the run assigned its cells."""
        scale = self.arrays.get("descriptor_scale", 1)
        if "grid_bounds" in self.arrays:
            scale = np.diff(self.arrays["grid_bounds"], axis=0)
        distances = np.linalg.norm((descriptors - np.asarray(wanted)) / scale, axis=1)
        return int(np.where(np.isfinite(fitnesses), distances, np.inf).argmin())


def result_name(folder: Path) -> str | None:
    """Return the name of the result file in a folder, if it has one."""
    return next((name for name in RESULTS if (folder / name).exists()), None)
