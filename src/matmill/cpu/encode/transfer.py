"""The layout that `pack` gives an operand, and the jobs that write and read it.

Every job here takes the source, the destination and perhaps the lines' scales, in that order.
"""

import math
from typing import NamedTuple

from matmill.cpu.abi.job import FIRST_SLOT
from matmill.cpu.abi.window import Staging
from matmill.cpu.drivers.packer import Packer, Packing
from matmill.cpu.encode.job import Grid, threads_for
from matmill.cpu.kernels.block_stage import Expand, Import
from matmill.cpu.kernels.stage import Stage
from matmill.cpu.runtime.pool import BASELINE
from matmill.cpu.schedule.problem import Factor
from matmill.cpu.schedule.staging import plan_stage, plan_survey, staging_cycles
from matmill.formats.blocks import WIDTH, Blocks
from matmill.formats.elements import Array, arithmetic, flipped
from matmill.formats.interchange import Interchange
from matmill.formats.panels import Panels
from matmill.jit.compiler import Kernel, address_of
from matmill.jit.types import Type, bf16, f32, i32, i64
from matmill.layout.axes import Shape, ceil_div, compact_strides, round_up
from matmill.targets.target import Target

SOURCE_SLOT, _DESTINATION_SLOT, _SCALES_SLOT = range(FIRST_SLOT, FIRST_SLOT + 3)

_BLOCK_LINES = 256
_BLOCK_DEPTH = 512


def choose_panels(element: Type, lines: int, depth: int, target: Target) -> Panels:
    sums = (i64 if element.bits == 64 else i32) if element.is_integer else arithmetic(element)
    lanes = target.lanes(sums)
    if 2 * lines <= lanes and depth >= 16 * lines:
        return Panels(element, 1)  # Too few lines to fill a vector: lanes will run along k.
    if element == bf16:  # Pairs suit its dot, and elsewhere they widen with one shift or one mask.
        step_depth = 2 if depth % 2 == 0 or depth > 50 else 1
    else:
        others = (element, flipped(element)) if element.bits == 8 else (element,)
        step_depth = max(target.dot(other, element, sums).depth for other in others)
    return Panels(element, lanes * target.panel_vectors, step_depth)


class _Destination(NamedTuple):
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

    def copy(self, panels: Panels, offset: int) -> list[Array]:
        """Into `panels`. A narrow last panel is a job apart."""
        *_, lines, depth = self.shape
        stage = plan_stage(self.source, self.source.view.strides[-1], panels, self.target)
        assert isinstance(stage, Stage)
        line, whole = panels.line_bytes(depth), lines - lines % panels.width
        jobs = []
        for first, end, width in ((0, whole, panels.width), (whole, lines, lines - whole)):
            if first < end:
                step = panels.step_stride(width)
                along = _BLOCK_DEPTH // panels.step_depth * step
                strides = (lines * line, line, _BLOCK_DEPTH, along, panels.width * line, step)
                cycles = 2 * staging_cycles(stage, end - first, depth)
                destination = _Destination(offset, *strides)
                jobs.append(self._job(stage._replace(exact=True), destination, cycles, first, end))
        return jobs

    def survey(self, result: Type, offset: int) -> Array:
        *_, lines, depth = self.shape
        survey = plan_survey(self.source, self.source.view.strides[-1], result, self.target)
        destination = _Destination(offset, lines * result.size, result.size, depth, 0)
        return self._job(survey, destination, lines * depth / 4, 0, lines)

    def imported(self, kind: Interchange, offset: int) -> Array:
        """Into blocks. Here the shape's depth counts blocks."""
        *_, lines, blocks = self.shape
        line = blocks * kind.blocks.step_bytes
        strides = (round_up(lines, WIDTH) * line, line, blocks, 0, WIDTH * line)
        return self._job(
            Import(BASELINE, kind), _Destination(offset, *strides), lines * line, 0, lines
        )

    def expand(self, blocks: Blocks) -> Array:
        """Into float32 matrices of (depth, lines), both padded to whole blocks."""
        *_, lines, depth = self.shape
        row, along = round_up(lines, WIDTH) * f32.size, round_up(64, blocks.step_depth)
        matrix = round_up(depth, blocks.step_depth) * row
        destination = _Destination(0, matrix, f32.size, along, along * row, WIDTH * f32.size, row)
        expand = Expand(self.target, blocks, Panels(f32, WIDTH))
        return self._job(expand, destination, lines * depth, 0, lines)

    def _job(self, kernel: Kernel, to: _Destination, cycles: float, first: int, end: int) -> Array:
        """`cycles` is for one matrix, and `first` and `end` are lines."""
        *batch, lines, depth = self.shape
        view, still = self.source.view, (0,) * len(batch)
        grid = Grid((*batch, ceil_div(end - first, _BLOCK_LINES), ceil_div(depth, to.depth)))
        grid.counter((*still, _BLOCK_LINES, 0), start=first)
        grid.counter((*still, 0, to.depth))
        grid.operand(SOURCE_SLOT, view.offset, (*view.strides[:-1], 0, 0))
        for slot, offset, matrix, line, along in (
            (_DESTINATION_SLOT, to.offset, to.matrix, to.line, to.depth_stride),
            (_SCALES_SLOT, 0, lines * f32.size, f32.size, 0),
        ):
            strides = (*compact_strides(tuple(batch), matrix), _BLOCK_LINES * line, along)
            grid.operand(slot, offset + first * line, strides)
        staging = Staging.pack(
            kernel=address_of(kernel),
            lines=lines,
            depth=depth,
            line_stride=view.strides[-1],
            depth_stride=self.source.depth_stride,
            panel_stride=to.panel_stride,
            step_stride=to.step_stride,
        )
        details = Packing.pack(
            staging=staging,
            end=end,
            block_lines=_BLOCK_LINES,
            block_depth=to.depth,
            scaled=self.source.quantizes,
        )
        cycles *= math.prod(batch)
        return grid.job(Packer(BASELINE), details, cycles, threads_for(cycles, self.thread_limit))
