"""A tree of parameters without its values, as JSON can hold it.

A leaf is its shape, as a list. Any other node is None, or a dictionary with one entry: "list" or
"tuple" and its items, or "dict" or "class" and its [key, item] pairs. All are in the order of the
genotype.
"""

import itertools
from collections.abc import Iterator, Mapping
from typing import Any

import jax

Outline = Any


def outline_of(tree: Any) -> Outline:
    """Return a tree's outline. Of a named tuple or a registered class it keeps the fields."""
    if tree is None or jax.tree_util.all_leaves([tree]):
        return None if tree is None else list(tree.shape)
    children = jax.tree.leaves_with_path(tree, is_leaf=lambda node: node is not tree)
    if type(tree) in (list, tuple):
        return {type(tree).__name__: [outline_of(child) for _, child in children]}
    kind = "dict" if isinstance(tree, Mapping) else "class"
    return {kind: [[_key(path), outline_of(child)] for path, child in children]}


def shapes_in(outline: Outline, path: str = "") -> Iterator[tuple[str, tuple[int, ...]]]:
    """Yield each leaf's path, joined with slashes, and its shape."""
    if isinstance(outline, list):
        yield path.removeprefix("/"), tuple(outline)
    elif outline:
        ((kind, items),) = outline.items()
        for key, item in items if kind in ("dict", "class") else enumerate(items):
            yield from shapes_in(item, f"{path}/{key}")


def has_classes(outline: Outline) -> bool:
    """Return whether only the user's code can rebuild the tree."""
    if not isinstance(outline, dict):
        return False
    ((kind, items),) = outline.items()
    return kind == "class" or any(has_classes(x[1] if kind == "dict" else x) for x in items)


def filled(outline: Outline, leaves: Iterator[Any]) -> Any:
    """Return the tree that has these leaves. It must have no classes."""
    if not isinstance(outline, dict):
        return None if outline is None else next(leaves)
    ((kind, items),) = outline.items()
    if kind == "dict":
        return {key: filled(item, leaves) for key, item in items}
    return (tuple if kind == "tuple" else list)(filled(item, leaves) for item in items)


def difference(one: Outline, other: Outline) -> tuple[str, ...]:
    """Name each one's first leaf that differs, or nothing if genotypes fit both alike."""
    for pair in itertools.zip_longest(shapes_in(one), shapes_in(other)):
        if pair[0] != pair[1]:
            return tuple(
                f"{x[0] or 'an array'} of shape {list(x[1])}" if x else "no more parameters"
                for x in pair
            )
    return ()


def _key(path: Any) -> str | int:
    key = getattr(path[0], "key", None)
    return key if type(key) is int else jax.tree_util.keystr(path, simple=True)
