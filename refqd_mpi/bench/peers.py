"""What the project is compared with: plain Brax, and QDax as its own examples set it up.

Chalumeau et al., "QDax: A Library for Quality-Diversity and Population-based Algorithms with
Hardware Acceleration" (JMLR 2024). Each function returns a call that does the work once.
"""

import sys
from collections.abc import Callable, Sequence
from functools import partial
from importlib.util import find_spec
from types import ModuleType
from typing import Any, TypeGuard

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from refqd_mpi.algorithms.config import Config, EmitterConfig
from refqd_mpi.algorithms.map_elites.settings import MapElitesSettings
from refqd_mpi.common.memory import FLOAT, Need
from refqd_mpi.emitters.genetic import GeneticSettings
from refqd_mpi.emitters.pga import PGASettings
from refqd_mpi.policies.control import MLPSettings
from refqd_mpi.policies.policy import NetworkSettings
from refqd_mpi.tasks.base import Task
from refqd_mpi.tasks.locomotion import Locomotion
from refqd_mpi.tasks.robots import RobotTask, load_environment, without_notices

Work = Callable[[], Any]
_XLAS_DEFAULTS = {"xla_gpu_deterministic_ops": False, "xla_gpu_autotune_level": 4}


def has_qdax() -> bool:
    """Return whether QDax is installed, without importing it."""
    return find_spec("qdax") is not None


def qdax_has_task(task: Task) -> bool:
    """Return whether QDax runs the task. Its ant has no feet, and its other tasks fail to run."""
    return _is_plain_locomotion(task) and task.robot != "ant"


def _is_plain_locomotion(task: Task) -> TypeGuard[Locomotion]:
    return type(task) is Locomotion and not (task.changes_physics or task.descriptor)


def qdax_has_job(config: Config) -> bool:
    """Return whether QDax can run the same job, with the same amount of work."""
    if not (isinstance(config, EmitterConfig) and isinstance(config.framework, MapElitesSettings)):
        return False
    task, emitter, network, cells = config.task, config.emitter, config.network, config.framework
    return (
        has_qdax()
        and _is_plain_locomotion(task)
        and not task.random_starts
        and type(network) is MLPSettings
        and bool(network.mlp_hidden_layer_sizes)
        and cells.n_init_cvt_samples >= cells.n_centroids
        and (
            type(emitter) is GeneticSettings
            or (type(emitter) is PGASettings and 0 < emitter.n_genetic < emitter.env_batch_size - 1)
        )
        and emitter.repertoire_kwargs.depth == emitter.samples == 1
    )


def qdax_memory_need(config: Config) -> Need:
    """Estimate QDax's memory: it copies its repertoire once, and stores both observations."""
    assert isinstance(config, EmitterConfig) and isinstance(config.framework, MapElitesSettings)
    spec, emitter = config.task.spec, config.emitter
    head = config.policy().head
    buffered = emitter.replay_buffer_size if isinstance(emitter, PGASettings) else 0
    rows = config.task.episode_len * emitter.env_batch_size + buffered
    genotypes = 2 * config.framework.n_centroids + 4 * emitter.env_batch_size
    size = genotypes * head.n_weights + rows * 2 * (spec.observation_size + spec.action_size)
    return Need("QDax", FLOAT * size, "root", "the job's sizes, or set peers=false")


def brax_rollouts(task: RobotTask, network: NetworkSettings, batch: int) -> Work:
    """Return a call that plays a batch on Brax's robot under `jit(vmap)`, without descriptors."""
    env, rng = task.changed(load_environment(task.robot, task.backend)), np.random.default_rng(0)
    start = jax.jit(env.reset)(jax.random.key(0))
    policy = network.policy(start.obs.shape, env.action_size)
    heads = jnp.stack([policy.head.init(rng) for _ in range(batch)])
    weights = (
        policy.trunk.unflatten(jnp.array(policy.trunk.init(rng))),
        policy.head.unflatten(heads),
    )

    def episode(trunk: Any, head: Any) -> Any:
        def step(carry: Any, _: None) -> tuple[Any, Any]:
            state, memory = carry
            memory, action = policy.head.step(head, memory, policy.trunk.apply(trunk, state.obs))
            after = env.step(state, action)
            return (after, memory), (state.obs, action, after.reward, after.done)

        memory = jnp.zeros(policy.head.memory_size)
        return jax.lax.scan(step, (start, memory), length=task.episode_len)[1]

    episodes = _timed_jit(jax.vmap(episode, in_axes=(None, 0)))
    return lambda: jax.block_until_ready(episodes(*weights))


def qdax_rollouts(task: RobotTask, network: MLPSettings, batch: int) -> Work:
    """Return a call that scores a batch of random policies with QDax's scoring function."""
    *_, score, genotypes = _qdax_task(task, network.mlp_hidden_layer_sizes, batch)
    score = _timed_jit(score)
    return lambda: jax.block_until_ready(score(genotypes, jax.random.key(0)))


