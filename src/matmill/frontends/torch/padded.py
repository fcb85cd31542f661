"""Building a graph whose growing axes are padded. What lies beyond a true length is never used.

A call for which there is no rule here raises `Unsupported`, and then each length has a program of
its own.
"""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from matmill.compiler.buffers import Graph, Tensor, Unsupported
from matmill.compiler.operands import as_tensor
from matmill.compiler.ops import elementwise, indexing, stores
from matmill.frontends.torch.building import Builder
from matmill.frontends.torch.calls import Call, Value, leaves, mapped
from matmill.frontends.torch.growth import Padding
from matmill.frontends.torch.lowerings import name_in
from matmill.frontends.torch.lowerings.layers import attend
from matmill.frontends.torch.site import INDEX, Row, Site
from matmill.layout.axes import Strides, dense_strides


class PaddedBuilder(Builder):
    """An input or a result that grows is flat, and has no gaps, at its true length."""

    def __init__(
        self,
        graph: Graph,
        padding: Padding,
        written: set[Value],
        leaving: Iterable[Value],
        block: Tensor,
    ) -> None:
        """`leaving` are the results that do not grow."""
        if not written.isdisjoint(padding.offsets):
            raise Unsupported
        super().__init__(graph, padding, written, leaving)
        self.growth, self.capacity = padding.growth, padding.capacity
        self._equals, self._offsets, self._block = padding.equals, padding.offsets, block
        self._flat_inputs: dict[Value, Tensor] = {}
        self._row_numbers: dict[Any, Tensor] = {}

    def bind_input(self, value: Value, tensor: Any) -> None:
        if value in self.written:  # A flat input may be a copy, which would not show the write.
            raise Unsupported
        if self.growth.axes(value):
            self._flat_inputs[value] = tensor
        self.bind(value, self._padded(value) if value in self._flat_inputs else tensor)

    def add(self, call: Call) -> None:
        super().add(call)
        for value in call.results:  # At once, while it is in the cache.
            if value in self._offsets:
                self._deliver(value)

    def _deliver(self, value: Value) -> None:
        (planes, run, length), x = self._rows(value), self.tensors[value]
        if not value.spec.fake.is_contiguous():
            raise Unsupported
        shape = planes * (self.capacity + 1), run
        strides = dense_strides(shape, x.dtype.itemsize)
        flat = Tensor(self._block.node, shape, strides, x.dtype, self._offsets[value])
        rows = stores.reshape(self.graph, x, (planes, self.capacity, run))
        numbers = self._numbered(planes, length, spare=True)
        indexing.set_item(self.graph, flat, numbers, rows, in_order=False)

    def operand(self, x: Any) -> Any:
        if self.growth.has(x):
            return self.growth.number(self._equals.get(x, x))
        return super().operand(x)

    def strides(self, value: Value, x: Tensor) -> Strides | None:
        if not self.growth.axes(value):
            return super().strides(value, x)
        if not value.spec.fake.is_contiguous():
            raise Unsupported
        return dense_strides(x.shape, x.dtype.itemsize)

    def built(self, row: Row, site: Site) -> Any:
        call, rule = site.call, _anyhow
        if not any(map(self._grows, leaves(call[1:]))):
            return super().built(row, site)
        if row.kind != "elementwise":
            if (name := name_in(_RULES, call.operator)) is None:
                raise Unsupported
            rule = _RULES[name]
        result = rule(self, row, site, *call.arguments)
        # Dynamo may know a length that grows to equal one that is fixed. Padded, they disagree.
        if result.shape != site.shape:
            raise Unsupported
        return result

    def as_usual(self, row: Row, site: Site, changed: Mapping[Value, Tensor] | None = None) -> Any:
        """By the call's row, perhaps with other tensors for some of its values."""

        def operand(x: Any) -> Any:
            return changed[x] if changed and type(x) is Value and x in changed else self.operand(x)

        arguments, options = mapped(operand, (site.call.arguments, site.call.options))
        return row.build(site, *arguments, **options)

    def true_length(self, length: Any) -> Tensor:
        return as_tensor(self.graph, self.operand(length), INDEX)

    def with_tails(self, site: Site, value: Value, axes: Iterable[int], filler: float) -> Tensor:
        """With `filler` beyond the true lengths of those axes."""
        x: Tensor = self.tensors[value]
        for axis in axes:
            positions = site.positions(self.capacity, x.ndim - 1 - axis)
            inside = site.test("less", positions, self.true_length(value.spec.shape[axis]))
            x = site.step("where", inside, x, filler, dtype=x.dtype)
        return x

    def own_copy(self, value: Value) -> Tensor:
        is_flat = value in self._flat_inputs
        return self._padded(value) if is_flat else stores.copy(self.graph, self.tensors[value])

    def _grows(self, x: Any) -> bool:
        return bool(self.growth.axes(x)) if type(x) is Value else self.growth.has(x)

    def _rows(self, value: Value) -> tuple[int, int, Any]:
        """How many items come before its one axis that grows and after it, and its length."""
        (axis, *others), shape = self.growth.axes(value), self.lengths.shape(value.spec)
        if others or 0 in shape:
            raise Unsupported
        return math.prod(shape[:axis]), math.prod(shape[axis + 1 :]), value.spec.shape[axis]

    def _padded(self, value: Value) -> Tensor:
        (planes, run, length), flat = self._rows(value), self._flat_inputs[value]
        shape = planes * self.capacity, run
        table = flat.view(shape, dense_strides(shape, flat.dtype.itemsize))
        rows = indexing.take(self.graph, table, 0, self._numbered(planes, length, spare=False), 0)
        return stores.reshape(self.graph, rows, self.lengths.shape(value.spec))

    def _numbered(self, planes: int, length: Any, spare: bool) -> Tensor:
        """The flat row for each padded one. One of the tail has its plane's last, or a spare."""
        if (key := (planes, self._equals[length], spare)) not in self._row_numbers:
            graph, count = self.graph, self.true_length(length)
            positions = graph.literal(np.arange(self.capacity, dtype=INDEX))
            plane = graph.literal(np.arange(planes, dtype=INDEX)[:, None])
            last = elementwise.ufunc(graph, np.subtract, count, 1)
            start = elementwise.ufunc(graph, np.multiply, plane, count)
            within = elementwise.ufunc(graph, np.minimum, positions, last)
            numbers = elementwise.ufunc(graph, np.add, start, within)
            if spare:
                inside = elementwise.ufunc(graph, np.less, positions, count)
                spares = elementwise.ufunc(graph, np.add, plane, planes * self.capacity)
                numbers = elementwise.where(graph, inside, numbers, spares)
            self._row_numbers[key] = numbers
        return self._row_numbers[key]


