"""Which sizes become symbols: those that have changed from call to call.

A first call is compiled for its exact sizes, so a model of one shape pays nothing for ranges.
"""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from matmill.compiler.buffers import ArgumentType, ArrayType
from matmill.cpu.runtime.fingerprint import ARRAY_WORDS, WRAPPER_WORDS
from matmill.ir.graph import Graph
from matmill.layout.sizes import LARGEST_OFFSET, Scope, range_of
from matmill.program import cache
from matmill.weights.packed import Packed

#: A list holds so many bytes for each of its numbers.
_BYTES_PER_WORD = 40


class CallSignature(NamedTuple):
    """A call's arguments, as a program is compiled for them."""

    arguments: list[ArgumentType | None]
    integers: Sequence[int]
    scope: Scope
    #: What the words of a later call must be, by their places.
    expected: dict[int, int]


def argument_type(x: Any) -> ArgumentType | None:
    if type(x) is Packed:
        return x._header
    if x is not None and type(x) is not np.ndarray:  # Generated code would read it as one.
        raise TypeError(f"a program takes ndarrays, but was given a {type(x).__name__}")
    return None if x is None else ArrayType(x.shape, x.strides, x.dtype, x.flags.writeable)


def exact_signature(arguments: Sequence[Any], integers: Sequence[int]) -> CallSignature:
    return CallSignature(list(map(argument_type, arguments)), integers, Scope(), {})


def first_words(arguments: Sequence[Any]) -> list[int]:
    """Where each argument starts in their fingerprint, and then where that ends."""

    def count(x: Any) -> int:
        if type(x) is np.ndarray:
            return ARRAY_WORDS + 2 * x.ndim
        return WRAPPER_WORDS if type(x) is Packed else 1

    return list(itertools.accumulate(map(count, arguments), initial=0))


class Family(cache.Entry):
    """Calls that differ only in their sizes. Their *words* are a fingerprint, and then integers."""

    __slots__ = ("_first", "_groups", "_lengths", "_starts", "graph", "latest_ranges")

    def __init__(self, arguments: Sequence[Any], words: Sequence[int], held: object) -> None:
        super().__init__(held, len(words) * 2 * _BYTES_PER_WORD)
        self._first, self._starts = words, first_words(arguments)
        arrays = [
            (x, at) for x, at in zip(arguments, self._starts, strict=False) if type(x) is np.ndarray
        ]
        self._lengths = [at + ARRAY_WORDS + 2 * axis for x, at in arrays for axis in range(x.ndim)]
        #: The places of the sizes that have changed. A group's have always changed by as much.
        self._groups: list[list[int]] = []
        #: The IR, once a range has needed it.
        self.graph: Graph | None = None
        #: Those of the latest call that had to be compiled.
        self.latest_ranges = b""

    def signature(self, arguments: Sequence[Any], words: Sequence[int]) -> CallSignature | None:
        """The call's sizes, with a symbol for each group. None if it needs no symbol."""
        end, scope, sizes = self._starts[-1], Scope(), list(words)
        if words == self._first or any(abs(x) > LARGEST_OFFSET for x in words[end:]):
            return None
        for first, *others in self._regrouped(words):
            bounds = range_of(words[first]) if first < end else None
            if not bounds or bounds[0] < bounds[1]:
                sizes[first] = scope.symbol(first, words[first], bounds)
                for place in others:
                    sizes[place] = sizes[first] + (words[place] - words[first])
        expected, types = dict(enumerate(sizes)), list(map(argument_type, arguments))
        for number, (x, start) in enumerate(zip(types, self._starts, strict=False)):
            if isinstance(x, ArrayType):
                types[number] = self._array_type(x, start + ARRAY_WORDS, scope, expected)
        return CallSignature(types, sizes[end:], scope, expected) if scope.symbols else None

    def _regrouped(self, words: Sequence[int]) -> list[list[int]]:
        before = {place: group[0] for group in self._groups for place in group}
        groups: dict[tuple[int | None, int], list[int]] = {}
        for place in (*self._lengths, *range(self._starts[-1], len(words))):
            if (change := words[place] - self._first[place]) or place in before:
                groups.setdefault((before.get(place), change), []).append(place)
        self._groups = regrouped = list(groups.values())
        return regrouped

    def _array_type(
        self, x: ArrayType, start: int, scope: Scope, expected: dict[int, int]
    ) -> ArrayType:
        """A stride steps over an inner axis, is constant, or else is a symbol of its own."""
        shape = tuple(expected[start + 2 * axis] for axis in range(len(x.shape)))
        strides, spans, first = [0] * len(shape), dict[int, tuple[int, bool]](), self._first
        for axis in sorted(range(len(shape)), key=lambda axis: abs(x.strides[axis])):
            place, stride = start + 2 * axis + 1, x.strides[axis]
            if x.shape[axis] == 1 or 0 in x.shape:  # It may be anything.
                del expected[place]
                continue
            span, has_changed = spans.get(abs(stride), (None, False))
            is_as_ever, items = stride == first[place], abs(stride) // max(x.dtype.itemsize, 1)
            if span is not None and not (is_as_ever and has_changed):
                stride = span if stride > 0 else -span
            elif not is_as_ever and items > 2:
                stride = scope.symbol(place, stride, range_of(stride))
            strides[axis] = expected[place] = stride
            has_changed = x.shape[axis] != first[place - 1]
            spans[abs(x.strides[axis]) * x.shape[axis]] = abs(stride) * shape[axis], has_changed
        return x._replace(shape=shape, strides=tuple(strides))
