"""The one way through: a call is drafted as a graph, prepared as a program, and run."""

import itertools
import time
from collections.abc import Callable, Hashable, Sequence
from operator import itemgetter
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from matmill.compiler.buffers import Graph, Tensor, Unsupported, current
from matmill.compiler.jobs.actions import this_machine
from matmill.compiler.pipeline import Lowered
from matmill.cpu.gate.plan import Mixing
from matmill.cpu.report import AnyPlan
from matmill.cpu.runtime.fingerprint import Fingerprint, describer
from matmill.cpu.runtime.memory import this_thread
from matmill.cpu.runtime.overlaps import MOST_ARGUMENTS, Overlaps
from matmill.cpu.runtime.pool import runner
from matmill.cpu.runtime.threads import get_num_threads
from matmill.cpu.transpose.plan import Tiling
from matmill.layout.overlap import twin
from matmill.program import cache, results
from matmill.weights.mapped import checking
from matmill.weights.packed import Packed

#: build(graph, tensors, *options) gives the call's results: tensors, and values that it has fixed.
Build: TypeAlias = Callable[..., Sequence[Any]]

_BYTE = np.dtype(np.uint8)
#: The plans that run at the speed of memory. Their last array is the one that they write.
_MOVES = (Tiling, Mixing)


class Report(NamedTuple):
    """Some steps of a call, for `explain`."""

    #: A plan for each job, and a sentence for anything else.
    steps: Sequence[AnyPlan | str]
    #: Runs them once, on copies of what they write, and gives the seconds that each took.
    measure: Callable[[], Sequence[float]] | None = None


class Request(NamedTuple):
    """A call of `build`'s graph. The arguments are ndarrays, `Packed` operands or None."""

    build: Build
    options: tuple[Any, ...]
    arguments: Sequence[Any]
    #: The values of the graph's `Number`s, by their names.
    numbers: Sequence[Any] = ()

    def report(self) -> Report:
        """It compiles nothing, and raises `Unsupported` if there is no graph."""
        draft = _Draft(self, b"")
        if written := draft.written:
            overlaps = _overlaps(this_thread.scratch, np.array(written, np.int64), *self.arguments)
            draft = _Draft(self, overlaps) if overlaps else draft
        plans = [action.planned.plan for action in draft.lowered.actions]
        return Report(plans, lambda: Prepared(draft).measure(self.arguments, self.numbers))


class _Draft:
    def __init__(self, request: Request, overlaps: bytes) -> None:
        if len(request.arguments) > MOST_ARGUMENTS:
            raise ValueError(f"a program has more than {MOST_ARGUMENTS} arrays")
        self.request = request
        self.graph = graph = Graph(len(request.arguments), overlaps, _twins(request.arguments))
        self.inputs = [as_input(graph, *pair) for pair in enumerate(request.arguments)]
        self.outputs = request.build(graph, self.inputs, *request.options)
        self.written = sorted(node.detail for node in graph.written_inputs())
        tensors = [current(x) for x in self.outputs if type(x) is Tensor]
        self.lowered = Lowered(graph, tensors, this_machine())


def _twins(arguments: Sequence[Any]) -> set[int]:
    """The arrays that start where the argument before them does. A fingerprint tells that."""
    return {
        number
        for number, (a, b) in enumerate(itertools.pairwise(arguments), start=1)
        if type(a) is type(b) is np.ndarray and a.size == b.size and a.ctypes.data == b.ctypes.data
    }


def as_input(graph: Graph, number: int, value: Any) -> Tensor | None:
    if type(value) is Packed:
        return graph.packed_input(number, value._header)
    if value is not None and type(value) is not np.ndarray:  # Generated code would read it as one.
        raise TypeError(f"a program takes ndarrays, but was given a {type(value).__name__}")
    return None if value is None else graph.input(number, value)


