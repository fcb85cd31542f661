"""Builds a GEMM `Problem` from operands. Zero points and scales become part of its epilogue."""

import operator
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from matmill.compiler.buffers import Tensor
from matmill.compiler.jobs.actions import Spec
from matmill.compiler.ops.products import Frame, ProductOptions
from matmill.cpu.gemm.kernels.outliers import most_outliers
from matmill.cpu.gemm.problem import DEPTH_SLOT, Factor, Problem, Product, Statistic, View
from matmill.cpu.pack.factors import plain_factor, prepacked_factor
from matmill.expr.expression import ExpressionBuilder
from matmill.expr.reductions import Reduction
from matmill.formats.blocks import Blocks
from matmill.formats.catalog import has_scales
from matmill.formats.elements import DType, arithmetic, element_of, flipped
from matmill.formats.header import lines_first
from matmill.ir.product_types import are_bytes, are_integers, natural_dtype
from matmill.jit.types import Type, bf16, f32, f64, i8, i32, i64
from matmill.layout.axes import Gather, Strides, broadcast_strides, compact_strides
from matmill.layout.sizes import largest, typical
from matmill.targets.target import Target

#: The longest sums that always fit int32: of bytes less zero points, and of quantized activations.
_EXACT_BYTES = 1 << 15
_EXACT_QUANTIZED = 1 << 17
#: A shorter sum saves less by the faster dot than the statistic of the other operand costs.
_WORTH_FLIPPING = 16


class Argument(NamedTuple):
    """An operand, and the slot in which a call brings its memory."""

    spec: Spec
    slot: int
    gather: Gather | None = None
    conjugated: bool = False


class _Side:
    """One operand of a product that is being lowered."""

    def __init__(
        self, argument: Argument, side: str, rank: int, extras: Mapping[str, Argument]
    ) -> None:
        self.operand, self.slot, gather, conjugated = argument
        self.side, self.rank, self._extras = side, rank, extras
        self.prepacked = self.operand.header
        if self.prepacked:
            factor = prepacked_factor(self.prepacked, self.slot)
        else:
            factor = plain_factor(self.operand, side, self.slot)
        view = factor.view._replace(strides=self._spread(factor.view.strides))
        self.factor: Factor = factor._replace(view=view, gather=gather, conjugated=conjugated)

    def per_line(self, name: str, element: Type, offset: int) -> View:
        """A prepacked operand's sums or scales, from its own bytes or else from the extras."""
        strides = compact_strides(lines_first(self.operand.shape, self.side)[:-1], element.size)
        apart = self._extras.get(f"{'a' if self.side == 'lhs' else 'b'}_{name}")
        slot, offset = (apart.slot, 0) if apart else (self.slot, offset)
        return View(slot, element, self._spread(strides), offset=offset)

    def _spread(self, strides: Strides) -> Strides:
        """Strides for (*batch, lines), as strides for the result's axes."""
        lengths = lines_first(self.operand.shape, self.side)[:-2]
        batch = broadcast_strides(lengths, strides[:-1], self.rank - 2)
        return (*batch, strides[-1], 0) if self.side == "lhs" else (*batch, 0, strides[-1])


