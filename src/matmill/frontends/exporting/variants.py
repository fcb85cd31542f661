"""Makes a program of one trace for all sizes from 2 up, and others for 0 and 1 where needed.

Libraries often treat those two apart without computing anything else, and a trace cannot tell.
"""

import bisect
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress

from matmill.compiler.buffers import Tensor
from matmill.frontends.exporting.folding import Folded, TracedGraph, folded
from matmill.frontends.exporting.weights import WeightPool
from matmill.ir.graph import Unsupported
from matmill.ir.stored import writer
from matmill.layout.axes import Shape
from matmill.program import files
from matmill.program.drafts import ERRORS
from matmill.program.files import Contents, Variant
from matmill.program.interface import Interface, Port, Varying
from matmill.program.planner import Planner

#: The least size that a trace takes for an ordinary one.
ORDINARY = 2
#: With more symbols than this, each is 0 or 1 only by itself or with all the others.
_MOST_COMBINED = 4

#: trace(the value of each symbol, those that are not to vary)
Trace = Callable[[Sequence[int], Mapping[int, int]], TracedGraph]


class NotVarying(Unsupported):
    def __init__(self, interface: Interface, symbol: int, size: int) -> None:
        name = interface.symbols[symbol].name
        super().__init__(f"it holds only if {name} is {size}, which was to vary")
        #: The inputs' names and axes.
        self.axes = [
            (x.name, number)
            for x in interface.inputs
            for number, axis in enumerate(x.axes)
            if isinstance(axis, Varying) and axis.symbol == symbol
        ]


def exported(
    interface: Interface,
    sizes: Sequence[int],
    first: TracedGraph,
    trace: Trace | None,
    pool: WeightPool,
    example: Sequence[Shape],
) -> Contents:
    """`first` was traced at `sizes`, where `example` has the shapes that the user gave.

    The interface has no outputs yet. It raises `Unsupported` if the source cannot be a program.
    """
    draft = _Draft(interface._replace(nesting=first.nesting), pool)
    draft.add(first, sizes, {})
    draft.describe_outputs(list(first.outputs), sizes)
    if trace:
        for number in range(len(sizes)):
            _add_smallest(draft, trace, sizes, number, interface.symbols[number].least)
        _add_corners(draft, trace, sizes, interface)
        _add_example(draft, trace, interface, example)
    return draft.contents


def _add_example(
    draft: "_Draft", trace: Trace, interface: Interface, shapes: Sequence[Shape]
) -> None:
    try:
        sizes = interface.sizes_of(shapes)
    except ValueError as error:
        raise Unsupported(f"its example broadcasts an axis that was to vary: {error}") from None
    if draft.outputs_at(sizes) is None:
        fixed = {number: size for number, size in enumerate(sizes) if size < ORDINARY}
        draft.add(trace(sizes, fixed), sizes, fixed)


def _add_smallest(
    draft: "_Draft", trace: Trace, sizes: Sequence[int], number: int, least: int
) -> None:
    """A length that follows from a symbol, as after a convolution, may be 1 where that is not."""

    def at(size: int) -> list[int]:
        return [*sizes[:number], size, *sizes[number + 1 :]]

    candidates = range(max(least, ORDINARY), sizes[number])
    refused = bisect.bisect_left(
        candidates, True, key=lambda x: draft.outputs_at(at(x)) is not None
    )
    if refused:
        draft.try_to_add(trace, at(candidates[refused - 1]), {})


def _add_corners(draft: "_Draft", trace: Trace, sizes: Sequence[int], interface: Interface) -> None:
    refused: list[dict[int, int]] = []
    for fixed in _corners(interface):
        corner = [fixed.get(number, size) for number, size in enumerate(sizes)]
        near = [ORDINARY if number in fixed else size for number, size in enumerate(sizes)]
        is_hopeless = any(known.items() <= fixed.items() for known in refused)
        if is_hopeless or draft.outputs_at(corner) is not None or draft.outputs_at(near) is None:
            continue
        if not draft.try_to_add(trace, corner, fixed):
            refused.append(fixed)