def _anyhow(builder: PaddedBuilder, row: Row, site: Site, *arguments: Any) -> Any:
    return builder.as_usual(row, site)


def _reshape(builder: PaddedBuilder, row: Row, site: Site, x: Value, *rest: Any) -> Any:
    """No axis that grows may be merged with another."""

    def outline(value: Value) -> list[Any]:
        shape = builder.lengths.shape(value.spec)
        return [(math.prod(shape[:i]), value.spec.shape[i]) for i in builder.growth.axes(value)]

    if outline(x) != outline(site.call.result):
        raise Unsupported
    return builder.as_usual(row, site)


def _select(builder: PaddedBuilder, row: Row, site: Site, x: Value, dim: int, index: Any) -> Any:
    if builder.growth.has(x.spec.shape[dim]) or builder.growth.has(index):
        raise Unsupported
    return builder.as_usual(row, site)


def _slice(
    builder: PaddedBuilder,
    row: Row,
    site: Site,
    x: Value,
    dim: int = 0,
    start: Any = None,
    end: Any = None,
    step: Any = 1,
) -> Any:
    grows, axis, tensor = builder.growth.has, dim % len(x.spec.shape), builder.tensors[x]
    length, kept = x.spec.shape[axis], site.call.result.spec.shape[axis]
    if not any(map(grows, (length, kept, start, end, step))):
        return builder.as_usual(row, site)
    if x.base in builder.written or step != 1:  # What follows is too long, or else a copy.
        raise Unsupported
    if grows(length) and grows(kept) and start in (None, 0):
        return tensor

    def index(operation: str, *operands: Any) -> Tensor:
        return site.step(operation, *operands, dtype=INDEX)

    count, first = builder.true_length(length), builder.true_length(start or 0)
    first = index("where", site.test("less", first, 0), index("add", first, count), first)
    wanted = index("add", site.positions(site.shape[axis]), index("maximum", first, 0))
    safe = index("minimum", wanted, index("subtract", count, 1))
    return indexing.take(site.graph, tensor, axis, safe, axis)


