"""Where one rank builds its children and keeps genotypes: on the host, or on its GPU."""

import time
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from refqd_mpi.common.accelerator import Accelerator
from refqd_mpi.common.trees import Arrays
from refqd_mpi.evaluator.device_builder import DeviceBuilder
from refqd_mpi.evaluator.device_store import DeviceStore
from refqd_mpi.evaluator.storing import Accepted, Built, accepted_rows, store_played
from refqd_mpi.evaluator.workload import Workload


class Builder:
    """Turns recipes into genotypes for one rank, which has one of three uses for a GPU.

    - It has none.
    - It plays on it. Then it builds its chunks there, and the children stay there.
    - It is rank 0, and CPUs play. Then it builds all costly children *ahead*, for their players.

    Attributes:
        device_store: the store on the GPU, if that has a use for it and the room.
        builds_ahead: whether it has the third use.
        is_resident: whether it is the only rank and plays on its only GPU, so that no array need
            pass through the host.
    """

    def __init__(
        self,
        workload: Workload,
        store: np.ndarray,
        accelerator: Accelerator | None,
        players: Sequence[Any],
        width: int,
        n_ranks: int,
    ) -> None:
        """`players` are the rank's devices for rollouts, and `width` is the `device_width`."""
        self._operators, self._store = workload.operators, store
        plays = bool(accelerator and accelerator.device in players)
        self._has_gpu, self._width = bool(accelerator), width * plays
        self.builds_ahead = bool(accelerator) and not plays and self._operators.mutates_on_device
        self.is_resident = bool(self._width) and len(players) == n_ranks == 1
        self.device_store: DeviceStore | None = None
        self._on_device: DeviceBuilder | None = None
        if accelerator and (self._width or self.builds_ahead):
            if workload.store_on_device or accelerator.has_room_for(store.nbytes):
                self.device_store = DeviceStore(store, accelerator.device)
            stores = (store, self.device_store)
            self._on_device = DeviceBuilder(self._operators, *stores, accelerator.device)

    @property
    def host_store(self) -> np.ndarray:
        """The (slots, weights) store, with all that was written on the GPU."""
        if self.device_store:
            self.device_store.update_host()
        return self._store

    def for_players(self, context: Arrays) -> Arrays:
        """Return what the players need of rank 0's context, on the host unless it `is_resident`."""
        if self.is_resident or not self._has_gpu:
            return context
        spared = self._operators.own_context if self.builds_ahead else ()
        return jax.device_get({name: x for name, x in context.items() if name not in spared})

    def for_rollout(self, recipes: np.ndarray, context: Arrays, device: Any) -> Any:
        """Return a chunk's (width, weights) genotypes on the device, or None unless it is a GPU."""
        if not (self._on_device and self._width):
            return None
        return jax.device_put(self._on_device.chunk(recipes, context, self._width), device)

    def on_host(
        self, recipes: np.ndarray, context: Arrays, pieces: np.ndarray
    ) -> tuple[np.ndarray, float]:
        """Return the (n, weights) genotypes, and the seconds that the costly ones took.

        Args:
            pieces: each child's piece, on which a costly child's bits may depend.
        """
        store, build = self.host_store, self._operators.build
        if not (costly := self._operators.costly(recipes)).any():
            return build(recipes, store, context), 0.0
        genotypes = np.empty((len(recipes), store.shape[1]), np.float32)
        if not costly.all():
            genotypes[~costly] = build(recipes[~costly], store, context)
        began = time.perf_counter()
        for number in np.unique(pieces[costly]):
            group = costly & (pieces == number)
            genotypes[group] = build(recipes[group], store, context)
        return genotypes, time.perf_counter() - began

    def ahead(self, recipes: np.ndarray, context: Arrays) -> np.ndarray:
        """Return the (n, weights) genotypes of those recipes that are `costly_on_device`."""
        assert self._on_device
        places, parts = zip(*self._on_device.costly(recipes, context), strict=True)
        children = np.concatenate(jax.device_get(parts))
        return children[np.argsort(np.concatenate(places))] if parts[1:] else children

    def store_played(self, accepted: Accepted, built: Built, n_children: int) -> np.ndarray:
        """Store the accepted children that this rank has built. Return the slots to `publish`."""
        if not (self.is_resident and self.device_store):
            store_played(self._store, accepted, built, n_children)
            return accepted.slots
        for slots, genotypes, rows in accepted_rows(accepted, built, n_children):
            self.device_store.write(slots, genotypes, rows)
        return accepted.slots[:0]

    def publish(self, slots: np.ndarray) -> None:
        """Tell the GPU of (n,) slots that have been written on the host."""
        if self.device_store:
            self.device_store.copy_from_host(slots)
