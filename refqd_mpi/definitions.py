"""What users define a task with.

Put a definition in a module of your own, and choose it on the command line by its import path, as
in `task=my_tasks:glider`. docs/own-task.md has examples.
"""

import inspect
import math
import numbers
import operator
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from refqd_mpi.common.bounds import Each, read_bounds

Bounds = Sequence[float]
"""A pair (lowest, highest)."""
_LARGEST = 3.4e38  # Of a float32.


class Sum(NamedTuple):
    """Wraps the `value` of a step's extra, so that an episode keeps the sum over its steps."""

    value: Any


class Mean(NamedTuple):
    """Wraps the `value` of a step's extra, so that an episode keeps the mean over its steps."""

    value: Any


class Max(NamedTuple):
    """Wraps the `value` of a step's extra, so that an episode keeps each element's highest."""

    value: Any


class Min(NamedTuple):
    """Wraps the `value` of a step's extra, so that an episode keeps each element's lowest."""

    value: Any


@dataclass(frozen=True, kw_only=True)
class _Task:
    descriptor_bounds: Sequence[Bounds]
    """The (lowest, highest) value of each dimension of the descriptor."""
    descriptor_names: Sequence[str] = ()
    """What figures call those dimensions."""
    qd_offset: float = 0.0
    """The QD score adds this to each filled cell's fitness, usually to keep that positive."""
    reference_point: Sequence[float] = ()
    """For `emitter=MOME`: the lowest value of interest of each of two or more objectives.

    With it, a fitness or a reward is a vector of that length. Every objective is maximised.
    """
    objective_names: Sequence[str] = ()
    """What figures call the objectives."""

    def __post_init__(self) -> None:
        for bounds in self.descriptor_bounds:
            _check_bounds("each of descriptor_bounds", bounds)
        if not math.isfinite(self.qd_offset):
            raise ValueError(f"qd_offset should be finite; got {self.qd_offset}")
        _check_objectives(self.reference_point)
        _check_names(self, "objective_names", "reference_point")
        _check_names(self, "descriptor_names", "descriptor_bounds")


@dataclass(frozen=True, kw_only=True)
class FunctionTask(_Task):
    """A task whose genotype is a plain vector, which one call of a function scores."""

    function: Callable[..., tuple[Any, ...]]
    """Maps a (size,) float32 genotype to a scalar fitness and a (dimensions,) descriptor.

    With a `reference_point` the fitness is (objectives,). An evaluation has failed if any of its
    fitness is not finite. It then needs no descriptor. A dictionary of extras may follow: named
    numbers or small arrays, which are stored for each elite.
    """
    size: int
    """The number of values in a genotype."""
    bounds: Bounds | Sequence[Bounds | None] | None = (0.0, 1.0)
    """All genotypes are clipped to these. With None they are unbounded, and either may be infinite.

    A list of `size` pairs gives each value a range of its own. The built-in emitters then take
    their deviations, such as `iso_sigma`, as shares of each range.

    Without a `start`, the first genotypes are uniform within finite bounds, and else lie around 0.
    """
    start: float | Sequence[float] | None = None
    """The starting point, as (size,) values or as one for all. It is the first genotype."""
    start_sigma: float | Sequence[float] | None = None
    """The deviation of the normal noise that spreads the first generation around the start.

    It is one number or `size` of them. The default is a twentieth of the width of finite bounds,
    and else 1.
    """
    jit: bool = False
    """Whether the function is pure JAX, to be compiled."""
    stochastic: bool = False
    """Whether the function also takes a JAX key (with `jit`) or a NumPy generator (without)."""
    batched: bool = False
    """Whether the function scores a chunk of at most `chunk_size` genotypes in one call.

    It then maps (n, size) genotypes to (n,) or (n, objectives) fitnesses and (n, dimensions)
    descriptors. With `stochastic` it also takes n keys or generators.
    """
    draw: Callable[[Any], Any] | None = None
    """Maps a genotype to a (height, width, 3) uint8 array or a Pillow image, for `render`."""

    def __post_init__(self) -> None:
        super().__post_init__()
        _check_count("size", self.size)
        low, high = self.limits
        if self.start is not None:
            _check_start(self.start, self.size, low, high)
        if self.start_sigma is None:
            return
        _check_start_sigma(self.start_sigma, self.size)
        ends = [x for end in (low, high) for x in (end if isinstance(end, tuple) else [end])]
        if self.start is None and all(map(math.isfinite, ends)):
            raise ValueError("start_sigma is given, but no start")

    @cached_property
    def limits(self) -> tuple[Each, Each]:
        """The lower and the upper `bounds`, as floats or as tuples. A missing one is infinite."""
        return read_bounds(self.bounds, self.size)


