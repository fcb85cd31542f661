"""The lowering of each operator: a function of a site, its inputs, and its attributes by name.

It gives a tensor, a tuple of them, or an `Inlined` graph. With `NotImplemented` it leaves a node to
the function that ONNX defines the operator by. An attribute that became an input in a later opset
is one parameter. An attribute or an input that it has no parameter for is refused.
"""

from collections.abc import Callable
from typing import Any

from matmill.frontends.onnx.lowerings import (
    arithmetic,
    arranging,
    attention,
    casting,
    control,
    convolution,
    decoding,
    indexing,
    layers,
    microsoft,
    microsoft_quantized,
    pooling,
    quantized,
    quantizing,
    randomness,
    recurrent,
    reducing,
    resizing,
    sequences,
)

_MODULES = (
    arithmetic, arranging, attention, casting, control, convolution, decoding, indexing, layers,
    microsoft, microsoft_quantized, pooling, quantized, quantizing, randomness, recurrent, reducing,
    resizing, sequences,
)  # fmt: skip
LOWERINGS: dict[str, Callable[..., Any]] = {
    name: lowering for module in _MODULES for name, lowering in module.LOWERINGS.items()
}
