"""Making packed operands."""

import operator
from collections.abc import Iterable
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import DTypeLike

from matmill.arguments import as_array, as_bytes, check_choice, deferrable
from matmill.cpu.gemm.problem import Factor
from matmill.cpu.pack.factors import plain_factor
from matmill.cpu.pack.panels import choose_panels
from matmill.cpu.pack.records import LARGEST_CODE
from matmill.formats.blocks import WIDTH
from matmill.formats.catalog import (
    ACTIVATIONS,
    ELEMENT_FORMATS,
    FORMATS,
    GGML,
    SIDES,
    Interchange,
    has_scales,
)
from matmill.formats.elements import DTYPES, Array, DType, element_of, is_factor
from matmill.formats.header import Header, lines_first
from matmill.layout.axes import Shape, round_up
from matmill.targets import selection
from matmill.typing import ArrayLike, Format, Narrowing, Side
from matmill.weights import storage
from matmill.weights.packed import Packed

#: Weights that are quantized in one lot, few enough for the temporaries to stay in cache.
_QUANTIZED_AT_ONCE = 1 << 16


@deferrable
def pack(
    b: ArrayLike | Packed,
    format: Format | None = None,
    *,
    side: Side = "rhs",
    activations: Narrowing | None = None,
    out: Any = None,
) -> Packed:
    """A snapshot of `b`, laid out for the kernels.

    Args:
        b: Shape (..., k, n) for the right side of a product, or (..., m, k) for the left.
        format: None keeps `b`'s type. "f32", "f16" and "bf16" round to that type. "int8" has a
            scale for each channel. "q4_0", "q4_1", "q5_0", "q5_1" and "q8_0" are ggml's blocks.
        side: "rhs" or "lhs".
        activations: How far the other operand may be narrowed: "exact", "bf16" or "int8".
        out: A writable buffer of at least `packed_nbytes` bytes to hold the result.
    """
    array = b.unpack() if type(b) is Packed else as_array(b)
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
    if format in GGML:
        return Packed(_quantize_blocks(header, GGML[format], array, memory), header)
    source, scales = plain_factor(array, side), None
    if format == "int8":
        scales = storage.measure_scales(array, source, header.stored_shape)
        _check_finite(scales, format)
    elif format:
        _check_fits(array, source, header, format)
    memory = storage.write_panels(header, array, source, memory, scales, quantize=format == "int8")
    return Packed(memory, header)


def packed_nbytes(
    shape: Iterable[int], dtype: DTypeLike, format: Format | None = None, *, side: Side = "rhs"
) -> int:
    """How many bytes `pack` needs, on this machine, for an array of this shape and type."""
    lengths = tuple(map(operator.index, shape))
    return _header("packed_nbytes", lengths, np.dtype(dtype), format, side, None).nbytes


def _header(
    function: str, shape: Shape, dtype: DType, format: Any, side: str, activations: Any
) -> Header:
    if isinstance(format, str) and format in GGML and format not in FORMATS:
        raise ValueError(f"{function}: {format!r} can only be imported, with from_blocks or load")
    check_choice(function, "format", format, (None, *FORMATS))
    check_choice(function, "side", side, SIDES)
    check_choice(function, "activations", activations, (None, *ACTIVATIONS))
    if not shape or min(shape) < 0:
        raise ValueError(
            f"{function}: the shape is {shape}, but must be that of a vector or of matrices"
        )
    if not is_factor(dtype):
        raise TypeError(f"{function}: cannot pack an array of {dtype}")
    if format and dtype.kind == "c":
        raise TypeError(f"{function}: the format {format!r} is for real numbers, not for {dtype}")
    activations = activations or ("int8" if has_scales(format) else "exact")
    if format in GGML:
        return Header(shape, GGML[format].blocks, format, side, activations)
    element = ELEMENT_FORMATS[format] if format else element_of(dtype)
    *_, lines, depth = lines_first(shape, side)
    panels = choose_panels(element, lines, depth, selection.current(), format)
    return Header(shape, panels, format, side, activations)


def _quantize_blocks(header: Header, kind: Interchange, array: Array, out: Array | None) -> Array:
    import gguf

    *batch, lines, depth = header.stored_shape
    is_stored_so = header.side == "lhs" or array.ndim == 1
    array = array.reshape(header.stored_shape) if is_stored_so else array.mT
    memory, offset = storage.begin(header), header.data_offset
    at_once = round_up(1 + _QUANTIZED_AT_ONCE // max(depth, 1), WIDTH)
    for index in np.ndindex(*batch) if depth else ():
        for first in range(0, lines, at_once):
            some = array[index][first : first + at_once]
            padded = np.zeros((len(some), round_up(depth, kind.blocks.step_depth)), np.float32)
            with np.errstate(all="ignore"):
                padded[:, :depth] = some
                _check_finite(padded, kind.name)
                rows = gguf.quantize(padded, gguf.GGMLQuantizationType[kind.name.upper()])
            halves = rows.reshape(-1, kind.block_bytes)[:, : 4 if kind.blocks.offset else 2]
            _check_finite(halves.view(np.float16), kind.name)
            storage.write_blocks(kind, rows, memory, offset)
            offset += kind.blocks.matrix_bytes(len(some), depth)
    storage.seal(header, memory)
    if out is None:
        return memory
    out[: header.nbytes] = memory  # Only now, so that a refusal leaves it as it was.
    return out[: header.nbytes]


def _check_fits(array: Array, source: Factor, header: Header, format: str) -> None:
    """Check that rounding makes no new infinity. One that is there stays, as in a mask."""
    dtype = DTYPES[header.layout.element]
    if np.can_cast(array.dtype, dtype):
        return
    # The absmax kernel is quick, but good only to float32's precision, and blind beside a NaN.
    scales = storage.measure_scales(array, source, header.stored_shape)
    largest = float(ml_dtypes.finfo(dtype).max)  # type: ignore[no-untyped-call]
    if (scales < largest / LARGEST_CODE * 0.99).all():
        return
    with np.errstate(all="ignore"):
        overflows = np.isinf(array.astype(dtype)) & np.isfinite(array)
    if overflows.any():
        raise ValueError(f"pack: b has {array[overflows][0]}, a value too large for {format!r}")


def _check_finite(values: Array, format: str) -> None:
    if not np.isfinite(values).all():
        raise ValueError(f"pack: b has a NaN, an infinity or a value too large for {format!r}")
