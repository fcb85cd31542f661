"""What a packed weight can do, as operators on its bytes, so that PyTorch can trace them.

They are called beneath autograd, which has seen the operator that they stand for.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from matmill.api.conv import conv
from matmill.api.matmul import matmul
from matmill.arguments import tensor_as_array
from matmill.compiler.builder import Builder
from matmill.ir import operators as op
from matmill.ir.graph import Value
from matmill.program.calls import run
from matmill.torch.arrays import as_tensor, on_torch_threads
from matmill.torch.recurrence import recurred
from matmill.torch.weights import packed_in, some_channels, unpacked
from matmill.weights.packed import Packed
from matmill.weights.packed_conv import PackedConv

_library = torch.library.Library("matmill", "DEF")  # type: ignore[no-untyped-call]


def _operator(
    schema: str, real: Callable[..., Any] | None, fake: Callable[..., Any], result: str = "Tensor"
) -> Any:
    name = _library.define(f"{schema} -> {result}")  # type: ignore[no-untyped-call]
    if real:
        _library.impl(name, real, "CPU")  # type: ignore[no-untyped-call]
    torch.library.register_fake(f"matmill::{name}", fake, lib=_library)
    return getattr(torch.ops.matmill, name).default


def multiplied(x: Tensor, packed: Packed, bias: Tensor | None) -> Tensor:
    array, addend = tensor_as_array(x), None if bias is None else tensor_as_array(bias)
    return as_tensor(on_torch_threads(matmul, array, packed, dtype=array.dtype, bias=addend))


def convolved(x: Tensor, packed: PackedConv, bias: Tensor | None, *steps: Any) -> Tensor:
    """`steps` are the stride, the padding and the dilation."""
    array, addend = tensor_as_array(x), None if bias is None else tensor_as_array(bias)
    options: dict[str, Any] = dict(zip(("stride", "padding", "dilation"), steps, strict=True))
    if _has_channels_last(x, packed.shape):
        array = array.transpose(0, 2, 3, 1)
        result = on_torch_threads(conv, array, packed, addend, channels_last=True, **options)
        result = result.transpose(0, 3, 1, 2)
    else:
        result = on_torch_threads(conv, array, packed, addend, **options)
    return as_tensor(result.astype(array.dtype, copy=False))


def _has_channels_last(x: Tensor, weight: Sequence[int]) -> bool:
    """Then the result of a convolution has them last too."""
    return x.ndim == len(weight) == 4 and bool(x.stride(1) == 1) and not x.is_contiguous()


def _multiply(x: Tensor, codes: Tensor, channels: Sequence[int], bias: Tensor | None) -> Tensor:
    return multiplied(x, some_channels(packed_in(codes), *channels), bias)


def _multiply_groups(x: Tensor, codes: Tensor, ends: Tensor, outputs: int) -> Tensor:
    array, stack, bounds = tensor_as_array(x), packed_in(codes), [0, *ends.tolist()]
    if len(ends) != stack.shape[0] or sorted(bounds) != bounds or bounds[-1] > len(array):
        raise ValueError(
            f"grouped_mm: the offsets {bounds[1:]} do not divide {len(array)} rows among "
            f"{stack.shape[0]} matrices"
        )
    made = on_torch_threads(run, _grouped, (), [array, stack, tensor_as_array(ends)])
    return as_tensor(made[0]) if made else x.new_zeros((len(array), outputs))  # Of no weights.


def _grouped(ir: Builder, values: list[Value]) -> list[Value]:
    return [ir.add(op.GroupedMatMul(), *values)]


def _look_up(indices: Tensor, codes: Tensor, depth: int, dtype: torch.dtype) -> Tensor:
    array = tensor_as_array(indices)
    if array.size and array.min() < 0:
        raise IndexError(f"an embedding's index is {array.min()}, but must not be negative")
    return as_tensor(on_torch_threads(packed_in(codes).channels, array)).to(dtype)


def _convolve(
    x: Tensor, codes: Tensor, shape: Sequence[int], bias: Tensor | None, *steps: Sequence[int]
) -> Tensor:
    return convolved(x, packed_in(codes, shape), bias, *steps)


def _fake_convolve(
    x: Tensor, codes: Tensor, shape: Sequence[int], bias: Tensor | None, *steps: Sequence[int]
) -> Tensor:
    axes = zip(x.shape[2:], shape[2:], *steps, strict=True)
    sizes = [(n + 2 * pad - gap * (taps - 1) - 1) // step + 1 for n, taps, step, pad, gap in axes]
    order = torch.channels_last if _has_channels_last(x, shape) else torch.contiguous_format
    return torch.empty((x.shape[0], shape[0], *sizes), dtype=x.dtype, memory_format=order)


def _recur(x: Tensor, state: Any, codes: Sequence[Tensor], *rest: Any) -> list[Tensor]:
    return recurred(x, state, list(map(packed_in, codes)), *rest)


def _fake_recur(x: Tensor, state: Sequence[Tensor], *rest: Any) -> list[Tensor]:
    width = state[0].shape[-1] * (1 + rest[-1])
    return [x.new_empty(shape) for shape in ((*x.shape[:2], width), *(y.shape for y in state))]


def _unpack(codes: Tensor, layout: str, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    return unpacked(packed_in(codes, shape if layout == "conv" else None), layout, dtype)


multiply = _operator(
    "multiply(Tensor x, Tensor codes, int[] channels, Tensor? bias)",
    _multiply,
    lambda x, codes, channels, bias: x.new_empty((*x.shape[:-1], channels[2])),
)
multiply_groups = _operator(
    "multiply_groups(Tensor x, Tensor codes, Tensor ends, int outputs)",
    _multiply_groups,
    lambda x, codes, ends, outputs: x.new_empty((x.shape[0], outputs)),
)
#: It is only ever traced, for `matmill.llm`, and keeps from PyTorch that it writes its cache.
attend_paged = _operator(
    "attend_paged(Tensor cache, Tensor q, Tensor k, Tensor v, Tensor positions, Tensor sequences, "
    "Tensor table, Tensor? sinks, float scale, int? window, float? softcap, int layer)",
    None,
    lambda cache, q, k, v, *_: q.new_empty((q.shape[-2], q.shape[-3], v.shape[-1])),
)
look_up = _operator(
    "look_up(Tensor indices, Tensor codes, int depth, ScalarType dtype)",
    _look_up,
    lambda indices, codes, depth, dtype: indices.new_empty((*indices.shape, depth), dtype=dtype),
)
convolve = _operator(
    "convolve(Tensor x, Tensor codes, int[] shape, Tensor? bias, int[] stride, int[] padding, "
    "int[] dilation)",
    _convolve,
    _fake_convolve,
)
recur = _operator(
    "recur(Tensor x, Tensor[] state, Tensor[] codes, Tensor[] biases, str cell, int layers, "
    "bool is_bidirectional)",
    _recur,
    _fake_recur,
    "Tensor[]",
)
unpack = _operator(
    "unpack(Tensor codes, str layout, int[] shape, ScalarType dtype)",
    _unpack,
    lambda codes, layout, shape, dtype: codes.new_empty(shape, dtype=dtype),
)
