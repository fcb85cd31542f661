"""The pages of keys and values, and who holds them.

A page is free if no sequence lists it. There are no counts of references to keep right, so no
exception can leak one. Sequences share the full pages of a common start, which nobody writes again.
"""

import contextlib
import itertools
import math
import mmap
import operator
from collections.abc import Iterable, Sequence

import numpy as np

from matmill.formats.elements import DTYPES, Array
from matmill.formats.pages import CACHE_ELEMENTS, PAGE, PageLayout
from matmill.layout.axes import ceil_div, round_up
from matmill.llm.decoder import MOST_SEQUENCES
from matmill.llm.files import About

#: The addresses that are reserved, unless two contexts need more. Only pages in use are memory.
_MOST_BYTES = 4 << 30
#: So many finished sequences are kept for later prompts, in the pages of one context.
_MOST_KEPT = 64
#: Free pages keep so much memory, since the system must clear any that it is asked for again.
_SPARE_BYTES = 32 << 20


class Cached:
    """Tokens, of which the first `computed` have their keys and values in `pages`."""

    def __init__(self, tokens: list[int]) -> None:
        self.tokens, self.computed, self.pages = tokens, 0, list[int]()


def common_length(a: Sequence[int], b: Sequence[int]) -> int:
    differences = itertools.compress(itertools.count(), map(operator.ne, a, b))
    return next(differences, min(len(a), len(b)))


class PagedCache:
    """Its methods take the sequences that are running."""

    def __init__(self, about: About, format: str, context: int) -> None:
        element, per_context = CACHE_ELEMENTS[format], ceil_div(context, PAGE)
        page = about.layers, about.groups, PageLayout(element, about.depth, about.value_depth).items
        self._page_bytes = math.prod(page) * element.size
        wanted = min(MOST_SEQUENCES * per_context, _MOST_BYTES // self._page_bytes)
        self.capacity = max(wanted, 2 * per_context)
        try:
            self._memory = mmap.mmap(-1, self.capacity * self._page_bytes, access=mmap.ACCESS_COPY)
        except (OSError, OverflowError):
            raise MemoryError(f"there is no room for a cache of {context} tokens") from None
        self._advise("MADV_HUGEPAGE", 0, len(self._memory))
        self.array: Array = np.ndarray((self.capacity, *page), DTYPES[element], self._memory)
        self._most_kept = per_context
        #: The oldest first.
        self.kept: list[Cached] = []
        #: The pages that are backed by memory.
        self.touched: set[int] = set()

    def reuse(self, sequence: Cached, running: Sequence[Cached]) -> None:
        """Take over the longest start that is computed. The last token is needed for its logits."""
        most, others = len(sequence.tokens) - 1, (*self.kept, *running)
        lengths = [min(common_length(x.tokens, sequence.tokens), x.computed, most) for x in others]
        if (length := max(lengths, default=0)) <= sequence.computed:
            return
        source, whole = others[lengths.index(length)].pages, length // PAGE
        sequence.pages = source[:whole]
        if length % PAGE:
            self.grow(sequence, length, running)
            self.array[sequence.pages[whole]] = self.array[source[whole]]
        sequence.computed = length

    def grow(self, sequence: Cached, length: int, running: Sequence[Cached]) -> None:
        """Give it pages for so many tokens. The running sequences must have room in all."""
        while (missing := ceil_div(length, PAGE) - len(sequence.pages)) > 0:
            held = _pages_of((sequence, *running, *self.kept))
            if len(held) + missing > self.capacity:
                del self.kept[0]
                continue
            fresh = (x for x in range(self.capacity) if x not in held and x not in self.touched)
            new = list(itertools.islice(itertools.chain(self.touched - held, fresh), missing))
            self.touched.update(new)
            sequence.pages += new

    def keep(self, sequence: Cached) -> None:
        """It takes the place of any that it continues."""
        new = Cached(sequence.tokens[: sequence.computed])
        new.computed, new.pages = (
            sequence.computed,
            sequence.pages[: ceil_div(sequence.computed, PAGE)],
        )
        kept = [x for x in self.kept if common_length(x.tokens, new.tokens) < x.computed]
        kept = [*kept, new][-_MOST_KEPT:]
        while len(_pages_of(kept)) > self._most_kept:
            del kept[0]
        self.kept = kept

    def trim(self, running: Sequence[Cached]) -> None:
        """Give the memory of free pages back, but for a few."""
        free = sorted(self.touched - _pages_of((*running, *self.kept)))
        for page in free[_SPARE_BYTES // self._page_bytes :]:
            self.touched.discard(page)
            start, end = (
                round_up(page * self._page_bytes, mmap.PAGESIZE),
                (page + 1) * self._page_bytes,
            )
            self._advise("MADV_DONTNEED", start, end - end % mmap.PAGESIZE - start)

    def _advise(self, advice: str, start: int, length: int) -> None:
        """Not every system takes each."""
        if hasattr(mmap, advice) and length > 0:
            with contextlib.suppress(OSError):
                self._memory.madvise(getattr(mmap, advice), start, length)


def _pages_of(sequences: Iterable[Cached]) -> set[int]:
    return set[int]().union(*(x.pages for x in sequences))
