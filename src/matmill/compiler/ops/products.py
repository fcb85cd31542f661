"""Product nodes: their shapes and types, and the errors of `np.matmul`."""

from functools import partial
from typing import Any, NamedTuple

import numpy as np

from matmill.compiler.buffers import BufferGraph, Tensor, current
from matmill.compiler.ops.complex_numbers import part, part_dtype, unconjugated
from matmill.compiler.ops.elementwise import as_tensor, cast
from matmill.compiler.ops.narrowing import in_bfloat16, takes_bfloat16
from matmill.compiler.ops.packed_parts import line_numbers
from matmill.compiler.ops.stores import check_writeable, store
from matmill.compiler.ops.views import broadcasts, check_plain
from matmill.compiler.orders import following_strides
from matmill.formats.catalog import has_scales
from matmill.formats.elements import DType, arithmetic, element_of, has_element
from matmill.formats.header import Header, lines_first
from matmill.ir.graph import Number, Unsupported
from matmill.ir.product_types import as_zero_point, check_kind, has_kernels, result_dtype
from matmill.ir.promotion import BOOL, kind_of, result_type, value_of
from matmill.jit.types import f32
from matmill.layout.axes import Gather, Shape, Strides, broadcast_shapes
from matmill.layout.sizes import Dim, same, same_shapes, typical
from matmill.lazy import remembered

#: In shorter rows, starting each one costs more than a tile's scattered stores.
_WIDE = 128
#: With fewer rows or a shorter sum, a second triangle is computed as quickly as it is copied.
_WORTH_MIRRORING = 32
_BYTE, _COUNT = np.dtype(np.int8), np.dtype(np.int32)


class Frame(NamedTuple):
    """A result's shape, and which of the axes (rows, columns) it lacks for a vector operand."""

    shape: Shape
    lacks_rows: bool = False
    lacks_columns: bool = False

    @classmethod
    def of(cls, shape: Shape) -> "Frame":
        """The frame of an element-wise result."""
        return cls(shape, len(shape) < 2, not shape)

    @property
    def full_shape(self) -> Shape:
        return self.filled(self.shape, 1)

    def full_axis(self, axis: int) -> int:
        """An axis of `shape` as one of `full_shape`, counted from the end."""
        axes = self.filled(tuple(range(len(self.shape))), -1)
        return axes.index(axis) - len(axes)

    def filled(self, axes: tuple[int, ...], missing: int) -> tuple[int, ...]:
        """A shape or strides, with `missing` for the axes that the result lacks."""
        if self.lacks_columns:
            axes = (*axes, missing)
        return (*axes[:-1], missing, axes[-1]) if self.lacks_rows else axes


class ProductOptions(NamedTuple):
    frame: Frame
    activation: str | None = None
    #: What the node's inputs after the first two are: parameters of `matmul`, or the likes of
    #: "b_sums" and "b_scales" for a packed operand that does not have its own.
    extras: tuple[str, ...] = ()
    gathers: tuple[Gather | None, Gather | None] = (None, None)
    #: For a and b: whether its conjugate is meant.
    conjugates: tuple[bool, bool] = (False, False)
    #: If so, a job that does nothing else computes one triangle, which is then mirrored.
    is_symmetric: bool = False
    #: Whether it is a tiny matrix in runs so short that only a job of its own is fast.
    is_gate: bool = False


