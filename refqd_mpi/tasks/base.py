"""What every task provides. Most are either JAX functions, or environments on the host."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar, NamedTuple, Protocol

import numpy as np
from jax import Array
from pydantic import Field

from refqd_mpi.common import randomness
from refqd_mpi.common.bounds import Each
from refqd_mpi.common.errors import Refusal
from refqd_mpi.common.parameters import Signature
from refqd_mpi.common.settings import Count, Integer, OpenPart
from refqd_mpi.common.spaces import Space
from refqd_mpi.common.text import printable
from refqd_mpi.common.user_code import is_import_path
from refqd_mpi.tasks.extras import Extra, StepExtras
from refqd_mpi.tasks.speeds import Speedometer

START_SHARE = 0.05
"""The share of finite bounds that is the default `start_sigma`."""


@dataclass(frozen=True)
class TaskSpec:
    """The sizes, bounds and types of a task, which are known without running it."""

    observation_shape: tuple[int, ...]
    """Observations are passed around flat. This tells a network how to read them."""
    action_size: int
    """The length of an action, or the number of discrete actions."""
    descriptor_low: tuple[float, ...]
    descriptor_high: tuple[float, ...]
    qd_offset: float
    """Added to the fitness of each filled cell in the QD score."""
    discrete_actions: bool = False
    observation_dtype: type = np.float32
    rewards_can_be_negative: bool = True
    n_objectives: int = 1
    reference_point: tuple[float, ...] = ()
    """With several objectives, the point above which a cell's hypervolume is measured."""
    objective_names: tuple[str, ...] = ()
    """What figures call the objectives. Every task with a reference point has them."""
    genotype_bounds: tuple[Each, Each] | None = None
    """Where a genotype is no policy but a function's argument, of `action_size` values.

    Either bound may be infinite, and may be given for each value.
    """
    genotype_start: tuple[float, ...] | None = None
    """The starting point of a function that has one."""
    start_sigma: Each = 1.0
    """The deviation of the first genotypes, unless they are uniform within the bounds."""
    fitness_dtype: type = np.float32
    """float64 for a user's task that computes in it, whose fitnesses float32 might make equal."""
    episode_len: int = 0
    """The most steps of an episode. Only the spec that an emitter is built with has it."""
    observation_space: Space | None = None
    """What a flat observation is made of, unless that is one array or one choice."""
    action_space: Space | None = None
    """Likewise for an action. A policy then gives `action_size` outputs, which this decodes."""
    extras: tuple[Extra, ...] = ()
    """Those of a JAX environment. Only its evaluations tell those of any other task."""
    genotype_scales: tuple[float, ...] | None = None
    """Where values have ranges of their own, their widths: the units of emitters' deviations.

    A value that lacks a bound has the width whose default `start_sigma` would be its own.
    """
    descriptor_names: tuple[str, ...] = ()
    """What figures call the descriptor's dimensions: a name for each, or none."""

    @property
    def observation_size(self) -> int:
        """The length of a flat observation."""
        return math.prod(self.observation_shape)

    @property
    def descriptor_size(self) -> int:
        """The length of a descriptor; 0 if the task has none."""
        return len(self.descriptor_low)

    @property
    def reward_shape(self) -> tuple[int, ...]:
        """The shape of a reward and of a fitness, which are scalars if there is one objective."""
        return (self.n_objectives,) if self.n_objectives > 1 else ()

    @property
    def makes_choices(self) -> bool:
        """Whether any part of an action is discrete."""
        space = self.action_space
        return not space.is_continuous if space else self.discrete_actions

    @property
    def sees_images(self) -> bool:
        """Whether observations are the bytes of a picture."""
        return self.observation_dtype is np.uint8

    def random_vector(self, rng: np.random.Generator) -> np.ndarray:
        """Return an (action_size,) argument of a function, such as a run starts with."""
        (low, high), start, size = self._limits, self.genotype_start, self.action_size
        is_uniform = np.isfinite(high - low) & (start is None)
        if is_uniform.all():
            return rng.uniform(low, high, size)
        vector = self.clip(rng.normal(self.clip(np.array(start or 0.0)), self.start_sigma, size))
        if is_uniform.any():
            vector[is_uniform] = rng.uniform(low[is_uniform], high[is_uniform])
        return vector

    def clip(self, genotypes: np.ndarray) -> np.ndarray:
        """Return (..., size) genotypes within a function's bounds, and a policy's as they are."""
        if not self.genotype_bounds:
            return genotypes
        return genotypes.clip(*self._limits.astype(genotypes.dtype))

    @cached_property
    def _limits(self) -> np.ndarray:
        """(2,) or (2, size)."""
        assert self.genotype_bounds
        return np.array(self.genotype_bounds, float)

    def layout(self) -> dict[str, np.ndarray]:
        """Return what a stored policy must know of its task."""
        spaces = {"observation_space": self.observation_space, "action_space": self.action_space}
        return {name: space.to_array() for name, space in spaces.items() if space} | {
            "observation_shape": np.array(self.observation_shape, np.int64),
            "action_size": np.array(self.action_size, np.int64),
            "actions_are_discrete": np.array(self.discrete_actions),
        }


