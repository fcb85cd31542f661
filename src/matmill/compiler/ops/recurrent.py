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

    def product(a: Tensor, w: Tensor, bias: Tensor | None = None) -> Tensor:
        return products.matmul(graph, a, w, bias=bias, dtype=working)

    first, second = biases
    if second is not None and cell != "gru":  # Only a GRU's last gate needs them apart.
        first = step("add", first, second)

    def lstm(h: Tensor, c: Tensor, given: Tensor) -> tuple[Tensor, ...]:
        input, forget, new, output = _gates(product(h, weights[1], given), 4)
        kept = step("multiply", step("sigmoid", forget), c)
        c = step("add", kept, step("multiply", step("sigmoid", input), step("tanh", new)))
        h = step("multiply", step("sigmoid", output), step("tanh", c))
        h = product(h, weights[2]) if len(weights) > 2 else h
        return h, c, h

    def gru(h: Tensor, given: Tensor) -> tuple[Tensor, ...]:
        recalled = _gates(product(h, weights[1], second), 3)
        *pairs, (fresh, old) = zip(_gates(given, 3), recalled, strict=True)
        reset, update = (step("sigmoid", step("add", *pair)) for pair in pairs)
        new = step("tanh", step("add", fresh, step("multiply", reset, old)))
        h = step("add", new, step("multiply", update, step("subtract", h, new)))
        return h, h

    def plain(h: Tensor, given: Tensor) -> tuple[Tensor, ...]:
        h = step(cell, product(h, weights[1], given))
        return h, h

    turn: Any = {"lstm": lstm, "gru": gru}.get(cell, plain)
    state = tuple(step("positive", y) for y in state)
    *last, hs = control.scan(graph, turn, state, (product(x, weights[0], first),), is_reversed)
    return tuple(
        y if y.dtype == x.dtype else elementwise.cast(graph, y, x.dtype) for y in (hs, *last)
    )


def _gates(x: Tensor, count: int) -> list[Tensor]:
    width = x.shape[1] // count
    return [stores.narrowed(x, 1, number * width, width) for number in range(count)]
