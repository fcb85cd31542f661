"""Putting stand-ins wherever a call can reach an array or a number, and taking them out again."""

from typing import Any

from matmill.frontends.numpy import holders, trust
from matmill.frontends.numpy.holders import are_identical, slot_names
from matmill.frontends.numpy.reach import Reach
from matmill.frontends.numpy.recorder import Recorder
from matmill.frontends.numpy.stand_ins import Cell, StandIn, cell_of, is_stand_in
from matmill.frontends.numpy.tripwires import tripwire


class Patch:
    """Mutable holders keep their identity, so the body's effects on them are real."""

    def __init__(self, reach: Reach, recorder: Recorder) -> None:
        self._reach = reach
        self._new: dict[int, Any] = {
            x: recorder.stand_in(x, reach.objects[x]) for x in reach.leaves
        }
        wires: dict[int, Any] = {}
        for place, reason in reach.tripwires.items():
            value = reach.objects[place]
            wire = tripwire(Cell(recorder, place, type(value), value, False), reason)
            self._new[place] = wires.setdefault(id(value), wire)
        self._immutable = {id(x.holder): x for x in reach.holdings if not x.access.mutable}
        self._items = [
            x.items if x.first is None else [self.at(x.first + i) for i in range(len(x.items))]
            for x in reach.holdings
        ]
        #: By the address of what the body sees: the place of the object that it stands for.
        self.places = reach.places | {id(new): place for place, new in self._new.items()}

    def at(self, place: int) -> Any:
        """What the body sees there."""
        place = self._reach.repeats.get(place, place)
        value = self._reach.objects[place]
        if place not in self._new and (holding := self._immutable.get(id(value))):
            assert holding.first is not None
            items = [self.at(holding.first + i) for i in range(len(holding.items))]
            self._new[place] = (
                value if are_identical(items, holding.items) else holding.access.write(value, items)
            )
        return self._new.get(place, value)

    def apply(self) -> None:
        for (holder, access, old, _, _), new in zip(self._reach.holdings, self._items, strict=True):
            if access.mutable and not are_identical(old, new):
                access.write(holder, new)

    def change(self) -> str | None:
        """What the body has changed that a trace would not, if anything."""
        for (holder, access, _, _, is_tally), items in zip(
            self._reach.holdings, self._items, strict=True
        ):
            if is_tally:
                if any(not cell_of(x).is_static for x in _stand_ins_in(access.read(holder), set())):
                    return "it keeps an array outside"
            elif access.mutable and not are_identical(access.read(holder), items):
                is_variable = access.holds == "variables" and not slot_names(type(holder))
                return (
                    "it assigns a variable outside"
                    if is_variable
                    else f"it changes a {type(holder).__name__}"
                )
        return None

    def roll_back(self) -> None:
        """Undo the body's changes too."""
        for holder, access, old, _, is_tally in self._reach.holdings:
            if access.mutable and not is_tally and not are_identical(access.read(holder), old):
                access.write(holder, old)

    def lift(self, result: Any) -> Any:
        """Replace each stand-in by its value, in all holders and in `result`."""
        objects = self._reach.objects
        lifter = _Lifter({address: objects[place] for address, place in self.places.items()})
        for holder, access, *_ in self._reach.holdings:
            if access.mutable:
                lifter.refill(holder, access)
        return lifter.real(result)


class _Lifter:
    def __init__(self, known: dict[int, Any]) -> None:
        self._done = known
        self._visited: list[Any] = []  # Kept alive, so that no address is used twice.

    def real(self, value: Any) -> Any:
        if id(value) not in self._done:
            self._visited.append(value)
            self._done[id(value)] = cell_of(value).value if is_stand_in(value) else value
            for access in _inside(value):
                self._done[id(value)] = self.refill(value, access)
        return self._done[id(value)]

    def refill(self, holder: Any, access: holders.Access) -> Any:
        old = access.read(holder)
        new = [self.real(item) for item in old]
        rebuilt = None if are_identical(old, new) else access.write(holder, new)
        return holder if rebuilt is None else rebuilt


def _inside(value: Any) -> list[holders.Access]:
    is_closed = is_stand_in(value) or trust.is_constant(value) or trust.is_scalar(value)
    return [] if is_closed else list(holders.accesses(value))


def _stand_ins_in(items: Any, seen: set[int]) -> list[StandIn]:
    found = []
    for item in items:
        if is_stand_in(item):
            found.append(item)
        elif id(item) not in seen:
            seen.add(id(item))
            for access in _inside(item):
                found += _stand_ins_in(access.read(item), seen)
    return found