@dataclass(frozen=True, kw_only=True)
class JaxTask(_Task):
    """A task given as the `reset` and `step` of one environment, in pure JAX.

    The package batches the two functions and compiles them. A genotype is a policy, and its fitness
    is the sum of an episode's rewards. An episode fails if an observation, the descriptor or the
    fitness is not finite, or if the state holds NaN.
    """

    reset: Callable[[Any], tuple[Any, Any]]
    """Maps a JAX key to the first state, which is any tree of arrays, and its observation.

    That is an array, or dictionaries and tuples of arrays, which are joined with sorted keys.
    """
    step: Callable[[Any, Any], tuple[Any, ...]]
    """Maps a state and an (action_size,) action to (state, observation, reward, done, descriptor).

    Actions lie in [-1, 1]. The reward and `done` are scalars, and the descriptor is (dimensions,).
    An episode's descriptor is that of its last step, so `step` must not reset the environment.
    With a `reference_point` the reward is (objectives,).

    A dictionary of extras may follow: named numbers or small arrays, which are stored for each
    elite. An episode keeps its last step's, unless they are in a `Sum`, `Mean`, `Max` or `Min`.
    """
    action_size: int
    episode_len: int = 250
    """The most steps in an episode, unless `task.episode_len` is given."""
    draw: Callable[[Any], Any] | None = None
    """Maps a state to a (height, width, 3) uint8 array or a Pillow image, for `render`."""

    def __post_init__(self) -> None:
        super().__post_init__()
        _check_count("action_size", self.action_size)


@dataclass(frozen=True, kw_only=True)
class BraxTask(_Task):
    """A task given as one Brax environment, not a batch of them, and a descriptor.

    A genotype is a policy, and its fitness is the sum of an episode's rewards. Brax's
    `AutoResetWrapper` is taken off, so that the descriptor sees the episode's last state.
    """

    env: Callable[[], Any]
    """Makes the environment."""
    descriptor: Callable[[Any], Any]
    """Maps Brax's `State` after a step to a (dimensions,) descriptor."""
    reward: Callable[[Any, Any], Any] | None = None
    """Maps the `State` after a step, and its action, to a reward in place of `state.reward`.

    With a `reference_point` the reward is (objectives,), such as some of `state.metrics`.
    """
    extras: Callable[[Any, Any], Mapping[str, Any]] | None = None
    """Maps the `State` after a step, and its action, to extras like those of a `JaxTask`."""
    average: bool = False
    """Whether the episode's descriptor is the mean over its steps, and not the last."""
    observation_keys: Sequence[str] = ()
    """If `state.obs` is a dictionary, the entries that a policy sees, in this order.

    By default it sees all, in the order of their sorted keys.
    """
    episode_len: int = 250
    """The most steps in an episode, unless `task.episode_len` is given."""

    def __post_init__(self) -> None:
        super().__post_init__()
        _check_extras(self.extras, "state", "action")
        if not isinstance(keys := self.observation_keys, list | tuple):
            raise ValueError(f"observation_keys should be a list of keys; got {keys!r}")


