"""The weights of a program that is being made: copies of constants, each of them once."""

import hashlib
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np

from matmill.api.conv import pack_conv
from matmill.cpu.runtime.memory import aligned_bytes
from matmill.formats.elements import Array
from matmill.formats.header import serialized
from matmill.ir.graph import Value, new_value
from matmill.program.files import Filter, Weight
from matmill.typing import Algorithm, Side
from matmill.weights import packed_conv
from matmill.weights.pack import pack
from matmill.weights.packed import Packed, for_this_machine, from_buffer


def memory_order(array: Array) -> tuple[int, ...]:
    """Its axes, outermost first."""
    if array.flags.c_contiguous:
        return tuple(range(array.ndim))
    return tuple(sorted(range(array.ndim), key=lambda axis: -abs(array.strides[axis])))


class WeightPool:
    """Each method gives the graph's input for a constant in one form."""

    def __init__(self, algorithm: Algorithm, borrows: bool = False) -> None:
        """`algorithm` is for the convolutions that it packs. If it `borrows`, a `Packed` is kept
        as it is, so that a large model is not in memory twice.
        """
        self.weights: list[Weight] = []
        self.values: list[Value | None] = []
        self.filters: list[Filter] = []
        self._algorithm, self._borrows = algorithm, borrows
        self._known: dict[Hashable, tuple[Any, ...]] = {}
        #: By where a constant lies: its hash, and the constant, so that no other comes there.
        self._hashes: dict[Hashable, tuple[Hashable, Any]] = {}

    @property
    def is_for_a_model(self) -> bool:
        """Whether the source leaves the methods to us. A NumPy function names its own."""
        return self._algorithm == "auto"

    def copied(self, x: Array | Packed) -> Any:
        is_lent = self._borrows and isinstance(x, Packed)
        return self._once((x, "copied"), lambda: [x if is_lent else _copy(x)])[0]

    def packed(self, x: Array, side: Side) -> Any:
        return self._once((x, side), lambda: [pack(x, side=side)])[0]

    def convolution(self, given: Sequence[Any], packing: Any, groups: int) -> tuple[Any, Any]:
        """The packing and the weights of a `Conv`, given those that it has now."""
        x, *derived = given
        shape, algorithm = packing or (x.shape, self._algorithm)

        def make() -> Sequence[Weight]:
            self.filters.append(Filter(len(self.weights), shape, algorithm))
            if packing is None:
                return packed_conv.parts(pack_conv(x, groups=groups, algorithm=algorithm))
            copies = [y and _copy(y) for y in (x, *derived)]
            return packed_conv.restored_parts(shape, algorithm, *copies)

        return (shape, algorithm), self._once((x, shape, algorithm, groups), make)

    def _once(self, key: tuple[Any, ...], make: Callable[[], Sequence[Weight]]) -> tuple[Any, ...]:
        key = self._hash(key[0]), *key[1:]
        if key not in self._known:
            made = make()
            self._known[key] = values = tuple(None if x is None else _value_for(x) for x in made)
            self.weights += made
            self.values += values
        return self._known[key]

    def _hash(self, x: Array | Packed) -> Hashable:
        is_packed = isinstance(x, Packed)
        memory: Any = x._bytes if isinstance(x, Packed) else x
        form = x._header if isinstance(x, Packed) else (x.dtype, x.shape, memory_order(x))
        place = memory.ctypes.data, memory.strides, form
        if is_packed and self._borrows:
            return place
        if place not in self._hashes:
            content = _copy(x)._bytes if is_packed else memory.transpose(memory_order(memory))
            digest = hashlib.sha256(np.ascontiguousarray(content).reshape(-1).view(np.uint8).data)
            self._hashes[place] = (form, digest.digest()), x
        return self._hashes[place][0]


def _value_for(x: Array | Packed) -> Value:
    return new_value(x.dtype, x.shape, x._header if isinstance(x, Packed) else None)


def _copy(x: Array | Packed) -> Any:
    """In C order, from the start of a cache line."""
    memory = aligned_bytes(x.nbytes)
    if isinstance(x, Packed):
        np.concatenate(list(serialized(x._header, x._memory())), out=memory)
        return for_this_machine(from_buffer(memory))
    array: Array = memory.view(x.dtype.newbyteorder("=")).reshape(x.shape)
    array[...] = x
    return array
