"""`Packed`: an operand laid out for the kernels."""

from __future__ import annotations

import copyreg
import math
import operator
import sys
from collections.abc import Iterator, Sequence
from typing import Any, TypeAlias, cast

import numpy as np
from numpy.typing import DTypeLike

from matmill import hooks
from matmill.arguments import Deferred, as_array, as_bytes, check_choice
from matmill.cpu.pack.panels import choose_panels
from matmill.cpu.runtime.cpython import Wrapper
from matmill.cpu.runtime.memory import aligned_bytes
from matmill.formats.catalog import ACTIVATIONS
from matmill.formats.elements import Array, DType
from matmill.formats.header import PER_LINE, Header, parse_header, serialized
from matmill.formats.panels import Panels
from matmill.formats.parts import Part, matrix_number, parse_index
from matmill.layout.axes import CACHE_LINE, Shape
from matmill.targets import selection
from matmill.typing import ArrayLike, Narrowing, Side
from matmill.weights.mapped import file_of

_NOT_AN_ARRAY = (
    "a Packed is not an array. Multiply by it with @, np.matmul(a, b, out=, dtype=), or matmill's "
    "matmul, einsum and tensordot. For anything else, unpack() gives its values"
)


class Packed(Wrapper):
    """An immutable snapshot of a matrix or a stack of them. `matmill.pack` makes one.

    Multiply by it with `@`, `np.matmul` or `matmill.matmul`.
    """

    __module__ = "matmill"
    __slots__ = ("__weakref__", "_entries", "_file", "_header")

    def __init__(self, buffer: Array, header: Header) -> None:
        self._bytes = buffer.view()
        self._bytes.flags.writeable = False
        self._header = header
        #: The matrices of a stack that have been asked for. Finding one takes as long as a product.
        self._entries: dict[int, Packed] = {}
        self._file = file_of(buffer)
        # A program checks the files that it reads, so it is for the operands of those files only.
        self._key = sys.intern(repr((header, self._file and self._file.identity)))

    def _memory(self) -> Array:
        """The bytes, for reading them outside a program."""
        if self._file:
            self._file.check()
        return self._bytes

    @property
    def shape(self) -> Shape:
        """(..., k, n) on the right, and (..., m, k) on the left."""
        return self._header.shape

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def dtype(self) -> DType:
        return self._header.dtype

    @property
    def format(self) -> str | None:
        return self._header.format

    @property
    def side(self) -> Side:
        return cast(Side, self._header.side)

    @property
    def activations(self) -> Narrowing:
        """How far the other operand may be narrowed."""
        return cast(Narrowing, self._header.activations)

    @property
    def nbytes(self) -> int:
        return self._header.nbytes

    @property
    def T(self) -> Packed:
        """Each matrix transposed, for the other side. It shares this one's memory."""
        return Packed(self._bytes, self._header.transposed())

    def with_activations(self, mode: Narrowing) -> Packed:
        """The same memory, with another limit on narrowing the other operand."""
        check_choice("with_activations", "mode", mode, ACTIVATIONS)
        return Packed(self._bytes, self._header._replace(activations=mode))

    def tobytes(self) -> bytes:
        """A copy of the bytes, which `matmill.from_buffer` reads."""
        return b"".join(piece.data for piece in serialized(self._header, self._memory()))

    def unpack(self, dtype: DTypeLike | None = None) -> Array:
        """The values that the kernels multiply by."""
        lines = hooks.read_lines(self._header, self._memory())
        values = lines.reshape(self.shape) if self.side == "lhs" or self.ndim == 1 else lines.mT
        return values.astype(self.dtype if dtype is None else dtype, copy=False)

    def channels(self, indices: ArrayLike, dtype: DTypeLike | None = None) -> Array:
        """Look up columns (rows, on the left) as an embedding does, shaped (*indices.shape, k)."""
        rows: Array = hooks.channels(self, indices, dtype)
        return rows

    def __getitem__(self, index: Any) -> Packed:
        """`w[e]` is one matrix of a stack, and `w[:, start:stop]` some output channels.

        On the left those are `w[start:stop]`. Matrices and whole panels share this one's memory.
        """
        if type(index) is int or issubclass(type(index), np.integer):
            if index not in self._entries:
                self._entries[index] = self._part(index)
            return self._entries[index]
        if (traced := _first_deferred(index)) is not None:
            return cast(Packed, traced.__matmill_defer__(operator.getitem, self, index))
        return self._part(index)

    def _part(self, index: Any) -> Packed:
        picks, stack, channels = parse_index(self._header, index)
        part = Part(self._header)
        for entry in picks:
            part = part.entry(matrix_number(entry, part.header.shape[0]))
        part = part.entries(stack)
        if view := part.channels(channels):
            return within(self._bytes, view)
        return cast(Packed, hooks.copy_channels(within(self._bytes, part), channels))

    def __iter__(self) -> Iterator[Packed]:
        if self.ndim < 3:
            raise TypeError(f"a Packed of shape {self.shape} is no stack, so it is not iterable")
        return (self[number] for number in range(self.shape[0]))

    def __matmul__(self, other: ArrayLike | Packed) -> Array:
        return hooks.matmul(self, other)

    def __rmatmul__(self, other: ArrayLike) -> Array:
        return hooks.matmul(other, self)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        if options.get("axes") == [(-2, -1)] * 3:  # As `x @= w` spells the default.
            del options["axes"]
        if ufunc is not np.matmul or method != "__call__" or options.keys() - {"out", "dtype"}:
            if all(type(x) in (Packed, np.ndarray) or np.isscalar(x) for x in inputs):
                raise TypeError(f"{ufunc.__name__}: {_NOT_AN_ARRAY}")
            return NotImplemented
        given = *inputs[:2], *options.get("out", ())
        return hooks.matmul(*given, dtype=options.get("dtype"))

    def __array__(self, dtype: object = None, copy: object = None) -> Array:
        raise TypeError(_NOT_AN_ARRAY)

    def __sizeof__(self) -> int:
        return self.nbytes

    def __reduce__(self) -> tuple[Any, ...]:
        return vars(copyreg)["__newobj__"], (Packed,), self.tobytes()

    def __setstate__(self, content: bytes) -> None:
        restored = _restore(content)
        Packed.__init__(self, restored._bytes, restored._header)

    def __repr__(self) -> str:
        options = f"format={self.format!r}, side={self.side!r}, activations={self.activations!r}"
        return f"Packed(shape={self.shape}, dtype={self.dtype}, {options})"


