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


class FreeLayouts(NamedTuple):
    """() From here on, nothing counts on the order of a new array's axes in memory."""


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


class Full(NamedTuple):
    """(shape, value or None) Without a value it is not filled."""

    dtype: DType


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


class Round(NamedTuple):
    """(x) Of floats. Ties go to even."""

    decimals: int


class Triangle(NamedTuple):
    """(x, the last diagonal that is kept) Zeros elsewhere."""

    is_lower: bool


class ComplexPart(NamedTuple):
    """(z) A view."""

    name: Literal["real", "imag"]


# Along axes

Reducer: TypeAlias = Literal[
    "sum", "prod", "mean", "max", "min", "any", "all", "var", "std", "norm", "logsumexp"
]


class Reduce(NamedTuple):
    """(x) Halves are reduced in float32, and rounded once."""

    function: Reducer
    axes: tuple[int, ...]
    dtype: DType
    keepdims: bool
    #: For a variance: what is taken from the count, and whether the mean's rounding is undone.
    correction: float = 0
    is_compensated: bool = False
    skips_nan: bool = False


class TopK(NamedTuple):
    """(x) The best values in order, and their indices."""

    axis: int
    k: int
    ranking: Ranking


class FlatArgMax(NamedTuple):
    """(x) The index of the best value in `x.ravel()`, with the shape (1,)."""

    ranking: Ranking


class Cumulative(NamedTuple):
    """(x) Each element joins the total in turn."""

    function: Literal["add", "multiply", "maximum", "minimum", "logaddexp"]
    axis: int
    dtype: DType
    #: The type to which the total is rounded after each element.
    total: DType


class Sort(NamedTuple):
    """(x) NaN counts as the largest."""

    axis: int


class ArgSort(NamedTuple):
    """(x) NaN counts as the largest, and equal values keep their order."""

    axis: int
    is_descending: bool = False


class SearchSorted(NamedTuple):
    """(an ascending vector, values of its type) For each value, how many entries are below it."""

    counts_equals: bool


class Softmax(NamedTuple):
    """(x)"""

    axis: int
    is_log: bool = False


class LayerNorm(NamedTuple):
    """(x, weight or None, bias or None, eps) Over the last axis."""


class RmsNorm(NamedTuple):
    """(x, weight or None, eps) Over the last axis."""


class GroupNorm(NamedTuple):
    """(x, groups, weight or None, bias or None, eps) As PyTorch's. The channels are axis 1."""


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


class Interpolate(NamedTuple):
    """(x, length) As PyTorch resizes floats, without antialiasing."""

    axis: int
    factor: float | None
    method: Literal["linear", "cubic"]
    aligns_corners: bool


class Blend(NamedTuple):
    """(x, indices, weights) Weighted sums of entries, by int64 and float64 of (results, taps)."""

    axis: int


# Products


class MatMul(NamedTuple):
    """(a, b, out, bias, a_zero_point, b_zero_point) `matmill.matmul`. The last four may be None."""

    dtype: DType | None = None
    activation: str | None = None


class MatMulOperator(NamedTuple):
    """(a, b) `a @ b`, whose stack lies in the order of the operands'."""


class GroupedMatMul(NamedTuple):
    """(x, a stack of matrices, ends) Each matrix multiplies the rows from the end before its own.

    Any rows after the last end give zeros.
    """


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
    #: It may also have a pair (before, after) for each axis.
    padding: int | Shape | str | tuple[tuple[int, int], ...]
    dilation: int | Shape
    groups: int
    activation: str | None = None
    channels_last: bool = False
    dtype: DType | None = None


class ConvTranspose(NamedTuple):
    """(x, weight, bias or None) As PyTorch's, with a batch."""

    stride: Shape
    padding: Shape
    dilation: Shape
    output_padding: Shape
    groups: int


class Attention(NamedTuple):
    """(q, k, v, mask, scale, lengths, out) `matmill.attention`. The last four may be None."""

    causal: bool
    ragged: bool = False
    #: Whether its products may round their factors to bfloat16.
    narrows: bool = False


class PagedAttention(NamedTuple):
    """(cache, q, k, v, positions, sequences, table, sinks or None, rotations) Causal, in float32.

    It stores the new keys and values in the cache, whose format follows from its type and is in
    `formats.pages`. q, k and v are (heads, tokens, d), and the result is (tokens, heads, dv). Each
    token has a position and a sequence, whose row of the table lists its pages. The tokens of one
    sequence stand together and in order. The rotations are none, or the cosines and sines for q and
    then for k, by which the two halves of each head are turned first.
    """

    layer: int
    scale: float
    #: A token sees so many keys at most, with its own.
    window: int | None = None
    softcap: float | None = None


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


class Pick(NamedTuple):
    """(x, an index without axes) The entry at an index that is known only at run time."""

    axis: int


class StridedView(NamedTuple):
    """(x) Other elements of a new, dense array. The strides and the offset count bytes."""

    shape: Shape
    strides: tuple[int, ...]
    offset: int


class Reinterpret(NamedTuple):
    """(x) Its bits, as another type of the same size."""

    dtype: DType


class Diagonal(NamedTuple):
    """(x) An `einsum` of one operand that sums nothing."""

    equation: Equation


# Moving values


class Index(NamedTuple):
    """(x, entries) `x[entries]`, whose arrays are of integers. Without any it is a view."""


class Assign(NamedTuple):
    """(x, entries, source) `x[entries] = source`, as if all of the source were read first.

    One entry may be a mask, if the source is the same for all that it selects.
    """

    #: Whether to refuse overlapping vectors, of which NumPy reads what it has just written.
    as_numpy: bool = False
    #: What combines the source with the old values, once for each time that an index comes.
    function: str | None = None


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


class TakeAlong(NamedTuple):
    """(x, indices) `np.take_along_axis`"""

    axis: int


class PutAlong(NamedTuple):
    """(x, indices, source) `np.put_along_axis`, with a function as for `Assign`."""

    axis: int
    function: str | None = None


class Select(NamedTuple):
    """(x or None, a mask of its shape, count) The first values where the mask is true, in C order.

    Without `x` it gives their flat positions. Zeros stand for any that are missing.
    """


class Repeat(NamedTuple):
    """(x, count) Each element comes so many times in a row."""

    axis: int


class Tile(NamedTuple):
    """(x, counts) `np.tile`"""


class Roll(NamedTuple):
    """(x, shift)"""

    axis: int


class Copy(NamedTuple):
    """(x)"""

    dtype: DType
    order: Literal["C", "F", "K"]


class Contiguous(NamedTuple):
    """(x) `x` if it lies in C order without gaps, and else a copy that does."""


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
    """(x, a pair of widths for each axis, value) The value counts only if it is "constant"."""

    mode: Literal["constant", "edge", "reflect", "symmetric", "wrap"] = "constant"


# Loops and branches. What is carried is a copy, which keeps its shape and type.


class Scan(NamedTuple):
    """(step, carry, xs) The last carry, and then the ys. `step` is a region from both to both."""

    is_reversed: bool = False


class While(NamedTuple):
    """(condition, body, state) Both regions take the state."""


class If(NamedTuple):
    """(condition, then, otherwise) The regions take nothing, and give arrays that are alike."""


class Recurrent(NamedTuple):
    """(x, state, weights, biases) One layer in one direction, with PyTorch's order of gates.

    `x` is (steps, batch, features). The state is (h,) or (h, c). The weights, which may be packed,
    and the biases, which may be None, are for `x` and for h. A third weight projects h. It gives
    each step's h, and then the last state.
    """

    cell: Literal["lstm", "gru", "tanh", "relu"]
    is_reversed: bool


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
