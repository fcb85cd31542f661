"""Reads the integer layers of compressed-tensors, and the MXFP4 blocks of gpt-oss."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from matmill.formats.elements import Array, is_real
from matmill.layout.axes import ceil_div
from matmill.weights.files.quantized import grouping_of, imported, unpacked, weight_schemes
from matmill.weights.importers import from_blocks
from matmill.weights.packed import Packed

_PARTS = {"weight", "weight_packed", "weight_scale", "weight_shape", "weight_zero_point"}
_PARTS |= {"weight_g_idx"}
#: Those of the 32 codes that share an exponent.
_BLOCK_BYTES = 16


def prepare_integers(parts: Mapping[str, Any], settings: Mapping[str, Any]) -> Callable[[], Packed]:
    """What imports a layer's tensors, which go by the last parts of their names.

    Its codes are (n, k): int8, or else in int32 words along k, with half their range added.
    """
    schemes = [x for x in weight_schemes(settings) if str(x.get("type")).lower() == "int"]
    stored, scales = parts.get("weight_packed", parts.get("weight")), parts.get("weight_scale")
    is_packed = "weight_packed" in parts
    if parts.keys() - _PARTS or not schemes or scales is None or not is_real(scales.dtype):
        raise ValueError(f"a variant with {', '.join(parts)} is not supported")
    if stored.dtype != (np.int32 if is_packed else np.int8) or stored.ndim != 2 or not stored.size:
        raise ValueError(f"codes of {stored.dtype} with shape {stored.shape} are not supported")
    n, (k, bits) = (
        len(stored),
        _depth_and_bits(parts, schemes) if is_packed else (stored.shape[1], 8),
    )
    if scales.size == 1 or scales.shape == (n,):
        scales = np.broadcast_to(scales.reshape(-1, 1), (n, 1))
    if scales.ndim != 2 or len(scales) != n or not scales.size:
        raise ValueError(f"scales of shape {scales.shape} do not fit its shape {(n, k)}")
    points = _zero_points(parts.get("weight_zero_point"), scales.shape, bits, schemes)
    grouping = _grouping(k, scales.shape[1], parts.get("weight_g_idx"), schemes)

    def read() -> Packed:
        codes = _signed(stored, bits)[:, :k] if is_packed else stored
        return imported(codes.T, scales.T, points.T, bits, grouping)

    return read


def _depth_and_bits(parts: Mapping[str, Any], schemes: list[Any]) -> tuple[int, int]:
    (n, words), shape = parts["weight_packed"].shape, parts.get("weight_shape")
    if shape is None or shape.dtype.kind not in "iu" or shape.shape != (2,) or shape[0] != n:
        raise ValueError("it has no weight_shape that fits its codes")
    k, choices = int(shape[1]), {x.get("num_bits") for x in schemes} & {4, 8}
    fitting = [bits for bits in choices if ceil_div(k * bits, 32) == words]
    if len(fitting) != 1:
        raise ValueError(f"its {words} words do not hold {k} codes of the bits in its settings")
    return k, fitting[0]


def _zero_points(stored: Any, shape: tuple[int, ...], bits: int, schemes: list[Any]) -> Array:
    """They are packed along n, if at all."""
    if stored is None:
        if all(x.get("symmetric") is False for x in schemes):
            raise ValueError("the setting 'symmetric' is false, but it has no weight_zero_point")
        return np.zeros(shape, np.int8)
    points: Array = stored
    if points.dtype == np.int32 and points.shape == (ceil_div(shape[0] * bits, 32), shape[1]):
        return _signed(points.T, bits).T[: shape[0]]
    if points.dtype != np.int8 or (points.size != 1 and points.shape != shape):
        raise ValueError(f"zero points of {points.dtype} with shape {points.shape} do not fit it")
    return np.broadcast_to(points, shape)


def _grouping(k: int, groups: int, order: Any, schemes: list[Any]) -> int | Array:
    """An order of -1 throughout is one that was never set."""
    order = None if order is None or (order == -1).all() else order
    sizes = (x.get("group_size") for x in schemes)
    fitting = {x for x in sizes if type(x) is int and x > 0 and ceil_div(k, x) == groups}
    is_reordered = all(
        str(x.get("actorder")).lower() in ("group", "dynamic", "true") for x in schemes
    )
    settings = {
        "group_size": fitting.pop() if len(fitting) == 1 else None,
        "desc_act": is_reordered,
    }
    return grouping_of(k, groups, order, settings)


def _signed(words: Array, bits: int) -> Array:
    return (unpacked(words, bits, range(32 // bits)) - np.uint8(1 << bits - 1)).view(np.int8)


def prepare_mxfp4(blocks: Any, scales: Any) -> Callable[[], Packed]:
    """The blocks are (experts, n, k / 32, 16), with two neighbours in each byte."""
    is_alike = blocks.dtype == scales.dtype == np.uint8 and blocks.ndim >= 3
    if not is_alike or blocks.shape != (*scales.shape, _BLOCK_BYTES):
        raise ValueError(f"blocks of shape {blocks.shape} do not fit scales of {scales.shape}")

    def read() -> Packed:
        """A byte of ggml's has two codes that are half a block apart."""
        rows = np.empty((*scales.shape, 1 + _BLOCK_BYTES), np.uint8)
        rows[..., 0] = scales
        for matrix in np.ndindex(blocks.shape[:-3]):
            first, second = np.split(blocks[matrix], 2, axis=-1)
            rows[matrix][..., 1::2] = first & 0x0F | second << 4
            rows[matrix][..., 2::2] = first >> 4 | second & 0xF0
        return from_blocks(rows.reshape(*scales.shape[:-1], -1), "mxfp4")

    return read
