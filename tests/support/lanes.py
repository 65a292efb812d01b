"""A task whose episodes last as long as a test likes, for processors of every width."""

import functools
import platform

import jax
import jax.numpy as jnp

from refqd_mpi.rollout.engines import SimdEngine, compile_kernels
from refqd_mpi.simd import Processor
from refqd_mpi.tasks.base import Step, TaskSpec
from tests.support.toy import Toy

HOST = Processor.host()
PROCESSORS = [HOST]
if platform.machine() == "x86_64":
    PROCESSORS += [
        Processor(HOST.triple, "haswell", "+avx,+avx2"),
        Processor(HOST.triple, "nehalem"),
    ]


class Fuse(Toy):
    """Lasts as many steps as its key's second word says, and sees its last two actions."""

    @property
    def spec(self):
        return TaskSpec((7,), 3, (-1.0,) * 3, (1.0,) * 3, 0.0)

    def reset(self, key):
        return (jax.random.key_data(key)[1].astype(int), jnp.ones(3)), jnp.linspace(-1, 1, 7)

    def step(self, state, action):
        left, seen = state[0] - 1, jnp.concatenate([action, state[1], jnp.sin(state[0])[None]])
        return Step((left, action), seen, action.sum(), left == 0, action)


FUSE = Fuse(name="fuse", episode_len=130)


@functools.cache
def engine_for(processor):
    return SimdEngine(compile_kernels(FUSE, processor))
