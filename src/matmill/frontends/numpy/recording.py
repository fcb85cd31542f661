"""What has been recorded of a call so far: closed pieces, and the open subgraph.

The call is a real one. Operations that have a lowering are put off, in the open subgraph, until
something needs their values. If the recording has to be given up, all that is put off is computed,
and the body goes on with real values.
"""

import itertools
import sys
import threading
import weakref
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from typing import Any, Literal, NoReturn, TypeAlias

import numpy as np

from matmill.compiler.buffers import BufferGraph, Node, Tensor, owner_of
from matmill.compiler.builder import Builder
from matmill.compiler.lowering import aliasing
from matmill.formats.elements import has_element
from matmill.frontends.numpy import tracers
from matmill.frontends.numpy.costs import Costs
from matmill.frontends.numpy.trace import ARRAYS, Inputs, Piece, Subgraph, Tag
from matmill.frontends.numpy.tracers import Cell, Listener, Tracer
from matmill.ir.graph import Number, Operand, Unsupported, Value
from matmill.layout.overlap import twin
from matmill.program.calls import Report
from matmill.program.drafts import ERRORS
from matmill.program.families import argument_type

#: What a scalar is to a call: an operand that is read at run time, a size, or part of the graph.
Use: TypeAlias = Literal["operand", "size", "constant"]
#: A trace keeps the arrays that the body has computed from nothing but constants.
_MOST_CONSTANT_BYTES = 256 << 20
#: After so many programs in one call it is clear whether they pay.
_FEW_PROGRAMS = 16
TOO_SMALL = "the pieces between its steps in Python are too small to pay"
_OWN = ("matmill", "numpy", "scipy", "contextlib", "copy")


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

    def forget(self, first_tag: int) -> None:
        """Drop what it computes from that tag on."""
        for tag in [tag for tag in self._live_cells() if tag >= first_tag]:
            self._cells.pop(tag, None)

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
        return Subgraph(graph, self._inputs, results, aliases, self.stores_outside)

    def spare_the_arguments(self) -> None:
        """Make it store into copies of the caller's arrays."""
        for node in self.written & self._outside:
            tag = self._inputs.arrays[node.detail]
            self._given[tag] = twin(self._given[tag])

    def arguments(self) -> list[list[Any]]:
        return [[self._given[tag] for tag in tags] for tags in self._inputs]

    def run(self, subgraph: Subgraph) -> None:
        """Give the cells among its outputs their values."""
        cells = self._live_cells()
        for tag, value in zip(subgraph.outputs, subgraph.run(*self.arguments()), strict=True):
            if (cell := cells.get(tag)) and type(cell.operand) is Value:
                cell.is_fresh = (
                    owner_of(self.ir.example.operand(cell.operand).node) not in self._outside
                )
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


class Unrecordable(Exception):
    """The call cannot be part of a trace."""


