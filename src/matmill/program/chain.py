"""The stages of a program, and the ways through them.

Most programs have one stage. A size or a branch that depends on values ends a stage: the next one
is planned for what that has computed. A call keeps its arrays in *slots*: first the inputs, and
then the outputs of each stage that it has run.
"""

import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from matmill.formats.elements import Array
from matmill.layout.sizes import LARGEST_OFFSET

#: In the place of a slot: a random number and that of the call, as two int64.
SEEDS = -1


class ReadSize(NamedTuple):
    """An element of an array, which a stage takes as the length of an array of shape (n, 0)."""

    slot: int
    place: int
    #: Its magnitude is the length, so another sign needs another stage.
    sign: int


class Pin(NamedTuple):
    """An element that a stage takes for a constant."""

    slot: int
    place: int
    #: The `repr` of its Python number, which also tells NaN and the two zeros.
    text: str


Source: TypeAlias = int | ReadSize


class Link(NamedTuple):
    """A stage, with its place in a chain."""

    #: The link that it follows, or None. Of several that follow one, any that holds may run.
    after: int | None
    sources: tuple[Source, ...]
    pins: tuple[Pin, ...]
    #: If so, its outputs are the call's.
    is_last: bool
    #: A `Stage`, or what a front end runs in the place of one.
    stage: Any

    def arguments(self, slots: Sequence[Any], seeds: Callable[[], Array]) -> list[Any] | None:
        """None if it is for other values."""
        for slot, place, text in self.pins:
            if repr(slots[slot].item(place)) != text:
                return None
        given = []
        for x in self.sources:
            if isinstance(x, int):
                given.append(seeds() if x == SEEDS else slots[x])
            elif 0 <= (size := x.sign * int(slots[x.slot].item(x.place))) <= LARGEST_OFFSET:
                given.append(np.empty((size, 0), np.uint8))
            else:
                return None
        return given


class Seeds:
    """Those of one call, which all its stages share. They are drawn when first asked for."""

    __slots__ = ("_array", "_call")

    def __init__(self, call: int) -> None:
        self._call = call
        self._array: Array | None = None

    def __call__(self) -> Array:
        if self._array is None:
            self._array = np.array(
                [int.from_bytes(os.urandom(8), signed=True), self._call], np.int64
            )
        return self._array


class Chain:
    """It never changes, so threads may share it."""

    def __init__(self, links: Sequence[Link] = ()) -> None:
        self.links = tuple(links)
        self._following: dict[int | None, list[int]] = {x: [] for x in (None, *range(len(links)))}
        for number, link in enumerate(links):
            self._following[link.after].append(number)

    def run(
        self, given: Sequence[Any], seeds: Seeds, tried: list[tuple[Link, Any]] | None = None
    ) -> list[Array] | None:
        """The outputs, or None if no way holds to the end.

        `tried` gets each link whose pins have held, with its arguments.
        """
        slots = list(given)
        choices = [(x, len(slots)) for x in reversed(self._following[None])]
        while choices:
            number, filled = choices.pop()
            link = self.links[number]
            del slots[filled:]
            if (arguments := link.arguments(slots, seeds)) is None:
                continue
            if tried is not None:
                tried.append((link, arguments))
            if (made := link.stage.run(arguments)) is not None:
                if link.is_last:
                    return made  # type: ignore[no-any-return]
                slots += made
                choices += [(x, len(slots)) for x in reversed(self._following[number])]
        return None

    def with_way(self, way: Sequence[Link]) -> "Chain":
        """With links that follow one another from the start. Those that it has are shared."""
        links, after = list(self.links), None
        for link in way:
            new = link._replace(after=after)
            known = (x for x in self._following.get(after, ()) if _are_alike(links[x], new))
            if (after := next(known, len(links))) == len(links):
                links.append(new)
        return Chain(links)

    def refusal(self, given: Sequence[Any], seeds: Seeds) -> str:
        """Why `run` gives None, if a stage can tell."""
        tried: list[tuple[Link, Any]] = []
        self.run(given, seeds, tried)
        return next(filter(None, (link.stage.refusal(x) for link, x in tried)), "")

    def reports(self, given: Sequence[Any], seeds: Seeds) -> list[Any] | None:
        """For `explain`. If a stage depends on the results of another, they are run."""
        tried = [(x, x.arguments(given, seeds)) for x in self.links[:1]]
        if self.links[1:]:
            tried.clear()
            if self.run(given, seeds, tried) is None:
                return None
        reports = (link.stage.report(x) for link, x in tried if x is not None)
        return list(filter(None, reports)) or None

    def prepare(self, bounds: Mapping[str, int], in_logs: bool) -> int:
        """It gives the number of plans."""
        stages = [x.stage for x in self.links]
        names = list(dict.fromkeys(x.name for stage in stages for x in stage.interface.symbols))
        for name in bounds.keys() - names:
            raise ValueError(f"prepare: the program has no size {name!r}, but has {names}")
        return sum(stage.prepare(bounds, in_logs) for stage in stages)


def _are_alike(a: Link, b: Link) -> bool:
    return a[:-1] == b[:-1] and a.stage.digest == b.stage.digest
