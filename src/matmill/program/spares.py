"""Memory that a stage keeps for its next call. To clear new pages takes a fifth of some calls."""

import math
import weakref
from collections import deque

import numpy as np

from matmill.formats.elements import Array, DType
from matmill.layout.axes import Shape

#: Below this size, the allocator reuses its own pages.
WORTH_KEEPING = 4 << 20
#: Memory is kept up to a limit. Unless it is small, a call that needs far less frees it, so that
#: memory follows the work.
_SMALL, _LARGEST, _FACTOR = 64 << 20, 512 << 20, 4


class Spare:
    """Room for one block of bytes that is out of use."""

    def __init__(self) -> None:
        self._blocks = deque[Array](maxlen=1)

    def take(self, size: int, small: int = _SMALL) -> Array:
        """At least so many bytes: the kept ones, if they suit."""
        try:
            if size <= len(block := self._blocks.pop()) <= max(_FACTOR * size, small):
                return block
            del block
        except IndexError:
            pass
        return np.empty(size, np.uint8)

    def keep(self, block: Array) -> None:
        if len(block) <= _LARGEST:
            self._blocks.append(block)

    def lend(self, shape: Shape, dtype: DType) -> Array:
        """An array whose memory comes back when it and all its views are gone."""
        block = self.take(size := math.prod(shape) * dtype.itemsize, 0)
        # Views refer to the last array before a base of another type.
        root = np.frombuffer(block.data, np.uint8, size)
        weakref.finalize(root, self.keep, block)
        return root.view(dtype).reshape(shape)
