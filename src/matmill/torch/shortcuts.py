"""The operators that read a packed weight as it is. Each gives None if it cannot."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from matmill.torch import fast_paths, operators
from matmill.torch.weights import Codes, Weight, dense_steps


def weight_of(x: Tensor) -> Weight | Codes | None:
    """If it is a packed tensor."""
    weight = getattr(x, "_weight", None)
    return weight if isinstance(weight, Weight | Codes) else None


def is_whole(w: Tensor, weight: Weight | Codes) -> bool:
    return w.shape == weight.form.shape and w.is_contiguous()


def _product(x: Tensor, w: Tensor, bias: Tensor | None = None) -> Any:
    """`x @ w + bias`, where any batch axes of `w` only repeat it."""
    weight = weight_of(w)
    if not weight or weight_of(x) or (bias is not None and weight_of(bias)):
        return None
    if w.ndim < 2 or x.ndim < 1 or not x.is_floating_point() or x.layout is not torch.strided:
        return None
    if w.ndim > 2 and (any(w.stride()[:-2]) or w.shape[:-2] != x.shape[:-2]):
        return None
    shape, strides = [list(map(int, numbers[-2:])) for numbers in (w.shape, w.stride())]
    channels = weight.form.channels_in(shape, strides, int(w.storage_offset()))
    if channels is None or x.shape[-1] != w.shape[-2]:
        return None
    return operators.multiply(x, weight.codes, channels, bias)


def _linear(x: Tensor, w: Tensor, bias: Tensor | None = None) -> Any:
    return _product(x, w.t(), bias) if w.ndim == 2 else None


def _mm(x: Tensor, w: Tensor, bias: Tensor | None = None) -> Any:
    return _product(x, w, bias) if x.ndim == w.ndim == 2 else None


def _addmm(bias: Tensor, x: Tensor, w: Tensor, *, beta: Any = 1, alpha: Any = 1) -> Any:
    return _mm(x, w, bias) if beta == alpha == 1 else None


def _grouped(x: Tensor, w: Tensor, offs: Tensor | None = None, *rest: Any, **named: Any) -> Any:
    weight = weight_of(w)
    if not weight or offs is None or x.ndim != 2 or w.ndim != 3:
        return None
    if any(option is not None for option in (*rest, *named.values())):
        return None
    as_stored = w.mT if weight.form.layout == "nk" else w
    if weight.form.layout == "conv" or not is_whole(as_stored, weight):
        return None
    return operators.multiply_groups(x, weight.codes, offs, w.shape[2])


def _embedding(w: Tensor, indices: Tensor, *for_gradients: Any) -> Any:
    weight = weight_of(w)
    if not (weight and weight.form.layout == "nk" and w.ndim == 2 and is_whole(w, weight)):
        return None
    return operators.look_up(indices, weight.codes, w.shape[1], w.dtype)


def _convolution(x: Tensor, w: Tensor, bias: Tensor | None, *options: Any) -> Any:
    stride, padding, dilation, transposed, _, groups = options
    weight = weight_of(w)
    if not weight or weight_of(x) or transposed or not is_whole(w, weight):
        return None
    if (weight.form.layout, weight.form.groups) != ("conv", groups):
        return None
    steps = [list(each) * ((w.ndim - 2) // len(each)) for each in (stride, padding, dilation)]
    return operators.convolve(x, weight.codes, weight.form.shape, bias, *steps)


def _recur(x: Tensor, state: Any, weights: list[Any], *rest: Any) -> Any:
    return operators.recur(x, state, [w._weight.codes for w in weights], *rest)


def dense(w: Tensor) -> Tensor:
    """The values of a packed tensor, as a view of all that it is part of."""
    weight = weight_of(w)
    assert weight
    layout, shape, _ = weight.form
    values: Tensor = operators.unpack(weight.codes, layout, shape, w.dtype)
    if w.shape == shape and w.stride() == dense_steps(shape):
        return values
    return values.as_strided(w.shape, w.stride(), w.storage_offset())


#: By their names, since not all exist in every release, or before `transformers` is imported.
SHORTCUTS: dict[str, Callable[..., Any]] = {
    "aten::linear": _linear,
    "aten::matmul": _product,
    "aten::mm": _mm,
    "aten::bmm": lambda x, w: _product(x, w) if x.ndim == w.ndim == 3 else None,
    "aten::addmm": _addmm,
    "aten::_grouped_mm": _grouped,
    "transformers::grouped_mm_fallback": _grouped,
    "aten::embedding": _embedding,
    "aten::convolution": _convolution,
    "matmill::recur": _recur,
    "aten::_native_multi_head_attention": fast_paths.multi_head_attention,
    "aten::_transformer_encoder_layer_fwd": fast_paths.encoder_layer,
}
