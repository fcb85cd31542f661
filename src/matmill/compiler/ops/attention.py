"""Checks the operands of attention, and adds its node."""

from typing import Any, NamedTuple

import numpy as np

from matmill.compiler.buffers import BufferGraph, Tensor, current
from matmill.compiler.ops import elementwise, gathering, narrowing, ordered, stores
from matmill.compiler.ops.elementwise import as_factor, as_tensor
from matmill.compiler.ops.views import broadcast, broadcasts, check_plain, indexed
from matmill.cpu.attention.plan import can_narrow
from matmill.formats.elements import DTYPES, arithmetic, element_of, is_real
from matmill.ir.operators import Attention
from matmill.ir.product_types import check_kind
from matmill.ir.promotion import INDEX, common_float, kind_of, value_of
from matmill.layout.axes import Shape, broadcast_shapes, dense_strides
from matmill.layout.sizes import same, same_shapes

#: A few rows of this length, and a panel of keys, fit into a thread's scratch.
LONGEST_HEAD = 8192


class AttentionOptions(NamedTuple):
    causal: bool
    #: Whether these are among the node's inputs, which are all broadcast to its batch.
    has_mask: bool
    has_lengths: bool
    #: If so, its last two inputs are the sequences' lengths and their starts.
    ragged: bool
    narrows: bool


