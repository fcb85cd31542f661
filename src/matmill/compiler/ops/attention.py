"""The attention node: its shapes, its type and its errors."""

from typing import Any, NamedTuple

import numpy as np

from matmill.compiler.buffers import Graph, Tensor, Unsupported
from matmill.compiler.operands import as_factor, as_tensor, common_float, kind_of, value_of
from matmill.compiler.ops import elementwise, indexing, stores
from matmill.compiler.ops.views import broadcast, check_plain
from matmill.formats.elements import DTYPES, arithmetic, element_of, is_real
from matmill.ir.product_types import check_kind
from matmill.layout.axes import Shape, broadcast_shapes

#: A few rows of this length, and a panel of keys, fit into a thread's scratch.
LONGEST_HEAD = 8192


class AttentionOptions(NamedTuple):
    causal: bool
    #: Whether these are among the node's inputs, which are all broadcast to its batch.
    has_mask: bool
    has_lengths: bool


def attention(
    graph: Graph,
    q: Any,
    k: Any,
    v: Any,
    *,
    mask: Any = None,
    causal: Any = False,
    scale: Any = None,
    lengths: Any = None,
    out: Any = None,
) -> Tensor:
    """`matmill.attention`"""
    if type(causal) is Tensor:
        raise Unsupported
    batch = _checked_batch(check_plain(q), check_plain(k), check_plain(v))
    (heads, queries, depth), keys = q.shape[-3:], k.shape[-2]
    shape, dtype = (*batch, heads, queries, v.shape[-1]), common_float([q.dtype, k.dtype, v.dtype])
    working = DTYPES[arithmetic(element_of(dtype))]
    scale = as_factor(graph, "scale", max(depth, 1) ** -0.5 if scale is None else scale, working)
    inputs = [broadcast(x, (*batch, *x.shape[-3:])) for x in (q, k, v)]
    inputs.append(scale if scale.dtype == working else elementwise.cast(graph, scale, working))
    if mask is not None:
        if check_plain(mask).dtype != np.bool_ and not is_real(mask.dtype):
            raise TypeError(f"attention: mask is {mask.dtype}, but must be bool or a float type")
        inputs.append(_spread("mask", mask, (*batch, heads, queries, keys)))
    if out is not None:
        kind_of(check_plain(out))
        if out.shape != shape:
            raise ValueError(f"attention: out has shape {out.shape}, but the result {shape}")
        check_kind("attention", "the result", dtype, "out", out.dtype)
        stores.check_writeable(out)
    if lengths is not None:
        inputs.append(_spread("lengths", _checked_lengths(graph, lengths, keys), batch))

    options = AttentionOptions(bool(causal), mask is not None, lengths is not None)
    result = graph.add("attention", tuple(inputs), shape, dtype, detail=options)
    if out is None:
        return result
    stores.store(graph, out, result)
    return check_plain(out)


def _checked_batch(q: Tensor, k: Tensor, v: Tensor) -> Shape:
    for name, x in (("q", q), ("k", k), ("v", v)):
        if not is_real(x.dtype):
            raise TypeError(f"attention: {name} is {x.dtype}, but must be of a float type")
        if x.ndim < 3:
            raise ValueError(
                f"attention: {name} has shape {x.shape}, but must be (..., heads, tokens, d)"
            )
        if x.shape[-1] > LONGEST_HEAD:
            raise ValueError(
                f"attention: {name} has a d of {x.shape[-1]}, but the most is {LONGEST_HEAD}"
            )
    shapes = f"(shapes {q.shape}, {k.shape} and {v.shape})"
    (heads, _, depth), (groups, _, key_depth) = q.shape[-3:], k.shape[-3:]
    if depth != key_depth:
        raise ValueError(f"attention: q has a d of {depth} but k of {key_depth} {shapes}")
    if k.shape[-3:-1] != v.shape[-3:-1]:
        raise ValueError(f"attention: k and v differ in their groups or keys {shapes}")
    if heads % groups if groups else heads:
        raise ValueError(f"attention: {heads} heads cannot share {groups} groups evenly {shapes}")
    batch = broadcast_shapes(q.shape[:-3], k.shape[:-3])
    if batch is None or (batch := broadcast_shapes(batch, v.shape[:-3])) is None:
        raise ValueError(f"attention: the batch axes do not broadcast {shapes}")
    return batch


def _checked_lengths(graph: Graph, lengths: Any, keys: int) -> Tensor:
    if type(lengths) is list:
        lengths = indexing.as_indices(graph, lengths)
    kind = np.result_type(value_of(lengths)) if type(lengths) is not Tensor else lengths.dtype
    if kind.kind not in "iu":
        raise TypeError(f"attention: lengths is {kind}, but must be of an integer type")
    message = f"attention: a length is {{}}, but must be from 0 to the {keys} keys"
    given = as_tensor(graph, lengths, np.dtype(np.int64))
    kind_of(given)
    return indexing.checked(graph, given, indexing.Bounds(keys + 1, message, ValueError))


def _spread(name: str, x: Tensor, shape: Shape) -> Tensor:
    if broadcast_shapes(x.shape, shape) != shape:
        raise ValueError(
            f"attention: {name} has shape {x.shape}, which does not broadcast to {shape}"
        )
    return broadcast(x, shape)
