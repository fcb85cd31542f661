"""The generated CPython builtin `fingerprint(*objects)`, the key of a prepared call.

Asking two arrays for their shapes, strides and types costs Python more than a small product does.
This reads NumPy's structures. It gives bytes that are equal for arrays with the same layout and
the same type of number. Any other object goes by its address, so whoever keeps a key must keep
those objects alive too.
"""

from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import numpy as np

from matmill.cpu.abi.job import Address, Integer
from matmill.cpu.runtime.cpython import builtin, function_address
from matmill.cpu.runtime.pool import BASELINE
from matmill.jit.function import Function, Signature
from matmill.jit.isa import Isa
from matmill.jit.records import WORD, Field, Record
from matmill.jit.types import i32, i64, pointer
from matmill.jit.values import Operand, Value

MOST_OBJECTS = 12
_MOST_WORDS = MOST_OBJECTS * (2 + 2 * 64)


class Needs(Record):
    """The builtin's `self` is an array with this in it."""

    ndarray = Field(pointer)
    PyBytes_FromStringAndSize = Field(pointer)


class _NdArray(Record):
    """What follows the object's header, in NumPy 2."""

    data = Field(pointer)
    rank = Field(i32)
    shape = Field(pointer)
    strides = Field(pointer)
    base = Field(pointer)
    dtype = Field(pointer)


class Fingerprint(NamedTuple):
    isa: Isa
    #: The size of an object's header, which ends with its type.
    header: int

    @property
    def signature(self) -> Signature:
        return Signature((pointer, pointer, i64), pointer)  # METH_FASTCALL

    def generate(self, fn: Function) -> Value:
        own, objects, count = fn.arguments
        needs = Needs(_NdArray(own + self.header).data)
        words, used = Integer(fn.stack(_MOST_WORDS * WORD)), fn.variable(0)

        def append(word: Operand) -> None:
            words[used.value].value = word
            used.value += 1

        with fn.loop(count.at_most(MOST_OBJECTS)) as index:
            value = Address(objects)[index].value
            is_array = (value + (self.header - WORD)).load(pointer) == needs.ndarray
            with fn.branch(is_array) as (array, other):
                with array:
                    fields = _NdArray(value + self.header)
                    append(fields.rank.cast(i64))  # Which no address equals.
                    # After the dtype's scalar type: its kind, code, byte order and number.
                    append((fields.dtype + (self.header + WORD)).load(i64))
                    with fn.loop(fields.rank.cast(i64)) as axis:
                        append(Integer(fields.shape)[axis].value)
                        append(Integer(fields.strides)[axis].value)
                with other:
                    append(value.as_integer())
        as_bytes = Signature((pointer, i64), pointer)
        return fn.call(needs.PyBytes_FromStringAndSize, as_bytes, words.address, used.value * WORD)


@cache
def fingerprinter() -> Callable[..., bytes]:
    as_bytes = function_address("PyBytes_FromStringAndSize")
    needs = np.frombuffer(
        Needs.pack(ndarray=id(np.ndarray), PyBytes_FromStringAndSize=as_bytes), "u1"
    )
    return builtin("fingerprint", Fingerprint(BASELINE, object.__basicsize__), needs)
