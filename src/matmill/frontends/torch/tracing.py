"""Records the ATen calls of a Dynamo node, and decomposes those without a lowering.

The node is run on fake tensors beneath autograd, where `linear` and attention are still whole.
Layers repeat, so a node that is like an earlier one is not run again.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._subclasses import FakeTensor
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from matmill.arguments import tensor_as_array
from matmill.compiler.buffers import ArrayType, BufferGraph
from matmill.compiler.builder import Builder
from matmill.frontends.torch.building import Translator, lowering_for
from matmill.frontends.torch.calls import (
    AtenCall,
    Symbolic,
    TensorMeta,
    Traced,
    as_number,
    leaves,
    mapped,
    symbols_in,
    values_in,
)
from matmill.frontends.torch.decompositions import decomposition_for, is_true_to_its_parts, twin_of
from matmill.frontends.torch.lengths import Lengths
from matmill.ir.graph import Unsupported
from matmill.torch.arrays import NUMPY_TYPES
from matmill.torch.tensors import PackedTensor

aten = torch.ops.aten
_QUESTIONS = ("prim::", "aten::sym_", "aten::is_contiguous", "aten::result_type")


class Lacking(Exception):
    """A node must run in PyTorch, for want of an operator or for the reason in the message."""

    def __init__(self, reason: str = "", operator: str = "") -> None:
        super().__init__(reason)
        self.operator = operator


def spec_of(fake: Any) -> TensorMeta:
    """Describe a fake tensor, or raise `Lacking` if no program can take or make it."""
    if type(fake) not in (FakeTensor, PackedTensor) or fake.device.type != "cpu":
        raise Lacking("a tensor that is not a plain one on the CPU")
    if fake.layout != torch.strided or fake.is_nested or fake.dtype not in NUMPY_TYPES:
        raise Lacking(f"a tensor of {fake.dtype} or a layout that has no kernels")
    if fake.is_neg():
        raise Lacking("a tensor that is yet to be negated")
    return TensorMeta(fake)


def _tensors(tree: Any) -> list[torch.Tensor]:
    return [x for x in leaves(tree) if isinstance(x, torch.Tensor)]


class AtenRecorder(TorchDispatchMode):
    def __init__(self, number: Callable[[Any], Any]) -> None:
        """`number` converts any argument that is no tensor."""
        super().__init__()  # type: ignore[no-untyped-call]
        self.calls: list[AtenCall] = []
        self._number = number
        #: By the addresses of the fake tensors, which are kept alive here.
        self._values: dict[int, tuple[Traced, torch.Tensor]] = {}

    def stand_in(self, value: Traced) -> torch.Tensor:
        """A fake tensor that no other value has. Values that are alike share their spec's."""
        fake = value.spec.fake
        if type(fake) is PackedTensor:
            codes, layout = {"_codes": fake._codes.detach()}, (fake.shape, fake.stride())
            fake = PackedTensor.__tensor_unflatten__(codes, fake._context, *layout)
            self._values[id(fake._codes)] = value, fake._codes
        elif id(fake) in self._values:
            fake = fake.detach()
        self._values[id(fake)] = value, fake
        return fake

    def traced(self, x: Any) -> Any:
        if not isinstance(x, torch.Tensor):
            return self._number(x)
        if id(x) not in self._values:
            raise Lacking("a tensor from outside the graph")
        return self._values[id(x)][0]

    def __torch_dispatch__(
        self, operator: Any, types: Any, arguments: Any = (), options: Any = None
    ) -> Any:
        options = options or {}
        if operator.name().startswith(_QUESTIONS):
            return operator(*arguments, **options)
        if operator is aten.detach_.default:  # Nothing here wants gradients.
            return arguments[0]
        if operator is aten.lift_fresh.default:
            return self._constant(*arguments)
        if PackedTensor in map(type, leaves((arguments, options))):
            return self._on_packed(operator, arguments, options)
        if lowering := lowering_for(operator):
            result = operator(*arguments, **options)
            return self._record(operator, arguments, options, result, lowering.is_view)
        if not is_true_to_its_parts(operator):
            raise Lacking(operator=str(operator))
        with self:
            result = operator.decompose(*arguments, **options)
        if result is NotImplemented:
            return self._taken_apart(operator, arguments, options)
        return result

    def _on_packed(self, operator: Any, arguments: Any, options: Any) -> Any:
        """Our own operators come back here. A view calls none, and so is noted as it is."""
        with self:
            result = PackedTensor.__torch_dispatch__(operator, (), arguments, options)
        if any(type(x) is PackedTensor and id(x) not in self._values for x in leaves(result)):
            self._record(operator, arguments, options, result, is_view=True)
        return result

    def _taken_apart(self, operator: Any, arguments: Any, options: Any) -> Any:
        twin, decomposition, parts = twin_of(operator), decomposition_for(operator), NotImplemented
        try:
            with self:
                if twin and isinstance(arguments[0], torch.Tensor):
                    return arguments[0].copy_(twin(*arguments, **options))
                if decomposition and not (operator.is_view or operator._schema.is_mutable):
                    parts = decomposition(*arguments, **options)
        except Lacking:
            pass
        if parts is NotImplemented:
            raise Lacking(operator=str(operator))
        # Later nodes count on the strides that the operator itself gives.
        result = operator(*arguments, **options)
        if any(torch._C._is_alias_of(x, y) for x in _tensors(result) for y in _tensors(arguments)):
            raise Lacking(operator=str(operator))  # It is a view, though its schema denies that.
        for part, whole in zip(leaves(parts), leaves(result), strict=True):
            self._record(aten.clone.default, (part,), {}, whole, False)
        return result

    def _constant(self, values: torch.Tensor) -> torch.Tensor:
        """What `torch.tensor` has made."""
        result: torch.Tensor = aten.lift_fresh_copy.default(values)
        with _disable_current_modes():
            array = np.array(tensor_as_array(values))
        self._record(aten.lift_fresh_copy.default, (array,), {}, result, False)
        return result

    def _record(
        self, operator: Any, arguments: Any, options: Any, result: Any, is_view: bool
    ) -> Any:
        given, named = mapped(self.traced, (tuple(arguments), options))

        def value(fake: torch.Tensor) -> Traced:
            if id(fake) not in self._values:
                self._values[id(fake)] = Traced(spec_of(fake), given[0] if is_view else None), fake
            return self._values[id(fake)][0]

        if list(leaves(result)):
            self.calls.append(AtenCall(operator, given, named, mapped(value, result)))
        return result


