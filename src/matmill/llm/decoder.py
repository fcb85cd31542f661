"""One pass through the model, for tokens of any sequences."""

import bisect
import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from matmill.cpu.runtime.pool import link_pool
from matmill.formats.elements import Array
from matmill.formats.pages import PAGE
from matmill.layout.axes import ceil_div
from matmill.llm.files import INPUTS, Converted, Scores
from matmill.program.interface import Input
from matmill.program.stage import Stage
from matmill.progress import shown
from matmill.weights.mapped import MappedFile

#: In one pass. Beyond these, the products gain no more speed.
MOST_SEQUENCES, MOST_TOKENS = 32, 512
#: Each combination of two sizes has a plan. So a pass scores all its tokens, or else so many.
_SCORED = (1, 8, MOST_SEQUENCES)


class Span(NamedTuple):
    """One sequence's tokens in a pass."""

    tokens: Sequence[int]
    first_position: int
    pages: Sequence[int]
    #: How many of the last ones are to be scored.
    scored: int


class Decoder:
    def __init__(
        self, model: Converted, context: int, cache: Array, file: MappedFile | None
    ) -> None:
        """The program takes a cache and a table of any shapes, so those are put in here."""
        self._cache, self._file = cache, file
        self._table = np.zeros((MOST_SEQUENCES, ceil_div(context, PAGE)), np.int64)
        interface, arrays = model.contents.interface, (self._table, cache)
        own = (Input(name, x.dtype, x.shape) for name, x in zip(INPUTS[-2:], arrays, strict=True))
        interface = interface._replace(inputs=(*interface.inputs[:-2], *own), state=len(INPUTS) - 1)
        self.stage = Stage(model.contents._replace(interface=interface))

    def scores(self, spans: Sequence[Span]) -> Scores:
        """A row for each token that is scored, in order, and perhaps some more."""
        tokens, positions, sequences, kept = list[int](), list[int](), list[int](), list[int]()
        for number, (own, first, pages, scored) in enumerate(spans):
            tokens += own
            positions += range(first, first + len(own))
            sequences += [number] * len(own)
            kept += range(len(tokens) - scored, len(tokens))
            self._table[number, : len(pages)] = pages
        kept += [0] * (_rows_to_score(len(kept), count := len(tokens)) - len(kept))
        words = np.array(tokens + positions + sequences + kept, np.int64)
        given = words[:count], words[count : 2 * count], words[2 * count : 3 * count]
        if self._file:
            self._file.check()
        arrays = *given, words[3 * count :], self._table, self._cache
        if (outputs := self.stage.run(arrays)) is None:
            raise ValueError(f"the model cannot take {count} tokens: {self.stage.refusal(arrays)}")
        return Scores(*outputs)

    def prepare(self, in_logs: bool) -> int:
        """Compile for every pass that there can be. It gives the number of plans."""
        link_pool()
        passes = itertools.product(range(1, MOST_TOKENS + 1), range(MOST_SEQUENCES + 1))
        sizes = {(count, _rows_to_score(scored, count)) for count, scored in passes}
        for pair in shown(sorted(sizes), "Compiling", in_logs):
            self.stage.prepare_for(pair)
        return self.stage.plans


def _rows_to_score(wanted: int, tokens: int) -> int:
    place = bisect.bisect_left(_SCORED, wanted)
    return min(_SCORED[place], tokens) if place < len(_SCORED) else wanted
