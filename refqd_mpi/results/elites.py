"""A saved archive's elites as the genotypes of another run."""

import hashlib
import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from refqd_mpi.common.errors import Refusal
from refqd_mpi.common.spaces import describe_spaces
from refqd_mpi.common.storage import Damaged, read_arrays
from refqd_mpi.common.trees import Arrays
from refqd_mpi.policies.convnet import ConvNet
from refqd_mpi.policies.mlp import MLP
from refqd_mpi.policies.network import Network
from refqd_mpi.policies.own.network import OwnNetwork
from refqd_mpi.policies.own.saved import SavedNetwork
from refqd_mpi.policies.policy import Policy
from refqd_mpi.results.fronts import has_fronts
from refqd_mpi.results.networks import policy_of
from refqd_mpi.results.stored import ARCHIVE, kind_of, result_name
from refqd_mpi.tasks.base import Task

log = logging.getLogger(__name__)


class Origin(NamedTuple):
    """What a run records of the archive that it started from."""

    file: str
    generation: int
    elites: int
    digest: str
    """That of the archive's scores, which tells it from its own earlier and later ones."""


@dataclass(frozen=True)
class SavedElites:
    """Each is the very policy that was saved, however the new run divides it at its trunk.

    Attributes:
        rows: the (elites,) rows of the saved genotypes that are filled.
        trunk_size: the weights that the new run shares. Any others of the saved trunk begin each
            new genotype.
    """

    path: Path
    arrays: Arrays
    rows: np.ndarray
    trunk_size: int

    @staticmethod
    def read(place: Path, seed: int, task: Task, policy: Policy) -> "SavedElites":
        """Return those that `init=place` means, or raise a `Refusal` if they do not fit."""
        path = _archive_path(place, seed)
        try:
            arrays = read_arrays(path)
            if kind_of(arrays) != "archive":
                raise Refusal(f"{path} is not from MAP-Elites, and holds no archive")
            is_filled = np.isfinite(_fitnesses(arrays))
            require_fit(path, arrays, task, policy)
            size = len(arrays["trunk"]) + arrays["genotypes"].shape[1]
            if size != (wanted := policy.trunk.n_weights + policy.head.n_weights):
                raise Refusal(f"the elites of {path} have {size} values, and this run's {wanted}")
        except (Damaged, KeyError) as error:
            raise Refusal(f"{path} is damaged, or holds no genotypes ({error})") from None
        if not is_filled.any():
            raise Refusal(f"{path} has no elite")
        return SavedElites(path, arrays, np.flatnonzero(is_filled), policy.trunk.n_weights)

    @property
    def origin(self) -> Origin:
        """The record of them."""
        digest = hashlib.sha256(_fitnesses(self.arrays).tobytes())
        digest.update(self.arrays["descriptors"].tobytes() + self.arrays["trunk"].tobytes())
        generation = int(self.arrays["generation"])
        return Origin(str(self.path), generation, len(self.rows), digest.hexdigest()[:16])

    @property
    def trunk(self) -> np.ndarray:
        """The (weights,) trunk of the new run."""
        return np.array(self.arrays["trunk"][: self.trunk_size])

    def genotypes(self, rows: np.ndarray) -> np.ndarray:
        """Return the new run's (n, weights) genotypes for (n,) of the `rows`."""
        unshared = np.tile(self.arrays["trunk"][self.trunk_size :], (len(rows), 1))
        return np.hstack([unshared, self.arrays["genotypes"][rows]], dtype=np.float32)

    def fittest(self) -> np.ndarray:
        """Return the (weights,) genotype that was saved with the highest fitness."""
        return self.genotypes(self.rows[[_fitnesses(self.arrays)[self.rows].argmax()]])[0]


def describe_task(layout: Arrays) -> str:
    """Name what a task takes and gives. A genotype suits every task that has the same text."""
    if layout["observation_shape"].all():
        return describe_spaces(layout)
    return f"vectors of {layout['action_size']} values"


def require_fit(path: Path, arrays: Arrays, task: Task, policy: Policy) -> None:
    """Raise a `Refusal` unless the archive at `path` can be played on that task and policy."""
    then, now = describe_task(arrays), describe_task(task.layout())
    if then != now:
        raise Refusal(
            f"the elites of {path} are for {arrays['task']}, with {then}, and task={task.name} "
            f"has {now}"
        )
    if task.spec.genotype_bounds:
        return
    saved = policy_of(arrays)
    if isinstance(saved.head, SavedNetwork) and isinstance(policy.head, OwnNetwork):
        names = f"the network of {path}", f"network={policy.head.source}"
        if saved.head.likeness(policy.head.record, *names) == "edited":
            log.warning("%s differs from %s, but gives its outputs on trial weights", *names[::-1])
    elif _layers(saved) != _layers(policy):
        raise Refusal(
            f"the elites of {path} are {_in_words(saved)}, and this run's policy is "
            f"{_in_words(policy)}; set network and its settings so that the two are alike"
        )
    if policy.trunk.n_weights > saved.trunk.n_weights:
        shared, wanted = (len(p.trunk.kernel_shapes()) for p in (saved, policy))
        raise Refusal(
            f"this run's policies share their first {wanted} layers, and the elites of {path} "
            f"share {shared or 'none'}, so no one trunk plays them all; use an emitter without a "
            "shared trunk, such as PGA-ME"
        )


def _archive_path(place: Path, seed: int) -> Path:
    """A folder of seeds, as `seed=[1,2,3]` or a sweep makes it, stands for the same seed's run."""
    if place.is_file():
        return place
    if not place.is_dir():
        raise Refusal(f"there is no folder or file {place}")
    for folder in (place, place / str(seed)):
        if name := result_name(folder):
            return folder / name
    raise Refusal(f"{place} has no {ARCHIVE}, and no folder {seed} with one for this seed")


def _fitnesses(arrays: Arrays) -> np.ndarray:
    return arrays["objectives"].sum(axis=1) if has_fronts(arrays) else arrays["fitnesses"]


def _layers(policy: Policy) -> list[Any]:
    """Return all that decides what the flat weights of trunk and head, one after the other, do."""
    return [*_layers_of(policy.trunk), *_layers_of(policy.head)]


def _layers_of(network: Network) -> list[Any]:
    if isinstance(network, ConvNet):
        return [*network.convolutions, *_layers_of(network.dense)]
    if not isinstance(network, MLP):
        return [network]
    shapes = list(network.kernel_shapes().values())
    activations = [network.activation] * (len(shapes) - 1) + [network.final_activation]
    return [(shape, f.__name__) for shape, f in zip(shapes, activations, strict=False)]


def _in_words(policy: Policy) -> str:
    head, layers = policy.head, _layers(policy)
    if isinstance(head, SavedNetwork | OwnNetwork):
        name = head.name if isinstance(head, SavedNetwork) else head.source
        return f"{name}, with {head.n_weights:,} weights"
    if layers == [head]:
        return repr(head)
    dense = [layer for layer in layers if type(layer) is tuple]
    widths = " > ".join(map(str, [dense[0][0][0], *(shape[1] for shape, _ in dense)]))
    activations = " and ".join(dict.fromkeys(name for _, name in dense))
    before = "".join(f"{layer}, " for layer in layers if type(layer) is not tuple)
    return f"{before}dense layers {widths} with {activations}"