def _is_python_float(x: Any) -> bool:
    """Whether it follows from floats that the compiled function was given."""
    is_known = type(x) is torch.SymFloat and x.node.hint is not None
    return is_known and not all(symbol.is_integer for symbol in x.node.expr.free_symbols)


class _Trace(NamedTuple):
    """The calls of a node, in terms of `parameters` that stand for its distinct tensors."""

    parameters: list[Traced]
    calls: list[AtenCall]
    result: Any

    def applied_to(self, given: list[Traced]) -> tuple[list[AtenCall], Any]:
        new = dict(zip(self.parameters, given, strict=True))

        def replaced(x: Any) -> Any:
            if type(x) is Traced and x not in new:
                new[x] = Traced(x.spec, replaced(x.source))
            return new[x] if type(x) is Traced else x

        calls = [AtenCall(call.operator, *mapped(replaced, call[1:])) for call in self.calls]
        return calls, mapped(replaced, self.result)


class NodeTracer:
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
    ) -> tuple[list[AtenCall], Any]:
        """The calls that `function(*arguments[0], **arguments[1])` makes, and its result."""
        given = list(dict.fromkeys(values_in(arguments)))
        names = {x: f"{number} {x.spec.key}" for number, x in enumerate(given)}
        described = mapped(lambda x: names[x] if type(x) is Traced else repr(x), arguments)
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
        recorder, parameters = AtenRecorder(self.number), {x: Traced(x.spec) for x in given}
        with self._fake_mode, enable_python_dispatcher():
            fakes = {x: recorder.stand_in(value) for x, value in parameters.items()}
            stand_ins: dict[Any, Any] = {**self._numbers, **fakes}
            kinds = Traced, Symbolic
            positional, named = mapped(lambda x: stand_ins[x] if type(x) in kinds else x, arguments)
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

    def _try(self, call: AtenCall) -> None:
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
