"""The search for a convolution's cheapest plan."""

import math
from collections.abc import Iterator
from dataclasses import replace

from matmill.cpu.abi.convolution import AXES
from matmill.cpu.abi.job import SCRATCH_BYTES
from matmill.cpu.schedule.convolution.depthwise import Depthwise
from matmill.cpu.schedule.convolution.patches import Patches
from matmill.cpu.schedule.convolution.plan import ConvolutionPlan, Tile
from matmill.cpu.schedule.convolution.planes import Planes
from matmill.cpu.schedule.convolution.problem import Convolution
from matmill.cpu.schedule.convolution.rows import Rows
from matmill.cpu.schedule.convolution.winograd import Winograd
from matmill.cpu.schedule.tasks import threads_for
from matmill.layout.axes import Shape, ceil_div, even_share, round_up
from matmill.targets.host import Caches
from matmill.targets.target import Target

FORMS: tuple[type[ConvolutionPlan], ...] = (Patches, Depthwise, Planes, Rows, Winograd)
#: The most values in one patch. Then a window for a few pixels fits in scratch, in any type.
LONGEST_PATCH = 1 << 15
#: The pixels that a box may be given, and the columns.
_PIXELS = (1, 6, 12, 24, 48, 96, 192, 384, 768, 1536, 4096)
_COLUMNS = (1, 64, 256, 1024)
#: The rest of scratch is for the spans, and for aligning the areas.
_ROOM = SCRATCH_BYTES * 3 // 4


def plan_convolution(
    problem: Convolution, target: Target, caches: Caches, thread_limit: int
) -> ConvolutionPlan:
    """The form and its tile are the best for one thread, so that the threads change no bit."""
    problem = problem.simplified()
    ways = [
        plans
        for form in FORMS
        for tile in form.tiles_for(problem, target)
        if (plans := list(candidates(form, tile, problem, target, caches)))
    ]
    if problem.method.insists:
        ways = [plans for plans in ways if isinstance(plans[0], Winograd)] or ways
    cycles, best = min((min(x.duration(1) for x in plans), n) for n, plans in enumerate(ways))
    threads = threads_for(cycles, thread_limit)
    plan = min(ways[best], key=lambda plan: plan.duration(threads))
    return replace(plan, cycles=cycles, threads=threads)


def candidates(
    form: type[ConvolutionPlan], tile: Tile, problem: Convolution, target: Target, caches: Caches
) -> Iterator[ConvolutionPlan]:
    columns, width = form.columns_of(problem), problem.method.layout.width
    shares = (round_up(even_share(columns, max(most, width)), width) for most in _COLUMNS)
    widths = dict.fromkeys(min(share, columns) for share in shares)
    for blocks in _boxes(problem.finish.shape[:-1], (*[1] * (AXES - 2), *tile)):
        for block_columns in widths:
            plan = form(target, caches, problem, blocks, block_columns, tile)
            if sum(map(math.prod, plan.areas.values())) <= _ROOM:
                yield plan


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