@dataclass(frozen=True, kw_only=True)
class MujocoTask(_Task):
    """A task given as a MuJoCo model, and pure JAX functions of its `data` after each step.

    A genotype is a policy, whose actions in [-1, 1] are mapped to the actuators' `ctrlrange`. Its
    fitness is the sum of an episode's rewards. docs/mujoco.md lists what `data` holds. Where a
    function returns a list of arrays, they are flattened and joined.
    """

    model: str | os.PathLike[str]
    """An MJCF file. A relative path begins at the folder of the module that `task=` names."""
    reward: Callable[[Any], Any]
    """Maps the data to a scalar or, with a `reference_point`, to (objectives,)."""
    descriptor: Callable[[Any], Any] | None = None
    """Maps the data to a (dimensions,) descriptor. Only MAP-Elites needs one."""
    descriptor_bounds: Sequence[Bounds] = ()
    average: bool | Sequence[bool] = False
    """Whether the descriptor, or each dimension of it, is the mean over the steps, not the last."""
    done: Callable[[Any], Any] | None = None
    """Maps the data to whether the episode ends."""
    extras: Callable[[Any], Mapping[str, Any]] | None = None
    """Maps the data to extras like those of a `JaxTask`. These keep their shapes."""
    observation: Callable[[Any], Any] | None = None
    """Maps the data to an array, or to a dictionary of arrays, which are joined with sorted keys.

    The default is qpos, qvel and act, without the robot's x and y.
    """
    frame_skip: int | None = None
    """The model's timesteps in one step. By default they add up to about 0.02 s."""
    keyframe: str | None = None
    """The name of the keyframe that episodes start from, in place of `qpos0`."""
    start_noise: float = 0.01
    """Each first qpos and qvel is moved by at most this, and quaternions are then normalised."""
    start: Callable[[Any, Any], tuple[Any, Any]] | None = None
    """Maps the `MjModel` and a JAX key to the first (nq,) qpos and (nv,) qvel, in place of that."""
    episode_len: int = 250
    """The most steps in an episode, unless `task.episode_len` is given."""

    def __post_init__(self) -> None:
        super().__post_init__()
        _check_descriptor(self.descriptor, self.descriptor_bounds)
        _check_extras(self.extras, "data")
        if isinstance(self.average, Sequence) and len(self.average) != len(self.descriptor_bounds):
            raise ValueError("average should be one flag, or one for each of descriptor_bounds")
        if not isinstance(self.model, str | os.PathLike) or "<mujoco" in str(self.model):
            raise ValueError("model should be the path of an MJCF file")
        if self.frame_skip is not None:
            _check_count("frame_skip", self.frame_skip)
        if not (isinstance(noise := self.start_noise, numbers.Real) and 0 <= noise <= _LARGEST):
            raise ValueError(f"start_noise should be a finite number, 0 or more; got {noise!r}")


@dataclass(frozen=True, kw_only=True)
class GymTask(_Task):
    """A task given as a Gymnasium environment whose spaces have a fixed size.

    A genotype is a policy, and its fitness is the sum of an episode's rewards.
    """

    env: str | Callable[..., Any]
    """The environment's id, or a function that makes it. For `render`, that takes `render_mode`."""
    descriptor: Callable[..., Any] | None = None
    """Maps an episode's (steps, ...) observations and actions to a (dimensions,) descriptor.

    Of a Dict or a Tuple space it gets a dictionary or a tuple of such arrays.
    Each observation is the one from before its step. If it needs a third argument, that is the list
    of the `info` that each step returned. Only MAP-Elites needs a descriptor.
    """
    descriptor_bounds: Sequence[Bounds] = ()
    reward: Callable[[Any, Any, Any, Any], Any] | None = None
    """Maps a step's (new observation, action, reward, info) to a reward in place of that one.

    With a `reference_point` the reward is (objectives,). MO-Gymnasium's are so by themselves.
    """
    extras: Callable[[Any, Any, Any, Any], Mapping[str, Any]] | None = None
    """Maps a step's (new observation, action, reward, info) to extras like those of a `JaxTask`."""
    episode_len: int | None = None
    """The most steps in an episode. The default is the environment's time limit, or else 1,000."""
    side_by_side: bool = True
    """Whether a rank may keep several environments open. Turn it off if they share a simulator."""

    def __post_init__(self) -> None:
        super().__post_init__()
        _check_descriptor(self.descriptor, self.descriptor_bounds)
        _check_extras(self.extras, "observation", "action", "reward", "info")

    @cached_property
    def describes_infos(self) -> bool:
        """Whether the descriptor needs the infos. A third argument with a default keeps that."""
        return _takes(self.descriptor, 3) and not _takes(self.descriptor, 2)


def _takes(function: Any, count: int) -> bool:
    try:
        inspect.signature(function).bind(*range(count))
    except TypeError:
        return False
    except ValueError:  # A compiled function may have no signature.
        pass
    return True


def _check_extras(extras: Any, *arguments: str) -> None:
    if extras is not None and not _takes(extras, len(arguments)):
        raise ValueError(
            f"extras should be a function of ({', '.join(arguments)}) that returns a dictionary"
        )


