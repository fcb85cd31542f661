"""An array on a GPU, whichever library it belongs to."""

import math
from abc import ABC, abstractmethod
from collections.abc import Hashable
from typing import Any, Self

from matmill.formats.elements import DType
from matmill.gpu.launch import Launch
from matmill.layout.axes import Shape, Strides
from matmill.layout.permutation import Permutation


class Resident(ABC):
    shape: Shape
    #: In bytes.
    strides: Strides
    itemsize: int
    #: The library's own.
    dtype: Any
    device: Any

    @property
    @abstractmethod
    def native(self) -> Any:
        """The array as its user knows it."""

    @property
    @abstractmethod
    def allocation(self) -> tuple[Hashable, int, int]:
        """Its memory's identity and size, and how far into that its first element lies."""

    @property
    def numpy_dtype(self) -> DType:
        dtype: DType = self.dtype
        return dtype

    def may_overlap(self, other: Self) -> bool:
        """Whether a copy to `other` must go by way of a new array."""
        return self.allocation[0] == other.allocation[0]

    def announce_write(self, function: str, name: str) -> None:  # noqa: B027
        """Tell its library, or raise if it cannot be written."""

    @abstractmethod
    def empty(self, shape: Shape, strides: Strides) -> Self:
        """A new array of this type on this device, with no gaps."""

    @abstractmethod
    def converted(self, dtype: Any) -> Self: ...

    @abstractmethod
    def plan(self, permutation: Permutation, destination: Self) -> Launch: ...

    @abstractmethod
    def run(self, launch: Launch, destination: Self) -> None:
        """Queue the copy from this array."""

    def bounds(self, start: int) -> tuple[int, int]:
        """Its first byte and the one after its last, if its first element lies at `start`."""
        ends = [(length - 1) * s for length, s in zip(self.shape, self.strides, strict=True)]
        low = start + sum(end for end in ends if end < 0)
        return low, start + sum(end for end in ends if end > 0) + self.itemsize

    def check_extent(self, name: str) -> None:
        _, size, start = self.allocation
        if min(self.shape, default=0) < 0 or math.prod(self.shape) * self.itemsize >= 1 << 62:
            raise ValueError(f"{name} has the impossible shape {self.shape}")
        low, high = self.bounds(start)
        if all(self.shape) and (low < 0 or high > size):
            raise ValueError(f"{name} covers bytes {low} to {high} of an allocation of {size}")
