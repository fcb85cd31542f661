"""Padding, stride and dilation as addresses: the table in which a dot finds a box's patches."""

import operator
from functools import reduce

from matmill.cpu.abi.convolution import AXES, MOST_ROWS, Runs, Tap
from matmill.cpu.abi.job import Integer
from matmill.cpu.drivers.box import Box, dotted, nested_loops
from matmill.jit.types import i64, u64
from matmill.jit.values import Operand, Value

_LANES = i64.vector(MOST_ROWS)


def list_pixels(box: Box) -> None:
    """Write down each patch's offset, and its coordinates along the axes that have taps."""
    fn, lists, axes = box.fn, _lists(box), box.axes
    steps, strides = [axis.output_step for axis in axes], [axis.stride for axis in axes]
    lanes, done = fn.table(i64, range(MOST_ROWS)), fn.variable(0)
    with nested_loops(fn, box.counts[:-1]) as outer:
        with fn.loop(box.counts[-1], step=MOST_ROWS) as first:
            index = [x.splat(MOST_ROWS) for x in (*outer, first)]
            index[-1] += lanes
            values = [dotted(index, [step.splat(MOST_ROWS) for step in steps])]
            for i, stride, start in list(zip(index, strides, box.starts, strict=True))[1:]:
                values.append(i * stride.splat(MOST_ROWS) + start.splat(MOST_ROWS))
            for numbers, value in zip(lists, values, strict=True):
                numbers[done.value + first].address.store(value)
        done.value += box.counts[-1]
    for numbers in lists:  # The last tile is filled up with the last pixel.
        numbers[box.pixels].address.store(numbers[box.pixels - 1].value.splat(MOST_ROWS))


def write_table(box: Box, origin: Value, first_tap: Value, end_tap: Value) -> None:
    """The runs of those taps, for each tile. `origin` is the corner of the box's first patch."""
    fn, job, axes = box.fn, box.job, box.axes[1:]
    taps, lists = Tap(box.item.job.address + job.tap_table), _lists(box)
    zeros = (box.scratch + job.zeros).as_integer().splat(MOST_ROWS)
    is_row = fn.table(i64, range(MOST_ROWS)) < job.tile_rows.splat(MOST_ROWS)
    lengths = [axis.length.splat(MOST_ROWS).bitcast(u64) for axis in axes]
    # A patch that starts below these has no padding in it.
    limits = [(x.length - x.reach + 1).at_least(0).splat(MOST_ROWS).bitcast(u64) for x in axes]
    channels, steps_per_tap, joined = job.channels, job.steps_per_tap, job.joined_taps
    table = fn.variable(box.scratch + job.table)

    def are_below(coordinates: list[Value], bounds: list[Value]) -> Value:
        pairs = zip(coordinates, bounds, strict=True)
        return reduce(operator.and_, (x.bitcast(u64) < bound for x, bound in pairs))

    with fn.loop(box.pixels, step=job.tile_rows) as pixel:
        offsets, *corners = (numbers[pixel].address.load(_LANES) for numbers in lists)
        patches, count = offsets + origin.as_integer().splat(MOST_ROWS), fn.variable(0)

        def addresses(tap: Value) -> Value:
            return patches + taps[tap].offset.splat(MOST_ROWS)

        def add_run(tap: Value, length: Operand, rows: Value) -> None:
            run = Runs(table.value).runs[count.value]
            run.step, run.depth = tap * steps_per_tap, channels * length
            run.rows.address.store(rows)
            count.value += 1

        with fn.branch((is_row & ~are_below(corners, limits)).reduce("or")) as (border, inside):
            with border, fn.loop(end_tap, start=first_tap) as tap:
                distances = (taps[tap].distances[i].value for i in range(AXES - 1))
                places = [x + d.splat(MOST_ROWS) for x, d in zip(corners, distances, strict=True)]
                exists = is_row & are_below(places, lengths)
                with fn.when(exists.reduce("or")):
                    add_run(tap, 1, exists.select(addresses(tap), zeros))
            with inside, fn.loop(end_tap, start=first_tap, step=joined) as tap:
                add_run(tap, joined, addresses(tap))
        Runs(table.value).count = count.value
        table.value += job.table_pitch


def _lists(box: Box) -> list[Integer]:
    job = box.job
    return [Integer(box.scratch + (job.pixels + job.list_pitch * i)) for i in range(AXES)]
