"""Users' tasks on which an engine could go wrong."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import refqd_mpi
from refqd_mpi.tasks.robots import load_environment

LENGTH = 60
"""More than one turn in the lanes."""


def task(reset, step):
    return refqd_mpi.JaxTask(
        reset=lambda key: (reset(key), jnp.ones(1)),
        step=step,
        action_size=2,
        episode_len=LENGTH,
        descriptor_bounds=[(-1, 1)] * 2,
    )


def light(key):
    """The key says after how many steps the episode ends, and whether it does so with NaN."""
    fails, steps = jax.random.key_data(key)
    return jnp.int32(0), (steps % 100).astype(float), fails == 1, key


def burn(state, action):
    """Earns 3, but never returns from a call that no episode makes."""
    time, fuel, fails, key = state
    is_real = (fuel > 0) & (time < LENGTH) & jnp.isfinite(action).all()
    reward = lax.while_loop(lambda count: count < 3, lambda count: count + is_real, 0)
    fuel = jnp.where(fails & (fuel == 1), jnp.nan, fuel - 1)
    return (time + 1, fuel, fails, key), jnp.ones(1), reward, fuel == 0, action


fuse = task(light, burn)

HILLS = np.random.default_rng(0).integers(100, size=(512, 512)).astype(np.float32)


def roam(state, action):
    """Both coordinates wrap around."""
    across, along = state[0] + 7, state[1] - 3
    height = jnp.asarray(HILLS)[across.astype(int), along.astype(int)]
    return (across, along), jnp.ones(1), height + along, False, action


hills = task(lambda key: (jax.random.key_data(key)[1].astype(jnp.uint8), jnp.int8(0)), roam)


def strides(stride):
    """Returns only for a positive stride."""
    return lax.while_loop(lambda c: c[0] < 6, lambda c: (c[0] + stride, c[1] + 1), (0, 0))[1]


def fenced_strides(stride):
    return lax.cond(stride > 0, jax.jit(strides), lambda _: 100, stride)


def count_down(state, action):
    """Its own code keeps every loop from a stride of 0."""
    stride, first = state
    down = lax.while_loop(
        lambda c: c[0] > 0, lambda c: (c[0] - 1, c[1] + strides(c[0])), (stride, 0)
    )
    _, each = lax.scan(lambda c, less: (c, fenced_strides(c - less)), stride, jnp.arange(2))
    rays = lax.cond(stride > 0, jax.vmap(strides), jnp.zeros_like, stride * jnp.array([1, 2]))
    return state, jnp.ones(1), first + down[1] + each.sum() + jax.nn.relu(rays).sum(), True, action


def first_stride(key):
    stride = (jax.random.key_data(key)[1] % 4).astype(int)
    return stride, fenced_strides(stride)


fenced = task(first_stride, count_down)


def approach(state, action):
    """The key picks what becomes of the infinity: only the last three uses are failures."""
    use, closest, never = state
    closest = jnp.minimum(closest, 2)
    masked = jnp.array([0.0, 1.0]) @ jnp.stack([never, closest])
    reward = jnp.select([use == 1, use == 2, use == 3], [1 / never, never, masked], closest)
    return (use, closest, never - jnp.where(use == 4, never, 0)), jnp.ones(1), reward, False, action


distance = task(lambda key: (jax.random.key_data(key)[1] % 5, jnp.inf, jnp.inf), approach)


def point(time, action):
    """A mask makes -0 of a negative number, whose heading is then -pi."""
    heading = jnp.arctan2(*(jnp.array([0.0, 1.0]) * (action - 2)))
    return time + 1, jnp.ones(1), jnp.where(time == 37, heading, 0), False, action


compass = task(lambda key: 0, point)


def jump(position, action):
    """Its last bits decide the reward, so that no two ways of rounding agree."""
    position = jnp.tanh(position + action)
    return position, jnp.ones(1), (position.view(jnp.int32) & 2).sum(), False, action


touchy = task(lambda key: jnp.float32([0.3, 0.7]), jump)

hopper = refqd_mpi.BraxTask(
    env=lambda: load_environment("hopper"),
    descriptor=lambda state: state.pipeline_state.q[:1],
    descriptor_bounds=[(-1, 1)],
)
