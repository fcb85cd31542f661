"""What one node of Dynamo's graph asks of ATen.

The node is run on fake tensors beneath autograd, where `linear` and attention are still whole.
Layers repeat, so a node that is like an earlier one is not run again.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch._dispatch.python import enable_python_dispatcher
from torch.utils._python_dispatch import _disable_current_modes

from matmill.compiler.buffers import ArrayType, BufferGraph
from matmill.compiler.builder import Builder
from matmill.frontends.torch.building import Translator
from matmill.frontends.torch.calls import (
    Call,
    Symbolic,
    Traced,
    as_number,
    mapped,
    symbols_in,
    values_in,
)
from matmill.frontends.torch.recording import Lacking, Recorder
from matmill.frontends.torch.site import Lengths
from matmill.ir.graph import Unsupported
from matmill.torch.arrays import NUMPY_TYPES


def _is_python_float(x: Any) -> bool:
    """Whether it follows from floats that the compiled function was given."""
    is_known = type(x) is torch.SymFloat and x.node.hint is not None
    return is_known and not all(symbol.is_integer for symbol in x.node.expr.free_symbols)


class _Trace(NamedTuple):
    """The calls of a node, in terms of `parameters` that stand for its distinct tensors."""

    parameters: list[Traced]
    calls: list[Call]
    result: Any

    def applied_to(self, given: list[Traced]) -> tuple[list[Call], Any]:
        new = dict(zip(self.parameters, given, strict=True))

        def replaced(x: Any) -> Any:
            if type(x) is Traced and x not in new:
                new[x] = Traced(x.spec, replaced(x.source))
            return new[x] if type(x) is Traced else x

        calls = [Call(call.operator, *mapped(replaced, call[1:])) for call in self.calls]
        return calls, mapped(replaced, self.result)


class Tracer:
    def __init__(self, fake_mode: Any, examples: Mapping[Any, int]) -> None:
        """`examples` has the symbols that a program can be told, with their present values."""
        self._fake_mode, self._lengths = fake_mode, Lengths(examples)
        self._traces: dict[Any, _Trace | Lacking] = {}
        #: PyTorch's own form of each symbolic number.
        self._numbers: dict[Symbolic, Any] = {}

    def number(self, x: Any) -> Any:
        """`as_number`, for one that a later node may be given."""
        number = as_number(x)
        if type(number) is Symbolic and _is_python_float(x):
            return float(x)  # This makes Dynamo guard its value, as it does without dynamic=True.
        if type(number) is Symbolic:
            self.check_known(number)
            self._numbers[number] = x
        return number

    def check_known(self, tree: Any) -> None:
        if not symbols_in(tree) <= self._lengths.symbols.keys():
            raise Lacking("a length that depends on values")

    def trace(
        self, target: Any, function: Callable[..., Any], arguments: Any
    ) -> tuple[list[Call], Any]:
        """The calls that `function(*arguments[0], **arguments[1])` makes, and its result."""
        given = list(dict.fromkeys(values_in(arguments)))
        described = mapped(
            lambda x: f"{given.index(x)} {x.spec.key}" if type(x) is Traced else repr(x),
            arguments,
        )
        autocast = torch.is_autocast_enabled("cpu") and torch.get_autocast_dtype("cpu")
        key = target, repr(described), autocast
        if key not in self._traces:
            try:
                self._traces[key] = self._run(function, arguments, given)
            except Lacking as reason:
                self._traces[key] = reason
        if isinstance(trace := self._traces[key], Lacking):
            raise trace
        return trace.applied_to(given)

    def _run(self, function: Callable[..., Any], arguments: Any, given: list[Traced]) -> _Trace:
        recorder, parameters = Recorder(self.number), {x: Traced(x.spec) for x in given}
        with self._fake_mode, enable_python_dispatcher():
            fakes = {x: recorder.stand_in(value) for x, value in parameters.items()}
            stand_ins: dict[Any, Any] = {**self._numbers, **fakes}
            positional, named = mapped(
                lambda x: stand_ins[x] if type(x) in (Traced, Symbolic) else x, arguments
            )
            try:
                with torch._C._AutoDispatchBelowAutograd(), recorder:
                    result = function(*positional, **named)
            except (RuntimeError, TypeError) as error:  # Whole, it has worked for Dynamo.
                raise Lacking(f"its parts raise {type(error).__name__}") from None
        trace = _Trace(list(parameters.values()), recorder.calls, mapped(recorder.traced, result))
        self.check_known([call[1:] for call in trace.calls])
        for call in trace.calls:
            self._try(call)
        return trace

    def _try(self, call: Call) -> None:
        """A lowering may have no way for some arguments. Ours for packed weights always have."""
        if any(x.spec.form for x in call.inputs):
            return
        ir, lengths = Builder(BufferGraph(0)), self._lengths
        translator = Translator(ir, lengths, (), ())
        for x in call.inputs:
            dtype = NUMPY_TYPES[x.spec.dtype]
            strides = tuple(lengths.of(stride) * dtype.itemsize for stride in x.spec.strides)
            translator.bind(x, ir.input(ArrayType(lengths.shape(x.spec), strides, dtype, True)))
        try:
            with _disable_current_modes():
                translator.add(call)
        except Unsupported:
            raise Lacking(operator=f"{call.operator}, with these arguments") from None
