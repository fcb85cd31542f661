"""The search for a convolution's cheapest plan."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import replace

from matmill.cpu.abi.convolution import AXES
from matmill.cpu.abi.job import SCRATCH_BYTES
from matmill.cpu.schedule.convolution.cost import duration
from matmill.cpu.schedule.convolution.plan import ConvolutionPlan, Form
from matmill.cpu.schedule.convolution.problem import Convolution
from matmill.cpu.schedule.tasks import threads_for
from matmill.formats.panels import Panels
from matmill.formats.winograd import TAPS, TILES
from matmill.layout.axes import Shape, ceil_div, even_share, round_up
from matmill.layout.extent import Extent
from matmill.targets.host import Caches
from matmill.targets.target import Target

#: The most values in one patch. Then a window for a few pixels fits in scratch, in any type.
LONGEST_PATCH = 1 << 15
#: The pixels that a box may be given, and the columns.
_PIXELS = (1, 6, 12, 24, 48, 96, 192, 384, 768, 1536, 4096)
_COLUMNS = (1, 64, 256, 1024)
#: The rest of scratch is for the spans, and for aligning the areas.
_ROOM = SCRATCH_BYTES * 3 // 4
#: The form "rows" has code for each tap.
_MOST_SLIDING = 49

#: A form, and its tile.
_Way = tuple[Form, tuple[int, int]]


def plan_convolution(
    problem: Convolution, target: Target, caches: Caches, thread_limit: int
) -> ConvolutionPlan:
    """The form is the best for one thread, so that the threads change no bit."""
    problem = problem.simplified()
    priced = [
        [(duration(plan, 1), plan) for plan in candidates(problem, way, target, caches)]
        for way in ways_for(problem, target)
    ]
    if problem.method.insists:
        priced = [x for x in priced if x and x[0][1].form == "winograd"] or priced
    best = min(filter(None, priced), key=lambda plans: min(cycles for cycles, _ in plans))
    cycles, plan = min(best, key=lambda pair: pair[0])
    if (threads := threads_for(cycles, thread_limit)) > 1:
        plan = min((plan for _, plan in best), key=lambda plan: duration(plan, threads))
    return replace(plan, cycles=cycles, threads=threads)


def ways_for(problem: Convolution, target: Target) -> Iterator[_Way]:
    method, (*outer, down, across) = problem.method, problem.extents
    yield "depthwise" if method.is_depthwise else "patches", (1, 1)
    if method.layout == Panels(method.sums, method.layout.width) and not method.quantizes:
        yield "planes", (1, 1)
    if any(extent.taps > 1 or extent.before for extent in outer):
        return
    if _slides_down_rows(problem, target):
        yield "rows", (1, 1)
    if problem.transformed:
        for tile in itertools.product(_tiles(down), _tiles(across)):
            yield "winograd", tile


def candidates(
    problem: Convolution, way: _Way, target: Target, caches: Caches
) -> Iterator[ConvolutionPlan]:
    form, tile = way
    method, lengths = problem.method, problem.finish.shape[:-1]
    columns, width = method.lines if form == "depthwise" else method.outputs, method.layout.width
    widths = dict.fromkeys(
        min(round_up(even_share(columns, max(most, width)), width), columns) for most in _COLUMNS
    )
    for blocks in _boxes(lengths, (*[1] * (AXES - 2), *tile)):
        for block_columns in widths:
            plan = ConvolutionPlan(target, caches, problem, form, blocks, block_columns, tile)
            if sum(math.prod(area) for area in plan.areas.values()) <= _ROOM:
                yield plan


def _slides_down_rows(problem: Convolution, target: Target) -> bool:
    x, method, (*_, down, across) = problem.x, problem.method, problem.extents
    has_rows = x.element == method.sums and x.strides[-2] == x.element.size and not x.swapped
    is_small = problem.taps <= _MOST_SLIDING and down.dilation == across.dilation == 1
    is_single = method.channels == 1 and (method.is_narrow or method.is_depthwise)
    return (
        has_rows
        and is_small
        and is_single
        and across.stride <= 2
        and target.isa.masks_loads(x.element.bits)
    )


def _tiles(extent: Extent) -> tuple[int, ...]:
    if extent.stride > 1 or (extent.taps > 1 and extent.dilation > 1):
        return ()
    return TILES if extent.taps == TAPS else (1,)


def _boxes(lengths: Shape, tile: Shape) -> dict[Shape, None]:
    """Of whole tiles: with rows as long as can be, or nearly square."""
    counts, boxes = list(map(ceil_div, lengths, tile)), []
    for pixels in _PIXELS:
        room = ceil_div(pixels, math.prod(tile))
        for longest in (room, 2 * math.isqrt(room)):
            box = [even_share(counts[-1], longest)]
            for count in reversed(counts[:-1]):
                box.insert(0, even_share(count, max(room // math.prod(box), 1)))
            boxes.append(tuple(n * size for n, size in zip(box, tile, strict=True)))
    return dict.fromkeys(boxes)
