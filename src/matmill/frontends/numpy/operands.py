"""Checks of what a NumPy function is given. Anything that they refuse runs in NumPy."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from matmill.compiler.builder import Builder
from matmill.frontends.numpy.pytrees import leaves
from matmill.ir import operators as op
from matmill.ir.graph import Unsupported, Value
from matmill.ir.promotion import INDEX
from matmill.layout.sizes import Dim


def array(x: Any) -> Value:
    """`x`, if it stands for an ndarray."""
    if type(x) is not Value or x.header or x.scalar:
        raise Unsupported
    return x


def array_or_packed(x: Any) -> Value:
    return x if type(x) is Value and x.header else array(x)


def target(out: Any) -> Value | None:
    """An `out=`, which a ufunc gets in a tuple."""
    return None if out is None else array(out[0] if type(out) is tuple else out)


def is_integer(x: Any) -> bool:
    return type(x) in (int, Dim) or isinstance(x, np.integer)


def integer(x: Any) -> int:
    """A size stays symbolic."""
    if not is_integer(x):
        raise Unsupported
    return x if type(x) is Dim else int(x)


def integers(x: Any) -> tuple[int, ...]:
    """An integer or a sequence of them, as a tuple."""
    return tuple(map(integer, x if type(x) in (tuple, list) else [x]))


def indices(ir: Builder, x: Any) -> Value:
    """An array of integers, or a list or an integer that is known now."""
    if type(x) is Dim:
        return ir.add(op.FromNumber(INDEX), x)
    if type(x) is not Value:
        if not (items := integers(x)) or type(x) is tuple:
            raise Unsupported
        x = ir.constant(np.asarray(list(map(int, items)) if type(x) is list else x))
    if type(x) is not Value or x.header or x.dtype.kind not in "iu":
        raise Unsupported
    return x


def check_some_array(*operands: Any) -> None:
    """Work on scalars alone is Python's."""
    if Value not in map(type, operands):
        raise Unsupported


def check_no_array(*trees: Any) -> None:
    if Value in map(type, leaves(trees)):
        raise Unsupported


@contextmanager
def unless_it_overflows() -> Iterator[None]:
    """Where a Python number does not fit a type, NumPy decides what that means."""
    try:
        yield
    except OverflowError:
        raise Unsupported from None
