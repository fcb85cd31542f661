"""Lowerings of views, copies and joins."""

import itertools
from collections.abc import Callable
from typing import Any, Literal

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from matmill.compiler.builder import Builder
from matmill.formats.elements import has_element
from matmill.frontends.numpy import operands
from matmill.frontends.numpy.creating import as_value
from matmill.frontends.numpy.operands import array, integer, integers
from matmill.ir import operators as op
from matmill.ir.graph import Number, Unsupported, Value
from matmill.ir.promotion import kind_of, result_type
from matmill.ir.subscripts import equation_of
from matmill.layout.overlap import phantom
from matmill.layout.permutation import checked_axes
from matmill.layout.sizes import Dim, minimum

_ALL = slice(None)
_PADDINGS = ("edge", "reflect", "symmetric", "wrap")


def permuted(
    function: Callable[..., Any], ir: Builder, x: Any, /, *given: Any, **named: Any
) -> Value:
    """A function that only reorders axes. It is run on an array whose strides number them."""
    operands.check_no_array(given, named)
    numbered = phantom((1,) * array(x).ndim, tuple(range(1, x.ndim + 1)))
    axes = tuple(stride - 1 for stride in function(numbered, *given, **named).strides)
    return ir.add(op.Transpose(axes), x)


def reversed_axes(ir: Builder, x: Any) -> Value:
    return ir.add(op.Transpose(tuple(reversed(range(operands.array_or_packed(x).ndim)))), x)


def expand_dims(ir: Builder, a: Any, axis: Any) -> Value:
    rank = array(a).ndim + len(given := integers(axis))
    new = normalize_axis_tuple(given, rank)
    return ir.index(a, *(None if number in new else _ALL for number in range(rank)))


def squeeze(ir: Builder, a: Any, axis: Any = None) -> Value:
    if not array(a).ndim or type(axis) is list:
        raise Unsupported
    named = range(a.ndim) if axis is None else normalize_axis_tuple(integers(axis), a.ndim)
    ones = [number for number in named if a.shape[number] == 1]
    if axis is not None and len(ones) < len(named):
        raise ValueError("cannot select an axis to squeeze out which has size not equal to one")
    return ir.index(a, *(0 if number in ones else _ALL for number in range(a.ndim)))


def flip(ir: Builder, m: Any, axis: Any = None) -> Value:
    if not array(m).ndim:
        raise Unsupported
    axes = range(m.ndim) if axis is None else normalize_axis_tuple(integers(axis), m.ndim)
    return ir.index(m, *(slice(None, None, -1 if i in axes else 1) for i in range(m.ndim)))


def broadcast_to(ir: Builder, array: Any, shape: Any, subok: Any = False) -> Value:
    return ir.add(op.Broadcast(), operands.array(array), integers(shape))


def windows(
    ir: Builder, x: Any, window_shape: Any, axis: Any = None, *, writeable: Any = False
) -> Value:
    if writeable is not False:  # Stores take it that no element of a view repeats.
        raise Unsupported
    rank, sizes = array(x).ndim, integers(window_shape)
    named = range(rank) if axis is None else integers(axis)
    axes = normalize_axis_tuple(named, rank, allow_duplicate=True)
    if len(axes) != len(sizes):
        raise ValueError(f"window_shape has {len(sizes)} lengths, but there are {len(axes)} axes")
    for number, size in zip(axes, sizes, strict=True):
        x = ir.add(op.Windows(number), x, size)
    return ir.add(op.Broadcast(), x, x.shape)


def array_split(ir: Builder, ary: Any, indices_or_sections: Any, axis: Any = 0) -> list[Value]:
    if not -array(ary).ndim <= integer(axis) < ary.ndim:
        raise Unsupported
    axis, cuts = axis % ary.ndim, integers(indices_or_sections)
    if operands.is_integer(indices_or_sections):
        if (count := int(cuts[0])) < 1:
            raise Unsupported
        each, more = divmod(ary.shape[axis], count)
        cuts = tuple(number * each + minimum(number, more) for number in range(1, count))
    return [ir.along(ary, axis, slice(*ends)) for ends in itertools.pairwise([None, *cuts, None])]


def split(ir: Builder, ary: Any, indices_or_sections: Any, axis: Any = 0) -> list[Value]:
    if not operands.is_integer(indices_or_sections):
        return array_split(ir, ary, indices_or_sections, axis)
    count = int(indices_or_sections)
    if count < 1 or not -array(ary).ndim <= integer(axis) < ary.ndim:
        raise Unsupported
    each, more = divmod(ary.shape[axis], count)
    if more:
        raise ValueError("array split does not result in an equal division")
    return array_split(ir, ary, [number * each for number in range(1, count)], axis)


