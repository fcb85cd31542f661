"""Packed operands from weights that somebody else has quantized."""

import operator

import numpy as np

from matmill.arguments import as_array, check_choice, deferrable
from matmill.cpu.pack.factors import plain_factor
from matmill.cpu.pack.panels import choose_panels
from matmill.formats.blocks import LONGEST_GROUP, WIDTH, Blocks
from matmill.formats.catalog import ACTIVATIONS, GGML, group_blocks, unpacked_codes
from matmill.formats.elements import Array, is_real
from matmill.formats.header import Header
from matmill.jit.types import i8
from matmill.layout.axes import ceil_div, round_up
from matmill.targets import selection
from matmill.typing import ArrayLike, BlockFormat, Narrowing
from matmill.weights import storage
from matmill.weights.packed import Packed

_CODES_AT_ONCE = 1 << 19


@deferrable
def from_blocks(
    data: ArrayLike, format: BlockFormat, *, activations: Narrowing | None = None
) -> Packed:
    """A (k, n) `Packed` with exactly the values of ggml's blocks.

    Args:
        data: uint8, with shape (n, bytes for each row).
        format: "q4_0", "q4_1", "q5_0", "q5_1", "q8_0", "q2_k" to "q6_k", "iq4_nl", "iq4_xs",
            "tq2_0" or "mxfp4".
        activations: "int8" by default, or "exact".
    """
    check_choice("from_blocks", "format", format, GGML)
    check_choice("from_blocks", "activations", activations, (None, *ACTIVATIONS))
    rows, kind = as_array(data), GGML[format]
    if rows.dtype != np.uint8:
        raise TypeError(f"from_blocks: data is {rows.dtype}, but must be uint8")
    if rows.ndim < 2 or rows.shape[-1] % kind.block_bytes:
        raise ValueError(
            f"from_blocks: data has shape {rows.shape}, but must be rows of whole {format} blocks, "
            f"{kind.block_bytes} bytes each"
        )
    *batch, n, size = rows.shape
    k = size // kind.block_bytes * kind.blocks.step_depth
    header = Header((*batch, k, n), kind.blocks, format, "rhs", activations or "int8")
    memory = storage.begin(header)
    storage.write_blocks(kind, rows, memory, header.data_offset)
    return Packed(storage.seal(header, memory), header)


@deferrable
def from_quantized(
    codes: ArrayLike,
    scales: ArrayLike,
    zero_points: ArrayLike | None = None,
    *,
    bits: int = 8,
    group_size: int | None = None,
    activations: Narrowing | None = None,
) -> Packed:
    """A (k, n) `Packed` whose values are `(codes - zero_points) * scales`, in float32.

    Args:
        codes: int8 or uint8 of shape (k, n), one code in each element.
        scales: A scalar, shape (n,) or (1, n), or with `group_size` shape (groups, n).
        zero_points: Integers in the range of the codes, shaped like scales. None means zero.
        bits: 4 or 8.
        group_size: How many k share a scale. The last group may be short.
        activations: "int8" by default, or "exact".
    """
    check_choice("from_quantized", "activations", activations, (None, *ACTIVATIONS))
    codes, group_size = _checked_codes(as_array(codes), bits, group_size)
    k, n = codes.shape
    groups = ceil_div(k, group_size)
    scales = as_array(scales)
    points = as_array(0 if zero_points is None else zero_points)
    if not is_real(scales.dtype) and scales.dtype.kind not in "iu":
        raise TypeError(f"from_quantized: scales must be real numbers, not {scales.dtype}")
    if points.dtype.kind not in "iu":
        raise TypeError(f"from_quantized: zero_points must be integers, not {points.dtype}")
    with np.errstate(over="ignore"):
        scales = _per_group("scales", scales.astype(np.float32), groups, n)
    if not np.isfinite(scales).all():
        raise ValueError("from_quantized: scales has a NaN or an infinity")
    middle = 1 << bits - 1
    lift = middle if codes.dtype == np.int8 else 0  # We store codes without a sign.
    _check_range("codes", codes, -lift, 2 * middle - 1 - lift)
    _check_range("zero_points", points, -lift, 2 * middle - 1 - lift)
    points = _per_group("zero_points", points.astype(np.int16) + lift, groups, n)
    symmetric = bool((points == middle).all())

    if bits == 8 and symmetric and groups == 1:
        panels = choose_panels(i8, n, k, selection.current(), "int8")
        header = Header((k, n), panels, "int8", "rhs", activations or "int8")
        source = plain_factor(codes, "rhs")._replace(flips=not lift)
        return Packed(storage.write_panels(header, codes, source, scales=scales[0]), header)

    format = f"g{bits}" if symmetric else f"g{bits}_zp"
    stored_size = max(size for size in range(1, LONGEST_GROUP + 1) if group_size % size == 0)
    blocks = group_blocks(format, min(group_size, LONGEST_GROUP) if groups == 1 else stored_size)
    header = Header((k, n), blocks, format, "rhs", activations or "int8")
    owners = np.arange(0, k, blocks.group_size) // group_size
    memory, at_once = storage.begin(header), round_up(1 + _CODES_AT_ONCE // max(k, 1), WIDTH)
    for first in range(0, n, at_once):
        some = slice(first, first + at_once)
        unsigned = codes[:, some].view(np.uint8) + np.uint8(lift)
        rows = _unpacked_rows(blocks, unsigned, scales[owners, some], points[owners, some])
        offset = header.data_offset + first * blocks.line_bytes(k)
        storage.write_blocks(unpacked_codes(blocks), rows, memory, offset)
    return Packed(storage.seal(header, memory), header)


def _checked_codes(codes: Array, bits: int, group_size: int | None) -> tuple[Array, int]:
    if operator.index(bits) not in (4, 8):
        raise ValueError(f"from_quantized: bits is {bits}, but must be 4 or 8")
    if codes.dtype not in (np.int8, np.uint8):
        raise TypeError(f"from_quantized: codes is {codes.dtype}, but must be int8 or uint8")
    if codes.ndim != 2:
        raise ValueError(f"from_quantized: codes has shape {codes.shape}, but must be (k, n)")
    if group_size is not None and operator.index(group_size) < 1:
        raise ValueError(f"from_quantized: group_size is {group_size}, but must be at least 1")
    return codes, max(1, min(int(group_size or len(codes)), len(codes)))


def _check_range(name: str, values: Array, low: int, high: int) -> None:
    for extreme in (int(values.min()), int(values.max())) if values.size else ():
        if not low <= extreme <= high:
            raise ValueError(f"from_quantized: {name} has {extreme}, outside {low} to {high}")


def _per_group(name: str, values: Array, groups: int, n: int) -> Array:
    try:
        return np.broadcast_to(values, (max(groups, 1), n))
    except ValueError:
        raise ValueError(
            f"from_quantized: {name} has shape {values.shape}, but must broadcast to {groups, n}"
        ) from None


def _unpacked_rows(blocks: Blocks, codes: Array, scales: Array, zero_points: Array) -> Array:
    """What `unpacked_codes` reads."""
    groups, n = scales.shape
    room = unpacked_codes(blocks).block_bytes - 8
    rows = np.zeros((n, groups), [("scale", "<f4"), ("zero", "<u4"), ("codes", "u1", room)])
    rows["scale"], rows["zero"] = scales.T, zero_points.T
    padded = np.pad(codes, [(0, groups * blocks.group_size - len(codes)), (0, 0)])
    rows["codes"][..., : blocks.group_size] = padded.T.reshape(n, groups, blocks.group_size)
    return rows.view(np.uint8)
