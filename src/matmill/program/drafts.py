"""Lowers a request to planned steps, without compiling any kernel."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from matmill.compiler.buffers import BufferGraph, Tensor, current, owner_of
from matmill.compiler.builder import Builder
from matmill.compiler.jobs.actions import this_machine
from matmill.compiler.lowering import lower
from matmill.compiler.ops.stores import ordered_copy
from matmill.compiler.pipeline import Lowered
from matmill.cpu.runtime.fingerprint import MOST_ARGUMENTS, TWIN
from matmill.ir.graph import Graph, Number, Operand, Unsupported
from matmill.program import natives
from matmill.program.families import CallSignature, argument_type, first_words

#: build(ir, values, *options) adds a call's operations to the IR, and gives its results. The
#: values are those of the arrays, and then the integers.
Build: TypeAlias = Callable[..., Sequence[Operand]]
OBJECT = np.dtype(object)
#: What an operation raises for arguments that do not suit it.
ERRORS = (ValueError, TypeError, IndexError, ArithmeticError)


class Request(NamedTuple):
    source: Graph | Build
    options: tuple[Any, ...]
    #: ndarrays, `Packed` operands or None.
    arguments: Sequence[Any]
    #: The values of the graph's `Number`s, by their names.
    numbers: Sequence[Any] = ()
    #: Those that sizes may depend on.
    integers: tuple[int, ...] = ()


class Draft:
    """The planned steps of a request. Making one raises `Unsupported` if no program can."""

    def __init__(
        self, request: Request, signature: CallSignature, overlaps: bytes, graph: Any = None
    ) -> None:
        """Without a `graph`, the signature has exact sizes, and the request's source is used."""
        if len(request.arguments) > MOST_ARGUMENTS:
            raise ValueError(f"a program has more than {MOST_ARGUMENTS} arrays")
        self.request, self.signature = request, signature
        self.buffers = BufferGraph(len(request.arguments), overlaps, _twins(request.arguments))
        source = graph or request.source
        if isinstance(source, Graph):
            try:
                environment = lower(source, self.buffers, signature.arguments, signature.integers)
                self.graph, self.outputs = source, environment.operand(source.outputs)
            except ERRORS as error:  # Its front end raises that where it belongs.
                raise Unsupported from error
        else:
            ir = built(request, self.buffers)
            self.graph, self.outputs = ir.graph, ir.example.operand(ir.graph.outputs)
        self.outputs = tuple(_outside_the_code(self.buffers, x) for x in self.outputs)
        for x in self.outputs:
            if type(x) is Number:  # It is computed with the numbers, before the program runs.
                self.buffers.number(x.name, OBJECT)
        self.written = sorted(node.detail for node in self.buffers.written_inputs())
        tensors = [current(x) for x in self.outputs if type(x) is Tensor]
        self.lowered = Lowered(self.buffers, tensors, this_machine())


def built(request: Request, buffers: BufferGraph) -> Builder:
    assert callable(request.source)
    ir = Builder(buffers)
    values = [ir.input(argument_type(x)) for x in request.arguments]
    values += map(ir.integer, request.integers)
    ir.graph.outputs = tuple(request.source(ir, values, *request.options))
    return ir


def _outside_the_code(buffers: BufferGraph, x: Any) -> Any:
    """Literals and sizes lie in a program's own bytes, of which a caller gets no view."""
    is_inside = type(x) is Tensor and owner_of(x.node).operation in ("literal", "size")
    return ordered_copy(buffers, x, x.dtype, "K") if is_inside else x


def _twins(arguments: Sequence[Any]) -> set[int]:
    """The arrays that start where the argument before them does."""
    words = memoryview(natives.fingerprint(*arguments)).cast("q")
    pairs = enumerate(zip(arguments, first_words(arguments), strict=False))
    return {number for number, (x, start) in pairs if type(x) is np.ndarray and words[start] & TWIN}
