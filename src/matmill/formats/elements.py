"""NumPy's types and the kernels' types, side by side."""

from typing import Any, TypeAlias

import ml_dtypes
import numpy as np

from matmill.jit.types import Type, bf16, boolean, c64, c128, f16, f32, f64
from matmill.typing import Array as Array

DType: TypeAlias = np.dtype[Any]

BFLOAT16: DType = np.dtype(ml_dtypes.bfloat16)

DTYPES: dict[Type, DType] = {
    f16: np.dtype(np.float16),
    bf16: BFLOAT16,
    f32: np.dtype(np.float32),
    f64: np.dtype(np.float64),
    c64: np.dtype(np.complex64),
    c128: np.dtype(np.complex128),
    boolean: np.dtype(np.bool_),
    **{Type("int", bits): np.dtype(f"int{bits}") for bits in (8, 16, 32, 64)},
    **{Type("uint", bits): np.dtype(f"uint{bits}") for bits in (8, 16, 32, 64)},
}

_BY_NAME = {dtype.name: dtype for dtype in DTYPES.values()}
_ELEMENTS = {
    dtype.newbyteorder(order): type for type, dtype in DTYPES.items() for order in ("=", "S")
}


def dtype_named(name: object) -> DType:
    """One of `DTYPES`, for a name from a file."""
    if not isinstance(name, str) or name not in _BY_NAME:
        raise ValueError(f"{name!a:.40} is no type of an array")
    return _BY_NAME[name]


def has_element(dtype: DType) -> bool:
    """Whether kernels can read and write `dtype`."""
    return dtype in _ELEMENTS


def element_of(dtype: DType) -> Type:
    """The kernels' type for `dtype`, in either byte order."""
    return _ELEMENTS[dtype]


def is_real(dtype: DType) -> bool:
    """Whether `dtype` is one of the four float types."""
    return _ELEMENTS.get(dtype) in (f16, bf16, f32, f64)


def is_factor(dtype: DType) -> bool:
    """Whether kernels can multiply matrices of `dtype`."""
    return _ELEMENTS.get(dtype, boolean) != boolean


def is_number(dtype: DType) -> bool:
    """Whether `dtype` is one of the four float types, or an integer type."""
    return is_factor(dtype) and dtype.kind != "c"


def arithmetic(element: Type) -> Type:
    """The type in which values of `element` are worked on."""
    return f32 if element.is_half else element


def flipped(byte: Type) -> Type:
    """uint8 for int8, and the reverse."""
    return byte.as_kind("uint" if byte.kind == "int" else "int")
