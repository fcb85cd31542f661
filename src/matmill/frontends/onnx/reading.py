"""Reads the graphs of a `ModelProto`, and refuses what is malformed."""

import graphlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import onnx
from onnx import AttributeProto

from matmill.formats.elements import Array
from matmill.frontends.onnx.nodes import CALL, Graph, Node
from matmill.weights.files.onnx import TensorReader

#: With all functions expanded. A model of 100 layers has a tenth.
MOST_NODES = 200_000
#: Of loops, branches and functions within one another.
MOST_DEPTH = 32
_CONSTANT_TYPES = {"value_float": "f4", "value_floats": "f4", "value_int": "i8", "value_ints": "i8"}

Opsets = Mapping[str, int]


def opsets_of(imports: Sequence[Any]) -> dict[str, int]:
    return {_domain(x.domain): x.version for x in imports}


class Reader:
    def __init__(self, tensors: TensorReader, functions: Sequence[Any] = ()) -> None:
        self._tensors, self._nodes, self._depth = tensors, 0, 0
        self._functions = {(_domain(x.domain), x.name, x.overload): x for x in functions}

    def graph(self, proto: Any, opsets: Opsets, given: Mapping[str, Any]) -> Graph:
        """`given` has the `AttributeProto`s of the function that it lies in."""
        constants = {x.name: self._tensors.array(x) for x in proto.initializer}
        constants |= {x.values.name: self._tensors.array(x) for x in proto.sparse_initializer}
        inputs, outputs = ([x.name for x in ports] for ports in (proto.input, proto.output))
        nodes = list(self._nodes_of(proto.node, constants, opsets, given))
        ordered = _in_order(nodes, {*inputs, *constants})
        ordered = _needed(list(_dequantizing_late(ordered, constants)), outputs)
        return Graph(inputs, ordered, outputs, constants, proto.output)

    def function(self, proto: Any, opsets: Opsets, given: Mapping[str, Any]) -> Graph:
        given = {x.name: x for x in proto.attribute_proto} | dict(given)
        opsets, constants = {**opsets, **opsets_of(proto.opset_import)}, dict[str, Array]()
        nodes = _in_order(
            list(self._nodes_of(proto.node, constants, opsets, given)), {*proto.input}
        )
        graph = Graph(proto.input, _needed(nodes, proto.output), proto.output, constants)
        for name in graph.free:
            raise ValueError(f"the function {proto.name!a:.80} uses {name!a:.80}, but lacks it")
        return graph

    def _nodes_of(
        self, protos: Any, constants: dict[str, Array], opsets: Opsets, given: Mapping[str, Any]
    ) -> Iterator[Node]:
        """Those that are constants go to `constants`."""
        self._nodes, self._depth = self._nodes + len(protos), self._depth + 1
        if self._nodes > MOST_NODES:
            raise ValueError(f"it has more than {MOST_NODES} nodes, with those of its functions")
        if self._depth > MOST_DEPTH:
            raise ValueError(f"its graphs and functions lie more than {MOST_DEPTH} deep")
        for proto in protos:
            node = self._node(proto, opsets, given)
            if node.operator != "Constant":
                yield node
            elif (
                len(node.outputs) != 1 or len(node.attributes) != 1 or node.outputs[0] in constants
            ):
                raise ValueError(f"the {node} must have one value, and a name of its own")
            else:
                ((name, value),) = node.attributes.items()
                constants[node.outputs[0]] = np.asarray(value, _CONSTANT_TYPES.get(name))
        self._depth -= 1

    def _node(self, proto: Any, opsets: Opsets, given: Mapping[str, Any]) -> Node:
        domain, ports = _domain(proto.domain), (_trimmed(proto.input), _trimmed(proto.output))
        bound = {
            x.name: given.get(x.ref_attr_name) if x.ref_attr_name else x for x in proto.attribute
        }
        attributes = {name: x for name, x in bound.items() if x is not None}
        if function := self._functions.get((domain, proto.op_type, proto.overload)):
            body = self.function(function, opsets, attributes)
            return Node(CALL, *ports, {"body": body}, 0, proto)
        if (
            not (type(proto.op_type) is str and proto.op_type.isidentifier())
            or domain not in opsets
        ):
            raise ValueError(
                f"it has an operator {proto.op_type!a:.80} of no opset that it imports"
            )
        if any(x.ref_attr_name for x in proto.attribute):
            proto = _with_attributes(proto, attributes)
        values = {name: self._value(x, opsets, given) for name, x in attributes.items()}
        operator = f"{domain}.{proto.op_type}" if domain else proto.op_type
        return Node(operator, *ports, values, opsets[domain], proto)

    def _value(self, attribute: Any, opsets: Opsets, given: Mapping[str, Any]) -> Any:
        match attribute.type:
            case AttributeProto.GRAPH:
                return self.graph(attribute.g, opsets, given)
            case AttributeProto.TENSOR:
                return self._tensors.array(attribute.t)
            case AttributeProto.SPARSE_TENSOR:
                return self._tensors.array(attribute.sparse_tensor)
            case AttributeProto.STRING:
                return attribute.s.decode(errors="replace")
            case AttributeProto.STRINGS:
                return [x.decode(errors="replace") for x in attribute.strings]
        return onnx.helper.get_attribute_value(attribute)