def attention(graph: BufferGraph, q: Any, k: Any, v: Any, *optional: Any, **how: bool) -> Tensor:
    """`matmill.attention`"""
    (mask, scale, lengths, out), (causal, ragged, narrows) = optional, Attention(**how)
    batch = _checked_batch(check_plain(q), check_plain(k), check_plain(v))
    (heads, queries, depth), keys = q.shape[-3:], k.shape[-2]
    k, v = _without_repeated_heads(graph, k, v)
    shape, dtype = (*batch, heads, queries, v.shape[-1]), common_float([q.dtype, k.dtype, v.dtype])
    working = DTYPES[arithmetic(element_of(dtype))]
    scale = max(int(depth), 1) ** -0.5 if scale is None else scale
    scale = as_factor(graph, "scale", scale, working)
    narrows = narrows and working == np.float32 and narrowing.has_bfloat16_dot()
    groups = k.shape[-3]
    narrows = narrows and can_narrow(heads // (groups or 1), queries, keys, depth, v.shape[-1])
    if narrows:  # q is rounded only once it is scaled.
        k, v = narrowing.in_bfloat16(graph, k), narrowing.in_bfloat16(graph, v)
    inputs = [broadcast(x, (*batch, *x.shape[-3:])) for x in (q, k, v)]
    inputs.append(scale if scale.dtype == working else elementwise.cast(graph, scale, working))
    if mask is not None:
        if check_plain(mask).dtype != np.bool_ and not is_real(mask.dtype):
            raise TypeError(f"attention: mask is {mask.dtype}, but must be bool or a float type")
        inputs.append(_spread("mask", mask, (*batch, heads, queries, keys)))
    if out is not None:
        kind_of(check_plain(out))
        if not same_shapes(out.shape, shape):
            raise ValueError(f"attention: out has shape {out.shape}, but the result {shape}")
        check_kind("attention", "the result", dtype, "out", out.dtype)
        stores.check_writeable(out)
    if ragged:
        if batch or mask is not None or lengths is None or not same(queries, keys):
            raise ValueError(
                "attention: with ragged=True it needs lengths and no mask, and q, k and v of three "
                f"axes and as many tokens (shapes {q.shape}, {k.shape} and {v.shape})"
            )
        inputs += _sequences(graph, _checked_lengths(graph, lengths, keys), keys)
    elif lengths is not None:
        inputs.append(_spread("lengths", _checked_lengths(graph, lengths, keys), batch))

    options = AttentionOptions(causal, mask is not None, lengths is not None, ragged, narrows)
    result = graph.add("attention", tuple(inputs), shape, dtype, detail=options)
    if out is None:
        return result
    stores.store(graph, out, result)
    return check_plain(out)


def _without_repeated_heads(graph: BufferGraph, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    """Models copy each group of keys and values for each of its heads. The kernels need not."""
    keys, values = (_before_repeating(graph, current(x)) for x in (k, v))
    return (keys, values) if keys and values and keys.shape[-3] == values.shape[-3] else (k, v)


def _before_repeating(graph: BufferGraph, x: Tensor) -> Tensor | None:
    """If `x` is a copy of (..., groups, repeats, keys, d), or its first keys: that, unrepeated."""
    copying = next(iter(graph.nodes[x.node.number + 1 : x.node.number + 2]), None)
    if x.node.operation != "empty" or not copying or copying.operation != "store":
        return None
    copy, source = copying.inputs
    if copy.node is not x.node or source.ndim != x.ndim + 1 or source.dtype != x.dtype:
        return None
    (*batch, groups, repeats, keys, depth), size = source.shape, x.dtype.itemsize
    merged = (*batch, groups * repeats, keys, depth)
    is_whole_copy = copy.strides == dense_strides(source.shape, size) and copy.offset == x.offset
    first_keys = (*merged[:-2], x.shape[-2], depth)
    is_merged = x.strides == dense_strides(merged, size) and x.shape == first_keys
    if not (is_whole_copy and is_merged and x.shape[-2] <= keys) or source.strides[-3]:
        return None
    if graph.is_written_after(copying, x.node, source.node):
        return None
    return indexed(source, (..., 0, slice(x.shape[-2]), slice(None)))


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

    def mismatch(what: str) -> ValueError:
        return ValueError(f"attention: {what} (shapes {q.shape}, {k.shape} and {v.shape})")

    (heads, _, depth), (groups, _, key_depth) = q.shape[-3:], k.shape[-3:]
    if not same(depth, key_depth):
        raise mismatch(f"q has a d of {depth} but k of {key_depth}")
    if not same_shapes(k.shape[-3:-1], v.shape[-3:-1]):
        raise mismatch("k and v differ in their groups or keys")
    if heads % groups if groups else heads:
        raise mismatch(f"{heads} heads cannot share {groups} groups evenly")
    batch = broadcast_shapes(q.shape[:-3], k.shape[:-3])
    if batch is None or (batch := broadcast_shapes(batch, v.shape[:-3])) is None:
        raise mismatch("the batch axes do not broadcast")
    return batch


def _checked_lengths(graph: BufferGraph, lengths: Any, keys: int) -> Tensor:
    kind = np.result_type(value_of(lengths)) if type(lengths) is not Tensor else lengths.dtype
    if kind.kind not in "iu":
        raise TypeError(f"attention: lengths is {kind}, but must be of an integer type")
    message = "attention: a length is {index}, but must be from 0 to the {last} keys"
    given = as_tensor(graph, lengths, np.dtype(np.int64))
    kind_of(given)
    return gathering.checked(graph, given, gathering.Bounds(keys + 1, message, ValueError))


def _sequences(graph: BufferGraph, lengths: Tensor, tokens: int) -> tuple[Tensor, Tensor]:
    """The lengths and the starts of sequences that cover the tokens. All layers share them."""
    if lengths.ndim != 1 or not lengths.size:
        raise ValueError(f"attention: lengths has shape {lengths.shape}, but must list sequences")
    known = graph.derived.setdefault(graph.memory_of(lengths.node), {})
    if (lengths, tokens) not in known:
        ends = ordered.cumulative(graph, lengths, function="add", axis=0, dtype=INDEX, total=INDEX)
        excess = elementwise.step(graph, "subtract", INDEX, indexed(ends, (-1,)), tokens)
        message = "attention: the sum of the lengths differs from the tokens by {index}"
        gathering.checked(graph, excess, gathering.Bounds(1, message, ValueError))
        known[lengths, tokens] = elementwise.step(graph, "subtract", INDEX, ends, lengths)
    return lengths, known[lengths, tokens]


def _spread(name: str, x: Tensor, shape: Shape) -> Tensor:
    if not broadcasts(x.shape, shape):
        raise ValueError(
            f"attention: {name} has shape {x.shape}, which does not broadcast to {shape}"
        )
    return broadcast(x, shape)
