"""Guards environments that may break Gymnasium's rules, as a user's own often do.

They may draw from the global generators, reuse arrays, return other shapes or share a simulator.
"""

import contextlib
import copy
import logging
import math
import random
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import xxhash
from numpy.random.mtrand import get_bit_generator, set_bit_generator

from refqd_mpi.common.errors import Failure, Refusal
from refqd_mpi.common.spaces import Misfit
from refqd_mpi.tasks.base import Journal
from refqd_mpi.tasks.extras import of_step
from refqd_mpi.tasks.gym_envs import GymEnvironments
from refqd_mpi.tasks.gym_spaces import Spaces
from refqd_mpi.tasks.numerics import precision

log = logging.getLogger(__name__)
_EPISODES_PER_CHECK, _REPEATS = 32, 8

UNREPEATABLE = (
    "%s gives other results when an episode is repeated from its seed, so the run depends on its "
    "ranks and does not resume exactly. Draw from self.np_random, and keep nothing between episodes"
)


class Traits(NamedTuple):
    """What an environment has been found to do."""

    name: str
    n_objectives: int | None = None
    """The values in a reward; None until the first has been seen."""
    seeds_generators: bool = False
    """Whether it gives a global generator a seed of its own, and so counts on certain numbers."""
    float64: bool = False
    """Whether it has turned on JAX's float64."""
    reward: Callable[[Any, Any, Any, Any], Any] | None = None
    """A `GymTask`'s function that replaces the environment's reward."""
    extras: Callable[[Any, Any, Any, Any], Any] | None = None
    """A `GymTask`'s function that gives a step's extras."""
    keeps_infos: bool = False
    """Whether the descriptor needs each step's `info`."""


