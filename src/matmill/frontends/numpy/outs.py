"""The `out=` that every fused function takes."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from matmill.arguments import as_output
from matmill.compiler.builder import Builder
from matmill.formats.elements import Array, has_element
from matmill.frontends.numpy.pytrees import leaves, mapped
from matmill.ir import operators as op
from matmill.ir.graph import Unsupported, Value
from matmill.ir.product_types import check_kind


def checked(given: Sequence[Any]) -> tuple[Array | None, ...]:
    outs = tuple(None if out is None else as_output("fuse", out) for out in given)
    present = [out for out in outs if out is not None]
    if any(np.shares_memory(a, b) for a, b in itertools.combinations(present, 2)):
        raise ValueError("fuse: two arrays in out overlap")
    return outs


def deliver(results: Sequence[Any], outs: Sequence[Any]) -> None:
    """Copy each result that is not there already, as if all were read first."""
    pairs = _pairs(results, outs)
    arrays = [np.array(result) if len(outs) > 1 else np.asarray(result) for result, _ in pairs]
    for array, (_, out) in zip(arrays, pairs, strict=True):
        _check(array, out)
    for array, (_, out) in zip(arrays, pairs, strict=True):
        out[...] = array


def deliver_in_graph(ir: Builder, results: Sequence[Any], outs: Sequence[Any]) -> None:
    pairs = _pairs(results, outs)
    for result, out in pairs:
        if type(result) is not Value or result.header or not has_element(out.dtype):
            raise Unsupported
        _check(result, out)
    sources = []
    for result, out in pairs:
        if result.dtype != out.dtype:
            result = ir.cast(result, result.dtype)
        if len(pairs) > 1:
            result = ir.add(op.Materialize(), result, None, tuple(out for _, out in pairs))
        sources.append(result)
    for source, (_, out) in zip(sources, pairs, strict=True):
        ir.assign(out, source)


def substituted(result: Any, outs: Sequence[Any]) -> Any:
    """`result`, with each out in the place of what was stored in it."""
    remaining = iter(outs)
    return mapped(result, lambda leaf: leaf if (out := next(remaining)) is None else out)


def check_count(result: Any, outs: Sequence[Any]) -> None:
    if (count := len(leaves(result))) != len(outs):
        raise ValueError(f"fuse: out has {len(outs)} arrays, but there are {count} results")


def _pairs(results: Sequence[Any], outs: Sequence[Any]) -> list[tuple[Any, Any]]:
    pairs = zip(results, outs, strict=True)
    return [(x, out) for x, out in pairs if out is not None and x is not out]


def _check(result: Any, out: Any) -> None:
    if result.shape != out.shape:
        raise ValueError(f"fuse: out has shape {out.shape}, but the result {result.shape}")
    check_kind("fuse", "the result", result.dtype, "out", out.dtype)
