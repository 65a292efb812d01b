"""Short trials with random actions, which show how an environment must be played."""

import contextlib
import random
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from refqd_mpi.common.errors import Failure, Refusal
from refqd_mpi.tasks.base import Journal
from refqd_mpi.tasks.fingerprint import digest_of
from refqd_mpi.tasks.gym_envs import GymEnvironments
from refqd_mpi.tasks.gym_guard import GuardedEnvironments, Traits
from refqd_mpi.tasks.gym_spaces import Spaces

_MOST_STEPS = 2000
_SLOW_SECONDS = 20.0
_KEYS = np.array([[2**32 - 1, 2**32 - 2], [2**32 - 3, 5]], np.uint32)


class EnvFactory(NamedTuple):
    """Makes batches of one kind of environment."""

    make: Callable[..., Any]
    spaces: Spaces
    traits: Traits | None
    """None for Gymnasium's own environments, which need no guard."""
    short_seeds: bool = False
    """Whether its seeds have 31 bits, since it refuses those of 64."""

    def open(self, start_keys: np.ndarray) -> GymEnvironments:
        """Return a new environment for each of the (n, 2) keys, which give their seeds."""
        seeds = [high << 32 | low for high, low in start_keys.tolist()]
        seeds = [seed % 2**31 for seed in seeds] if self.short_seeds else seeds
        if self.traits is None:
            return GymEnvironments(self.make, self.spaces, seeds)
        return GuardedEnvironments(self.make, self.spaces, seeds, self.traits)


class Episode(NamedTuple):
    """What happened in one episode of a trial."""

    observations: list[np.ndarray]
    """Before each step, and after the last."""
    actions: list[np.ndarray]
    outcomes: list[np.ndarray]
    """Each step's rewards and its two flags."""
    journal: Journal

    def digest(self) -> str:
        """Return a digest of the observations and outcomes, to compare episodes by."""
        return digest_of([*self.observations, *self.outcomes])


def first_step(factory: EnvFactory) -> tuple[EnvFactory, int, bool]:
    """Take one step, to learn how the environment must be made and what it returns.

    Return the updated factory, the number of objectives, and whether observations fit float32.
    """
    factory, (n_objectives, is_float32) = _with_seeds_that_work(factory)
    if factory.traits is None:
        return factory, n_objectives, is_float32
    traits = factory.traits._replace(n_objectives=n_objectives)
    if _seeds_generators(factory):
        traits = traits._replace(seeds_generators=True)
        factory, _ = _with_seeds_that_work(factory._replace(traits=traits))
    return factory._replace(traits=traits), n_objectives, is_float32


def _with_seeds_that_work(factory: EnvFactory) -> tuple[EnvFactory, tuple[int, bool]]:
    try:
        return factory, _step_once(factory)
    except Failure:
        raise
    except Exception:  # NumPy's legacy seeding, JAX and C all complain in their own ways.
        factory = factory._replace(short_seeds=True)
        return factory, _step_once(factory)


def _step_once(factory: EnvFactory) -> tuple[int, bool]:
    only = np.zeros(1, int)
    with contextlib.closing(factory.open(_KEYS[:1])) as batch:
        batch.reset()
        kinds = [batch.observation_dtype(0)]
        _, rewards, _, _ = batch.step(only, _random_actions(factory.spaces, 0, 1))
        kinds.append(batch.observation_dtype(0))
    return rewards.size, all(np.can_cast(kind, np.float32) for kind in kinds)


def _seeds_generators(factory: EnvFactory) -> bool:
    """Return whether two seeds leave a global generator in the same state, once made or reset."""
    states = []
    for key in _KEYS:
        with contextlib.closing(factory.open(key[None])) as batch:
            assert isinstance(batch, GuardedEnvironments)
            made = (random.getstate(), str(batch.generators[0].state))
            batch.reset()
            states.append((*made, random.getstate(), str(batch.generators[0].state)))
    return any(first == second for first, second in zip(*states, strict=True))


class Trial(NamedTuple):
    """What a trial found. `side_by_side` says whether a rank may play several episodes at once."""

    side_by_side: bool
    repeats: bool
    """Whether an episode repeats from its seed."""
    episode: Episode | None
    """The first episode, or None if the environment failed under random actions."""
    shares: bool = False
    """Whether episodes that were played in turns disturbed one another."""


def try_episodes(factory: EnvFactory, episode_len: int, may_share: bool) -> Trial:
    """Play two episodes alone, and repeat the first. If `may_share`, also play both in turns."""
    length, began = min(episode_len, _MOST_STEPS), time.monotonic()
    try:
        (first,) = _play(factory, [0], length)
    except (Failure, Refusal):
        raise
    except Exception:  # A policy may do better. If not, the error shows in the run.
        return Trial(False, False, None)
    if factory.traits is None:
        return Trial(may_share, True, first)
    if time.monotonic() - began > _SLOW_SECONDS:  # Then nothing is gained by playing in turns.
        return Trial(False, _play(factory, [0], length)[0].digest() == first.digest(), first)
    alone = [first.digest(), _play(factory, [1], length)[0].digest()]
    repeats = _play(factory, [0], length)[0].digest() == alone[0]
    if not (may_share and repeats) or factory.traits.seeds_generators:
        return Trial(False, repeats, first)
    try:
        together = [episode.digest() for episode in _play(factory, [0, 1], length)]
    except Exception:  # Some simulators allow only one client.
        together = []
    return Trial(together == alone, True, first, shares=together != alone)


def _play(factory: EnvFactory, which: Sequence[int], length: int) -> list[Episode]:
    plans = np.stack([_random_actions(factory.spaces, number, length) for number in which])
    with contextlib.closing(factory.open(_KEYS[list(which)])) as batch:
        episodes = [Episode([x], [], [], batch.journal(i)) for i, x in enumerate(batch.reset())]
        live = np.arange(len(which))
        for step in range(length):
            seen, rewards, terminated, truncated = batch.step(live, plans[live, step])
            outcomes = np.column_stack([rewards, terminated, truncated])
            for row, index in enumerate(live):
                episodes[index].observations.append(seen[row])
                episodes[index].actions.append(plans[index, step])
                episodes[index].outcomes.append(outcomes[row])
            sound = np.isfinite(outcomes).all(axis=1) & np.isfinite(seen).all(axis=1)
            if not len(live := live[sound & ~terminated & ~truncated]):
                break
    return episodes


def _random_actions(spaces: Spaces, seed: int, count: int) -> np.ndarray:
    rng = np.random.default_rng(seed)
    if spaces.discrete_actions:
        return rng.integers(spaces.action_size, size=count, dtype=np.int32)
    return rng.uniform(-1, 1, (count, spaces.action_size)).astype(np.float32)
