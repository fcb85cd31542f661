"""What a name in a graph can stand for while it is translated."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from matmill.formats.elements import Array, DType
from matmill.ir.graph import Value
from matmill.layout.sizes import is_symbolic
from matmill.lazy import lazy


class Known:
    """A tensor whose elements are known now: as numbers, or as formulas of the sizes.

    Arithmetic on shapes is done on these, and so leaves no step.
    """

    def __init__(self, array: Any, dtype: Any = None) -> None:
        """With formulas, `array` has Python's integers and `Dim`s, whatever `dtype` says."""
        array = np.asarray(array)
        self.dtype: DType = array.dtype if dtype is None else np.dtype(dtype)
        self.is_symbolic = array.dtype.hasobject and is_symbolic(array.flat)
        self.array: Array = array if self.is_symbolic else array.astype(self.dtype, copy=False)
        self.shape, self.ndim, self.size = array.shape, array.ndim, array.size

    @classmethod
    def of_sizes(cls, sizes: Any, dtype: Any = np.int64) -> "Known":
        """Of one size, or of a sequence."""
        return cls(np.array(sizes, object), dtype)


class Quantization(NamedTuple):
    """(codes - zero_point) * scale. The last two are as the operator has them."""

    codes: Any
    scale: Any
    zero_point: Any
    axis: int
    block_size: int


class Dequantized(Known):
    """A constant that is computed only if somebody wants more than its codes."""

    def __init__(self, parts: Quantization, dtype: DType, compute: Callable[[], Array]) -> None:
        self.parts, self.dtype, self._compute, self.is_symbolic = parts, dtype, compute, False
        self.shape, self.ndim, self.size = parts.codes.shape, parts.codes.ndim, parts.codes.size

    @lazy
    def array(self) -> Array:
        return self._compute()


class Coded:
    """A tensor of a type without kernels, such as int4 or a float8, with a byte for each."""

    def __init__(self, codes: Value, dtype: DType) -> None:
        self.codes, self.dtype, self.shape, self.ndim = codes, dtype, codes.shape, codes.ndim


#: A `Value`, a `Known` or a `Coded`. A sequence is a list of these, and an empty optional None.
Tensor: TypeAlias = Any


class Unknown(Exception):
    """A node needs the elements of some values, which the program so far must first compute."""

    def __init__(self, tensors: tuple[Any, ...], as_sizes: bool) -> None:
        #: With `as_sizes`, integers may differ from call to call. Else they are pinned.
        self.tensors, self.as_sizes = tensors, as_sizes
