"""How each operator is run: by a lowering, as the function that defines it, or not at all."""

import inspect
from collections.abc import Callable, Iterator
from functools import cache
from typing import Any

import onnx

from matmill.frontends.onnx.lowerings import LOWERINGS
from matmill.frontends.onnx.nodes import Graph, Node
from matmill.frontends.onnx.reading import Reader, opsets_of
from matmill.frontends.onnx.reference import RARE
from matmill.frontends.onnx.site import Site
from matmill.frontends.onnx.tasks import Inlined
from matmill.frontends.onnx.tensors import Tensor
from matmill.weights.files.onnx import TensorReader

#: The opsets whose operators the lowerings know. A later one may change what an operator means.
OLDEST, NEWEST = 7, 29


def lowering_of(node: Node) -> Callable[..., Any] | None:
    """None if it runs between stages."""
    if node.operator in RARE:
        return None
    return _lowered if _binds(*_form_of(node)) else _as_function


def _lowered(site: Site, /, *inputs: Tensor, **attributes: Any) -> Any:
    made = LOWERINGS[site.node.operator](site, *inputs, **attributes)
    return _as_function(site, *inputs) if made is NotImplemented else made


def nodes_in(graph: Graph) -> Iterator[Node]:
    for node in graph.nodes:
        yield node
        for inner in node.graphs:
            yield from nodes_in(inner)


def lack_of(node: Node) -> str:
    """What is to be named if it cannot be run, or else nothing. If it is malformed, it raises."""
    schema = _schema(node.operator, node.opset)
    if schema:
        _check(node, schema)
    if schema and not schema.domain and not _is_known(schema):
        return f"{node.operator} of opset {node.opset}"
    if _binds(*_form_of(node)) or (schema and (node.operator in RARE or is_function(schema))):
        return ""
    if node.operator not in LOWERINGS:
        return node.operator
    known = inspect.signature(LOWERINGS[node.operator]).parameters
    others = [name for name in node.attributes if name not in known]
    return f"{node.operator} with {', '.join(others) or f'{len(node.inputs)} inputs'}"


def _is_known(schema: Any) -> bool:
    """An operator of an older opset will do if it had not changed by the oldest."""
    at_oldest = _schema(schema.name, OLDEST)
    return bool((at_oldest.since_version if at_oldest else 0) <= schema.since_version <= NEWEST)


def is_function(schema: Any) -> bool:
    return bool(schema.has_function or schema.has_context_dependent_function)


def _check(node: Node, schema: Any) -> None:
    faults = []
    if not schema.min_input <= len(node.proto.input) <= schema.max_input:
        faults.append(f"{len(node.inputs)} inputs")
    if len(node.outputs) > schema.max_output:
        faults.append(f"{len(node.outputs)} outputs")
    required = (name for name, x in schema.attributes.items() if x.required)
    faults += [f"no attribute {name!r}" for name in required if name not in node.attributes]
    for x in node.proto.attribute:
        if x.name not in schema.attributes or x.type != int(schema.attributes[x.name].type):
            faults.append(f"an attribute {x.name!a:.40} that it does not take")
    if faults:
        raise ValueError(f"the {node} has {faults[0]}")


def _form_of(node: Node) -> tuple[str, int, tuple[str, ...]]:
    return node.operator, len(node.inputs), tuple(node.attributes)


@cache
def _binds(operator: str, inputs: int, attributes: tuple[str, ...]) -> bool:
    """A lowering's parameters are the operator's inputs and attributes, as far as it knows them."""
    try:
        inspect.signature(LOWERINGS[operator]).bind(
            *[None] * (1 + inputs), **dict.fromkeys(attributes)
        )
    except (KeyError, TypeError):
        return False
    return True


@cache
def _schema(operator: str, opset: int) -> Any:
    domain, _, name = operator.rpartition(".")
    try:
        return onnx.defs.get_schema(name, min(max(opset, 0), 1 << 30), domain)
    except onnx.defs.SchemaError:
        return None


def _as_function(site: Site, /, *inputs: Tensor, **attributes: Any) -> Inlined:
    node, function = site.node, onnx.FunctionProto()
    schema = _schema(node.operator, node.opset)
    versions = schema.context_dependent_function_opset_versions or schema.function_opset_versions
    version = max((x for x in versions if x <= node.opset), default=min(versions))
    if schema.has_context_dependent_function:
        types = [_type_of(x).SerializeToString() for x in inputs]
        build = schema.get_context_dependent_function_with_opset_version
        try:
            function.ParseFromString(build(version, node.proto.SerializeToString(), types))
        except RuntimeError as error:
            raise ValueError(str(error)) from None
    else:
        function.ParseFromString(schema.get_function_with_opset_version(version))
    if not function.node:
        raise ValueError("ONNX does not define it for these inputs and attributes")
    defined = {name for x in function.node for name in x.output}
    function.output[:] = [name if name in defined else "" for name in function.output]
    given = {name: x.default_value for name, x in schema.attributes.items() if x.default_value.name}
    given |= {x.name: x for x in node.proto.attribute}
    opsets = {"": NEWEST if schema.domain else version, **opsets_of(function.opset_import)}
    graph = Reader(TensorReader(None)).function(function, opsets, given)
    for lack in filter(None, map(lack_of, nodes_in(graph))):
        raise NotImplementedError(f"its definition has {lack}")
    return Inlined(graph, inputs)


def _type_of(x: Tensor) -> Any:
    """Some definitions differ by the ranks, or by the lengths that are constant."""
    if x is None:
        return onnx.TypeProto()
    first = x[0] if type(x) is list else x
    code = onnx.helper.np_dtype_to_tensor_dtype(first.dtype)
    tensor = onnx.helper.make_tensor_type_proto(
        code, [n if type(n) is int else None for n in first.shape]
    )
    return onnx.helper.make_sequence_type_proto(tensor) if type(x) is list else tensor
