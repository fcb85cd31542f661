"""The Python objects that generated code looks into."""

from typing import NamedTuple

from matmill.formats.elements import Array
from matmill.jit.records import WORD, Field, Record
from matmill.jit.types import i32, pointer
from matmill.jit.values import Value


class Wrapper:
    """An object that generated code takes in place of an array. `Packed` is the only kind."""

    __slots__ = ("_bytes", "_key")  # CPython lays them out in this order, after the header.

    _bytes: Array
    #: An interned string that stands for all that a plan depends on.
    _key: str


class WrapperFields(Record):
    bytes = Field(pointer)
    key = Field(pointer)


class ArrayFields(Record):
    """Of an ndarray, in NumPy 2."""

    data = Field(pointer)
    rank = Field(i32)
    shape = Field(pointer)
    strides = Field(pointer)
    base = Field(pointer)
    dtype = Field(pointer)
    flags = Field(i32)


class DTypeFields(Record):
    scalar_type = Field(pointer)
    #: Its kind, code, byte order and number.
    identity = Field()
    flags = Field()
    itemsize = Field()


class Objects(NamedTuple):
    """How this build of CPython lays objects out."""

    #: The size of an object's header, which ends with its type.
    header: int = object.__basicsize__
    #: From a bytes object to its contents.
    contents: int = bytes.__basicsize__ - 1

    def type_of(self, value: Value) -> Value:
        return (value + (self.header - WORD)).load(pointer)

    def array(self, value: Value) -> ArrayFields:
        return ArrayFields(value + self.header)

    def dtype(self, array: ArrayFields) -> DTypeFields:
        return DTypeFields(array.dtype + self.header)

    def wrapper(self, value: Value) -> WrapperFields:
        return WrapperFields(value + self.header)

    def memory(self, value: Value, ndarray: Value) -> ArrayFields:
        """Of an ndarray or a `Wrapper`. The first word of either may be read."""
        is_array = self.type_of(value) == ndarray
        return self.array(is_array.select(value, self.wrapper(value).bytes))
