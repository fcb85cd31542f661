"""What has been recorded of one call so far.

The call is a real one. Operations that have a rule are put off, in the open subgraph, until
something needs their values. If the recording has to be given up, all that is put off is computed,
and the body goes on with real values.
"""

import itertools
import threading
from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np

from matmill.frontends.numpy.graph_breaks import Tag
from matmill.frontends.numpy.open_subgraph import OpenSubgraph
from matmill.frontends.numpy.stand_ins import (
    Cell,
    StandIn,
    Tracer,
    cell_of,
    is_stand_in,
    stand_in_for,
    tracers,
)
from matmill.frontends.numpy.subgraphs import ARRAYS, Subgraph
from matmill.frontends.numpy.trace import Piece
from matmill.program.calls import Report
from matmill.program.drafts import ERRORS


class NotFused(TypeError):
    """A step would run in Python, and `strict` or `explain` forbids that."""

    def __init__(self, reason: str) -> None:
        super().__init__(f"fuse: the function cannot run as one program: {reason}")
        self.reason = reason

    def __reduce__(self) -> tuple[Any, ...]:
        return NotFused, (self.reason,)


class Recording:
    def __init__(self, tracer: Tracer, objects: int, strict: bool, may_write: bool) -> None:
        """The first tags are for the call's `objects`. For `explain`, it may not write to them."""
        self.tracer, self.strict, self.may_write = tracer, strict, may_write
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

    def new(self, kind: type, value: Any, is_static: bool = False) -> StandIn:
        return stand_in_for(Cell(self.tracer, next(self._tags), kind, value, is_static))

    def snapshot(self, x: Any) -> Any:
        """An array that the body has made counts as it is now, since the body may change it."""
        if type(x) not in ARRAYS:
            return x
        cell = self._snapshots.get(id(x))
        if cell is None or not (cell.value is x or _are_equal(cell.value, x)):
            value = read_only(x.copy("K")) if type(x) is np.ndarray else x
            cell = self._snapshots[id(x)] = cell_of(self.new(type(x), value))
            self.constants[cell.tag] = value
        return stand_in_for(cell)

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
        tracers.pop(threading.get_ident(), None)
        self.flush()

    def let_go(self) -> None:
        self.open = OpenSubgraph()

    def refuse(self, error: Exception) -> NoReturn:
        self.refusal = self.refusal or error
        raise self.refusal


def tag_of(x: Any) -> Any:
    """What stands for `x` in an entry."""
    return Tag(cell_of(x).tag) if is_stand_in(x) else x


def read_only(x: Any) -> Any:
    if type(x) is np.ndarray:
        x = x.view()
        x.flags.writeable = False
    return x


def _are_equal(a: Any, b: Any) -> bool:
    if not type(a) is type(b) is np.ndarray:
        return False
    return (a.shape, a.dtype, a.tobytes()) == (b.shape, b.dtype, b.tobytes())