def _domain(name: str) -> str:
    return "" if name == "ai.onnx" else name


def _trimmed(names: Sequence[str]) -> list[str]:
    kept = list(names)
    while kept and not kept[-1]:
        kept.pop()
    return kept


def _with_attributes(proto: Any, attributes: Mapping[str, Any]) -> Any:
    new = onnx.helper.make_node(proto.op_type, proto.input, proto.output, proto.name)
    new.domain = proto.domain
    for name, attribute in attributes.items():
        new.attribute.append(attribute)
        new.attribute[-1].name = name
    return new


def _in_order(nodes: list[Node], given: set[str]) -> list[Node]:
    """The file's own order is kept if it will do."""
    makers: dict[str, int] = {}
    for number, node in enumerate(nodes):
        for name in filter(None, node.outputs):
            if name in makers or name in given:
                raise ValueError(f"it defines {name!a:.80} twice")
            makers[name] = number
    needs = [[makers[y] for y in (*x.inputs, *x.captured) if y in makers] for x in nodes]
    if all(earlier < number for number, own in enumerate(needs) for earlier in own):
        return nodes
    try:
        return [nodes[x] for x in graphlib.TopologicalSorter(dict(enumerate(needs))).static_order()]
    except graphlib.CycleError as error:
        raise ValueError(f"its graph has a cycle, through the {nodes[error.args[1][0]]}") from None


def _dequantizing_late(nodes: list[Node], constants: Mapping[str, Array]) -> Iterator[Node]:
    """Each user dequantizes for itself, so that bytes wait in memory, and not floats."""
    makers: dict[str, Node] = {}
    for number, node in enumerate(nodes):
        # No file's name is a tuple.
        own: dict[str, Any] = {x: (x, number) for x in node.inputs if x in makers}
        yield from (replace(makers[name], outputs=[new]) for name, new in own.items())
        node.inputs = [own.get(x, x) for x in node.inputs]
        yield node
        if node.operator == "DequantizeLinear" and not constants.keys() >= {*node.inputs[:1]}:
            makers.update(dict.fromkeys(filter(None, node.outputs[:1]), node))


def _needed(nodes: list[Node], outputs: Sequence[str]) -> list[Node]:
    """Without the nodes and the outputs that nothing uses."""
    used, kept = set(outputs), []
    for node in reversed(nodes):
        if not used.isdisjoint(filter(None, node.outputs)):
            used.update(node.inputs, node.captured)
            node.outputs = [name if name in used else "" for name in node.outputs]
            kept.append(node)
    return kept[::-1]
