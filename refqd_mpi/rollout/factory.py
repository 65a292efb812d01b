"""How each kind of task is played: a function, a JAX environment, or one on the host."""

from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np

from refqd_mpi.common.trees import Arrays
from refqd_mpi.evaluator.rollout import Evaluations
from refqd_mpi.policies.agent import Agent
from refqd_mpi.policies.policy import Policy
from refqd_mpi.rollout.base import TaskRollout
from refqd_mpi.rollout.engines import Engine, SimdEngine, XlaEngine
from refqd_mpi.rollout.function import FunctionRollout
from refqd_mpi.rollout.host import HostRollout
from refqd_mpi.rollout.host_stepper import HostStepper, StepLog
from refqd_mpi.rollout.jax_stepper import JaxStepper
from refqd_mpi.rollout.network_kernels import NETWORK_ENGINE, network_kernel_alone
from refqd_mpi.rollout.simd_rollout import SimdRollout
from refqd_mpi.rollout.stepper import AgentBatch, StepOptions, Stepper, Trajectories
from refqd_mpi.rollout.transitions import transition_dtype
from refqd_mpi.rollout.xla_rollout import XlaRollout
from refqd_mpi.simd import NetworkKernel
from refqd_mpi.tasks.base import HostTask, JaxTask, Task, Video
from refqd_mpi.tasks.functions import VectorTask

Shown = Video | str | None
"""A video or an HTML page; None if the task cannot make that."""


@dataclass(frozen=True)
class RolloutFactory:
    """Makes what plays a task on one rank. Like `Path`, calling it gives the fitting subclass."""

    task: Task
    engine: Engine | None
    """None unless the task is `compilable`."""
    chunk_size: int
    on_gpu: bool = False
    threads: int = 1
    """The threads that step a host task's environments."""
    obstacle: str | None = None
    """Why it has not got the engine that was wanted."""
    network_engine: str | None = None
    """If this is "xla", as for a run that began so, no network gets a kernel."""
    networks: dict[Policy, NetworkKernel | None] = field(default_factory=dict, compare=False)
    """The kernels that have been settled so far, or None for a policy that stays in XLA."""

    def __new__(cls, task: Task, *_: Any, **__: Any) -> "RolloutFactory":
        kinds = {JaxTask: _JaxFactory, HostTask: _HostFactory, VectorTask: _FunctionFactory}
        return object.__new__(next(kinds[kind] for kind in kinds if isinstance(task, kind)))

    @property
    def engine_name(self) -> str:
        """The engine that the run records. Without one, XLA still runs the networks."""
        return self.engine.name if self.engine else "xla"

    def needs_kernel(self, policy: Policy) -> bool:
        """Return whether the policy needs a kernel of its own, to be played with the task's."""
        return isinstance(self.engine, SimdEngine) and not policy.is_perceptron

    def kernel_of(self, policy: Policy) -> NetworkKernel | None:
        """Return that kernel, if there is one. Unless it was settled, this process compiles it."""
        if self.needs_kernel(policy) and policy not in self.networks:
            is_wanted = self.network_engine != "xla"
            self.networks[policy] = network_kernel_alone(policy) if is_wanted else None
        return self.networks.get(policy)

    def network_numerics(self, policy: Policy) -> dict[str, str]:
        """Return what a run records of that, once it is settled. For an MLP there is nothing."""
        if policy not in self.networks:
            return {}
        return {NETWORK_ENGINE: "simd" if self.networks[policy] else "xla"}

    def rollout(self, policy: Policy, records: bool, stops_early: bool = True) -> TaskRollout:
        """Return what plays one whole episode of each policy. Only benchmarks never stop early."""
        raise NotImplementedError

    def stepper(self, agent: Agent, options: StepOptions) -> Stepper:
        """Return what plays a chunk of agents step by step. A function has no steps."""
        raise NotImplementedError

    def show_policy(
        self, policy: Policy, genotype: np.ndarray, context: Arrays, as_page: bool
    ) -> tuple[Evaluations, Shown]:
        """Play one (weights,) genotype from the context's `start_key`, and draw its episode."""
        raise NotImplementedError

    def show_agent(
        self, agent: Agent, batch: AgentBatch, as_page: bool
    ) -> tuple[Trajectories, Shown]:
        """Play a whole episode of a batch of one agent, and draw it."""
        raise NotImplementedError


