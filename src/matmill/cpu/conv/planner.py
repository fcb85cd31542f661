"""The search for a convolution's cheapest plan."""

import math
from collections.abc import Iterable
from dataclasses import replace
from functools import cache, partial

from matmill.cpu.conv.forms.across import Depthwise
from matmill.cpu.conv.forms.patches import Patches
from matmill.cpu.conv.forms.planes import Planes, RowForm
from matmill.cpu.conv.forms.unfolded import Unfolded
from matmill.cpu.conv.forms.winograd import Winograd
from matmill.cpu.conv.plan import ConvolutionPlan, Tile
from matmill.cpu.conv.problem import Convolution
from matmill.cpu.conv.records import AXES
from matmill.cpu.runtime.job import SCRATCH_BYTES, threads_for
from matmill.layout.axes import Shape, ceil_div, even_share, round_up
from matmill.layout.sizes import Dim
from matmill.targets.host import Caches
from matmill.targets.target import Target

FORMS: tuple[type[ConvolutionPlan], ...] = (Patches, Unfolded, Depthwise, Planes, RowForm, Winograd)
#: The most values in one patch. Then a window for a few pixels fits in scratch, in any type.
LONGEST_PATCH = 1 << 15
#: The pixels that a box may be given, and the columns, with the likeliest of those first.
_PIXELS = (1, 12, 24, 48, 96, 192, 384, 768, 1536, 4096)
_COLUMNS = (64, 1, 256, 1024)
#: The rest of scratch is for the spans, and for aligning the areas.
_ROOM = SCRATCH_BYTES * 3 // 4
_Form = type[ConvolutionPlan]


def plan_convolution(
    problem: Convolution, target: Target, caches: Caches, thread_limit: int
) -> ConvolutionPlan:
    """The form and its tile are the best for one thread, so that the threads change no bit."""
    real = problem.simplified()
    problem = real.at_largest()
    tiles = ((form, tile) for form in FORMS for tile in form.tiles_for(problem, target))
    ways = [_Way(form, tile, problem, target, caches) for form, tile in tiles]
    probes = {way: plan for way in ways if (plan := way.probe())}
    insisted = [way for way in probes if problem.method.insists and way.form is Winograd]
    plans = min(insisted or probes, key=lambda way: _alone(probes[way])).candidates()
    cycles = min(map(_alone, plans))
    threads = threads_for(cycles, thread_limit)
    plan = min(plans, key=lambda plan: plan.duration(threads))
    plan = replace(plan, cycles=cycles, threads=threads)
    return plan if problem == real else _fitted(plan, real)


def _fitted(plan: ConvolutionPlan, problem: Convolution) -> ConvolutionPlan:
    """Fit the plan to a range: keep the number of boxes, and cut the real sizes evenly."""
    units = (*[1] * (AXES - 2), *plan.tile)
    axes = zip(problem.epilogue.shape, plan.blocks, plan.grid, units, strict=False)
    blocks = tuple(
        round_up(ceil_div(length, boxes), unit) if type(length) is Dim else block
        for length, block, boxes, unit in axes
    )
    return replace(plan, problem=problem, blocks=blocks)


class _Way:
    """A form and its tile. The boxes and the columns are still open."""

    def __init__(
        self, form: _Form, tile: Tile, problem: Convolution, target: Target, caches: Caches
    ) -> None:
        self.form, self._plan = form, cache(partial(form, target, caches, problem, tile=tile))
        self._boxes = _boxes(problem.epilogue.shape[:-1], (*[1] * (AXES - 2), *tile))
        columns, width = form.columns_of(problem), problem.method.layout.width
        shares = (round_up(even_share(columns, max(most, width)), width) for most in _COLUMNS)
        self._widths = list(dict.fromkeys(min(share, columns) for share in shares))

    def candidates(self) -> list[ConvolutionPlan]:
        return self._fitting(self._boxes, self._widths)

    def probe(self) -> ConvolutionPlan | None:
        """Nearly the best, and found more quickly: first the box, and then the columns."""
        plans = self._fitting(self._boxes, self._widths[:1])
        if not plans:
            return None
        return min(self._fitting([min(plans, key=_alone).blocks], self._widths), key=_alone)

    def _fitting(self, boxes: Iterable[Shape], widths: list[int]) -> list[ConvolutionPlan]:
        plans = (self._plan(box, width) for box in boxes for width in widths)
        return [plan for plan in plans if plan.scratch_bytes <= _ROOM]


def _alone(plan: ConvolutionPlan) -> float:
    return plan.duration(1)


def _boxes(lengths: Shape, tile: Shape) -> dict[Shape, None]:
    """Boxes of whole tiles to try: with rows as long as can be, or nearly square."""
    counts, boxes = list(map(ceil_div, lengths, tile)), []
    for pixels in _PIXELS:
        room = ceil_div(pixels, math.prod(tile))
        for longest in (room, 2 * math.isqrt(room)):
            box = [even_share(counts[-1], longest)]
            for count in reversed(counts[:-1]):
                box.insert(0, even_share(count, max(room // math.prod(box), 1)))
            boxes.append(tuple(n * size for n, size in zip(box, tile, strict=True)))
    return dict.fromkeys(boxes)
