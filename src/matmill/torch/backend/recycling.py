"""Memory for a cache that is made anew for each token."""

import weakref

import numpy as np

from matmill.cpu.runtime.memory import aligned_bytes
from matmill.formats.elements import Array


class Recycler:
    """Fresh pages cost four times as much as copying into them, so the last but one is reused.

    Nothing is kept once all that it has lent has come back.
    """

    def __init__(self) -> None:
        self._spare: list[Array] = []
        self._lent: set[int] = set()

    def lend(self, size: int) -> Array:
        """Bytes that come back when no view of them is left."""
        try:
            memory = self._spare.pop()
        except IndexError:
            memory = aligned_bytes(size)
        if memory.size != size:
            memory = aligned_bytes(size)
        loan = np.frombuffer(memory.data, np.uint8)  # Its views hold it, and not `memory`.
        self._lent.add(id(memory))
        weakref.finalize(loan, self._take_back, memory).atexit = False
        return loan

    def _take_back(self, memory: Array) -> None:
        self._lent.discard(id(memory))
        self._spare = [memory] if self._lent else []