def descriptor_fields(definition: Any) -> dict[str, Any]:
    """Return the part of a `TaskSpec` that every definition of a user's has."""
    point = tuple(map(float, definition.reference_point))
    numbered = (f"objective {number + 1}" for number in range(len(point)))
    objectives = {
        "n_objectives": len(point),
        "reference_point": point,
        "objective_names": tuple(definition.objective_names or numbered),
    }
    return (objectives if point else {}) | {
        "descriptor_low": tuple(float(low) for low, _ in definition.descriptor_bounds),
        "descriptor_high": tuple(float(high) for _, high in definition.descriptor_bounds),
        "descriptor_names": tuple(definition.descriptor_names),
        "qd_offset": float(definition.qd_offset),
    }


def unlike_objectives(declared: int, setting: str = "reference_point") -> str:
    """Return the end of a message on a fitness or a reward that has another length."""
    if declared == 1:
        return f"not 1; several objectives need {setting}"
    return f"not the {declared} that {setting} declares"


class Video(NamedTuple):
    """An episode's pictures, which are drawn only when asked for."""

    length: int
    seconds_per_picture: float
    draw: Callable[[int], Any]
    """Gives a Pillow image."""
    stills: Callable[[Sequence[int]], list[tuple[Any, str]]] | None = None
    """Gives those steps' pictures for a filmstrip, closer and with their captions apart."""
    in_own_colours: Callable[[], "Video"] | None = None
    """Gives the same episode without the colours that tell a robot's limbs apart."""


