"""The public `Policy`."""

from functools import cached_property
from typing import Any

import jax
import numpy as np

from refqd_mpi.common.spaces import Space, to_bounds
from refqd_mpi.library.refusals import as_value_errors
from refqd_mpi.policies.agent import Agent
from refqd_mpi.results.stored import StoredPolicy


class Policy:
    """Maps an observation to an action, both as the task's environment has them. From `Run.policy`.

    It also takes a batch of observations, where a dictionary or a tuple has the batch first in each
    of its arrays. A policy with memory, such as a GRU or a GA's agent, remembers them until
    `reset`. A GA's agent may also sample its actions. With a network of your own, the first call
    imports the module that the run names, and refuses it if it computes something else by now.

    Attributes:
        index: its row of the result's `genotypes`, which is its cell except in MOME's archive.
            None for GPI's.
    """

    def __init__(self, stored: StoredPolicy, index: int | None) -> None:
        self.index, self._stored, self._arrays = index, stored, stored.arrays
        self._observation_space = Space.stored(stored.arrays, "observation_space")
        self._action_space = Space.stored(stored.arrays, "action_space")
        self.reset()

    @property
    def params(self) -> Any:
        """A copy of an elite's parameters, as a tree of NumPy arrays.

        It is the tree that your network's `apply` takes or, for a built-in network, Flax's. Your
        module is imported only if the tree has a class of yours in it.
        """
        with as_value_errors():
            return self._stored.params

    def reset(self, seed: int | None = None) -> None:
        """Begin an episode: go back to the saved memory, and seed any sampling."""
        self._memory: Any = None
        self._rng = np.random.default_rng(seed)

    def __call__(self, observation: Any) -> Any:
        arrays, (rows, is_batch) = self._arrays, self._rows(observation)
        agent, act, params = self._player
        if self._memory is None or not agent.memory_size:
            self._memory = np.tile(arrays["memory"], (len(rows), 1))
        if len(self._memory) != len(rows):
            raise ValueError(f"it remembers {len(self._memory)} episodes; call reset() first")
        noise = self._rng.random(len(rows), np.float32)
        self._memory, actions, _ = jax.device_get(act(params, self._memory, rows, noise))
        if space := self._action_space:
            return space.actions(actions) if is_batch else space.each_action(actions)[0]
        if arrays["actions_are_discrete"]:
            actions = actions + arrays.get("action_start", 0)
            return actions if is_batch else int(actions[0])
        if "action_low" in arrays:
            actions = to_bounds(actions, arrays["action_low"], arrays["action_high"])
        return np.array(actions if is_batch else actions[0])

    @cached_property
    def _player(self) -> tuple[Agent, Any, Any]:
        """The agent, its compiled `act`, and its weights."""
        with as_value_errors():
            agent = self._stored.agent
        params = agent.unpack(self._arrays["trunk"], self._arrays["head"])
        return agent, jax.jit(agent.act), jax.device_put(params)

    def _rows(self, observation: Any) -> tuple[np.ndarray, bool]:
        """Return (batch, observation size), and whether a batch was given."""
        if space := self._observation_space:
            n = space.batch_size(observation)
            rows = space.flatten(observation, 1 if n is None else n)
            return rows.astype(np.float32), n is not None
        given, shape = np.asarray(observation), tuple(self._arrays["observation_shape"].tolist())
        if "observation_start" in self._arrays:
            given = given[..., None] - self._arrays["observation_start"] == np.arange(*shape)
            if not given.any(axis=-1).all():
                raise ValueError(f"an observation should be one of the space's {shape[0]} numbers")
        if shape not in (given.shape, given.shape[1:]):
            raise ValueError(f"an observation has shape {shape}, and this has {given.shape}")
        is_batch = given.shape != shape
        return given.reshape(len(given) if is_batch else 1, -1).astype(np.float32), is_batch
