"""The header of a GGUF file. Opening walks it, and decodes a value only when that is asked for.

The `gguf` package's reader makes arrays of every token, which takes seconds and hundreds of MB.
"""

import math
import struct
from typing import Any, NamedTuple

import numpy as np

from matmill.formats.elements import Array
from matmill.layout.axes import Shape, round_up

MAGIC = b"GGUF"

# Real headers stay far below these limits, which bound what a damaged one can cost.
MOST_BYTES = 256 << 20
MOST_ENTRIES = 1 << 18
MOST_ITEMS = 1 << 23
_DEEPEST = 8
_MOST_AXES = 32
_MOST_ELEMENTS = 1 << 48

_VERSIONS = (2, 3)
_USUAL_ALIGNMENT = 32
#: The types of values, by their numbers. Numbers go by their codes in `struct`.
_NUMBERS = dict(zip((*range(8), 10, 11, 12), "BbHhIif?Qqd", strict=True))
_STRING, _ARRAY = 8, 9
_LENGTH = struct.Struct("<Q")


class Stored(NamedTuple):
    """A tensor. Its shape is in NumPy's order, and its offset counts from the start of the file."""

    type: int
    shape: Shape
    offset: int


class GgufHeader:
    """Parses the header. It raises ValueError, with the cause, unless `memory` has all of it."""

    def __init__(self, memory: Array) -> None:
        self._memory = memory
        cursor = _Cursor(memory, len(MAGIC))
        version = cursor.number("I")
        if version not in _VERSIONS:
            is_swapped = version and not version & 0xFFFF
            cause = "is for the other byte order" if is_swapped else f"has version {version}"
            raise ValueError(f"it {cause}")
        tensors, keys = cursor.number("Q"), cursor.number("Q")
        if max(tensors, keys) > MOST_ENTRIES:
            raise ValueError(f"it claims more than {MOST_ENTRIES} tensors or keys")

        self._places: dict[str, int] = {}
        for _ in range(keys):
            key = cursor.new_name(self._places)
            self._places[key] = cursor.at
            cursor.value(decodes=False)
        listed: dict[str, Stored] = {}
        for _ in range(tensors):
            name = cursor.new_name(listed)
            listed[name] = cursor.tensor(name)

        alignment = self.integer("general.alignment", _USUAL_ALIGNMENT)
        if alignment.bit_count() != 1:
            raise ValueError(f"its alignment is {alignment}, which is no power of two")
        start = round_up(cursor.at, alignment)
        self.tensors = {name: x._replace(offset=start + x.offset) for name, x in listed.items()}

    def integer(self, key: str, default: int) -> int:
        if key not in self._places:
            return default
        value = _Cursor(self._memory, self._places[key]).value(decodes=False)
        if type(value) is not int or value < 0:
            raise ValueError(f"its {key} is not a count")
        return value

    def metadata(self) -> dict[str, Any]:
        places = self._places.items()
        return {key: _Cursor(self._memory, at).value(decodes=True) for key, at in places}


class _Cursor:
    def __init__(self, memory: Array, at: int) -> None:
        self._data, self.at = memory.data[:MOST_BYTES], at
        self._items_left = MOST_ITEMS

    def number(self, code: str) -> Any:
        return struct.unpack(f"<{code}", self._take(struct.calcsize(f"<{code}")))[0]

    def new_name(self, known: dict[str, Any]) -> str:
        (name,) = self._strings(1, decodes=True)
        if not name or name in known:
            raise ValueError(f"it has {name[:80]!r} twice" if name else "it has an empty name")
        return name

    def tensor(self, name: str) -> Stored:
        rank = self.number("I")
        if rank > _MOST_AXES:
            raise ValueError(f"tensor {name[:80]!r} claims {rank} axes")
        shape = struct.unpack(f"<{rank}Q", self._take(8 * rank))[::-1]
        if math.prod(filter(None, shape)) >= _MOST_ELEMENTS:
            raise ValueError(f"tensor {name[:80]!r} claims the shape {shape}")
        return Stored(self.number("I"), shape, self.number("Q"))

    def value(self, decodes: bool) -> Any:
        """Unless it `decodes` them, it only passes over strings and arrays."""
        type = self.number("I")
        if type in _NUMBERS:
            return self.number(_NUMBERS[type])
        values = self._values(type, 1, decodes, 0)
        return values[0] if decodes else None

    def _values(self, type: int, count: int, decodes: bool, depth: int) -> list[Any]:
        # Passing over an array takes as long as over many strings.
        self._items_left -= count * (MOST_ITEMS // MOST_ENTRIES if type == _ARRAY else 1)
        if self._items_left < 0:
            raise ValueError(f"its metadata claims more than {MOST_ITEMS} items")
        if type in _NUMBERS:
            dtype = np.dtype(f"<{_NUMBERS[type]}")
            content = self._take(count * dtype.itemsize)
            return np.frombuffer(content, dtype).tolist() if decodes else []
        if type == _STRING:
            return self._strings(count, decodes)
        if type != _ARRAY:
            raise ValueError(f"its metadata has a value of type {type}")
        if depth == _DEEPEST:
            raise ValueError(f"its metadata nests more than {_DEEPEST} arrays")
        return [
            self._values(self.number("I"), self.number("Q"), decodes, depth + 1)
            for _ in range(count)
        ]

    def _strings(self, count: int, decodes: bool) -> list[str]:
        """A file with a vocabulary spends its time here, so the end is checked only once."""
        data, at, length, strings = self._data, self.at, _LENGTH.unpack_from, []
        self._check_room(_LENGTH.size * count)
        try:
            for _ in range(count):
                start = at + 8
                at = start + length(data, at)[0]
                if decodes and at <= len(data):
                    strings.append(str(data[start:at], "utf-8", "backslashreplace"))
        except (struct.error, OverflowError):
            at = len(data) + 1
        self._take(at - self.at)
        return strings

    def _take(self, size: int) -> memoryview:
        self._check_room(size)
        self.at += size
        return self._data[self.at - size : self.at]

    def _check_room(self, size: int) -> None:
        if self.at + size > len(self._data):
            is_cut = len(self._data) == MOST_BYTES
            limit = f"{MOST_BYTES >> 20} MB" if is_cut else "the end of the file"
            raise ValueError(f"its header runs past {limit}")
