"""Packs a user's tree of arrays and numbers into plain bytes, and unpacks it with its own types.

Unlike those of `trees`, such a tree may change its structure at any time, so its layout is packed
with it. Unpacking imports nothing, and calls no code of the classes that the layout names.
"""

import dataclasses
import sys
from typing import Any

import jax
import numpy as np

from refqd_mpi.common.errors import Refusal
from refqd_mpi.common.storage import pack_json, unpack_json
from refqd_mpi.common.trees import Arrays

_PLAIN = (type(None), bool, int, float, str)
_DEEPEST = 100
_ALLOWED = (
    "use arrays of numbers, numbers, text and None, in dicts, lists, tuples, named tuples and "
    "dataclasses"
)


def pack(name: str, tree: Any) -> dict[str, np.ndarray]:
    """Return a copy of the tree as (bytes,) uint8 arrays, whose names begin with `name/`.

    Raises:
        Refusal: if some part of it could not be given back as it is. The message names the part.
    """
    leaves: list[np.ndarray] = []

    def leaf(kind: str, array: np.ndarray, path: str) -> list[Any]:
        if array.dtype.kind not in "biufc":
            raise Refusal(f"{path} holds values of type {array.dtype}; {_ALLOWED}")
        leaves.append(np.frombuffer(array.tobytes(), np.uint8))
        return [kind, array.dtype.str, array.shape, len(leaves) - 1]

    def layout(value: Any, path: str, depth: int) -> Any:
        kind, below = type(value), depth + 1  # A subclass would lose what it adds.
        if depth > _DEEPEST:
            raise Refusal(f"{name} contains itself, or is nested more than {_DEEPEST} deep")
        if kind in _PLAIN:
            return value
        if kind is np.ndarray or isinstance(value, np.generic):
            return leaf("array" if kind is np.ndarray else "scalar", np.asarray(value), path)
        if isinstance(value, jax.Array):
            if not jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key):
                return leaf("jax", np.asarray(value), path)
            words = layout(jax.random.key_data(value), path, below)
            return ["key", str(jax.random.key_impl(value)), words]
        if kind in (list, tuple):
            return [kind.__name__, [layout(x, f"{path}[{i}]", below) for i, x in enumerate(value)]]
        if kind is dict:
            keys = [layout(key, f"a key of {path}", below) for key in value]
            return ["dict", keys, [layout(x, f"{path}[{k!r}]", below) for k, x in value.items()]]
        fields = _savable_fields(value, path)
        values = [layout(getattr(value, field), f"{path}.{field}", below) for field in fields]
        return ["class", kind.__module__, kind.__qualname__, fields, values]

    packed = {f"{name}/layout": pack_json(layout(tree, name, 0))}
    return packed | {f"{name}/{number}": data for number, data in enumerate(leaves)}


def unpack(name: str, packed: Arrays, copy: bool = True) -> Any:
    """Return the tree that was packed under `name`. Without `copy`, its arrays are read-only.

    Raises:
        Refusal: if one of its classes is gone, or has other fields now.
    """

    def leaf(kind: str, dtype: str, shape: list[int], number: int) -> Any:
        array = packed[f"{name}/{number}"].view(dtype).reshape(shape)
        array.flags.writeable = False
        if kind == "array":
            return array.copy() if copy else array
        return array[()] if kind == "scalar" else jax.numpy.array(array)

    def tree(layout: Any) -> Any:
        match layout:
            case ["list", values]:
                return list(map(tree, values))
            case ["tuple", values]:
                return tuple(map(tree, values))
            case ["dict", keys, values]:
                return dict(zip(map(tree, keys), map(tree, values), strict=True))
            case ["key", generator, words]:
                return jax.random.wrap_key_data(tree(words), impl=generator)
            case ["class", module, kind, fields, values]:
                return _instance(module, kind, fields, list(map(tree, values)))
        return leaf(*layout) if isinstance(layout, list) else layout

    return tree(unpack_json(packed[f"{name}/layout"]))


def _fields_of(kind: Any) -> list[str] | None:
    """Return the fields of a named tuple's or a dataclass's class, and None for anything else."""
    if not isinstance(kind, type):
        return None
    if issubclass(kind, tuple):
        return list(kind._fields) if hasattr(kind, "_fields") else None
    if dataclasses.is_dataclass(kind) and kind.__new__ is object.__new__:
        return [field.name for field in dataclasses.fields(kind)]
    return None


def _savable_fields(value: Any, path: str) -> list[str]:
    kind = type(value)
    if (fields := _fields_of(kind)) is None:
        is_generator = isinstance(value, np.random.Generator | np.random.RandomState)
        advice = "draw from the rng that each call is given" if is_generator else _ALLOWED
        raise Refusal(f"{path} is of type {kind.__name__}, which cannot be saved; {advice}")
    if _class_at(kind.__module__, kind.__qualname__) is not kind:
        raise Refusal(
            f"{path} is of a class that cannot be found as {kind.__module__}.{kind.__qualname__}; "
            "define it under that name at the top level of its module"
        )
    for other in vars(value).keys() - set(fields) if hasattr(value, "__dict__") else ():
        raise Refusal(f"{path}.{other} would be lost; declare it as a field of {kind.__name__}")
    return fields


def _class_at(module: str, name: str) -> Any:
    found: Any = sys.modules.get(module)
    for part in name.split("."):
        found = getattr(found, "__dict__", {}).get(part)
    return found


def _instance(module: str, name: str, fields: list[str], values: list[Any]) -> Any:
    if _fields_of(kind := _class_at(module, name)) != fields:
        raise Refusal(
            f"the saved state needs the class {module}.{name} with the fields "
            f"({', '.join(fields)}); define or import it at the top of the emitter's file"
        )
    if issubclass(kind, tuple):
        return tuple.__new__(kind, values)
    instance = object.__new__(kind)
    for field, value in zip(fields, values, strict=True):
        object.__setattr__(instance, field, value)
    return instance
