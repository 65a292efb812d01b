"""`emitter=MODULE:NAME`, where that is a user's `Mixture`. Its presets need the config files."""

import contextlib
import functools
import json
from collections.abc import Iterator, Mapping
from fractions import Fraction

import numpy as np

from refqd_mpi import emitter_definitions as definitions
from refqd_mpi.algorithms.config import EmitterConfig
from refqd_mpi.archives.cell_archive import CellArchive
from refqd_mpi.archives.cells import Cells
from refqd_mpi.common.errors import Refusal
from refqd_mpi.common.user_code import is_import_path
from refqd_mpi.config.catalog import Catalog
from refqd_mpi.config.composition import compose, validate
from refqd_mpi.emitters.base import Emitter
from refqd_mpi.emitters.mixture import Mixture, Part
from refqd_mpi.emitters.settings import EmitterSettings
from refqd_mpi.emitters.user_settings import PREFIX, UserEmitterSettings, emitter_of
from refqd_mpi.policies.policy import Policy
from refqd_mpi.run.settings import flatten
from refqd_mpi.tasks.base import Task, TaskSpec


class MixtureSettings(UserEmitterSettings):
    """The batch and the archive are the whole mixture's. Its parts are set in the user's file."""

    def check_task(self, task: Task) -> None:
        for name, preset in self._presets().items():
            with self._naming(name):
                _check_archive(preset, task.spec)
                preset.check_task(task)

    def build(self, spec: TaskSpec, policy: Policy) -> Emitter:
        emitters = self._users_emitters(spec, policy)
        for name, preset in self._presets().items():
            with self._naming(name):
                emitters[name] = preset.build(spec, policy)
        if len(learners := [name for name, emitter in emitters.items() if emitter.learner]) > 1:
            raise Refusal(
                f"{self.name} has a learner in each of its parts {' and '.join(learners)}, and a "
                "run trains only one"
            )
        return _mixed({name: emitters[name] for name in self._definition.emitters})

    def build_users_parts(self, spec: TaskSpec, policy: Policy) -> Emitter | None:
        emitters = self._users_emitters(spec, policy)
        return _mixed(emitters) if emitters else None

    @property
    def _definition(self) -> definitions.Mixture:
        return self.source.find(definitions.Mixture)

    def _sizes(self) -> dict[str, int]:
        sizes = apportion(self._definition.shares, self.env_batch_size)
        for name in (name for name, size in sizes.items() if not size):
            raise Refusal(
                f"emitter.env_batch_size={self.env_batch_size} leaves no child for the part "
                f"{name} of {self.name}; raise it, or that part's share"
            )
        return sizes

    def _users_emitters(self, spec: TaskSpec, policy: Policy) -> dict[str, Emitter]:
        sizes = self._sizes()
        return {
            name: emitter_of(self._name_of(name), definition, sizes[name], spec, policy)
            for name, definition in self._definition.emitters.items()
            if not isinstance(definition, definitions.Preset)
        }

    def _presets(self) -> dict[str, EmitterSettings]:
        sizes, presets = self._sizes(), {}
        for name, definition in self._definition.emitters.items():
            if isinstance(definition, definitions.Preset):
                with self._naming(name):
                    presets[name] = _composed(*_words_of(definition, sizes[name]))
        return presets

    def _name_of(self, part: str) -> str:
        return f"the part {part} of {self.name}"

    @contextlib.contextmanager
    def _naming(self, part: str) -> Iterator[None]:
        try:
            yield
        except Refusal as refusal:
            raise Refusal(f"{self._name_of(part)}: {refusal}") from None


def apportion(shares: Mapping[str, float], total: int) -> dict[str, int]:
    """Split `total` in the ratio of the shares. The largest remainders, or the first, round up."""
    exact = {name: Fraction(str(share)) for name, share in shares.items()}
    quotas = {name: total * share / sum(exact.values()) for name, share in exact.items()}
    spare = total - sum(map(int, quotas.values()))
    favoured = sorted(quotas, key=lambda name: -(quotas[name] % 1))[:spare]
    return {name: int(quota) + (name in favoured) for name, quota in quotas.items()}


def _mixed(emitters: Mapping[str, Emitter]) -> Mixture:
    return Mixture([Part(emitter, f"{PREFIX}{name}/") for name, emitter in emitters.items()])


def _words_of(preset: definitions.Preset, n_children: int) -> Iterator[str]:
    """Yield the preset as a command line, so that it is read and refused as one is."""
    if is_import_path(preset.name):
        raise Refusal(f"import {preset.name}, and give the emitter itself in place of its name")
    yield from (f"emitter={preset.name}", f"emitter.env_batch_size={n_children}")
    for key, value in flatten(preset.settings).items():
        if key.partition(".")[0] in MixtureSettings.model_fields:
            raise Refusal(f"{key} belongs to the whole mixture; give emitter.{key} in the command")
        text = json.dumps(value, default=lambda x: x.tolist() if hasattr(x, "tolist") else str(x))
        yield f"emitter.{key}={text}"


@functools.cache
def _composed(*words: str) -> EmitterSettings:
    config = validate(compose(words, Catalog()))
    assert isinstance(config, EmitterConfig)
    return config.emitter


def _check_archive(preset: EmitterSettings, spec: TaskSpec) -> None:
    if preset.shares_trunk:
        raise Refusal(
            f"{preset.name} cannot be mixed: it trains a trunk that all policies share, and the "
            "other parts make whole policies"
        )
    one_cell = Cells(np.zeros((1, spec.descriptor_size), np.float32))
    if type(preset.archive(spec, one_cell, np.dtype(spec.fitness_dtype))) is not CellArchive:
        raise Refusal(
            f"{preset.name} cannot be mixed: it has an archive of its own, and a mixture's parts "
            "share the plain one of MAP-Elites"
        )