@dataclass(frozen=True, kw_only=True)
class Descriptor:
    """Another descriptor for a robot, chosen as in `task=ant_uni task.descriptor=my_file:name`."""

    function: Callable[[Any], Any]
    """Maps what a step has led to, in pure JAX, to (dimensions,) values or to a list of them.

    It gets the `data` on MuJoCo, and on Brax the `State`, whose `info` has the `action` and the
    feet's `contacts`.
    """
    bounds: Sequence[Bounds]
    """The (lowest, highest) value of each dimension."""
    average: bool | Sequence[bool] = False
    """Whether the descriptor, or each dimension of it, is the mean over the steps, not the last."""
    names: Sequence[str] = ()
    """What figures call the dimensions."""

    def __post_init__(self) -> None:
        if not len(self.bounds):
            raise ValueError("bounds should have a (lowest, highest) pair for each dimension")
        for bounds in self.bounds:
            _check_bounds("each of bounds", bounds)
        _check_names(self, "names", "bounds")
        if len(self.averaged) != len(self.bounds):
            raise ValueError("average should be one flag, or one for each of bounds")

    @property
    def averaged(self) -> list[bool]:
        """A flag for each dimension."""
        flags = self.average
        return list(map(bool, flags if isinstance(flags, Sequence) else [flags] * len(self.bounds)))


def _check_descriptor(descriptor: Any, bounds: Sequence[Bounds]) -> None:
    if descriptor is None and len(bounds):
        raise ValueError("descriptor_bounds are given, but no descriptor")
    if descriptor is not None and not len(bounds):
        raise ValueError("a descriptor needs descriptor_bounds")


def _check_bounds(what: str, bounds: Any) -> None:
    try:
        low, high = map(float, bounds)
    except (TypeError, ValueError):
        low = high = math.nan
    if not low < high or math.isinf(max(-low, high)):
        raise ValueError(f"{what} should be a finite (lowest, highest) pair; got {bounds!r}")


def _check_start(start: Any, size: int, low: Each, high: Each) -> None:
    import numpy as np  # Imported late, for the sake of --help.

    values = np.asarray(start)
    if values.dtype.kind not in "fiu" or values.shape not in ((), (size,)):
        got = f"{values.shape} {values.dtype}"
        raise ValueError(f"start should be one number or {size} of them; got {got}")
    if not (np.abs(values) <= _LARGEST).all():
        raise ValueError("start should be finite")
    if isinstance(low, tuple) and isinstance(high, tuple):  # They have been rounded inwards.
        ends, outwards = np.array([low, high], np.float32), np.array([[-np.inf], [np.inf]])
        least, most = np.nextafter(ends, outwards.astype(np.float32))
        for place in np.flatnonzero((values < least) | (values > most)):
            raise ValueError(
                f"start[{place}] is {np.full(size, values)[place]:g}, outside its bounds "
                f"({low[place]:g}, {high[place]:g})"
            )
    elif values.min() < low or values.max() > high:
        raise ValueError(
            f"start lies outside the bounds ({low:g}, {high:g}); widen them, or set bounds=None"
        )


def _check_start_sigma(sigma: Any, size: int) -> None:
    import numpy as np  # Imported late, for the sake of --help.

    values = np.asarray(sigma, object)
    is_sound = all(isinstance(x, numbers.Real) and 0 <= float(x) <= _LARGEST for x in values.flat)
    if not is_sound or values.shape not in ((), (size,)):
        raise ValueError(
            f"start_sigma should be a finite number, 0 or more, or {size} of them; "
            f"got {sigma!r:.200}"
        )


def _check_objectives(point: Any) -> None:
    try:
        is_sound = len(point) != 1 and all(map(math.isfinite, point))
    except TypeError:
        is_sound = False
    if not is_sound:
        raise ValueError(
            "reference_point should hold a finite number for each of two or more objectives; "
            f"got {point!r}"
        )


def _check_names(task: object, field: str, named: str) -> None:
    names, count = getattr(task, field), len(getattr(task, named))
    is_text = isinstance(names, list | tuple) and all(isinstance(name, str) for name in names)
    if not is_text or len(names) not in (0, count):
        raise ValueError(
            f"{field} should list a name for each of the {count} in {named}; got {names!r}"
        )


def _check_count(what: str, count: Any) -> None:
    if not hasattr(count, "__index__") or operator.index(count) < 1:
        raise ValueError(f"{what} should be a whole number above 0; got {count!r}")