class ProblemBuilder:
    """Builds one problem. Values are positions in `expression`."""

    def __init__(self, frame: Frame, target: Target) -> None:
        self.frame, self.target, self.expression = frame, target, ExpressionBuilder()
        self._rank = len(frame.full_shape)
        self._products: list[Product] = []
        self._views: list[View] = []
        #: The kind of each input of the expression: 0 for sums, 1 for statistics, 2 for views.
        self._kinds: list[int] = []

    def view(self, argument: Argument, frame: Frame | None = None) -> View:
        (shape, strides, dtype, _), frame = argument.spec, frame or self.frame
        strides = frame.filled(broadcast_strides(shape, strides, len(frame.shape)), 0)
        return View(argument.slot, element_of(dtype), strides, not dtype.isnative)

    def array(self, argument: Argument, frame: Frame | None = None) -> int:
        return self._operand(self.view(argument, frame))

    def matmul(self, inputs: Sequence[Argument], result: DType, options: ProductOptions) -> int:
        """Add a product node, with its bias and activation."""
        sides = zip(inputs, options.gathers, options.conjugates, strict=False)
        a, b = (Argument(x.spec, x.slot, gather, flag) for x, gather, flag in sides)
        extras, activation = dict(zip(options.extras, inputs[2:], strict=True)), options.activation
        value = self._product(a, b, result, extras)
        working = self.expression.type_of(value)
        if "bias" in extras:
            value = self.expression.apply("add", working, value, self.array(extras["bias"]))
        return self.expression.apply(activation, working, value) if activation else value

    def sums(self, type: Type) -> int:
        """Add the accumulators of the job's product or convolution as an input."""
        return self._input(0, type)

    def _product(
        self, a: Argument, b: Argument, result: DType, extras: Mapping[str, Argument]
    ) -> int:
        """`a @ b`. Float sums stay as wide as they are; integer ones take the result's type."""
        lhs, rhs = _Side(a, "lhs", self._rank, extras), _Side(b, "rhs", self._rank, extras)
        zero_points = extras.get("a_zero_point"), extras.get("b_zero_point")
        # A plan puts the prepacked operand on the right, where it stays as it is.
        other, weights = (rhs, lhs) if lhs.prepacked and not rhs.prepacked else (lhs, rhs)
        depth, sums = a.spec.shape[-1], sums_type(a.spec, b.spec, result, any(zero_points))
        mode = weights.prepacked.activations if weights.prepacked else "exact"
        scaled = weights.prepacked is not None and has_scales(weights.prepacked.format)
        in_blocks = isinstance(weights.factor.layout, Blocks)
        final = arithmetic(element_of(result)) if sums.is_integer else sums
        narrowed, scales = (None if mode == "exact" else bf16), []

        if scaled and mode == "int8" and in_blocks:
            narrowed, sums = i8, f32
        elif scaled and mode == "int8" and depth <= _EXACT_QUANTIZED:
            scales, sums = [self._measure(other, f32, outliers=most_outliers(depth))], i32
        if weights.prepacked and scaled and not in_blocks:
            view = weights.per_line("scales", f32, weights.prepacked.scales_offset)
            scales.append(self._operand(view))

        value = self.sums(sums)
        if sums.is_integer:
            # Of two plain operands the larger is moved, since the other must then be summed.
            is_taller = operator.ge(*map(typical, self.frame.full_shape[-2:]))
            movable = other if weights.prepacked else lhs if is_taller else rhs
            value = self._corrected(value, (lhs, rhs), movable, zero_points)
        self._products.append(Product(lhs.factor, rhs.factor, depth, sums, narrowed))
        for scale in scales:
            value = self.expression.apply("multiply", final, value, scale)
        is_promoted = result.kind == "c" and not final.is_complex
        return self.expression.cast(value, final.as_complex if is_promoted else final)

    def problem(
        self, values: list[int], outputs: list[View], reduction: Reduction | None
    ) -> Problem:
        order = sorted(range(len(self._kinds)), key=self._kinds.__getitem__)
        numbers = [order.index(i) for i in range(len(order))]
        expression = self.expression.build(*values).renumbered(numbers)
        products, operands = tuple(self._products), tuple(self._views)
        reduction = reduction and reduction._replace(axis=self.frame.full_axis(reduction.axis))
        shape = self.frame.full_shape
        return Problem(shape, products, operands, tuple(outputs), expression, reduction)

    def _corrected(
        self,
        value: int,
        sides: tuple[_Side, _Side],
        movable: _Side,
        zero_points: tuple[Argument | None, Argument | None],
    ) -> int:
        """sum((a - za) (b - zb)) = sum(a b) - za sum(b) - zb sum(a) + k za zb, wrapping.

        If the target has a faster dot for `movable` with the other signedness, that operand is
        moved by 128 on its way, which is the same as a zero point.
        """
        expression, sums = self.expression, self.expression.type_of(value)
        full = Frame(self.frame.full_shape)
        points = [None if point is None else self.array(point, full) for point in zero_points]
        if points[0] is not None and points[1] is not None:
            depth = View(DEPTH_SLOT, sums, (0,) * self._rank, offset=len(self._products))
            both = expression.apply("multiply", sums, points[0], points[1])
            both = expression.apply("multiply", sums, both, self._operand(depth))
            value = expression.apply("add", sums, value, both)

        moved = sides.index(movable)
        other = sides[1 - moved]
        if self._gains_by_flipping(movable, other, sums, largest(sides[0].operand.shape[-1])):
            shift = 128 if movable.factor.element == i8 else -128
            movable.factor = movable.factor._replace(flips=True)
            if points == [None, None] and not other.prepacked:  # The microkernel can add this.
                return expression.apply("add", sums, value, self._measure(other, sums, -shift))
            point, more = points[moved], expression.constant(shift, sums)
            points[moved] = more if point is None else expression.apply("add", sums, point, more)

        for point, opposite in zip(points, reversed(sides), strict=True):
            if point is not None:
                excess = expression.apply("multiply", sums, point, self._line_sums(opposite, sums))
                value = expression.apply("subtract", sums, value, excess)
        return value

    def _gains_by_flipping(self, movable: _Side, other: _Side, sums: Type, depth: int) -> bool:
        element, partner = movable.factor.element, other.factor.element
        if element.bits != 8 or (depth < _WORTH_FLIPPING and not other.prepacked):
            return False
        plain, moved = (self.target.dot(x, partner, sums) for x in (element, flipped(element)))
        return moved.depth > plain.depth

    def _line_sums(self, side: _Side, sums: Type) -> int:
        if side.prepacked and side.prepacked.has_sums and sums == i32:
            return self._operand(side.per_line("sums", i32, side.prepacked.sums_offset))
        return self._measure(side, sums)

    def _measure(self, side: _Side, result: Type, times: int = 1, outliers: int = 0) -> int:
        statistic = Statistic(result, self._kinds.count(1), times, outliers)
        side.factor = side.factor._replace(statistic=statistic)
        return self._input(1, result)

    def _operand(self, view: View) -> int:
        self._views.append(view)
        return self._input(2, view.element)

    def _input(self, kind: int, type: Type) -> int:
        self._kinds.append(kind)
        return self.expression.input(len(self._kinds) - 1, type)


def sums_type(a: Spec | Tensor, b: Spec | Tensor, result: DType, zero_points: bool) -> Type:
    """The widest type involved and at least 32 bits, or a narrower one that gives the same."""
    widest = max(element_of(dtype).part.size for dtype in (a.dtype, b.dtype, result))
    if are_bytes(a, b) and a.shape[-1] <= _EXACT_BYTES:
        return i32
    if are_integers(a, b) and result.kind in "iu":
        return i64 if widest == 8 else i32
    if zero_points and are_integers(a, b):
        return i64
    natural = element_of(natural_dtype(a, b))
    real = f64 if 8 in (widest, natural.part.size) else f32
    return real.as_complex if natural.is_complex else real
