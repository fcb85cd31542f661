"""One pass through the model, for tokens of any sequences."""

import bisect
import itertools
from array import array
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from matmill.cpu.runtime.memory import this_thread
from matmill.cpu.runtime.pool import link_pool, runner
from matmill.cpu.runtime.threads import get_num_threads, num_threads
from matmill.formats.elements import Array
from matmill.formats.pages import PAGE
from matmill.layout.axes import ceil_div
from matmill.llm.files import INPUTS, Converted, Scores
from matmill.program.interface import Input
from matmill.program.stage import Bound, Stage
from matmill.progress import shown
from matmill.weights.mapped import MappedFile

#: In one pass. Beyond these, the products gain no more speed.
MOST_SEQUENCES, MOST_TOKENS = 32, 512
#: Each combination of two sizes has a plan. So a pass scores all its tokens, or else so many.
_SCORED = (1, 8, MOST_SEQUENCES)
#: Of a pass: its tokens, its rows of scores, and its threads.
Sizes: TypeAlias = tuple[int, int, int]


class Span(NamedTuple):
    """One sequence's tokens in a pass."""

    tokens: Sequence[int]
    first_position: int
    pages: Sequence[int]
    #: How many of the last ones are to be scored.
    scored: int


class _Call(NamedTuple):
    """The native call for some sizes and threads. Most passes have those of the one before."""

    sizes: Sizes
    #: The memory of its first four inputs.
    words: Any
    bound: Bound
    scores: Scores


class Decoder:
    def __init__(
        self, model: Converted, context: int, cache: Array, file: MappedFile | None
    ) -> None:
        """The program takes a cache and a table of any shapes, so those are put in here."""
        self._cache, self._file = cache, file
        self._table = np.zeros((MOST_SEQUENCES, ceil_div(context, PAGE)), np.int64)
        #: What the table's rows begin with.
        self._listed: list[list[int]] = [[] for _ in self._table]
        self._latest: _Call | None = None
        interface, arrays = model.contents.interface, (self._table, cache)
        own = (Input(name, x.dtype, x.shape) for name, x in zip(INPUTS[-2:], arrays, strict=True))
        interface = interface._replace(inputs=(*interface.inputs[:-2], *own), state=len(INPUTS) - 1)
        self.stage = Stage(model.contents._replace(interface=interface))

    def scores(self, spans: Sequence[Span]) -> Scores:
        """A row for each token that is scored, and perhaps more. The next pass overwrites them.

        The weights push Python out of the caches, so that each call here takes microseconds.
        """
        tokens: list[int] = []
        positions: list[int] = []
        sequences: list[int] = []
        kept: list[int] = []
        for number, (own, first, pages, scored) in enumerate(spans):
            tokens += own
            positions += range(first, first + len(own))
            sequences += [number] * len(own)
            kept += range(len(tokens) - scored, len(tokens))
            if pages != self._listed[number]:
                self._listed[number] = []
                self._table[number, : len(pages)] = pages
                self._listed[number] = list(pages)
        sizes = sizes_of(len(tokens), len(kept))
        kept += [0] * (sizes[1] - len(kept))
        if not self._latest or self._latest.sizes != sizes:
            self._bind(sizes)
        assert self._latest
        _, words, (code, arguments, _, _), scores = self._latest
        words[:] = array("q", tokens + positions + sequences + kept)
        if self._file:
            self._file.check()
        runner()(code, this_thread.scratch, *arguments)
        return scores

    def is_planned(self, sizes: Sizes) -> bool:
        is_latest = self._latest is not None and self._latest.sizes == sizes
        return is_latest or self.stage.is_prepared_for(sizes[:2])

    def plan(self, sizes: Sizes) -> None:
        """Another thread may make a pass meanwhile."""
        count, kept, threads = sizes
        with num_threads(threads):
            plan = self.stage.prepare_for((count, kept))
        if not plan.halves()[1]:
            raise _refusal(count, plan.refusal)

    def _bind(self, sizes: Sizes) -> None:
        (count, kept, _), earlier, self._latest = sizes, self._latest, None
        if earlier:
            self.stage.unbind(earlier.bound)
        words = np.zeros(3 * count + kept, np.int64)
        arrays = *words[: 3 * count].reshape(3, count), words[3 * count :], self._table, self._cache
        if not (bound := self.stage.bind(arrays)):
            raise _refusal(count, self.stage.refusal(arrays))
        self._latest = _Call(sizes, words.data.cast("B").cast("q"), bound, Scores(*bound[2]))

    def prepare(self, in_logs: bool) -> int:
        """Compile for every pass that there can be. It gives the number of plans."""
        link_pool()
        passes = itertools.product(range(1, MOST_TOKENS + 1), range(MOST_SEQUENCES + 1))
        for sizes in shown(sorted(set(itertools.starmap(sizes_of, passes))), "Compiling", in_logs):
            self.plan(sizes)
        return self.stage.plans


def sizes_of(tokens: int, scored: int) -> Sizes:
    place = bisect.bisect_left(_SCORED, scored)
    rows = min(_SCORED[place], tokens) if place < len(_SCORED) else scored
    return tokens, rows, get_num_threads()


def _refusal(tokens: int, reason: str) -> ValueError:
    return ValueError(f"the model cannot take {tokens} tokens: {reason}")
