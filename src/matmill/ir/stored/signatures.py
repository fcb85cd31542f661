"""What each operator takes. Lowerings trust their front ends for this, but no file is trusted.

Operands and attributes are matched against annotations. The classes here stand for kinds of
operands, and have no instances.
"""

from collections.abc import Hashable
from types import EllipsisType, UnionType
from typing import Any, Literal, Union, get_args, get_origin

import numpy as np

from matmill.expr.functions import FUNCTIONS
from matmill.formats.elements import DTYPES, is_real
from matmill.ir import operators as op
from matmill.ir.graph import Formula, Number, Region, Value
from matmill.ir.subscripts import MOST_OPERANDS, Equation
from matmill.jit.types import Type
from matmill.typing import Activation

#: No length or offset reaches it, and sums and products of a few fit in a word.
_LARGEST = 1 << 47
_OF_MIXED_TYPES = ("cast", "saturate", "where", "rescale")


class Plain:
    """An array."""


class Prepacked:
    """A `Packed`."""


class Integer:
    """A constant of any size."""


Either = Plain | Prepacked
Size = int | Formula
Scalar = Integer | bool | float | complex | np.generic | Formula | Number
Operand = Plain | Scalar
_Sizes = tuple[Size, ...]
_Arrays = tuple[Plain, ...]
_Entries = tuple[Plain | Size | slice | EllipsisType | None, ...]
_ONE, _TWO = tuple[Plain], tuple[Plain, Plain]
_FOUR = tuple[Plain, Plain, Plain, Plain]
_Maybe = Operand | None

OPERANDS: dict[type, Any] = {
    **dict.fromkeys((op.AsType, op.Round, op.ComplexPart, op.Reduce, op.TopK), _ONE),
    **dict.fromkeys((op.FlatArgMax, op.Cumulative, op.Sort, op.ArgSort, op.Softmax), _ONE),
    **dict.fromkeys((op.StridedView, op.Diagonal, op.Copy, op.Contiguous, op.Ravel), _ONE),
    **dict.fromkeys((op.SearchSorted, op.Pick, op.Store, op.Take, op.TakeAlong), _TWO),
    **dict.fromkeys((op.Triangle, op.ResizeNearest, op.Interpolate), tuple[Plain, Size]),
    **dict.fromkeys((op.Windows, op.CheckIndices, op.Repeat, op.Roll), tuple[Plain, Size]),
    **dict.fromkeys((op.Pool, op.Reshape, op.Broadcast, op.Tile), tuple[Plain, _Sizes]),
    **dict.fromkeys((op.Require, op.Iota), tuple[Size]),
    op.Blend: tuple[Plain, Plain, Plain],
    op.Reinterpret: _ONE,
    **dict.fromkeys((op.Constant, op.FreeLayouts), tuple[()]),
    op.FromNumber: tuple[Operand],
    op.Full: tuple[_Sizes, Operand],
    op.FullLike: tuple[Plain, Operand],
    op.Elementwise: tuple[Operand, ...],
    op.Clip: tuple[Operand, _Maybe, _Maybe],
    op.Power: tuple[Operand, Operand],
    op.LayerNorm: tuple[Plain, _Maybe, _Maybe, Operand],
    op.RmsNorm: tuple[Plain, _Maybe, Operand],
    op.GroupNorm: tuple[Plain, Size, Plain | None, Plain | None, Operand],
    op.MatMul: tuple[Either, Either, Plain | None, _Maybe, _Maybe, _Maybe],
    op.MatMulOperator: tuple[Either, Either],
    op.Einsum: tuple[tuple[Either, ...], Plain | None],
    op.Conv: tuple[Plain, tuple[Either | None, ...], Plain | None],
    op.ConvTranspose: tuple[Plain, Plain, Plain | None],
    op.Attention: tuple[Plain, Plain, Plain, Plain | None, _Maybe, _Maybe, Plain | None],
    op.PagedAttention: tuple[
        Plain, Plain, Plain, Plain, Plain, Plain, Plain, Plain | None, tuple[()] | _FOUR
    ],
    op.GroupedMatMul: tuple[Plain, Either, Plain],
    op.Transpose: tuple[Either],
    op.Index: tuple[Plain, _Entries],
    op.Assign: tuple[Plain, _Entries, Operand],
    op.PutAlong: tuple[Plain, Plain, Operand],
    op.Select: tuple[Plain | None, Plain, Size],
    op.Materialize: tuple[Plain, _Sizes | None, _Arrays],
    op.Concatenate: _Arrays,
    op.Pad: tuple[Plain, tuple[tuple[Size, Size], ...], _Maybe],
    op.Scan: tuple[Region, _Arrays, _Arrays],
    op.While: tuple[Region, Region, _Arrays],
    op.If: tuple[Plain, Region, Region],
    op.Recurrent: tuple[Plain, _Arrays, tuple[Either, ...], tuple[Plain | None, Plain | None]],
    op.Channels: tuple[Prepacked, Plain],
    op.PackedIndex: tuple[Prepacked, tuple[Operand | slice | EllipsisType, ...]],
    op.PackedConcatenate: tuple[Prepacked, ...],
    op.PackedReorder: tuple[Prepacked],
}


