"""A learner's team of threads, for a rank 0 that has several cores."""

from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from typing import Any

import jax
import numpy as np

from refqd_mpi.common.team import ABSENT, Member, Team, Training, Variant, fastest_size


class ThreadTeam(Team):
    """Its first member is the calling thread."""

    def __init__(self, devices: Sequence[Any]) -> None:
        """Each of the `devices` is a CPU with one thread, and adds a member."""
        self._devices, self._threads = devices, ThreadPoolExecutor(len(devices))

    def train(self, training: Training, variant: Variant, inputs: Any, genotypes: Any) -> Any:
        size = fastest_size(training.speedups(variant), 1 + len(self._devices))
        if size == 1:
            return super().train(training, variant, inputs, genotypes)
        failure: Future[None] = Future()
        first, *others = _members(size, failure)

        def assist(member: Member, device: Any) -> None:
            with jax.default_device(device):
                training.phase(member, variant, ABSENT, genotypes)

        def pass_on(error: BaseException | None) -> None:
            if error and not failure.done():
                failure.set_exception(error)

        for member, device in zip(others, self._devices, strict=False):
            part = self._threads.submit(assist, member, device)
            part.add_done_callback(lambda part: pass_on(part.exception()))
        try:
            return training.phase(first, variant, inputs, genotypes)
        except BaseException as error:
            pass_on(error)
            raise

    def close(self) -> None:
        self._threads.shutdown()


class _Shared(Future[Any]):
    """One link in the chain of a phase's shared values. It is freed once all have passed it."""

    def next(self) -> "_Shared":
        link: _Shared = vars(self).setdefault("following", _Shared())  # This is atomic.
        return link


class _Member(Member):
    def __init__(self, index: int, size: int, start: _Shared, failure: Future[None]) -> None:
        self.index, self.size, self._last, self._failure = index, size, start, failure

    def run(self, who: int, function: Callable[..., Any], *arguments: Any) -> Any:
        if who % self.size != self.index:
            return ABSENT
        return function(*(self._receive(x) if isinstance(x, _Shared) else x for x in arguments))

    def share(self, name: str, who: int, value: Any) -> Any:
        self._last = self._last.next()
        if who % self.size != self.index:
            return self._last
        self._last.set_result(jax.tree.map(np.array, value))
        return value

    def _receive(self, shared: _Shared) -> Any:
        if not shared.done():
            wait([shared, self._failure], return_when=FIRST_COMPLETED)
        return shared.result() if shared.done() else self._failure.result()


def _members(size: int, failure: Future[None]) -> list[_Member]:
    start = _Shared()
    return [_Member(index, size, start, failure) for index in range(size)]
