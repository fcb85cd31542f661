"""Our layers as one PyTorch operator, for autograd and for `torch.compile`."""

import itertools
from collections.abc import Sequence
from typing import Any, Protocol
from weakref import WeakValueDictionary

import torch


class Callee(Protocol):
    def compute(self, x: torch.Tensor | None, bias: torch.Tensor | None) -> torch.Tensor: ...


_callees: WeakValueDictionary[int, Callee] = WeakValueDictionary()
_numbers = itertools.count()


def new_handle(callee: Callee, requires_grad: bool) -> torch.Tensor:
    """An operator takes only tensors, so this names the layer. To autograd it is the weight."""
    number = next(_numbers)
    _callees[number] = callee
    with torch.inference_mode(False):
        return torch.tensor(number, dtype=torch.float64, device="cpu", requires_grad=requires_grad)


@torch.library.custom_op("matmill::call", mutates_args=())
def call(
    handle: torch.Tensor,
    x: torch.Tensor | None,
    bias: torch.Tensor | None,
    shape: Sequence[int],
    dtype: torch.dtype,
) -> torch.Tensor:
    return _callees[int(handle.item())].compute(x, bias)


@call.register_fake
def _(
    handle: torch.Tensor, x: Any, bias: Any, shape: Sequence[int], dtype: torch.dtype
) -> torch.Tensor:
    return handle.new_empty(shape, dtype=dtype)


# An operator too, so that compiling a backward pass succeeds and only running it fails.
@torch.library.custom_op("matmill::refuse", mutates_args=())
def _refuse(gradient: torch.Tensor) -> torch.Tensor:
    raise RuntimeError("matmill's layers are for inference only: backward cannot pass through them")


@_refuse.register_fake
def _(gradient: torch.Tensor) -> torch.Tensor:
    return gradient.new_empty(())


def _remember(ctx: Any, inputs: tuple[Any, ...], output: torch.Tensor) -> None:
    ctx.layouts = [None if x is None else (x.shape, x.dtype) for x in inputs[:3]]


def _backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
    refusal = _refuse(gradient)
    pairs = zip(ctx.layouts, ctx.needs_input_grad, strict=False)
    return (*(refusal.to(x[1]).expand(x[0]) if needed else None for x, needed in pairs), None, None)


call.register_autograd(_backward, setup_context=_remember)
