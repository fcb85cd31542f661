"""Operators without a row, in terms of others. PyTorch has recipes for many more."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch._decomp import core_aten_decompositions

from matmill.torch import fast_paths
from matmill.torch.backend.rows import name_in


def _norm(
    x: Tensor, ord: Any = 2, dim: Any = None, keepdim: bool = False, dtype: Any = None
) -> Any:
    if ord not in (1, 2) or dtype is not None:
        return NotImplemented
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    total = (wide.abs() if ord == 1 else wide * wide).sum(dim, keepdim)
    return (total if ord == 1 else total.sqrt()).to(x.dtype)


def _roll(x: Tensor, shifts: Any, dims: Any = ()) -> Any:
    if not dims or not x.numel():
        return NotImplemented
    for shift, dim in zip(shifts, dims, strict=True):
        length = x.shape[dim]
        x = torch.cat(x.split_with_sizes([length - shift % length, shift % length], dim)[::-1], dim)
    return x


_RECIPES: dict[str, Callable[..., Any]] = {
    "linalg_vector_norm": _norm,
    "_native_multi_head_attention": fast_paths.multi_head_attention,
    "_transformer_encoder_layer_fwd": fast_paths.encoder_layer,
    "roll": _roll,
    "stack": lambda tensors, dim=0: torch.cat([x.unsqueeze(dim) for x in tensors], dim),
    "std.correction": lambda x, dim=None, **named: torch.var(x, dim, **named).sqrt(),
    "_log_softmax": lambda x, dim, to_float: x - x.logsumexp(dim, keepdim=True),
    "index_copy.default": lambda x, *rest: x.clone().index_copy_(*rest),
    "index_put.default": lambda x, *rest: torch.ops.aten.index_put_(x.clone(), *rest),
    "copy.default": lambda x, source, *rest: x.clone().copy_(source),
}
_LARGER = ("upsample_nearest1d", "upsample_nearest2d")


@cache
def _pytorchs() -> dict[Any, Callable[..., Any]]:
    packets = [getattr(torch.ops.aten, name) for name in _LARGER]
    return {**core_aten_decompositions(), **torch._decomp.get_decompositions(packets)}


def recipe_for(operator: Any) -> Callable[..., Any] | None:
    """A recipe gives NotImplemented for arguments that it is not for."""
    name = name_in(_RECIPES, operator)
    return _RECIPES[name] if name else _pytorchs().get(operator)


def twin_of(operator: Any) -> Any:
    """For an operator that works in place, the one that makes a new tensor. Else None."""
    name, _, overload = operator.name().removeprefix("aten::").partition(".")
    if name.startswith("__i"):
        twin = "__" + name.removeprefix("__i")
    elif name.endswith("_") and torch.Tag.inplace_view not in operator.tags:
        twin = name.removesuffix("_")
    else:
        return None
    return getattr(getattr(torch.ops.aten, twin, None), overload or "default", None)
