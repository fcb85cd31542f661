"""Translates an `ExportedProgram` to the IR, with the conditions under which it holds."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import nullcontext
from types import SimpleNamespace
from typing import Any

import torch
from torch import fx
from torch._subclasses import FakeTensor, FakeTensorMode
from torch.export.graph_signature import InputKind, OutputKind
from torch.fx.experimental.symbolic_shapes import SYMPY_INTERP
from torch.utils import _pytree as pytree

from matmill.arguments import rehearsal, tensor_as_array
from matmill.compiler.buffers import ArrayType, BufferGraph
from matmill.compiler.builder import Builder
from matmill.frontends.exporting.folding import TracedGraph
from matmill.frontends.torch.building import Translator
from matmill.frontends.torch.calls import Symbolic, Traced, leaves, mapped, needed, values_in
from matmill.frontends.torch.lengths import Lengths
from matmill.frontends.torch.nodes import NodeReader, example_of, module_of, name_of
from matmill.frontends.torch.tracing import Lacking, NodeTracer, spec_of
from matmill.ir.graph import Unsupported, Value
from matmill.layout.axes import compact_strides, dense_strides
from matmill.layout.sizes import hint, maximum, minimum, same
from matmill.program.families import argument_type
from matmill.program.interface import Nesting
from matmill.torch.arrays import NUMPY_TYPES
from matmill.torch.tensors import PackedTensor
from matmill.weights.packed_conv import PackedConv, parts

#: They say again what the example's types and the guards do.
_REDUNDANT = ("_assert_tensor_metadata", "sym_constrain_range", "_guards_fn")
_WRAPPERS = ("wrap_with_set_grad_enabled", "wrap_with_autocast")


def tensor_inputs(program: Any) -> dict[str, fx.Node]:
    """The placeholders of the tensors that a caller passes, by their names."""
    nodes = {x.name: x for x in program.graph.nodes if x.op == "placeholder"}
    specs = (x for x in program.graph_signature.input_specs if x.kind == InputKind.USER_INPUT)
    given = {x.arg.name: nodes[x.arg.name] for x in specs}
    return {name: x for name, x in given.items() if isinstance(example_of(x), torch.Tensor)}


def example_length(x: Any) -> int:
    """Without the guard that `int` would leave."""
    return x if type(x) is int else int(x.node.hint)


def linear_form(expression: Any) -> tuple[Any, int, int]:
    """(core, scale, shift), such that it is scale * core + shift, with a scale above 0."""
    shift, rest = expression.as_coeff_Add()
    scale, core = rest.as_coeff_Mul()
    is_linear = core.is_Symbol and scale.is_Integer and scale > 0 and shift.is_Integer
    return (core, int(scale), int(shift)) if is_linear else (expression, 1, 0)


def translated(program: Any, names: Mapping[str, int], nesting: Nesting) -> TracedGraph:
    """`names` has the place of each output among the graph's."""
    if any(x.kind != OutputKind.USER_OUTPUT for x in program.graph_signature.output_specs):
        raise Unsupported("it changes a buffer or an input, but a program only gives new arrays")
    ir, nodes = Builder(BufferGraph(0)), list(tensor_inputs(program).values())
    fakes = list(map(example_of, nodes))
    inputs = [ir.input(_type_of(x)) for x in fakes]
    axes = [
        pair
        for x, y in zip(fakes, inputs, strict=True)
        for pair in zip(x.shape, y.shape, strict=True)
    ]
    lengths = Lengths(dict(_symbols(axes)))
    examples = {symbol: hint(size) for symbol, size in lengths.symbols.items()}
    mode = next((x.fake_mode for x in fakes if type(x) is FakeTensor), None) or FakeTensorMode()
    reader = _Reader(NodeTracer(mode, examples), lengths)
    outputs = reader.read(program.graph)
    _add_guards(program, mode.shape_env, lengths, axes)

    calls = needed(reader.calls, values_in(outputs))
    translator = Translator(ir, lengths, {x.result.base for x in calls if x.writes}, ())
    for node, value in zip(nodes, inputs, strict=True):
        translator.bind(reader.placeholders[node.name], value)
    held: dict[int, Any] = {}
    used = {*values_in(outputs), *(x for call in calls for x in call.inputs)}
    for name, tensor in _held_tensors(program):
        if (traced := reader.placeholders.get(name)) in used:
            assert traced
            translator.bind(traced, _hold(ir, tensor, held))
    for call in calls:
        try:
            translator.add(call)
        except Unsupported:
            raise Unsupported(f"it has no kernels for {call.operator} with its arguments") from None
    results = [translator.values[x] if type(x) is Traced else lengths.of(x) for x in outputs]
    return TracedGraph(ir, inputs, held, {x: results[i] for x, i in names.items()}, nesting)


def _type_of(fake: torch.Tensor) -> ArrayType:
    shape, dtype = tuple(map(example_length, fake.shape)), NUMPY_TYPES[fake.dtype]
    return ArrayType(shape, dense_strides(shape, dtype.itemsize), dtype, True)


def _symbols(axes: Sequence[tuple[Any, int]]) -> Iterator[tuple[Any, int]]:
    """Each of PyTorch's symbols with a size of ours. A later pair for a symbol is the plainer."""
    forms = [(*linear_form(x.node.expr), size) for x, size in axes if type(x) is not int]
    for core, scale, shift, size in sorted(forms, key=lambda x: x[1:3] == (1, 0)):
        if core.is_Symbol:
            yield core, (size - shift) // scale


