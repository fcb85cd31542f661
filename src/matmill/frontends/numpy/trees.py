"""Taking nested tuples, lists, dicts and slices apart, and putting them together again."""

from collections.abc import Hashable, Iterable, Iterator
from typing import Any


def flatten(tree: Any) -> tuple[list[Any], Hashable]:
    """The leaves, and the structure around them."""
    leaves: list[Any] = []

    def visit(value: Any) -> Any:
        kind = type(value)
        if kind is dict:
            return kind, tuple(value), tuple(map(visit, value.values()))
        if kind is slice:
            return kind, (), tuple(map(visit, (value.start, value.stop, value.step)))
        if kind in (tuple, list) or (issubclass(kind, tuple) and hasattr(kind, "_fields")):
            return kind, (), tuple(map(visit, value))
        leaves.append(value)
        return None

    return leaves, visit(tree)


def unflatten(leaves: Iterable[Any], structure: Hashable) -> Any:
    return _build(iter(leaves), structure)


def _build(leaves: Iterator[Any], structure: Any) -> Any:
    if structure is None:
        return next(leaves)
    kind, keys, children = structure
    items = [_build(leaves, child) for child in children]
    if kind is dict:
        return dict(zip(keys, items, strict=True))
    return kind(items) if kind in (tuple, list) else kind(*items)
