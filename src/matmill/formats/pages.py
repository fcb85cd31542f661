"""A page of a key-value cache. The cache is an array of (pages, layers, groups, items)."""

from typing import NamedTuple

from matmill.jit.types import Type, f16, f32, i8
from matmill.layout.axes import round_up

#: The tokens of a page: one tile of scores on the widest vectors.
PAGE = 64
#: In q8_0, so many neighbours along a head share a float16 scale.
SCALED_TOGETHER = 32
#: The type of a cache's array, by the name of its format.
CACHE_ELEMENTS = {"f16": f16, "f32": f32, "q8_0": i8}
_WIDEST_VECTOR = 16


class PageLayout(NamedTuple):
    """One group's items in one page and layer. Both products read them as they lie.

    | part | shape |
    | keys | (d, tokens) |
    | values | (tokens, dv) |
    | in q8_0, the keys' scales and then the values' | (d / 32, tokens) and (dv / 32, tokens) |
    """

    element: Type
    depth: int
    value_depth: int

    @property
    def has_scales(self) -> bool:
        return self.element == i8

    def padded(self, depth: int) -> int:
        return round_up(depth, SCALED_TOGETHER if self.has_scales else _WIDEST_VECTOR)

    @property
    def values(self) -> int:
        """This offset and the next two count bytes."""
        return PAGE * self.padded(self.depth) * self.element.size

    @property
    def key_scales(self) -> int:
        return self.values + PAGE * self.padded(self.value_depth) * self.element.size

    @property
    def value_scales(self) -> int:
        return self.key_scales + self._scale_bytes(self.depth)

    @property
    def items(self) -> int:
        return (self.value_scales + self._scale_bytes(self.value_depth)) // self.element.size

    def _scale_bytes(self, depth: int) -> int:
        return self.has_scales * PAGE * self.padded(depth) // SCALED_TOGETHER * f16.size
