"""Turns the genotypes that a user gives for a task into its network's flat weights."""

import logging
import re
import sys
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from refqd_mpi.library.genotypes import leaves_of
from refqd_mpi.policies.mlp import MLP
from refqd_mpi.policies.network import LayeredNetwork, Network

log = logging.getLogger(__name__)
_ADVICE = "give the Flax module itself, as Evaluator(task, network=module)"


class Flattener:
    """Takes flat weights, or trees of parameters, for one network.

    Args:
        is_stated: whether the user has said what the activations are. A tree cannot tell.
    """

    def __init__(self, network: Network, is_stated: bool) -> None:
        self._network, self._is_stated = network, is_stated
        self._has_list = isinstance(network.as_tree(np.zeros(network.n_weights)), list)

    def __call__(self, genotypes: Any) -> np.ndarray:
        """Return (n, weights) float32, or raise a `ValueError` that names both sides."""
        network, genotypes = self._network, _without_boxes(genotypes)
        if isinstance(genotypes, list) and self._has_list:
            genotypes = tuple(genotypes)
        weights = np.zeros((len(leaves_of(genotypes)[0][0]), network.n_weights), np.float32)
        given = _by_path(genotypes)
        if "" in given and given[""].shape == weights.shape:
            return np.asarray(given[""], np.float32)
        wanted = _by_path(network.as_tree(weights))  # Views.
        if "" in given and ("" not in wanted or wanted[""].ndim == 2):
            shape = given[""].shape
            raise ValueError(f"genotypes should be (n, {network.n_weights}), and are {shape}")
        if isinstance(network, LayeredNetwork):
            given = _renamed(given, wanted)
        for path in wanted | given:
            ours, theirs = (
                list(x[path].shape[1:]) if path in x else "none" for x in (wanted, given)
            )
            if ours != theirs:
                raise ValueError(
                    f"for {path or 'its parameters'}, the network has {ours}, and each genotype "
                    f"has {theirs}" + f"; {_ADVICE}" * (not network.is_users)
                )
            wanted[path][...] = given[path]
        if isinstance(network, MLP) and not self._is_stated:
            self._is_stated = True
            log.warning(
                "a tree of parameters does not say what its activations are, so these are played "
                "with %s between the layers and %s after the last. If that is right, say so with "
                "the setting network.activation=%s; if not, %s",
                *(f.__name__ for f in (network.activation, network.final_activation)),
                network.activation.__name__,
                _ADVICE,
            )
        return weights


def _without_boxes(tree: Any) -> Any:
    """Flax may wrap each array in a node of its own. Whoever has such a tree has imported Flax."""
    if (nnx := sys.modules.get("flax.nnx")) and isinstance(tree, nnx.State):
        return nnx.to_pure_dict(tree)
    meta = sys.modules.get("flax.core.meta")
    return meta.unbox(tree) if meta and isinstance(tree, Mapping) else tree


def _by_path(tree: Any) -> dict[str, np.ndarray]:
    """Flax's trees come with or without the name of their collection."""
    if isinstance(tree, Mapping) and list(tree) == ["params"]:
        tree = tree["params"]
    return {
        jax.tree_util.keystr(path, simple=True, separator="/"): np.asarray(leaf)
        for path, leaf in jax.tree.leaves_with_path(tree)
    }


def _renamed(
    given: Mapping[str, np.ndarray], wanted: Mapping[str, np.ndarray]
) -> dict[str, np.ndarray]:
    """Give each layer the name of its place in the network, or refuse to guess it.

    Its shapes say where it belongs. Among layers with the same shapes, their numbers do.
    """
    theirs, ours = _layers(given), _layers(wanted)
    if sorted(theirs.values()) != sorted(ours.values()):
        shown = ([dict(layer) for layer in layers.values()] for layers in (ours, theirs))
        raise ValueError(
            "each genotype's layers should be {}, and are {}".format(*shown)
            + f"; set network.mlp_hidden_layer_sizes, or {_ADVICE}"
        )
    places, placed = list(ours), {}
    for name, shapes in theirs.items():
        placed[name] = next(place for place in places if ours[place] == shapes)
        places.remove(placed[name])
    for name, shapes in theirs.items():
        twins = [other for other in theirs if theirs[other] == shapes]
        series = [other for other in theirs if _stem(other) == _stem(name)]
        order = [list(ours).index(placed[other]) for other in series]
        if twins[1:] and not (set(twins) <= set(series) and order == sorted(order)):
            raise ValueError(
                f"the layers {' and '.join(twins)} have the same shapes, and their names do not "
                f"say which comes first; {_ADVICE}"
            )
    parts = ((*path.rpartition("/"), leaf) for path, leaf in given.items())
    return {placed[layer] + slash + part: leaf for layer, slash, part, leaf in parts}


def _layers(leaves: Mapping[str, np.ndarray]) -> dict[str, list[tuple[str, tuple[int, ...]]]]:
    """Return each layer's arrays' names and shapes. Dense_2 comes before Dense_10."""
    layers = defaultdict(list)
    for path in sorted(leaves, key=lambda path: re.sub(r"\d+", lambda n: n[0].zfill(9), path)):
        layer, _, part = path.rpartition("/")
        layers[layer].append((part, leaves[path].shape[1:]))
    return dict(layers)


def _stem(name: str) -> str:
    return re.sub(r"\d+$", "", name)
