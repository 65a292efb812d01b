"""A rank's threads, each of which plays on a device of its own."""

from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from queue import LifoQueue
from typing import Any, TypeVar

import jax

Item = TypeVar("Item")
Result = TypeVar("Result")


class Threads:
    """Runs calls side by side. With one device, they run on the caller's own thread."""

    def __init__(self, devices: Sequence[Any]) -> None:
        self.devices = devices
        self._executor = ThreadPoolExecutor(len(devices)) if len(devices) > 1 else None
        self._idle: LifoQueue[Any] = LifoQueue()  # Reuses the devices that have compiled.
        for device in reversed(devices):
            self._idle.put(device)

    def map(self, work: Callable[[Item, Any], Result], items: Iterable[Item]) -> list[Result]:
        """Return `work(item, device)` for all items, in any order.

        Only the caller's thread takes items, and only when a thread is free for one.
        """
        if self._executor is None:
            with jax.default_device(self.devices[0]):
                return [work(item, self.devices[0]) for item in items]
        results: list[Result] = []
        running: set[Future[Result]] = set()
        for item in items:
            running.add(self._executor.submit(self._run, work, item))
            if len(running) == len(self.devices):
                done, running = wait(running, return_when=FIRST_COMPLETED)
                results += [future.result() for future in done]
        return results + [future.result() for future in running]

    def close(self) -> None:
        """Wait for the threads, and end them."""
        if self._executor:
            self._executor.shutdown()

    def _run(self, work: Callable[[Item, Any], Result], item: Item) -> Result:
        device = self._idle.get()
        try:
            with jax.default_device(device):
                return work(item, device)
        finally:
            self._idle.put(device)
