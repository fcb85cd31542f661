"""LSTM, GRU and plain recurrent layers: one product for all the inputs, and then a loop."""

from typing import Any

from matmill.compiler.buffers import BufferGraph, Tensor
from matmill.compiler.ops import control, elementwise, products, stores
from matmill.formats.elements import DTYPES, arithmetic, element_of


def recurrent(
    graph: BufferGraph,
    x: Tensor,
    state: tuple[Tensor, ...],
    weights: tuple[Tensor, ...],
    biases: tuple[Any, Any],
    cell: str,
    is_reversed: bool,
) -> tuple[Tensor, ...]:
    """Halves are carried in float32, and rounded where they leave."""
    working = DTYPES[arithmetic(element_of(x.dtype))]

    def step(function: str, *operands: Any) -> Tensor:
        return elementwise.step(graph, function, working, *operands)

    def product(a: Tensor, number: int) -> Tensor:
        bias = biases[number] if number < len(biases) else None
        return products.matmul(graph, a, weights[number], bias=bias, dtype=working)

    def gates(both: Tensor, count: int) -> list[Tensor]:
        width = both.shape[-1] // count
        return [stores.narrowed(both, 1, number * width, width) for number in range(count)]

    def lstm(h: Tensor, c: Tensor, given: Tensor) -> tuple[Tensor, ...]:
        input, forget, new, output = gates(step("add", product(h, 1), given), 4)
        kept = step("multiply", step("sigmoid", forget), c)
        c = step("add", kept, step("multiply", step("sigmoid", input), step("tanh", new)))
        h = step("multiply", step("sigmoid", output), step("tanh", c))
        h = product(h, 2) if len(weights) > 2 else h
        return h, c, h

    def gru(h: Tensor, given: Tensor) -> tuple[Tensor, ...]:
        *pairs, (fresh, recalled) = zip(gates(given, 3), gates(product(h, 1), 3), strict=True)
        reset, update = (step("sigmoid", step("add", *pair)) for pair in pairs)
        new = step("tanh", step("add", fresh, step("multiply", reset, recalled)))
        h = step("add", new, step("multiply", update, step("subtract", h, new)))
        return h, h

    def plain(h: Tensor, given: Tensor) -> tuple[Tensor, ...]:
        h = step(cell, step("add", product(h, 1), given))
        return h, h

    turn: Any = {"lstm": lstm, "gru": gru}.get(cell, plain)
    state = tuple(step("positive", y) for y in state)
    *last, hs = control.scan(graph, turn, state, (product(x, 0),), is_reversed)
    return tuple(
        y if y.dtype == x.dtype else elementwise.cast(graph, y, x.dtype) for y in (hs, *last)
    )
