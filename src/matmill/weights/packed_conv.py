"""A convolution's weight as the right side of a product."""

import math
import operator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from matmill.api.permute import permute
from matmill.arguments import as_array, check_choice
from matmill.formats.catalog import ELEMENT_FORMATS
from matmill.formats.elements import Array
from matmill.layout.axes import Shape
from matmill.weights.pack import pack
from matmill.weights.packed import Packed


@dataclass(frozen=True, eq=False)
class PackedConv:
    """What `pack_conv` returns."""

    #: (out, in / groups, *kernel)
    shape: Shape
    #: (groups, kernel taps x in / groups, out / groups), with the channels innermost along k.
    matrix: Packed

    @property
    def groups(self) -> int:
        return self.matrix.shape[0]

    @property
    def format(self) -> str | None:
        return self.matrix.format

    @property
    def nbytes(self) -> int:
        return self.matrix.nbytes

    def unpack(self) -> Array:
        """The values that the kernels multiply by, in the weight's own shape."""
        out, channels, *kernel = self.shape
        taps_first = self.matrix.unpack().mT.reshape(out, math.prod(kernel), channels)
        return taps_first.mT.reshape(self.shape)

    @cached_property
    def _taps(self) -> list[Array]:
        """For a depthwise weight: each tap's values for all channels."""
        return list(self.matrix.unpack()[..., 0].T.copy())


def pack_conv(w: Any, format: str | None = None, *, groups: int = 1) -> PackedConv:
    """A weight of shape (out, in / groups, *kernel), laid out for `conv` in either channel order.

    `format` is None, "f32", "f16", "bf16" or "int8", as for `pack`.
    """
    check_choice("pack_conv", "format", format, (None, *ELEMENT_FORMATS))
    weight, groups = as_array(w), operator.index(groups)
    if weight.ndim not in (3, 4) or not weight.size:
        raise ValueError(
            f"conv: w has shape {weight.shape}, but must be (out, in / groups, *kernel)"
        )
    if groups < 1 or len(weight) % groups:
        raise ValueError(f"conv: groups is {groups}, but must divide w's {len(weight)} outputs")
    rows = permute(weight, (0, *range(2, weight.ndim), 1))
    return PackedConv(
        weight.shape, pack(rows.reshape(groups, len(weight) // groups, -1).mT, format)
    )
