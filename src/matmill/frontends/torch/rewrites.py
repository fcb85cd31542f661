"""Changes to a list of calls that leave its results as they are."""

from collections.abc import Iterable, Sequence

import torch

from matmill.frontends.torch.calls import Call, Value

aten = torch.ops.aten
_RESHAPES = (aten.view.default, aten._unsafe_view.default)


def needed(calls: Sequence[Call], results: Iterable[Value]) -> list[Call]:
    """Those that write, or that a write or a result depends on."""
    wanted, kept = set(results), []
    for call in reversed(calls):
        if call.writes or not wanted.isdisjoint(call.results):
            kept.append(call)
            wanted.update(call.inputs)
    return kept[::-1]


def with_shared_heads(calls: Sequence[Call]) -> list[Call]:
    """Attention reads each group of keys and values where it is, not a copy for each head."""
    makers: dict[Value, tuple[int, Call]] = {}
    last_writes: dict[Value, int] = {}

    def before_repeating(x: Value) -> Value | None:
        if x not in makers or makers[x][1].operator not in _RESHAPES or not x.source:
            return None
        position, copy = makers.get(x.source, (0, None))
        if not copy or copy.operator is not aten.clone.default or x.base in last_writes:
            return None
        repeated = copy.arguments[0]
        is_current = last_writes.get(repeated.base, -1) < position
        return _without_repeats(repeated, x) if is_current else None

    result = []
    for position, call in enumerate(calls):
        if call.operator is aten.scaled_dot_product_attention.default:
            q, k, v, *rest = call.arguments
            k, v = before_repeating(k), before_repeating(v)
            if k and v and k.spec.shape[1] == v.spec.shape[1]:
                call = call._replace(
                    arguments=(q, k, v, *rest), options={**call.options, "enable_gqa": True}
                )
        if call.writes:
            last_writes[call.result.base] = position
        else:
            makers.update(dict.fromkeys(call.results, (position, call)))
        result.append(call)
    return result


def _without_repeats(repeated: Value, merged: Value) -> Value | None:
    """The (batch, groups, keys, d) of which `repeated` is a view with one more axis, if it is."""
    shape, strides = repeated.spec.shape, repeated.spec.strides
    if len(shape) != 5 or strides[2] != 0 or len(merged.spec.shape) != 4:
        return None
    if (shape[0], *shape[3:]) != (merged.spec.shape[0], *merged.spec.shape[2:]):
        return None
    axes = [axis for number, axis in enumerate(zip(shape, strides, strict=True)) if number != 2]
    source = repeated.source
    while source and len(source.spec.shape) == 5:
        source = source.source
    if not source or source.spec.offset != repeated.spec.offset:
        return None
    if source.spec.shape != tuple(length for length, _ in axes):
        return None
    pairs = zip(axes, source.spec.strides, strict=True)
    return source if all(length == 1 or stride == own for (length, stride), own in pairs) else None