class Task(OpenPart):
    """A task's settings, which also know how to build it."""

    family: ClassVar[str]
    """The first half of the name of the networks that suit it."""
    default_emitter: ClassVar[str | None] = None
    """Where the framework's own would not suit it."""
    steps_on_host: ClassVar[bool] = False
    """Whether its environments are stepped one call at a time, outside JAX."""
    process_bytes: ClassVar[int] = 160_000_000
    """What a rank takes once it has loaded and compiled, apart from the run's arrays."""

    episode_len: Count = 250
    total_steps: Integer = Field(150_000_000, ge=1)
    log_period: Count = 10
    reeval_period: Count = 1
    random_starts: bool = False

    @property
    @abstractmethod
    def spec(self) -> TaskSpec:
        """Its sizes and bounds. This must be cheap, as it is read before anything is loaded."""

    @property
    def label(self) -> str:
        """The name, and whatever else makes it another task than its namesakes."""
        words = ", ".join(self.kwargs.words().values())
        return f"{self.name} ({printable(words)})" if words else self.name

    @classmethod
    def signature(cls, name: str) -> Signature | None:
        """Return what `task.kwargs` may hold, if a library makes the task of that name."""
        return None

    @property
    def is_users(self) -> bool:
        """Whether a user defined it, so that it needs the checks that built-in tasks have had."""
        return is_import_path(self.name)

    @property
    def user_descriptors(self) -> list[str]:
        """The import paths of the descriptors of a user's that its settings name."""
        return []

    @property
    def compilable(self) -> "JaxTask | None":
        """The task itself if its steps are JAX functions, which an engine compiles; else None."""
        return None

    @property
    def has_page(self) -> bool:
        """Whether it can show an episode as an interactive HTML page."""
        return False

    @property
    def holds_interpreter(self) -> bool:
        """Whether its steps are Python, so that a second thread would only be in the way."""
        return False

    @property
    def wants_large_chunks(self) -> bool:
        """Whether a chunk is one call of a user's batched code, which gains from its size."""
        return False

    @property
    def cells_ignore_units(self) -> bool:
        """Whether each dimension of the descriptor counts by its share of its bounds."""
        return self.is_users

    @property
    def is_deterministic(self) -> bool:
        """Whether it is known that no start key can change a genotype's scores."""
        return False

    @property
    def separate_starts(self) -> bool:
        """Whether each evaluation has a start key of its own, and not the run's one."""
        return self.random_starts

    def check_new_run(self) -> None:
        """Refuse what would not be computed as its definition says. A stored run may go on."""

    def check_env_transfer(self) -> None:
        """Raise a `Refusal` if the state of its environments cannot be saved."""

    def notes(self) -> list[str]:
        """Return what the user should know of how it is played. This may play it."""
        return []

    def fingerprint(self) -> str | None:
        """Return a digest of what a user's task computes, if that can be told. This may play it.

        A digest that is the beginning of another is of a shorter trial with the same results.
        """
        return None

    def digest_of_files(self) -> str | None:
        """Return a digest of the files of a user's model, which is the same on any machine."""
        return None

    def correction(self) -> str | None:
        """Return what was wrong with the scores that release 0.1.0 gave it, if anything."""
        return None

    def layout(self) -> dict[str, np.ndarray]:
        """Return what a stored policy must know of it."""
        return self.spec.layout()

    @property
    def libraries(self) -> tuple[str, ...]:
        """Further packages whose versions its results depend on."""
        return ()

    def require_descriptor(self) -> None:
        """Raise a `Refusal` if it has no descriptor for MAP-Elites."""
        if not self.spec.descriptor_size:
            raise Refusal(
                f"task={self.name} has no descriptor, which MAP-Elites needs; give it one with "
                "refqd_mpi.GymTask, or use framework=GA"
            )

    def require_one_objective(self, who: str) -> None:
        """Raise a `Refusal` that names `who` needs one objective, if it has several."""
        if (spec := self.spec).n_objectives == 1:
            return
        cure = "framework=ME emitter=MOME"
        if not spec.reference_point:
            cure = "framework=GPI-PD, or emitter=MOME on a refqd_mpi.GymTask with a reference_point"
        raise Refusal(
            f"task={self.name} has {spec.n_objectives} objectives, and {who} maximises one; "
            f"use {cure}"
        )

    def start_key(self, seed: int) -> np.ndarray:
        """Return the (2,) uint32 key from which all of a run's episodes start, unless random."""
        return randomness.key(seed, "start")


class Step(NamedTuple):
    """What one action leads to, for one environment."""

    state: Any
    observation: Array
    reward: Array
    """A scalar, or (objectives,)."""
    done: Array
    """A boolean: whether the task itself ends the episode. The time limit is not its concern."""
    descriptor: Array
    """The episode's descriptor, if this step is its last."""
    extras: Array | None = None
    """Where the spec has extras, this step's values as `tasks.extras.packed` gives them."""


class Dynamics(Protocol):
    """Pure JAX functions of one environment."""

    def reset(self, key: Array, /) -> tuple[Any, Array]:
        """Return a first state, which may be any tree of arrays, and its observation."""

    def step(self, state: Any, action: Array, /) -> Step:
        """Apply an (action size,) action, whose values lie in [-1, 1]."""


