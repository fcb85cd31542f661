"""The operators of the IR, with their attributes. Each docstring starts with the inputs.

Axes count from 0. Where nothing else is said, shapes, errors and layouts are NumPy's.
`compiler/lowering.py` names the one function that checks and lowers each.
"""

from collections.abc import Hashable
from typing import Any, Literal, NamedTuple, TypeAlias

from matmill.expr.reductions import Ranking
from matmill.formats.elements import DType
from matmill.ir.subscripts import Equation
from matmill.jit.types import Type
from matmill.layout.axes import Shape

#: One of the named tuples below.
Operator: TypeAlias = Any


class Require(NamedTuple):
    """(size) The graph holds only for calls in which the size lies within these bounds."""

    low: int
    high: int


class RequireTrait(NamedTuple):
    """(packed) The same for an attribute of a `Packed`."""

    name: str
    value: Hashable


# New arrays


class Constant(NamedTuple):
    """()"""

    content: bytes
    dtype: DType
    shape: Shape


class FromNumber(NamedTuple):
    """(number) An array of no axes. A scalar of NumPy's keeps its own type."""

    dtype: DType


class Iota(NamedTuple):
    """(length) 0, 1, 2 and so on, as int64."""


class FullLike(NamedTuple):
    """(x, value or None) Without a value it is not filled."""

    dtype: DType
    order: Literal["A", "K"] = "K"


# Element by element


class Typing(NamedTuple):
    dtype: DType
    #: The type in which it is computed.
    working: Type
    #: What a Python number among the operands becomes.
    numbers: DType


class Elementwise(NamedTuple):
    """(*operands) One of `expr.functions`, or "cast"."""

    function: str
    types: Typing
    detail: str = ""
    #: Whether it is to be stored into an operand, and so must keep to that one's view.
    is_in_place: bool = False


class AsType(NamedTuple):
    """(x) A cast whose layout is that of `astype`."""

    dtype: DType


class Clip(NamedTuple):
    """(x, low or None, high or None)"""

    dtype: DType


class Power(NamedTuple):
    """(x, exponent) A small constant exponent becomes products and roots."""

    dtype: DType


class ComplexPart(NamedTuple):
    """(z) A view."""

    name: Literal["real", "imag"]


# Along axes

Reducer: TypeAlias = Literal["sum", "mean", "max", "min", "any", "all", "var", "std", "norm"]


class Reduce(NamedTuple):
    """(x) Halves are reduced in float32, and rounded once."""

    function: Reducer
    axes: tuple[int, ...]
    dtype: DType
    keepdims: bool
    #: For a variance: what is taken from the count, and whether the mean's rounding is undone.
    correction: float = 0
    is_compensated: bool = False


class TopK(NamedTuple):
    """(x) The best values in order, and their indices."""

    axis: int
    k: int
    ranking: Ranking


class FlatArgMax(NamedTuple):
    """(x) The index of the best value in `x.ravel()`, with the shape (1,)."""

    ranking: Ranking


class CumSum(NamedTuple):
    """(x)"""

    axis: int


class Softmax(NamedTuple):
    """(x)"""

    axis: int
    is_log: bool = False


class LayerNorm(NamedTuple):
    """(x, weight or None, bias or None, eps) Over the last axis."""


class RmsNorm(NamedTuple):
    """(x, weight or None, eps) Over the last axis."""


class Pool(NamedTuple):
    """(x, the lengths of the result's last axes) As PyTorch pools."""

    function: Literal["max", "mean"]
    #: None for windows that divide the axes evenly. All that follows is then ignored.
    kernel: Shape | None
    stride: Shape = ()
    padding: Shape = ()
    dilation: Shape = ()
    ceil_mode: bool = False
    counts_padding: bool = True
    divisor: int | None = None


class ResizeNearest(NamedTuple):
    """(x, length) As PyTorch resizes."""

    axis: int
    factor: float | None


# Products


class MatMul(NamedTuple):
    """(a, b, out, bias, a_zero_point, b_zero_point) `matmill.matmul`. The last four may be None."""

    dtype: DType | None = None
    activation: str | None = None


class MatMulOperator(NamedTuple):
    """(a, b) `a @ b`, whose stack lies in the order of the operands'."""


class Einsum(NamedTuple):
    """(operands, out or None)"""

    #: For errors.
    function: Literal["einsum", "tensordot"]
    equation: Equation
    dtype: DType | None
    optimize: Hashable
    #: The result's layout: the quickest, C order, or what `np.einsum` gives for these
    #: subscripts and this `optimize`.
    order: Literal["any", "C"] | tuple[str, bool] = "any"


class Conv(NamedTuple):
    """(x, weights, bias or None) `matmill.conv`. The weights are an array or a `PackedConv`'s."""

    #: The shape and the algorithm of a `PackedConv`.
    packing: tuple[Shape, str] | None
    stride: int | Shape
    padding: int | Shape | str
    dilation: int | Shape
    groups: int
    activation: str | None = None
    channels_last: bool = False
    dtype: DType | None = None


class Attention(NamedTuple):
    """(q, k, v, mask, scale, lengths, out) `matmill.attention`. The last four may be None."""

    causal: bool


# Views


class Transpose(NamedTuple):
    """(x) A `Packed` can only have its last two axes exchanged."""

    axes: tuple[int, ...]


class Reshape(NamedTuple):
    """(x, lengths) A copy if no strides can do it."""


class Broadcast(NamedTuple):
    """(x, shape) It is read-only."""


class Windows(NamedTuple):
    """(x, size) Sliding along one axis. They are a new last one."""

    axis: int
    step: int = 1


class Diagonal(NamedTuple):
    """(x) An `einsum` of one operand that sums nothing."""

    equation: Equation


# Moving values


class Index(NamedTuple):
    """(x, entries) `x[entries]`, with at most one array among them. Without one it is a view."""


class Assign(NamedTuple):
    """(x, entries, source) `x[entries] = source`, as if all of the source were read first."""

    #: Whether to refuse overlapping vectors, of which NumPy reads what it has just written.
    as_numpy: bool = False


class Store(NamedTuple):
    """(destination, source) Between checked arrays of one shape, whose items may be of any kind."""


class CheckIndices(NamedTuple):
    """(indices, length) The same as int64. The program raises if one is out of range."""

    #: It has the fields `index` and `length`.
    message: str
    #: With IndexError, negative ones count from the end.
    error: type[Exception]


class Take(NamedTuple):
    """(x, indices)"""

    axis: int


class Copy(NamedTuple):
    """(x)"""

    dtype: DType
    order: Literal["C", "F", "K"]


class Ravel(NamedTuple):
    """(x)"""


class Materialize(NamedTuple):
    """(x, strides or None, others) `x`, or a copy if it shares memory with one of the others.

    Given strides, which count items, it also is a whole new array that has them.
    """


class Concatenate(NamedTuple):
    """(*arrays)"""

    axis: int


class Pad(NamedTuple):
    """(x, a pair of widths for each axis, value)"""


# Packed operands


class Channels(NamedTuple):
    """(packed, indices) `Packed.channels`"""

    dtype: DType


class PackedIndex(NamedTuple):
    """(packed, entries) `packed[entries]`"""


class PackedConcatenate(NamedTuple):
    """(*packed) `matmill.concatenate`"""


class PackedReorder(NamedTuple):
    """(packed) With each `len(order)` neighbouring channels in that order."""

    order: tuple[int, ...]
