"""The layout that `pack` gives an operand, and the jobs that write and read it."""

import math

from matmill.formats.elements import Array, arithmetic
from matmill.formats.panels import Panels
from matmill.jit.compiler import address_of
from matmill.jit.types import Type, bf16
from matmill.kernels.packer import Packer, Packing
from matmill.kernels.stage import Staging
from matmill.layout.axes import Shape, ceil_div, compact_strides
from matmill.plan.method import plan_stage, staging_cycles
from matmill.plan.problem import Factor
from matmill.runtime.job import Grid, threads_for
from matmill.runtime.pool import BASELINE
from matmill.targets.target import Target

_BLOCK_LINES = 256
_BLOCK_DEPTH = 512


def choose_panels(element: Type, lines: int, depth: int, target: Target) -> Panels:
    lanes = target.lanes(arithmetic(element))
    if 2 * lines <= lanes and depth >= 16 * lines:
        return Panels(element, 1)  # Too few lines to fill a vector: lanes will run along k.
    # Pairs suit the bfloat16 dot, and elsewhere they widen with one shift or one mask.
    paired = element == bf16 and (depth % 2 == 0 or depth > 50)
    return Panels(element, lanes * target.panel_vectors, 2 if paired else 1)


def packing_jobs(
    source: Factor,
    shape: Shape,
    panels: Panels,
    slot: int,
    offset: int,
    target: Target,
    thread_limit: int,
) -> list[Array]:
    """Jobs that copy `source`, of shape (*batch, lines, depth), into `panels` in the array `slot`.

    The source's view has strides for the batch and the lines. A narrow last panel is a job apart.
    """
    *batch, lines, depth = shape
    *source_batch, line_stride = source.view.strides
    stage = plan_stage(source, line_stride, panels, target)._replace(exact=True)
    line_bytes = panels.line_bytes(depth)
    whole = lines - lines % panels.width
    still = (0,) * len(batch)

    jobs = []
    for first, end, width in ((0, whole, panels.width), (whole, lines, lines - whole)):
        if first == end:
            continue
        grid = Grid((*batch, ceil_div(end - first, _BLOCK_LINES), ceil_div(depth, _BLOCK_DEPTH)))
        step = width * panels.step_bytes
        grid.counter((*still, _BLOCK_LINES, 0), start=first)
        grid.counter((*still, 0, _BLOCK_DEPTH))
        grid.operand(source.view.slot, source.view.offset, (*source_batch, 0, 0))
        strides = (
            *compact_strides(tuple(batch), lines * line_bytes),
            _BLOCK_LINES * line_bytes,
            _BLOCK_DEPTH // panels.group * step,
        )
        grid.operand(slot, offset + first * line_bytes, strides)
        staging = Staging.pack(
            kernel=address_of(stage),
            lines=lines,
            depth=depth,
            line_stride=line_stride,
            depth_stride=source.depth_stride,
            panel_stride=panels.width * line_bytes,
            step_stride=step,
        )
        details = Packing.pack(
            staging=staging, end=end, block_lines=_BLOCK_LINES, block_depth=_BLOCK_DEPTH
        )
        cycles = 2 * staging_cycles(stage, end - first, depth) * math.prod(batch)
        jobs.append(grid.job(Packer(BASELINE), details, cycles, threads_for(cycles, thread_limit)))
    return jobs
