"""Noting the operators that fake tensors meet. One without a lowering is taken apart."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch._subclasses import FakeTensor
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from matmill.arguments import tensor_as_array
from matmill.frontends.torch.building import lowering_for
from matmill.frontends.torch.calls import Call, Spec, Traced, leaves, mapped
from matmill.frontends.torch.decompositions import decomposition_for, is_true_to_its_parts, twin_of
from matmill.torch.arrays import NUMPY_TYPES
from matmill.torch.tensors import PackedTensor

aten = torch.ops.aten
_QUESTIONS = ("prim::", "aten::sym_", "aten::is_contiguous", "aten::result_type")


class Lacking(Exception):
    """A node must run in PyTorch, for want of an operator or for the reason in the message."""

    def __init__(self, reason: str = "", operator: str = "") -> None:
        super().__init__(reason)
        self.operator = operator


def spec_of(fake: Any) -> Spec:
    """It raises `Lacking` for anything that no program can take or make."""
    if type(fake) not in (FakeTensor, PackedTensor) or fake.device.type != "cpu":
        raise Lacking("a tensor that is not a plain one on the CPU")
    if fake.layout != torch.strided or fake.is_nested or fake.dtype not in NUMPY_TYPES:
        raise Lacking(f"a tensor of {fake.dtype} or a layout that has no kernels")
    if fake.is_neg():
        raise Lacking("a tensor that is yet to be negated")
    return Spec(fake)


def _tensors(tree: Any) -> list[torch.Tensor]:
    return [x for x in leaves(tree) if isinstance(x, torch.Tensor)]


class Recorder(TorchDispatchMode):
    def __init__(self, number: Callable[[Any], Any]) -> None:
        """`number` converts any argument that is no tensor."""
        super().__init__()  # type: ignore[no-untyped-call]
        self.calls: list[Call] = []
        self._number = number
        #: By the addresses of the fake tensors, which are kept alive here.
        self._values: dict[int, tuple[Traced, torch.Tensor]] = {}

    def stand_in(self, value: Traced) -> torch.Tensor:
        """A fake tensor that no other value has. Values that are alike share their spec's."""
        fake = value.spec.fake
        if type(fake) is PackedTensor:
            fake = PackedTensor.__tensor_unflatten__(
                {"_codes": fake._codes.detach()}, fake._context, fake.shape, fake.stride()
            )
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
        if not is_true_to_its_parts(operator, *arguments):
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
            self.calls.append(Call(operator, given, named, mapped(value, result)))
        return result
