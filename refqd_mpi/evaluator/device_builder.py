"""Builds children on a GPU, in one call for each costly operator and one for all the rest."""

from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from refqd_mpi.common.rows import padded
from refqd_mpi.common.trees import Arrays
from refqd_mpi.evaluator.device_store import DeviceStore
from refqd_mpi.evaluator.recipes import DeviceOperator, Operator, OperatorTable


class DeviceBuilder:
    """Uses each operator's `on_device` form. Children that have none are built on the host.

    Args:
        host_store: the (slots, weights) genotypes.
        store: the same on the `device`, unless they are too large for it.
    """

    def __init__(
        self,
        operators: OperatorTable,
        host_store: np.ndarray,
        store: DeviceStore | None,
        device: Any,
    ) -> None:
        self._operators, self._host_store, self._store = operators, host_store, store
        self._device, self._size = device, host_store.shape[1]
        self._mutate = jax.jit(self._mutants, static_argnums=0)
        self._assemble = jax.jit(self._chunk, static_argnums=0)

    def chunk(self, recipes: np.ndarray, context: Arrays, width: int) -> Array:
        """Return (width, weights) genotypes on the device, of which the first are the children."""
        built, places = [], []
        for chosen, children in self.costly(recipes, context):
            built.append(children)
            places.append(chosen)
        rest = np.flatnonzero(~self._operators.costly_on_device(recipes))
        cheap = rest[self._operators.on_device(recipes[rest])] if self._store else rest[:0]
        if len(on_host := np.setdiff1d(rest, cheap)):
            genotypes = self._on_host(recipes[on_host], context)
            if len(on_host) == len(recipes):
                return jax.device_put(padded(genotypes, width), self._device)
            built.append(jax.device_put(genotypes, self._device))
            places.append(on_host)
        numbers, calls = [], []
        for number, chosen in self._operators.groups(recipes, cheap):
            # The elites that are played again are ever more, and must not compile each time.
            own = np.resize(recipes, width) if len(chosen) == len(recipes) else recipes[chosen]
            operator = self._operators[number]
            arguments = _device_form(operator).arguments(own, context, self._size)
            calls.append((own["parents"][:, : operator.n_parents], arguments))
            numbers.append(number)
            places.append(chosen)
        order = padded(np.argsort(np.concatenate(places)).astype(np.int32), width)
        rows = self._store.rows if self._store else None
        with jax.default_device(self._device):
            return self._assemble(tuple(numbers), rows, calls, built, order)

    def costly(self, recipes: np.ndarray, context: Arrays) -> Iterator[tuple[np.ndarray, Array]]:
        """Yield each costly operator's (n,) places among the recipes, and their genotypes."""
        wanted = np.flatnonzero(self._operators.costly_on_device(recipes))
        for number, chosen in self._operators.groups(recipes, wanted):
            operator, own = self._operators[number], recipes[chosen]
            # Taken apart, so that the program and its bits are the same wherever the store is.
            parents = (self._store or self._host_store)[own["parents"][:, : operator.n_parents]]
            arguments = _device_form(operator).arguments(own, context, self._size)
            yield chosen, self._mutate(number, *jax.device_put((parents, arguments), self._device))

    def _on_host(self, recipes: np.ndarray, context: Arrays) -> np.ndarray:
        if self._store:
            self._store.update_host()
        return self._operators.build(recipes, self._host_store, jax.device_get(context))

    def _mutants(self, number: int, parents: Array, arguments: Any) -> Array:
        return _device_form(self._operators[number]).build(parents, arguments)

    def _chunk(
        self, numbers: tuple[int, ...], store: Array, calls: Any, built: list[Array], order: Array
    ) -> Array:
        cheap = [
            self._mutants(number, store[slots], arguments)
            for number, (slots, arguments) in zip(numbers, calls, strict=True)
        ]
        return jnp.concatenate([*built, *cheap])[order]


def _device_form(operator: Operator) -> DeviceOperator:
    assert operator.on_device
    return operator.on_device