def product(
    graph: BufferGraph,
    inputs: tuple[Tensor, ...],
    dtype: DType,
    options: ProductOptions,
    strides: Strides | None = None,
) -> Tensor:
    """A checked product."""
    if (depth := inputs[1].shape[-min(inputs[1].ndim, 2)]) != inputs[0].shape[-1]:
        inputs = _with_one_depth(inputs, depth)
    shape, working = options.frame.shape, arithmetic(element_of(dtype))
    if _is_wide_outer(inputs, dtype, options):
        terms = graph.add("multiply", inputs, shape, dtype, strides, "", working)
        zero = as_tensor(graph, 0.0, dtype)  # A sum starts from it, and so is never -0.
        return graph.add("add", (terms, zero), shape, dtype, strides, "", working)
    factors = inputs[:2]
    if "c" in (kinds := [x.dtype.kind for x in factors]):
        if any(x.header and kind != "c" for x, kind in zip(factors, kinds, strict=True)):
            return _part_by_part(graph, inputs, dtype, options, strides)
        a, b = map(partial(unconjugated, graph), factors, options.gathers)
        inputs = (a or inputs[0], b or inputs[1], *inputs[2:])
        options = options._replace(conjugates=(bool(a), bool(b)))
    if _is_symmetric(graph, inputs, options):
        options = options._replace(is_symmetric=True)
    is_narrowed = working == f32 and takes_bfloat16(inputs[1].header)
    if is_narrowed and not options.gathers[0]:  # A gather counts bytes.
        inputs = in_bfloat16(graph, inputs[0]), *inputs[1:]
    for side, name in enumerate("ab"):
        if (header := inputs[side].header) and header.apart:  # So all parts share their plans.
            numbers = line_numbers(graph, inputs[side])
            plain = inputs[side]._replace(header=header._replace(apart=None))
            inputs = (*inputs[:side], plain, *inputs[side + 1 :], *numbers.values())
            options = options._replace(extras=(*options.extras, *(f"{name}_{x}" for x in numbers)))
    return graph.add("product", inputs, shape, dtype, strides, options, working)


def _with_one_depth(inputs: tuple[Tensor, ...], depth: int) -> tuple[Tensor, ...]:
    """Two formulas are equal by a guard. Plans go by that of `a`, so it gets a constant one."""
    a, *others = inputs
    is_constant = type(depth) is int and not a.header
    return (a._replace(shape=(*a.shape[:-1], depth)), *others) if is_constant else inputs


def _part_by_part(
    graph: BufferGraph, inputs: Any, dtype: DType, options: ProductOptions, strides: Strides | None
) -> Tensor:
    """A complex array by real weights, which stay as they are packed. It is never narrowed."""
    a, b = (
        x._replace(header=x.header and x.header._replace(activations="exact")) for x in inputs[:2]
    )
    bias = inputs[2:]
    shape, real, bare = options.frame.shape, part_dtype(dtype), options._replace(extras=())
    pairs = [
        (part(graph, a, name), b) if a.dtype.kind == "c" else (a, part(graph, b, name))
        for name in ("real", "imag")
    ]
    parts = tuple(product(graph, pair, real, bare) for pair in pairs)
    result = graph.add("complex", parts, shape, dtype, strides, "", element_of(real))
    if not bias:
        return result
    return graph.add("add", (result, *bias), shape, dtype, strides, "", element_of(dtype))


def _is_symmetric(graph: BufferGraph, inputs: tuple[Tensor, ...], options: ProductOptions) -> bool:
    """Whether it is a large matrix times its own transpose, with or without conjugation."""
    a, b, *extras = inputs
    if extras or a.header or b.header or a.dtype != b.dtype:
        return False
    layouts = (a.shape, a.strides), (b.shape, b.strides)
    return are_mirrored(*layouts, options) and graph.start_together(current(a), current(b))


def are_mirrored(
    a: tuple[Shape, Strides], b: tuple[Shape, Strides], options: ProductOptions
) -> bool:
    """Whether factors that lie so would make a large symmetric product, if they began together."""
    is_large = len(a[0]) >= 2 and min(map(typical, a[0][-2:])) >= _WORTH_MIRRORING
    turned = tuple((*x[:-2], *reversed(x[-2:])) for x in b)
    return is_large and a == turned and options.gathers[0] == options.gathers[1]


