"""A trace, and how it is played: segments, and steps in Python between them. It knows no sizes."""

import time
from collections.abc import Sequence
from typing import Any

import numpy as np

from matmill.api.prepared import Report
from matmill.frontends.numpy.entries import Entry, Slot, Stale, filled, slots_in
from matmill.frontends.numpy.pattern import Pattern, getter
from matmill.frontends.numpy.segments import Segment
from matmill.frontends.numpy.trees import leaves, mapped

Stage = Entry | Segment


class Trace:
    """A call's values are its pattern's objects, the constants, and then what each stage gives."""

    def __init__(
        self,
        pattern: Pattern,
        objects: int,
        constants: dict[int, Any],
        stages: Sequence[Stage],
        result: Any,
    ) -> None:
        """The slots of the objects are their places. `result` is a template."""
        self.pattern, self._constants = pattern, list(constants.values())
        wanted, dying = set(slots_in(result)), []
        self.stages: list[Stage] = []
        for stage in reversed(stages):
            if isinstance(stage, Segment):
                stage = stage.giving([slot for slot in stage.outputs if slot in wanted])
            inputs = stage.recorded.inputs if isinstance(stage, Segment) else slots_in(stage[1:3])
            dying.append(
                [
                    slot
                    for slot in inputs
                    if slot not in wanted and slot >= objects and slot not in constants
                ]
            )
            wanted.update(inputs)
            self.stages.append(stage)
        self.stages.reverse()

        places = {slot: place for place, slot in enumerate((*range(objects), *constants))}
        self._plays: list[tuple[Any, Any, Any, list[int]]] = []

        def placed(template: Any) -> Any:
            return mapped(template, lambda x: Slot(places[x.number]) if type(x) is Slot else x)

        for stage, slots in zip(self.stages, reversed(dying), strict=True):
            freed = [places[slot] for slot in slots]
            if isinstance(stage, Segment):
                arrays, scalars = (
                    getter([places[slot] for slot in x]) for x in (stage.arrays, stage.scalars)
                )
                self._plays.append((stage, arrays, scalars, freed))
            else:
                self._plays.append((stage, placed(stage.arguments), placed(stage.options), freed))
            for slot in stage.outputs if isinstance(stage, Segment) else stage.slots:
                places[slot] = len(places)
        self._result = placed(result)

    def play(self, values: list[Any]) -> Any:
        values += self._constants
        for stage, first, second, freed in self._plays:
            if type(stage) is Segment:
                values += stage.run(first(values), second(values))
            else:
                values += _call(stage, filled(first, values), second and filled(second, values))
            for place in freed:
                values[place] = None
        result = self._result
        return (
            values[result.number]
            if type(result) is Slot
            else mapped(result, lambda x: _returned(x, values))
        )

    def reports(self, values: list[Any]) -> list[Report]:
        """Only what steps in Python need is run. No store into an argument comes before those."""
        values += self._constants
        reports = []
        for number, (stage, first, second, _) in enumerate(self._plays, start=1):
            if type(stage) is Segment:
                reports.append(stage.report(first(values), second(values)))
                if number < len(self._plays):
                    values += stage.run(first(values), second(values))
            else:
                arguments, options = filled(first, values), filled(second, values)
                values += _call(stage, arguments, options)
                reports += [python_report(stage, arguments, options)] * bool(stage.name)
        return reports


def python_report(entry: Entry, arguments: tuple[Any, ...], options: dict[str, Any]) -> Report:
    def measure() -> list[float]:
        start = time.perf_counter()
        entry.function(*arguments, **options)
        return [time.perf_counter() - start]

    return Report([f"{entry.name}, unfused"], measure)


def _call(entry: Entry, arguments: tuple[Any, ...], options: dict[str, Any]) -> list[Any]:
    try:
        result = entry.function(*arguments, **options)
    except Exception:  # Tracing again will raise it where the body can catch it.
        raise Stale from None
    if entry.judge(result) != entry.expected:
        raise Stale
    return leaves(result) if entry.slots else []


def _returned(leaf: Any, values: list[Any]) -> Any:
    """An array that the body made is the caller's to change."""
    return (
        values[leaf.number]
        if type(leaf) is Slot
        else leaf.copy("K")
        if type(leaf) is np.ndarray
        else leaf
    )
