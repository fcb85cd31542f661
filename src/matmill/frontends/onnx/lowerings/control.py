"""Lowerings of branches and loops.

Each becomes a region of the IR if its shapes allow. Otherwise the branch that is taken, or each
turn, is translated in the node's place.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np

from matmill.frontends.onnx.nodes import CALL, Graph, Node
from matmill.frontends.onnx.site import Site
from matmill.frontends.onnx.tasks import Inlined, NodeSite
from matmill.frontends.onnx.tensors import Known, Tensor
from matmill.ir import operators as op
from matmill.ir.graph import Value
from matmill.ir.promotion import BOOL, INDEX
from matmill.layout.sizes import hint
from matmill.weights.files.onnx import dtype_of

#: The translator's own operator: the rest of a loop that is being unrolled.
_TURN = "<turn>"
_MOST_UNROLLED = 10_000
_TRUE = Known(True)
#: What keeps a graph from being a region. If it is a fault, unrolling meets it again.
_NO_REGION = (NotImplementedError, ValueError, TypeError, AttributeError)


def _if(site: NodeSite, condition: Tensor, *, then_branch: Graph, else_branch: Graph) -> Any:
    if type(condition) is Value and not site.has_waited:
        with suppress(*_NO_REGION), site.ir.transaction():
            regions = [site.region(partial(site.call, x)) for x in (then_branch, else_branch)]
            made = site.ir.add_any(op.If(), condition, *regions)
            return tuple(
                site.shaped(x, site.outside(y.shape))
                for x, y in zip(made, regions[0].results, strict=True)
            )
    return Inlined(then_branch if site.constant(condition) else else_branch, ())


def _loop(
    site: NodeSite, most: Tensor = None, goes_on: Tensor = None, *state: Tensor, body: Graph
) -> Any:
    most, goes_on = most and site.reshape(most), _TRUE if goes_on is None else site.reshape(goes_on)
    if len(body.inputs) != 2 + len(state) or len(body.outputs) <= len(state):
        raise ValueError(f"its body does not take and give the {len(state)} values that it carries")
    regions = None
    with suppress(*_NO_REGION), site.ir.transaction():
        regions = _Regions(site, most, goes_on, state, body)
    if regions:
        return regions.results()
    collected = (list[Tensor]() for _ in body.outputs[1 + len(state) :])
    return _as_turn(body, 0, most, goes_on, *state, *collected)


class _Regions:
    """A loop that collects values, and may end early, runs twice: first to count its turns."""

    def __init__(
        self, site: NodeSite, most: Tensor, goes_on: Tensor, state: Sequence[Tensor], body: Graph
    ) -> None:
        self._site, self._most, self._state, self._body = site, most, state, body
        self._conditions: list[Tensor] = []
        m, first = site.math(INDEX), Known.of_sizes(0)
        self._step = site.region(self._collecting_turn, *state, first)
        self._check_state()
        (condition,) = self._conditions
        self._last: Sequence[Tensor] | None = None
        if (
            most is not None
            and type(condition) is Known
            and not condition.is_symbolic
            and condition.array.all()
        ):
            self._turns = m.where(goes_on, m.maximum(most, 0), 0)
            return
        carried = first, goes_on, *state
        regions = (site.region(x, *carried) for x in (self._is_due, self._counting_turn))
        made = site.ir.add_any(op.While(), *regions, site.operand(carried))
        self._turns, _, *self._last = map(site.shaped, made, (x.shape for x in carried))

    def results(self) -> tuple[Tensor, ...]:
        site = self._site
        if self._last is not None and not any(site.node.outputs[len(self._state) :]):
            return tuple(self._last)
        return tuple(site.scan(self._step, self._state, [site.iota(site.size(self._turns))]))

    def _check_state(self) -> None:
        for old, new in zip(self._state, self._step.results, strict=False):
            if (old.dtype, tuple(map(hint, old.shape))) != (new.dtype, tuple(map(hint, new.shape))):
                raise NotImplementedError

    def _turn(self, number: Tensor, state: Sequence[Tensor]) -> list[Tensor]:
        with self._site.stage.within_turn(number):
            return self._site.call(self._body, number, _TRUE, *state)

    def _collecting_turn(self, *given: Tensor) -> list[Tensor]:
        condition, *results = self._turn(given[-1], given[:-1])
        self._conditions.append(condition)
        return results

    def _counting_turn(self, number: Tensor, goes_on: Tensor, *state: Tensor) -> list[Tensor]:
        condition, *results = self._turn(number, state)
        return [
            self._site.math(INDEX).add(number, 1),
            self._site.reshape(condition),
            *results[: len(state)],
        ]

    def _is_due(self, number: Tensor, goes_on: Tensor, *state: Tensor) -> list[Tensor]:
        return [_is_due(self._site, number, self._most, goes_on)]


def _is_due(site: Site, number: Any, most: Tensor, goes_on: Tensor) -> Tensor:
    return (
        goes_on
        if most is None
        else site.math(BOOL).logical_and(goes_on, site.math(INDEX).less(number, most))
    )


def _as_turn(body: Graph, number: int, *given: Tensor) -> Inlined:
    names = [f"<{place}>" for place in range(len(given))]
    results = [f"<result {place}>" for place in range(len(given) - 2)]
    return Inlined(
        Graph(names, [Node(_TURN, names, results, {"body": body, "number": number})], results),
        given,
    )


def _turn(
    site: NodeSite, most: Tensor, goes_on: Tensor, *values: Tensor, body: Graph, number: int
) -> Any:
    """The values are what is carried, and then the sequences of what has been collected."""
    carried = len(body.inputs) - 2
    if not site.constant(_is_due(site, number, most, site.reshape(goes_on))):
        pairs = zip(values[carried:], body.declared[1 + carried :], strict=True)
        return *values[:carried], *(
            site.stack(xs, 0) if xs else _without_turns(x) for xs, x in pairs
        )
    if number >= _MOST_UNROLLED:
        raise NotImplementedError(f"its shapes change, and it has more than {_MOST_UNROLLED} turns")
    old, new, grown, last = ([f"<{kind} {i}>" for i in range(len(values))] for kind in range(4))
    nodes = [
        Node(CALL, ["<number>", "<true>", *old[:carried]], ["<goes on>", *new], {"body": body}),
        *(
            Node("SequenceInsert", [old[i], new[i]], [grown[i]])
            for i in range(carried, len(values))
        ),
        Node(
            _TURN,
            ["<most>", "<goes on>", *new[:carried], *grown[carried:]],
            last,
            {"body": body, "number": number + 1},
        ),
    ]
    return Inlined(
        Graph(["<number>", "<true>", "<most>", *old], nodes, last),
        [Known.of_sizes(number), _TRUE, most, *values],
    )


def _without_turns(declared: Any) -> Tensor:
    tensor = declared.type.tensor_type
    shape = [max(x.dim_value, 0) for x in tensor.shape.dim]
    return Known(np.zeros((0, *shape), dtype_of(tensor.elem_type)))


def _scan(
    site: NodeSite, *given: Tensor, body: Graph, num_scan_inputs: int,
    scan_input_axes: Sequence[int] = (), scan_input_directions: Sequence[int] = (),
    scan_output_axes: Sequence[int] = (), scan_output_directions: Sequence[int] = (),
    directions: Sequence[int] = (),
) -> Any:  # fmt: skip
    def scanned(*tensors: Tensor) -> list[Tensor]:
        state, xs = tensors[:-num_scan_inputs], list(tensors[-num_scan_inputs:])
        for place, axis in enumerate(scan_input_axes):
            xs[place] = site.moved(xs[place], axis, 0)
        for place in np.flatnonzero(scan_input_directions or directions).tolist():
            xs[place] = site.flip(xs[place], 0)
        made = scan(site, lambda *own: site.call(body, *own), state, xs)
        ys = made[len(state) :]
        for place in np.flatnonzero(scan_output_directions).tolist():
            ys[place] = site.flip(ys[place], 0)
        for place, axis in enumerate(scan_output_axes):
            ys[place] = site.moved(ys[place], 0, axis)
        return [*made[: len(state)], *ys]

    if site.opset >= 9:
        return tuple(scanned(*given))
    if given[0] is not None:
        raise NotImplementedError("it has sequence_lens")
    return tuple(scan(site, scanned, (), given[1:]))  # Each has a batch.


def scan(
    site: Site, step: Callable[..., Sequence[Tensor]], state: Sequence[Tensor], xs: Sequence[Tensor]
) -> list[Tensor]:
    """step(*state, *an entry of each of the xs) gives the next state, and then entries to stack."""

    def turn(*given: Tensor) -> Sequence[Tensor]:
        with site.stage.within_turn(given[-1]):
            return step(*given[:-1])

    xs = [*xs, site.iota(xs[0].shape[0])]
    entries = (site.full(x.shape[1:], 0, x.dtype) for x in xs)
    return site.scan(site.region(turn, *state, *entries), state, xs)


LOWERINGS: dict[str, Callable[..., Any]] = {
    "If": _if,
    "Loop": _loop,
    "Scan": _scan,
    _TURN: _turn,
    CALL: lambda site, *given, body: Inlined(body, given),
}
