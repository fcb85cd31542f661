"""The form for any convolution but a depthwise one: a product whose rows are the patches."""

import math
from collections.abc import Iterable

from matmill.cpu.conv import plan
from matmill.cpu.conv.forms.across import AcrossChannels
from matmill.cpu.conv.kernels.patch_driver import Convolver, PatchKernel
from matmill.cpu.conv.plan import CALL, ENTRY, SINGLE, TEST, TILE, Areas, Cycles, Tile
from matmill.cpu.conv.problem import ConvMethod, Convolution
from matmill.cpu.conv.records import LISTS, MOST_ROWS, Run, Runs
from matmill.cpu.gemm.kernels.outer import OuterKernel
from matmill.cpu.gemm.method import most_tile_rows, widening_cycles
from matmill.cpu.gemm.microkernels import WORTH_PREFETCHING
from matmill.jit.compiler import Kernel
from matmill.jit.records import WORD
from matmill.layout.axes import CACHE_LINE, ceil_div, even_share, padded_pitch
from matmill.layout.sizes import largest
from matmill.lazy import lazy
from matmill.targets.target import Target

#: In cycles, for taking up a run.
_RUN = 12


class Patches(AcrossChannels):
    form, manner = "patches", "directly, lanes across the output channels"

    @classmethod
    def tiles_for(cls, problem: Convolution, target: Target) -> Iterable[Tile]:
        method = problem.method
        return [] if method.is_depthwise or method.suits_matrix_unit(target) else [SINGLE]

    @property
    def driver(self) -> Kernel:
        return Convolver(self.target)

    @property
    def finds_channels(self) -> bool:
        return self.problem.has_channels_last or self.channels == 1

    @lazy
    def vectors(self) -> int:
        return min(ceil_div(self.columns, self.lanes), self.target.panel_vectors)

    @lazy
    def tile_rows(self) -> int:
        method = self.problem.method
        most = most_tile_rows(method.dot, method.layout, self.vectors, self.target)
        return even_share(largest(self.pixels), most)

    @property
    def tiles_in_box(self) -> int:
        panels = ceil_div(self.columns, self.problem.method.layout.width)
        chunks = ceil_div(self.problem.taps, self.problem.chunk)
        return ceil_div(largest(self.pixels), self.tile_rows) * panels * chunks

    @property
    def dots(self) -> list[Kernel | None]:
        method, passes = self.problem.method, ceil_div(largest(self.pixels), self.tile_rows)

        def dot(columns: int) -> Kernel:
            outer = self._outer(method, (self.tile_rows, columns), passes, self.problem.taps)
            return PatchKernel(outer, columns < method.layout.width, method.quantizes)

        return [dot(columns) if columns else None for columns in self._widths]

    @property
    def areas(self) -> Areas:
        longest_run = self._joined_taps * self.channels * self.problem.method.sums.size
        return super().areas | {
            "zeros": (1, padded_pitch(longest_run + CACHE_LINE)),  # With a quantized pixel's scale.
            "pixels": (LISTS, (self.pixels + 2 * MOST_ROWS) * WORD),
            "table": (
                ceil_div(self.pixels, self.tile_rows),
                Runs.size + self.problem.chunk * Run.size,
            ),
        }

    @property
    def details(self) -> dict[str, int]:
        chunks = {"chunk": self.problem.chunk, "joined_taps": self._joined_taps}
        return {**chunks, "tile_rows": self.tile_rows}

    def summing(self) -> Cycles:
        problem, method, vectors = self.problem, self.problem.method, self.vectors
        tiles = ceil_div(self.pixels, self.tile_rows)
        panels = ceil_div(self.block_columns, method.layout.width)
        chunks = ceil_div(problem.taps, self.problem.chunk)
        # A tile skips a tap only if all of its pixels do. That fails most in small boxes.
        needed, inside = math.prod(problem.needed_shares), math.prod(problem.inside_shares)
        fails = 2 / tiles + self.tile_rows / self.blocks[-1] / 2 + (needed < 1 / 2) / 4
        taps = problem.taps * (needed + (1 - needed) * min(fails, 1))
        joined = problem.inside_shares[-1] * (1 - 1 / self._joined_taps)
        runs, tests = taps * (1 - joined), problem.taps * (1 - joined) * (1 - inside)

        step = plan.step(self.tile_rows, vectors, method.dot.cycles)
        step += vectors * widening_cycles(method.layout, method.dot.rhs, self.target) / 2
        tile = taps * method.tap_depth / method.dot.depth * step + runs * _RUN + chunks * TILE
        read = self.pixels * problem.spread * self.channels * method.dot.lhs.size
        work = panels * (tiles * tile + plan.spilt(read, self.caches))
        weights = method.layout.matrix_bytes(self.block_columns, problem.taps * method.channels)
        work = self._beside_weights(work, weights)

        table = tiles * (TILE + runs * ENTRY + tests * TEST) + self.pixels
        table += 3 * CALL * math.prod(self.blocks[:-1]) / method.groups
        if chunks > 1:
            return Cycles(work + table, self._reading())
        return Cycles(work, self._reading() + table / (method.groups if self.window else 1))

    @lazy
    def _joined_taps(self) -> int:
        """How many neighbouring taps are one run, where none of them is in the padding."""
        method, row = self.problem.method, self.problem.extents[-1]
        step = row.dilation * self.problem.x.strides[-2]
        if self.window:
            axis = self.window.axes[-1]
            step = row.dilation // axis.spacing * axis.pitch * (axis.segments == 1)
        is_one_run = step == method.tap_depth * method.dot.lhs.size and not method.quantizes
        return row.taps if is_one_run and self.problem.chunk % row.taps == 0 else 1

    @property
    def _widths(self) -> tuple[int, int]:
        """The widths of a whole panel and of the narrow last one, or zero where there is none."""
        width = self.problem.method.layout.width
        return width * (self.columns >= width), self.columns % width

    def _outer(
        self, method: ConvMethod, shape: tuple[int, int], passes: int, taps: int
    ) -> OuterKernel:
        """The passes over a panel share the prefetching of the next."""
        layout, (rows, columns) = method.layout, shape
        vectors = ceil_div(columns, self.lanes)
        outer = OuterKernel(self.target, method.dot, layout._replace(width=0), rows, vectors)
        weights = method.groups * layout.matrix_bytes(method.outputs, taps * method.channels)
        if weights <= WORTH_PREFETCHING:
            return outer
        lines = ceil_div(outer.turn * layout.step_stride(columns), passes * CACHE_LINE)
        level = 1 if self.caches.is_l3_quick else 2
        return outer._replace(prefetches=lines, each_step=False, level=level)
