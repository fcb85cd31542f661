"""Checks the operands of a grouped product, and adds its node."""

from matmill.compiler.buffers import BufferGraph, Tensor
from matmill.compiler.ops import elementwise, gathering
from matmill.compiler.ops.packed_parts import line_numbers
from matmill.compiler.ops.products import product_frame
from matmill.compiler.ops.views import indexed
from matmill.formats.elements import is_real
from matmill.ir.graph import Unsupported
from matmill.ir.promotion import INDEX
from matmill.layout.sizes import same_shapes


def grouped_matmul(graph: BufferGraph, x: Tensor, stack: Tensor, ends: Tensor) -> Tensor:
    if x.ndim != 2 or stack.ndim != 3 or not same_shapes(ends.shape, stack.shape[:1]):
        raise ValueError(
            f"grouped_mm: {x.shape}, {stack.shape} and {ends.shape} are not rows, a stack of "
            "matrices and an end for each"
        )
    if not (is_real(x.dtype) and is_real(stack.dtype) and ends.dtype.kind == "i"):
        raise TypeError(f"grouped_mm: it has no kernel for {x.dtype}, {stack.dtype}, {ends.dtype}")
    if not (stack.size and x.dtype.isnative):
        raise Unsupported
    rows, columns = product_frame("grouped_mm", x, stack).shape[1:]
    message = "grouped_mm: the offsets do not divide {last} rows: they step by or reach {index}"
    bounds = gathering.Bounds(rows + 1, message, ValueError)
    safe = gathering.checked(graph, ends, bounds)
    known = graph.derived.setdefault(graph.memory_of(safe.node), {})
    if (safe, "in order") not in known:
        later, earlier = (indexed(safe, (part,)) for part in (slice(1, None), slice(-1)))
        steps = elementwise.step(graph, "subtract", INDEX, later, earlier)
        known[safe, "in order"] = gathering.checked(graph, steps, bounds)
    numbers = line_numbers(graph, stack) if stack.header else {}
    extras = tuple(f"b_{name}" for name in numbers)
    inputs = x, stack, *numbers.values(), safe
    return graph.add("grouped", inputs, (rows, columns), x.dtype, detail=extras)
