"""The forms whose lanes run along pixels: for narrow groups, few channels and small kernels."""

import math
from collections.abc import Iterable

from matmill.cpu.conv import plan
from matmill.cpu.conv.kernels.plane_driver import Copying, PlaneConvolver, RowConvolver
from matmill.cpu.conv.plan import CALL, SINGLE, UNALIGNED, Areas, ConvolutionPlan, Cycles, Tile
from matmill.cpu.conv.problem import Convolution, Window, window_of_a_plane
from matmill.cpu.conv.records import AXES, COLUMNS, LOOP, ROWS
from matmill.formats.panels import Panels
from matmill.formats.strided import Strided
from matmill.jit.compiler import Kernel
from matmill.layout.axes import CACHE_LINE, ceil_div, compact_strides, padded_pitch, round_up
from matmill.layout.sizes import largest
from matmill.lazy import lazy
from matmill.targets.target import Target

#: More vectors in a tile would only add to what runs over a box's end.
_MOST_VECTORS = 12
#: Planes that are used once are read so many at a time, which the hardware can prefetch.
_STREAMS = 16
#: Rows of x with these strides are read whole, and thinned in registers.
_THINNINGS = (1, 2, 4)
#: In cycles. A step uses only a part of a cache line of weights, if it has to fetch that.
_FROM_L2 = 2
#: Bytes in a cycle from L3, with one plane read at a time and nothing to do meanwhile.
_ONE_STREAM, _ONE_QUICK_STREAM = 6, 12
#: It has code for each tap.
_MOST_TAPS = 49


