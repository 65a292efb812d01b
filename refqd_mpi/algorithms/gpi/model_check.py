"""The model's predictions beside what really happens, along an episode that it has not seen."""

import numpy as np

from refqd_mpi.algorithms.gpi.dyna import Dyna
from refqd_mpi.algorithms.gpi.training import TrainerState
from refqd_mpi.common import randomness
from refqd_mpi.policies.conditioned import PreferenceAgent
from refqd_mpi.rollout.host_stepper import HostStepper, StepLog
from refqd_mpi.rollout.stepper import AgentBatch, StepOptions
from refqd_mpi.rollout.transitions import transition_dtype
from refqd_mpi.tasks.base import HostTask

_MOST_STEPS = 1000


class ModelCheck:
    """Plays an episode on rank 0 whenever a result is written, without changing the training."""

    def __init__(self, task: HostTask, agent: PreferenceAgent, dyna: Dyna, seed: int) -> None:
        self._task, self._agent, self._dyna, self._seed = task, agent, dyna, seed
        self._length = min(task.episode_len, _MOST_STEPS)
        options = StepOptions(self._length, keeps_observations=True)
        self._stepper = HostStepper(task, agent, options, width=1)

    def play(self, state: TrainerState) -> dict[str, np.ndarray]:
        """Return a result's `model_*` arrays, or none before the model's first fit.

        The newest networks act, for equal weights. Each prediction starts from the real
        observation. The values are (steps, objectives + size): the reward, then the observation.
        """
        if state.model is None or np.isnan(state.model_error):
            return {}
        spec, start = self._task.spec, randomness.key(self._seed, "model check", state.steps)
        weight = np.full(spec.n_objectives, 1 / spec.n_objectives, np.float32)
        trunk = self._agent.trunk(state.learnt.nets.params, state.support)
        actions = np.zeros((1, self._length), transition_dtype(spec)["action"])
        before = np.zeros((1, self._length, spec.observation_size), np.float32)
        trajectories = self._stepper.play(
            AgentBatch(trunk, weight[None], start[None]), StepLog(actions, observations=before)
        )
        taken = (0, slice(trajectories.steps[0]))
        numbers = self._agent.as_numbers(actions[taken])
        means, deviations = self._dyna.expect(state.model, before[taken], numbers)
        return {
            "model_steps": np.array(state.steps),
            "model_actions": numbers,
            "model_real": np.hstack(
                [trajectories.rewards[taken], trajectories.next_observations[taken]],
                dtype=np.float32,
            ),
            "model_means": means,
            "model_deviations": deviations,
        }
