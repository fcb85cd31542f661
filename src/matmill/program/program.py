"""`Program`: a whole model, which finds or compiles the plan for each call's sizes."""

import io
import itertools
import math
import operator
import os
import struct
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np

from matmill import hooks
from matmill.cpu.runtime.memory import aligned_bytes, this_thread
from matmill.cpu.runtime.pool import link_pool, runner
from matmill.cpu.runtime.threads import get_num_threads
from matmill.formats.elements import Array
from matmill.jit import disk_cache
from matmill.layout.sizes import range_of
from matmill.lazy import lazy
from matmill.program import files, natives, plans
from matmill.program.files import Contents
from matmill.program.interface import Port, filled, shape_text
from matmill.program.plans import Linked, Plan
from matmill.progress import shown
from matmill.weights.files.atomic import replacing
from matmill.weights.mapped import MappedFile, file_of, map_file
from matmill.weights.packed import Packed

#: The plans that one range of sizes keeps. Most need one, and a call may have to try them all.
_MOST_PIECES = 256
#: Compiling so many combinations of ranges takes about an hour.
_MOST_RANGES = 50_000


class Program:
    """A model's graph, with sizes that may vary, and its weights. It needs only matmill to run.

    `matmill.export`, `matmill.torch.export` and `Program.load` make one.
    """

    __module__ = "matmill"

    def __init__(self, contents: Contents, file: MappedFile | None = None) -> None:
        if type(contents) is not Contents:
            raise TypeError("a Program is made by Program.load, or by one of the export functions")
        self._contents, self._interface, self._file = contents, contents.interface, file
        self._digest = contents.digest()
        self._types = [(x.dtype, len(x.axes)) for x in self._interface.inputs]
        self._sources = self._interface.sources()
        words = len(self._sources) + sum(rank for _, rank in self._types)
        self._pack = struct.Struct(f"={words}q").pack
        memories = (x._bytes if isinstance(x, Packed) else x for x in contents.weights)
        self._addresses = np.array([0 if x is None else x.ctypes.data for x in memories], np.int64)
        #: By the number of threads and the ranges of the symbols.
        self._pieces: dict[tuple[int, ...], tuple[Linked, ...]] = {}

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """Map a file that `save` wrote. It is checked, and no code is taken from it."""
        program = cls.__new__(cls)
        program._open(Path(path), map_file(Path(path)))
        return program

    def _open(self, path: Path, memory: Array) -> None:
        Program.__init__(self, files.read(path, memory), file_of(memory))
        if disk_cache.read(self._digest, "plan") is None:  # Else this very graph has passed.
            try:
                self._planner.check()
            except Exception as error:
                raise files.damaged(path, error) from None
            disk_cache.write(self._digest, b"", "plan")

    def save(self, path: str | os.PathLike[str]) -> None:
        """If saving fails, an earlier file at `path` stays whole."""
        self._check_file()
        with replacing(Path(path)) as file:
            files.write(file, self._contents)

    @property
    def inputs(self) -> tuple[Port, ...]:
        return tuple(map(self._interface.port, self._interface.inputs))

    @property
    def outputs(self) -> tuple[Port, ...]:
        return self._interface.outputs

    def __call__(self, /, *arrays: Any, **named: Any) -> Any:
        """New arrays, nested as the source's results were."""
        given: Sequence[Any] = arrays
        if named or len(arrays) != len(self._types):
            given = self._interface.in_order(arrays, named)
        lengths: list[int] = []
        for x, (dtype, rank) in zip(given, self._types):  # noqa: B905 (`strict` takes 0.2 us.)
            if not (
                type(x) is np.ndarray
                and x.dtype == dtype
                and x.ndim == rank
                and x.flags.c_contiguous
            ):
                return self(*self._interface.as_arrays(given))
            lengths += x.shape
        sizes = [(lengths[place] - shift) // scale for place, scale, shift in self._sources]
        words, scratch = self._pack(*sizes, *lengths), this_thread.scratch
        for piece in self._pieces.get(_key_of(sizes), ()):
            if (code := natives.patched(piece.formulas, piece.code, words, scratch)) is not None:
                break
        else:
            piece = self._piece_for_call([x.shape for x in given])
            code = natives.patched(piece.formulas, piece.code, words, scratch)
        if self._file:
            self._file.check()
        known = piece.sizes_in(code)
        numbers = [np.asarray(number(known), dtype) for number, dtype in piece.numbers]
        made = [make(known[shape], dtype) for make, shape, dtype in piece.allocations]
        runner()(code, scratch, self._addresses, *given, *numbers, *made)
        return filled(self._interface.nesting, made)

    def prepare(self, /, **bounds: int) -> None:
        """Compile now, for this CPU and number of threads, all that sizes up to these can need.

        A size that was exported with a `max` needs no bound here.
        """
        self._prepare(bounds, in_logs=False)

    def _prepare(self, bounds: dict[str, int], in_logs: bool) -> None:
        choices = list(self._ranges_within(bounds))
        if (count := math.prod(map(len, choices))) > _MOST_RANGES:
            raise ValueError(
                f"prepare: these bounds make {count} ranges, and the most is {_MOST_RANGES}"
            )
        link_pool()
        for ranges in shown(list(itertools.product(*choices)), "Compiling", in_logs):
            self._cover(ranges)

    def _ranges_within(self, bounds: dict[str, int]) -> Iterator[list[range]]:
        names = [x.name for x in self._interface.symbols]
        for name in bounds.keys() - names:
            raise ValueError(f"prepare: the program has no size {name!r}, but has {names}")
        for name, least, limit in self._interface.symbols:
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
                    is_plan = type(found) is Linked
                    met.append((found.formulas, found.code) if is_plan else (found.guards, b""))
                    guarded.update((found.plan if is_plan else found).guarded)
                    if sum(bool(code) for _, code in met) > _MOST_PIECES:
                        raise ValueError(
                            f"prepare: the sizes from {tuple(x[0] for x in ranges)} to "
                            f"{tuple(x[-1] for x in ranges)} need more than {_MOST_PIECES} plans"
                        )
            if guarded == known:
                return

    def _words_for(self, sizes: Sequence[int]) -> bytes:
        return self._pack(*sizes, *[n for x in self._interface.inputs for n in x.shape(sizes)])

    def _piece_for_call(self, shapes: Sequence[tuple[int, ...]]) -> Linked:
        found = self._piece_for(self._interface.sizes_of(shapes))
        if type(found) is Linked:
            return found
        raise self._unsuited(shapes, found.reason)

    def _unsuited(self, shapes: Sequence[tuple[int, ...]], reason: str) -> ValueError:
        pairs = zip(self.inputs, shapes, strict=True)
        given = " and ".join(f"{x.name} of shape {shape}" for x, shape in pairs)
        reason = reason or "its source refuses these sizes, or takes another path at them"
        return ValueError(f"the program cannot take {given}: {reason}")

    def _piece_for(self, sizes: Sequence[int]) -> Any:
        """From memory, or else from the disk cache, or else compiled. It may be a `Refusal`."""
        key, words = _key_of(sizes), self._words_for(sizes)
        known = self._pieces.get(key, ())
        for piece in known:
            if _passes(piece.formulas, piece.code, words):
                return piece
        stored = plans.read_plans((self._digest, key))
        suitable = (x for x in stored if _passes(*x.halves(), words))
        if (new := next(filter(None, map(plans.link, suitable)), None)) is None:
            if type(plan := self._planner.plan(sizes)) is not Plan:
                return plan
            others = (x for x in stored if not _passes(*x.halves(), words))
            plans.write_plans((self._digest, key), [*others, plan][-_MOST_PIECES:])
            new = plans.link(plan)
        assert new
        self._pieces[key] = (*known, new)[-_MOST_PIECES:]
        return new

    @lazy
    def _planner(self) -> Any:
        """With a warm cache, the compiler is never imported."""
        return hooks.Planner(self._contents)

    def _report(self, /, *arrays: Any, **named: Any) -> Any:
        """For `explain`."""
        given = self._interface.as_arrays(self._interface.in_order(arrays, named))
        shapes = [x.shape for x in given]
        self._piece_for_call(shapes)
        self._check_file()
        return self._planner.report(self._interface.sizes_of(shapes), given)

    def _check_file(self) -> None:
        if self._file:
            self._file.check()

    def __getstate__(self) -> bytes:
        self._check_file()
        files.write(image := io.BytesIO(), self._contents)
        return image.getvalue()

    def __setstate__(self, image: bytes) -> None:
        memory = aligned_bytes(len(image))
        memory[:] = np.frombuffer(image, np.uint8)
        self._open(Path("a pickle"), memory)

    def __copy__(self) -> Self:
        return self

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __sizeof__(self) -> int:
        """Dask plans its transfers by it."""
        return sum(x.nbytes for x in self._contents.weights if x is not None)

    def __repr__(self) -> str:
        inputs, outputs = (
            ", ".join(f"{x.name}: {x.dtype}{shape_text(x.shape)}" for x in ports)
            for ports in (self.inputs, self.outputs)
        )
        return f"<Program {inputs} -> {outputs}>"


def _key_of(sizes: Sequence[int]) -> tuple[int, ...]:
    """Equal for sizes of the same ranges. 0 and 2 share theirs, which guards tell apart."""
    return get_num_threads(), *[(size - 1).bit_length() for size in sizes]


def _passes(formulas: bytes, code: bytes, words: bytes) -> bool:
    return natives.patched(formulas, code, words, this_thread.scratch) is not None
