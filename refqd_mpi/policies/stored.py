"""One policy out of a run's result. The result's own arrays say what network it is."""

from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from refqd_mpi.common.errors import Refusal
from refqd_mpi.common.storage import Damaged, read_arrays
from refqd_mpi.common.trees import Arrays
from refqd_mpi.policies.agent import Agent, FeedForward
from refqd_mpi.policies.convnet import ConvNet, Convolution
from refqd_mpi.policies.layers import Layers, linear
from refqd_mpi.policies.mlp import MLP
from refqd_mpi.policies.policy import Policy
from refqd_mpi.policies.recurrent import Recurrent, RecurrentAgent

RESULTS = ("archive.npz", "population.npz")
_ACTIVATIONS = {f.__name__: f for f in (jnp.tanh, jax.nn.relu, jax.nn.leaky_relu, linear)}
_LAYOUT = ("task", "trunk", "head", "recurrent", "frame", "convolutions", "observation", "action")


class StoredPolicy(NamedTuple):
    arrays: Arrays
    """Flat `trunk`, `head` and `memory`, and their layout. They can be sent and saved."""

    @property
    def agent(self) -> Agent:
        arrays, discrete = self.arrays, bool(self.arrays["actions_are_discrete"])
        if "recurrent_sizes" in arrays:
            network = Recurrent(*arrays["recurrent_sizes"].tolist())
            return RecurrentAgent(network, int(arrays["action_size"]), discrete)
        sees_first = "trunk" if len(arrays["trunk"]) else "head"
        parts = (_layers(arrays, part, part == sees_first) for part in ("trunk", "head"))
        return FeedForward(Policy(*parts), discrete)


def read_result(path: Path) -> dict[str, np.ndarray]:
    """Return the arrays of a result file, or of the one in a folder."""
    if path.is_dir():
        found = [path / name for name in RESULTS if (path / name).exists()]
        if not found:
            raise Refusal(f"{path} is no run with a result: it has no {' or '.join(RESULTS)}")
        path = found[0]
    try:
        result = read_arrays(path)
    except Damaged as error:
        raise Refusal(f"{path} is damaged or missing ({error})") from None
    if "action_size" not in result:
        raise Refusal(f"{path} holds no policy")
    return result


def pick(result: Arrays, index: int | None = None) -> StoredPolicy:
    """Return the elite of a cell or the agent in a slot; by default the fittest."""
    fitnesses = result["fitnesses"].reshape(len(result["fitnesses"]), -1)[:, 0]
    if index is None:
        index = fittest(fitnesses)
    if not (0 <= index < len(fitnesses) and np.isfinite(fitnesses[index])):
        raise Refusal(f"there is no policy at place {index} of its {len(fitnesses)}")
    nothing = np.zeros(0, np.float32)
    own = {"trunk": nothing} | {k: np.array(v) for k, v in result.items() if k.startswith(_LAYOUT)}
    own["head"] = np.array(result["genotypes"][index])
    own["memory"] = np.array(result["memories"][index]) if "memories" in result else nothing
    return StoredPolicy(own)


def fittest(fitnesses: np.ndarray) -> int:
    """Of several, the last: that is the one which the GA ranks highest."""
    return len(fitnesses) - 1 - int(np.nan_to_num(fitnesses[::-1], nan=-np.inf).argmax())


def _layers(arrays: Arrays, part: str, sees_first: bool) -> Layers:
    sizes = tuple(arrays[f"{part}_sizes"].tolist())
    hidden, final = (_ACTIVATIONS[name] for name in arrays[f"{part}_activations"])
    if not (sees_first and "convolutions" in arrays):
        return MLP(sizes, hidden, final)
    convolutions = tuple(Convolution(*row) for row in arrays["convolutions"].tolist())
    return ConvNet(tuple(arrays["frame_shape"].tolist()), convolutions, sizes[1:], final)