class GuardedEnvironments(GymEnvironments):
    """Checks and copies what each call returns, and gives each environment its own generators.

    During a call, NumPy's global generator is that environment's, and Python's is seeded by the
    environment and its step. One that `seeds_generators` gets them as in a plain script instead, so
    it must be played alone.
    """

    def __init__(
        self, make: Callable[[], Any], spaces: Spaces, seeds: Sequence[int], traits: Traits
    ) -> None:
        self._traits, self._steps = traits, [0] * len(seeds)
        kind = np.random.MT19937 if traits.seeds_generators else np.random.SFC64
        self.generators = [kind(seed) for seed in seeds]
        self._callers_randomness = random.getstate()
        self._is_discrete = spaces.discrete_observations
        self._is_image = spaces.observation_dtype is np.uint8
        self._size = math.prod(spaces.observation.shape or ())
        # One environment's episode is recorded for `verify`. Others are made before and after it.
        self._watched = (len(seeds) - 1) // 2 if len(seeds) > 1 else None
        self._turns: list[tuple[np.ndarray, np.ndarray]] = []
        self._results = xxhash.xxh3_64()
        self._journals = [Journal([], []) for _ in seeds]
        super().__init__(make, spaces, seeds)

    def step(self, indices: np.ndarray, actions: np.ndarray) -> tuple[np.ndarray, ...]:
        if self._watched is not None:
            self._turns.append((indices.copy(), actions.copy()))
        return super().step(indices, actions)

    def journal(self, index: int) -> Journal:
        return self._journals[index]

    def verify(self) -> None:
        """Play one episode in about 32 once more, alone: what is shared may show only rarely."""
        if self._watched is None:
            return
        together = self._results.intdigest()
        chance = xxhash.xxh3_64_intdigest(b"".join(x.tobytes() for _, x in self._turns), together)
        if chance % _EPISODES_PER_CHECK >= len(self.envs):
            return
        if (alone := self._replay([self._watched])) == together:
            return
        # Sharing shows in the same way each time, and noise of the environment's own does not.
        expected = [([self._watched], alone), (list(range(len(self.envs))), together)] * _REPEATS
        for env in self.envs:
            env.close()
        self.envs = []
        if any(self._replay(indices) != results for indices, results in expected):
            log.warning(UNREPEATABLE, self._traits.name, extra={"once": True})
            return
        raise Failure(
            f"task={self._traits.name}: an episode gave other results beside others than alone, "
            "so its environments share a simulator or a generator. Define it as a "
            "refqd_mpi.GymTask with side_by_side=False"
        )

    def close(self) -> None:
        super().close()
        random.setstate(self._callers_randomness)

    def _replay(self, indices: list[int]) -> int:
        """Repeat these episodes in new environments. Return a digest of the watched episode."""
        seeds, ended = [self._seeds[index] for index in indices], np.ones(len(self._seeds), bool)
        ended[indices] = False
        again = GuardedEnvironments(self._make, self._spaces, seeds, self._traits)
        again._watched = indices.index(self._watched or 0)
        with contextlib.closing(again):
            again.reset()
            for live, actions in self._turns:
                if (due := ~ended[live]).any():
                    *_, done, cut = again.step(np.searchsorted(indices, live[due]), actions[due])
                    ended[live[due]] = done | cut
        return again._results.intdigest()

    @contextlib.contextmanager
    def _calling(self) -> Iterator[None]:
        numpys = get_bit_generator()
        try:
            with precision(self._traits.float64):
                yield
        finally:
            set_bit_generator(numpys)

    def _use_generators(self, index: int, is_new: bool = False) -> None:
        set_bit_generator(self.generators[index])
        if is_new or not self._traits.seeds_generators:
            random.seed(self._seeds[index] + (self._steps[index] << 64))

    def _new(self, index: int) -> Any:
        self._use_generators(index, is_new=True)
        env = self._make()
        env.action_space.seed(self._seeds[index] ^ 1)  # For those that `sample` from it.
        env.observation_space.seed(self._seeds[index] ^ 2)
        return env

    def _reset(self, index: int) -> Any:
        self._steps[index], self._journals[index] = 0, Journal([], [])
        self._use_generators(index)
        result = self.envs[index].reset(seed=self._seeds[index])
        if not (isinstance(result, tuple | list) and len(result) == 2) or np.isscalar(result[1]):
            raise self._fault("reset should return observation, info")
        observation = self._observation(result[0], is_last=False)
        if index == self._watched:
            self._results.update(observation.astype(np.float32).tobytes())
        return observation

    def _step(self, index: int, action: Any) -> tuple[Any, ...]:
        self._steps[index] += 1
        self._use_generators(index)
        result = self.envs[index].step(action)
        if not isinstance(result, tuple | list) or len(result) != 5:
            raise self._fault("step should return observation, reward, terminated, truncated, info")
        if self._traits.keeps_infos:
            self._journals[index].infos.append(self._copy_of(result[4]))
        own, given = self._traits.reward, result[1]
        reward = self._reward(own(result[0], action, given, result[4]) if own else given)
        terminated = self._flag("terminated", result[2])
        truncated = self._flag("truncated", result[3])
        observation = self._observation(result[0], terminated or truncated)
        if index == self._watched:
            self._results.update(observation.astype(np.float32).tobytes())
            self._results.update(np.float32(reward).tobytes() + bytes((terminated, truncated)))
        extras = self._traits.extras  # It is spared the step at which an episode fails.
        if extras and np.isfinite(reward).all() and np.isfinite(observation).all():
            self._journals[index].extras.append(
                of_step(extras(result[0], action, given, result[4]))
            )
        return observation, reward, terminated, truncated, None

    def _copy_of(self, info: Any) -> Any:
        try:
            return copy.deepcopy(info)
        except TypeError as error:
            raise Refusal(
                f"task={self._traits.name}: the descriptor gets a copy of each info, and one "
                f"cannot be copied ({error}); take that entry out in a wrapper"
            ) from None

    def _observation(self, given: Any, is_last: bool) -> np.ndarray:
        """Return a copy in the space's shape, or flat. No policy acts on an episode's last one."""
        if composite := self._spaces.composite_observation:
            try:
                return composite.flatten(given, checks_choices=not is_last)[0]
            except Misfit as misfit:
                raise self._fault(str(misfit)) from None
        space, observation = self._spaces.observation, np.array(given)
        if observation.dtype.kind not in "biuf":
            raise self._fault(f"an observation should be numbers in {space}, and is {given!r:.80}")
        if observation.size != self._size:
            raise self._fault(f"an observation has shape {observation.shape}, unlike {space}")
        if self._is_discrete and not is_last:
            if not 0 <= (value := observation.item()) - space.start < space.n or value % 1:
                raise self._fault(f"the observation {value} is not in its space, {space}")
        elif self._is_image and observation.dtype != np.uint8:
            with np.errstate(invalid="ignore"):
                given, observation = observation, observation.astype(np.uint8)
            if (given != observation).any():
                raise self._fault(f"an observation of {given.dtype} does not fit {space}")
        return observation.reshape(space.shape)

    def _reward(self, given: Any) -> Any:
        expected = self._traits.n_objectives
        if isinstance(given, float) and expected == 1:
            return given
        reward = np.array(given).ravel()
        if reward.dtype.kind not in "biuf" or not reward.size:
            raise self._fault(f"a reward should be a number, and is {given!r:.80}")
        if reward.size != (expected or reward.size):
            raise self._fault(f"a reward has {reward.size} values, and the first had {expected}")
        return reward if reward.size > 1 else float(reward[0])

    def _flag(self, name: str, given: Any) -> bool:
        if not isinstance(given, bool) and (np.size(given) != 1 or isinstance(given, dict)):
            raise self._fault(f"{name} should be one truth value, and is {given!r:.80}")
        return given if isinstance(given, bool) else bool(np.ravel(given)[0])

    def _fault(self, text: str) -> Failure:
        return Failure(f"task={self._traits.name}: {text}")
