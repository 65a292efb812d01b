"""The task and the network of an Evaluator: those that a program names, or those of a saved run."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from refqd_mpi.algorithms.config import EmitterConfig
from refqd_mpi.analysis.saved import SavedRun
from refqd_mpi.common.errors import Refusal
from refqd_mpi.common.trees import Arrays
from refqd_mpi.config.catalog import Catalog
from refqd_mpi.config.composition import Tree, compose, compose_runs, validate
from refqd_mpi.config.edits import check_fingerprint
from refqd_mpi.config.words import split_words
from refqd_mpi.library.parts import Parts, held_parts, holding
from refqd_mpi.policies.policy import Policy
from refqd_mpi.results.networks import require_same_network
from refqd_mpi.tasks.identity import Fingerprint

_OF_A_RUN = ("task", "network", "seed", "framework")


class Origin(NamedTuple):
    """A saved run, whose genotypes an Evaluator is to score."""

    run: SavedRun
    archive: Arrays
    definitions: Parts
    """Those of its own parts that no module holds."""
    whole: bool = False
    """Whether the genotypes begin with what the run shared as a trunk."""
    engine: str | None = None
    """The one that gives the run's own bits, if its task and its kind of device stay."""


class Setup(NamedTuple):
    """What an Evaluator of a task is made from. Its parts and words override any origin's."""

    parts: Parts
    words: Sequence[str]
    origin: Origin | None = None

    @property
    def all_parts(self) -> Parts:
        """Those that it was given, with the origin's."""
        return {**(self.origin.definitions if self.origin else {}), **self.parts}

    @property
    def trunk(self) -> np.ndarray:
        """The (weights,) trunk that the genotypes share, or an empty one."""
        if self.origin and not self.origin.whole:
            return self.origin.archive["trunk"]
        return np.zeros(0, np.float32)

    @property
    def states_activations(self) -> bool:
        """Whether the network's activations were chosen, and are not just the default ones."""
        chosen = {*self.parts, *self._keys} & {"network", "network.activation"}
        return bool(self.origin or chosen)

    def start_key(self, config: EmitterConfig) -> np.ndarray:
        """Return the (2,) key of the start that all genotypes share, unless starts are random."""
        if self.origin and "task" not in self.parts and "seed" not in self._keys:
            recorded = self.origin.run.runtime["numerics"].get("start_key")
            return np.array(recorded or config.task.start_key(config.seed), np.uint32)
        return config.task.start_key(config.seed)

    def compose(self, names: Mapping[str, str], records: bool) -> Tree:
        """Return the settings, given the names of `all_parts`, or raise a `Refusal`."""
        allowed = ("task.", *["network"] * (not self.origin), "seed", "engine")
        for key in (key for key in self._keys if not key.startswith(allowed)):
            raise Refusal(f"this Evaluator takes the settings {', '.join(allowed)}, and not {key}")
        words = [*(f"{group}={names[group]}" for group in self.parts), "emitter=ME", *self.words]
        if not self.origin:
            tree = compose(words, Catalog())
        elif "task" in self.parts:
            saved = _saved_tree(self.origin, ("network", "seed"), (), names)
            tree = {"seed": saved["seed"]} | compose(words, Catalog())
            tree["network"] = saved["network"]
        else:
            tree = _saved_tree(self.origin, _OF_A_RUN, self.words, names)
            if self.origin.engine and self._is_on_own_task:
                tree.setdefault("engine", self.origin.engine)
        if self.origin and self.origin.whole and len(self.origin.archive["trunk"]):
            tree["network"] = _unshared(validate(tree).model_dump(mode="json")["network"])
        config = validate(tree)
        assert isinstance(config, EmitterConfig)
        task, network = config.task, config.network
        if not self._is_on_own_task:
            task.check_new_run()
        suits = network.suits(task.family)
        if not suits or (network.shares_trunk and not self.origin):
            advice = "; a run's evaluator() has its trunk" * suits
            raise Refusal(
                f"network={network.name} does not suit an Evaluator on {task.name}{advice}"
            )
        if records and task.family == "Vector":
            raise Refusal(f"task={task.name} is a function of a vector, and has no trajectories")
        return tree

    def check_fit(self, config: EmitterConfig, policy: Policy, now: Fingerprint | None) -> None:
        """Refuse a task or a network that would read the origin's weights as something else."""
        if not self.origin:
            return
        (run, saved, *_), task = self.origin, config.task
        require_same_network(saved, policy)
        layout = task.spec.layout() | (
            {} if policy.head.is_users or self.origin.whole else policy.layout()
        )
        for name, ours in layout.items():
            if name in saved and not np.array_equal(saved[name], ours):
                raise Refusal(
                    f"the policies of {run.path} have the {name} {saved[name].tolist()}, and "
                    f"task={task.name} with network={config.network.name} has {ours.tolist()}"
                )
        if self._is_on_own_task and (then := run.runtime["numerics"].get("fingerprint")):
            check_fingerprint(task, then, now, run.path, tolerated=True)

    @property
    def _keys(self) -> list[str]:
        return list(split_words(self.words, Catalog()))

    @property
    def _is_on_own_task(self) -> bool:
        changes = (key.startswith("task") for key in (*self.parts, *self._keys))
        return self.origin is not None and not any(changes)


def _unshared(network: Tree) -> Tree:
    """Return the settings of the network that has a shared one's layers, all in the genotype."""
    ours = {key.removeprefix("representation_"): value for key, value in network.items()}
    layers = "mlp_hidden_layer_sizes"
    ours[layers] = network[f"representation_{layers}"] + network[layers]
    name = ours.pop("name").replace("-Share", "-Normal")
    return dict(compose([f"network={name}"], Catalog())["network"] | ours)


def _saved_tree(
    origin: Origin, kept: Sequence[str], words: Sequence[str], names: Mapping[str, str]
) -> Tree:
    """Return the `kept` groups of a run's settings, in which its definitions have these `names`."""
    run, definitions = origin.run, {g: x for g, x in origin.definitions.items() if g in kept}
    paths = [key.split(".") for key in run.config if key.partition(".")[0] not in kept]
    others = {".".join(path[: n + 1]) for path in paths for n in range(len(path))}
    typed = split_words(words, Catalog())
    with holding(held_parts(definitions, {g: run.config[f"{g}.name"] for g in definitions})):
        file = f"config={run.path / 'cfg.yaml'}"
        (tree,) = compose_runs([file, *words], Catalog(), without=others - typed.keys())
    return tree | {group: tree[group] | {"name": names[group]} for group in definitions}
