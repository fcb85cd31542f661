"""Winograd's method. It keeps all that patches need, to redo sums that are not finite."""

import itertools
import math
from collections.abc import Iterable

from matmill.cpu.conv import plan
from matmill.cpu.conv.forms.patches import Patches
from matmill.cpu.conv.kernels.patch_driver import Convolver
from matmill.cpu.conv.kernels.winograd_driver import FromPoints, ToPoints
from matmill.cpu.conv.plan import CALL, TILE, Areas, Cycles, Tile
from matmill.cpu.conv.problem import ConvMethod, Convolution
from matmill.cpu.conv.records import AXES, MOST_ROWS
from matmill.cpu.gemm.method import most_tile_rows
from matmill.formats.panels import Panels
from matmill.formats.winograd import TAPS, TILES, points_for
from matmill.jit.compiler import Kernel
from matmill.layout.axes import ceil_div, padded_pitch
from matmill.layout.extent import Extent
from matmill.layout.sizes import is_symbolic, largest
from matmill.lazy import lazy
from matmill.targets.target import MULTIPLY_ADD, Target

#: In cycles, for a vector at one point, on its way there or back.
_TRANSFORMED = 3


class Winograd(Patches):
    form, manner = "winograd", "by Winograd's method"

    @classmethod
    def tiles_for(cls, problem: Convolution, target: Target) -> Iterable[Tile]:
        if problem.transformed is None or not problem.is_flat:
            return []
        *_, down, across = problem.extents
        return itertools.product(_sizes(down), _sizes(across))

    @property
    def driver(self) -> Kernel:
        return Convolver(self.target, self.problem.method.sums)

    @property
    def finds_channels(self) -> bool:
        return self.problem.has_channels_last and self.channels % self.lanes == 0

    @lazy
    def streams(self) -> list[tuple[int, int, int, bool]]:
        return []

    @property
    def tiles(self) -> int:
        """The number of tiles in a whole box."""
        return self.pixels // math.prod(self.tile)

    @lazy
    def points(self) -> int:
        return math.prod(len(points_for(size)) for size in self.tile)

    @property
    def input_pitch(self) -> int:
        """The bytes from one tile to the next, at one point."""
        return padded_pitch(self.channels * self.problem.method.sums.size)

    @property
    def most_rows(self) -> int:
        """How many tiles one pass over a panel takes, at most."""
        return most_tile_rows(self._at_points.dot, self._panels, self.vectors, self.target)

    @property
    def transforms(self) -> tuple[Kernel, Kernel]:
        arguments = self.target, self.problem.method.sums, self.tile
        return ToPoints(*arguments, self.problem.method.dot.lhs), FromPoints(*arguments)

    @property
    def point_dots(self) -> list[Kernel | None]:
        """The microkernels by height: for whole panels, and then for a narrow one."""
        heights, passes = self._heights(), ceil_div(largest(self.tiles), self.most_rows)
        return [
            self._outer(self._at_points, (rows, columns), passes, self.points)
            if columns and rows in heights
            else None
            for columns in self._widths
            for rows in range(MOST_ROWS + 1)
        ]

    @property
    def areas(self) -> Areas:
        areas = super().areas
        products = padded_pitch(self._panels.step_stride(self._panels.width) * self.tiles)
        inputs = padded_pitch(self.tiles * self.input_pitch)
        transformed = {"inputs": (self.points, inputs), "products": (self.points, products)}
        return {**areas, **transformed, "direct": areas["sums"]}

    def kernels(self) -> list[Kernel]:
        return [*filter(None, self.point_dots), *self.transforms, *super().kernels()]

    def summing(self) -> Cycles:
        tiles, points, channels = self.tiles, self.points, self.channels
        size = self.problem.method.sums.size
        passes = ceil_div(tiles, self.most_rows)
        panels = ceil_div(self.block_columns, self._panels.width)
        product = passes * (channels * plan.step(tiles / passes, self.vectors) + TILE) + CALL
        inputs = plan.spilt(points * tiles * channels * size, self.caches)
        weights = points * channels * self.block_columns * size
        work = self._beside_weights(panels * (points * product + inputs), weights)
        back = panels * tiles * (CALL + self.vectors * points * _TRANSFORMED)
        there = tiles * (2 * CALL + ceil_div(channels, self.lanes) * points * _TRANSFORMED)
        return Cycles(work + back, self._reading() + there + 2 * inputs)

    @property
    def _panels(self) -> Panels:
        return Panels(self.problem.method.sums, self.problem.method.layout.width)

    @property
    def _at_points(self) -> ConvMethod:
        """The transforms magnify errors, so these products are never narrowed."""
        method = self.problem.method
        return method._replace(layout=self._panels, dot=MULTIPLY_ADD[method.sums])

    def _heights(self) -> set[int]:
        """The heights into which the driver cuts the tiles of any box, also of one at an edge."""
        shape, sizes = self.problem.epilogue.shape[:-1], (*[1] * (AXES - 2), *self.tile)
        if is_symbolic(shape):
            return set(range(1, self.most_rows + 1))
        per_axis = [
            {ceil_div(min(length, block), size), ceil_div(length % block or block, size)}
            for length, block, size in zip(shape, self.blocks, sizes, strict=True)
        ]
        heights = set()
        for tiles in map(math.prod, itertools.product(*per_axis)):
            passes = ceil_div(tiles, self.most_rows)
            heights |= {tiles // passes, ceil_div(tiles, passes)}
        return heights


def _sizes(extent: Extent) -> tuple[int, ...]:
    if extent.stride > 1 or (extent.taps > 1 and extent.dilation > 1):
        return ()
    return TILES if extent.taps == TAPS else (1,)
