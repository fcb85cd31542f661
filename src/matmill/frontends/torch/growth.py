"""One program for many lengths of a key-value cache that grows.

Planning a model takes as long as ten of its tokens. So every axis that grows is padded to one
*capacity*, and its true length is a number that the program is given.
"""

import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from matmill.compiler.buffers import Number
from matmill.formats.elements import Array, DType
from matmill.frontends.torch.calls import Call, Symbolic, Value, symbols_in
from matmill.frontends.torch.site import Lengths
from matmill.layout.axes import CACHE_LINE, round_up
from matmill.torch.arrays import NUMPY_TYPES, as_tensor

#: A capacity lasts for at least so many tokens, and a large one is at most an eighth too large.
_LEAST_STEP, _STEPS_PER_DOUBLING = 64, 8


def _capacity_for(length: int) -> int:
    return round_up(length, max((1 << length.bit_length() - 1) // _STEPS_PER_DOUBLING, _LEAST_STEP))


def _growing_symbols(inputs: Collection[Value], calls: Sequence[Call], now: Lengths) -> set[Any]:
    """A guess, which decides only how often a program is planned."""
    found, before, after = set(), set(), set()
    for call in calls:
        if call.operator is torch.ops.aten.cat.default and call.arguments[0][0] in inputs:
            (first, *_), dim, *_ = *call.arguments, 0
            is_empty = first.spec.shape == (0,)  # `cat` passes over it, whatever `dim` is.
            if not is_empty and type(length := first.spec.shape[dim]) is Symbolic:
                found |= length.symbols
                before.add(now.of(length))
                after.add(now.of(call.result.spec.shape[dim]))
    for value in inputs:  # A mask is as long as the cache will be, but has a symbol of its own.
        shape = value.spec.shape
        is_mask = len(shape) == 4 or (len(shape) > 1 and not value.spec.dtype.is_floating_point)
        if is_mask and type(shape[-1]) is Symbolic and now.of(shape[-1]) in after:
            found |= shape[-1].symbols
    counters = now.symbols.keys() - symbols_in(list(inputs))  # A cache may count its tokens.
    return found | {symbol for symbol in counters if now.symbols[symbol] in before}


class Growth:
    """The symbols that grow from call to call."""

    def __init__(
        self, inputs: Collection[Value], calls: Sequence[Call], examples: Mapping[Any, int]
    ) -> None:
        self.symbols = _growing_symbols(inputs, calls, Lengths(examples))
        values = [*inputs, *(x for call in calls for x in call.results)]
        #: The lengths of all the axes that grow.
        self.lengths: list[Any] = list(
            {x: None for y in values for x in y.spec.shape if self.has(x)}
        )
        #: By the names of the program's `Number`s.
        self.numbers: list[Symbolic] = []

    def key_at(self, lengths: Lengths) -> tuple[Any, ...] | None:
        """What a `Padding` for those lengths is made of, or None if an axis is empty."""
        true = [x.at(lengths.symbols) for x in self.lengths]
        if min(true) < 1:
            return None
        fixed = [pair for pair in lengths.symbols.items() if pair[0] not in self.symbols]
        return tuple(fixed), _capacity_for(max(true)), tuple(map(true.index, true))

    def has(self, x: Any) -> bool:
        return type(x) is Symbolic and not self.symbols.isdisjoint(x.symbols)

    def axes(self, value: Value) -> list[int]:
        return [axis for axis, length in enumerate(value.spec.shape) if self.has(length)]

    def number(self, x: Any) -> Number:
        if x not in self.numbers:
            self.numbers.append(x)
        return Number(self.numbers.index(x), x.type())


class Numbers:
    """The values of a padded program's `Number`s, by their names."""

    def __init__(self, growth: Growth, lengths: Lengths) -> None:
        self._growth, self._lengths = growth, lengths

    def __getitem__(self, name: int) -> Any:
        return self._lengths.of(self._growth.numbers[name])


class Padding(Lengths):
    """The lengths of one program, and where it puts the results that grow: all in one block."""

    def __init__(
        self,
        growth: Growth,
        inputs: Sequence[Value],
        results: Sequence[Value],
        symbols: Iterable[tuple[Any, int]],
        capacity: int,
        likeness: Sequence[int],
    ) -> None:
        """`symbols` are those that do not grow. Every layer has symbols of its own, so `likeness`
        gives for each length that grows the first that is equal to it.
        """
        super().__init__(dict(symbols))
        self.growth, self.capacity = growth, capacity
        self.equals = {x: growth.lengths[i] for x, i in zip(growth.lengths, likeness, strict=True)}
        #: The items of each input that grows, at the capacity.
        self.input_sizes = [math.prod(self.shape(value.spec)) for value in inputs]
        self.offsets: dict[Value, int] = {}
        #: The results by their shapes and types, which all layers have in common.
        self._alike: dict[tuple[tuple[Any, ...], DType], list[Value]] = {}
        self.nbytes = 0
        for value in results:
            self.offsets[value] = self.nbytes
            shape = tuple(self.equals.get(n, n) for n in value.spec.shape)
            self._alike.setdefault((shape, NUMPY_TYPES[value.spec.dtype]), []).append(value)
            with_spares = [self.of(n) + growth.has(n) for n in value.spec.shape]
            self.nbytes += round_up(math.prod(with_spares) * value.spec.dtype.itemsize, CACHE_LINE)

    def of(self, x: Any) -> Any:
        return self.capacity if self.growth.has(x) else super().of(x)

    def results_in(self, block: Array, true: Lengths) -> dict[Value, torch.Tensor]:
        results = {}
        for (lengths, dtype), values in self._alike.items():
            shape = tuple(map(true.of, lengths))
            for value in values:
                results[value] = as_tensor(np.ndarray(shape, dtype, block, self.offsets[value]))
        return results
