"""`scan` and `while_loop`: Python loops outside `fuse`, and one native loop inside."""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import numpy as np

from matmill.compiler.builder import Builder
from matmill.frontends.numpy.pytrees import leaves, mapped
from matmill.frontends.numpy.regions import Regions, natively
from matmill.frontends.numpy.tracers import apply, current_recorder
from matmill.ir import operators as op
from matmill.ir.graph import Value

State = TypeVar("State")


def scan(
    step: Callable[[State, Any], tuple[State, Any]], carry: State, xs: Any
) -> tuple[State, Any]:
    """Call `carry, y = step(carry, x)` for each entry of `xs`. Give the last carry and the ys.

    `carry`, `xs` and `y` are arrays or tuples of them, and `y` may be None. `xs` and the ys run
    along axis 0. The loop carries copies, which must keep their shapes and types. If `xs` is empty,
    `step` is called once on zeros, only to tell the shape of `y`.
    """
    carry, xs = _copied(carry), mapped(xs, partial(_converted, np.asarray))
    lengths = [x.shape[0] if x.ndim else None for x in _arrays(xs)]
    if not lengths or any(length is None for length in lengths):
        raise ValueError("scan: xs must be an array with at least one axis, or a tuple of those")
    if any(length != lengths[0] for length in lengths):
        raise ValueError(f"scan: the arrays of xs have the lengths {lengths}, but must have one")

    def turn(carry: Any, x: Any) -> tuple[Any, Any]:
        result = step(carry, x)
        if not isinstance(result, tuple | list) or len(result) != 2:
            raise TypeError("scan: step must give a pair (carry, y), where y may be None")
        return _kept("scan", carry, result[0]), _copied(result[1])

    result: Any = natively("scan", [step], partial(_scan, turn), carry, xs)
    if result is not NotImplemented:
        return result[0], result[1]
    if not lengths[0]:
        zeros = _each(xs, lambda x: _converted(np.zeros, x.shape[1:], x.dtype)[()])
        with np.errstate(all="ignore"):
            _, y = turn(_copied(carry), zeros)
        return carry, _each(y, lambda each: each[None][:0])
    ys = []
    for entries in zip(*_arrays(xs), strict=True):
        carry, y = turn(carry, _like(xs, entries))
        ys.append(_arrays(y))
    return carry, _like(y, [_converted(np.array, each) for each in zip(*ys, strict=True)])


def while_loop(
    condition: Callable[[State], Any], body: Callable[[State], State], state: State
) -> State:
    """`while condition(state): state = body(state)`, and then give the state.

    `state` is an array or a tuple of them. The loop carries copies, which must keep their shapes
    and types.
    """
    state = _copied(state)

    def turn(state: Any) -> Any:
        return _kept("while_loop", state, body(state))

    result: State = natively(
        "while_loop", [condition, body], partial(_while, condition, turn), state
    )
    if result is not NotImplemented:
        return result
    while condition(state):
        state = turn(state)
    return state


def _scan(turn: Any, regions: Regions, ir: Builder, carry: Any, xs: Any) -> Any:
    carried, stacks, y = _arrays(carry), _arrays(xs), None

    def step(*tracers: Any) -> list[Any]:
        nonlocal y
        new, y = turn(_like(carry, tracers), _like(xs, tracers[len(carried) :]))
        return _arrays((new, y))

    examples = [*carried, *(ir.add(op.Full(x.dtype), x.shape[1:], None) for x in stacks)]
    region = regions.of(step, examples)
    results = ir.add_any(op.Scan(), region, tuple(carried), tuple(stacks))
    return _like((carry, y), map(Value.as_returned, results))


def _while(condition: Any, turn: Any, regions: Regions, ir: Builder, state: Any) -> Any:
    carried = _arrays(state)
    test = regions.of(lambda *tracers: [_copied(condition(_like(state, tracers)))], carried)
    body = regions.of(lambda *tracers: _arrays(turn(_like(state, tracers))), carried)
    return _like(state, map(Value.as_returned, ir.add_any(op.While(), test, body, tuple(carried))))


def _kept(function: str, old: Any, new: Any) -> Any:
    """The next turn's own copy of what is carried."""
    if type(old) is type(new) and type(old) is not tuple and isinstance(old, np.generic):
        return new
    if _each(old, _nothing) != _each(new, _nothing):
        raise TypeError(f"{function}: what is carried must stay the same tuple of arrays")
    pairs = [
        (x, y if x is y else _copied(y)) for x, y in zip(_arrays(old), _arrays(new), strict=True)
    ]
    for x, y in pairs:
        if x.dtype != y.dtype:
            raise TypeError(
                f"{function}: what is carried must keep its type, but {x.dtype} became {y.dtype}"
            )
        if x.shape != y.shape:
            raise ValueError(
                f"{function}: what is carried must keep its shape, but {x.shape} became {y.shape}"
            )
    return _like(old, [y for _, y in pairs])


def _copied(tree: Any) -> Any:
    return _each(tree, _copy)


def _copy(x: Any) -> Any:
    """A new array in C order and the byte order that arithmetic gives, or else a scalar."""
    y = _converted(np.array, x, order="C")
    y = y if y.dtype.isnative else y.astype(y.dtype.newbyteorder("="))
    return y if y.ndim else y[()]


def _converted(function: Callable[..., Any], x: Any, *rest: Any, **options: Any) -> Any:
    call = partial(apply, function) if current_recorder() else function
    return None if x is None else call(x, *rest, **options)


def _each(tree: Any, change: Callable[[Any], Any]) -> Any:
    return mapped(tree, lambda x: None if x is None else change(x))


def _arrays(tree: Any) -> list[Any]:
    return [x for x in leaves(tree) if x is not None]


def _like(tree: Any, arrays: Any) -> Any:
    remaining = iter(arrays)
    return _each(tree, lambda _: next(remaining))


def _nothing(x: Any) -> bool:
    return True
