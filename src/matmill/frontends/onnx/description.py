"""What a session knows of its model without parsing it, and the checks of a feed."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from matmill.arguments import as_array
from matmill.formats.elements import Array, has_element
from matmill.program.interface import shape_text


@dataclass(frozen=True)
class NodeArg:
    """An input or an output, as ONNX Runtime describes it."""

    __module__ = "matmill.onnx"

    name: str
    #: Like "tensor(float)".
    type: str
    #: Numbers, names, and None for a length that has neither. It is empty if the rank is unknown.
    shape: list[int | str | None]


@dataclass(frozen=True)
class ModelMetadata:
    __module__ = "matmill.onnx"

    producer_name: str
    graph_name: str
    domain: str
    description: str
    graph_description: str
    version: int
    custom_metadata_map: dict[str, str]


class Declared(NamedTuple):
    """An input or an output, as the file declares it."""

    name: str
    type: str
    #: NumPy's name for the type of its elements. An output may lack it.
    dtype: str
    shape: Sequence[int | str | None] | None

    def as_node_arg(self) -> NodeArg:
        return NodeArg(self.name, self.type, list(self.shape or ()))

    def checked(self, value: Any) -> Array:
        """In C order. A type without kernels is viewed as bytes."""
        dtype = np.dtype(self.dtype)
        try:
            array = np.array(value, dtype) if type(value) in (list, tuple) else as_array(value)
        except (TypeError, ValueError, OverflowError) as error:
            raise TypeError(f"the input {self.name!r} is no array of {dtype}: {error}") from None
        if array.dtype.newbyteorder("=") != dtype:
            raise TypeError(f"the input {self.name!r} is of {array.dtype}, but must be of {dtype}")
        if self.shape is not None:
            pairs = zip(self.shape, array.shape, strict=False)
            if len(self.shape) != array.ndim or any(type(x) is int and x != y for x, y in pairs):
                wanted = shape_text(["?" if x is None else x for x in self.shape])
                raise ValueError(
                    f"the input {self.name!r} has shape {array.shape}, but must have {wanted}"
                )
        array = np.require(array, dtype, ["C", "A", "E"])
        return array if has_element(dtype) else array.view(np.uint8)


class Description(NamedTuple):
    inputs: Sequence[Declared]
    #: The inputs that have initializers.
    optional: Sequence[Declared]
    outputs: Sequence[Declared]
    metadata: Mapping[str, Any]
    #: The operators that run in `onnx.reference`.
    rare: Sequence[str]

    @classmethod
    def from_json(cls, fields: Any) -> "Description":
        *ports, metadata, rare = fields
        inputs, optional, outputs = ([Declared(*x) for x in each] for each in ports)
        return cls(inputs, optional, outputs, metadata, rare)

    def fed(self, feed: Mapping[str, Any]) -> list[Declared]:
        """The inputs that a feed has, in order."""
        names = [x.name for x in self.inputs]
        if missing := [name for name in names if name not in feed]:
            raise ValueError(f"the feed lacks the input {', '.join(map(repr, missing))}")
        fed = [*self.inputs, *(x for x in self.optional if x.name in feed)]
        for name in feed.keys() - {x.name for x in fed}:
            raise ValueError(f"the model has no input {name!r}, but takes {names}")
        return fed