class _FunctionFactory(RolloutFactory):
    task: VectorTask

    def rollout(self, policy: Policy, records: bool, stops_early: bool = True) -> TaskRollout:
        return FunctionRollout(self.task, self.chunk_size)

    def show_policy(
        self, policy: Policy, genotype: np.ndarray, context: Arrays, as_page: bool
    ) -> tuple[Evaluations, Shown]:
        played = self.rollout(policy, False).play(genotype[None], context, False, None, None)
        return played, self.task.video(genotype)


class _HostFactory(RolloutFactory):
    task: HostTask

    def rollout(self, policy: Policy, records: bool, stops_early: bool = True) -> TaskRollout:
        return HostRollout(self.task, policy, self.chunk_size, self.on_gpu, self.threads)

    def stepper(self, agent: Agent, options: StepOptions) -> HostStepper:
        return HostStepper(self.task, agent, options, self.chunk_size, self.threads)

    def show_policy(
        self, policy: Policy, genotype: np.ndarray, context: Arrays, as_page: bool
    ) -> tuple[Evaluations, Shown]:
        played = self.rollout(policy, True).play(genotype[None], context, True, None, None)
        return played, self.task.video(context["start_key"], played.transitions[0]["action"])

    def show_agent(
        self, agent: Agent, batch: AgentBatch, as_page: bool
    ) -> tuple[Trajectories, Shown]:
        task = self.task
        actions = np.zeros((1, task.episode_len), transition_dtype(task.spec)["action"])
        played = self.stepper(agent, StepOptions(task.episode_len)).play(batch, StepLog(actions))
        return played, task.video(batch.start_keys[0], actions[0, : played.steps[0]])


class _JaxFactory(RolloutFactory):
    task: JaxTask
    engine: Engine

    def rollout(
        self, policy: Policy, records: bool, stops_early: bool = True
    ) -> SimdRollout | XlaRollout:
        task, engine, kernel = self.task, self.engine, self.kernel_of(policy)
        options = (self.chunk_size, records, stops_early)
        if isinstance(engine, SimdEngine) and (policy.is_perceptron or kernel):
            return SimdRollout(task, policy, engine, *options, network=kernel)
        return XlaRollout(task, policy, engine, *options)

    def stepper(self, agent: Agent, options: StepOptions) -> JaxStepper:
        return JaxStepper(self.task, agent, options, self.engine, self.chunk_size)

    def show_policy(
        self, policy: Policy, genotype: np.ndarray, context: Arrays, as_page: bool
    ) -> tuple[Evaluations, Shown]:
        rollout = self.rollout(policy, False)
        played = rollout.play(genotype[None], context, False, None, None)
        return played, self._draw(rollout.trace(genotype, context), as_page)

    def show_agent(
        self, agent: Agent, batch: AgentBatch, as_page: bool
    ) -> tuple[Trajectories, Shown]:
        played, leaves = self.stepper(agent, StepOptions(self.task.episode_len)).trace(batch)
        return played, self._draw(leaves, as_page)

    def _draw(self, leaves: list[np.ndarray], as_page: bool) -> Shown:
        dynamics = (
            self.engine.dynamics if isinstance(self.engine, XlaEngine) else self.task.dynamics()
        )
        like, _ = jax.eval_shape(dynamics.reset, jax.random.key(0))
        states = jax.tree.unflatten(jax.tree.structure(like), leaves)
        return self.task.page(states) if as_page else self.task.video(states)
