"""Reads quantized layers: float8 matrices with scales, and the int32 words of GPTQ and AWQ.

GPTQ packs its codes along k, and AWQ along n. Both pack their zero points along n.
"""

import re
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from matmill.formats.elements import Array, is_real
from matmill.layout.axes import ceil_div
from matmill.weights.files.settings import AUTO_ROUND
from matmill.weights.importers import from_quantized
from matmill.weights.pack import pack
from matmill.weights.packed import Packed

TYPES = ("float8_e4m3fn", "float8_e5m2")
_OTHER_FORMAT = {"float8_e4m3fn": ("e5m2",), "float8_e5m2": ("e4m3",)}
#: The last parts of the names of their scales. Each is a factor, even with "_inv".
SCALES = re.compile(r"(^|_)scale(_inv)?$|^q?scale_weight$")
#: The side of nearly every checkpoint's rectangles.
_USUAL_BLOCK = 128
_NEEDED = ("qweight", "qzeros", "scales")
#: The variants that are handled. Only "gptq_v2" stores GPTQ's zero points as they are.
_VARIANTS = {"gptq": ("gptq", "gptq_v2"), "awq": ("gemm",)}
#: The setting by which each method says that all zero points lie in the middle.
_SYMMETRY = {"gptq": ("sym", True), "awq": ("zero_point", False)}
#: Of eight neighbouring columns, AWQ has the even ones in a word's lower half.
_AWQ_PLACES = (0, 4, 1, 5, 2, 6, 3, 7)


def weight_schemes(settings: Mapping[str, Any]) -> list[Mapping[str, Any]]:
    """What checked settings of compressed-tensors say of each group of weights."""
    return [x.get("weights") or {} for x in settings.get("config_groups", {}).values() if x]


def prepare_float8(
    codes: Array, scales: Array, settings: Mapping[str, Any], channel_axis: int
) -> Callable[[], Array]:
    """What gives their values in float32. The settings have been checked."""
    for key, label in (("quant_method", ("gptq", "awq")), ("fmt", _OTHER_FORMAT[codes.dtype.name])):
        if str(settings.get(key)).lower() in label:
            raise ValueError(
                f"it is of {codes.dtype}, but the setting {key!r} is {settings[key]!r}"
            )
    blocks = [x.get("block_structure") for x in weight_schemes(settings)]
    block = settings.get("weight_block_size", blocks[0] if len(blocks) == 1 else None)
    if not (is_real(scales.dtype) or scales.dtype.name == "float8_e8m0fnu"):
        raise ValueError(f"its scales are {scales.dtype}, which is not supported")
    if scales.size == 1:
        scales = scales.reshape(1, 1)
    elif scales.shape == (codes.shape[channel_axis],):
        scales = np.expand_dims(scales, 1 - channel_axis)
    if scales.ndim != 2:
        raise ValueError(f"scales of shape {scales.shape} do not fit its shape {codes.shape}")
    is_given = isinstance(block, list) and len(block) == 2 and all(type(x) is int for x in block)
    sides = list(map(_side, codes.shape, scales.shape, block if is_given else (0, 0)))
    if not all(sides):
        raise ValueError(
            f"it takes the weight_block_size of a config.json to fit scales of shape "
            f"{scales.shape} to its shape {codes.shape}" + f", and {block} does not" * is_given
        )
    return partial(_scaled, codes, scales, *sides)


