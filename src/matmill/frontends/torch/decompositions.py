"""Operators without a lowering, in terms of others. PyTorch has decompositions for many more."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch._decomp import core_aten_decompositions

from matmill.frontends.torch.lowerings import name_in
from matmill.torch import fast_paths

aten = torch.ops.aten


def _norm(
    x: Tensor, ord: Any = 2, dim: Any = None, keepdim: bool = False, dtype: Any = None
) -> Any:
    if ord not in (1, 2) or dtype is not None:
        return NotImplemented
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    total = (wide.abs() if ord == 1 else wide * wide).sum(dim, keepdim)
    return (total if ord == 1 else total.sqrt()).to(x.dtype)


def _weight_norm(v: Tensor, g: Tensor, dim: int = 0) -> Any:
    if v.ndim < 2:
        return NotImplemented
    wide = v.to(torch.promote_types(v.dtype, torch.float32))
    norms = (wide * wide).sum([x for x in range(v.ndim) if x != dim], keepdim=True).sqrt()
    return (wide * (g / norms)).to(v.dtype), norms


def _histogram(x: Tensor, bins: int = 100, min: float = 0, max: float = 0) -> Any:
    """With these limits, as for counting the tokens of each expert, there is no error to raise."""
    if x.dtype != torch.float32 or not (bins > 0 and -1 << 24 < min < max < 1 << 24):
        return NotImplemented
    values, low, high = x.reshape(-1), x.new_full((), min), x.new_full((), max)
    is_inside = (values >= low) & (values <= high)
    places = torch.where(is_inside, (values - low) * bins / (high - low), 0).long()
    counts = places.new_zeros(bins).scatter_add_(0, places.clamp(max=bins - 1), is_inside.long())
    return counts.to(x.dtype)


def _on_a_clone(name: str) -> Callable[..., Any]:
    return lambda x, *rest, **options: getattr(aten, f"{name}_")(x.clone(), *rest, **options)


_SCATTERS = "index_copy index_put index_add scatter scatter_add scatter_reduce"
_DECOMPOSITIONS: dict[str, Callable[..., Any]] = {
    "linalg_vector_norm": _norm,
    "histc.default": _histogram,
    "_weight_norm_interface": _weight_norm,
    "_native_multi_head_attention": fast_paths.multi_head_attention,
    "_transformer_encoder_layer_fwd": fast_paths.encoder_layer,
    "stack": lambda tensors, dim=0: torch.cat([x.unsqueeze(dim) for x in tensors], dim),
    **{name: _on_a_clone(name) for name in _SCATTERS.split()},
    "copy.default": lambda x, source, *rest: x.clone().copy_(source),
}


#: PyTorch's decompositions are not all true to its operators. These pass `tests/torch_samples.py`.
_TRUSTED = frozenset(
    """_chunk_cat _prelu_kernel _safe_softmax addcdiv addcmul addr alias_copy all aminmax
    block_diag celu channel_shuffle count_nonzero deg2rad diag_embed diagonal_copy elu
    expand_copy eye frac glu hardshrink hardsigmoid hardswish heaviside huber_loss im2col
    index_fill isin isneginf isposinf lerp linalg_cross log_sigmoid_forward logit mish mse_loss
    nan_to_num nll_loss_forward norm pixel_shuffle pixel_unshuffle rad2deg rot90 select_scatter
    sgn sinc smooth_l1_loss softplus softshrink split_with_sizes_copy squeeze_copy t_copy take
    threshold trace transpose_copy unfold_copy unsqueeze_copy vdot xlogy""".split()
)


@cache
def _pytorchs() -> dict[Any, Callable[..., Any]]:
    return dict(core_aten_decompositions())


def decomposition_for(operator: Any) -> Callable[..., Any] | None:
    """A decomposition gives NotImplemented for arguments that it is not for."""
    if name := name_in(_DECOMPOSITIONS, operator):
        return _DECOMPOSITIONS[name]
    return _pytorchs().get(operator) if name_in(_TRUSTED, operator) else None


def is_true_to_its_parts(operator: Any) -> bool:
    """Whether `operator.decompose` may be used. For resizing, that is not what eager runs."""
    return "upsample_" not in operator.name()


def twin_of(operator: Any) -> Any:
    """The out-of-place form of an in-place operator, or None."""
    name, _, overload = operator.name().removeprefix("aten::").partition(".")
    if name.startswith("__i"):
        twin = "__" + name.removeprefix("__i")
    elif name.endswith("_") and torch.Tag.inplace_view not in operator.tags:
        twin = name.removesuffix("_")
    else:
        return None
    return getattr(getattr(aten, twin, None), overload or "default", None)
