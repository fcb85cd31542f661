"""What a lowering is given: one node, and the steps that it can be made of.

Each step on `Known` tensors is done at once. Any other adds to the IR, and keeps the formulas of
its result's lengths, so that `Shape` can tell them.
"""

import itertools
import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import partial, reduce
from typing import Any

import numpy as np

from matmill.expr.functions import FUNCTIONS
from matmill.formats.elements import DTYPES, Array, DType, arithmetic, element_of, has_element
from matmill.frontends.onnx import sizes
from matmill.frontends.onnx.nodes import Node
from matmill.frontends.onnx.sizes import NoFormula, broadcast_shape
from matmill.frontends.onnx.tensors import Known, Tensor, Unknown
from matmill.ir import operators as op
from matmill.ir.graph import Region, Value
from matmill.ir.promotion import BOOL, INDEX, typing
from matmill.layout.axes import MOST_AXES, Shape
from matmill.layout.sizes import Dim, hint, is_symbolic
from matmill.program.files import LONGEST_AXIS

#: A `Known` may grow to so many elements. A larger one is left to the program.
_LARGEST_GROWN = 1 << 16
#: No shape has so many elements. Formulas take a thousand times as long as numbers.
MOST_FORMULAS = 256
#: NumPy gives the same bits for these as the kernels do.
_EXACT: dict[str, Callable[..., Any]] = {
    name: getattr(np, name) for name in (*sizes.FORMULAS, "sqrt", "reciprocal") if hasattr(np, name)
}
_EXACT["truncated_quotient"] = lambda a, b: (a - np.fmod(a, b)) // b


class Math:
    """The element-wise functions in one type, by their names in `expr.functions`."""

    def __init__(self, site: "Site", dtype: DType) -> None:
        self._site, self.dtype = site, dtype

    def __getattr__(self, function: str) -> Callable[..., Tensor]:
        return partial(self._site.step, function, self.dtype)

    def clip(self, x: Any, low: Any, high: Any) -> Tensor:
        return self.minimum(self.maximum(x, low), high)