def qdax_generations(config: Config) -> Work:
    """Run generation 0 of QDax's MAP-Elites with these settings. Each call runs one more."""
    assert isinstance(config, EmitterConfig) and isinstance(config.framework, MapElitesSettings)
    assert isinstance(config.task, RobotTask) and isinstance(config.network, MLPSettings)
    assert isinstance(config.emitter, GeneticSettings | PGASettings)
    task, settings, spec = config.task, config.emitter, config.task.spec
    env, network, score, genotypes = _qdax_task(
        task, config.network.mlp_hidden_layer_sizes, settings.env_batch_size
    )
    from qdax.core.containers.mapelites_repertoire import compute_cvt_centroids
    from qdax.core.map_elites import MAPElites
    from qdax.utils.metrics import default_qd_metrics

    cells, key = config.framework, jax.random.key(config.seed)
    centroids = compute_cvt_centroids(
        spec.descriptor_size, cells.n_init_cvt_samples, cells.n_centroids, 0.0, 1.0, key
    )
    metrics = partial(default_qd_metrics, qd_offset=spec.qd_offset)
    search = MAPElites(score, _qdax_emitter(settings, network, env), metrics)
    state = (*_timed_jit(search.init)(genotypes, centroids, key)[:2], key)
    # Donated, as the loop in its examples does, or each generation would copy the repertoire.
    update = _timed_jit(search.scan_update, donate_argnums=0)

    def generation() -> Any:
        nonlocal state
        state, found = jax.block_until_ready(update(state, None))
        return found

    return generation


def _timed_jit(function: Callable[..., Any], **options: Any) -> Callable[..., Any]:
    """On a GPU, spare a peer the options for repeatable bits, which would slow its scatters."""
    if getattr(jax.default_device.value, "platform", "cpu") == "cpu":
        return jax.jit(function, **options)
    jitted = jax.jit(function, compiler_options=_XLAS_DEFAULTS, **options)

    def call(*arguments: Any) -> Any:
        with jax.default_matmul_precision("default"):
            return jitted(*arguments)

    return call


def _qdax_task(task: RobotTask, sizes: Sequence[int], batch: int) -> tuple[Any, Any, Any, Any]:
    """Return QDax's environment, network, scoring function and random genotypes."""
    plain = load_environment(task.robot, task.backend)
    with without_notices():
        from qdax.core.neuroevolution.networks.networks import MLP
        from qdax.tasks.brax import v2
        from qdax.tasks.brax.v2.env_creators import create_brax_scoring_fn

        name = f"{task.robot}_uni"
        if qdax_has_task(task):
            env = v2.create(name, episode_length=task.episode_len, backend=task.backend)
        else:
            env = _WithStandInFeet(plain, task.spec.descriptor_size)
    network = MLP(
        (*sizes, env.action_size),
        activation=jnp.tanh,
        final_activation=jnp.tanh,
        kernel_init=jax.nn.initializers.lecun_uniform(),
    )
    keys, observations = jax.random.split(jax.random.key(0), batch), task.spec.observation_size
    genotypes = jax.jit(jax.vmap(network.init))(keys, jnp.zeros((batch, observations)))
    start = jax.jit(env.reset)(keys[0])
    score = create_brax_scoring_fn(
        env,
        network,
        v2.descriptor_extractor[name],
        keys[0],
        episode_length=task.episode_len,
        deterministic=False,
        play_reset_fn=lambda _: start,  # Its own fixed start is computed outside jit, slowly.
    )
    return env, network, score, genotypes


def _qdax_emitter(settings: GeneticSettings | PGASettings, network: Any, env: Any) -> Any:
    from qdax.core.emitters.mutation_operators import isoline_variation
    from qdax.core.emitters.standard_emitters import MixingEmitter

    vary = partial(isoline_variation, iso_sigma=settings.iso_sigma, line_sigma=settings.line_sigma)
    if not isinstance(settings, PGASettings):
        return MixingEmitter(lambda x, _: x, vary, 1.0, settings.env_batch_size)
    # Its emitter names a type from a part of Brax that is gone.
    gone: Any = ModuleType("qdax.tasks.brax.v1.envs.base_env")
    gone.QDEnv = object
    sys.modules.setdefault(gone.__name__, gone)
    from qdax.core.emitters.pga_me_emitter import PGAMEConfig, PGAMEEmitter

    same = {k: v for k, v in settings if k in PGAMEConfig.__dataclass_fields__}
    config = PGAMEConfig(
        critic_hidden_layer_size=settings.critic_net.mlp_hidden_layer_sizes, **same
    )
    return PGAMEEmitter(config, network, env, vary)


class _WithStandInFeet:
    """Plain Brax for QDax's algorithms. The signs of some actions stand in for the contacts."""

    def __init__(self, env: Any, n_feet: int) -> None:
        self._env, self.state_descriptor_length = env, n_feet
        self.observation_size, self.action_size = env.observation_size, env.action_size

    def reset(self, key: Array) -> Any:
        return self._described(self._env.reset(key), jnp.zeros(self.action_size))

    def step(self, state: Any, action: Array) -> Any:
        return self._described(self._env.step(state, action), action)

    def _described(self, state: Any, action: Array) -> Any:
        feet = jnp.float32(action[: self.state_descriptor_length] > 0)
        return state.replace(info={"state_descriptor": feet, "truncation": jnp.zeros(())})
