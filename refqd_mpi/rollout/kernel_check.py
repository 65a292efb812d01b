"""Compares a task's or a network's kernels with XLA, on single steps from states that they reach.

Whole episodes would say nothing, because contacts amplify the last bit. All draws have a fixed
seed, so every process with the same kernels comes to the same verdict.
"""

import contextlib
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np

from refqd_mpi.rollout.episode import EpisodeStats, PlainEpisode
from refqd_mpi.simd import Kernel, NetworkKernel, Unsupported

Rows = list[np.ndarray]
"""The arguments or results of several calls, with the call first."""

_EPISODES, _MOST_STEPS, _MOST_BYTES = 16, 1000, 64_000_000
_WORK = 200_000_000
"""The steps that are compared, times the bytes of the kernel's code."""
_NETWORK_STEPS, _NETWORK_SAMPLES = 250, 16
_TOLERANCE = 1e-3
_MOST_SUSPECTS, _ROUNDS_OF_NUDGES = 24, 16
_FAULTS_TO_REFUSE = 3
"""Nudges can miss a jump, so one or two steps that they do not explain prove nothing."""
_UNOPTIMISED = {"xla_backend_optimization_level": 0, "xla_cpu_use_fusion_emitters": False}
_FIRST_GUESS = ".simulation.rest['qacc_warmstart']"
"""Where MJX's solver starts. It scatters by 1e-2, so only what follows from it is compared."""
_FIELDS = EpisodeStats(*range(len(EpisodeStats._fields)))
_FINITE = "flag that all is finite"
_NAMES = {
    "steps": "count of steps",
    "running": "flag that the episode goes on",
    "finite": _FINITE,
}


def check(
    start: Kernel,
    advance: Kernel,
    plain: PlainEpisode,
    episode_len: int,
    scale: float = 0.0,
    device: Any = None,
) -> None:
    """Raise `Unsupported` if the kernels do not give XLA's results.

    Args:
        scale: the size of the numbers that the task adds its state to, which rounds it as coarsely.
        device: the kernels', if not the CPU. XLA has the CPU in any case.
    """
    rng, names = np.random.default_rng(0), [_NAMES.get(x, x) for x in EpisodeStats._fields]
    names += ["state"] * (len(plain.paths) - len(names))

    def compared(leaves: list[Any]) -> list[Any]:
        pairs = zip(leaves, plain.paths, strict=True)
        return [leaf for leaf, path in pairs if not path.endswith(_FIRST_GUESS)]

    def compare(name: str, function: Callable[..., Any], given: Rows, ours: Rows) -> None:
        comparison = _Comparison(given, compared(ours), compared(names), rng, scale)
        comparison.require_like(name, lambda *row: compared(function(*row)))

    keys = rng.integers(0, 2**32, (_EPISODES, 2), np.uint32)
    with jax.default_device(jax.devices("cpu")[0]):
        first = _by_kernel(start, device)([keys])
        compare("reset", plain.start, [keys], first)
        if first[_FIELDS.running].any():
            compare("step", plain.advance, *_real_steps(advance, first, episode_len, rng, device))


