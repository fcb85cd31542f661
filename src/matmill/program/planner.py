"""Checks and compiles the graphs of a `Program`, of which nothing is taken on trust."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from matmill.compiler.bounds import check_bounds
from matmill.compiler.buffers import WRITES, ArrayType, BufferGraph, Node, Tensor, current, owner_of
from matmill.compiler.fusion import needed_nodes
from matmill.compiler.jobs.actions import this_machine
from matmill.compiler.lowering import OtherSizes, lower
from matmill.compiler.ops import stores
from matmill.compiler.ops.elementwise import as_tensor
from matmill.compiler.pipeline import Lowered
from matmill.cpu.runtime.code import FIRST_ARGUMENT, LITERALS_OFFSET, Code, Step, assemble
from matmill.cpu.runtime.patches import formulas_for
from matmill.formats.elements import DType
from matmill.ir import formulas
from matmill.ir.errors import BadIndex
from matmill.ir.graph import Formula, Graph, Number, Unsupported
from matmill.ir.promotion import value_of
from matmill.ir.stored import reader
from matmill.jit.compiler import kernel_keys
from matmill.jit.records import WORD, pack_words
from matmill.layout.axes import MOST_AXES, Shape, dense_strides
from matmill.layout.sizes import Dim, Scope, bounds_of, range_of, symbols_in, typical
from matmill.program import collector
from matmill.program.calls import Report, report
from matmill.program.drafts import ERRORS, Request
from matmill.program.files import LONGEST_AXIS, Contents
from matmill.program.plans import Plan
from matmill.program.results import Exports
from matmill.program.spares import WORTH_KEEPING
from matmill.weights.packed import Packed

#: Lowering so many takes some seconds. A model of 100 layers has a twentieth.
MOST_NODES = 300_000
_MOST_LITERAL_BYTES = 32 << 20


class _CheckedBuffers(BufferGraph):
    """Refuses what no front end makes, and what `check_bounds` counts on not meeting."""

    def __init__(self, arity: int, state: int | None) -> None:
        super().__init__(arity)
        self.state = state

    def add(self, operation: str, inputs: tuple[Tensor, ...], *rest: Any, **named: Any) -> Tensor:
        result = super().add(operation, inputs, *rest, **named)
        for x in (result, *inputs):
            _check_shape(x.shape)
        if operation in WRITES:
            written = owner_of(result.node.inputs[0].node)
            is_state = written.operation == "input" and written.detail == self.state
            if (written.is_given and not is_state) or written.operation in ("check", "jump"):
                raise ValueError("it stores into an input, a weight or checked indices")
        if len(self.nodes) > MOST_NODES or len(self.literals) > _MOST_LITERAL_BYTES:
            raise ValueError(f"it takes more than {MOST_NODES} steps, or too many constants")
        return result


def _check_shape(shape: Shape) -> None:
    if len(shape) > MOST_AXES or any(length < 0 for length in shape):
        raise ValueError(f"an array has the shape {shape}")
    if math.prod(max(bounds_of(length)[1], 1) for length in shape) > LONGEST_AXIS:
        raise OverflowError("an array has more elements than any memory")


class Planner:
    def __init__(self, contents: Contents) -> None:
        self._contents, self._graphs = contents, dict[int, Graph]()
        self._weights = [_weight_type(x) for x in contents.weights]

    @collector.paused()
    def check(self) -> None:
        """Lower each graph at the sizes that it comes with. It raises whatever that does."""
        for number, variant in enumerate(self._contents.variants):
            buffers, outputs = self.lowered(number, variant.sizes)
            check_bounds(needed_nodes(buffers, [x.node for x in outputs]), outputs)

    def lowered(self, number: int, sizes: Sequence[int]) -> tuple[BufferGraph, list[Tensor]]:
        """A variant at some values of the symbols. Each output is a dense node of its own."""
        interface, graph = self._contents.interface, self._graph(number)
        shapes = [x.shape(sizes) for x in interface.inputs]
        types: list[Any] = [
            _dense(y, x.dtype) for x, y in zip(interface.inputs, shapes, strict=True)
        ]
        if interface.state is not None:
            types[interface.state] = types[interface.state]._replace(writeable=True)
        buffers = _CheckedBuffers(len(graph.inputs), interface.state)
        environment, outputs = lower(graph, buffers, types + self._weights, ()), {}
        for x in environment.operand(graph.outputs):
            x = current(x) if type(x) is Tensor else as_tensor(buffers, x, _dtype_of(x))
            _check_shape(x.shape)
            x = stores.copy(buffers, x) if x.node in outputs or not _is_all_its_node(x) else x
            outputs[x.node] = x
        found = [(x.dtype, x.ndim) for x in outputs.values()]
        if interface.outputs and found != [(x.dtype, len(x.shape)) for x in interface.outputs]:
            raise ValueError("its outputs are not those that it declares")
        return buffers, list(outputs.values())

    def first_lowered(self, sizes: Sequence[int]) -> tuple[int, BufferGraph, list[Tensor]]:
        """The first variant that holds, with its number. Else it raises what one of them did."""
        errors = []
        for number in range(len(self._contents.variants)):
            try:
                return number, *self.lowered(number, sizes)
            except (Unsupported, *ERRORS) as error:
                errors.append(error)
        raise next((x for x in errors if type(x) is not OtherSizes), errors[0])

    def holds(self, sizes: Sequence[int]) -> bool:
        try:
            self.first_lowered(sizes)
        except (Unsupported, *ERRORS):
            return False
        return True

    @collector.paused()
    def plan(self, sizes: Sequence[int]) -> Plan:
        """For the ranges of these sizes if that can be done, and else for them alone."""
        scope = Scope()
        try:
            symbols = self._symbols(scope, sizes)
            ranges = dict(scope.guards)
            try:
                return self._plan(scope, symbols, ranges)
            except OtherSizes:
                return self._refusal(scope, symbols, ranges, "")
            except Exception:  # Exact sizes will either do, or tell the cause.
                pass
        finally:
            scope.close()
        try:
            return self._plan(Scope(), sizes, None)
        except Unsupported:
            return self._refusal(Scope(), sizes, None, "")
        except MemoryError:
            raise
        except Exception as error:  # A graph that is sound at its example may be anything here.
            return self._refusal(Scope(), sizes, None, str(error) or repr(error))

    def report(self, sizes: Sequence[int], arrays: Sequence[Any]) -> Report:
        graph = self._graph(self.first_lowered(sizes)[0])
        return report(Request(graph, (), [*arrays, *self._contents.weights]))

    def _graph(self, number: int) -> Graph:
        if number not in self._graphs:
            interface, variants, _, filters = self._contents
            types: list[Any] = [(x.dtype, len(x.axes)) for x in interface.inputs]
            packings = {len(types) + first: (shape, how) for first, shape, how in filters}
            types += [(x.dtype, len(x.shape)) if type(x) is ArrayType else x for x in self._weights]
            self._graphs[number] = reader.read(variants[number].text, types, packings)
        return self._graphs[number]

    def _symbols(self, scope: Scope, sizes: Sequence[int]) -> list[int]:
        """A call's words are the values of the symbols, and then the lengths of all its inputs."""
        symbols: list[int] = []
        for place, (size, x) in enumerate(
            zip(sizes, self._contents.interface.symbols, strict=True)
        ):
            low, high = range_of(size)
            low, high = max(low, x.least), high if x.most is None else min(high, x.most)
            symbols.append(scope.symbol(place, size, (low, high)) if low < high else size)
        return symbols

    def _expected(self, sizes: Sequence[int]) -> dict[int, int]:
        lengths = (length for x in self._contents.interface.inputs for length in x.shape(sizes))
        return dict(enumerate((*sizes, *lengths)))

    def _refusal(self, scope: Scope, sizes: Sequence[int], ranges: Any, reason: str) -> Plan:
        guards = formulas_for(scope, self._expected(sizes), Code(b"", (), []), 0)
        guarded = _guarded(scope, ranges, len(sizes))
        return Plan(guards, len(guards), [], [], "", [], [], None, guarded, reason)

    def _plan(self, scope: Scope, sizes: Sequence[int], ranges: Any) -> Plan:
        _, buffers, outputs = self.first_lowered(sizes)
        lowered = Lowered(buffers, outputs, this_machine())
        steps, arena_bytes = lowered.steps()
        exports = Exports(buffers.sizes)
        arrays = [(_allocator(x.node, lowered), x.shape, x.dtype.name) for x in outputs]
        allocations = [
            (how, (place := exports.add(shape)).start, place.stop, name)
            for how, shape, name in arrays
        ]
        arena = exports.add([arena_bytes]).start if arena_bytes else None
        numbers = [(_as_data(formula, exports), dtype.name) for formula, dtype in buffers.numbers]

        places = self._argument_places(lowered.arena_argument)
        steps = [_self_contained(step, places) for step in steps]
        literals = bytes(buffers.literals)
        code = assemble(steps, literals + pack_words(exports.sizes), places[-1])
        patches = formulas_for(scope, self._expected(sizes), code, len(literals))
        image, first = patches + code.content, len(patches) + LITERALS_OFFSET
        words = np.frombuffer(image, np.int64).copy()
        words[first // WORD :][: len(literals) // WORD] = 0  # These might look like addresses.
        callbacks = {id(x): (x.message, x.error.__name__) for x in code.held if type(x) is BadIndex}
        kernels, errors = (list(_places_of(x, words)) for x in (kernel_keys(), callbacks))
        layout = f"={LITERALS_OFFSET + len(literals)}x{len(exports.sizes)}q"
        guarded = _guarded(scope, ranges, len(sizes))
        return Plan(
            image, len(patches), kernels, errors, layout, numbers, allocations, arena, guarded
        )

    def _argument_places(self, arena: int) -> list[int]:
        """What the executor's arguments become, when one table stands for all the weights."""
        inputs, weights = len(self._contents.interface.inputs), len(self._weights)
        first, after = FIRST_ARGUMENT + 1, arena + 1 - (FIRST_ARGUMENT + inputs + weights)
        own = range(first, first + inputs + after)
        return [*range(FIRST_ARGUMENT), *own[:inputs], *(~i for i in range(weights)), *own[inputs:]]


def _dense(shape: Shape, dtype: DType) -> ArrayType:
    _check_shape(shape)
    return ArrayType(shape, dense_strides(shape, dtype.itemsize), dtype, False)


def _weight_type(x: Any) -> Any:
    return x._header if type(x) is Packed else None if x is None else _dense(x.shape, x.dtype)


def _dtype_of(number: Any) -> DType:
    return np.asarray(value_of(number)).dtype


def _is_all_its_node(x: Tensor) -> bool:
    node = x.node
    if node.is_given or node.operation == "pick" or not (type(x.offset) is int and x.offset == 0):
        return False
    return x.size * x.dtype.itemsize == node.nbytes and stores.is_dense(x)


def _allocator(result: Node, lowered: Lowered) -> str:
    if result in lowered.zeroed:
        return "zeros"
    return "lent" if typical(result.nbytes) >= WORTH_KEEPING else "empty"


def _self_contained(step: Step, places: Sequence[int]) -> Step:
    bindings = list(step.bindings)
    bindings[::2] = [places[argument] for argument in bindings[::2]]
    moves = [(number, stride, places[x], offset) for number, stride, x, offset in step.moves]
    job = step.job._replace(is_symbolic=True)  # The code then has its own copy.
    return step._replace(job=job, bindings=bindings, moves=moves)


def _places_of(names: Mapping[int, Any], words: Any) -> Iterator[tuple[Any, list[int]]]:
    """For each address that some words are: its name, and the places of those."""
    for address in np.intersect1d(words, np.array(list(names), np.int64)).tolist():
        yield names[address], np.flatnonzero(words == address).tolist()


def _guarded(scope: Scope, ranges: Mapping[Dim, Any] | None, count: int) -> list[int]:
    if ranges is None:
        return list(range(count))
    narrowed = (x for x, bounds in scope.guards.items() if ranges.get(x) != bounds)
    return sorted({symbol.operands[0] for x in narrowed for symbol in symbols_in(x)})


def _as_data(x: Any, exports: Exports) -> Any:
    """A number's formula, in the form that a `Plan` has."""
    match x:
        case Number(formula, _):
            return _as_data(formula, exports)
        case Formula(function, operands):
            return formulas.NAMES[function], *(_as_data(y, exports) for y in operands)
        case Dim():
            return None, exports.add([x]).start
        case np.generic():
            return formulas.NAMES[x.dtype.type], x.item()
    return x
