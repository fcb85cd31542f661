"""A convolution's weight as the right side of a product."""

import math
from dataclasses import dataclass

from matmill.formats.elements import Array
from matmill.layout.axes import Shape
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
