"""A user's network as a result describes it. Only acting needs the user's module."""

import logging
import math
import sys
from dataclasses import dataclass
from functools import cached_property
from importlib.util import find_spec
from typing import Any

import numpy as np
from jax import Array

from refqd_mpi.common.errors import Refusal
from refqd_mpi.common.kwargs import Kwargs
from refqd_mpi.common.source import Source
from refqd_mpi.common.user_code import is_import_path, users_line
from refqd_mpi.network_definitions import as_network
from refqd_mpi.policies.network import Network, split
from refqd_mpi.policies.own.network import OwnNetwork
from refqd_mpi.policies.own.outline import filled, has_classes, shapes_in
from refqd_mpi.policies.own.record import Record

log = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class SavedNetwork(Record, Network):
    """It knows its parameters' tree by itself. To act, it imports and checks the `name`."""

    kind, is_users = "own", True

    @property
    def n_weights(self) -> int:
        return sum(math.prod(shape) for _, shape in shapes_in(self.params))

    @property
    def widths(self) -> tuple[int, ...]:
        return (math.prod(self.observation_shape), self.outputs)

    @property
    def memory_size(self) -> int:
        return self.memory

    def unflatten(self, weights: Array | np.ndarray) -> list[Any]:
        return split(weights, (shape for _, shape in shapes_in(self.params)))

    def as_tree(self, weights: np.ndarray) -> Any:
        if has_classes(self.params):
            return self._imported.as_tree(weights)
        return filled(self.params, iter(self.unflatten(weights)))

    def init(self, rng: np.random.Generator) -> np.ndarray:
        return self._imported.init(rng)

    def step(self, params: Any, memory: Array, observation: Array) -> tuple[Array, Array]:
        return self._imported.step(params, memory, observation)

    def unclipped(self) -> Network:
        return self._imported.unclipped()

    def defined(self, given: Any = None) -> OwnNetwork:
        """Return the network of its name, or that of a `given` name or definition, once checked."""
        if given is None and not _is_in_users_files(self.name):
            raise Refusal(
                f"the run's network is {self.name}, and a result is not trusted to name the code "
                f"of an installed package. If it is yours, say so: policy(network={self.name!r})"
            )
        name = given if isinstance(given, str) else self.name
        if not is_import_path(name):
            raise Refusal(f"the run's network is {self.name}, which {name!r} cannot stand for")
        source, sizes = Source(name, Kwargs(self.kwargs)), (self.observation_shape, self.outputs)
        definition = None if given is None or isinstance(given, str) else as_network(given)
        network = OwnNetwork.of(source, *sizes, definition)
        self.check(network)
        return network

    def check(self, network: OwnNetwork) -> None:
        """Raise a `Refusal` unless a network plays the stored genotypes as the run's did."""
        if network.digest == self.digest and network.outline == self.params:
            return
        try:
            self.likeness(network.record, "the run's network", f"network={network.source}")
        except Refusal as refusal:
            raise Refusal(f"{refusal}; go back to the definition that the run had") from None
        log.warning(
            "network=%s was edited after the run, or a library has changed. It gives the run's "
            "outputs on trial weights, and is taken to be the same",
            network.source,
            extra={"once": True},
        )

    @cached_property
    def _imported(self) -> OwnNetwork:
        return self.defined()


def _is_in_users_files(name: str) -> bool:
    """A result from elsewhere could otherwise call any library's function, with any arguments."""
    package = name.partition(":")[0].partition(".")[0]
    if package in sys.modules:
        spec = sys.modules[package].__spec__
    else:
        spec = find_spec(package) if package.isidentifier() else None
    if spec is None:  # A script, or what only the folder of the start can hold.
        return True
    places = [spec.origin] if spec.has_location else list(spec.submodule_search_locations or ())
    return bool(places) and all(users_line([(str(place), 0)]) for place in places)
