"""The plan for a convolution, and the kernels and the scratch that follow from it."""

import itertools
import math
from dataclasses import dataclass
from typing import Literal, TypeAlias

from matmill.cpu.abi.convolution import AXES, COLUMNS, LISTS, LOOP, MOST_ROWS, ROWS, Run, Runs
from matmill.cpu.drivers.convolver import Convolver
from matmill.cpu.drivers.depthwise_convolver import DepthwiseConvolver, Strip
from matmill.cpu.drivers.plane_convolver import PlaneConvolver, Rows
from matmill.cpu.drivers.row_convolver import RowConvolver
from matmill.cpu.kernels.finish import Finish
from matmill.cpu.kernels.outer import OuterDot
from matmill.cpu.kernels.patches import PatchDot, QuantizePixels
from matmill.cpu.kernels.stage import Stage
from matmill.cpu.kernels.winograd import FromPoints, ToPoints
from matmill.cpu.schedule.convolution.problem import Convolution
from matmill.cpu.schedule.convolution.window import Window, window_of_a_plane, window_of_pixels
from matmill.cpu.schedule.method import most_tile_rows
from matmill.cpu.schedule.problem import Factor
from matmill.cpu.schedule.staging import plan_stage
from matmill.formats.panels import Panels
from matmill.formats.strided import Strided
from matmill.formats.winograd import points_for
from matmill.jit.compiler import Kernel
from matmill.jit.records import WORD
from matmill.layout.axes import (
    CACHE_LINE,
    Shape,
    Strides,
    ceil_div,
    compact_strides,
    even_share,
    padded_pitch,
    round_up,
)
from matmill.lazy import lazy
from matmill.targets.host import Caches
from matmill.targets.target import Target

Form: TypeAlias = Literal["patches", "depthwise", "planes", "rows", "winograd"]

#: So many k are summed before the next panel's turn. A constant, since it shapes the bits.
_CHUNK = 1024
#: Planes that are used once are read so many at a time, which the hardware can prefetch.
_STREAMS = 16
#: The taps of a chunk, at most, which bounds the table.
_MOST_TAPS = 64
#: Pixels of fewer bytes lie side by side in a window, so that a row of taps is one run.
_SMALL_PIXEL = 256
#: Less than this of the weights is in the L2 cache already.
_WORTH_PREFETCHING = 256 << 10
#: More vectors in a plane's tile would only add to what runs over a box's end.
_MOST_VECTORS = 12
#: A depthwise tile keeps two pipelines busy with the one, and the other bounds its code.
_FEWEST_PIXELS, _MOST_PIXELS = 8, 14
_LONGEST_STRIP = 16
#: Rows of x with these steps are read whole, and thinned in registers.
_THINNINGS = (1, 2, 4)


