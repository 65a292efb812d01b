"""A distributed population evaluator for quality-diversity research, on JAX and MPI.

What is public, and stays working, is the names in `__all__`, the command line with its settings,
and the files of a run folder. The modules are internal and may change in any release.
"""

import importlib
from typing import TYPE_CHECKING, Any

from refqd_mpi.common.version import __version__

if TYPE_CHECKING:
    from refqd_mpi.definitions import (
        BraxTask,
        Descriptor,
        FunctionTask,
        GymTask,
        JaxTask,
        Max,
        Mean,
        Min,
        MujocoTask,
        Sum,
    )
    from refqd_mpi.emitter_definitions import Emitter, Mixture, Preset, StatefulEmitter
    from refqd_mpi.library.evaluator import Evaluator
    from refqd_mpi.library.policy import Policy
    from refqd_mpi.library.recorder import Recorder
    from refqd_mpi.library.run import Run, load
    from refqd_mpi.library.scores import Scores, Trajectories
    from refqd_mpi.library.sweeps import plot, table
    from refqd_mpi.library.training import train
    from refqd_mpi.network_definitions import Network

__all__ = [
    "BraxTask",
    "Descriptor",
    "Emitter",
    "Evaluator",
    "FunctionTask",
    "GymTask",
    "JaxTask",
    "Max",
    "Mean",
    "Min",
    "Mixture",
    "MujocoTask",
    "Network",
    "Policy",
    "Preset",
    "Recorder",
    "Run",
    "Scores",
    "StatefulEmitter",
    "Sum",
    "Trajectories",
    "__version__",
    "load",
    "plot",
    "table",
    "train",
]

_HOMES = {
    **dict.fromkeys(
        ("BraxTask", "FunctionTask", "GymTask", "JaxTask", "MujocoTask"), "definitions"
    ),
    **dict.fromkeys(("Emitter", "Mixture", "Preset", "StatefulEmitter"), "emitter_definitions"),
    "Evaluator": "library.evaluator",
    **dict.fromkeys(("Scores", "Trajectories"), "library.scores"),
    **dict.fromkeys(("Run", "load"), "library.run"),
    **dict.fromkeys(("Descriptor", "Max", "Mean", "Min", "Sum"), "definitions"),
    "Network": "network_definitions",
    "Recorder": "library.recorder",
    "train": "library.training",
    **dict.fromkeys(("plot", "table"), "library.sweeps"),
    "Policy": "library.policy",
}


def __getattr__(name: str) -> Any:
    """Import on first use, so that `--help` need not wait for JAX."""
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
