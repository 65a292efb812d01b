"""The memory, disk and traffic that a GPI run will need."""

from refqd_mpi.algorithms.base import Forecast
from refqd_mpi.algorithms.gpi.dyna import Dyna
from refqd_mpi.algorithms.gpi.learner import Transitions
from refqd_mpi.algorithms.gpi.settings import GPISettings
from refqd_mpi.common.memory import FLOAT, Need
from refqd_mpi.policies.conditioned import ConditionedQ
from refqd_mpi.policies.network import Network

_ROW_BYTES = 150


def memory_needs(settings: GPISettings, q: ConditionedQ) -> list[Need]:
    """Return what the replay buffers and the learner take on rank 0."""
    imagined = settings.dynamics_buffer_size + settings.dynamics_rollout_batch_size
    rows = 2 * settings.buffer_size + 3 * imagined * settings.dyna  # Made, then copied.
    images = 12 * settings.batch_size * q.widths[0] * q.image
    return [
        Need(
            "the replay buffers",
            rows * _step_bytes(q),
            "root",
            "framework.buffer_size or task.obs_shape",
        ),
        Need(
            "the learner",
            7 * _network_bytes(settings, q) + FLOAT * images,
            "root",
            "framework.net_arch or task.obs_shape",
        ),
    ]


def forecast(
    settings: GPISettings, q: ConditionedQ, dyna: Dyna | None, generations: int, period: int
) -> Forecast:
    """Return the networks, disk and traffic of a run that measures every `period` generations."""
    networks: dict[str, Network] = {"each Q-network": q}
    policy = _network_bytes(settings, q)
    rows = min(settings.buffer_size, generations * settings.steps_per_generation)
    checkpoint = rows * _step_bytes(q) + FLOAT * settings.buffer_size + 4 * policy
    if dyna:
        networks["each model"] = model = dyna.ensemble.network
        checkpoint += settings.dynamics_buffer_size * _step_bytes(q)
        checkpoint += FLOAT * settings.dynamics_ensemble_size * model.n_weights
    apart = settings.generations_per_save
    policies = 1 + (generations // apart if apart else 0)
    disk = 2 * checkpoint + policies * policy + 3 * _ROW_BYTES * generations
    return Forecast(networks, disk, 0, policy // period)


def _step_bytes(q: ConditionedQ) -> int:
    return sum(field.nbytes for field in Transitions.blank(1, q))


def _network_bytes(settings: GPISettings, q: ConditionedQ) -> int:
    return FLOAT * q.n_weights * settings.num_nets
