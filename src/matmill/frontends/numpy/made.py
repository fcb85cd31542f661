"""The arrays that a traced body makes for itself.

A *constant* is the same in every call, so work on it is done now, in NumPy. A *deferred* array
follows from sizes or numbers, or is large and plain. Either joins the graph when that is needed:
a deferred one by its recipe, and a constant when something traced is stored into it.
"""

import weakref
from collections.abc import Callable
from typing import Any

import numpy as np

from matmill.formats.elements import has_element
from matmill.frontends.numpy import scalars, trust
from matmill.frontends.numpy.pytrees import Arguments, Options, leaves, mapped
from matmill.frontends.numpy.recording import Recording, Unrecordable
from matmill.frontends.numpy.tracers import UNKNOWN, Cell, Tracer, cell_of, is_tracer, real
from matmill.ir import operators as op


def is_made(cell: Cell) -> bool:
    return cell.is_constant or cell.recipe is not None


class MadeArrays:
    def __init__(self, recording: Recording) -> None:
        self._recording = recording
        self._constants: weakref.WeakValueDictionary[int, Cell] = weakref.WeakValueDictionary()
        #: By their addresses, the owners of memory to which the body has arrays without tracers.
        self._escaped: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()

    def deferred(self, function: Callable[..., Any], arguments: Arguments, options: Options) -> Any:
        given, named = mapped((arguments, options), real)
        if not has_element((value := self._recording.attempt(function, *given, **named)).dtype):
            return self.fold(function, arguments, options)
        x = self._recording.new(np.ndarray, value)
        cell_of(x).recipe = function, mapped(arguments, lambda y: y), dict(options)
        return x

    def fold(self, function: Callable[..., Any], arguments: Arguments, options: Options) -> Any:
        """Make the call now. The trace is tied to all the numbers that go into it."""
        given, named = mapped((arguments, options), self.settled)
        result, inputs = function(*given, **named), leaves((arguments, options))
        if not all(type(x) is np.ndarray or trust.is_frozen(x) for x in leaves(result)):
            for x in filter(is_tracer, inputs):  # An iterator, say, which can write to them.
                self.escape(x)
            return result
        plain = {id(_owner(x)) for x in inputs if type(x) is np.ndarray}
        known = {id(real(x)): x for x in inputs if is_tracer(x)}

        def traced(x: Any) -> Any:
            if type(x) is not np.ndarray or id(_owner(x)) in plain or not has_element(x.dtype):
                if type(x) is np.ndarray:
                    self._escaped[id(_owner(x))] = _owner(x)
                return x
            return (
                known[id(x)] if id(x) in known else self._constant(self._recording.new(type(x), x))
            )

        return mapped(result, traced)

    def settled(self, x: Any) -> Any:
        """The value of a number or a made array, to which the trace is then tied."""
        if not is_tracer(x) or cell_of(x).is_static:
            return scalars.pinned(self._recording, x)
        if recipe := cell_of(x).recipe:
            mapped(recipe[1:], self.settled)
            self._constant(x)
        return real(x)

    def escape(self, x: Tracer) -> None:
        if cell_of(x).is_constant:
            self._escaped[id(_owner(real(x)))] = _owner(real(x))

    def can_promote(self, x: Tracer) -> bool:
        owner = _owner(real(x))
        is_plain = owner.flags.owndata and owner.flags.forc and owner.dtype == real(x).dtype
        others = (y.value.dtype for y in self._sharing(owner))
        return is_plain and id(owner) not in self._escaped and all(y == owner.dtype for y in others)

    def promote(self, x: Tracer) -> None:
        """Give a constant's memory to the graph, with all the views of it that the body has."""
        if not self.can_promote(x):
            raise Unrecordable("it stores into an array to which it also has an untraced view")
        recording, owner = self._recording, _owner(real(x))
        start = scalars.operand(recording, recording.snapshot(owner), "operand")
        ir = recording.open.ir
        whole = ir.add(op.Copy(owner.dtype, "K"), start)
        for cell in self._sharing(owner):
            view, value = cell.value, whole
            if view is not owner:
                offset = (view.ctypes.data - owner.ctypes.data) * bool(view.size)
                value = ir.add(op.StridedView(view.shape, view.strides, offset), whole)
            if not view.flags.writeable:
                value = ir.add(op.Broadcast(), value, view.shape)
            cell.is_constant, cell.value = False, UNKNOWN
            recording.open.add(cell, value)

    def _constant(self, x: Tracer) -> Tracer:
        cell = self._constants[cell_of(x).tag] = cell_of(x)
        cell.is_constant, cell.recipe = True, None
        return x

    def _sharing(self, owner: Any) -> list[Cell]:
        cells = list(self._constants.values())
        return [x for x in cells if x.is_constant and _owner(x.value) is owner]


def _owner(array: Any) -> Any:
    """The array whose memory it lies in. `as_strided` puts another object in between."""
    owner = array
    while (array := getattr(array, "base", None)) is not None:
        owner = array if type(array) is np.ndarray else owner
    return owner