def _is_wide_outer(inputs: tuple[Tensor, ...], dtype: DType, options: ProductOptions) -> bool:
    """A column by a long row. As element-wise work it is written in one stream, not in tiles."""
    a, b, *_ = inputs
    shape = options.frame.shape
    if a.shape[-1] != 1 or options != ProductOptions(Frame(shape)) or a.header or b.header:
        return False
    is_plain = a.dtype == b.dtype == dtype and dtype in (np.float32, np.float64)
    return is_plain and typical(shape[-1]) >= _WIDE and b.strides[-1] == dtype.itemsize


def matmul(
    graph: BufferGraph,
    a: Any,
    b: Any,
    out: Any = None,
    bias: Any = None,
    a_zero_point: Any = None,
    b_zero_point: Any = None,
    dtype: DType | None = None,
    activation: str | None = None,
) -> Tensor:
    """`matmill.matmul`"""
    if type(a) is not Tensor or type(b) is not Tensor or must_unpack_one(a.header, b.header):
        raise Unsupported
    extras = {}
    if bias is not None:
        extras["bias"] = _as_bias(graph, bias)
    for name, points, x in (("a_zero_point", a_zero_point, a), ("b_zero_point", b_zero_point, b)):
        if points is not None:
            extras[name] = _zero_points(graph, name, points, x.dtype)
    frame, stored_type = checked_product(a, b, out, dtype, activation, extras)
    can_store = out is None or has_element(out.dtype)
    if not (can_store and has_kernels(a, b, stored_type, extras.get("bias"))):
        raise Unsupported
    options = ProductOptions(frame, activation, tuple(extras))
    result = product(graph, (a, b, *extras.values()), stored_type, options)
    if out is None:
        return result
    check_writeable(out)
    store(graph, out, result if stored_type == out.dtype else cast(graph, result, stored_type))
    stored: Tensor = out
    return stored


def operator_product(graph: BufferGraph, a: Tensor, b: Tensor) -> Tensor:
    """`a @ b`: matmill's if one is packed, and otherwise with NumPy's type and layout."""
    if a.dtype == b.dtype == BOOL:
        counts = matmul(graph, cast(graph, a, _BYTE), cast(graph, b, _BYTE), dtype=_COUNT)
        return cast(graph, counts, BOOL)
    dtype, options, strides = _operator_result(_without_memory(a), _without_memory(b))
    return product(graph, (a, b), dtype, options, strides)


def _without_memory(x: Tensor) -> tuple[Any, ...]:
    return None, x.shape, x.strides, x.dtype, 0, False, x.header


@remembered
def _operator_result(*operands: tuple[Any, ...]) -> tuple[DType, ProductOptions, Strides | None]:
    a, b = map(Tensor._make, operands)
    is_numpys = not (a.header or b.header)
    asked = result_type(np.matmul, kind_of(a), kind_of(b)) if is_numpys else None
    frame, dtype = checked_product(a, b, None, asked, None, {})
    if must_unpack_one(a.header, b.header) or not has_kernels(a, b, dtype, None):
        raise Unsupported
    size = dtype.itemsize
    strides = following_strides(frame.shape, size, (a, b), _multiplied) if is_numpys else None
    return dtype, ProductOptions(frame), strides


def _multiplied(arrays: list[Any]) -> Any:
    return np.matmul(*arrays)


def checked_product(
    a: Tensor, b: Tensor, out: Any, dtype: Any, activation: str | None, extras: dict[str, Tensor]
) -> tuple[Frame, DType]:
    frame, bias = product_frame("matmul", a, b), extras.get("bias")
    if out is not None:
        frame = _broadcast_to(frame, check_plain(out).shape)
    if extras:
        check_extras(frame, {name: x.shape for name, x in extras.items()})
    asked = np.dtype(dtype) if dtype is not None else None if out is None else out.dtype
    result = result_dtype(a, b, asked, bias, activation, len(extras) > (bias is not None))
    if out is not None:
        check_kind("matmul", "dtype", result, "out", out.dtype)
    return frame, result


