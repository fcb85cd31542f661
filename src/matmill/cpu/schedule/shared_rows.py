"""Staging a product's lhs beforehand, for all the products that read it."""

import math
from typing import NamedTuple

from matmill.cpu.kernels.tamed import Tame
from matmill.cpu.schedule.problem import View
from matmill.cpu.schedule.product import Plan
from matmill.cpu.schedule.staging import Stager, staging_cycles
from matmill.cpu.schedule.transfer import SOURCE_SLOT, Destination, Sweep, Transfer
from matmill.jit.types import Type
from matmill.layout.axes import CACHE_LINE, compact_strides, padded_pitch, round_up

#: Rows of one item: the side of the largest square that a stage kernel transposes.
_BLOCK_ROWS = 16


class SharedRows(NamedTuple):
    """All rows of an lhs as the dot kernel reads them, and then their survey if there is one.

    Products can share them if these are equal, and their lhs is the same memory.
    """

    transfer: Transfer
    stage: Stager

    @property
    def pitch(self) -> int:
        """A stage kernel writes whole vectors."""
        return padded_pitch(self.stage.destination.line_bytes(self.transfer.shape[-1]) + CACHE_LINE)

    @property
    def survey_offset(self) -> int:
        return math.prod(self.transfer.shape[:-1]) * self.pitch

    @property
    def nbytes(self) -> int:
        surveyed = self.transfer.source.surveyed
        per_row = surveyed.result.size if surveyed else 0
        return self.survey_offset + round_up(
            math.prod(self.transfer.shape[:-1]) * per_row, CACHE_LINE
        )

    def view(self, slot: int, element: Type, row_bytes: int, offset: int = 0) -> View:
        """Something that is kept for each row, with a stride for each axis of the result."""
        lengths = self.transfer.shape[:-1]
        *batch, row = compact_strides(lengths, row_bytes)
        batch = [stride * (length > 1) for stride, length in zip(batch, lengths, strict=False)]
        return View(slot, element, (*batch, row, 0), offset=offset)

    def sweeps(self) -> list[Sweep]:
        *_, rows, depth = self.transfer.shape
        pitch, surveyed = self.pitch, self.transfer.source.surveyed
        to = Destination(0, rows * pitch, pitch, depth, 0, panel_stride=pitch)
        staging = self.transfer.sweep(
            self.stage, to, staging_cycles(self.stage, rows, depth), 0, rows
        )
        if surveyed:
            return [self.transfer.survey(surveyed.result, self.survey_offset), staging]
        return [staging]


def shared_rows(plan: Plan, number: int) -> SharedRows | None:
    """Those of one of the plan's products, if it stages an lhs that strides describe."""
    product, stage = plan.problem.products[number], plan.methods[number].stage_lhs
    factor = product.lhs
    if stage is None or factor.gather or factor.layout or not product.depth:
        return None
    if isinstance(stage, Tame) and plan.methods[number].chunk < product.depth:
        return None  # Each chunk has a list of its own.
    *batch, _, _ = plan.problem.shape
    strides = factor.view.strides[:-1]
    distinct = [length if stride else 1 for length, stride in zip(batch, strides, strict=False)]
    source = factor._replace(
        view=factor.view._replace(slot=SOURCE_SLOT, strides=strides),
        surveyed=factor.surveyed and factor.surveyed._replace(number=0),
    )
    shape = (*distinct, plan.problem.rows, product.depth)
    return SharedRows(Transfer(source, shape, plan.target, plan.thread_limit, _BLOCK_ROWS), stage)
