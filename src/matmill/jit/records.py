"""Structures that Python fills and generated code reads, declared once for both."""

import struct
from collections.abc import Iterable, Sequence
from typing import Any, ClassVar, Generic, Self, TypeVar

import numpy as np

from matmill.jit.types import Type, i64
from matmill.jit.values import Operand, Value
from matmill.layout.sizes import Dim

WORD = 8
#: A `Dim` is packed as this plus its number. No address, size or stride has such high bits.
_PLACEHOLDER_BITS = 48
_PLACEHOLDER = 0x5A5A << _PLACEHOLDER_BITS


class Field:
    """A 64-bit member of a record. Reading it emits a load, and assigning it a store."""

    size = WORD
    offset: int

    def __init__(self, type: Type = i64) -> None:
        self.type = type

    def __get__(self, record: "Record", owner: object = None) -> Value:
        return (record.address + self.offset).load(self.type)

    def __set__(self, record: "Record", value: Operand) -> None:
        (record.address + self.offset).store(record.address.code.coerce(value, self.type))


class Record:
    """A view of generated code onto a structure. Subclasses declare its members in order."""

    size: ClassVar[int] = 0
    _empty: ClassVar[dict[str, int | bytes]] = {}
    _format: ClassVar[str] = "="

    def __init_subclass__(cls) -> None:
        cls._empty = dict(cls._empty)
        for name, member in list(vars(cls).items()):
            if isinstance(member, Field | Nested):
                member.offset = cls.size
                cls.size += member.size
                cls._empty[name] = 0 if isinstance(member, Field) else b""
                cls._format += "q" if isinstance(member, Field) else f"{member.size}s"

    def __init__(self, address: Value) -> None:
        self.address = address

    def __getitem__(self, index: Operand) -> Self:
        """The record `index` places further on, in an array of them."""
        return type(self)(self.address + index * self.size)

    @classmethod
    def offset_of(cls, member: str) -> int:
        return int(vars(cls)[member].offset)

    @classmethod
    def pack(cls, **members: int | bytes) -> bytes:
        """The bytes of a record. Members left out are zero."""
        return struct.pack(cls._format, *_with_placeholders((cls._empty | members).values()))


R = TypeVar("R", bound=Record)


class Nested(Generic[R]):
    """One record inside another, or the first of `count` of them."""

    offset: int

    def __init__(self, record: type[R], count: int = 1) -> None:
        self.record = record
        self.size = record.size * count

    def __get__(self, outer: Record, owner: object = None) -> R:
        return self.record(outer.address + self.offset)


def pack_words(numbers: Sequence[int]) -> bytes:
    """A table of integers, as generated code reads it."""
    return struct.pack(f"={len(numbers)}q", *_with_placeholders(numbers))


def _with_placeholders(values: Iterable[Any]) -> list[Any]:
    return [_PLACEHOLDER + x.number if type(x) is Dim else x for x in values]


def placeholders_in(code: bytes) -> list[tuple[int, int]]:
    """The number of each such word, and that of its `Dim`."""
    words = np.frombuffer(code, np.int64)
    places = np.flatnonzero(words >> _PLACEHOLDER_BITS == _PLACEHOLDER >> _PLACEHOLDER_BITS)
    return list(zip(places.tolist(), (words[places] - _PLACEHOLDER).tolist(), strict=True))