def _broadcast_to(frame: Frame, out: Shape) -> Frame:
    """As in NumPy, the batch may broadcast to fit `out`."""
    core = len(frame.shape) - len(frame.full_shape[:-2])
    fits = same_shapes(out[len(out) - core :], frame.shape[len(frame.shape) - core :])
    if not (fits and broadcasts(frame.shape, out)):
        raise ValueError(f"matmul: out has shape {out}, but the result has shape {frame.shape}")
    return frame._replace(shape=out)


def _as_bias(graph: BufferGraph, bias: Any) -> Tensor:
    if type(bias) is Tensor and not bias.header:
        return bias
    kind_of(bias)
    return as_tensor(graph, bias, np.asarray(value_of(bias)).dtype)


def _zero_points(graph: BufferGraph, name: str, points: Any, dtype: DType) -> Tensor:
    """Shaped to broadcast against (..., m, n)."""
    if type(points) is not Tensor:
        kind_of(points)
        checked = as_zero_point(name, value_of(points), dtype)
        if type(points) is Number and type(points.value) is not int and points.value.dtype != dtype:
            raise Unsupported
        if type(points) is Dim:
            return as_tensor(graph, points, dtype)
        is_number = type(points) is Number
        return graph.number(points.name, dtype) if is_number else graph.literal(checked)
    if points.dtype != dtype or dtype.kind not in "iu" or points.header:
        raise Unsupported  # Their values would have to be checked.
    result: Tensor = as_column(points) if name == "a_zero_point" else points
    return result


def as_column(points: Tensor) -> Tensor:
    """A vector of zero points for `a` has one for each row."""
    return points.view((*points.shape, 1), (*points.strides, 0)) if points.ndim == 1 else points


def must_unpack_one(a: Header | None, b: Header | None) -> bool:
    """A format with scales multiplies plain arrays only, and complex panels no real ones."""
    if not (a and b and (a.side, b.side) == ("lhs", "rhs")):
        return False
    is_mixed = (a.dtype.kind == "c") != (b.dtype.kind == "c")
    return is_mixed or has_scales(a.format) or has_scales(b.format)


def product_frame(function: str, a: Tensor, b: Tensor) -> Frame:
    """The shape of `a @ b`, with the errors of `np.matmul`."""
    for name, operand, side in (("a", a, "lhs"), ("b", b, "rhs")):
        if not operand.shape:
            what = "a scalar or no array at all" if operand.dtype.hasobject else "a scalar"
            raise ValueError(f"{function}: {name} is {what}, but must have at least one axis")
        if operand.header and operand.header.side != side:
            raise ValueError(
                f"{function}: {name} is packed for side={operand.header.side!r}, but stands on the "
                f"other side. Pack the matrix as it is to stand here, as pack(w, side={side!r}) "
                f"or pack(w.T, side={side!r}): the .T of a Packed changes its side"
            )
    *a_batch, m, a_depth = lines_first(a.shape, "lhs")
    *b_batch, n, b_depth = lines_first(b.shape, "rhs")
    if not same(a_depth, b_depth):
        raise ValueError(
            f"{function}: a has {a_depth} columns but b has {b_depth} rows "
            f"(shapes {a.shape} and {b.shape})"
        )
    batch = broadcast_shapes(tuple(a_batch), tuple(b_batch))
    if batch is None:
        raise ValueError(f"{function}: the batch axes of {a.shape} and {b.shape} do not broadcast")
    has_rows, has_columns = len(a.shape) > 1, len(b.shape) > 1
    return Frame((*batch, *[m] * has_rows, *[n] * has_columns), not has_rows, not has_columns)


def check_extras(frame: Frame, shapes: dict[str, Shape]) -> None:
    """Check that the bias and the zero points broadcast against the result."""
    *batch, m, n = frame.full_shape
    for name, shape in shapes.items():
        wanted = {"a_": (*batch, m, 1), "b_": (*batch, 1, n)}.get(name[:2], frame.shape)
        if not broadcasts(shape, wanted):
            raise ValueError(
                f"matmul: {name} has shape {shape}, which does not broadcast to {wanted}"
            )
