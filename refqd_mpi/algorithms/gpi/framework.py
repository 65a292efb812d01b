"""`framework=GPI-PD` and `GPI-LS`."""

from importlib.util import find_spec
from typing import ClassVar

from refqd_mpi.algorithms.config import MAP_ELITES_ONLY, Config, Framework
from refqd_mpi.algorithms.gpi.algorithm import GPI
from refqd_mpi.algorithms.gpi.settings import GPISettings
from refqd_mpi.common.errors import Refusal, missing_extra
from refqd_mpi.policies.conditioned import SMALLEST_IMAGE
from refqd_mpi.tasks.base import HostTask

_MOST_COMBINATIONS = 1024


class GPIFramework(GPISettings, Framework):
    """Builds GPI from its settings."""

    analysis: ClassVar[str] = "refqd_mpi.analysis.multi_objective"
    why_no_network: ClassVar[str] = (
        "it trains Q-networks that also take the preference, and give a value for each objective. "
        "framework.net_arch sizes them, and emitter=MOME takes any network"
    )
    unused_settings: ClassVar[tuple[str, ...]] = MAP_ELITES_ONLY

    def algorithm(self, config: Config) -> GPI:
        task, spec, who = config.task, config.task.spec, f"framework={self.name}"
        if not find_spec("moocore"):
            raise Refusal(missing_extra("GPI-PD and GPI-LS", "morl"))
        if spec.n_objectives == 1:
            raise Refusal(f"{who} needs several objectives, and task={task.name} has one")
        combinations = spec.action_space.n_combinations if spec.action_space else 0
        if not (spec.discrete_actions or combinations):
            raise Refusal(f"{who} needs discrete actions, and task={task.name} has continuous ones")
        if combinations > _MOST_COMBINATIONS:
            raise Refusal(
                f"{who} learns a value for each combination of an action's choices, and takes at "
                f"most {_MOST_COMBINATIONS:,}; task={task.name} has {combinations:,}"
            )
        if len(self.ref_point) not in (0, spec.n_objectives):
            raise Refusal(
                f"framework.ref_point has {len(self.ref_point)} values, and task={task.name} has "
                f"{spec.n_objectives} objectives"
            )
        if spec.sees_images and self.dyna:
            raise Refusal(
                f"the model cannot predict task={task.name}'s images; set framework.dyna=false"
            )
        shape = spec.observation_shape
        if spec.sees_images and (len(shape) > 3 or min(shape[:2]) < SMALLEST_IMAGE):
            raise Refusal(
                f"task={task.name} has images of shape {list(shape)}; {who} needs height and width "
                f"first, and at least {SMALLEST_IMAGE} each"
            )
        assert isinstance(task, HostTask)  # No other kind has discrete actions.
        return GPI(self, task, config.seed)
