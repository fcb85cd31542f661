"""The types of operands and results, by NumPy's rules."""

from collections.abc import Callable, Hashable, Sequence
from functools import cache, lru_cache
from typing import Any, cast

import numpy as np

from matmill.expr.functions import FUNCTIONS, function_for
from matmill.formats.elements import DTYPES, DType, arithmetic, element_of, has_element
from matmill.ir.graph import Number, Unsupported
from matmill.ir.operators import Elementwise, Typing
from matmill.jit.types import f32, f64
from matmill.layout.sizes import hint

PYTHON_NUMBERS = (bool, int, float, complex)
_MOST_REMEMBERED = 4096
BOOL, INDEX = np.dtype(np.bool_), np.dtype(np.int64)
_OF_SCIPY = {"expit": "sigmoid"}
_OF_BOOLEANS: dict[np.ufunc, np.ufunc] = {np.add: np.logical_or, np.multiply: np.logical_and}


def value_of(x: Any) -> Any:
    return x.value if type(x) is Number else hint(x)


def kind_of(x: Any) -> Hashable:
    """An operand's dtype, or its class if it is a Python number, which adapts to the others."""
    if not hasattr(x, "header"):
        x = value_of(x)
        if type(x) in PYTHON_NUMBERS:
            return cast(Hashable, type(x))
        if not isinstance(x, np.generic):
            raise Unsupported
    elif x.header:
        raise Unsupported
    if not has_element(x.dtype):
        raise Unsupported
    dtype: DType = x.dtype
    return dtype


def refuse_complex(x: Any) -> None:
    """And any other operand of a kind that has no kernels."""
    if np.result_type(sample(kind_of(x))).kind == "c":
        raise Unsupported


def sample(kind: Any) -> Any:
    """Something that NumPy promotes as it does operands of this kind. None stays None."""
    return np.ones(1, kind) if isinstance(kind, np.dtype) else kind and kind(1)


def result_type(function: Callable[..., Any], *kinds: Hashable) -> DType:
    """What `function` gives for such operands. It raises what NumPy would."""
    dtype = _result_type(function, *kinds)
    if not has_element(dtype):
        raise Unsupported
    return dtype


@lru_cache(_MOST_REMEMBERED, typed=True)  # float64 compares equal to `float`.
def _result_type(function: Callable[..., Any], *kinds: Hashable) -> DType:
    with np.errstate(all="ignore"):
        return np.asarray(function(*map(sample, kinds))).dtype


def common_float(dtypes: Sequence[DType]) -> DType:
    """The widest of some float types, and float32 for the two halves together."""
    elements = {element_of(dtype) for dtype in dtypes}
    return DTYPES[elements.pop() if len(elements) == 1 else f64 if f64 in elements else f32]


@cache
def typing(operation: str, dtype: DType, common: DType) -> Typing:
    """The types of an operation that is done in `common` and gives `dtype`."""
    if not (has_element(dtype) and has_element(common)):
        raise Unsupported
    working = arithmetic(element_of(common))
    kind = DTYPES[working].kind.replace("u", "i")
    if operation in FUNCTIONS and kind not in function_for(operation, working).kinds:
        raise Unsupported
    # A number that is compared with a half is rounded to one. NumPy rounds it for any ufunc.
    return Typing(dtype, working, common if dtype != common else DTYPES[working])


@lru_cache(_MOST_REMEMBERED, typed=True)
def ufunc_operator(function: np.ufunc, *kinds: Hashable) -> Elementwise:
    common = dtype = result_type(function, *kinds)
    if function in _OF_BOOLEANS and dtype == BOOL:
        return ufunc_operator(_OF_BOOLEANS[function], *kinds)
    name = _OF_SCIPY.get(function.__name__, function.__name__)
    if FUNCTIONS[name].tests:
        common = result_type(np.maximum, kinds[0], kinds[-1])
        if all(np.result_type(sample(kind)).kind in "iub" for kind in kinds):
            if any(kind is int for kind in kinds):  # It may lie outside the array's range.
                common = np.promote_types(common, np.int64)
            if common.kind == "f":
                raise Unsupported
    elif function in (np.absolute, np.bitwise_count):  # The result has another type.
        common = result_type(np.maximum, kinds[0], kinds[0])
    types = typing(name, dtype, common)._replace(numbers=common)
    return Elementwise(name, types)


def cast_operator(dtype: DType) -> Elementwise:
    """The operator that converts as `astype` does."""
    if not has_element(dtype):
        raise Unsupported
    return Elementwise("cast", Typing(dtype, element_of(dtype), dtype))
