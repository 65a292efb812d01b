"""Finds a robot's actuators by the names that `task.strength` gives them."""

import functools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree

import numpy as np

from refqd_mpi.common.errors import Refusal, nearest

_ALL = "all"


class Actuator(NamedTuple):
    """Either name may be empty. Most of the built-in robots name only their joints."""

    name: str
    joint: str


@functools.cache
def actuators_in(path: Path) -> tuple[Actuator, ...]:
    """Return those of a built-in robot's MJCF file, without loading any physics."""
    found = ElementTree.parse(path).iterfind("actuator/*")
    return tuple(Actuator(motor.get("name", ""), motor.get("joint", "")) for motor in found)


def names_of(actuators: Sequence[Actuator]) -> list[str]:
    """Return what each is called: by its own name, its joint's, or else its number."""
    return [x.name or x.joint or str(number) for number, x in enumerate(actuators)]


def strengths(given: Mapping[str, float], actuators: Sequence[Actuator]) -> np.ndarray:
    """Return the (actuators,) factors on their forces, or raise a `Refusal` that lists them.

    A key is an actuator's name, a joint's for all that drive it, a number, or `all` for the rest.
    """
    factors, rest, named_by = np.ones(len(actuators)), 1.0, dict[int, str]()
    for key, factor in given.items():
        if not (numbers := _numbers(key, actuators)):
            if key != _ALL:
                raise _unknown(key, actuators)
            rest = factor
        for number in numbers:
            if (earlier := named_by.setdefault(number, key)) != key:
                raise Refusal(
                    f"task.strength.{earlier} and task.strength.{key} are the same actuator; "
                    "leave one out"
                )
            factors[number] = factor
    return np.where([number in named_by for number in range(len(factors))], factors, rest)


def _numbers(key: str, actuators: Sequence[Actuator]) -> list[int]:
    names, joints = zip(*actuators, strict=True)
    for keys in (names, joints, map(str, range(len(actuators)))):
        if numbers := [number for number, own in enumerate(keys) if own and own == key]:
            return numbers
    return []


def _unknown(key: str, actuators: Sequence[Actuator]) -> Refusal:
    names = names_of(actuators)
    hint = f" Did you mean {guess}?" if (guess := nearest(key, names)) else ""
    listing = ", ".join(f"{name} ({number})" for number, name in enumerate(names))
    return Refusal(
        f"task.strength.{key}: the robot has no actuator {key!r}.{hint} Its actuators, with their "
        f"numbers, are {listing}"
    )
