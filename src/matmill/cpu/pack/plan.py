"""Chooses the kernel that packs an operand, and plans the jobs that do it.

Every job here takes the source, the destination and perhaps the lines' scales, in that order.
"""

import math
from typing import NamedTuple, TypeAlias

from matmill.cpu.gemm.kernels.outliers import FindOutliers
from matmill.cpu.gemm.kernels.saturation_safe import SafePacker
from matmill.cpu.gemm.problem import Factor
from matmill.cpu.pack.block_import import Import
from matmill.cpu.pack.blocks import Decode, Expand, QuantizeGroups
from matmill.cpu.pack.elements import Packer
from matmill.cpu.pack.statistics import LineStatistic
from matmill.cpu.runtime.job import FIRST_SLOT, threads_for
from matmill.formats.blocks import WIDTH, Blocks
from matmill.formats.catalog import Interchange
from matmill.formats.panels import Panels
from matmill.formats.strided import Strided
from matmill.jit.compiler import Kernel
from matmill.jit.types import Type, f32
from matmill.layout.axes import Shape, ceil_div, planned_stride, round_up
from matmill.layout.sizes import largest
from matmill.targets.target import Target

AnyPacker: TypeAlias = Packer | Decode | Expand | QuantizeGroups | SafePacker

#: So few lines are parted by a shuffle or two each. A square's transposition would be mostly idle.
_FEW_LINES = range(2, 8)
SOURCE_SLOT, DESTINATION_SLOT, SCALES_SLOT = range(FIRST_SLOT, FIRST_SLOT + 3)

_BLOCK_DEPTH = 512


def plan_packer(
    factor: Factor, line_stride: int, destination: Panels, target: Target
) -> Packer | Expand:
    if isinstance(factor.layout, Blocks):
        return Expand(target, factor.layout, destination)
    source, along_depth = _reading(factor, line_stride, destination.width == 1)
    conversions = {"quantizes": factor.quantizes, "flips": factor.flips}
    packer = Packer(target, source, along_depth, destination, **conversions)
    lines, rest = divmod(planned_stride(factor.depth_stride), factor.view.element.size)
    is_gapless = line_stride == factor.view.element.size and type(source) is Strided and not rest
    if is_gapless and destination.width == 1 and lines in _FEW_LINES and not factor.quantizes:
        return packer._replace(interleaved=lines)
    return packer


def plan_statistic(
    factor: Factor, line_stride: int, result: Type, target: Target
) -> LineStatistic | FindOutliers:
    source, along_depth = _reading(factor, line_stride, True)
    if factor.statistic and factor.statistic.outliers:
        assert isinstance(source, Strided)
        assert not factor.gather
        return FindOutliers(target, source, along_depth)
    times = factor.statistic.times if factor.statistic else 1
    return LineStatistic(target, source, along_depth, result, times)


def _reading(factor: Factor, line_stride: int, along_depth: bool) -> tuple[Strided | Panels, bool]:
    """How to read `factor`: in whichever direction it is dense, else in the preferred one."""
    if isinstance(factor.layout, Panels) and factor.in_panels:
        return factor.layout, False
    element = factor.view.element
    strides = {True: factor.depth_stride, False: line_stride}
    if strides[along_depth] != element.size and strides[not along_depth] == element.size:
        along_depth = not along_depth
    dense = strides[along_depth] == element.size
    return Strided(element, "dense" if dense else "spaced", factor.view.swapped), along_depth


def is_turning(packer: AnyPacker | None) -> bool:
    """Whether it transposes."""
    return isinstance(packer, Packer) and packer.along_depth != (packer.destination.width == 1)


