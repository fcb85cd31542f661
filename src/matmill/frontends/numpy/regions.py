"""Traces the functions of a native loop, once each.

That stands for all turns only if they change nothing but arrays. So the Python objects that they
can reach are compared afterwards. If one has changed, all are put back, and the loop is Python's.
"""

import types
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from matmill.frontends.numpy import containers, graph_breaks, scalars, trust
from matmill.frontends.numpy.copies import Watched
from matmill.frontends.numpy.creating import as_value
from matmill.frontends.numpy.lowerings import Lowering
from matmill.frontends.numpy.naming import is_code
from matmill.frontends.numpy.pytrees import leaves, mapped
from matmill.frontends.numpy.recorder import Recorder
from matmill.frontends.numpy.recording import Abandoned, NotFused, Unrecordable, located
from matmill.frontends.numpy.tracers import cell_of, current_recorder, is_tracer, real
from matmill.ir.graph import Region, Value
from matmill.weights.packed import Packed
from matmill.weights.packed_conv import PackedConv


class Regions:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder

    def of(self, function: Callable[..., Sequence[Any]], like: Sequence[Value]) -> Region:
        """What `function` does to tracers with these types and shapes."""
        recorder, recording = self._recorder, self._recorder.recording
        ir, first_tag = recording.open.ir, recording.next_tag()

        def value_of(x: Any) -> Value:
            recorder.build(x)
            return as_value(ir, scalars.operand(recording, recording.snapshot(x), "operand"))

        def body(*parameters: Value) -> list[Value]:
            tracers = [recorder.promised(x.as_returned()) for x in parameters]
            return list(map(value_of, function(*tracers)))

        region = ir.region(body, *like)
        recording.open.forget(first_tag)
        return region


def natively(name: str, functions: list[Any], build: Callable[..., Any], *arrays: Any) -> Any:
    """What `build(regions, ir, *arrays)` gives, or NotImplemented if the loop is left to Python."""
    recorder: Any = current_recorder()
    if recorder is None or recorder.recording.is_sealed:
        return NotImplemented

    def lower(ir: Any, *operands: Any) -> Any:
        values = mapped(operands, lambda x: None if x is None else as_value(ir, x))
        return build(Regions(recorder), ir, *values)

    recording = recorder.recording
    try:
        state = _State(recorder, functions)
        for x in leaves(arrays):
            recorder.build(x)
        with recording.trial(), state.unchanged():
            return recorder.put_off(Lowering(lower, None, nests=True), arrays, {})
    except (Abandoned, Unrecordable) as failure:
        (reason,), error = failure.args, failure.__cause__
    if reason:  # Else it has met an error, which Python's loop will raise if it is a real one.
        recording.end_any_trial(reason)
        if recording.strict:
            recording.refuse(NotFused(f"{name} cannot be a native loop: {located(reason)}"))
    graph_breaks.note(recording, located(f"{name}, turn by turn: {reason or error}"))
    return NotImplemented


class _State:
    """All that some functions can change. The made arrays among that join the graph now."""

    def __init__(self, recorder: Recorder, functions: list[Any]) -> None:
        self._recorder, self._watched = recorder, list(recorder.copies.watched)
        self._arrays: list[Any] = []
        if any(recorder.copies.changes()):
            raise Unrecordable("the function has changed something outside")
        seen, pending = set(recorder.copies.originals), list(functions)
        held = []
        while pending:
            if id(value := pending.pop()) not in seen:
                seen.add(id(value))
                held.append(value)
                pending += self._visit(value)

    def _visit(self, value: Any) -> list[Any]:
        kind = type(value)
        if is_tracer(value):
            self._recorder.build(value)
            if cell_of(value).is_constant and self._recorder.made.can_promote(value):
                self._recorder.made.promote(value)
            return [real(value)] if cell_of(value).is_constant else []
        if kind is np.ndarray:
            self._arrays += [value] * value.flags.writeable
            return []
        if kind is types.FunctionType:
            accesses = [containers.DEFAULTS, containers.ATTRIBUTES]
            is_library = trust.is_library(trust.module_of(value))
            return [] if is_library else [*(value.__closure__ or ()), *self._watch(value, accesses)]
        if kind is types.CellType:
            return self._watch(value, [containers.CELL])
        is_local_class = isinstance(value, type) and not self._recorder.copies.knows(value)
        if (
            trust.is_frozen(value)
            or kind in (Packed, PackedConv)
            or (is_code(value) and not is_local_class)
        ):
            return []
        if is_local_class or (kind not in containers.CONTAINERS and trust.hides_state(kind)):
            raise Unrecordable(f"it may change a {kind.__name__}")
        return [kind, *self._watch(value, list(containers.accesses(value)))]

    def _watch(self, value: Any, accesses: list[containers.Access]) -> list[Any]:
        watched = [Watched(value, value, access, access.read(value)) for access in accesses]
        self._watched += [x for x in watched if x.access.change]
        return [item for x in watched for item in x.items]

    @contextmanager
    def unchanged(self) -> Iterator[None]:
        for array in self._arrays:
            array.flags.writeable = False
        try:
            yield
        finally:
            for array in sorted(self._arrays, key=lambda x: x.base is not None):
                array.flags.writeable = True
            changed = [x for x in self._watched if x.has_changed]
            for _, container, access, items in changed:
                assert access.change
                access.change(container, access.read(container), items)
        if changed:
            self._recorder.recording.end_any_trial("it changes a variable or an object outside")