@dataclass(frozen=True)
class ConvolutionPlan:
    target: Target
    caches: Caches
    problem: Convolution
    form: Form
    #: An item's pixels along each axis, and its columns.
    blocks: Shape
    block_columns: int
    #: For Winograd's method, a tile's outputs along the last two axes.
    tile: tuple[int, int] = (1, 1)
    cycles: float = 0
    threads: int = 1

    @property
    def lanes(self) -> int:
        return self.target.lanes(self.problem.method.sums)

    @lazy
    def pixels(self) -> int:
        return math.prod(self.blocks)

    @property
    def columns(self) -> int:
        """Of one of `groups`."""
        method = self.problem.method
        return method.groups if self.form == "depthwise" else method.outputs

    @lazy
    def grid(self) -> Shape:
        """The boxes along each axis, the groups, and the blocks of columns."""
        boxes = map(ceil_div, self.problem.finish.shape[:-1], self.blocks)
        groups = 1 if self.form == "depthwise" else self.problem.method.groups
        return *boxes, groups, ceil_div(self.columns, self.block_columns)

    @property
    def channels(self) -> int:
        """Those of x that an item reads."""
        return self.block_columns if self.form == "depthwise" else self.problem.method.channels

    @lazy
    def window(self) -> Window | None:
        """None if the patches are read where they lie."""
        problem, channels = self.problem, self.channels
        if self._reads_in_place:
            return None
        if self.form == "planes":
            return window_of_a_plane(problem, self.blocks)
        # The stage writes whole vectors. Those must not reach a pixel that it has written before.
        size, lanes = channels * self._rows.destination.element.size, self._rows.lanes
        is_tight = size < _SMALL_PIXEL and (channels <= lanes or channels % lanes == 0)
        return window_of_pixels(problem, self.blocks, size if is_tight else padded_pitch(size))

    @lazy
    def tile_shape(self) -> tuple[int, int]:
        """The rows of registers, and the vectors in each."""
        method, target = self.problem.method, self.target
        if self.form == "planes":
            return _plane_tile(method.outputs, target)
        if self.form == "depthwise":
            most = min(max(target.registers - 1 - self.strip[0], _FEWEST_PIXELS), _MOST_PIXELS)
            return even_share(self.blocks[-1], most), 1
        vectors = min(ceil_div(self.columns, self.lanes), target.panel_vectors)
        most = most_tile_rows(method.dot, method.layout, vectors, target)
        return even_share(self.pixels, most), vectors

    @lazy
    def strip(self) -> tuple[int, int]:
        """Depthwise: how many taps of a row share their loads, and the stride in those."""
        width = self.problem.extents[-1]
        if width.dilation > 1 or (self.window and self.window.axes[-1].segments > 1):
            return 1, 1
        sharing = range(width.stride + 1, min(width.taps, _LONGEST_STRIP) + 1)
        return max(((n, width.stride) for n in sharing if width.taps % n == 0), default=(1, 1))

    @lazy
    def joined_taps(self) -> int:
        """How many neighbouring taps are one run, where none of them is in the padding."""
        problem, width, size = (
            self.problem,
            self.problem.extents[-1],
            self.problem.method.dot.lhs.size,
        )
        if self.window:
            axis = self.window.axes[-1]
            step = width.dilation // axis.spacing * axis.pitch * (axis.segments == 1)
        else:
            step = width.dilation * problem.x.strides[-2]
        is_one_run = step == self.channels * size and width.taps <= self._most_taps
        return width.taps if is_one_run and not problem.method.quantizes else 1

    @property
    def chunk(self) -> int:
        """For planes, in k. Else in taps: whole rows of the kernel, if one fits."""
        if self.form == "planes":
            is_streamed = self.problem.taps == 1 and self.problem.method.is_narrow
            return _STREAMS if is_streamed else _CHUNK
        row = self.problem.extents[-1].taps
        unit = row if row <= self._most_taps else 1
        return unit * even_share(self.problem.taps // unit, self._most_taps // unit)

    @lazy
    def roles(self) -> tuple[int, ...]:
        """What each axis of pixels, and then the columns, are to the finish."""
        roles, shape, arrays = [LOOP] * (AXES + 1), self.problem.finish.shape, self.problem.arrays
        if self.form == "planes":
            roles[-2] = COLUMNS
            roles[-3 if self.blocks[-2] > 1 else -1] = ROWS
            return tuple(roles)
        *_, across, channel = map(abs, self.problem.finish.outputs[0].strides)
        is_turned = self.form == "rows" or (
            shape[-2] > 1 and (self.columns == 1 or across < channel)
        )
        roles[-2:] = (COLUMNS, ROWS) if is_turned else (ROWS, COLUMNS)
        for axis in reversed(range(1, AXES)):
            if self.blocks[axis] < shape[axis] or any(
                x.strides[axis - 1] != shape[axis] * x.strides[axis] for x in arrays
            ):
                break
            roles[axis - 1] = roles[axis]
        return tuple(roles)

    @property
    def is_turned(self) -> bool:
        """Whether the sums are transposed before the finish."""
        return self.form not in ("planes", "rows") and self.roles[-1] == ROWS

    @property
    def tiles(self) -> int:
        """Winograd's, in a whole box."""
        return self.pixels // math.prod(self.tile)

    @property
    def points(self) -> int:
        return math.prod(len(points_for(size)) for size in self.tile)

    @lazy
    def areas(self) -> dict[str, tuple[int, int]]:
        """What scratch holds: for each area, how many rows it has, and their pitch."""
        size, window, (rows, vectors) = self.problem.method.sums.size, self.window, self.tile_shape
        if self.form == "planes":
            spare = vectors * self.target.vector_bytes
            pitch = padded_pitch(self.blocks[0] * self.plane_pitches[0] + spare)
            return {
                "window": (self.channels, window.nbytes if window else 0),
                "zeros": (1, round_up(spare, CACHE_LINE)),  # The last tile reads beyond the window.
                "sums": (round_up(self.block_columns, rows), pitch),
            }
        if self.form == "rows":
            return {"sums": (self.block_columns, padded_pitch((self.pixels + self.lanes) * size))}
        sums = self.pixels + rows, padded_pitch(self.block_columns * size)
        areas = {
            "zeros": (1, padded_pitch(self.channels * size + CACHE_LINE)),
            "window": (1, window.nbytes if window else 0),
            "sums": sums,
            "turned": (self.block_columns * self.is_turned, padded_pitch(self.pixels * size)),
        }
        if self.form == "depthwise":
            return areas | {"table": (self.problem.taps, Strip.size)}
        areas["pixels"] = LISTS, (self.pixels + 2 * MOST_ROWS) * WORD
        areas["table"] = ceil_div(self.pixels, rows), Runs.size + self.chunk * Run.size
        if self.form == "winograd":
            inputs, products = (
                padded_pitch(self.tiles * pitch)
                for pitch in (self.input_pitch, self.problem.method.layout.width * size)
            )
            areas |= {"inputs": (self.points, inputs), "products": (self.points, products)}
            areas["direct"] = sums
        return areas

    @property
    def plane_pitches(self) -> Strides:
        """Those of a plane's sums, which has the window's gaps."""
        if self.window:
            return tuple(axis.pitch for axis in self.window.axes)
        return compact_strides(self.blocks, self.problem.method.sums.size)

    @property
    def input_pitch(self) -> int:
        """From one of Winograd's tiles to the next, at one point."""
        return padded_pitch(self.channels * self.problem.method.sums.size)

    @property
    def driver(self) -> Kernel:
        sums, x = self.problem.method.sums, self.problem.x
        if self.form == "depthwise":
            return DepthwiseConvolver(self.target, sums, self.tile_shape[0], *self.strip)
        if self.form == "rows":
            *_, down, across = self.problem.extents
            return RowConvolver(
                self.target, sums, (down.taps, across.taps), (down.stride, across.stride)
            )
        if self.form != "planes":
            return Convolver(self.target, sums if self.form == "winograd" else None)
        source = Strided(x.element, "dense" if self.thinning else "spaced", x.swapped)
        staged = Rows(source, self.thinning or 1) if self.window else None
        return PlaneConvolver(self.target, staged, sums, *self.tile_shape)

    @property
    def thinning(self) -> int:
        """The stride along a plane's rows, if those are read whole. Else zero."""
        x, stride = self.problem.x, self.problem.extents[-1].stride
        return stride if x.strides[-2] == x.element.size and stride in _THINNINGS else 0

    @property
    def stage(self) -> Stage | QuantizePixels | None:
        if self.window is None or self.form == "planes":
            return None
        method, rows = self.problem.method, self._staging(self.window.axes[-1].spacing)
        return QuantizePixels(rows, method.dot.lhs) if method.quantizes else rows

    @property
    def dots(self) -> list[Kernel | None]:
        """For whole panels, and for a narrow last one."""
        if self.form in ("planes", "depthwise", "rows"):  # Their drivers multiply for themselves.
            return []
        return [self._dot(columns) if columns else None for columns in self._widths]

    @property
    def transforms(self) -> tuple[Kernel, Kernel]:
        arguments = self.target, self.problem.method.sums, self.tile
        return ToPoints(*arguments), FromPoints(*arguments)

    @property
    def most_passing(self) -> int:
        """How many of Winograd's tiles one pass over a panel takes, at most."""
        method = self.problem.method
        return most_tile_rows(method.dot, self._plain_panels, self.tile_shape[1], self.target)

    @property
    def point_dots(self) -> list[Kernel | None]:
        """For Winograd's products, as its record lists them."""
        shape, sizes = self.problem.finish.shape[:-1], (*[1] * (AXES - 2), *self.tile)
        per_axis = [
            {ceil_div(min(n, block), size), ceil_div(n % block or block, size)}
            for n, block, size in zip(shape, self.blocks, sizes, strict=True)
        ]
        heights = set()
        for tiles in map(math.prod, itertools.product(*per_axis)):
            passes = ceil_div(tiles, self.most_passing)
            heights |= {tiles // passes, ceil_div(tiles, passes)}
        passes = ceil_div(self.tiles, self.most_passing)
        return [
            self._outer(self._plain_panels, rows, columns, passes, self.points)
            if columns and rows in heights
            else None
            for columns in self._widths
            for rows in range(MOST_ROWS + 1)
        ]

    @property
    def turn(self) -> Stage | None:
        sums = self.problem.method.sums
        return Stage(self.target, Strided(sums), False, Panels(sums, 1)) if self.is_turned else None

    @property
    def finish(self) -> Finish:
        finish, axis = self.problem.finish, self.axis_in(COLUMNS)
        *arrays, sums = (
            *(Strided.of(x.element, x.strides[axis], x.swapped) for x in self.problem.arrays),
            Strided(self.problem.method.sums),
        )
        inputs, outputs = arrays[: len(finish.operands)], arrays[len(finish.operands) :]
        return Finish(self.target, finish.expression, (sums, *inputs), tuple(outputs))

    def axis_in(self, role: int) -> int:
        """The innermost of those with that role."""
        return max(axis for axis, own in enumerate(self.roles) if own == role)

    def kernels(self) -> list[Kernel]:
        needed = [*self.dots, self.driver, self.stage, self.turn, self.finish]
        if self.form == "winograd":
            needed = [*self.point_dots, *self.transforms, *needed]
        return [kernel for kernel in needed if kernel is not None]

    @property
    def _reads_in_place(self) -> bool:
        x, method = self.problem.x, self.problem.method
        if x.element != method.dot.lhs or x.swapped or method.quantizes:
            return False
        if self.form == "rows":
            return True
        if self.form == "planes":  # A plain row needs no padding, and has no gaps.
            row, tile = self.problem.extents[-1], self.tile_shape[1] * self.lanes
            is_one_row = self.problem.taps == 1 and self.pixels == self.blocks[-1] and self.thinning
            is_one_row = is_one_row and not any(e.before or e.after for e in self.problem.extents)
            shortest = row.outputs % self.pixels or self.pixels
            return bool(is_one_row and row.is_plain and shortest >= tile)
        is_dense = x.strides[-1] == x.element.size
        if self.form == "patches":
            return is_dense or method.channels == 1
        # The other forms load whole vectors.
        return (
            is_dense and max(method.channels, self.columns * method.is_depthwise) % self.lanes == 0
        )

    @property
    def _most_taps(self) -> int:
        return min(max(_CHUNK // self.problem.method.channels, 1), _MOST_TAPS)

    @property
    def _widths(self) -> tuple[int, int]:
        width = self.problem.method.layout.width
        return width * (self.columns >= width), self.columns % width

    @property
    def _plain_panels(self) -> Panels:
        return Panels(self.problem.method.sums, self.problem.method.layout.width)

    @lazy
    def _rows(self) -> Stage:
        return self._staging(1)

    def _staging(self, spacing: int) -> Stage:
        x, method = self.problem.x, self.problem.method
        staged = Panels(method.sums if method.quantizes else method.dot.lhs, 1)
        stage = plan_stage(Factor(x, x.strides[-1]), x.strides[-2] * spacing, staged, self.target)
        assert isinstance(stage, Stage)
        if spacing == 2 and x.strides[-2] == x.element.size != x.strides[-1]:
            stage = Stage(self.target, Strided(x.element, "alternate", x.swapped), False, staged)
        return stage._replace(interleaved=0, looks_ahead=not stage.along_depth)

    def _dot(self, columns: int) -> Kernel:
        method, rows = self.problem.method, self.tile_shape[0]
        outer = self._outer(
            method.layout, rows, columns, ceil_div(self.pixels, rows), self.problem.taps
        )
        return PatchDot(outer, columns < method.layout.width, method.quantizes)

    def _outer(self, layout: Panels, rows: int, columns: int, passes: int, taps: int) -> OuterDot:
        """The passes over a panel share the prefetching of the next."""
        method = self.problem.method
        vectors = ceil_div(columns, self.lanes)
        outer = OuterDot(self.target, method.dot, layout._replace(width=0), rows, vectors)
        weights = method.groups * layout.matrix_bytes(method.outputs, taps * method.channels)
        if weights <= _WORTH_PREFETCHING:
            return outer
        lines = ceil_div(outer.turn * layout.step_stride(columns), passes * CACHE_LINE)
        level = 1 if self.caches.is_l3_quick else 2
        return outer._replace(prefetches=lines, each_step=False, level=level)


def _plane_tile(outputs: int, target: Target) -> tuple[int, int]:
    """A tile's channels must lie in one panel. Its shorter side and one more need registers too."""
    most = target.registers // 4
    rows = outputs if outputs <= most else most
    fitting = (n for n in range(1, _MOST_VECTORS + 1) if rows * n + min(rows, n) < target.registers)
    return rows, max(fitting)
