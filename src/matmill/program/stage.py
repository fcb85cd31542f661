"""A `Stage` is one native call. It finds or compiles the plan for each call's sizes."""

import itertools
import math
import operator
import struct
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from matmill import hooks
from matmill.cpu.runtime.memory import this_thread
from matmill.cpu.runtime.pool import link_pool, runner
from matmill.cpu.runtime.threads import get_num_threads
from matmill.formats.elements import Array
from matmill.jit import disk_cache
from matmill.layout.axes import Shape
from matmill.layout.sizes import range_of
from matmill.lazy import lazy
from matmill.program import files, natives, plans
from matmill.program.files import Contents
from matmill.program.plans import Linked, Plan
from matmill.program.spares import Spare
from matmill.progress import shown
from matmill.weights.packed import Packed

#: The plans that one range of sizes keeps. Most need one, and a call may have to try them all.
_MOST_PIECES = 256
#: Compiling so many combinations of ranges takes about an hour.
_MOST_RANGES = 50_000
#: A call's code, the arguments of that, and among those the outputs and any arena.
Bound: TypeAlias = tuple[bytes, list[Any], list[Array], Array | None]


class Stage:
    def __init__(self, contents: Contents) -> None:
        self.contents, self.interface = contents, contents.interface
        self.digest = contents.digest()
        self._types = [(x.dtype, len(x.axes)) for x in self.interface.inputs]
        self._sources = self.interface.sources()
        words = len(self._sources) + sum(rank for _, rank in self._types)
        self._pack = struct.Struct(f"={words}q").pack
        memories = (x._bytes if isinstance(x, Packed) else x for x in contents.weights)
        self._addresses = np.array([0 if x is None else x.ctypes.data for x in memories], np.int64)
        #: By the number of threads and the ranges of the symbols.
        self._pieces: dict[tuple[int, ...], tuple[Linked, ...]] = {}
        self._arena, self._results = Spare(), [Spare() for _ in self.interface.outputs]

    def check(self) -> None:
        """Raise whatever lowering its graphs does, unless these very graphs have passed."""
        if disk_cache.read(self.digest, "plan") is None:
            self._planner.check()
            self.vouch()

    def vouch(self) -> None:
        disk_cache.write(self.digest, b"", "plan")

    def run(self, given: Sequence[Any]) -> list[Array] | None:
        """The outputs, or None unless it takes these arrays as they are."""
        if not (bound := self.bind(given)):
            return None
        code, arguments, made, _ = bound
        runner()(code, this_thread.scratch, *arguments)
        self.unbind(bound)
        return made

    def bind(self, given: Sequence[Any]) -> Bound | None:
        """All that `run` does before the native call."""
        lengths: list[int] = []
        for x, (dtype, rank) in zip(given, self._types):  # noqa: B905 (`strict` takes 0.2 us.)
            if not (
                type(x) is np.ndarray
                and x.dtype == dtype
                and x.ndim == rank
                and x.flags.c_contiguous
            ):
                return None
            lengths += x.shape
        sizes = [(lengths[place] - shift) // scale for place, scale, shift in self._sources]
        words, scratch = self._pack(*sizes, *lengths), this_thread.scratch
        for piece in self._pieces.get(_key_of(sizes), ()):
            if (code := natives.patched(piece.formulas, piece.code, words, scratch)) is not None:
                break
        else:
            if not self.interface.takes([x.shape for x in given]):
                return None
            piece = self._piece_for(sizes)
            code = natives.patched(piece.formulas, piece.code, words, scratch)
        if not code:
            return None
        known = piece.sizes_in(code)
        numbers = [np.asarray(number(known), dtype) for number, dtype in piece.numbers]
        made = [make(known[shape], dtype) for make, shape, dtype in piece.allocations]
        arguments = [self._addresses, *given, *numbers, *made]
        if (place := piece.plan.arena) is None:
            return code, arguments, made, None
        arguments.append(arena := self._arena.take(known[place]))
        return code, arguments, made, arena

    def unbind(self, bound: Bound) -> None:
        """A later call may take its arena."""
        if (arena := bound[-1]) is not None:
            self._arena.keep(arena)

    def takes(self, shapes: Sequence[Shape]) -> bool:
        """Whether a graph holds for inputs of these shapes. Nothing is compiled."""
        return self.interface.takes(shapes) and self._planner.holds(self.interface.sizes_of(shapes))

    def refusal(self, given: Sequence[Array]) -> str:
        """Why a graph fails on these, or nothing if none is for their sizes."""
        shapes = [x.shape for x in given]
        if not self.interface.takes(shapes):
            return ""
        return self._piece_for(self.interface.sizes_of(shapes)).plan.refusal

    def report(self, given: Sequence[Array]) -> Any:
        """For `explain`. None if it does not take these."""
        shapes = [x.shape for x in given]
        if self.interface.takes(shapes):
            sizes = self.interface.sizes_of(shapes)
            return self._planner.report(sizes, given) if self._piece_for(sizes).code else None
        return None

    def prepare(self, bounds: Mapping[str, int], in_logs: bool) -> int:
        """Compile for all sizes within the bounds. It gives the number of plans."""
        choices = list(self._ranges_within(bounds))
        if (count := math.prod(map(len, choices))) > _MOST_RANGES:
            raise ValueError(
                f"prepare: these bounds make {count} ranges, and the most is {_MOST_RANGES}"
            )
        link_pool()
        for ranges in shown(list(itertools.product(*choices)), "Compiling", in_logs):
            self._cover(ranges)
        return self.plans

    def prepare_for(self, sizes: Sequence[int]) -> Plan:
        return self._piece_for(sizes).plan

    def is_prepared_for(self, sizes: Sequence[int]) -> bool:
        return self._in_memory(sizes) is not None

    @property
    def plans(self) -> int:
        return sum(bool(x.code) for pieces in self._pieces.values() for x in pieces)

    def _ranges_within(self, bounds: Mapping[str, int]) -> Iterator[list[range]]:
        for name, least, limit in self.interface.symbols:
            if (bound := bounds.get(name, limit)) is None:
                raise ValueError(f"prepare: the size {name!r} needs a bound, as in {name}=64")
            most = min(operator.index(bound), files.LONGEST_AXIS if limit is None else limit)
            if most < least:
                raise ValueError(f"prepare: {name} is {bound}, but the least is {least}")
            ranges = []
            while least <= most:
                ranges.append(range(least, least := min(range_of(least)[1], most) + 1))
            yield ranges

    def _cover(self, ranges: Sequence[range]) -> None:
        """Try each combination of those sizes that some plan's guards have turned out to test."""
        guarded, met = set[int](), list[Any]()
        while True:
            known = set(guarded)
            choices = (x if symbol in known else x[-1:] for symbol, x in enumerate(ranges))
            for sizes in itertools.product(*choices):
                words = self._words_for(sizes)
                if not any(_passes(guards, code, words) for guards, code in reversed(met)):
                    found = self._piece_for(sizes)
                    met.append((found.formulas, found.code))
                    guarded.update(found.plan.guarded)
                    if sum(bool(code) for _, code in met) > _MOST_PIECES:
                        raise ValueError(
                            f"prepare: the sizes from {tuple(x[0] for x in ranges)} to "
                            f"{tuple(x[-1] for x in ranges)} need more than {_MOST_PIECES} plans"
                        )
            if guarded == known:
                return

    def _words_for(self, sizes: Sequence[int]) -> bytes:
        return self._pack(*sizes, *[n for x in self.interface.inputs for n in x.shape(sizes)])

    def _in_memory(self, sizes: Sequence[int]) -> Linked | None:
        known, words = self._pieces.get(_key_of(sizes), ()), self._words_for(sizes)
        return next((x for x in known if _passes(x.formulas, x.code, words)), None)

    def _piece_for(self, sizes: Sequence[int]) -> Linked:
        """From memory, or else from the disk cache, or else compiled."""
        if known := self._in_memory(sizes):
            return known
        key, words = _key_of(sizes), self._words_for(sizes)
        stored = plans.read_plans((self.digest, key))
        suitable = (x for x in stored if _passes(*x.halves(), words))
        linked = (plans.link(x, self._results) for x in suitable)
        if (new := next(filter(None, linked), None)) is None:
            if (plan := self._planner.plan(sizes)).refusal:  # Bad calls must not evict good ones.
                return Linked(plan, (), ())
            others = (x for x in stored if not _passes(*x.halves(), words))
            plans.write_plans((self.digest, key), [*others, plan][-_MOST_PIECES:])
            new = plans.link(plan, self._results)
        assert new
        self._pieces[key] = (*self._pieces.get(key, ()), new)[-_MOST_PIECES:]
        return new

    @lazy
    def _planner(self) -> Any:
        """With a warm cache, the compiler is never imported."""
        return hooks.Planner(self.contents)


def _key_of(sizes: Sequence[int]) -> tuple[int, ...]:
    """Equal for sizes of the same ranges. 0 and 2 share theirs, which guards tell apart."""
    return get_num_threads(), *[(size - 1).bit_length() for size in sizes]


def _passes(formulas: bytes, code: bytes, words: bytes) -> bool:
    return natives.patched(formulas, code, words, this_thread.scratch) is not None