def _add_guards(program: Any, shapes: Any, lengths: Lengths, axes: Sequence[Any]) -> None:
    """Make the graph hold only where all that PyTorch has assumed of the sizes does."""
    if not lengths.symbols:
        return
    conditions = [shapes.replace(guard.expr) for guard in shapes.guards]
    try:
        for theirs, ours in axes:
            same(theirs if type(theirs) is int else lengths.size(theirs.node.expr), ours)
        for condition in dict.fromkeys(conditions):
            if condition.free_symbols:
                lengths.holds(condition)
        if not conditions:
            _add_saved_guards(program, [ours for _, ours in axes])
    except KeyError:
        raise Unsupported("it has a size that does not follow from those of its inputs") from None


def _add_saved_guards(program: Any, lengths: Sequence[int]) -> None:
    """A program from `torch.export.load` has them only as the Python that its module runs."""
    remaining, nodes = iter(lengths), tensor_inputs(program)

    def described(name: str) -> Any:
        shape = tuple(next(remaining) for _ in example_of(nodes[name]).shape)
        strides = compact_strides(shape, 1)
        return SimpleNamespace(size=lambda: shape, stride=lambda: strides, storage_offset=int)

    specs = (x.arg for x in program.graph_signature.input_specs if x.kind == InputKind.USER_INPUT)
    given = [described(x.name) if x.name in nodes else getattr(x, "value", None) for x in specs]
    args, kwargs = pytree.tree_unflatten(given, program.call_spec.in_spec)
    names = program.module_call_graph[0].signature.forward_arg_names or ()
    scope = {**SYMPY_INTERP, "math": math, "min": minimum, "max": maximum}
    scope["L"] = {**dict(zip(names, args, strict=False)), **kwargs}
    for text in getattr(program, "_guards_code", ()):
        bool(eval(text, scope))


def _held_tensors(program: Any) -> Iterator[tuple[str, torch.Tensor]]:
    tensors = {**program.state_dict, **program.constants}
    for spec in program.graph_signature.input_specs:
        if isinstance(tensor := tensors.get(spec.target), torch.Tensor):
            yield spec.arg.name, tensor


def _hold(ir: Builder, tensor: Any, held: dict[int, Any]) -> Any:
    """What a lowering is given for a parameter or a buffer."""

    def value_of(x: Any) -> Value | None:
        value: Value | None = ir.input(argument_type(x))
        if value:
            held[value.number] = x
        return value

    if type(tensor) is not PackedTensor:
        with rehearsal():  # The array then keeps its tensor's memory.
            return value_of(tensor_as_array(tensor))
    packed = tensor._weight.packed
    if isinstance(packed, PackedConv):
        return tuple(map(value_of, parts(packed))), packed.algorithm
    return value_of(packed)


class _Reader(NodeReader):
    """Every node must have a lowering."""

    def __init__(self, tracer: NodeTracer, lengths: Lengths) -> None:
        super().__init__(tracer)
        self.calls, self._lengths = self._calls, lengths
        self.placeholders: dict[str, Traced] = {}

    def read(self, graph: fx.Graph) -> list[Any]:
        given = []
        for node in (x for x in graph.nodes if x.op == "placeholder"):
            if isinstance(example := example_of(node), torch.Tensor):
                try:
                    self.placeholders[node.name] = example = Traced(spec_of(example))
                except Lacking as lack:
                    raise Unsupported(f"{node.name} is {lack}") from None
            given.append(example)
        return list(leaves(self._inline(graph, given)))

    def _inline(self, graph: fx.Graph, given: Sequence[Any]) -> Any:
        *nodes, output = graph.nodes
        self._own.update(zip((x for x in nodes if x.op == "placeholder"), given, strict=True))
        for node in (x for x in nodes if x.op.startswith("call")):
            try:
                self._own[node] = self._traced(node)
            except Lacking as lack:
                raise Unsupported(_described(node, lack)) from None
        return mapped(self._operand, output.args[0])

    def _traced(self, node: fx.Node) -> Any:
        name = name_of(node)
        if name.startswith(_REDUNDANT):
            return None
        if name.startswith("_assert_scalar"):
            if type(condition := self._operand(node.args[0])) is Symbolic:
                self._lengths.of(condition)
            return None
        if name in _WRAPPERS:
            place = next(i for i, x in enumerate(node.args) if isinstance(x, fx.Node))
            options: Any = node.args[:place]
            with torch.autocast(*options) if "autocast" in name else nullcontext():
                given = mapped(self._operand, node.args[place + 1 :])
                return self._inline(module_of(node.args[place]).graph, given)
        if type(example := example_of(node)) in (int, float, bool):
            return example
        return super()._traced(node)


def _described(node: fx.Node, lack: Lacking) -> str:
    """With the line of the model that the node comes from, if PyTorch has kept that."""
    step = f"it has no kernels for {lack.operator}" if lack.operator else f"{node.target}: {lack}"
    if "dropout" in name_of(node) or "batch_norm" in name_of(node):
        step += ". If the model is in training mode, call its eval()"
    lines = [
        x.strip() for x in (node.stack_trace or "").splitlines() if x.lstrip().startswith("File")
    ]
    return f"{step} ({lines[-1]})" if lines else step