def check_network(
    kernel: NetworkKernel,
    step: Callable[..., tuple[Any, Any]],
    init: Callable[[np.random.Generator], np.ndarray],
) -> None:
    """Raise `Unsupported` if the kernel does not give XLA's `step(weights, memory, observation)`.

    The weights are `init`'s, mutated more or less, and the observations are random.
    """
    rng, sizes = np.random.default_rng(0), kernel.sizes

    def noise(size: int, least: float, most: float) -> np.ndarray:
        deviations = rng.permutation(np.geomspace(least, most, _EPISODES, dtype=np.float32))
        return deviations[:, None] * rng.standard_normal((_EPISODES, size), np.float32)

    def with_verdict(memory: Any, actions: Any) -> Rows:
        return [(abs(actions) < np.inf).all(axis=-1), actions, memory]

    weights = np.stack([init(rng) for _ in range(_EPISODES)]) + noise(sizes.weights, 0.001, 0.3)
    weights, memory = weights.astype(np.float32), np.zeros((_EPISODES, sizes.memory), np.float32)
    n_samples = int(np.clip(_MOST_BYTES // max(1, weights.nbytes), 2, _NETWORK_SAMPLES))
    last = _NETWORK_STEPS if sizes.memory else n_samples
    sampled, steps = np.geomspace(1, last, n_samples).round(), []
    for number in range(1, last + 1):
        given = [weights, memory, noise(sizes.inputs, 0.1, 3)]
        memory, actions = kernel(*given)
        if number in sampled or not sizes.memory:
            steps.append([*given, *with_verdict(memory, actions)])
    rows = [np.concatenate(times) for times in zip(*steps, strict=True)]
    comparison = _Comparison(rows[:3], rows[3:], [_FINITE, "action", "memory"], rng)
    with jax.default_device(jax.devices("cpu")[0]):
        comparison.require_like("network", lambda *row: with_verdict(*step(*row)))


def _real_steps(
    advance: Kernel, first: Rows, episode_len: int, rng: np.random.Generator, device: Any
) -> tuple[Rows, Rows]:
    """Play random actions, and return some live steps: all first and last ones, and a sample."""
    step, size = _by_kernel(advance, device), sum(x.nbytes for x in first)
    shape = (_EPISODES, *advance.inputs[-1][0])
    # Episodes differ in how hard they act, and in how long they hold an action.
    strength, changes = np.geomspace(0.1, 2, _EPISODES), np.resize([1, 0.3, 0.1, 0.02], _EPISODES)
    history, actions = [first], [rng.normal(size=shape)]
    for _ in range(max(1, min(episode_len, _MOST_STEPS, _MOST_BYTES // size))):
        drawn = np.tanh(strength[:, None] * rng.normal(size=shape))
        is_new = (rng.random(_EPISODES) < changes) | (len(history) == 1)
        actions.append(np.where(is_new[:, None], drawn, actions[-1]).astype(np.float32))
        history.append(step([*history[-1], actions[-1]]))
        if not history[-1][_FIELDS.running].any():
            break
    leaves = [np.stack(times) for times in zip(*history, strict=True)]
    live = leaves[_FIELDS.running][:-1]
    chosen = live & (rng.random(live.shape) * live.sum() < _WORK / len(advance.code))
    chosen[0] = live[0]
    chosen[live.sum(axis=0) - 1, np.arange(_EPISODES)] = live[0]
    before = [*(x[:-1][chosen] for x in leaves), np.stack(actions[1:])[chosen]]
    return before, [x[1:][chosen] for x in leaves]


class _Comparison(NamedTuple):
    """Some calls of a kernel: what it was given, and what it gave."""

    given: Rows
    ours: Rows
    names: list[str]
    """Those of the results, of which one is `_FINITE`."""
    rng: np.random.Generator
    scale: float = 0.0

    def require_like(self, name: str, function: Callable[..., Any]) -> None:
        """Unoptimised code compiles sooner, but only the optimised may condemn a kernel."""
        with contextlib.suppress(jax.errors.JaxRuntimeError):  # XLA's options come and go.
            if not self._fault(_by_xla(function, _UNOPTIMISED)):
                return
        if fault := self._fault(_by_xla(function, {})):
            raise Unsupported(f"this {name} (its kernel gives {fault})")

    def _fault(self, xla: Callable[[Rows], Rows]) -> str | None:
        """Describe a difference from XLA, if there are several that rounding cannot explain.

        A step may jump, as where a contact sets in, or cancel large numbers. XLA's own results then
        scatter when its input's last bits change, and the kernel's must lie within their reach.
        """
        given, ours, names, rng, scale = self
        theirs, faults = xla(given), []
        suspects = np.flatnonzero(self._outside(ours, theirs, theirs).any(axis=0))
        for row in rng.permutation(suspects)[:_MOST_SUSPECTS]:
            suspect, low, high = ([x[[row]] for x in rows] for rows in (ours, theirs, theirs))
            for _ in range(_ROUNDS_OF_NUDGES):
                nearby = xla([_nudged(x[[row] * _EPISODES], rng, scale) for x in given])
                low = list(map(partial(_widened, np.fmin), low, nearby))
                high = list(map(partial(_widened, np.fmax), high, nearby))
                if not (wrong := self._outside(suspect, low, high)).any():
                    break
            else:
                leaf = int(wrong.argmax())
                faults.append(_describe(names[leaf], ours[leaf][row], theirs[leaf][row]))
                if len(faults) == _FAULTS_TO_REFUSE:
                    return faults[0]
        return None

    def _outside(self, ours: Rows, low: Rows, high: Rows) -> np.ndarray:
        """Return (leaves, calls) flags. Of an episode that failed, only that verdict counts."""
        leaves, finite = zip(ours, low, high, strict=True), self.names.index(_FINITE)
        flags = np.stack([_misses(*leaf).reshape(len(ours[0]), -1).any(axis=1) for leaf in leaves])
        verdict = flags[finite].copy()
        flags &= ours[finite] & high[finite]
        flags[finite] = verdict
        return flags


def _misses(ours: np.ndarray, low: np.ndarray, high: np.ndarray) -> np.ndarray:
    within = (low <= ours) & (ours <= high)
    if ours.dtype.kind != "f":
        return ~within
    within |= np.isnan(ours) & np.isnan(low)  # An extra may be NaN in a sound episode.
    with np.errstate(all="ignore"):
        slack = high - low + _TOLERANCE * (1 + np.maximum(np.abs(low), np.abs(high)))
        return ~(within | ((low - slack <= ours) & (ours <= high + slack) & np.isfinite(slack)))


def _widened(extreme: np.ufunc, bound: np.ndarray, values: np.ndarray) -> np.ndarray:
    return extreme(bound, extreme.reduce(values))


def _nudged(x: np.ndarray, rng: np.random.Generator, scale: float) -> np.ndarray:
    """Change floats' last bits. Round numbers stay, since a task's loop may count on them."""
    if x.dtype.kind != "f":
        return x
    bits, steps = x.view(np.int32), rng.integers(-4, 5, x.shape, np.int32)
    coarsely = x + steps.astype(x.dtype) * np.spacing(x.dtype.type(scale))
    nudged = np.where(np.abs(x) < scale, coarsely, (bits + steps).view(x.dtype))
    return np.where(bits & 0xFF, nudged, x)


def _describe(name: str, ours: np.ndarray, theirs: np.ndarray) -> str:
    element = _misses(ours, theirs, theirs).argmax()
    values = f"{ours.flat[element]!s} where XLA gives {theirs.flat[element]!s}"
    return f"{values}, in the {name}"


def _by_kernel(kernel: Kernel, device: Any) -> Callable[[Rows], Rows]:
    jitted = jax.jit(kernel)

    def call(rows: Rows) -> Rows:
        results = jitted(*jax.device_put([np.moveaxis(x, 0, -1) for x in rows], device))
        return [np.moveaxis(np.asarray(x), -1, 0) for x in results]

    return call


def _by_xla(function: Callable[..., Any], options: dict[str, Any]) -> Callable[[Rows], Rows]:
    """One call at a time: `vmap` would also run branches, and their loops, that are not taken."""
    jitted = jax.jit(partial(jax.lax.map, lambda row: function(*row)), compiler_options=options)

    def call(rows: Rows) -> Rows:
        n = len(rows[0])
        # Always the same shape, which is compiled once.
        batches = np.resize(np.arange(n), (-(-n // _EPISODES), _EPISODES))
        results = [jitted([x[batch] for x in rows]) for batch in batches]
        return [np.concatenate(parts)[:n] for parts in zip(*results, strict=True)]

    return call