class Site:
    def __init__(
        self,
        stage: Any,
        node: Node,
        answers: Mapping[int, Sequence[Any]] | None = None,
        caller: Hashable = None,
    ) -> None:
        """`answers` has what earlier stages have computed for its reads, by their order."""
        self.stage, self.ir, self.node, self.opset = stage, stage.ir, node, node.opset
        self._answers, self.reads, self.has_waited = answers or {}, 0, bool(answers)
        #: It tells the uses of one node apart: in the calls of a function, or unrolled turns.
        self.identity = caller, node

    def wants(self, output: int) -> bool:
        return any(self.node.outputs[output : output + 1])

    # Elements that the translation depends on. If a program must compute them, the node is
    # translated again in the next stage.

    def sizes(self, *given: Any) -> list[Any]:
        """For each tensor or attribute, a flat list of integers and `Dim`s. None stays None."""
        arrays = self._read(given, as_sizes=True)
        return [
            x if x is None else [y if type(y) is Dim else int(y) for y in x.flat] for x in arrays
        ]

    def size(self, x: Any) -> int:
        ((size,),) = self.sizes(x)
        return size  # type: ignore[no-any-return]

    def constants(self, *given: Any) -> list[Any]:
        """For each, a flat list of Python's numbers, to which the stage is tied."""
        arrays = self._read(given, as_sizes=False)
        lists = (x if x is None else x.reshape(-1).tolist() for x in arrays)
        return [x and [int(y) if type(y) is Dim else y for y in x] for x in lists]

    def constant(self, x: Any) -> Any:
        ((number,),) = self.constants(x)
        return number

    def _read(self, given: Sequence[Any], as_sizes: bool) -> list[Any]:
        self.reads += 1
        if self.reads in self._answers:
            answers = map(self.stage.resumed, self._answers[self.reads])
            given = [x if y is None else y for x, y in zip(given, answers, strict=True)]
        if Value in map(type, given):
            raise Unknown(tuple(x if type(x) is Value else None for x in given), as_sizes)
        return [
            x.array if isinstance(x, Known) else x if x is None else np.array(x, object)
            for x in given
        ]

    # The IR

    def add(self, operator: op.Operator, *inputs: Any, shape: Sequence[int | None] | None) -> Any:
        """`shape` has the formulas of the result's lengths, and None for any that it lacks."""
        return self.shaped(self.ir.add(operator, *self.operand(inputs)), shape)

    def shaped(self, x: Value, shape: Sequence[int | None] | None) -> Value:
        if shape is not None:
            shape = tuple(x.shape[axis] if n is None else n for axis, n in enumerate(shape))
            if tuple(map(hint, shape)) != self.ir.example.operand(x).shape:
                raise ValueError("the shapes of its inputs do not suit one another")
            x.assume_shape(shape)
        check_shape(x.shape)
        return x

    def operand(self, x: Any) -> Any:
        if type(x) is tuple:
            return tuple(map(self.operand, x))
        return self.value(x) if hasattr(x, "ndim") and not isinstance(x, np.generic) else x

    def value(self, x: Tensor) -> Value:
        if type(x) is Value:
            return x
        check_element(x.dtype)
        if not x.is_symbolic:
            return self.stage.held(x.array)  # type: ignore[no-any-return]
        scalars = [self.cast(self.ir.add(op.FromNumber(INDEX), y), x.dtype) for y in x.array.flat]
        vector = self.concatenate([self.reshape(y, 1) for y in scalars], 0)
        return self.reshape(vector, *x.shape) if x.ndim else scalars[0]  # type: ignore[no-any-return]

    def region(self, body: Callable[..., Sequence[Tensor]], *like: Tensor) -> Region:
        def shaped_body(*parameters: Value) -> list[Value]:
            given = map(self.shaped, parameters, (x.shape for x in like))
            return list(map(self.value, body(*given)))

        outer, self.stage.of_masks = self.stage.of_masks, {}
        try:
            return self.ir.region(shaped_body, *map(self.value, like))  # type: ignore[no-any-return]
        finally:
            self.stage.of_masks = outer

    def scan(self, step: Region, carry: Sequence[Tensor], xs: Sequence[Tensor]) -> list[Value]:
        made = self.ir.add_any(op.Scan(), step, *self.operand((tuple(carry), tuple(xs))))
        stacked = [(xs[0].shape[0], *self.outside(y.shape)) for y in step.results[len(carry) :]]
        return list(map(self.shaped, made, [*(x.shape for x in carry), *stacked]))

    def outside(self, shape: Shape) -> list[int | None]:
        """The lengths of a region's value, without those whose formulas end with the region."""
        return [n if self.stage.is_of_inputs(n) else None for n in shape]

    # Element by element

    def math(self, dtype: Any) -> Math:
        return Math(self, np.dtype(dtype))

    def wide_math(self, x: Tensor) -> Math:
        """For the steps within an operator. A half is rounded only once, when that ends."""
        return Math(self, working_type(x.dtype))

    def step(self, function: str, dtype: DType, *operands: Any) -> Tensor:
        """The operands, which may be numbers and sizes, are converted to `dtype`."""
        check_element(dtype)
        tensors = [x if hasattr(x, "ndim") else _scalar(x, dtype) for x in operands]
        shape = broadcast_shape(*(x.shape for x in tensors))
        result = BOOL if function in FUNCTIONS and FUNCTIONS[function].tests else dtype
        if self._stays_known(tensors, shape) and (known := _computed(function, dtype, tensors)):
            return Known(known[0], result)
        rank = max((x.ndim for x in tensors if not _is_number(x)), default=0)
        given = (x.array.flat[0] if _is_number(x) and x.ndim <= rank else x for x in tensors)
        return self.add(
            op.Elementwise(function, typing(function, result, dtype)), *given, shape=shape
        )

    def cast(self, x: Tensor, dtype: Any) -> Tensor:
        if x.dtype == (dtype := np.dtype(dtype)):
            return x
        check_element(dtype)
        if isinstance(x, Known) and not x.is_symbolic:
            with np.errstate(all="ignore"):
                return Known(x.array.astype(dtype))
        if isinstance(x, Known) and dtype == BOOL:
            return self.math(x.dtype).not_equal(x, 0)
        if isinstance(x, Known) and _hold_in(x.array, dtype):
            return Known(x.array, dtype)
        return self.shaped(self.ir.cast(self.value(x), dtype), x.shape)

    def full(self, shape: Shape, value: Any, dtype: Any) -> Tensor:
        return self.broadcast(_scalar(value, np.dtype(dtype)), shape)

    def iota(self, length: int, axes_after: int = 0) -> Tensor:
        """0, 1, 2 and so on, along an axis that has so many others after it."""
        check_shape((length,))
        is_short = type(length) is int and length <= _LARGEST_GROWN
        numbers = (
            Known(np.arange(length)) if is_short else self.add(op.Iota(), length, shape=[length])
        )
        return self.index(numbers, ..., *[None] * axes_after)

    # Moving elements

    def reshape(self, x: Tensor, *shape: int) -> Tensor:
        if len(shape) == x.ndim and all(map(_is_same_formula, shape, x.shape)):
            return x
        if isinstance(x, Known) and not is_symbolic(shape):
            return Known(x.array.reshape(shape), x.dtype)
        return self.add(op.Reshape(), x, shape, shape=shape)

    def transpose(self, x: Tensor, *axes: int) -> Tensor:
        if sorted(axes) != list(range(x.ndim)):
            raise ValueError(f"{list(axes)} is no order of {x.ndim} axes")
        if isinstance(x, Known):
            return Known(x.array.transpose(axes), x.dtype)
        return self.add(op.Transpose(axes), x, shape=[x.shape[axis] for axis in axes])

    def moved(self, x: Tensor, source: int, destination: int) -> Tensor:
        others = [axis for axis in range(x.ndim) if axis != axis_of(x, source)]
        others.insert(axis_of(x, destination), axis_of(x, source))
        return x if others == sorted(others) else self.transpose(x, *others)

    def broadcast(self, x: Tensor, shape: Shape) -> Tensor:
        check_shape(shape := tuple(shape))
        if len(shape) == x.ndim and all(map(_is_same_formula, shape, x.shape)):
            return x
        if self._stays_known([x], shape):
            return Known(np.broadcast_to(x.array, shape), x.dtype)
        return self.add(op.Broadcast(), x, shape, shape=shape)

    def index(self, x: Tensor, *entries: Any) -> Tensor:
        """By integers, None, an ellipsis, and slices that lie within their axes."""
        if all(entry is ... for entry in entries):
            return x
        parts = (y for z in entries for y in ((z.start, z.stop) if type(z) is slice else (z,)))
        if isinstance(x, Known) and not is_symbolic(parts):
            return Known(x.array[entries if _has_ellipsis(entries) else (*entries, ...)], x.dtype)
        return self.add(op.Index(), x, entries, shape=_indexed_shape(x.shape, entries))

    def along(self, x: Tensor, axis: int, entry: Any) -> Tensor:
        return self.index(x, *[slice(None)] * axis_of(x, axis), entry)

    def split(self, x: Tensor, axis: int, lengths: Sequence[int]) -> list[Tensor]:
        ends = itertools.pairwise(itertools.accumulate(lengths, initial=0))
        return [self.along(x, axis, slice(*pair)) for pair in ends]

    def flip(self, x: Tensor, axis: int) -> Tensor:
        return self.along(x, axis, slice(None, None, -1))

    def concatenate(self, parts: Sequence[Tensor], axis: int) -> Tensor:
        axis, dtype = axis_of(parts[0], axis), common_type(*parts)
        if len(parts) == 1:
            return parts[0]
        if len({x.ndim for x in parts}) > 1:
            raise ValueError(f"it joins tensors of the ranks {[x.ndim for x in parts]}")
        columns = zip(*(x.shape for x in parts), strict=True)
        shape = [sum(own) if i == axis else _plainest(own) for i, own in enumerate(columns)]
        if self._stays_known(parts, tuple(shape)):
            return Known(np.concatenate([x.array for x in parts], axis), dtype)
        return self.add(op.Concatenate(axis), *parts, shape=shape)

    def stack(self, parts: Sequence[Tensor], axis: int) -> Tensor:
        spread = (self.moved(self.index(x, None), 0, axis) for x in parts)
        return self.concatenate(list(spread), axis)

    def take(self, x: Tensor, indices: Tensor, axis: int) -> Tensor:
        axis = axis_of(x, axis)
        if indices.dtype.kind != "i":
            raise TypeError(f"its indices are of {indices.dtype}")
        if isinstance(indices, Known) and not indices.ndim:
            index = indices.array.item()
            return self.along(x, axis, index)
        shape = (*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :])
        if self._stays_known([x, indices], shape) and not indices.is_symbolic:
            return Known(x.array.take(indices.array, axis), x.dtype)
        return self.add(op.Take(axis), x, indices, shape=shape)

    def pad(
        self, x: Tensor, widths: Sequence[Any], value: Any = 0, mode: Any = "constant"
    ) -> Tensor:
        """`widths` has (before, after) for the last axes."""
        pairs = ((0, 0),) * (x.ndim - len(widths)) + tuple(map(tuple, widths))
        if all(type(n) is int and not n for pair in pairs for n in pair):
            return x
        shape = [length + sum(pair) for length, pair in zip(x.shape, pairs, strict=True)]
        check_shape(tuple(shape))
        return self.add(op.Pad(mode), x, pairs, value, shape=shape)

    def reduce(
        self, function: Any, x: Tensor, axes: Sequence[int], keepdims: bool = True
    ) -> Tensor:
        axes = axes_of(x, axes)
        shape = [1 if i in axes else n for i, n in enumerate(x.shape) if keepdims or i not in axes]
        if not axes:
            return x
        is_shape = isinstance(x, Known) and x.dtype.kind == "i" and x.ndim == 1
        if is_shape and function in _JOINS and 1 <= x.size <= MOST_FORMULAS:
            join = partial(self.step, _JOINS[function], x.dtype)
            return self.reshape(reduce(join, (self.index(x, i) for i in range(x.size))), *shape)
        dtype = BOOL if function in ("any", "all") else x.dtype
        return self.add(op.Reduce(function, tuple(sorted(axes)), dtype, keepdims), x, shape=shape)

    def product(
        self, a: Tensor, b: Any, bias: Any = None, dtype: Any = None, *points: Any
    ) -> Tensor:
        """`a @ b`. The points are the zero points of the two, if they are integers."""
        rows, columns = a.shape[-2:-1], b.shape[-1:] if b.ndim > 1 else ()
        shape = (*broadcast_shape(a.shape[:-2], b.shape[:-2]), *rows, *columns)
        dtype = a.dtype if dtype is None else np.dtype(dtype)
        given = a, self.stage.factor(b), None, bias, *(points or (None, None))
        return self.add(op.MatMul(dtype), *given, shape=shape)

    def _stays_known(self, tensors: Sequence[Tensor], shape: Shape) -> bool:
        if not all(isinstance(x, Known) for x in tensors) or is_symbolic(shape):
            return False
        if any(x.is_symbolic for x in tensors):
            return math.prod(shape) <= MOST_FORMULAS
        return math.prod(shape) <= max(_LARGEST_GROWN, *(x.size for x in tensors))


