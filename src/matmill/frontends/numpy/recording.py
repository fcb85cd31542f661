"""What has been recorded of a call so far: closed pieces, and the open subgraph.

The call is a real one. Operations that have a lowering are put off, in the open subgraph, until
something needs their values. If the recording has to be given up, all that is put off is computed,
and the body goes on with real values.
"""

import itertools
import threading
import weakref
from collections.abc import Callable
from typing import Any, Literal, NoReturn, TypeAlias

import numpy as np

from matmill.compiler.buffers import BufferGraph, Node, Tensor
from matmill.compiler.builder import Builder
from matmill.compiler.lowering import aliasing
from matmill.formats.elements import has_element
from matmill.frontends.numpy import tracers
from matmill.frontends.numpy.trace import ARRAYS, Inputs, Piece, Subgraph, Tag
from matmill.frontends.numpy.tracers import Cell, Listener, Tracer
from matmill.ir.graph import Number, Operand, Unsupported, Value
from matmill.program.calls import Report
from matmill.program.drafts import ERRORS
from matmill.program.families import argument_type

#: What a scalar is to a call: an operand that is read at run time, a size, or part of the graph.
Use: TypeAlias = Literal["operand", "size", "constant"]


class _BuffersOfArrays(BufferGraph):
    """A buffer graph that asks the real arrays which inputs overlap."""

    def __init__(self) -> None:
        super().__init__(0)
        self.arrays: dict[Node, Any] = {}

    def may_overlap(self, a: Tensor, b: Tensor) -> bool:
        if a.node is not b.node and a.node in self.arrays and b.node in self.arrays:
            return np.may_share_memory(self.arrays[a.node], self.arrays[b.node])
        return super().may_overlap(a, b)


class OpenSubgraph:
    def __init__(self) -> None:
        self.buffers = _BuffersOfArrays()
        self.ir = Builder(self.buffers)
        #: The inputs that it stores into, and whether the caller's memory is among them.
        self.written: set[Node] = set()
        self.stores_outside = False
        self._nodes = 0
        self._inputs = Inputs([], [], [])
        #: Of those, by their tags: the real objects, and what stands for each use of them.
        self._given: dict[int, Any] = {}
        self._operands: dict[tuple[int, Use], Operand] = {}
        self._outside: set[Node] = set()
        #: What it computes, as long as the body still has it.
        self._cells: weakref.WeakValueDictionary[int, Cell] = weakref.WeakValueDictionary()

    @property
    def is_empty(self) -> bool:
        return not (self._given or self.ir.graph.operations)

    def computes(self, cell: Cell) -> bool:
        return cell.tag in self._cells

    def value_of(self, cell: Cell) -> Operand:
        """What stands for an array, if anything does yet."""
        return cell.operand if self.computes(cell) else self._operands.get((cell.tag, "operand"))

    def operand(self, cell: Cell, use: Use) -> Operand:
        """The IR operand for an array, or for a scalar that is not a constant."""
        if self.computes(cell):
            return cell.operand
        key = cell.tag, "operand" if cell.kind in ARRAYS else use
        if key not in self._operands:
            self._operands[key] = self._input(cell, use)
            self._given[cell.tag] = cell.value
        return self._operands[key]

    def _input(self, cell: Cell, use: Use) -> Operand:
        arrays, numbers, integers = self._inputs
        if cell.kind in ARRAYS:
            if not has_element(cell.value.dtype):
                raise Unsupported
            value = self.ir.input(argument_type(cell.value))
            arrays.append(cell.tag)
            node = self.ir.example.operand(value).node
            if not value.header:
                self.buffers.arrays[node] = cell.value
            if not cell.is_fresh:
                self._outside.add(node)
            return value
        if use == "size":
            integers.append(cell.tag)
            return self.ir.integer(int(cell.value))
        numbers.append(cell.tag)
        return Number(len(numbers) - 1, cell.value)

    def add(self, cell: Cell, operand: Operand) -> None:
        cell.operand, self._cells[cell.tag] = operand, cell

    def newly_written(self) -> dict[int, Any]:
        """The inputs that it has first stored into since it was last asked, by their tags."""
        written = self.buffers.written_inputs(self._nodes) - self.written
        self.written |= written
        self.stores_outside |= not self._outside.isdisjoint(written)
        self._nodes = len(self.buffers.nodes)
        tags = (self._inputs.arrays[node.detail] for node in written)
        return {tag: self._given[tag] for tag in tags}

    def _live_cells(self) -> dict[int, Cell]:
        """`dict` alone would look up keys whose cells the collector may have freed meanwhile."""
        return dict(self._cells.items())

    def closed(self) -> Subgraph:
        graph, results = self.ir.graph, {tag: x.operand for tag, x in self._live_cells().items()}
        graph.may_write = frozenset(node.detail for node in self.written)
        tags, arrays = list(results), [x if type(x) is Value else None for x in results.values()]
        aliases = {tags[place] for place in aliasing(self.ir.example.operand(tuple(arrays)))}
        return Subgraph(graph, self._inputs, results, aliases)

    def arguments(self) -> list[list[Any]]:
        return [[self._given[tag] for tag in tags] for tags in self._inputs]

    def run(self, subgraph: Subgraph) -> None:
        """Give the cells among its outputs their values."""
        cells = self._live_cells()
        for tag, value in zip(subgraph.outputs, subgraph.run(*self.arguments()), strict=True):
            if (cell := cells.get(tag)) and type(cell.operand) is Value:
                cell.is_fresh = self.ir.example.operand(cell.operand).node not in self._outside
                cell.value = value
        for cell in cells.values():
            cell.operand, cell.sources = None, ()


