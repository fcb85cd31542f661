"""Activations that a layer takes in bfloat16 are rounded by the job that computes them."""

import numpy as np

from matmill.compiler.buffers import BufferGraph, Tensor, current
from matmill.compiler.ops import elementwise
from matmill.formats.elements import BFLOAT16
from matmill.formats.header import Header
from matmill.ir.operators import Typing
from matmill.jit.types import bf16, f32
from matmill.targets import selection

_FLOAT = np.dtype(np.float32)


def takes_bfloat16(weight: Header | None) -> bool:
    """Whether float32 sums with this weight may be those of the CPU's bfloat16 dot."""
    is_allowed = weight and weight.activations != "exact" and weight.layout.element == bf16
    return bool(is_allowed) and has_bfloat16_dot()


def has_bfloat16_dot() -> bool:
    return selection.current().dot(bf16, bf16, f32).depth > 1


def in_bfloat16(graph: BufferGraph, x: Tensor) -> Tensor:
    """`x`, rounded if it is float32 from a job that can do that. A layer rounds any other itself.

    All layers that read `x` share the result, until its memory is written.
    """
    x = current(x)
    if not (x.dtype == _FLOAT and x.node.working and (x.is_whole or elementwise.rearranges(x))):
        return x
    known = graph.derived.setdefault(graph.memory_of(x.node), {})
    if (x, bf16) not in known:
        types = Typing(BFLOAT16, f32, _FLOAT)
        known[x, bf16] = elementwise.apply_before_view(graph, "narrow", types, [x])
    return known[x, bf16]
