"""`export`: a NumPy function as a `Program`."""

import inspect
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from matmill.arguments import as_array
from matmill.compiler.builder import Builder
from matmill.formats.elements import Array, has_element
from matmill.frontends.exporting.folding import TracedGraph
from matmill.frontends.exporting.variants import ORDINARY, exported
from matmill.frontends.exporting.weights import WeightPool
from matmill.frontends.numpy import trust
from matmill.frontends.numpy.captured import Captured, Changing
from matmill.frontends.numpy.fuse import Fused
from matmill.frontends.numpy.naming import Opaque
from matmill.frontends.numpy.pytrees import is_branch, mapped
from matmill.frontends.numpy.recording import NotFused
from matmill.frontends.numpy.replay import Trace
from matmill.frontends.numpy.trace import Stale, Subgraph, Tag
from matmill.frontends.numpy.tracing import TracedCall
from matmill.ir.graph import Operand, Unsupported, Value, new_value
from matmill.program.interface import Input, Interface, Symbol, Varying, flattened
from matmill.program.program import Program
from matmill.weights.packed import Packed


def export(
    function: Callable[..., Any],
    /,
    *examples: Any,
    dynamic: Mapping[str, Mapping[int, str]] | None = None,
) -> Program:
    """A function as a `Program`, which can be saved, and holds copies of the function's weights.

    Args:
        function: One that `fuse(strict=True)` takes. A step in Python raises TypeError.
        examples: Its arguments. The arrays among them are the program's inputs, with these types
            and shapes. Anything else is constant.
        dynamic: For an input's name, the axes that may vary, each with the name of its size.
    """
    if not callable(function):
        raise TypeError(f"export: {function!r} is not a function")
    arrays = _inputs_of(function, examples)
    interface, sizes = _interface(arrays, dynamic or {})

    def trace(sizes: Sequence[int], fixed: object = None) -> TracedGraph:
        stand_ins = [np.zeros(x.shape(sizes), x.dtype) for x in interface.inputs]
        remaining = iter(stand_ins)
        given = mapped(examples, lambda x: next(remaining) if _is_input(x) else x)
        return _traced(function, given, stand_ins)

    try:
        shapes = [x.shape for x in arrays.values()]
        pool = WeightPool("direct")
        return Program._of(exported(interface, sizes, trace(sizes), trace, pool, shapes))
    except (NotFused, Opaque, Unsupported) as error:
        reason = getattr(error, "reason", str(error))
        raise TypeError(f"export: the function cannot be a program: {reason}") from None


def _is_input(x: Any) -> bool:
    return isinstance(x, np.ndarray) or trust.is_foreign_array(x)


def _inputs_of(function: Callable[..., Any], examples: tuple[Any, ...]) -> dict[str, Array]:
    """By their names. One within a tuple or a dict is named like "state.0"."""
    found: dict[str, Array] = {}

    def visit(name: str, x: Any) -> None:
        if _is_input(x):
            found[name] = as_array(x)
        elif is_branch(x) and type(x) is not slice:
            items = x if isinstance(x, dict) else getattr(x, "__dict__", None)
            for key, item in items.items() if items else enumerate(x):
                visit(f"{name}.{key}", item)

    for name, x in inspect.signature(function).bind(*examples).arguments.items():
        visit(name, x)
    return found


def _interface(
    arrays: Mapping[str, Array], dynamic: Mapping[str, Mapping[int, str]]
) -> tuple[Interface, list[int]]:
    """With the sizes to trace at."""
    for name in dynamic.keys() - arrays.keys():
        raise ValueError(f"export: dynamic names {name!r}, but the inputs are {list(arrays)}")
    sizes: dict[str, int] = {}
    inputs = []
    for name, array in arrays.items():
        if not has_element(array.dtype):
            raise TypeError(f"export: {name} is of {array.dtype}, for which there are no kernels")
        axes: list[int | Varying] = list(array.shape)
        for axis, symbol in dynamic.get(name, {}).items():
            if not (-array.ndim <= operator.index(axis) < array.ndim and _is_name(symbol)):
                raise ValueError(
                    f"export: dynamic has {axis}: {symbol!r} for {name} of shape {array.shape}, "
                    "but takes an axis and a name such as 'batch'"
                )
            if sizes.setdefault(symbol, array.shape[axis]) != array.shape[axis]:
                raise ValueError(
                    f"export: {symbol} is {array.shape[axis]} in {name}, "
                    f"but {sizes[symbol]} elsewhere"
                )
            axes[axis] = Varying(list(sizes).index(symbol))
        inputs.append(Input(name, array.dtype.newbyteorder("="), tuple(axes)))
    interface = Interface(tuple(inputs), tuple(map(Symbol, sizes)))
    return interface, [max(size, ORDINARY) for size in sizes.values()]


def _is_name(x: object) -> bool:
    return type(x) is str and x.isidentifier()


def _traced(function: Callable[..., Any], given: Any, inputs: Sequence[Array]) -> TracedGraph:
    captured = Captured(Fused(function, strict=True), given, {}, Changing((), False), True)
    if captured.obstacle:
        raise NotFused(captured.obstacle)
    call = TracedCall(captured, len(given), strict=True, may_write=False)
    ir = call.recording.open.ir
    try:
        call.run()
    except Stale:
        raise NotFused("it has a step without kernels for these arrays") from None
    if not isinstance(call.outcome, Trace):
        raise NotFused(call.outcome.reason if call.outcome else "it catches an error of its arrays")
    return _Reader(call.outcome, ir, call.outcome.guards.match(given, {}), inputs).traced()


class _Reader:
    """Finds which of a trace's objects are the inputs. All its others are constants."""

    def __init__(self, trace: Trace, ir: Builder, objects: Any, inputs: Sequence[Array]) -> None:
        self._trace, self._ir = trace, ir
        self._objects = trace.before_subgraphs(objects)
        self._inputs: dict[int, Any] = {id(x): new_value(x.dtype, x.shape) for x in inputs}
        self._held: dict[int, Any] = {}
        self._results: Mapping[int, Operand] = {}

    def traced(self) -> TracedGraph:
        subgraphs, numbers = [x for x in self._trace.pieces if isinstance(x, Subgraph)], []
        if subgraphs[1:] or any(x.whole is not self._ir.graph for x in subgraphs):
            raise NotFused("it needs a size that depends on the values of an array")
        for subgraph in subgraphs:
            self._results = subgraph.results
            numbers = [self._objects[tag] for tag in subgraph.inputs.numbers]
            for tag, value in zip(subgraph.inputs.arrays, self._ir.graph.inputs, strict=True):
                assert value
                if id(x := self._objects[tag]) in self._inputs:
                    self._inputs[id(x)] = value
                else:
                    self._held[value.number] = x
        nesting, leaves = flattened(self._trace.result, _is_result)
        outputs = {name: self._output(name, x) for name, x in leaves.items()}
        inputs = list(self._inputs.values())
        return TracedGraph(self._ir, inputs, self._held, outputs, nesting, numbers)

    def _output(self, name: str, x: Any) -> Operand:
        if type(x) is Tag:
            x = self._results[x.number] if x.number in self._results else self._objects[x.number]
        if type(x) is Packed or (type(x) is Value and x.header):
            raise NotFused(f"its {name} is a Packed")
        if not _is_input(x):
            return x
        if id(x) in self._inputs:
            return self._inputs[id(x)]
        array = as_array(x)
        value = new_value(array.dtype, array.shape)
        self._held[value.number] = array
        return value


def _is_result(x: Any) -> bool:
    return type(x) in (Tag, np.ndarray, bool) or trust.is_scalar(x)
