"""A model's graphs, as the translator takes them: checked, in order, and with arrays."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from matmill.formats.elements import Array
from matmill.lazy import lazy

#: The translator's own operator, which runs its attribute `body`. No file can name it.
CALL = "<call>"


@dataclass(eq=False)
class Node:
    #: Like "Conv", or "com.microsoft.Gelu".
    operator: str
    #: "" stands for an input or an output that is left out.
    inputs: Sequence[str]
    outputs: Sequence[str]
    attributes: Mapping[str, Any] = field(default_factory=dict)
    #: Of its domain.
    opset: int = 0
    #: The `NodeProto`, if it comes from a file.
    proto: Any = None

    @lazy
    def graphs(self) -> list["Graph"]:
        return [x for x in self.attributes.values() if type(x) is Graph]

    @lazy
    def captured(self) -> list[str]:
        """The names from around it that its graphs use."""
        return list(dict.fromkeys(name for x in self.graphs for name in x.free))

    def __str__(self) -> str:
        name = (self.proto and self.proto.name) or next(filter(None, self.outputs), "")
        return f"{self.operator} node {name!a:.80}"


@dataclass(eq=False)
class Graph:
    inputs: Sequence[str]
    #: Each comes after those whose outputs it uses.
    nodes: Sequence[Node]
    outputs: Sequence[str]
    constants: Mapping[str, Array] = field(default_factory=dict)
    #: The `ValueInfoProto` of each output, if it comes from a file.
    declared: Sequence[Any] = ()

    @lazy
    def free(self) -> list[str]:
        """The names that it uses, but does not define."""
        own = {"", *self.inputs, *self.constants, *(y for x in self.nodes for y in x.outputs)}
        used = (*(y for x in self.nodes for y in (*x.inputs, *x.captured)), *self.outputs)
        return [name for name in dict.fromkeys(used) if name not in own]
