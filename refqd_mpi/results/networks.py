"""Rebuilds a policy's networks from the arrays that their `layout` gave."""

import importlib
import pkgutil
from collections.abc import Iterator
from typing import Any

from pydantic import TypeAdapter, ValidationError

from refqd_mpi import policies
from refqd_mpi.common.errors import Refusal
from refqd_mpi.common.trees import Arrays
from refqd_mpi.policies.convnet import ConvNet, Convolution
from refqd_mpi.policies.mlp import ACTIVATIONS, MLP
from refqd_mpi.policies.network import Network
from refqd_mpi.policies.policy import Policy


def policy_of(arrays: Arrays) -> Policy:
    """Return the trunk and the head that an archive's arrays describe."""
    sees_first = "trunk" if len(arrays["trunk"]) else "head"
    return Policy(*(_network(arrays, part, part == sees_first) for part in ("trunk", "head")))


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
