"""Recording one call of a function.

The call is a real one. Operations that have a rule are put off, in the open segment, until
something needs their values. What has no rule runs at once. If the recorder has to give up, it
computes all that is put off, and the body goes on with real values.
"""

import itertools
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any, NoReturn

import numpy as np

from matmill.api.prepared import as_input
from matmill.arguments import as_array
from matmill.formats.elements import has_element
from matmill.frontends.numpy import rules, tape, trust
from matmill.frontends.numpy.stand_ins import (
    UNKNOWN,
    Cell,
    StandIn,
    Tracing,
    call_directly,
    cell_of,
    is_stand_in,
    real,
    stand_in_for,
)
from matmill.frontends.numpy.tape import Entry, Segment, Slot, Stage
from matmill.frontends.numpy.trees import leaves, mapped
from matmill.graph.nodes import Graph, Node, Number, Tensor, Unsupported
from matmill.weights.packed import Packed

MOST_OPERATIONS = 100_000
_ARRAYS = (np.ndarray, Packed)


class NotFused(TypeError):
    """A step would run in Python, and `strict` or `explain` forbids that."""

    def __init__(self, reason: str) -> None:
        super().__init__(f"fuse: the function cannot run as one program: {reason}")
        self.reason = reason


class _OpenSegment:
    """Its graph serves only to find shapes, types and errors."""

    def __init__(self) -> None:
        self.graph = Graph(0)
        self.entries: list[Entry] = []
        self.inputs: dict[int, Any] = {}
        self.pinned: set[int] = set()
        self.cells: weakref.WeakValueDictionary[int, Cell] = weakref.WeakValueDictionary()
        #: The numbers that it works out from sizes.
        self.sized: set[int] = set()
        self.tensors: dict[int, Tensor] = {}
        self.outside: set[Node] = set()
        #: Whether it stores into memory that was there before it, and into the caller's.
        self.stores = self.stores_outside = False

    def operand(self, cell: Cell, is_free: bool) -> Any:
        if cell.tensor:
            return cell.tensor
        if cell.kind not in _ARRAYS:
            return (
                Number(cell.slot, cell.value)
                if is_free and cell.slot not in self.sized
                else cell.value
            )
        if cell.slot not in self.tensors:
            tensor = as_input(self.graph, cell.slot, cell.value)
            if tensor is None or not has_element(tensor.dtype):
                raise Unsupported
            self.tensors[cell.slot] = tensor
            if not cell.is_fresh:
                self.outside.add(tensor.node)
        return self.tensors[cell.slot]

    def add(self, entry: Entry, uses: list[tuple[Cell, bool]], new_nodes: list[Node]) -> None:
        self.entries.append(entry)
        for cell, is_free in uses:
            if not self.computes(cell):
                self.inputs[cell.slot] = cell.value
                if not is_free:
                    self.pinned.add(cell.slot)
        for node in new_nodes:
            if node.operation in ("store", "put") and node.inputs[0].node.operation == "input":
                self.stores = True
                self.stores_outside |= node.inputs[0].node in self.outside

    def computes(self, cell: Cell) -> bool:
        return cell.slot in self.cells

    def segment(self) -> Segment:
        kinds = {slot: type(value) for slot, value in self.inputs.items()}
        return Segment(self.entries, kinds, self.pinned, list(self.cells))

    def arguments(self, segment: Segment) -> tuple[list[Any], list[Any]]:
        return [self.inputs[x] for x in segment.arrays], [self.inputs[x] for x in segment.scalars]

    def run(self, segment: Segment) -> None:
        cells = dict(self.cells)
        for slot, value in zip(segment.outputs, segment.run(*self.arguments(segment)), strict=True):
            if (cell := cells.get(slot)) and cell.tensor:
                cell.is_fresh = cell.tensor.node not in self.outside
                cell.value, cell.tensor = value, None


