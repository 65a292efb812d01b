"""Rebuilds a policy's networks from the arrays that their `layout` gave."""

import importlib
import pkgutil
from collections.abc import Iterator
from typing import Any

import numpy as np
from pydantic import TypeAdapter, ValidationError

from refqd_mpi import policies
from refqd_mpi.common.errors import Refusal
from refqd_mpi.common.trees import Arrays
from refqd_mpi.policies.convnet import ConvNet, Convolution
from refqd_mpi.policies.mlp import ACTIVATIONS, MLP, flax_tree
from refqd_mpi.policies.network import Network
from refqd_mpi.policies.own.network import OwnNetwork
from refqd_mpi.policies.own.saved import SavedNetwork
from refqd_mpi.policies.policy import Policy


def policy_of(arrays: Arrays) -> Policy:
    """Return the trunk and the head that an archive's arrays describe."""
    sees_first = "trunk" if len(arrays["trunk"]) else "head"
    return Policy(*(_network(arrays, part, part == sees_first) for part in ("trunk", "head")))


def playable(arrays: Arrays, given: Any = None) -> Policy:
    """Return `policy_of`, with a user's network imported, or `given`, and checked."""
    policy = policy_of(arrays)
    if isinstance(policy.head, SavedNetwork):
        return Policy.of(policy.head.defined(given))
    if given is not None:
        raise Refusal("this run's network is built in, so it takes no other")
    return policy


def require_same_network(arrays: Arrays, policy: Policy) -> None:
    """Raise a `Refusal` if a user's network is no longer the one that an archive was made with."""
    if isinstance(policy.head, OwnNetwork):
        if not isinstance(saved := policy_of(arrays).head, SavedNetwork):
            raise Refusal(f"the run's network is built in, and not network={policy.head.source}")
        saved.check(policy.head)


def params_of(arrays: Arrays, genotypes: np.ndarray, given: Any = None) -> Any:
    """Return a copy of an archive's (..., weights) genotypes as a tree, each with any trunk."""
    policy = policy_of(arrays) if given is None else playable(arrays, given)
    genotypes = np.array(genotypes)
    if not policy.trunk.n_weights:
        return policy.head.as_tree(genotypes)
    trunk = policy.trunk.unflatten(np.tile(arrays["trunk"], (*genotypes.shape[:-1], 1)))
    return flax_tree([*trunk.values(), *policy.head.unflatten(genotypes).values()])


def _network(arrays: Arrays, part: str, sees_first: bool) -> Any:
    if f"{part}_kind" in arrays:
        return _described(str(arrays[f"{part}_kind"]), str(arrays[f"{part}_fields"]))
    sizes = tuple(arrays[f"{part}_sizes"].tolist())
    names = arrays[f"{part}_activations"].tolist()
    if unknown := [name for name in names if name not in ACTIVATIONS]:
        raise Refusal(f"its network has the activation {unknown[0]!r}, which this release lacks")
    hidden, final = (ACTIVATIONS[name] for name in names)
    if not (sees_first and "convolutions" in arrays):
        return MLP(sizes, hidden, final)
    convolutions = tuple(Convolution(*row) for row in arrays["convolutions"].tolist())
    return ConvNet(tuple(arrays["frame_shape"].tolist()), convolutions, sizes[1:], final)


def _described(kind: str, fields: str) -> Network:
    """A file only chooses among the networks that are defined. It never says what to import."""
    for module in pkgutil.iter_modules(policies.__path__, f"{policies.__name__}."):
        importlib.import_module(module.name)
    found = {cls for cls in _subclasses(Network) if getattr(cls, "kind", None) == kind}
    if len(found) != 1:
        problem = "several classes have that kind" if found else "this release has no such network"
        raise Refusal(f"its network is of the kind {kind!r}, and {problem}")
    try:
        return TypeAdapter(found.pop()).validate_json(fields)
    except ValidationError:
        raise Refusal(f"{fields!r} describes no network of the kind {kind!r}") from None


def _subclasses(base: Any) -> Iterator[Any]:
    for cls in base.__subclasses__():
        yield cls
        yield from _subclasses(cls)
