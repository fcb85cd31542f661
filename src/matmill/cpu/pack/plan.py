"""The layout that `pack` gives an operand, and the plans that write and read it.

Every job here takes the source, the destination and perhaps the lines' scales, in that order.
"""

import math
from typing import NamedTuple

from matmill.cpu.gemm.problem import Factor
from matmill.cpu.pack.block_import import Import
from matmill.cpu.pack.blocks import Expand
from matmill.cpu.pack.elements import Stage
from matmill.cpu.pack.selection import plan_stage, plan_survey, staging_cycles
from matmill.cpu.runtime.job import FIRST_SLOT
from matmill.cpu.runtime.tasks import threads_for
from matmill.formats.blocks import WIDTH, Blocks
from matmill.formats.elements import arithmetic, flipped
from matmill.formats.interchange import Interchange
from matmill.formats.panels import Panels
from matmill.jit.compiler import Kernel
from matmill.jit.types import Type, bf16, f32, i32, i64
from matmill.layout.axes import Shape, round_up
from matmill.layout.sizes import largest
from matmill.targets.target import Target

SOURCE_SLOT, DESTINATION_SLOT, SCALES_SLOT = range(FIRST_SLOT, FIRST_SLOT + 3)

_BLOCK_DEPTH = 512


def choose_panels(
    element: Type, lines: int, depth: int, target: Target, format: str | None = None
) -> Panels:
    sums = (i64 if element.bits == 64 else i32) if element.is_integer else arithmetic(element)
    lanes = target.lanes(sums)
    if 2 * lines <= lanes and depth >= 16 * lines:
        return Panels(element, 1)  # Too few lines to fill a vector: lanes will run along k.
    if element.is_complex:
        step_depth = 1
    elif element == bf16:  # Pairs suit its dot, and elsewhere they widen with a shift or a mask.
        step_depth = 2 if depth % 2 == 0 or depth > 50 else 1
    elif format == "int8" and target.tame_dot:
        step_depth = target.tame_dot.depth
    else:
        others = (element, flipped(element)) if element.bits == 8 else (element,)
        step_depth = max(target.dot(other, element, sums).depth for other in others)
    return Panels(element, lanes * target.panel_vectors, step_depth)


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

    def copy(self, panels: Panels, offset: int) -> list["Sweep"]:
        """Into `panels`. A narrow last panel is a job apart."""
        *_, lines, depth = self.shape
        stage = plan_stage(self.source, self.source.view.strides[-1], panels, self.target)
        assert isinstance(stage, Stage)
        line, whole = panels.line_bytes(depth), lines - lines % panels.width
        sweeps = []
        for first, end, width in ((0, whole, panels.width), (whole, lines, lines - whole)):
            if first < end:
                step = panels.step_stride(width)
                along = _BLOCK_DEPTH // panels.step_depth * step
                strides = (lines * line, line, _BLOCK_DEPTH, along, panels.width * line, step)
                cycles = 2 * staging_cycles(stage, largest(end - first), largest(depth))
                destination = Destination(offset, *strides)
                sweeps.append(
                    self.sweep(stage._replace(exact=True), destination, cycles, first, end)
                )
        return sweeps

    def survey(self, result: Type, offset: int, plane: int = 0) -> "Sweep":
        *_, lines, depth = self.shape
        survey = plan_survey(self.source, self.source.view.strides[-1], result, self.target)
        destination = Destination(offset, lines * result.size, result.size, depth, 0, plane)
        return self.sweep(survey, destination, largest(lines * depth) / 4, 0, lines)

    def imported(self, kind: Interchange, offset: int) -> "Sweep":
        """Into blocks. Here the shape's depth counts blocks."""
        *_, lines, blocks = self.shape
        line = blocks * kind.blocks.step_bytes
        strides = (round_up(lines, WIDTH) * line, line, blocks, 0, WIDTH * line)
        return self.sweep(
            Import(self.target, kind), Destination(offset, *strides), lines * line, 0, lines
        )

    def expand(self, blocks: Blocks) -> "Sweep":
        """Into float32 matrices of (depth, lines), both padded to whole blocks."""
        *_, lines, depth = self.shape
        row, along = round_up(lines, WIDTH) * f32.size, round_up(64, blocks.step_depth)
        matrix = round_up(depth, blocks.step_depth) * row
        destination = Destination(0, matrix, f32.size, along, along * row, WIDTH * f32.size, row)
        expand = Expand(self.target, blocks, Panels(f32, WIDTH))
        return self.sweep(expand, destination, lines * depth, 0, lines)

    def sweep(
        self, kernel: Kernel, to: Destination, cycles: float, first: int, end: int
    ) -> "Sweep":
        """`cycles` is for one matrix, and `first` and `end` are lines."""
        cycles *= largest(math.prod(self.shape[:-2]))
        threads = threads_for(cycles, self.thread_limit)
        return Sweep(self, kernel, to, first, end, cycles, threads)


class Sweep(NamedTuple):
    """The plan for one stage or survey kernel, run over some lines of every matrix."""

    transfer: Transfer
    kernel: Kernel
    destination: Destination
    first: int
    end: int
    cycles: float
    threads: int
