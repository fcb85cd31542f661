"""Memory for a cache that is made anew for each token."""

import bisect
import weakref

import numpy as np
import torch

from matmill.arguments import tensor_as_array
from matmill.cpu.runtime.memory import aligned_bytes
from matmill.formats.elements import Array
from matmill.torch.arrays import NUMPY_TYPES

#: All the memory that is lent, by its address.
_lent: dict[int, Array] = {}
_NOTHING = np.empty(0, np.uint8)


class Recycler:
    """Fresh pages cost four times as much as copying into them, so the last but one is reused.

    Nothing is kept once all that it has lent has come back.
    """

    def __init__(self) -> None:
        self._spare: list[Array] = []
        self._own: set[int] = set()

    def lend(self, size: int) -> Array:
        """Bytes that come back when no view of them is left."""
        try:
            memory = self._spare.pop()
        except IndexError:
            memory = aligned_bytes(size)
        if memory.size != size:
            memory = aligned_bytes(size)
        loan = np.frombuffer(memory.data, np.uint8)  # Its views hold it, and not `memory`.
        self._own.add(address := memory.ctypes.data)
        _lent[address] = memory
        weakref.finalize(loan, self._take_back, address).atexit = False
        return loan

    def _take_back(self, address: int) -> None:
        self._own.discard(address)
        memory = _lent.pop(address)
        self._spare = [memory] if self._own else []


def with_room(tensors: list[torch.Tensor], sizes: list[int]) -> list[Array]:
    """Flat arrays of those sizes that begin with the tensors' items.

    A cache that the last token's program has made lies in lent memory, which has the room.
    """
    blocks, arrays = sorted(_lent.copy().items()), []
    starts = [start for start, _ in blocks]
    for tensor, size in zip(tensors, sizes, strict=True):
        address, dtype = tensor.data_ptr(), NUMPY_TYPES[tensor.dtype]
        number = bisect.bisect(starts, address) - 1
        start, memory = blocks[number] if number >= 0 else (0, _NOTHING)
        if address + size * dtype.itemsize <= start + memory.size and tensor.is_contiguous():
            arrays.append(np.ndarray(size, dtype, memory, address - start))
        else:
            arrays.append(np.empty(size, dtype))
            arrays[-1][: tensor.numel()].reshape(tensor.shape)[...] = tensor_as_array(tensor)
    return arrays
