"""Packing a whole factor beforehand, for all the threads and products that read it."""

import math
from typing import NamedTuple

from matmill.cpu.gemm.kernels.saturation_safe import SafePacker
from matmill.cpu.gemm.plan import Plan
from matmill.cpu.gemm.problem import View
from matmill.cpu.pack.plan import (
    SOURCE_SLOT,
    AnyPacker,
    Destination,
    PackPlan,
    Transfer,
    packing_cycles,
)
from matmill.formats.blocks import Blocks
from matmill.formats.panels import Panels
from matmill.jit.types import Type
from matmill.layout.axes import CACHE_LINE, compact_strides, padded_pitch, round_up
from matmill.layout.sizes import largest

#: Lines of one item, at least: the side of the largest square that a packing kernel transposes.
_BLOCK_LINES = 16
#: The elements of one item. It is a rectangle that is long where the source is dense.
_ITEM = 16 << 10
_LONG_RUN = 256


class Shared(NamedTuple):
    """All lines of a factor as the microkernel reads them, followed by any statistic.

    Products can share them if these are equal, and their factor is the same memory.
    """

    transfer: Transfer
    packer: AnyPacker
    #: The k of an item, which is a multiple of any block's.
    depth: int

    @property
    def width(self) -> int:
        """The lines of a panel."""
        layout = self.packer.destination
        return layout.width if isinstance(layout, Panels | Blocks) else 1

    @property
    def pitch(self) -> int:
        """The bytes of one line. A packing kernel writes whole vectors, and whole blocks."""
        layout, source = self.packer.destination, self.transfer.source.layout
        size = layout.line_bytes(
            round_up(self.transfer.shape[-1], source.step_depth if source else 1)
        )
        if isinstance(layout, Panels | Blocks) and layout.width > 1:
            return size + layout.step_bytes
        return padded_pitch(size + CACHE_LINE)

    @property
    def lines(self) -> int:
        """The lines of one matrix, rounded up to whole panels."""
        return round_up(self.transfer.shape[-2], self.width)

    @property
    def statistic_offset(self) -> int:
        return round_up(math.prod(self.transfer.shape[:-2]) * self.lines * self.pitch, CACHE_LINE)

    @property
    def plane(self) -> int:
        """The bytes of one measured number for each line."""
        statistic = self.transfer.source.statistic
        per_line = statistic.result.size if statistic else 0
        return round_up(math.prod(self.transfer.shape[:-1]) * per_line, CACHE_LINE)

    @property
    def nbytes(self) -> int:
        """The bytes in use. The lists of outliers are nearly all spare room."""
        return self.statistic_offset + self.plane

    @property
    def room(self) -> int:
        statistic = self.transfer.source.statistic
        return self.statistic_offset + self.plane * (statistic.planes if statistic else 0)

    def bytes_along(self, depth: int) -> int:
        """The bytes from k = 0 to k = `depth`, within a panel."""
        line_bytes = self.packer.destination.line_bytes
        return (line_bytes(depth) - line_bytes(0)) * self.width  # Less the slack at a row's end.

    def packed(self, slot: int, element: Type, side: int) -> View:
        return View(slot, element, self._strides(self.lines, self.pitch, side))

    def measure(self, slot: int, result: Type, side: int) -> View:
        strides = self._strides(self.transfer.shape[-2], result.size, side)
        return View(slot, result, strides, offset=self.statistic_offset)

    def sweeps(self) -> list[PackPlan]:
        *_, lines, depth = self.transfer.shape
        pitch, layout = self.pitch, self.packer.destination
        statistic = self.transfer.source.statistic
        step = layout.step_stride(layout.width) if isinstance(layout, Panels) else 0
        along = self.depth, self.bytes_along(self.depth)
        to = Destination(0, self.lines * pitch, pitch, *along, self.width * pitch, step)
        cycles = packing_cycles(self.packer, largest(lines), largest(depth))
        cycles += largest(lines * pitch) / 4
        packing = self.transfer.sweep(self.packer, to, cycles, 0, lines)
        if statistic:
            return [
                self.transfer.measure(statistic.result, self.statistic_offset, self.plane),
                packing,
            ]
        return [packing]

    def _strides(self, lines: int, line_bytes: int, side: int) -> tuple[int, ...]:
        """The strides, along the result's axes, of something that is kept for each line."""
        lengths = self.transfer.shape[:-2]
        strides = compact_strides(lengths, lines * line_bytes)
        batch = [stride * (length > 1) for stride, length in zip(strides, lengths, strict=True)]
        return (*batch, 0, line_bytes) if side else (*batch, line_bytes, 0)


def shared_factor(plan: Plan, number: int, side: int) -> Shared | None:
    """One factor of a product as a shared copy, or None if it is not packed or is gathered."""
    product, method = plan.problem.products[number], plan.methods[number]
    factor, packer = product.factors[side], method.packers[side]
    if packer is None or factor.gather or not product.depth:
        return None
    if isinstance(packer, SafePacker) and method.chunk < product.depth:
        return None  # Each chunk has a list of its own.
    batch, lines = factor.view.strides[:-2], factor.view.strides[side - 2]
    distinct = [n if stride else 1 for n, stride in zip(plan.problem.shape, batch, strict=False)]
    source = factor._replace(
        view=factor.view._replace(slot=SOURCE_SLOT, strides=(*batch, lines)),
        statistic=factor.statistic and factor.statistic._replace(number=0),
    )
    width = factor.layout.width if factor.layout else 1
    unit = math.lcm(_BLOCK_LINES, method.rhs.width if side else 1, width)
    is_dense_across = not factor.in_panels and abs(lines) < abs(factor.depth_stride)
    block_lines = round_up(_LONG_RUN, unit) if is_dense_across else unit
    steps = math.lcm(
        CACHE_LINE, method.rhs.step_depth, factor.layout.step_depth if factor.layout else 1
    )
    is_whole = isinstance(packer, SafePacker)
    depth = product.depth if is_whole else round_up(_ITEM // block_lines, steps)
    shape = (*distinct, plan.problem.shape[side - 2], product.depth)
    transfer = Transfer(source, shape, plan.target, plan.thread_limit, block_lines)
    return Shared(transfer, packer, depth)