def hsplit(ir: Builder, ary: Any, indices_or_sections: Any) -> list[Value]:
    return split(ir, ary, indices_or_sections, int(array(ary).ndim > 1))


def vsplit(ir: Builder, ary: Any, indices_or_sections: Any) -> list[Value]:
    if array(ary).ndim < 2:
        raise Unsupported
    return split(ir, ary, indices_or_sections)


def unstack(ir: Builder, x: Any, /, *, axis: Any = 0) -> tuple[Value, ...]:
    if array(x).ndim < 2:
        raise Unsupported
    axis = normalize_axis_index(integer(axis), x.ndim)
    return tuple(ir.along(x, axis, number) for number in range(x.shape[axis]))


def reshape(ir: Builder, x: Any, /, *lengths: Any, order: Any = "C") -> Value:
    if not lengths or order != "C":
        raise Unsupported
    return ir.reshape(array(x), *integers(lengths[0] if len(lengths) == 1 else lengths))


def reshape_function(ir: Builder, a: Any, /, shape: Any, order: Any = "C") -> Value:
    return reshape(ir, a, shape, order=order)


def ravel(ir: Builder, a: Any, /) -> Value:
    return ir.add(
        op.Ravel(), array(a) if not (type(a) is Value and a.scalar) else ir.cast(a, a.dtype)
    )


def flatten(ir: Builder, a: Any, /) -> Value:
    return ir.reshape(copy("C", ir, a), -1)


def copy(default: Literal["C", "K"], ir: Builder, a: Any, /, order: Any = None) -> Value:
    if (order := order or default) not in ("C", "F", "K"):
        raise Unsupported
    return ir.add(op.Copy(array(a).dtype, order), a)


def permute(
    ir: Builder, x: Any, axes: Any = None, *, out: Any = None, dtype: Any = None, order: Any = "C"
) -> Value:
    operands.check_no_array(axes)
    source = ir.add(op.Transpose(checked_axes(axes, array(x).ndim)), x)
    wanted = source.dtype if dtype is None else np.dtype(dtype)
    if order not in ("C", "F") or not has_element(wanted):
        raise Unsupported
    if out is None:
        return ir.add(op.Copy(wanted, order), source)
    if array(out).shape != source.shape or dtype is not None:
        raise Unsupported
    copyto(False, ir, out, source)
    return array(out)


def copyto(as_numpy: bool, ir: Builder, dst: Any, src: Any) -> None:
    if not np.can_cast(array(src).dtype, array(dst).dtype, "same_kind"):
        raise Unsupported
    ir.add_any(op.Assign(as_numpy), dst, (), src)


def packed_item(ir: Builder, x: Value, index: Any) -> Value:
    entries = index if type(index) is tuple else (index,)
    operands.check_no_array([entry for entry in entries if type(entry) is slice])
    if list in map(type, entries):
        raise Unsupported
    return ir.add(op.PackedIndex(), x, entries)


def concatenate_packed(ir: Builder, operands: Any) -> Value:
    return ir.add(op.PackedConcatenate(), *operands)


def channels(ir: Builder, packed: Any, indices: Any, dtype: Any = None) -> Value:
    dtype = packed.dtype if dtype is None else np.dtype(dtype)
    return ir.add(op.Channels(dtype), packed, operands.indices(ir, indices))


def fill(ir: Builder, x: Any, value: Any, /) -> None:
    if type(value) is Value and value.ndim:
        raise Unsupported
    ir.assign(array(x), value)


def filled_with(value: Any, ir: Builder, a: Any, /, dtype: Any = None) -> Value:
    dtype = array(a).dtype if dtype is None else np.dtype(dtype)
    if not has_element(dtype):
        raise Unsupported
    return ir.add(op.FullLike(dtype), array(a), value)


def full_like(ir: Builder, a: Any, fill_value: Any, /, dtype: Any = None) -> Value:
    """Releases of NumPy differ on a number that an integer type cannot hold."""
    is_integer = np.dtype(array(a).dtype if dtype is None else dtype).kind in "iu"
    if fill_value is None or (is_integer and kind_of(fill_value) is not int):
        raise Unsupported
    with operands.unless_it_overflows():
        return filled_with(fill_value, ir, a, dtype)


