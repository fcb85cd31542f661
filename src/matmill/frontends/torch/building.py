"""From calls to nodes of matmill's graph.

PyTorch's strides matter only where somebody can tell: in a tensor that is written, whose views
must stay views, and in one that leaves the program. Those are *pinned*. Any other lies as its row
leaves it, and may share memory with what it is a copy of.
"""

from collections.abc import Collection, Iterable
from functools import cache
from typing import Any

from matmill.compiler.buffers import Graph, Node, Tensor, Unsupported, squeezed
from matmill.compiler.ops import stores
from matmill.compiler.orders import strides_like
from matmill.frontends.torch.calls import Call, Value, mapped
from matmill.frontends.torch.lowerings import ROWS, name_in
from matmill.frontends.torch.site import Lengths, Row, Site
from matmill.layout.axes import Strides
from matmill.torch.arrays import NUMPY_TYPES


@cache
def row_for(operator: Any) -> Row | None:
    name = name_in(ROWS, operator)
    return ROWS[name] if name else None


class Builder:
    def __init__(
        self, graph: Graph, lengths: Lengths, written: Collection[Value], leaving: Iterable[Value]
    ) -> None:
        self.graph, self.lengths, self.written = graph, lengths, written
        self.tensors: dict[Value, Any] = {}
        self._pinned = {*written, *leaving}
        #: The memory that holds, or will hold, other values at another time.
        self._changing: set[Node | None] = set()

    def bind_input(self, value: Value, tensor: Any) -> None:
        self.bind(value, tensor)

    def bind(self, value: Value, tensor: Any) -> None:
        self.tensors[value] = tensor
        if value in self.written:
            self._changing.add(self.graph.memory_of(tensor.node))

    def add(self, call: Call) -> None:
        """It raises `Unsupported` if the row has no way for these arguments."""
        results, first_new = call.results, len(self.graph.nodes)
        if results[0].spec.form:  # A view of a packed weight: its users say which part they want.
            for value in results:
                self.tensors[value] = self.tensors[value.base]
            return
        row, site = row_for(call.operator), Site(self.graph, call, self.lengths)
        assert row
        try:
            made = self.built(row, site)
        except (OverflowError, TypeError, ValueError):  # PyTorch takes more than our graph does.
            raise Unsupported from None
        if call.writes:
            return
        tensors = made if type(made) is list else [made]
        for value, shape, x in zip(results, site.shapes, tensors, strict=True):
            assert (x.shape, x.dtype) == (shape, NUMPY_TYPES[value.spec.dtype]), call.operator
            self.bind(value, x if value.source else self._placed(value, x, first_new))

    def built(self, row: Row, site: Site) -> Any:
        arguments, options = mapped(self.operand, (site.call.arguments, site.call.options))
        return row.build(site, *arguments, **options)

    def operand(self, x: Any) -> Any:
        return self.tensors[x] if type(x) is Value else self.lengths.of(x)

    def strides(self, value: Value, x: Tensor) -> Strides | None:
        """PyTorch's, in bytes."""
        steps = tuple(self.lengths.of(stride) * x.dtype.itemsize for stride in value.spec.strides)
        strides = squeezed(x.shape, steps)
        if x.size and strides != strides_like(x.shape, strides, x.dtype.itemsize):
            raise Unsupported  # A node's memory has no gaps.
        return strides if x.size else None

    def _placed(self, value: Value, x: Tensor, first_new: int) -> Tensor:
        """`x` is no view to PyTorch."""
        if value in self._pinned:
            strides = self.strides(value, x)
            is_own = x.node.number >= first_new and not x.node.is_given and x.is_whole
            return x if is_own and x.strides == strides else stores.copy(self.graph, x, strides)
        return stores.copy(self.graph, x) if self.graph.memory_of(x.node) in self._changing else x
