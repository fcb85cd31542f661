"""Finds the program for a call in the cache, or compiles it.

A call looks for a program for its exact layouts, and then for one for its range of sizes.
"""

import struct
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from contextvars import ContextVar
from types import FunctionType
from typing import Any, NamedTuple

import numpy as np

from matmill.compiler.buffers import BufferGraph
from matmill.compiler.lowering import OtherSizes
from matmill.cpu.report import AnyPlan
from matmill.cpu.runtime.code import Code
from matmill.cpu.runtime.memory import this_thread
from matmill.cpu.runtime.patches import formulas_for
from matmill.cpu.runtime.threads import get_num_threads
from matmill.ir.graph import Graph, Unsupported
from matmill.jit.records import pack_words
from matmill.layout.sizes import UNBOUNDED
from matmill.program import cache, collector, natives
from matmill.program.drafts import ERRORS, Build, Draft, Request, built
from matmill.program.executable import Call, Executable, step_seconds
from matmill.program.families import CallSignature, Family, exact_signature
from matmill.weights.packed import Packed

#: Guards cut a range into a few pieces. A call may have to try them all.
_MOST_PIECES = 32
_entries, _tick = cache.entries, cache.tick
_is_intercepting = ContextVar("matmill_is_intercepting", default=False)


class _Intercepted(Exception):
    """Carries a request from `run` to `request_of`."""


class Report(NamedTuple):
    """Some steps of a call, for `explain`."""

    #: A plan for each job, and a sentence for anything else.
    steps: Sequence[AnyPlan | str]
    #: Runs them once, on copies of what they write, and gives the seconds that each took.
    measure: Callable[[], Sequence[float]] | None = None


class _Exact(cache.Entry):
    __slots__ = ("call",)

    def __init__(self, call: Call | None, held: object, nbytes: int = 0) -> None:
        super().__init__(held, nbytes)
        #: None if the request is `Unsupported`.
        self.call = call


class _Piece(NamedTuple):
    """The part of a range that passes some guards."""

    formulas: bytes
    code: bytes
    #: None if the graph is not for these sizes.
    executable: Executable | None


class _Range(cache.Entry):
    __slots__ = ("latest", "pieces", "repeated")

    def __init__(self, pieces: tuple[_Piece, ...], held: object) -> None:
        sizes = (x.executable.nbytes if x.executable else len(x.formulas) for x in pieces)
        super().__init__(held, sum(sizes))
        self.pieces = pieces
        #: The words of the latest call, and the key of the latest that came twice in a row.
        self.latest: bytes | None = None
        self.repeated: Hashable = None


def prepared(
    source: Graph | Build,
    options: tuple[Hashable, ...],
    arguments: Sequence[Any],
    numbers: Sequence[Any] = (),
    integers: tuple[int, ...] = (),
    overlaps: bytes = b"",
) -> Call | None:
    """The program for a `Request` at its sizes, or None if it is `Unsupported`."""
    layout, threads = natives.fingerprint(*arguments), get_num_threads()
    key = source, options, threads, overlaps, layout, integers
    if entry := _entries.get(key):
        entry.stamp = _tick()
        call: Call | None = entry.call
    else:
        call = _by_range(key, arguments, numbers)
    if call is None or overlaps or (written := call.executable.written) is None:
        return call
    if overlaps := natives.overlaps(this_thread.scratch, written, *arguments):
        return prepared(source, options, arguments, numbers, integers, overlaps)
    return call


def run(
    source: Graph | Build,
    options: tuple[Hashable, ...],
    arguments: Sequence[Any],
    numbers: Sequence[Any] = (),
    integers: tuple[int, ...] = (),
) -> Any:
    """The results of a `Request`, or None if it is `Unsupported`."""
    if _is_intercepting.get():
        raise _Intercepted(Request(source, options, arguments, numbers, integers))
    call = prepared(source, options, arguments, numbers, integers)
    return call and call.run(call.bind(arguments, numbers))


def request_of(function: Callable[..., Any], /, *arguments: Any, **options: Any) -> Request:
    """The request that a function of the API passes to `run`. Nothing is computed."""
    token = _is_intercepting.set(True)
    try:
        function(*arguments, **options)
    except _Intercepted as interception:
        return Request(*interception.args[0])
    finally:
        _is_intercepting.reset(token)
    raise TypeError(f"explain: this call of {function.__name__} runs no program")


def report(request: Request) -> Report:
    """Plan a call at its exact sizes, without compiling. It may raise `Unsupported`."""
    signature = exact_signature(request.arguments, request.integers)
    draft = Draft(request, signature, b"")
    written = np.array(draft.written, np.int64)
    overlaps = draft.written and natives.overlaps(this_thread.scratch, written, *request.arguments)
    if overlaps:
        draft = Draft(request, signature, overlaps)
    plans = [action.planned.plan for action in draft.lowered.actions]
    return Report(plans, lambda: step_seconds(draft))