def concatenate(ir: Builder, parts: Any, /, axis: Any = 0) -> Value:
    if type(parts) in (list, tuple) and any(type(x) in (Number, Dim, int, float) for x in parts):
        raise Unsupported
    return ir.add(op.Concatenate(integer(axis)), *_arrays(ir, parts))


def stack(ir: Builder, arrays: Any, axis: Any = 0) -> Value:
    first, *others = parts = _arrays(ir, arrays)
    if any(x.ndim != first.ndim for x in others):
        raise ValueError("all input arrays must have the same shape")
    axis = normalize_axis_index(integer(axis), first.ndim + 1)
    return concatenate(ir, [ir.along(x, axis, None) for x in parts], axis)


def hstack(ir: Builder, parts: Any, /) -> Value:
    layers = [x if x.ndim else ir.index(x, None) for x in _arrays(ir, parts)]
    return concatenate(ir, layers, int(layers[0].ndim > 1))


def vstack(ir: Builder, parts: Any, /) -> Value:
    return concatenate(ir, [ir.index(x, *[None] * (2 - x.ndim)) for x in _arrays(ir, parts)])


def _arrays(ir: Builder, sequence: Any) -> list[Value]:
    if type(sequence) not in (list, tuple) or not sequence:
        raise Unsupported
    return [as_value(ir, x) for x in sequence]


def pad(
    ir: Builder, array: Any, pad_width: Any, mode: Any = "constant", *, constant_values: Any = 0
) -> Value:
    operands.check_no_array(pad_width, constant_values)
    if mode != "constant" and (mode not in _PADDINGS or constant_values != 0):
        raise Unsupported
    if not operands.array(array).ndim or type(pad_width) is dict:
        raise Unsupported
    widths = np.broadcast_to(np.array(pad_width, object), (array.ndim, 2)).tolist()
    if any(width < 0 for pair in widths for width in integers(pair)):
        raise Unsupported
    kind = kind_of(constant_values)
    if array.dtype.kind in "iub" and result_type(np.add, array.dtype, kind).kind == "f":
        raise Unsupported
    with operands.unless_it_overflows():
        return ir.add(op.Pad(mode), array, tuple(map(integers, widths)), constant_values)


def repeat(ir: Builder, a: Any, repeats: Any, axis: Any = None) -> Value:
    a = as_value(ir, a)
    if axis is None or not a.ndim:
        a, axis = ir.reshape(a, -1), axis or 0
    return ir.add(op.Repeat(normalize_axis_index(integer(axis), a.ndim)), a, integer(repeats))


def tile(ir: Builder, A: Any, reps: Any) -> Value:
    counts = integers(reps)
    if all(count == 1 for count in counts):
        raise Unsupported  # It then keeps the order of the axes in memory.
    return ir.add(op.Tile(), as_value(ir, A), counts)


def roll(ir: Builder, a: Any, shift: Any, axis: Any = None) -> Value:
    if axis is None:
        return ir.reshape(roll(ir, ravel(ir, a), shift, 0), *a.shape)
    shifts, axes = integers(shift), normalize_axis_tuple(integers(axis), array(a).ndim, None, True)
    if not (count := max(len(shifts), len(axes))) or not {len(shifts), len(axes)} <= {1, count}:
        raise Unsupported
    for number in range(count):
        a = ir.add(op.Roll(axes[number % len(axes)]), a, shifts[number % len(shifts)])
    return array(a)


def triangle(is_lower: bool, ir: Builder, m: Any, k: Any = 0) -> Value:
    if not array(m).ndim:
        raise Unsupported
    return ir.add(op.Triangle(is_lower), m, integer(k))


def diagonal(ir: Builder, a: Any, offset: Any = 0, axis1: Any = 0, axis2: Any = 1) -> Value:
    """It is read-only."""
    view = writeable_diagonal(ir, a, offset, axis1, axis2)
    return ir.add(op.Broadcast(), view, view.shape)


def writeable_diagonal(
    ir: Builder, a: Any, offset: Any = 0, axis1: Any = 0, axis2: Any = 1
) -> Value:
    if array(a).ndim < 2:
        raise Unsupported
    axes, offset = normalize_axis_tuple(integers((axis1, axis2)), a.ndim), integer(offset)
    a = ir.add(op.Transpose((*(i for i in range(a.ndim) if i not in axes), *axes)), a)
    a = ir.index(a, ..., slice(max(-offset, 0), None), slice(max(offset, 0), None))
    square = ir.index(a, ..., *[slice(minimum(*a.shape[-2:]))] * 2)
    return ir.add(op.Diagonal(equation_of("...ii->...i", [square])), square)