class Planes(ConvolutionPlan):
    form, manner = "planes", "directly, lanes along the pixels"

    @classmethod
    def tiles_for(cls, problem: Convolution, target: Target) -> Iterable[Tile]:
        method = problem.method
        return [plan.SINGLE] if method.layout == Panels(method.sums, method.layout.width) else []

    @property
    def driver(self) -> Kernel:
        x, thinning = self.problem.x, self._thinning
        source = Strided(x.element, "dense" if thinning else "spaced", x.swapped)
        packed = Copying(source, thinning or 1) if self.window else None
        sums = self.problem.method.sums
        return PlaneConvolver(self.target, packed, sums, *self._registers, self._streams)

    @lazy
    def window(self) -> Window | None:
        """Where each output reads just its own pixel, x is planes already."""
        problem, row = self.problem, self.problem.extents[-1]
        is_pointwise = all(x.taps == 1 and x.before == x.after == 0 for x in problem.extents)
        is_row = math.prod(map(largest, self.blocks[:-1])) == 1
        if is_pointwise and is_row and problem.has_plain_input and self._thinning == 1:
            last_box = row.outputs - (self.grid[AXES - 1] - 1) * self.blocks[-1]
            if last_box >= self._registers[1] * self.lanes:
                return None
        return window_of_a_plane(problem, self.blocks)

    @lazy
    def roles(self) -> tuple[int, ...]:
        if self.pitches == compact_strides(self.blocks, self.problem.method.sums.size):
            return super().roles
        roles = [*[LOOP] * (AXES - 1), COLUMNS, LOOP]
        roles[-3 if self.blocks[-2] > 1 else -1] = ROWS
        return tuple(roles)

    @property
    def areas(self) -> Areas:
        rows, vectors = self._registers
        spare = vectors * self.target.vector_bytes
        pitch = padded_pitch(self.blocks[0] * self.pitches[0] + spare)
        return {
            "window": (self.problem.method.channels, self.window.nbytes if self.window else 0),
            "zeros": (1, round_up(spare, CACHE_LINE)),  # The last tile reads beyond the window.
            "sums": (round_up(self.block_columns, rows), pitch),
        }

    @property
    def details(self) -> dict[str, int]:
        chunk = self.problem.chunk * self.problem.method.channels
        return {"chunk": _STREAMS if self._streams else chunk}

    def summing(self) -> Cycles:
        problem, method, (rows, vectors) = self.problem, self.problem.method, self._registers
        width, depth = self.target.vector_bytes, problem.taps * method.channels
        size = sum((n - 1) * pitch for n, pitch in zip(self.blocks, self.pitches, strict=True))
        tiles = (1 + size // (vectors * width)) * ceil_div(self.block_columns, rows)
        step = max(
            plan.step(rows, vectors, method.dot.cycles), (rows + vectors * plan.UNALIGNED) / 2
        )
        # A tile's part of the planes is read again for its next channels, perhaps from L2.
        *outer, row = problem.extents
        runs = method.channels * math.prod(x.taps for x in outer) * min(row.stride, row.taps)
        step += 1 / 2 + vectors / 2 * (runs * (vectors + 2) * width > self.caches.l1 // 2)
        weights = depth * self.block_columns * method.sums.size
        step += _FROM_L2 * min(max(weights / self.caches.l1 - 1 / 2, 0), 1)
        planes = (self.window.nbytes if self.window else size) * method.channels
        spilt = sum(plan.spilt(x, self.caches) for x in (planes, size * self.block_columns))
        work = self._beside_weights(tiles * (depth * step + 2 * plan.TILE) + spilt, weights)
        return Cycles(work, method.channels * self._reading() + 2 * plan.spilt(planes, self.caches))

    def _reading(self) -> float:
        """The cycles for one plane."""
        if self.window is None:
            return 10 * self._far_run
        rows, width, runs = self._copied_rows(self.window)
        distance = self.problem.x.strides[-2] * self.window.axes[-1].spacing
        gathered = self.lanes * plan.gathered(distance, rows * width, self.caches)
        row = 2 * plan.ROW + ceil_div(width, self.lanes) * (
            plan.COPIED * self._thinning or gathered
        )
        if self._far_run and self._thinning:
            row += (
                width
                * distance
                / (_ONE_QUICK_STREAM if self.caches.is_since_zen_4 else _ONE_STREAM)
            )
        clearing = self.window.nbytes / self.target.vector_bytes / self.problem.method.groups
        return plan.CALL + rows * row + runs * self._far_run + clearing

    @property
    def _streams(self) -> bool:
        return self.problem.taps == 1 and self.problem.method.is_narrow

    @property
    def _thinning(self) -> int:
        """The stride along the rows, if those are read whole. Else zero."""
        x, stride = self.problem.x, self.problem.extents[-1].stride
        return stride if x.strides[-2] == x.element.size and stride in _THINNINGS else 0

    @lazy
    def _registers(self) -> tuple[int, int]:
        """A tile's channels, which lie in one panel, and its vectors.

        Its shorter side and one more value need registers too.
        """
        registers = self.target.registers
        rows = min(self.columns, registers // 4)
        sizes = range(1, _MOST_VECTORS + 1)
        return rows, max(n for n in sizes if rows * n + min(rows, n) < registers)


class RowForm(ConvolutionPlan):
    form, manner = "rows", "directly, lanes along each row"

    @classmethod
    def tiles_for(cls, problem: Convolution, target: Target) -> Iterable[Tile]:
        x, method, (*_, down, across) = problem.x, problem.method, problem.extents
        needs = (
            method.channels == 1 and (method.is_narrow or method.is_depthwise),
            problem.is_flat and problem.taps <= min(_MOST_TAPS, problem.chunk),
            down.dilation == across.dilation == 1 and across.stride <= 2,
            problem.has_plain_input and x.strides[-2] == x.element.size,
            target.isa.masks_loads(x.element.bits),
        )
        return [SINGLE] if all(needs) else []

    @property
    def driver(self) -> Kernel:
        *_, down, across = self.problem.extents
        taps, strides = (down.taps, across.taps), (down.stride, across.stride)
        return RowConvolver(self.target, self.problem.method.sums, taps, strides)

    @property
    def areas(self) -> Areas:
        size = (self.pixels + self.lanes) * self.problem.method.sums.size
        return {"sums": (self.block_columns, padded_pitch(size))}

    def summing(self) -> Cycles:
        (*images, height, width), (*_, down, across) = self.blocks, self.problem.extents
        loads = min(down.stride, down.taps) * round_up(across.taps, across.stride) * UNALIGNED
        turn = (self.problem.taps + loads * across.stride) / 2
        turns = height + ceil_div(down.taps, down.stride) - 1
        slides = self.block_columns * math.prod(images) * ceil_div(width, self.lanes)
        return Cycles(slides * (turns * turn + 2 * CALL + self.problem.taps), 10 * self._far_run)