class Prepared(cache.Cached):
    """Runs on any arguments of the layouts for which it was drafted."""

    __slots__ = ("allocations", "code", "execute", "numbers", "program", "readers", "written")

    def __init__(self, draft: _Draft) -> None:
        graph, lowered = draft.graph, draft.lowered
        super().__init__(keys_of(draft.request.arguments), len(lowered.actions))
        self.program, arena_bytes = lowered.program()
        files = {x._file.identity for x in draft.request.arguments if type(x) is Packed and x._file}
        self.execute, self.code = checking(files, runner()), self.program.code
        self.numbers = list(graph.numbers)
        self.written = np.array(draft.written, np.int64) if draft.written else None

        moved = {x.locations[-1][0] for x in lowered.actions if type(x.planned.plan) in _MOVES}
        self.allocations = [results.allocation(node, node in moved) for node in lowered.results]
        if arena_bytes:
            self.allocations.append(results.Allocation(np.empty, (arena_bytes,), _BYTE))
        first = graph.arity + len(self.numbers)
        places = {node: number for number, node in enumerate(lowered.results, first)}

        def reader(x: Any) -> Callable[[Sequence[Any]], Any]:
            if type(x) is not Tensor:
                return lambda arguments: x
            if x.node.is_given and x is draft.inputs[x.node.detail]:
                return itemgetter(x.node.detail)
            if x.header:
                return results.packed_reader(x, places)
            if x.node.is_given:
                return results.reader(x, x.node.detail)
            x = current(x)
            return (
                itemgetter(places[x.node])
                if results.is_as_allocated(x)
                else results.reader(x, places[x.node])
            )

        self.readers = list(map(reader, draft.outputs))

    def bind(self, arguments: Sequence[Any], numbers: Sequence[Any] = ()) -> list[Any]:
        """All that the program takes. A number that does not fit its type raises here."""
        bound = [*arguments]
        for name, dtype in self.numbers:
            bound.append(np.asarray(numbers[name], dtype))
        for make, shape, dtype in self.allocations:
            bound.append(make(shape, dtype))
        return bound

    def run(self, bound: Sequence[Any]) -> list[Any]:
        self.execute(self.code, this_thread.scratch, *bound)
        readers = self.readers
        return [readers[0](bound)] if len(readers) == 1 else [read(bound) for read in readers]

    def measure(self, arguments: Sequence[Any], numbers: Sequence[Any]) -> list[float]:
        bound = self.bind(arguments, numbers)
        for number in () if self.written is None else self.written:
            bound[number] = twin(bound[number])
        parts = [self.program.part(i, i + 1) for i in range(len(self.program.steps))]
        seconds = []
        for part in parts:
            given = (part.code, this_thread.scratch, *bound)
            start = time.perf_counter()
            self.execute(*given)
            seconds.append(time.perf_counter() - start)
        return seconds


def prepared(
    build: Build,
    options: tuple[Hashable, ...],
    arguments: Sequence[Any],
    numbers: Sequence[Any] = (),
) -> Prepared | None:
    """The program for a `Request`, or None if `build` finds the call `Unsupported`."""
    key: Hashable = (build, options, fingerprint(*arguments), get_num_threads())
    call = cache.calls.get(key) or _prepare(key, Request(build, options, arguments, numbers), b"")
    call.stamp = cache.tick()
    if type(call) is not Prepared:
        return None
    if call.written is not None and (
        overlaps := _overlaps(this_thread.scratch, call.written, *arguments)
    ):
        key = (key, overlaps)
        call = cache.calls.get(key) or _prepare(
            key, Request(build, options, arguments, numbers), overlaps
        )
        call.stamp = cache.tick()
    return call if type(call) is Prepared else None


def run(
    build: Build,
    options: tuple[Hashable, ...],
    arguments: Sequence[Any],
    numbers: Sequence[Any] = (),
) -> Any:
    """The results of a `Request`, or None if it is `Unsupported`."""
    call = prepared(build, options, arguments, numbers)
    return call and call.run(call.bind(arguments, numbers))


def _prepare(key: Hashable, request: Request, overlaps: bytes) -> cache.Cached:
    try:
        draft = _Draft(request, overlaps)
    except Unsupported:
        return cache.remember(key, cache.Cached(keys_of(request.arguments)))
    return cache.remember(key, Prepared(draft))


def keys_of(arguments: Sequence[Any]) -> list[str]:
    """Those that a fingerprint of the arguments knows by their addresses."""
    return [x._key for x in arguments if type(x) is Packed]


def fingerprint(*objects: Any) -> bytes:
    """Compiles the builtin, which then takes this function's place."""
    globals()["fingerprint"] = describer(Fingerprint, Packed)
    return fingerprint(*objects)


def _overlaps(*objects: Any) -> bytes:
    """As `fingerprint` does."""
    globals()["_overlaps"] = describer(Overlaps, Packed)
    return _overlaps(*objects)
