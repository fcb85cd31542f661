"""The weights that the translator packs itself: in a format, or as integers."""

from collections.abc import Callable, Hashable
from functools import partial
from typing import Any, TypeVar, cast

from matmill.api.conv import pack_conv
from matmill.formats.catalog import has_scales
from matmill.formats.elements import BFLOAT16, Array, is_real
from matmill.typing import Format, Narrowing
from matmill.weights import policy
from matmill.weights.pack import pack
from matmill.weights.packed import Packed
from matmill.weights.packed_conv import PackedConv

_Made = TypeVar("_Made")


class Packer:
    """It packs each array once. None means that a weight is left to the program's own packing."""

    def __init__(self, format: Format | None, activations: Narrowing | None) -> None:
        self._format, self.activations = format, activations
        self._known: dict[Hashable, tuple[Any, Array]] = {}
        #: The rows of the longest table that the model looks up.
        self.vocabulary = 0

    def matrix(self, w: Array) -> Packed | None:
        if w.ndim != 2 or not w.size:
            return None
        if w.dtype.kind in "iu":
            return self.once(w, "bytes", lambda: pack(w)) if w.itemsize == 1 else None
        if not (is_real(w.dtype) and (self._format or self.activations)):
            return None
        format, activations = self._format, self.activations
        if w.shape[1] == self.vocabulary > len(w):
            format = policy.for_vocabulary(format, w.dtype == BFLOAT16)
            activations = activations if format == self._format or has_scales(format) else None
        return self.once(w, format, lambda: pack(w, format, activations=activations))

    def filter(self, w: Array, groups: int) -> PackedConv | None:
        if not is_real(w.dtype):
            return self.once(w, groups, lambda: pack_conv(w, groups=groups))
        format = policy.for_convolution(self._format, self.activations, w.shape, groups)
        if not (format or self.activations == "bf16"):
            return None
        make = partial(
            pack_conv, w, format, groups=groups, algorithm="auto", activations=self.activations
        )
        return self.once(w, groups, make)

    def once(self, w: Array, option: Hashable, make: Callable[[], _Made]) -> _Made:
        """The array is held, so that no other comes to lie in its place."""
        if (key := (w.ctypes.data, w.shape, w.strides, w.dtype, option)) not in self._known:
            self._known[key] = make(), w
        return cast(_Made, self._known[key][0])
