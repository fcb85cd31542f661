"""Padding, stride and dilation as addresses: the table in which a dot finds a box's patches."""

import operator
from functools import reduce

from matmill.cpu.conv.kernels.box import Box, dotted, is_within, nested_loops
from matmill.cpu.conv.records import AXES, LISTS, MOST_ROWS, Runs, Tap
from matmill.cpu.runtime.job import Integer
from matmill.jit.types import i64
from matmill.jit.values import Value

_LANES = i64.vector(MOST_ROWS)


def list_pixels(box: Box) -> None:
    """Write down where each pixel's sums and patch are, and the patch's coordinates.

    Those at the left border come first and those at the right last. Then a tile's pixels mostly
    have the same taps in the padding, and it can skip those.
    """
    fn, lists, axes, count = box.fn, _lists(box), box.axes, box.counts[-1]
    start, across = box.starts[-1], axes[-1]
    left, right = (
        (((bound - start).at_least(0) + across.stride - 1) // across.stride).at_most(count)
        for bound in (start.like(0), across.length - across.reach + 1)
    )
    steps = [box.dense_strides(box.job.sums_pitch), [axis.output_step for axis in axes]]
    lanes, done, begin = fn.table(i64, range(MOST_ROWS)), fn.variable(0), fn.variable(0)
    # Along the last axis, each list goes up by its own steps.
    increments = [x[-1].splat(MOST_ROWS) for x in steps] + [0] * (AXES - 2)
    increments.append(across.stride.splat(MOST_ROWS))
    ramps = [lanes * increment for increment in increments]
    with fn.loop(3) as band:
        end = (band == 0).select(left, (band == 1).select(right.at_least(left), count))
        with fn.when(end > begin.value), nested_loops(fn, box.counts[:-1]) as outer:
            with fn.loop(end, start=begin.value, step=MOST_ROWS) as first:
                index = [*outer, first]
                values = [dotted(index, own) for own in steps]
                values += [index[i] * axes[i].stride + box.starts[i] for i in range(1, AXES)]
                for numbers, value, ramp in zip(lists, values, ramps, strict=True):
                    place = numbers[done.value + first - begin.value]
                    place.address.store(value.splat(MOST_ROWS) + ramp)
            done.value += end - begin.value
        begin.value = end
    # The last tile is filled up with the last pixel, whose sums go to a spare row.
    fillers = [box.pixels * box.job.sums_pitch, *(x[box.pixels - 1].value for x in lists[1:])]
    for numbers, filler in zip(lists, fillers, strict=True):
        numbers[box.pixels].address.store(filler.splat(MOST_ROWS))


def write_table(box: Box, origin: Value, first_tap: Value, end_tap: Value) -> None:
    """The runs of those taps, for each tile. `origin` is the corner of the box's first patch."""
    fn, job, axes = box.fn, box.job, box.axes[1:]
    taps, lists = Tap(box.item.job.address + job.tap_table), _lists(box)
    zeros = (box.scratch + job.zeros).as_integer().splat(MOST_ROWS)
    is_row = fn.table(i64, range(MOST_ROWS)) < job.tile_rows.splat(MOST_ROWS)
    lengths = [axis.length.splat(MOST_ROWS) for axis in axes]
    # A patch that starts below these has no padding in it.
    limits = [(x.length - x.reach + 1).at_least(0).splat(MOST_ROWS) for x in axes]
    channels, steps_per_tap, joined_taps = job.channels, job.steps_per_tap, job.joined_taps
    table = fn.variable(box.scratch + job.table)

    def are_below(coordinates: list[Value], bounds: list[Value]) -> Value:
        pairs = zip(coordinates, bounds, strict=True)
        return reduce(operator.and_, (is_within(x, bound) for x, bound in pairs))

    with fn.loop(box.pixels, step=job.tile_rows) as pixel:
        offsets, *corners = (numbers[pixel].address.load(_LANES) for numbers in lists[1:])
        patches, count = offsets + origin.as_integer().splat(MOST_ROWS), fn.variable(0)

        def addresses(tap: Value) -> Value:
            return patches + taps[tap].offset.splat(MOST_ROWS)

        def add_run(tap: Value, length: Value, rows: Value) -> None:
            run = Runs(table.value).runs[count.value]
            run.step, run.depth = tap * steps_per_tap, channels * length
            run.rows.address.store(rows)
            count.value += 1

        # Neighbouring taps are one run, unless a pixel is at the end of a row.
        joined = (is_row & ~is_within(corners[-1], limits[-1])).reduce("or").select(1, joined_taps)
        with fn.branch((is_row & ~are_below(corners, limits)).reduce("or")) as (border, inside):
            with border, fn.loop(end_tap, start=first_tap, step=joined) as tap:
                distances = (taps[tap].distances[i].value for i in range(AXES - 1))
                places = [x + d.splat(MOST_ROWS) for x, d in zip(corners, distances, strict=True)]
                exists = is_row & are_below(places, lengths)
                with fn.when(exists.reduce("or")):
                    add_run(tap, joined, exists.select(addresses(tap), zeros))
            with inside, fn.loop(end_tap, start=first_tap, step=joined) as tap:
                add_run(tap, joined, addresses(tap))
        Runs(table.value).count = count.value
        table.value += job.table_pitch


def _lists(box: Box) -> list[Integer]:
    job = box.job
    return [Integer(box.scratch + (job.pixels + job.list_pitch * i)) for i in range(LISTS)]
