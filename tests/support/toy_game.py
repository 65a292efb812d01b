"""A stand-in for an Atari game, whose emulator takes far longer to start than to play."""

from typing import ClassVar

import numpy as np

from refqd_mpi.common.settings import Size2D
from refqd_mpi.tasks.base import Environments, HostTask, TaskSpec

N_ACTIONS = 6


class ToyGame(HostTask):
    """Each frame is noise that shows, by its brightest rows, the one action that earns a point."""

    family: ClassVar[str] = "Atari"

    obs_shape: Size2D = (21, 16)

    @property
    def spec(self):
        pixels = {"discrete_actions": True, "observation_dtype": np.uint8}
        return TaskSpec(self.obs_shape, N_ACTIONS, (0.0,), (1.0,), 1.0, **pixels)

    def environments(self, start_keys, threads):
        return _Environments(start_keys, self.obs_shape)

    def describe(self, observations, actions, infos=()):
        return np.float32([actions.mean() / (N_ACTIONS - 1)])


class _Environments(Environments):
    def __init__(self, start_keys, shape):
        self._rngs, self._shape = list(map(np.random.default_rng, start_keys)), shape
        self._wanted = np.zeros(len(start_keys), int)

    def reset(self):
        return np.stack([self._next_frame(index) for index in range(len(self._rngs))])

    def step(self, indices, actions):
        rewards, never = np.float32(actions == self._wanted[indices]), np.zeros(len(indices), bool)
        return np.stack([self._next_frame(index) for index in indices]), rewards, never, never

    def close(self):
        pass

    def _next_frame(self, index):
        frame = self._rngs[index].integers(50, size=self._shape, dtype=np.uint8)
        self._wanted[index] = self._rngs[index].integers(N_ACTIONS)
        np.array_split(frame, N_ACTIONS)[self._wanted[index]][:] = 255
        return frame.ravel()
