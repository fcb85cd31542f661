"""Prefetches a box's arrays, a share with each tile, so that the arithmetic hides their latency."""

from matmill.cpu.conv.kernels.box import Box
from matmill.cpu.conv.records import MOST_STREAMS, X
from matmill.jit.function import Function
from matmill.jit.records import Field, Nested, Record
from matmill.jit.types import pointer
from matmill.layout.axes import CACHE_LINE


class _Cursor(Record):
    place = Field(pointer)
    step = Field()
    writes = Field()


class Streams(Record):
    count = Field()
    cursors = Nested(_Cursor, MOST_STREAMS)

    def start(self, box: Box) -> None:
        self.count = box.job.stream_count
        with box.fn.loop(self.count) as number:
            stream, cursor = box.job.streams[number], self.cursors[number]
            first = box.item.address(stream.operand)
            cursor.place = (stream.operand == X).select(
                box.corner_in_place(), first
            ) + stream.offset
            cursor.step, cursor.writes = stream.step, stream.writes

    def advance(self, fn: Function) -> None:
        with fn.loop(self.count) as number:
            cursor = self.cursors[number]
            place, step = cursor.place, cursor.step
            with fn.branch(cursor.writes != 0) as (written, read):
                with written, fn.loop(step, step=CACHE_LINE) as offset:
                    (place + offset).prefetch(write=True)
                with read, fn.loop(step, step=CACHE_LINE) as offset:
                    (place + offset).prefetch(level=2)
            cursor.place = place + step
