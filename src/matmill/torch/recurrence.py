"""The layers of an `nn.LSTM`, `nn.GRU` or `nn.RNN`, as IR and as one call."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from torch import Tensor

from matmill.arguments import tensor_as_array
from matmill.compiler.builder import Builder
from matmill.ir import operators as op
from matmill.ir.graph import Value
from matmill.program.calls import run
from matmill.torch.arrays import as_tensor, on_torch_threads
from matmill.weights.packed import Packed


def add_layers(
    ir: Builder,
    x: Value,
    state: Sequence[Value],
    weights: Sequence[Value],
    biases: Sequence[Value],
    cell: Any,
    layers: int,
    is_bidirectional: bool,
) -> list[Value]:
    """Give the last layer's outputs, and then the last state.

    `x` is (steps, batch, features). The state, the weights and any biases go layer by layer, and
    within a layer direction by direction.
    """
    directions, lasts = 1 + is_bidirectional, []
    each = len(weights) // (layers * directions)
    for first in range(0, layers * directions, directions):
        outputs = []
        for number in range(first, first + directions):
            own = (
                tuple(weights[number * each :][:each]),
                tuple(biases[2 * number :][:2]) or (None, None),
            )
            start = tuple(ir.index(y, number) for y in state)
            hs, *last = ir.add_any(op.Recurrent(cell, is_reversed=number > first), x, start, *own)
            outputs.append(hs)
            lasts.append([ir.index(y, None) for y in last])
        x = ir.add(op.Concatenate(2), *outputs) if is_bidirectional else outputs[0]
    return [x, *(ir.add(op.Concatenate(0), *parts) for parts in zip(*lasts, strict=True))]


def recurred(
    x: Tensor,
    state: Sequence[Any],
    weights: Sequence[Packed],
    biases: Sequence[Tensor],
    *options: Any,
) -> list[Tensor]:
    """A shape in the place of a state stands for zeros."""
    array = tensor_as_array(x)
    starts = (np.zeros(y, array.dtype) if type(y) is tuple else tensor_as_array(y) for y in state)
    arrays = [array, *starts, *map(tensor_as_array, biases), *weights]
    results = on_torch_threads(run, _build, (len(state), len(biases), *options), arrays)
    if results is None:
        raise TypeError(f"a recurrent layer has no kernels for {x.dtype}")
    return list(map(as_tensor, results))


def _build(ir: Builder, values: list[Any], states: int, biases: int, *options: Any) -> list[Value]:
    x, state, rest = values[0], values[1 : 1 + states], values[1 + states :]
    results = add_layers(ir, x, state, rest[biases:], rest[:biases], *options)
    return [ir.add(op.Contiguous(), y) for y in results]