class JaxTask(Task):
    """A task whose steps are pure JAX functions, so that either engine can run it."""

    family: ClassVar[str] = "QDaxBrax"

    @property
    def compilable(self) -> "JaxTask":
        return self

    @property
    def has_page(self) -> bool:
        return type(self).page is not JaxTask.page

    @property
    def needs_kernel_check(self) -> bool:
        """Whether its kernels are compared with XLA when compiled, since no test has done so."""
        return self.is_users

    @abstractmethod
    def dynamics(self) -> Dynamics:
        """Build the task's functions. This may import and load much."""

    @abstractmethod
    def identity(self) -> list[str]:
        """Return all that `dynamics` depends on, without building it, to key a kernel with."""

    def speedometer(self) -> Speedometer | None:
        """Return what tells from a state that the physics blew up; None if there is no robot."""
        return None

    def video(self, states: Any) -> Video | None:
        """Show an episode's states, whose arrays have the time first; None if it cannot."""
        return None

    def page(self, states: Any) -> str | None:
        """Like `video`, as an interactive HTML page."""
        return None


class Journal(NamedTuple):
    """What a user's functions need of each step of an episode. A list that none needs is empty."""

    infos: list[Any]
    extras: list[StepExtras]


class Environments(ABC):
    """Several environments, each with its own seed."""

    @abstractmethod
    def reset(self) -> np.ndarray:
        """Return the (n, observation size) first observations."""

    @abstractmethod
    def step(self, indices: np.ndarray, actions: np.ndarray) -> tuple[np.ndarray, ...]:
        """Step (n,) unfinished ones; return observations, rewards, terminated and truncated."""

    @abstractmethod
    def close(self) -> None:
        """Release what the environments hold. They are not used afterwards."""

    def unrounded(self, indices: np.ndarray) -> np.ndarray:
        """Return the latest observations in float64. Needed where `describes_in_float64`."""
        raise NotImplementedError

    def journal(self, index: int) -> Journal:
        """Return the journal of one environment's latest episode."""
        return Journal([], [])

    def verify(self) -> None:
        """After the last step, raise a `Failure` if they are seen to disturb one another."""
        return

    # These three are needed only where the task has a `state_size`.

    def restart(self, index: int) -> np.ndarray:
        """Reset one environment with its seed, and return its observation."""
        raise NotImplementedError

    def save(self, index: int) -> np.ndarray:
        """Return one environment's (state size,) bytes."""
        raise NotImplementedError

    def load(self, index: int, state: np.ndarray) -> None:
        """Put one environment into a state that `save` gave."""
        raise NotImplementedError


class HostTask(Task):
    """A task that runs outside JAX. Continuous actions lie in [-1, 1]."""

    steps_on_host: ClassVar[bool] = True
    describes_observations: ClassVar[bool] = False

    @property
    def describes_in_float64(self) -> bool:
        """Whether `describe` needs the observations as they were before policies got float32."""
        return False

    @property
    def is_declared_alone(self) -> bool:
        """Whether its definition rules out `side_by_side`. All ranks agree, as no trial decides."""
        return False

    @property
    def side_by_side(self) -> bool:
        """Whether several environments may be open at once without disturbing one another."""
        return True

    @abstractmethod
    def environments(self, start_keys: np.ndarray, threads: int) -> Environments:
        """Return one environment for each of the (n, 2) keys."""

    def check_env_transfer(self) -> None:
        self.state_size()

    def state_size(self) -> int:
        """Return the bytes of a saved environment."""
        raise Refusal(
            f"framework.env_transfer hands an environment's state to a child, and that of "
            f"task={self.name} cannot be saved. It works on the JAX tasks, and on Gymnasium's "
            "classic control, toy text and MuJoCo tasks"
        )

    def video(self, start_key: np.ndarray, actions: np.ndarray) -> Video | None:
        """Show the episode with these (steps, ...) actions; None if it cannot."""
        return None

    def termination(self) -> Callable[[np.ndarray, np.ndarray], np.ndarray] | None:
        """Return what tells from (n, size) observations and the next ones that episodes end."""
        return None

    def true_front(self, discount: float) -> np.ndarray:
        """Return the (points, objectives) Pareto front; no points if it is unknown."""
        return np.zeros((0, self.spec.n_objectives))

    def describe(
        self, observations: np.ndarray, actions: np.ndarray, infos: Sequence[Any] = ()
    ) -> np.ndarray:
        """Return an episode's descriptor. Unless `describes_observations`, those are blank."""
        return np.zeros(0, np.float32)