def packing_cycles(packer: AnyPacker | None, lines: int, depth: int) -> float:
    if isinstance(packer, SafePacker):
        return 1.5 * packing_cycles(packer.rows, lines, depth)
    if isinstance(packer, Decode):
        return lines * depth / packer.target.vector_bytes * (1 + 2 * packer.source.pieces_of_step)
    if not isinstance(packer, Packer):
        return 0 if packer is None else lines * depth * 16 / packer.target.vector_bytes
    lanes = packer.lanes
    gathers = isinstance(packer.source, Strided) and packer.source.spacing == "spaced"
    per_vector = 1.5 * lanes if gathers else 3
    if packer.interleaved == lines and depth >= lanes:
        return ceil_div(depth, lanes) * lines * (per_vector + lines / 2)
    if is_turning(packer):
        steps = round_up(ceil_div(depth, packer.destination.step_depth), lanes)
        return ceil_div(lines, lanes) * steps * (per_vector + lanes.bit_length())
    along, across = (depth, lines) if packer.along_depth else (lines, depth)
    interleaving = 2 * (packer.destination.step_depth > 1 and not packer.along_depth)
    return ceil_div(along, lanes) * across * (per_vector + interleaving)


class Destination(NamedTuple):
    """Where a job writes, and its strides: per matrix, per line, and per `depth` along k."""

    offset: int
    matrix: int
    line: int
    depth: int
    depth_stride: int
    panel_stride: int = 0
    step_stride: int = 0


class Transfer(NamedTuple):
    """Work on a source of shape (*batch, lines, depth), whose view has strides for all but k."""

    source: Factor
    shape: Shape
    target: Target
    thread_limit: int
    #: The lines of one item: whole panels of any width.
    block_lines: int = 256

    def copy(self, panels: Panels, offset: int) -> list["PackPlan"]:
        """Plan a copy into `panels`. A narrow last panel is a job of its own."""
        *_, lines, depth = self.shape
        packer = plan_packer(self.source, self.source.view.strides[-1], panels, self.target)
        assert isinstance(packer, Packer)
        line, whole = panels.line_bytes(depth), lines - lines % panels.width
        sweeps = []
        for first, end, width in ((0, whole, panels.width), (whole, lines, lines - whole)):
            if first < end:
                step = panels.step_stride(width)
                along = _BLOCK_DEPTH // panels.step_depth * step
                strides = (lines * line, line, _BLOCK_DEPTH, along, panels.width * line, step)
                cycles = 2 * packing_cycles(packer, largest(end - first), largest(depth))
                destination = Destination(offset, *strides)
                exact = packer._replace(exact=True)
                sweeps.append(self.sweep(exact, destination, cycles, first, end))
        return sweeps

    def measure(self, result: Type, offset: int, plane: int = 0) -> "PackPlan":
        *_, lines, depth = self.shape
        measure = plan_statistic(self.source, self.source.view.strides[-1], result, self.target)
        destination = Destination(offset, lines * result.size, result.size, depth, 0, plane)
        return self.sweep(measure, destination, largest(lines * depth) / 4, 0, lines)

    def imported(self, kind: Interchange, offset: int) -> "PackPlan":
        """Plan an import of foreign blocks. Here the shape's depth counts blocks."""
        *_, lines, blocks = self.shape
        line = blocks * kind.blocks.step_bytes
        strides = (round_up(lines, WIDTH) * line, line, blocks, 0, WIDTH * line)
        destination = Destination(offset, *strides)
        return self.sweep(Import(self.target, kind), destination, lines * line, 0, lines)

    def expand(self, blocks: Blocks) -> "PackPlan":
        """Plan decoding into float32 matrices of (depth, lines), both padded to whole blocks."""
        *_, lines, depth = self.shape
        row, along = round_up(lines, WIDTH) * f32.size, round_up(64, blocks.step_depth)
        matrix = round_up(depth, blocks.step_depth) * row
        destination = Destination(0, matrix, f32.size, along, along * row, WIDTH * f32.size, row)
        expand = Expand(self.target, blocks, Panels(f32, WIDTH))
        return self.sweep(expand, destination, lines * depth, 0, lines)

    def sweep(
        self, kernel: Kernel, to: Destination, cycles: float, first: int, end: int
    ) -> "PackPlan":
        """`cycles` is for one matrix, and `first` and `end` are lines."""
        cycles *= largest(math.prod(self.shape[:-2]))
        threads = threads_for(cycles, self.thread_limit)
        return PackPlan(self, kernel, to, first, end, cycles, threads)


class PackPlan(NamedTuple):
    """The plan to run one packing or measuring kernel over some lines of every matrix."""

    transfer: Transfer
    kernel: Kernel
    destination: Destination
    first: int
    end: int
    cycles: float
    threads: int
