"""How a convolution's kernel slides along one axis of its input."""

from typing import NamedTuple

from matmill.layout.axes import ceil_div


class Extent(NamedTuple):
    """One axis of a convolution. Negative padding leaves part of the input out."""

    length: int
    taps: int = 1
    stride: int = 1
    dilation: int = 1
    before: int = 0
    after: int = 0

    @property
    def reach(self) -> int:
        """How far a patch spreads."""
        return (self.taps - 1) * self.dilation + 1

    @property
    def outputs(self) -> int:
        return (self.before + self.length + self.after - self.reach) // self.stride + 1

    @property
    def is_plain(self) -> bool:
        """Whether each output reads the input at its own index."""
        return self == Extent(self.length)

    def inside(self, tap: int) -> int:
        """The number of outputs for which this tap reads the input, and not its padding."""
        start = tap * self.dilation - self.before
        first = max(ceil_div(-start, self.stride), 0)
        return max(min(ceil_div(self.length - start, self.stride), self.outputs) - first, 0)

    def with_taps(self, first: int, count: int) -> "Extent":
        """The same outputs, from some of the taps."""
        before = self.before - first * self.dilation
        after = self.after - (self.taps - first - count) * self.dilation
        return self._replace(taps=count, before=before, after=after)