def _cat(builder: PaddedBuilder, row: Row, site: Site, parts: Sequence[Value], dim: int = 0) -> Any:
    (first, *others), axis = parts, dim % len(site.shape)
    if not builder.growth.has(site.call.result.spec.shape[axis]):
        return builder.as_usual(row, site)
    if axis not in builder.growth.axes(first) or first.spec.dtype != site.call.result.spec.dtype:
        raise Unsupported
    result, start = builder.own_copy(first), builder.true_length(first.spec.shape[axis])
    for part in others:
        x = builder.tensors[part]
        if axis in builder.growth.axes(part) or x.ndim != result.ndim:
            raise Unsupported
        places = site.step("add", site.positions(x.shape[axis]), start, dtype=INDEX)
        indexing.set_item(site.graph, result, (*[slice(None)] * axis, places), x)
        start = site.step("add", start, x.shape[axis], dtype=INDEX)
    return result


def _index(builder: PaddedBuilder, row: Row, site: Site, x: Value, entries: Sequence[Any]) -> Any:
    changed = {}
    for axis, entry in enumerate(entries):
        if entry is None:
            continue
        if entry in changed:
            raise Unsupported
        indices = builder.with_tails(site, entry, builder.growth.axes(entry), 0)
        if builder.growth.has(length := x.spec.shape[axis]):
            count = builder.true_length(length)
            wrapped = site.step("add", indices, count, dtype=INDEX)
            indices = site.step(
                "where", site.test("less", indices, 0), wrapped, indices, dtype=INDEX
            )
            for comparison, bound in (("less", 0), ("greater_equal", count)):  # So that it raises.
                outside = site.test(comparison, indices, bound)
                indices = site.step("where", outside, builder.capacity, indices, dtype=INDEX)
        changed[entry] = indices
    if x in changed:
        raise Unsupported
    return builder.as_usual(row, site, changed)


def _embedding(
    builder: PaddedBuilder, row: Row, site: Site, x: Value, at: Value, *rest: Any
) -> Any:
    if builder.growth.axes(x):
        raise Unsupported
    return builder.as_usual(
        row, site, {at: builder.with_tails(site, at, builder.growth.axes(at), 0)}
    )


def _softmax(builder: PaddedBuilder, row: Row, site: Site, x: Value, dim: int, *rest: Any) -> Any:
    axes = {dim % len(x.spec.shape)}.intersection(builder.growth.axes(x))
    return builder.as_usual(row, site, {x: builder.with_tails(site, x, axes, -np.inf)})


def _product(builder: PaddedBuilder, row: Row, site: Site, a: Value, b: Value) -> Any:
    if not builder.growth.has(a.spec.shape[-1]):
        return builder.as_usual(row, site)
    if a is b:
        raise Unsupported
    depths = {a: len(a.spec.shape) - 1, b: max(len(b.spec.shape) - 2, 0)}
    zeroed = {x: builder.with_tails(site, x, [axis], 0) for x, axis in depths.items()}
    return builder.as_usual(row, site, zeroed)


def _attention(builder: PaddedBuilder, row: Row, site: Site, q: Value, k: Value, *rest: Any) -> Any:
    is_causal = len(rest) > 3 and rest[3]
    if is_causal or builder.growth.axes(q) or builder.growth.axes(site.call.result):
        raise Unsupported
    length = builder.true_length(k.spec.shape[-2])
    with_length = Row(lambda *given, **named: attend(*given, lengths=length, **named))
    return builder.as_usual(with_length, site)


_RULES: dict[str, Callable[..., Any]] = {
    **dict.fromkeys("alias detach expand permute transpose t".split(), _anyhow),
    **dict.fromkeys("view _unsafe_view _reshape_alias squeeze unsqueeze".split(), _reshape),
    **dict.fromkeys("softmax _softmax log_softmax _log_softmax".split(), _softmax),
    **dict.fromkeys("matmul mm bmm".split(), _product),
    "select": _select,
    "slice": _slice,
    "cat": _cat,
    "index": _index,
    "embedding": _embedding,
    "scaled_dot_product_attention": _attention,
}