_JOINS = {"sum": "add", "prod": "multiply", "max": "maximum", "min": "minimum"}


def axis_of(x: Tensor, axis: int, extra: int = 0) -> int:
    """Counted from 0, among the axes of `x` and so many more."""
    if not -(rank := x.ndim + extra) <= axis < rank:
        raise ValueError(f"there is no axis {axis} among {rank}")
    return int(axis % rank)


def axes_of(x: Tensor, axes: Sequence[int], extra: int = 0) -> list[int]:
    counted = [axis_of(x, axis, extra) for axis in axes]
    if len(set(counted)) < len(counted):
        raise ValueError(f"it names an axis twice, in {list(axes)}")
    return counted


def common_type(*tensors: Tensor) -> DType:
    """ONNX promotes no types."""
    first, *others = dict.fromkeys(x.dtype for x in tensors if x is not None)
    if others:
        raise TypeError(f"its inputs are of both {first} and {others[0]}")
    return first  # type: ignore[no-any-return]


def working_type(dtype: DType) -> DType:
    check_element(dtype)
    return DTYPES[arithmetic(element_of(dtype))]


def check_element(dtype: DType) -> None:
    if not has_element(dtype):
        raise NotImplementedError(f"it has no kernel for {dtype}")


def check_shape(shape: Shape) -> None:
    lengths = tuple(map(hint, shape))
    is_huge = math.prod(filter(None, lengths)) > LONGEST_AXIS
    if is_huge or len(shape) > MOST_AXES or min(lengths, default=0) < 0:
        raise ValueError(f"no array can have the shape {lengths}")


