"""A user's tree comes back from a file with its own types, or is refused with its path."""

import collections
import dataclasses
import re
import sys

import jax
import numpy as np
import optax
import pytest

from refqd_mpi.common.errors import Refusal
from refqd_mpi.common.packing import pack, unpack
from refqd_mpi.common.storage import read_arrays, write_arrays


@dataclasses.dataclass(frozen=True, slots=True)
class Frozen:
    mean: object
    count: int = 0


@dataclasses.dataclass
class Doubling:
    value: float

    def __post_init__(self):
        self.value *= 2


def with_attribute():
    doubling = Doubling(1)
    doubling.cache = 3
    return doubling


def endless():
    items = []
    items.append(items)
    return items


def test_every_type_and_bit_comes_back_from_a_file(tmp_path):
    tree = {
        "z": [None, True, 2**70, -0.0, 0.1, float("inf"), "list", (), [], {}, ["list", []]],
        (1, "a"): (np.float32(0.1), np.float64(0.1), np.bool_(True), np.array(3, np.uint16)),
        2: Frozen([np.zeros((0, 3)), np.arange(6).reshape(2, 3).T[::-1], np.array([1j])]),
        "jax": (jax.numpy.arange(3.0), jax.random.key(5), Doubling(1)),
        "adam": optax.adam(0.1).init({"w": np.ones(2, np.float32)}),
    }
    write_arrays(tmp_path / "state.npz", pack("state", tree))
    again = unpack("state", read_arrays(tmp_path / "state.npz"))
    assert repr(again) == repr(tree) and again["jax"][2].value == 2


def test_it_is_a_copy_whose_arrays_are_separate_and_read_only_unless_copied():
    array = np.ones((2, 2), order="F")
    packed = pack("state", [array, array])
    array += 1
    first, second = unpack("state", packed)
    first += 5
    assert second.sum() == unpack("state", packed)[0].sum() == 4 and first.flags.c_contiguous
    with pytest.raises(ValueError, match="read-only"):
        unpack("state", {name: x.copy() for name, x in packed.items()}, copy=False)[0][0] = 0


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (np.random.default_rng(), "state['a'][0] is of type Generator, which cannot be saved; dr"),
        ({1, 2}, "is of type set"),
        (collections.defaultdict(int), "is of type defaultdict"),
        (np.ma.array([1.0], mask=[True]), "is of type MaskedArray"),
        (np.array([None]), "holds values of type object"),
        (jax.numpy.bfloat16, "cannot be saved"),
        (Frozen(len), "state['a'][0].mean is of type builtin"),
        (Frozen, "is of type type"),
        (collections.namedtuple("Inner", "x")(1), "at the top level of its module"),
        (with_attribute(), "state['a'][0].cache would be lost"),
        (endless(), "contains itself"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_would_not_come_back_is_refused(value, message):
    with pytest.raises(Refusal, match=re.escape(message)):
        pack("state", {"a": [value]})


@pytest.mark.parametrize("now", [None, print, dict, Doubling])
def test_a_class_that_has_gone_or_changed_is_refused(monkeypatch, now):
    packed = pack("state", Frozen(1))
    monkeypatch.setattr(sys.modules[__name__], "Frozen", now)
    with pytest.raises(Refusal, match=r"Frozen with the fields \(mean, count\)"):
        unpack("state", packed)
