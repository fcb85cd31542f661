"""Turns the nodes of an FX graph into ATen calls."""

import operator
from typing import Any

import torch
from torch import fx

from matmill.frontends.torch.calls import (
    AtenCall,
    Block,
    Symbolic,
    Traced,
    leaves,
    mapped,
    values_in,
)
from matmill.frontends.torch.tracing import Lacking, NodeTracer, spec_of

_CONTROL = ("cond", "while_loop")
SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)


def example_of(node: fx.Node) -> Any:
    return node.meta.get("example_value", node.meta.get("val"))  # Dynamo's, or torch.export's.


def name_of(node: fx.Node) -> str:
    return getattr(node.target, "__name__", str(node.target))


def module_of(attribute: Any) -> Any:
    """The graph that a "get_attr" node names."""
    return operator.attrgetter(attribute.target)(attribute.graph.owning_module)


class NodeReader:
    def __init__(self, tracer: NodeTracer) -> None:
        self._tracer = tracer
        self._calls: list[AtenCall] = []
        #: The results of the nodes that those calls are for.
        self._own: dict[fx.Node, Any] = {}

    def _operand(self, x: Any) -> Any:
        return self._own[x] if isinstance(x, fx.Node) else x

    def _traced(self, node: fx.Node) -> Any:
        example, target = example_of(node), node.target
        if isinstance(example, SYMBOLIC):  # PyTorch has worked it out.
            return self._tracer.number(example)
        if isinstance(target, torch._ops.HigherOrderOperator) and target.__name__ in _CONTROL:
            return self._control(node)
        if node.op == "call_module" or isinstance(target, torch._ops.HigherOrderOperator):
            raise Lacking("it calls other graphs")
        arguments = mapped(self._operand, (tuple(node.args), dict(node.kwargs)))
        is_constant = not {Traced, Symbolic}.intersection(map(type, leaves(arguments)))
        if is_constant and callable(target) and target.__module__ == operator.add.__module__:
            return target(*arguments[0])
        gives_tensors = any(isinstance(x, (torch.Tensor, *SYMBOLIC)) for x in leaves(example))
        if not (gives_tensors or target is operator.setitem):
            raise Lacking("it gives no tensor")

        def method(x: Any, *rest: Any, **options: Any) -> Any:
            return getattr(x, str(target))(*rest, **options)

        function = target if callable(target) else method
        calls, result = self._tracer.trace(target, function, arguments)
        expected = [x.dtype for x in leaves(example) if isinstance(x, torch.Tensor)]
        if gives_tensors and [x.spec.dtype for x in values_in(result)] != expected:
            raise Lacking("autocast changes its parts")
        self._calls += calls
        return result

    def _control(self, node: fx.Node) -> Any:
        """A branch or a loop, all of whose nodes have lowerings."""
        is_loop, (first, second, *rest) = name_of(node) == "while_loop", node.args
        graphs, operands = (
            ((first, second), rest) if is_loop else ((second, rest[0]), (first, rest[1]))
        )
        decisive, fixed = mapped(self._operand, tuple(operands))
        carried = list(decisive) if is_loop else []
        if node.kwargs or any(type(x) is not Traced for x in leaves(decisive)):
            raise Lacking("it does not depend on tensors alone")
        blocks = [self._block(x, [*carried, *fixed]) for x in graphs]
        results = [Traced(spec_of(x)) for x in example_of(node)]
        self._tracer.check_known(results)
        arguments = (*blocks, decisive, fixed) if is_loop else (decisive, *blocks, fixed)
        self._calls.append(AtenCall(node.target, arguments, {}, results))
        return results

    def _block(self, attribute: Any, given: list[Any]) -> Block:
        module = module_of(attribute)
        parameters = [Traced(x.spec) if type(x) is Traced else x for x in given]
        *nodes, output = module.graph.nodes
        inputs = [node for node in nodes if node.op == "placeholder"]
        outer = self._calls, self._own
        self._calls, self._own = [], dict(zip(inputs, parameters, strict=True))
        try:
            for node in nodes:
                if node.op.startswith("call"):
                    self._own[node] = self._traced(node)
            results, calls = list(leaves(mapped(self._operand, output.args))), self._calls
        finally:
            self._calls, self._own = outer
        if any(type(x) is not Traced for x in results):
            raise Lacking("it gives more than tensors")
        return Block(module, parameters, calls, results)
