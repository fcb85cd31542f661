"""Making packed operands."""

import operator
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from matmill.formats.catalog import ACTIVATIONS, FORMATS, SIDES
from matmill.formats.elements import DType, element_of, is_number, is_real
from matmill.formats.header import Header, lines_first
from matmill.kernels.grid import FIRST_SLOT
from matmill.layout.axes import Shape
from matmill.ops.arrays import as_array, as_bytes, check_choice
from matmill.ops.operands import factor_of
from matmill.ops.packed import Packed, write_packed
from matmill.plan.packing import choose_panels
from matmill.targets import selection


def pack(
    b: Any,
    format: str | None = None,
    *,
    side: str = "rhs",
    activations: str | None = None,
    out: Any = None,
) -> Packed:
    """A snapshot of `b`, laid out for the kernels.

    Args:
        b: Shape (..., k, n) for the right side of a product, or (..., m, k) for the left.
        format: None keeps `b`'s type. "f32", "f16" and "bf16" round to that type.
        side: "rhs" or "lhs".
        activations: How far the other operand may be narrowed: "exact", "bf16" or "int8".
        out: A writable buffer of at least `packed_nbytes` bytes to hold the result.
    """
    array = b.unpack() if isinstance(b, Packed) else as_array(b)
    header = _header("pack", array.shape, array.dtype, format, side, activations)
    memory = None
    if out is not None:
        memory = as_bytes("pack", out)
        if not memory.flags.writeable:
            raise ValueError("pack: out is read-only")
        if memory.size < header.nbytes:
            raise ValueError(f"pack: out has {memory.size} bytes, but needs {header.nbytes}")
        if np.may_share_memory(memory[: header.nbytes], array):
            array = array.copy()
    return write_packed(header, array, factor_of(array, side, FIRST_SLOT), memory)


def packed_nbytes(
    shape: Iterable[int], dtype: DTypeLike, format: str | None = None, *, side: str = "rhs"
) -> int:
    """How many bytes `pack` needs, on this machine, for an array of this shape and type."""
    lengths = tuple(map(operator.index, shape))
    return _header("packed_nbytes", lengths, np.dtype(dtype), format, side, None).nbytes


def _header(
    function: str,
    shape: Shape,
    dtype: DType,
    format: str | None,
    side: str,
    activations: str | None,
) -> Header:
    check_choice(function, "format", format, (None, *FORMATS))
    check_choice(function, "side", side, SIDES)
    check_choice(function, "activations", activations, (None, *ACTIVATIONS))
    if not shape or min(shape) < 0:
        raise ValueError(
            f"{function}: the shape is {shape}, but must be that of a vector or of matrices"
        )
    if not (is_number(dtype) if format else is_real(dtype)):
        raise TypeError(f"{function}: cannot pack an array of {dtype}")
    element = FORMATS[format] if format else element_of(dtype)
    *_, lines, depth = lines_first(shape, side)
    panels = choose_panels(element, lines, depth, selection.current())
    return Header(shape, panels, format, side, activations or "exact")