def _by_range(
    key: tuple[Any, ...], arguments: Sequence[Any], numbers: Sequence[Any]
) -> Call | None:
    source, options, threads, overlaps, words, integers = key
    range_key = source, options, threads, overlaps, natives.ranges(*arguments)
    if integers:
        words = _with_integers(words, integers)
    if known := _entries.get(range_key):
        known.stamp, scratch = _tick(), this_thread.scratch
        for formulas, template, executable in known.pieces:
            if (code := natives.patched(formulas, template, words, scratch)) is not None:
                call = Call(executable, code) if executable else None
                if words == known.latest:  # Its next calls need no patching.
                    _entries.pop(known.repeated, None)
                    known.repeated = key
                    cache.remember(key, _Exact(call, known.held, known.nbytes))
                known.latest = words
                return call
    request = Request(source, options, arguments, numbers, integers)
    return _compile(request, key, range_key, words)


def _with_integers(words: bytes, integers: tuple[int, ...]) -> bytes:
    try:
        return words + struct.pack(f"={len(integers)}q", *integers)
    except struct.error:  # No range has such a number, whichever it is.
        return words + pack_words([UNBOUNDED - 1] * len(integers))


@collector.paused()
def _compile(
    request: Request, key: tuple[Any, ...], range_key: tuple[Any, ...], words: bytes
) -> Call | None:
    held, (*_, overlaps, ranges) = keys_of(request.arguments), range_key
    numbers = memoryview(words).cast("q").tolist()
    family = _family_of(request, ranges, numbers, held)
    neighbours = _entries.get((*range_key[:-1], family.latest_ranges))
    family.latest_ranges = ranges
    for piece in neighbours.pieces if neighbours else ():
        # Lengths that grow together, as a cache and its mask do, change ranges in different calls.
        if natives.patched(piece.formulas, piece.code, words, this_thread.scratch) is not None:
            _add_piece(range_key, piece, held)
            return _by_range(key, request.arguments, request.numbers)
    signature = family.signature(request.arguments, numbers)
    if signature and (piece := _compile_piece(request, family, signature, overlaps)):
        code = natives.patched(piece.formulas, piece.code, words, this_thread.scratch)
        assert code is not None
        call = Call(piece.executable, code) if piece.executable else None
        is_tied = all(low == high for low, high in (x.bounds for x in signature.scope.symbols))
        signature.scope.close()
        if not is_tied:
            _add_piece(range_key, piece, held)
            return call
    else:
        call = _compile_exactly(request, overlaps)
    cache.remember(key, _Exact(call, held, call.executable.nbytes if call else 0))
    return call


def _add_piece(range_key: Hashable, piece: _Piece, held: object) -> None:
    others = known.pieces if (known := _entries.get(range_key)) else ()
    cache.remember(range_key, _Range((*others, piece)[-_MOST_PIECES:], held))


def _family_of(request: Request, ranges: bytes, words: list[int], held: list[str]) -> Family:
    """Find the call's family. Single calls may be unrelated, so theirs is only one range."""
    kinds: Hashable = ranges
    if type(request.source) is not FunctionType:
        types = (
            (x.dtype, x.ndim) if type(x) is np.ndarray else x is None for x in request.arguments
        )
        kinds = *held, *types
    key = request.source, request.options, kinds
    family: Family | None = _entries.get(key)
    family = family or cache.remember(key, Family(request.arguments, words, held))
    family.stamp = _tick()
    return family


def _compile_piece(
    request: Request, family: Family, signature: CallSignature, overlaps: bytes
) -> _Piece | None:
    """Compile for a range. None if the call needs exact sizes, to run or to tell its error."""
    try:
        executable = Executable(_symbolic_draft(request, family, signature, overlaps))
    except OtherSizes:
        guards = formulas_for(signature.scope, signature.expected, Code(b"", (), []), 0)
        return _Piece(guards, b"", None) if isinstance(request.source, Graph) else None
    except (Unsupported, MemoryError, *ERRORS):
        return None
    return _Piece(executable.formulas, executable.code.content, executable)


def _symbolic_draft(
    request: Request, family: Family, signature: CallSignature, overlaps: bytes
) -> Draft:
    if isinstance(request.source, Graph):
        return Draft(request, signature, overlaps)
    if family.graph:
        with suppress(OtherSizes):
            return Draft(request, signature, overlaps, family.graph)
    family.graph = graph = built(request, BufferGraph(len(request.arguments), overlaps)).graph
    return Draft(request, signature, overlaps, graph)


def _compile_exactly(request: Request, overlaps: bytes) -> Call | None:
    try:
        draft = Draft(request, exact_signature(request.arguments, request.integers), overlaps)
    except Unsupported:
        return None
    executable = Executable(draft)
    return Call(executable, executable.code.content)


def keys_of(arguments: Sequence[Any]) -> list[str]:
    """The keys of the `Packed` arguments, which a fingerprint knows by their addresses."""
    return [x._key for x in arguments if type(x) is Packed]
