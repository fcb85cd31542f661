"""Which kernel prepares a factor, and what that costs."""

from typing import TypeAlias

from matmill.cpu.gemm.kernels.outliers import FindOutliers
from matmill.cpu.gemm.kernels.saturation_safe import Tame
from matmill.cpu.gemm.problem import Factor
from matmill.cpu.pack.blocks import Decode, Expand, QuantizeGroups
from matmill.cpu.pack.elements import Stage
from matmill.cpu.pack.statistics import Survey
from matmill.formats.blocks import Blocks
from matmill.formats.panels import Panels
from matmill.formats.strided import Strided
from matmill.jit.types import Type
from matmill.layout.axes import ceil_div, planned_stride, round_up
from matmill.targets.target import Target

Stager: TypeAlias = Stage | Decode | Expand | QuantizeGroups | Tame

#: So few lines are parted by a shuffle or two each. A square's transposition would be mostly idle.
_FEW_LINES = range(2, 8)


def plan_stage(
    factor: Factor, line_stride: int, destination: Panels, target: Target
) -> Stage | Expand:
    if isinstance(factor.layout, Blocks):
        return Expand(target, factor.layout, destination)
    source, along_depth = _reading(factor, line_stride, destination.width == 1)
    stage = Stage(
        target, source, along_depth, destination, quantizes=factor.quantizes, flips=factor.flips
    )
    lines, rest = divmod(planned_stride(factor.depth_stride), factor.view.element.size)
    is_gapless = (
        line_stride == factor.view.element.size and isinstance(source, Strided) and not rest
    )
    if is_gapless and destination.width == 1 and lines in _FEW_LINES and not factor.quantizes:
        return stage._replace(interleaved=lines)
    return stage


def plan_survey(
    factor: Factor, line_stride: int, result: Type, target: Target
) -> Survey | FindOutliers:
    source, along_depth = _reading(factor, line_stride, True)
    if factor.surveyed and factor.surveyed.outliers:
        assert isinstance(source, Strided)
        assert not factor.gather
        return FindOutliers(target, source, along_depth)
    times = factor.surveyed.times if factor.surveyed else 1
    return Survey(target, source, along_depth, result, times)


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


def is_turning(stage: Stager | None) -> bool:
    """Whether it transposes."""
    return isinstance(stage, Stage) and stage.along_depth != (stage.destination.width == 1)


def staging_cycles(stage: Stager | None, lines: int, depth: int) -> float:
    if isinstance(stage, Tame):
        return 1.5 * staging_cycles(stage.rows, lines, depth)
    if isinstance(stage, Decode):
        return lines * depth / stage.target.vector_bytes * (1 + 2 * stage.source.pieces_of_step)
    if not isinstance(stage, Stage):
        return 0 if stage is None else lines * depth * 16 / stage.target.vector_bytes
    lanes = stage.lanes
    gathers = isinstance(stage.source, Strided) and stage.source.spacing == "spaced"
    per_vector = 1.5 * lanes if gathers else 3
    if stage.interleaved == lines and depth >= lanes:
        return ceil_div(depth, lanes) * lines * (per_vector + lines / 2)
    if is_turning(stage):
        steps = round_up(ceil_div(depth, stage.destination.step_depth), lanes)
        return ceil_div(lines, lanes) * steps * (per_vector + lanes.bit_length())
    along, across = (depth, lines) if stage.along_depth else (lines, depth)
    interleaving = 2 * (stage.destination.step_depth > 1 and not stage.along_depth)
    return ceil_div(along, lanes) * across * (per_vector + interleaving)
