"""The loop nest of `pack`: one item is a few panels, for a range of k."""

from typing import NamedTuple

from matmill.cpu.pack.records import STAGE, Staging
from matmill.cpu.runtime.item import Item
from matmill.cpu.runtime.job import WORK
from matmill.jit.function import Function, Signature
from matmill.jit.isa import Isa
from matmill.jit.records import Field, Nested, Record

FIRST_LINE, FIRST_K, SOURCE, DESTINATION, SCALES = range(5)


class Packing(Record):
    """The `details` of a job."""

    staging = Nested(Staging)
    #: The line at which this job stops.
    end = Field()
    block_lines = Field()
    block_depth = Field()
    #: Whether the call brings scales.
    scaled = Field()


class Packer(NamedTuple):
    target: Isa

    @property
    def signature(self) -> Signature:
        return WORK

    def generate(self, fn: Function) -> None:
        item = Item(fn)
        job = Packing(item.details)
        staging = job.staging
        with item.each():
            line, k = item.number(FIRST_LINE), item.number(FIRST_K)
            lines = (job.end - line).at_most(job.block_lines)
            depth = (staging.depth - k).at_most(job.block_depth)
            source = item.address(SOURCE)
            rest = item.address(DESTINATION), (job.scaled != 0).select(item.address(SCALES), 0)
            fn.call(staging.kernel, STAGE, staging.address, source, line, lines, k, depth, *rest)
