"""Translates ATen calls to the IR.

PyTorch's strides matter only where somebody can tell: in a tensor that is written, whose views
must stay views, and in one that leaves the program. Those are *pinned*. Any other lies as its
lowering leaves it, and may share memory with what it is a copy of.
"""

from collections.abc import Collection, Iterable, Sequence
from functools import cache, partial
from typing import Any

from torch._ops import HigherOrderOperator

from matmill.compiler.builder import Builder
from matmill.frontends.torch.calls import AtenCall, Block, Traced, mapped
from matmill.frontends.torch.lengths import Lengths
from matmill.frontends.torch.lowerings import ATEN_LOWERINGS, name_in
from matmill.frontends.torch.site import AtenLowering, Site
from matmill.ir import operators as op
from matmill.ir.graph import Unsupported, Value
from matmill.layout.sizes import hint
from matmill.torch.arrays import NUMPY_TYPES


@cache
def lowering_for(operator: Any) -> AtenLowering | None:
    name = name_in(ATEN_LOWERINGS, operator)
    return ATEN_LOWERINGS[name] if name else None


class Translator:
    def __init__(
        self, ir: Builder, lengths: Lengths, written: Collection[Traced], leaving: Iterable[Traced]
    ) -> None:
        self.values: dict[Traced, Any] = {}
        self._ir, self._lengths, self._written = ir, lengths, written
        self._pinned = {*written, *leaving}

    def bind(self, tensor: Traced, value: Any) -> None:
        self.values[tensor] = value
        if not tensor.spec.form:
            value.assume_shape(self._lengths.shape(tensor.spec))

    def add(self, call: AtenCall) -> None:
        """Translate one call, or raise `Unsupported` if its lowering cannot take it."""
        results = call.results
        if results[0].spec.form:  # A view of a packed weight: its users say which part they want.
            for tensor in results:
                self.values[tensor] = self.values[tensor.base]
            return
        if isinstance(call.operator, HigherOrderOperator):
            self._add_control(call)
            return
        lowering, site = lowering_for(call.operator), Site(self._ir, call, self._lengths)
        assert lowering
        arguments, options = mapped(self._operand, (call.arguments, call.options))
        try:
            made = lowering.build(site, *arguments, **options)
        except (OverflowError, TypeError, ValueError):  # PyTorch takes more than the IR does.
            raise Unsupported from None
        if call.writes:
            return
        values = made if type(made) is list else [made]
        for tensor, shape, value in zip(results, site.shapes, values, strict=True):
            expected = tuple(map(hint, shape)), NUMPY_TYPES[tensor.spec.dtype]
            assert (self._ir.example.operand(value).shape, value.dtype) == expected, call.operator
            self.bind(tensor, value if tensor.source else self._placed(tensor, value, call))

    def _add_control(self, call: AtenCall) -> None:
        ir, (*blocks, last) = self._ir, mapped(self._operand, call.arguments)
        try:
            if call.operator.name() == "cond":
                condition, *blocks = blocks
                regions = (ir.region(partial(self._inside, x, last)) for x in blocks)
                made = ir.add_any(op.If(), condition, *regions)
            else:
                *blocks, state = blocks
                regions = (ir.region(partial(self._inside, x, last), *state) for x in blocks)
                made = ir.add_any(op.While(), *regions, tuple(state))
        except (TypeError, ValueError):
            raise Unsupported from None
        for tensor, value in zip(call.results, made, strict=True):
            self.bind(tensor, self._placed(tensor, value, call))

    def _inside(self, block: Block, fixed: Sequence[Any], *carried: Value) -> list[Value]:
        written = {call.result.base for call in block.calls if call.writes}
        inner = Translator(self._ir, self._lengths, written, ())
        for tensor, value in zip(block.parameters, (*carried, *fixed), strict=True):
            if type(tensor) is Traced:
                inner.bind(tensor, value)
        for call in block.calls:
            inner.add(call)
        return [inner.values[x] for x in block.results]

    def _operand(self, x: Any) -> Any:
        return self.values[x] if type(x) is Traced else self._lengths.of(x)

    def _placed(self, tensor: Traced, value: Value, call: AtenCall) -> Value:
        """To PyTorch it is no view, so it must not see what is stored into the call's inputs."""
        if tensor not in self._pinned and not self._written:
            return value
        strides, inputs = None, [x for x in call.inputs if not x.spec.form]
        if tensor in self._pinned:
            strides = tuple(map(self._lengths.of, tensor.spec.strides))
        else:
            inputs = [x for x in inputs if x.base in self._written]
        return self._ir.add(op.Materialize(), value, strides, tuple(map(self._operand, inputs)))
