"""Pytrees: nested tuples, lists, dicts, slices and dataclasses."""

import dataclasses
from collections.abc import Callable
from typing import Any

from matmill.frontends.numpy.trust import hides_state
from matmill.lazy import remembered

Arguments = tuple[Any, ...]
Options = dict[str, Any]


def is_branch(tree: Any) -> bool:
    kind: Any = type(tree)
    return _is_branch_type(kind)


def with_children(branch: Any, change: Callable[[Any], Any]) -> Any:
    """A new branch, with `change` applied to each child."""
    kind: Any = type(branch)
    if kind is tuple or kind is list:
        return kind(map(change, branch))
    if kind is dict:
        return {key: change(child) for key, child in branch.items()}
    if kind is slice:
        return slice(change(branch.start), change(branch.stop), change(branch.step))
    if isinstance(branch, tuple):
        return kind._make(map(change, branch))
    record = object.__new__(kind)
    vars(record).update(with_children(vars(branch), change))
    return record


def mapped(tree: Any, change: Callable[[Any], Any]) -> Any:
    """A new tree, with `change` applied to each leaf."""
    if type(tree) is tuple:  # Nearly all trees are a call's arguments.
        return tuple([mapped(x, change) if is_branch(x) else change(x) for x in tree])
    return with_children(tree, lambda x: mapped(x, change)) if is_branch(tree) else change(tree)


def leaves(tree: Any) -> list[Any]:
    found: list[Any] = []
    mapped(tree, found.append)
    return found


@remembered
def _is_branch_type(kind: type) -> bool:
    """The IR's own named tuples stand for numbers."""
    if kind.__module__.partition(".")[0] == "matmill":
        return False
    has_slots = any("__slots__" in vars(base) for base in kind.__mro__)
    is_record = dataclasses.is_dataclass(kind) and not has_slots and not hides_state(kind)
    is_named = issubclass(kind, tuple) and hasattr(kind, "_make")
    is_plain_record = is_record and not issubclass(kind, dict | list | tuple)
    return kind in (tuple, list, dict, slice) or is_named or is_plain_record