def _corners(interface: Interface) -> Iterator[dict[int, int]]:
    """Ways to make some symbols 0 or 1, those that fix the fewest first."""
    symbols = interface.symbols
    for count in range(1, len(symbols) + 1):
        is_every_way = len(symbols) <= _MOST_COMBINED
        if is_every_way or count in (1, len(symbols)):
            for chosen in itertools.combinations(range(len(symbols)), count):
                ways = itertools.product((1, 0), repeat=count)
                for values in ways if is_every_way else ([1] * count, [0] * count):
                    fixed = dict(zip(chosen, values, strict=True))
                    if all(symbols[number].allows(size) for number, size in fixed.items()):
                        yield fixed


class _Draft:
    def __init__(self, interface: Interface, pool: WeightPool) -> None:
        self._interface, self._pool = interface, pool
        self._graphs: list[tuple[Folded, tuple[int, ...]]] = []

    def add(self, traced: TracedGraph, sizes: Sequence[int], fixed: Mapping[int, int]) -> None:
        """It is read back and checked as a file's would be. If that fails, nothing changes."""
        if traced.nesting != self._interface.nesting:
            raise Unsupported("it gives other results at these sizes")
        pool, graph = self._pool, folded(traced, self._interface, fixed, self._pool)
        graphs = [*self._graphs, (graph, tuple(sizes))]
        variants = [
            Variant(writer.write([*x.inputs, *pool.values], x.operations, x.outputs), example)
            for x, example in graphs
        ]
        contents = Contents(self._interface, variants, [*pool.weights], [*pool.filters])
        planner = Planner(contents)
        try:
            files.check_limits(contents)
            planner.lowered(len(variants) - 1, sizes)
        except ValueError as error:
            raise Unsupported(str(error)) from error
        self._graphs, self.contents, self._planner = graphs, contents, planner

    def try_to_add(self, trace: Trace, sizes: Sequence[int], fixed: Mapping[int, int]) -> bool:
        try:
            self.add(trace(sizes, fixed), sizes, fixed)
        except Exception:  # The source refuses these sizes, in its own way. So will the program.
            return False
        return True

    def outputs_at(self, sizes: Sequence[int]) -> list[Tensor] | None:
        with suppress(Unsupported, *ERRORS):
            return self._planner.first_lowered(sizes)[2]
        return None

    def describe_outputs(self, names: Sequence[str], sizes: Sequence[int]) -> None:
        """Find their shapes by trying other sizes, which also shows any that cannot vary."""
        symbols, example = self._interface.symbols, self.outputs_at(sizes)
        assert example is not None
        trials = [(sizes, example)]
        for number, (symbol, size) in enumerate(zip(symbols, sizes, strict=True)):
            others = filter(symbol.allows, _other_sizes(size))
            tried = [[*sizes[:number], other, *sizes[number + 1 :]] for other in others]
            found = [(x, outputs) for x in tried if (outputs := self.outputs_at(x)) is not None]
            if tried and not found:
                raise NotVarying(self._interface, number, size)
            trials += found

        def label(output: int, axis: int) -> int | str:
            lengths = [outputs[output].shape[axis] for _, outputs in trials]
            if len(set(lengths)) == 1:
                return lengths[0]
            equal = (x for i, x in enumerate(symbols) if lengths == [y[i] for y, _ in trials])
            return next((x.name for x in equal), f"{names[output]}_{axis}")

        shapes = [tuple(label(i, axis) for axis in range(x.ndim)) for i, x in enumerate(example)]
        ports = tuple(map(Port, names, [x.dtype for x in example], shapes))
        self._interface = self._interface._replace(outputs=ports)
        self.contents = self.contents._replace(interface=self._interface)


def _other_sizes(size: int) -> set[int]:
    """Near and far, and some that keep its remainder by the usual divisors."""
    return {ORDINARY, size - 1, size + 1, size + 64, 2 * size, size // 2, 1024 * size} - {
        0,
        1,
        size,
    }