def _scalar(x: Any, dtype: DType) -> Known:
    if type(x) is Dim:
        return Known.of_sizes(x, dtype)
    with np.errstate(over="ignore"):
        return Known(np.array(x, dtype))


def _is_number(x: Tensor) -> bool:
    return type(x) is Known and x.size == 1 and not x.is_symbolic


def _computed(function: str, dtype: DType, tensors: Sequence[Known]) -> list[Array]:
    """The result, or else nothing."""
    if any(x.is_symbolic for x in tensors):
        try:
            result = sizes.applied(function, [x.array for x in tensors])
        except NoFormula:
            return []
        return [result] if dtype == BOOL or _hold_in(result, dtype) else []
    if function not in _EXACT or working_type(dtype).kind != dtype.kind:
        return []
    with np.errstate(all="ignore"):
        return [_EXACT[function](*(x.array.astype(dtype, copy=False) for x in tensors))]


def _hold_in(formulas: Array, dtype: DType) -> bool:
    """Whether a type has these whole numbers exactly. Guards keep that so."""
    if dtype.kind == "f" and dtype.itemsize >= 4:
        low, high = -(2 ** (np.finfo(dtype).nmant + 1)), 2 ** (np.finfo(dtype).nmant + 1)
    elif dtype.kind in "iu":
        low, high = element_of(dtype).bounds
    else:
        return False
    is_wide = dtype == INDEX  # The formulas of a plan have that type themselves.
    return all((is_wide and type(x) is Dim) or low <= x <= high for x in formulas.flat)


def _is_same_formula(a: int, b: int) -> bool:
    return a is b or (type(a) is type(b) is int and a == b)


def _plainest(lengths: Sequence[int]) -> int:
    return next((n for n in lengths if type(n) is int), lengths[0])


def _has_ellipsis(entries: Sequence[Any]) -> bool:
    return any(entry is ... for entry in entries)


def _indexed_shape(shape: Shape, entries: Sequence[Any]) -> list[int]:
    left, result = list(shape), []
    spared = len(shape) - sum(x is not None and x is not ... for x in entries)
    if spared < 0:
        raise ValueError(f"it needs more than {len(shape)} axes")
    for entry in entries:
        if entry is None:
            result.append(1)
        elif entry is ...:
            result, left = result + left[:spared], left[spared:]
        elif (length := left.pop(0)) is not None and type(entry) is slice:
            result.append(_sliced_length(entry, length))
    return result + left


def _sliced_length(entry: slice, length: int) -> int:
    step = entry.step or 1
    first, last = (0, length) if step > 0 else (length - 1, -1)
    start = first if entry.start is None else entry.start
    stop = last if entry.stop is None else entry.stop
    return ((stop - start) * (1 if step > 0 else -1) + abs(step) - 1) // abs(step)