def conforms(x: Any, annotation: Any) -> bool:
    origin, options = get_origin(annotation) or annotation, get_args(annotation)
    if origin in (Union, UnionType):
        return any(conforms(x, option) for option in options)
    if origin is Literal:
        return type(x) is str and x in options
    if origin is tuple:
        if type(x) is tuple and ... in options:
            options = options[:1] * len(x)
        return type(x) is tuple and len(x) == len(options) and all(map(conforms, x, options))
    if type(x) is Value:
        return origin is (Plain if x.header is None else Prepacked)
    if type(x) is int:
        return origin is Integer or (origin in (int, float, Hashable) and abs(x) <= _LARGEST)
    if origin is Type:
        return type(x) is Type and x in DTYPES
    return origin is not int and isinstance(x, origin)


def is_valid(operator: op.Operator, inputs: tuple[Any, ...]) -> bool:
    """Whether the operands suit it, and its attributes suit their ranks and types."""
    if not conforms(inputs, OPERANDS[type(operator)]):
        return False
    x = inputs[0] if inputs else None
    may_wrap = type(operator) in (op.Softmax, op.Concatenate)
    if hasattr(operator, "axis") and not (x and -x.ndim * may_wrap <= operator.axis < x.ndim):
        return False
    if getattr(operator, "activation", None) not in (None, *get_args(Activation)):
        return False
    return _has_valid_details(operator, x, inputs)


def _has_valid_details(operator: op.Operator, x: Any, inputs: tuple[Any, ...]) -> bool:
    match operator:
        case op.Elementwise(function):
            return bool(inputs) and (function in FUNCTIONS or function in _OF_MIXED_TYPES)
        case op.Assign(function=function) | op.PutAlong(function=function):
            return function is None or function in FUNCTIONS
        case op.Transpose(axes) if x.header:
            return axes == (*range(x.ndim - 2), *reversed(range(x.ndim)[-2:]))
        case op.Transpose(axes):
            return sorted(axes) == list(range(x.ndim))
        case op.Reduce(axes=axes):
            return sorted(axes) == sorted(set(axes) & set(range(x.ndim)))
        case op.PackedReorder(order):
            return sorted(order) == list(range(len(order)))
        case op.ComplexPart():
            return bool(x.dtype.kind == "c")
        case op.Windows(step=step):
            return step > 0
        case op.Pick():
            return not inputs[1].ndim and inputs[1].dtype.kind in "iu"
        case op.Take() | op.TakeAlong() | op.Channels():
            return inputs[1].dtype.kind in "iub"
        case op.Select():
            return bool(inputs[1].dtype.kind == "b")
        case op.SearchSorted():
            return bool(x.ndim == 1 and x.dtype == inputs[1].dtype)
        case op.Interpolate():
            return x.dtype in (np.float32, np.float64)
        case op.Blend():
            is_table = inputs[1].ndim == inputs[2].ndim == 2 and inputs[1].dtype.kind == "i"
            return (
                is_table and x.dtype in (np.float32, np.float64) and inputs[2].dtype == np.float64
            )
        case op.Reinterpret(dtype):
            return bool(dtype.itemsize == x.dtype.itemsize and dtype.kind != "b")
        case op.StridedView(shape, strides, offset):
            steps = (step % x.dtype.itemsize for step in (*strides, offset))
            return len(shape) == len(strides) and not any(steps)
        case op.Diagonal(equation):
            return _suits(equation, inputs)
        case op.Einsum(equation=equation, optimize=how):
            is_path = conforms(how, tuple[Literal["einsum_path"] | tuple[int, ...], ...])
            return _suits(equation, x) and (is_path or conforms(how, bool | None))
        case op.Pool(kernel=kernel, stride=stride, padding=padding, dilation=dilation):
            rank = len(inputs[1])
            fits = kernel is None or _are_steps(rank, (kernel, stride, dilation), (padding,))
            of_integers = x.dtype.kind in "iu" and operator.function == "max" and not any(padding)
            return fits and 0 < rank <= x.ndim and (is_real(x.dtype) or of_integers)
        case op.ConvTranspose(stride, padding, dilation, extra, groups):
            fits = _are_steps(x.ndim - 2, (stride, dilation), (padding, extra))
            return fits and groups > 0 and 2 < x.ndim == inputs[1].ndim and is_real(x.dtype)
        case op.Conv(packing=packing, padding=padding):
            is_plain = conforms(inputs[1], tuple[Plain] | tuple[Plain, None, None])
            pairs = padding if type(padding) is tuple and tuple in map(type, padding) else ()
            return is_plain == (packing is None) and _are_steps(2, (), pairs)
    return True


def _suits(equation: Equation, operands: tuple[Value, ...]) -> bool:
    labels = {label for each in equation.inputs for label in each}
    is_output = sorted(equation.output) == sorted(labels.intersection(equation.output))
    ranks = [x.ndim for x in operands]
    return is_output and list(map(len, equation.inputs)) == ranks and len(ranks) <= MOST_OPERANDS


def _are_steps(rank: int, steps: tuple[Any, ...], amounts: tuple[Any, ...]) -> bool:
    """Whether each has a number for each axis: from 1 up for a step, and from 0 for an amount."""
    return all(
        len(each) == rank and min(each, default=least) >= least
        for least, group in ((1, steps), (0, amounts))
        for each in group
    )