Operand: TypeAlias = Array | Packed


def within(memory: Array, part: Part) -> Packed:
    return Packed(memory[part.offset :], part.header)


def _first_deferred(index: Any) -> Deferred | None:
    entries = index if type(index) is tuple else (index,)
    return next((entry for entry in entries if isinstance(entry, Deferred)), None)


def as_operand(value: Any) -> Operand:
    return value if type(value) is Packed else as_array(value)


def from_buffer(buffer: Any) -> Packed:
    """Wrap the bytes that `pack(..., out=buffer)` wrote, without a copy, in any process."""
    memory = as_bytes("from_buffer", buffer)
    header = parse_header(memory)
    return Packed(memory[: header.nbytes], header)


def stacked(matrices: Sequence[Packed]) -> Packed:
    """A stack of copies. All must have the same header."""
    one = matrices[0]._header
    header = one._replace(shape=(len(matrices), *one.shape), apart=None)
    memory, lines = aligned_bytes(header.nbytes), PER_LINE * math.prod(one.stored_shape[:-1])
    memory[: header.data_offset] = np.frombuffer(header.to_bytes(), np.uint8)
    memory[header.data_end :] = 0
    for start, own, size in (
        (header.data_offset, one.data_offset, one.data_end - one.data_offset),
        (header.sums_offset, one.sums_offset, lines * one.has_sums),
        (header.scales_offset, one.scales_offset, lines * (one.format == "int8")),
    ):
        for number, x in enumerate(matrices):
            memory[start + number * size :][:size] = x._memory()[own:][:size]
    return Packed(memory, header)


def for_this_machine(packed: Packed) -> Packed:
    """`packed`, or else the same values in the layout and alignment that suit this machine."""
    old = new = packed._header
    if isinstance(old.layout, Panels):
        *_, lines, depth = old.stored_shape
        panels = choose_panels(old.layout.element, lines, depth, selection.current(), old.format)
        new = old._replace(layout=panels)
    if new != old:
        return Packed(hooks.repacked(old, new, packed._bytes), new)
    if packed._bytes.ctypes.data % CACHE_LINE:
        memory = aligned_bytes(old.nbytes)
        memory[:] = packed._bytes
        return Packed(memory, old)
    return packed


def _restore(content: bytes) -> Packed:
    """Released pickles name it."""
    return for_this_machine(from_buffer(content))