class Recorder:
    def __init__(self, objects: int, strict: bool, may_write: bool, catches: bool) -> None:
        """The first slots are for the call's `objects`. `catches` is as in `Mentions`."""
        self._strict, self._may_write, self._catches = strict, may_write, catches
        self._slots, self._operations = itertools.count(objects), itertools.count(1)
        self._errors = np.geterr()
        self._snapshots: dict[int, Cell] = {}
        self.open = _OpenSegment()
        self.stages: list[Stage] = []
        self.constants: dict[int, Any] = {}
        #: What `explain` would show of the stages so far.
        self.reports: list[Any] = []
        #: Why it has given up, and what it has raised that no `except` in the body may hide.
        self.obstacle: str | None = None
        self.refusal: Exception | None = None
        #: Whether an operation has raised, which at other sizes it might not.
        self.has_raised = False

    def stand_in(self, slot: int, value: Any) -> StandIn:
        value = as_array(value) if trust.is_foreign_array(value) else value
        return stand_in_for(Cell(self, slot, type(value), value, trust.is_scalar(value)))

    # What stand-ins report

    def apply(
        self, function: Callable[..., Any], arguments: tuple[Any, ...], options: dict[str, Any]
    ) -> Any:
        if next(self._operations) > MOST_OPERATIONS:
            self._refuse(
                ValueError(f"fuse: the function has more than {MOST_OPERATIONS} operations")
            )
        arguments, options = mapped((arguments, options), self._own)
        given = leaves((arguments, options))
        cells = [cell_of(x) for x in given if is_stand_in(x)]
        made = [x for x in given if type(x) in _ARRAYS]
        name = rules.name_of(function)
        writes_made = made and np.ndarray in map(
            type, rules.destinations(function, arguments, options)
        )

        if all(cell.is_static for cell in cells):
            if (
                cells
                and not options
                and rules.is_arithmetic(function)
                and all(is_stand_in(x) or trust.is_scalar(x) or type(x) is bool for x in arguments)
            ):
                return self._compute_number(function, arguments)
            if writes_made or not (cells and made and rules.is_arithmetic(function)):
                return function(*mapped(arguments, self._pinned), **mapped(options, self._pinned))
        elif writes_made:
            return self._give_up_on(
                f"{name} stores into an array that the function made", function, arguments, options
            )
        for x in given:
            if not (
                is_stand_in(x) or type(x) in _ARRAYS or trust.is_frozen(x) or isinstance(x, type)
            ):
                return self._give_up_on(
                    f"{name} is given a {type(x).__name__}", function, arguments, options
                )
        errors = np.geterr()
        if errors != self._errors and not {"raise", "call", "log"}.isdisjoint(errors.values()):
            return self._give_up_on(
                "it asks for floating-point errors", function, arguments, options
            )

        if rule := rules.find(function, arguments, options):
            try:
                return self._put_off(rule, function, arguments, options)
            except Unsupported:
                pass
        if all(cell.is_static for cell in cells):
            return function(*mapped(arguments, self._pinned), **mapped(options, self._pinned))
        return self._run_in_python(name, function, arguments, options)

    def convert(self, function: Callable[..., Any], x: StandIn, name: str) -> Any:
        cell = cell_of(x)
        if not cell.is_static:
            branches = "it branches on an array's value. Use np.where, or branch outside it"
            self.give_up(
                branches if function is bool else f"{name} takes the values out of an array"
            )
            return function(cell.value)
        if function in (bool, int) and cell.kind is not function and not cell.is_pinned:
            return self._guard(function, (x,))
        return function(self._pinned(x))

    def describe(self, x: StandIn, name: str, is_size: bool) -> Any:
        cell, function = cell_of(x), partial(rules.fact, name)
        value = function(cell.tensor or cell.value)
        is_sized = cell.tensor is not None or has_element(cell.value.dtype)
        if is_sized:
            self.open.operand(cell, False)
        return self._note_numbers(function, (x,), value, is_sized, is_guard=not is_size)

    # Numbers

    def _compute_number(self, function: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
        value = self._attempt(function, *map(real, arguments))
        if type(value) is not bool and not trust.is_scalar(value):
            return function(*map(self._pinned, arguments))
        return self._note_numbers(
            function, arguments, value, self._are_sized(arguments), type(value) is bool
        )

    def _guard(self, function: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
        """The function's result. The trace holds only for calls in which it is the same."""
        value = self._attempt(function, *map(real, arguments))
        return self._note_numbers(function, arguments, value, self._are_sized(arguments), True)

    def _pinned(self, x: Any) -> Any:
        if is_stand_in(x) and not cell_of(x).is_pinned:
            self._guard(_itself, (x,))
            cell_of(x).is_pinned = True
        return real(x)

    def _are_sized(self, arguments: tuple[Any, ...]) -> bool:
        return any(is_stand_in(x) and self.open.computes(cell_of(x)) for x in arguments)

    def _note_numbers(
        self,
        function: Callable[..., Any],
        arguments: tuple[Any, ...],
        value: Any,
        is_sized: bool,
        is_guard: bool,
    ) -> Any:
        """Work on sizes is done when a graph is made, and the rest before the segment runs."""
        result = value if is_guard else mapped(value, lambda x: self._new(type(x), x, True))
        cells = [] if is_guard else [cell_of(x) for x in leaves(result)]
        judge = tape.value_of if is_guard else tape.types_of
        entry = Entry(
            function,
            mapped(arguments, self.template),
            {},
            [x.slot for x in cells],
            judge(value),
            judge,
        )
        if is_sized:
            uses = [(cell_of(x), False) for x in arguments if is_stand_in(x)]
            self.open.add(entry._replace(function=lambda graph, *given: function(*given)), uses, [])
            self.open.cells.update({cell.slot: cell for cell in cells})
            self.open.sized.update(entry.slots)
        else:
            self.stages.append(entry)
        return result

    # Arrays

    def _put_off(
        self,
        rule: rules.Rule,
        function: Callable[..., Any],
        given: tuple[Any, ...],
        named: dict[str, Any],
    ) -> Any:
        arguments, options = mapped((given, named), _listed if rule.takes_lists else self._snapshot)
        segment, uses = self.open, []

        def operand(key: int | str, tree: Any) -> Any:
            def leaf(x: Any) -> Any:
                if not is_stand_in(x):
                    return x
                uses.append((cell_of(x), is_free := x is tree and rule.is_free(key)))
                return segment.operand(cell_of(x), is_free)

            return mapped(tree, leaf)

        count = len(segment.graph.nodes)
        operands = itertools.starmap(operand, enumerate(arguments))
        value = self._attempt(
            rule.build, segment.graph, *operands, **{k: operand(k, x) for k, x in options.items()}
        )
        nodes = segment.graph.nodes[count:]
        if self._catches and any(node.operation == "check" for node in nodes):
            return self._give_up_on(
                "it may catch the IndexError of a look-up", function, given, named
            )

        candidates = (
            filter(is_stand_in, leaves((arguments, options))) if type(value) is Tensor else ()
        )
        same = next(
            (
                x
                for x in candidates
                if (cell_of(x).tensor or segment.tensors.get(cell_of(x).slot)) is value
            ),
            None,
        )
        if same is None:
            result = None if value is None else mapped(value, self._promised)
            expected, cells = (
                tape.types_of(value),
                [] if value is None else list(map(cell_of, leaves(result))),
            )
        else:
            result, expected, cells = same, self.template(same), []
        template = mapped((arguments, options), self.template)
        segment.add(
            Entry(rule.build, *template, [x.slot for x in cells], expected, tape.types_of),
            uses,
            nodes,
        )
        segment.cells.update({cell.slot: cell for cell in cells})
        return result

    def _run_in_python(
        self, name: str, function: Callable[..., Any], given: tuple[Any, ...], named: dict[str, Any]
    ) -> Any:
        give_up = partial(self._give_up_on, function=function, arguments=given, options=named)
        if self._strict:
            self._refuse(NotFused(f"{name} would run in Python"))
        if self.open.stores_outside:  # The call could not be taken back if the trace proved stale.
            return give_up(f"{name} would run in Python, after a store into an argument")
        if rules.has_effects(function):
            return give_up(f"{name} changes an array")
        template = mapped((given, named), self._snapshot)
        cells = [cell_of(x) for x in leaves(template) if is_stand_in(x)]
        if self.open.stores or any(map(self.open.computes, cells)):
            self.flush()

        arguments, options = mapped(template, real)
        try:  # If it wants to write, it fails here.
            value = function(*mapped(arguments, _read_only), **mapped(options, _read_only))
        except Exception:
            self.has_raised = True
            return give_up(f"{name} stores into an array, or fails")
        for x in leaves(value):
            if not (type(x) in _ARRAYS or (isinstance(x, np.generic) and trust.is_scalar(x))):
                return give_up(f"{name} makes a {type(x).__name__} of an array")
        viewed = [cell for cell in cells if any(_views(x, cell.value) for x in leaves(value))]
        if any(cell.slot in self.constants for cell in viewed):
            return give_up(f"{name} makes a view of an array that the function made")
        value = function(*arguments, **options) if viewed else value

        result = mapped(value, lambda x: self._new(type(x), x, False))
        for x in leaves(result):
            cell_of(x).is_fresh = all(cell.is_fresh for cell in viewed)
        if (errors := np.geterr()) != self._errors:
            function = partial(_with_errors, errors, function)
        slots = [cell_of(x).slot for x in leaves(result)]
        entry = Entry(
            function,
            *mapped(template, self.template),
            slots,
            tape.dtypes_of(value),
            tape.dtypes_of,
            name,
        )
        self.stages.append(entry)
        if not self._may_write:
            self.reports.append(tape.python_report(entry, arguments, options))
        return result

    def _snapshot(self, x: Any) -> Any:
        """An array that the body has made counts as it is now, since the body may change it."""
        if type(x) not in _ARRAYS:
            return x
        cell = self._snapshots.get(id(x))
        if cell is None or not (cell.value is x or _are_equal(cell.value, x)):
            value = _read_only(x.copy("K")) if type(x) is np.ndarray else x
            cell = self._snapshots[id(x)] = Cell(self, next(self._slots), type(x), value, False)
            self.constants[cell.slot] = value
        return stand_in_for(cell)

    def _new(self, kind: type, value: Any, is_static: bool) -> StandIn:
        return stand_in_for(Cell(self, next(self._slots), kind, value, is_static))

    def _promised(self, tensor: Tensor) -> StandIn:
        x = self._new(tape.type_of(tensor), UNKNOWN, False)
        cell_of(x).tensor = tensor
        return x

    def _own(self, x: Any) -> Any:
        """A number to which the trace is tied needs no stand-in, nor does another trace's value."""
        return (
            real(x)
            if is_stand_in(x) and (cell_of(x).tracer is not self or cell_of(x).is_pinned)
            else x
        )

    def template(self, x: Any) -> Any:
        return Slot(cell_of(x).slot) if is_stand_in(x) else x

    def _attempt(self, function: Callable[..., Any], /, *arguments: Any, **options: Any) -> Any:
        try:
            return function(*arguments, **options)
        except tape.ERRORS:
            self.has_raised = True
            raise

    # Computing what was put off

    def flush(self) -> None:
        closing, self.open = self.open, _OpenSegment()
        if closing.entries:
            self.stages.append(segment := closing.segment())
            if not self._may_write:
                self.reports.append(segment.report(*closing.arguments(segment)))
            try:
                closing.run(segment)
            except Exception as error:
                self._refuse(error)

    def give_up(self, reason: str) -> None:
        if self._strict or not self._may_write:
            self._refuse(NotFused(reason))
        self.obstacle, Tracing.tracer = reason, None
        self.flush()

    def _give_up_on(
        self,
        reason: str,
        function: Callable[..., Any],
        arguments: tuple[Any, ...],
        options: dict[str, Any],
    ) -> Any:
        self.give_up(reason)
        return call_directly(function, arguments, options)

    def _refuse(self, error: Exception) -> NoReturn:
        self.refusal = self.refusal or error
        raise self.refusal


def _itself(value: Any) -> Any:
    return value


def _listed(x: Any) -> Any:
    return x.tolist() if type(x) is np.ndarray else x


def _read_only(x: Any) -> Any:
    if type(x) is np.ndarray:
        x = x.view()
        x.flags.writeable = False
    return x


def _views(x: Any, other: Any) -> bool:
    return type(x) is type(other) is np.ndarray and (
        np.may_share_memory(x, other) or not x.flags.writeable
    )


def _are_equal(a: Any, b: Any) -> bool:
    return type(a) is type(b) is np.ndarray and (a.shape, a.dtype, a.tobytes()) == (
        b.shape,
        b.dtype,
        b.tobytes(),
    )


def _with_errors(
    errors: Any, function: Callable[..., Any], /, *arguments: Any, **options: Any
) -> Any:
    with np.errstate(**errors):
        return function(*arguments, **options)