def _side(length: int, count: int, given: int) -> int:
    """How many neighbours along one axis share each of `count` scales. Zero if that is in doubt."""
    if count in (0, 1, length):
        return count and ceil_div(max(length, 1), count)
    if given > 0:
        return given if ceil_div(length, given) == count else 0
    fitting = {1 << bit for bit in range(length.bit_length())} | {length // count or 1}
    fitting = {side for side in fitting if ceil_div(length, side) == count}
    if _USUAL_BLOCK in fitting:
        return _USUAL_BLOCK
    return fitting.pop() if len(fitting) == 1 else 0


def _scaled(codes: Array, scales: Array, height: int, width: int) -> Array:
    values = codes.astype(np.float32)
    factors = scales.astype(np.float32)[:, np.arange(codes.shape[1]) // width]
    for number, row in enumerate(factors):
        values[number * height : (number + 1) * height] *= row
    return values


def prepare_words(parts: Mapping[str, Any], settings: Mapping[str, Any]) -> Callable[[], Packed]:
    """What imports a layer's tensors, which go by the last parts of their names."""
    settings = _without_auto_round(settings)
    method, variant = _named_in(settings)
    _check_parts(parts)
    words, zeros, scales = (parts[name] for name in _NEEDED)
    (groups, n), shapes = scales.shape, ", ".join(f"{x} {parts[x].shape}" for x in _NEEDED)
    bits, rest = divmod(32 * zeros.shape[1], n)
    found = "gptq" if words.shape[1] == n else "awq" if words.shape[1] == zeros.shape[1] else None
    if rest or len(zeros) != groups or not found or method not in (None, found):
        raise ValueError(f"its shapes do not fit {method or 'GPTQ or AWQ'}: {shapes}")
    if bits not in ((4, 8) if found == "gptq" else (4,)):
        raise ValueError(f"{found.upper()} with {bits} bits is not supported")
    k = len(words) * (32 // bits if found == "gptq" else 1)
    grouping = grouping_of(k, groups, parts.get("g_idx"), settings)
    places = _AWQ_PLACES if found == "awq" else range(32 // bits)

    def zero_points() -> Array:
        if found == "awq" or variant == "gptq_v2":
            return unpacked(zeros, bits, places)
        return _plus_one(zeros, bits, borrows="gptqmodel" in str(settings.get("meta")))

    def read() -> Packed:
        is_awq = found == "awq"
        codes = unpacked(words, bits, places) if is_awq else unpacked(words.T, bits, places).T
        return imported(codes, scales, zero_points(), bits, grouping)

    label, symmetric = _SYMMETRY[found]
    if settings.get(label) is symmetric:
        _check_symmetry(zero_points(), 1 << bits - 1, label, settings.get("dynamic"))
    return read


def imported(codes: Array, scales: Array, points: Any, bits: int, grouping: int | Array) -> Packed:
    """(k, n) codes. No kernel reads groups whose rows lie apart, so those become exact floats."""
    if isinstance(grouping, int):
        return from_quantized(codes, scales, points, bits=bits, group_size=grouping)
    values = codes.astype(np.float32)
    values -= np.broadcast_to(points, scales.shape)[grouping]
    values *= scales[grouping]
    return pack(values)


def _without_auto_round(settings: Mapping[str, Any]) -> Mapping[str, Any]:
    """AutoRound writes the layouts of others. Without a name for one, it reads GPTQ's."""
    if str(settings.get("quant_method")).lower() != "auto-round":
        return settings
    older = "auto_round:awq" if "awq" in str(settings.get("backend")) else "auto"
    if (layout := str(settings.get("packing_format", older)).lower()) not in AUTO_ROUND:
        raise ValueError(f"the layout {layout!r} of AutoRound is not supported")
    names = dict(zip(("quant_method", "checkpoint_format"), AUTO_ROUND[layout], strict=True))
    return {**settings, **names, "dynamic": settings.get("extra_config")}


def _check_symmetry(zero_points: Array, middle: int, label: str, exceptions: Any) -> None:
    """Check symmetric zero points. Only this shows a file of another variant than it names."""
    found = np.unique(zero_points).tolist()
    own = exceptions.values() if isinstance(exceptions, dict) else ()
    may_be_excepted = any(isinstance(x, dict) and x.get("sym") is False for x in own)
    if found != [middle] and not (may_be_excepted and len(found) > 1):
        raise ValueError(
            f"the setting {label!r} makes every zero point {middle}, but they read as {found[:4]}. "
            "Is its 'checkpoint_format' right?"
        )


def _named_in(settings: Mapping[str, Any]) -> tuple[str | None, str | None]:
    """The method and its variant, if the settings name them."""
    method = str(settings.get("quant_method") or "").lower() or None
    if method and method not in _VARIANTS:
        raise ValueError(f"the scheme {method!r} has no int32 words that matmill reads")
    named = [settings.get(key) for key in ("checkpoint_format", "format", "version")]
    variants = ["marlin"] if settings.get("is_marlin_format") else [x for x in named if x]
    variant = str(variants[0]).lower() if variants else None
    if len({str(x).lower() for x in variants} & {"gptq", "gptq_v2"}) > 1:
        raise ValueError("the settings 'checkpoint_format' and 'format' name different variants")
    handled = _VARIANTS[method] if method else sum(_VARIANTS.values(), ())
    if variant and variant not in handled:
        raise ValueError(f"the variant {variant!r} of {method or 'its scheme'} is not supported")
    return method, variant


def _check_parts(parts: Mapping[str, Any]) -> None:
    if missing := [name for name in _NEEDED if name not in parts]:
        raise ValueError(f"it lacks the {' and '.join(missing)} that GPTQ and AWQ need")
    if unknown := parts.keys() - {*_NEEDED, "g_idx"}:
        raise ValueError(f"a variant with {' and '.join(sorted(unknown))} is not supported")
    for name in _NEEDED:
        x = parts[name]
        fits = is_real(x.dtype) if name == "scales" else x.dtype in (np.int32, np.uint32)
        if not (fits and isinstance(x, np.ndarray) and x.ndim == 2 and x.size):
            raise ValueError(f"{name} of {x.dtype} with shape {x.shape} is not supported")


def grouping_of(
    k: int, groups: int, order: Array | None, settings: Mapping[str, Any]
) -> int | Array:
    """How many neighbouring rows make a group, or else the group of each row."""
    candidates: list[Any]
    if order is not None:
        is_list = isinstance(order, np.ndarray) and order.dtype.kind in "iu" and order.shape == (k,)
        if not (is_list and 0 <= order.min() <= order.max() < groups):
            raise ValueError(f"its g_idx does not name one of {groups} groups for each of {k} rows")
        candidates = [max(int(np.count_nonzero(order == 0)), 1)]
        if not np.array_equal(order, np.arange(k) // candidates[0]):
            return order
    elif settings.get("desc_act") is True and groups > 1 and not settings.get("static_groups"):
        raise ValueError(
            "the setting 'desc_act' says that its rows are reordered, but it has no g_idx"
        )
    else:  # A layer may differ from the settings. Its own size is beyond doubt if it is usual.
        own, rest = divmod(k, groups)
        is_usual = not rest and (groups == 1 or own.bit_count() == 1)
        candidates = [settings.get("group_size"), settings.get("q_group_size"), is_usual and own]
    for size in candidates:
        if type(size) is int and size > 0 and ceil_div(k, size) == groups:
            return size
    raise ValueError(f"it takes the group_size of a config.json to fit {groups} groups to {k} rows")


def _plus_one(zeros: Array, bits: int, borrows: bool) -> Array:
    """GPTQ's zero points. One of 0 is stored as the largest code.

    GPTQModel subtracts from whole words, so there it also `borrows` from its neighbour.
    """
    places, largest = range(32 // bits), (1 << bits) - 1
    if borrows:
        return unpacked(zeros.view(np.uint32) + np.uint32(0xFFFFFFFF // largest), bits, places)
    return (unpacked(zeros, bits, places) + np.uint8(1)) & largest


def unpacked(words: Array, bits: int, places: Sequence[int]) -> Array:
    """A byte for each code, along the last axis. A word has its i-th code at `places[i]`."""
    codes = np.empty((*words.shape, len(places)), np.uint8)
    words = np.ascontiguousarray(words).view(np.uint32)
    for number, place in enumerate(places):
        codes[..., number] = words >> place * bits & (1 << bits) - 1
    return codes.reshape(len(words), -1)
