"""Which format a layer gets, when one is named for a whole model."""

import math
from collections.abc import Iterable

from matmill.formats.catalog import ELEMENT_FORMATS, GGML
from matmill.formats.header import Header
from matmill.layout.axes import Shape
from matmill.typing import ElementFormat, Format, Narrowing

#: With fewer weights to an output, or fewer outputs, a convolution is small and easily spoilt.
_SHORTEST_PATCH, _FEWEST_OUTPUTS = 128, 32


def for_convolution(
    format: Format | None, activations: Narrowing | None, shape: Shape, groups: int
) -> ElementFormat | None:
    if format == activations == "bf16" and groups == 1:  # The dot makes a small layer faster too.
        return "bf16"
    outputs, *patch = shape
    is_large = groups == 1 and outputs >= _FEWEST_OUTPUTS and math.prod(patch) >= _SHORTEST_PATCH
    return format if is_large and format in ELEMENT_FORMATS else None  # type: ignore[return-value]


def for_vocabulary(format: Format | None, is_bfloat16: bool) -> Format | None:
    """For a layer that scores a vocabulary, whose errors go straight into the probabilities.

    Its input's outliers magnify any error in 8-bit weights: by 5% of GPT-2's perplexity.
    """
    if format == "int8":
        return "bf16" if is_bfloat16 else "f16"
    return "q8_0" if format in GGML and GGML[format].blocks.bits < 8 else format


def narrows_attention(weights: Iterable[Header | None]) -> bool:
    """Whether a model with those weights rounds its activations anyway, but for block formats.

    Those are for language models, whose keys have outliers.
    """
    return any(x and x.activations != "exact" and x.format in ("bf16", "int8") for x in weights)