class Abandoned(BaseException):
    """Ends a trial. It passes the `except` clauses of the code that is being tried."""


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
        self._snapshots: dict[Hashable, Cell] = {}
        self._snapshot_bytes = 0
        #: Whether a closed subgraph has stored into the caller's memory. Nothing may then go stale.
        self.is_sealed = False
        #: For each trial that is under way, why it has failed, if it has.
        self._trials: list[str | None] = []
        self.costs = Costs()
        #: The results of work on numbers, by what was done.
        self.known_numbers: dict[Hashable, Any] = {}
        #: How many trues some masks have, by their tags.
        self.counts: dict[int, Any] = {}

    def new(self, kind: type, value: Any, is_static: bool = False) -> Tracer:
        return tracers.tracer_for(Cell(self.recorder, next(self._tags), kind, value, is_static))

    def snapshot(self, x: Any) -> Any:
        """An array that the body has made counts as it is now, since the body may change it."""
        x = tracers.real(x) if tracers.is_tracer(x) and tracers.cell_of(x).is_constant else x
        if type(x) not in ARRAYS:
            return x
        is_plain = type(x) is np.ndarray
        key = (x.shape, x.dtype, _order_of(x), hash(x.tobytes())) if is_plain else id(x)
        cell = self._snapshots.get(key)
        if cell is None or not (cell.value is x or _are_equal(cell.value, x)):
            self._snapshot_bytes += x.nbytes * is_plain
            if self._snapshot_bytes > _MOST_CONSTANT_BYTES and not self.strict:
                raise Unrecordable("its constant arrays would take too much memory")
            value = read_only(x.copy("K")) if is_plain else x
            cell = self._snapshots[key] = tracers.cell_of(self.new(type(x), value))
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
        self.end_any_trial("it needs the values of an array")
        closing, self.open = self.open, OpenSubgraph()
        self.is_sealed |= closing.stores_outside
        if not closing.is_empty:
            self.pieces.append(subgraph := self.close(closing))
            if not self.may_write:
                self.reports.append(subgraph.report(*closing.arguments()))
                closing.spare_the_arguments()
            self.run(closing, subgraph)

    def close(self, closing: OpenSubgraph) -> Subgraph:
        subgraph = closing.closed()
        self.costs.add_program(len(subgraph.inputs.arrays) + len(subgraph.inputs.numbers))
        return subgraph

    def pause(self, why: str) -> None:
        """Compute all that is put off, for a step after which the trace may yet prove stale."""
        if self.open.stores_outside or self.is_sealed:  # That could not be taken back.
            raise Unrecordable(f"{why}, after a store into an argument")
        self.flush()
        if self.costs.programs >= _FEW_PROGRAMS and not (self.strict or self.costs.pays):
            raise Unrecordable(TOO_SMALL)

    @contextmanager
    def trial(self) -> Iterator[None]:
        """A block whose calls must all join the open subgraph. Else it raises `Abandoned`.

        Its operations are then taken back. The block's own arrays are gone when it ends.
        """
        subgraph, has_raised, first_tag = self.open, self.has_raised, next(self._tags)
        self._trials.append(None)
        try:
            with subgraph.ir.transaction():
                yield
                if reason := self._trials[-1]:  # A bare `except` has hidden it.
                    raise Abandoned(reason)
        except (Exception, Abandoned) as error:
            self.has_raised = has_raised
            subgraph.forget(first_tag)
            raise Abandoned(self._trials[-1]) from error
        finally:
            self._trials.pop()

    @property
    def is_on_trial(self) -> bool:
        return bool(self._trials)

    def end_any_trial(self, reason: str) -> None:
        if self._trials:
            self._trials[-1] = self._trials[-1] or located(reason)
            raise Abandoned(reason)

    def next_tag(self) -> int:
        return next(self._tags)

    def run(self, closing: OpenSubgraph, subgraph: Subgraph) -> None:
        self.open = OpenSubgraph()
        try:
            closing.run(subgraph)
        except Exception as error:
            self.refuse(error)

    def give_up(self, reason: str) -> None:
        self.end_any_trial(reason)
        reason = reason if reason == TOO_SMALL else located(reason)
        if self.strict or not self.may_write:
            self.refuse(NotFused(reason))
        self.obstacle = reason
        tracers.recorders.pop(threading.get_ident(), None)
        self.flush()

    def let_go(self) -> None:
        self.open, self.known_numbers, self.counts = OpenSubgraph(), {}, {}

    def refuse(self, error: Exception) -> NoReturn:
        self.end_any_trial(getattr(error, "reason", str(error)))
        self.refusal = self.refusal or error
        raise self.refusal


def located(text: str) -> str:
    """With the file and line at which the user's code is, unless it has a place already."""
    frame: Any = sys._getframe()
    while frame.f_back and str(frame.f_globals.get("__name__")).partition(".")[0] in _OWN:
        frame = frame.f_back
    return text if text.endswith(")") else f"{text} ({frame.f_code.co_filename}:{frame.f_lineno})"


def tag_of(x: Any) -> Any:
    """What stands for `x` in an entry."""
    return Tag(tracers.cell_of(x).tag) if tracers.is_tracer(x) else x


def read_only(x: Any) -> Any:
    if type(x) is np.ndarray:
        x = x.view()
        x.flags.writeable = False
    return x


def _order_of(x: Any) -> tuple[int, ...]:
    """That of the axes in memory."""
    return tuple(sorted(range(x.ndim), key=lambda axis: -abs(x.strides[axis])))


def _are_equal(a: Any, b: Any) -> bool:
    return type(a) is type(b) is np.ndarray and a.tobytes() == b.tobytes()
