"""Lowers `x ** y`. Small constant exponents become products and roots."""

from typing import Any

import numpy as np

from matmill.compiler.buffers import BufferGraph, Tensor
from matmill.compiler.ops import elementwise, gathering, reductions
from matmill.formats.elements import DTYPES, DType, arithmetic, element_of
from matmill.ir.graph import Number
from matmill.ir.promotion import typing
from matmill.jit.types import i32
from matmill.layout.sizes import Dim

#: Whole powers up to this are products. Each product adds to the error.
_LARGEST_BY_SQUARING = 8
_NEGATIVE = "Integers to negative integer powers are not allowed."


def power(graph: BufferGraph, x: Any, exponent: Any, dtype: DType) -> Tensor:
    if type(exponent) is Tensor:
        if dtype.kind == "i" and exponent.dtype.kind == "i" and (type(x) is not Tensor or x.size):
            _refuse_negative(graph, exponent)
    elif type(x) is Tensor and type(exponent) not in (Dim, Number) and is_by_steps(exponent):
        return _by_steps(graph, x, exponent, dtype)
    types = typing("power", dtype, dtype)._replace(numbers=dtype)
    return elementwise.apply(graph, "power", types, (x, exponent))


def is_by_steps(exponent: Any) -> bool:
    size = 0 if np.iscomplexobj(exponent) else abs(exponent)
    return bool(size == 0.5 or size in range(1, _LARGEST_BY_SQUARING + 1))


def _by_steps(graph: BufferGraph, x: Tensor, exponent: Any, dtype: DType) -> Tensor:
    """A half is rounded once, at the end."""
    wide = DTYPES[arithmetic(element_of(dtype))]

    def step(operation: str, *operands: Any) -> Tensor:
        return elementwise.step(graph, operation, wide, *operands)

    if abs(exponent) == 0.5:
        base = x
        if exponent < 0:  # Unlike a root, this power takes -0 for 0 and -inf for inf.
            is_lowest = elementwise.ufunc(graph, np.equal, x, -np.inf)
            base = step("where", is_lowest, np.inf, step("add", x, 0))
        result = step("sqrt", base)
    else:
        result = step("positive", x)
        for bit in f"{int(abs(exponent)):b}"[1:]:
            result = step("square", result)
            result = step("multiply", result, x) if bit == "1" else result
    result = step("reciprocal", result) if exponent < 0 else result
    return result if wide == dtype else elementwise.cast(graph, result, dtype)


def _refuse_negative(graph: BufferGraph, exponents: Tensor) -> None:
    is_negative = elementwise.ufunc(graph, np.less, exponents, 0)
    found = reductions.total(graph, "max", is_negative, range(exponents.ndim), i32)
    gathering.checked(graph, found, gathering.Bounds(1, _NEGATIVE, ValueError))