class NotFused(TypeError):
    """A step would run in Python, and `strict` or `explain` forbids that."""

    def __init__(self, reason: str) -> None:
        super().__init__(f"fuse: the function cannot run as one program: {reason}")
        self.reason = reason

    def __reduce__(self) -> tuple[Any, ...]:
        return NotFused, (self.reason,)


class Recording:
    def __init__(self, recorder: Listener, objects: int, strict: bool, may_write: bool) -> None:
        """The first tags are for the call's `objects`. For `explain`, it may not write to them."""
        self.recorder, self.strict, self.may_write = recorder, strict, may_write
        self.open = OpenSubgraph()
        self.pieces: list[Piece] = []
        self.constants: dict[int, Any] = {}
        #: What `explain` shows of the pieces so far.
        self.reports: list[Report] = []
        #: Why it was given up, and what it has raised that no `except` in the body may hide.
        self.obstacle: str | None = None
        self.refusal: Exception | None = None
        #: Whether an operation has raised, which at other sizes it might not.
        self.has_raised = False
        #: How NumPy treated floating-point errors when the call began.
        self.errors = np.geterr()
        self._tags = itertools.count(objects)
        self._snapshots: dict[int, Cell] = {}

    def new(self, kind: type, value: Any, is_static: bool = False) -> Tracer:
        return tracers.tracer_for(Cell(self.recorder, next(self._tags), kind, value, is_static))

    def snapshot(self, x: Any) -> Any:
        """An array that the body has made counts as it is now, since the body may change it."""
        if type(x) not in ARRAYS:
            return x
        cell = self._snapshots.get(id(x))
        if cell is None or not (cell.value is x or _are_equal(cell.value, x)):
            value = read_only(x.copy("K")) if type(x) is np.ndarray else x
            cell = self._snapshots[id(x)] = tracers.cell_of(self.new(type(x), value))
            self.constants[cell.tag] = value
        return tracers.tracer_for(cell)

    def attempt(self, function: Callable[..., Any], /, *arguments: Any, **options: Any) -> Any:
        try:
            return function(*arguments, **options)
        except ERRORS:
            self.has_raised = True
            raise

    def flush(self) -> None:
        """Compute all that is put off."""
        closing, self.open = self.open, OpenSubgraph()
        if not closing.is_empty:
            self.pieces.append(subgraph := closing.closed())
            if not self.may_write:
                self.reports.append(subgraph.report(*closing.arguments()))
            self.run(closing, subgraph)

    def run(self, closing: OpenSubgraph, subgraph: Subgraph) -> None:
        self.open = OpenSubgraph()
        try:
            closing.run(subgraph)
        except Exception as error:
            self.refuse(error)

    def give_up(self, reason: str) -> None:
        if self.strict or not self.may_write:
            self.refuse(NotFused(reason))
        self.obstacle = reason
        tracers.recorders.pop(threading.get_ident(), None)
        self.flush()

    def let_go(self) -> None:
        self.open = OpenSubgraph()

    def refuse(self, error: Exception) -> NoReturn:
        self.refusal = self.refusal or error
        raise self.refusal


def tag_of(x: Any) -> Any:
    """What stands for `x` in an entry."""
    return Tag(tracers.cell_of(x).tag) if tracers.is_tracer(x) else x


def read_only(x: Any) -> Any:
    if type(x) is np.ndarray:
        x = x.view()
        x.flags.writeable = False
    return x


def _are_equal(a: Any, b: Any) -> bool:
    if not type(a) is type(b) is np.ndarray:
        return False
    return (a.shape, a.dtype, a.tobytes()) == (b.shape, b.dtype, b.tobytes())
