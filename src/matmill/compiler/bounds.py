"""Checks that a program touches only its own memory. Every graph passes this before it runs.

Kernels trust their strides. A front end that got one wrong would otherwise corrupt the heap.
"""

from collections.abc import Iterable, Iterator, Sequence

from matmill.compiler.buffers import Node, Tensor
from matmill.compiler.ops.packed_parts import part_of
from matmill.compiler.ops.views import broadcasts
from matmill.expr.reductions import Reduction
from matmill.formats.pages import PAGE
from matmill.jit.records import WORD
from matmill.layout.axes import Gather, Shape, dense_strides
from matmill.layout.overlap import bounds
from matmill.layout.sizes import UNBOUNDED, maximum, minimum, same, same_shapes
from matmill.lazy import remembered

_span = remembered(bounds)


class OutOfBounds(RuntimeError):
    def __init__(self, what: str) -> None:
        super().__init__(f"matmill has a fault, and did not run this call: {what}")


def check_bounds(nodes: Sequence[Node], results: Iterable[Tensor]) -> None:
    """`results` are the views that the caller gets."""
    for node in nodes:
        own = node.whole
        if node.operation != "pick":
            _check_view(own, node.operation)
        for x in _views_read_by(node):
            if x.header or not x.is_whole:
                _check_view(x, node.operation)
        if not _shapes_agree(node):
            shapes = [x.shape for x in node.inputs]
            raise OutOfBounds(f"a {node.operation} of shape {node.shape} has inputs of {shapes}")
    for x in results:
        _check_view(x, "result")


def _check_view(x: Tensor, user: str) -> None:
    if x.header:
        low, high = x.offset, x.offset + x.header.data_end
    else:
        low, high = _span(x.shape, x.strides, x.dtype.itemsize, x.offset)
    first, end = _allocation(x.node)
    if low < high and (low < first or high > end):
        raise OutOfBounds(f"a {user} covers bytes {low} to {high} of {first} to {end}")


def _allocation(node: Node) -> tuple[int, int]:
    """The bytes that belong to it, counted from its first element."""
    if node.operation == "pick":  # It may be moved as far as to the last matrix.
        stack, index = node.inputs
        first, end = _allocation(stack.node)
        reach = maximum(_limit_of(index) - 1, 0) * node.detail.panels
        return first - stack.offset - minimum(reach, 0), end - stack.offset - maximum(reach, 0)
    if node.packed_bytes is not None:
        return 0, node.packed_bytes
    if node.is_given:
        return _span(node.shape, node.strides, node.dtype.itemsize, 0)
    return 0, node.nbytes


def _views_read_by(node: Node) -> Iterator[Tensor]:
    gathers = node.detail.gathers if node.operation == "product" else ()
    for side, x in enumerate(node.inputs):
        gather = gathers[side] if side < len(gathers) else None
        yield _gathered(x, x.ndim - 1 - side, gather) if gather else x


def _gathered(x: Tensor, axis: int, gather: Gather) -> Tensor:
    """A factor with all the axes that its k really spans."""
    lengths, strides = zip(*gather.outer, strict=True)
    shape = (*x.shape[:axis], gather.run, *x.shape[axis + 1 :], *lengths)
    return x._replace(shape=shape, strides=(*x.strides, *strides))


def _limit_of(indices: Tensor) -> int:
    """What they are known to be below."""
    return indices.node.detail.length if indices.node.operation in ("check", "jump") else UNBOUNDED


def _shapes_agree(node: Node) -> bool:
    """Whether its kernel, which loops over one shape, stays within each input's."""
    match node.operation, node.inputs:
        case "store", (destination, source):
            return same_shapes(destination.shape, source.shape)
        case "take", (table, indices):
            return _picks(
                table, indices.shape, node.whole, 0 if node.detail else _limit_of(indices)
            )
        case "put", (table, indices, source):
            return _picks(table, indices.shape, source, _limit_of(indices))
        case "blend", (table, indices, weights):
            is_alike = weights[1:3] == indices[1:3] and indices.strides[-1] == WORD
            return is_alike and _picks(table, indices.shape[:-1], node.whole, _limit_of(indices))
        case "accumulate", (x,):
            return same_shapes(x.shape, node.shape)
        case "select", (mask, *values):
            return all(_is_dense(x, mask.shape) for x in (mask, *values))
        case (("sort" | "mend"), _):
            return all(_is_dense(x, node.shape) for x in node.inputs)
        case "search", (entries, keys):
            return _is_dense(entries, (maximum(entries.size, 1),)) and _is_dense(keys, node.shape)
        case "channels", (packed, indices):
            return _limit_of(indices) <= part_of(packed).header.stored_shape[0]
        case "paged", (cache, _, _, _, positions, sequences, table, *_):
            limits = (positions, table.shape[1] * PAGE), (sequences, table.shape[0])
            return all(_limit_of(x) <= most for x, most in (*limits, (table, cache.shape[0])))
        case "grouped", (x, stack, *_, ends):
            return same(x.shape[1], stack.shape[1]) and _limit_of(ends) <= x.shape[0] + 1
        case "product", (a, b, *_):
            return same(a.shape[-1], b.shape[-min(b.ndim, 2)])
    if node.working and type(node.detail) is not Reduction and node.operation != "convolution":
        return all(broadcasts(x.shape, node.shape) for x in node.inputs)
    return True


def _picks(table: Tensor, indices: Shape, picked: Tensor, limit: int) -> bool:
    are_alike = all(same_shapes(x, picked.shape) for x in (table.shape[:-1], indices))
    return are_alike and table.dtype.itemsize == picked.dtype.itemsize and limit <= table.shape[-1]


def _is_dense(x: Tensor, shape: Shape) -> bool:
    strides = dense_strides(shape, x.dtype.itemsize)
    return same_shapes(x.shape, shape) and (not x.size or same_shapes(x.strides, strides))
