"""Splits Dynamo's graph: each run of nodes that have lowerings becomes one call of a segment."""

import operator
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import fx
from torch._subclasses import FakeTensor, FakeTensorMode

from matmill.frontends.torch.calls import Traced, leaves
from matmill.frontends.torch.nodes import SYMBOLIC, NodeReader, example_of, name_of
from matmill.frontends.torch.segments import Segment
from matmill.frontends.torch.tracing import Lacking, NodeTracer, spec_of

#: They change PyTorch's state, and neither read nor write a tensor.
_SWITCHES = frozenset(
    """_set_grad_enabled _enter_autocast _exit_autocast set_autocast_enabled set_autocast_dtype
    set_autocast_cache_enabled autocast_increment_nesting autocast_decrement_nesting
    clear_autocast_cache _log_api_usage_once""".split()
)


class Splitter(NodeReader):
    def __init__(self, module: fx.GraphModule) -> None:
        self.graph = fx.Graph()
        #: Why, for each node that stays PyTorch's.
        self.in_pytorch: list[str] = []
        self._symbols = dict(_symbols_of(module.graph))
        self._examples = {x: example_of(node).node.hint for x, node in self._symbols.items()}
        fakes = (x for node in module.graph.nodes for x in leaves(example_of(node)))
        mode = next((x.fake_mode for x in fakes if type(x) is FakeTensor), None)
        super().__init__(NodeTracer(mode or FakeTensorMode(), self._examples))
        #: The nodes of the new graph, by those of the old.
        self._copies: dict[fx.Node, fx.Node] = {}
        self._switched: dict[fx.Node, Any] = {}
        self._begin()
        with _switches_restored():
            for node in module.graph.nodes:
                self._add(node)

    def _begin(self) -> None:
        """An empty segment."""
        self._calls, self._own = [], {}
        #: The results of earlier nodes that it reads.
        self._outer: dict[fx.Node, Any] = {}

    def _add(self, node: fx.Node) -> None:
        if callable(node.target) and name_of(node) in _SWITCHES:
            arguments = fx.map_arg(node.args, self._switched.__getitem__)
            self._switched[node] = node.target(*arguments, **node.kwargs)
        elif node.op == "output":
            self._end()
        elif node.op not in ("placeholder", "get_attr"):
            try:
                self._own[node] = self._traced(node)
                return
            except Lacking as lack:
                if not _picks_a_result(node):
                    self.in_pytorch.append(lack.operator or f"{name_of(node)}: {lack}")
                self._end()
        self._copies[node] = self.graph.node_copy(node, self._copies.__getitem__)

    def _operand(self, x: Any) -> Any:
        if not isinstance(x, fx.Node):
            return x
        if x in self._own:
            return self._own[x]
        if x not in self._outer:
            example = example_of(x)
            if not isinstance(example, (torch.Tensor, *SYMBOLIC)):
                raise Lacking("an argument is neither a tensor nor a length")
            is_number = isinstance(example, SYMBOLIC)
            operand = self._tracer.number(example) if is_number else Traced(spec_of(example))
            self._tracer.check_known(operand)
            self._outer[x] = operand
        return self._outer[x]

    def _end(self) -> None:
        """Call the segment, and start another."""
        wanted = [x for x in self._own if not all(user in self._own for user in x.users)]
        if wanted or any(call.writes for call in self._calls):
            sources = {x: node for node, x in self._outer.items()}
            guarded = {x for x, node in sources.items() if node.op == "placeholder"}
            segment = Segment(self._calls, [self._own[x] for x in wanted], guarded)
            given = [self._symbols[x] for x in segment.symbols]
            given += [sources[x] for x in segment.inputs]
            results = self.graph.call_function(segment, tuple(self._copies[x] for x in given))
            for number, node in enumerate(wanted):
                self._copies[node] = self.graph.call_function(operator.getitem, (results, number))
        self._begin()


def _symbols_of(graph: fx.Graph) -> Iterator[tuple[Any, fx.Node]]:
    """Dynamo passes each length that varies as an argument of its own."""
    for node in graph.nodes:
        if node.op == "placeholder" and type(length := example_of(node)) is torch.SymInt:
            symbol = length.node._expr  # Before any that it was found to equal took its place.
            if symbol.is_Symbol and length.node.hint is not None:
                yield symbol, node


def _picks_a_result(node: fx.Node) -> bool:
    """Whether the node picks one result of an operator that has several."""
    source = node.all_input_nodes[0] if node.target is operator.getitem else None
    return source is not None and not isinstance(example_of(source), torch.Tensor)


@contextmanager
def _switches_restored() -> Iterator[None]:
    autocast = torch.autocast(
        "cpu", torch.get_autocast_dtype("cpu"), torch.is_autocast_enabled("cpu")
    )
    with torch.set_grad_enabled(torch.is_grad_enabled()), autocast:
        yield
