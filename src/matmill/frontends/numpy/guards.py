"""The guards of a trace: what it expects of a call's arguments and of the globals it reads."""

import types
from collections.abc import Callable, Hashable, Sequence
from operator import itemgetter
from typing import Any, NamedTuple

from matmill.arguments import as_array, as_output
from matmill.frontends.numpy import containers, trust
from matmill.frontends.numpy.containers import MISSING
from matmill.frontends.numpy.pytrees import Arguments, Options

Getter = Callable[[Any], Sequence[Any]]


class Global(NamedTuple):
    #: A namespace; or else a cell, a function or a descriptor, of which `name` is a slot.
    container: Any
    name: str
    #: Whose namespace it is, if that is a class's. Python gives out only a new view of those.
    owner: type | None = None

    @classmethod
    def in_class(cls, owner: type, name: str) -> "Global":
        return cls(vars(owner), name, owner)

    @property
    def key(self) -> Hashable:
        return id(self.container if self.owner is None else self.owner), self.name

    @property
    def is_slot(self) -> bool:
        return not isinstance(self.container, dict | types.MappingProxyType)

    def read(self) -> Any:
        if self.is_slot:
            return containers.in_slots(self.name).read(self.container)[0]
        return self.container.get(self.name, MISSING)


class Bindings:
    """What a trace expects of the variables, as one Python expression. A loop would cost a call
    several times as much.

    `read()` gives the values of the `live` ones, or None if a `fixed` one is bound to another.
    """

    def __init__(self, fixed: Sequence[tuple[Global, Any]], live: Sequence[Global]) -> None:
        self._fixed = fixed
        objects: dict[str, Any] = {"is_same": _is_same}

        def named(value: Any) -> str:
            objects[name := f"x{len(objects)}"] = value
            return name

        def reading(x: Global) -> str:
            return named(x.container) + (f".{x.name}" if x.is_slot else f"[{named(x.name)}]")

        def test(x: Global, value: Any) -> str:
            if value is MISSING:
                if x.is_slot:
                    return f"{named(x.read)}() is {named(MISSING)}"
                return f"{named(x.name)} not in {named(x.container)}"
            if value is not None and trust.is_frozen(value):
                return f"((y := {reading(x)}) is {named(value)} or is_same(y, {named(value)}))"
            return f"{reading(x)} is {named(value)}"

        tests = " and ".join(test(*pair) for pair in fixed) or "True"
        values = "".join(f"{reading(x)}, " for x in live)
        exec(_SOURCE.format(tests=tests, values=values), objects)
        self.read: Callable[[], tuple[Any, ...] | None] = objects.pop("read")

    def rebound(self) -> set[Hashable]:
        """The keys of the fixed ones that have other values now."""
        return {x.key for x, value in self._fixed if not _is_same(x.read(), value)}


_SOURCE = """
def read():
    try:
        return ({values}) if {tests} else None
    except (KeyError, ValueError):  # A name has been deleted.
        return None
"""


def _is_same(value: Any, known: Any) -> bool:
    """Strict equality: 1 differs from 1.0 and True, and 0.0 from -0.0."""
    if value is known or type(value) is not type(known):
        return value is known
    if type(known) is tuple:
        return len(value) == len(known) and all(map(_is_same, value, known))
    if trust.is_scalar(known):
        return bool(value == known) and (bool(known) or repr(value) == repr(known))
    return type(known) in (str, bytes) and bool(value == known)


def getter(places: Sequence[int]) -> Getter:
    """Gives a sequence, even of one item or none."""
    if len(places) > 1:
        return itemgetter(*places)
    return itemgetter(slice(places[0], places[0] + 1) if places else slice(0))


class Opening(NamedTuple):
    """Reads the container at one place. Its items take the next places."""

    place: int
    kind: type
    read: Getter
    items: int


class Guards:
    """A call's objects are numbered: its keywords' dict, its arguments, its live variables, what
    all those hold, and last an ndarray for each foreign array.
    """

    def __init__(
        self,
        objects: Sequence[Any],
        arity: int,
        bindings: Bindings,
        openings: Sequence[Opening],
        fixed: Sequence[int],
        repeats: dict[int, int],
        distinct: Sequence[int],
        foreign: Sequence[int],
    ) -> None:
        self._arity, self._keywords, self._openings = arity, len(objects[0]), openings
        self.bindings, self._types = bindings, [*map(type, objects)]
        self._fixed = getter(fixed) if fixed else None
        self._fixed_values = getter(fixed)(objects)
        self._repeats, self._distinct, self._foreign = repeats, distinct, foreign
        #: The places of the foreign arrays that the function stores into. Tracing finds them.
        self.stored: set[int] = set()
        self._is_usual = not (repeats or distinct or foreign)
        is_plain = self._is_usual and not (openings or fixed or self._keywords)
        #: Of the arguments and the variables, if they are all that a call without keywords has.
        self.types = self._types[1:] if is_plain else None

    def match(self, arguments: Arguments, options: Options) -> list[Any] | None:
        """The call's objects, if they are as expected."""
        objects = self.find(arguments, options)
        if objects and self._foreign:
            objects += [
                (as_target if x in self.stored else as_array)(objects[x]) for x in self._foreign
            ]
        return objects

    def find(self, arguments: Arguments, options: Options) -> list[Any] | None:
        """`match`, without asking any foreign array for its memory."""
        if len(arguments) != self._arity or len(options) != self._keywords:
            return None
        if (variables := self.bindings.read()) is None:
            return None
        objects = [options, *arguments, *variables]
        for place, kind, read, count in self._openings:
            container = objects[place]
            if type(container) is not kind or len(items := read(container)) != count:
                return None
            objects += items
        if [*map(type, objects)] != self._types:
            return None
        if self._fixed and self._fixed(objects) != self._fixed_values:
            return None
        return objects if self._is_usual or self._has_its_identities(objects) else None

    def _has_its_identities(self, objects: list[Any]) -> bool:
        if any(objects[place] is not objects[first] for place, first in self._repeats.items()):
            return False
        return len({id(objects[place]) for place in self._distinct}) == len(self._distinct)


def as_target(foreign: Any) -> Any:
    return as_output("fuse", foreign, "an array that the function stores into")
