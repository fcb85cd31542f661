"""`matmill.torch.export`: a PyTorch model as a `Program`."""

import copy
import dataclasses
import inspect
import logging
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, cast

import torch
from torch import nn
from torch.fx.experimental import _config as symbolic_config
from torch.utils import _pytree as pytree

from matmill.frontends.exporting.folding import TracedGraph
from matmill.frontends.exporting.variants import ORDINARY, NotVarying, exported
from matmill.frontends.exporting.weights import WeightPool
from matmill.frontends.torch.dynamic import Declared, declared_axes, interface_of
from matmill.frontends.torch.exported import tensor_inputs, translated
from matmill.frontends.torch.nodes import example_of
from matmill.ir.graph import Unsupported
from matmill.program.files import Contents
from matmill.program.interface import Nesting, flattened
from matmill.program.program import Program
from matmill.torch.optimize import optimize

_NUMBERS = (bool, int, float, torch.SymInt, torch.SymFloat)


def export(
    model: "nn.Module | torch.export.ExportedProgram",
    args: tuple[Any, ...] = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    dynamic_shapes: Any = None,
) -> Program:
    """A model as a `matmill.Program`, which holds copies of its weights and needs no PyTorch.

    The arguments are those of `torch.export.export`. The tensors among `args` and `kwargs` are the
    program's inputs, and anything else is constant. An `ExportedProgram` takes no other argument.
    A model that `optimize` has packed keeps its formats. A step without kernels raises TypeError.
    """
    if torch.__version__ < "2.8":
        raise RuntimeError(f"export: it needs PyTorch 2.8 or later, not {torch.__version__}")
    if isinstance(model, torch.export.ExportedProgram):
        if args or kwargs or dynamic_shapes:
            raise TypeError("export: an ExportedProgram has its own examples and dynamic shapes")
    elif not isinstance(model, nn.Module):
        raise TypeError(f"export: model is a {type(model).__name__}, but must be an nn.Module")
    elif type(args) is not tuple:
        raise TypeError(f"export: args is a {type(args).__name__}, but must be a tuple")
    return Program._of(contents_of(model, args, dict(kwargs or {}), dynamic_shapes))


def contents_of(
    model: Any, args: Any, kwargs: dict[str, Any], dynamic_shapes: Any, state: int | None = None
) -> Contents:
    """`state` is as in `Interface`. A model that has one lends its packed weights, uncopied."""
    try:
        with _any_size_may_be_one():
            if isinstance(model, nn.Module):
                return _from_module(_Call(model, args, kwargs), dynamic_shapes, state)
            return _from_exported(model)
    except Unsupported as error:
        raise TypeError(f"export: the model cannot be a program: {error}") from None


@contextmanager
def _any_size_may_be_one() -> Iterator[None]:
    """PyTorch else takes each size that varies for 2 or more, and notes no branch on that."""
    settings: Any = symbolic_config
    with settings.patch(backed_size_oblivious=True), torch.no_grad(), warnings.catch_warnings():
        # A recurrent layer lists its weights anew in each call, which changes nothing.
        warnings.filterwarnings("ignore", r"The tensor attributes? \S*_flat_weights")
        yield


@contextmanager
def _without_logs() -> Iterator[None]:
    """PyTorch logs each error of a trace, and one at sizes that a model refuses is no fault."""
    logger = logging.getLogger("torch._subclasses.fake_tensor")
    was_disabled, logger.disabled = logger.disabled, True
    try:
        yield
    finally:
        logger.disabled = was_disabled


def _from_exported(program: Any) -> Contents:
    fakes = {name: example_of(node) for name, node in tensor_inputs(program).items()}
    interface, sizes = interface_of(fakes, {}, program.range_constraints)
    *_, output = program.graph.nodes
    stand_ins = [None if x is None else torch.empty(0) for x in output.args[0]]
    stand_ins = stand_ins[-program.call_spec.out_spec.num_leaves :]
    result = pytree.tree_unflatten(stand_ins, program.call_spec.out_spec)
    nesting, leaves = flattened(result, _is_leaf)
    places = {name: list(map(id, stand_ins)).index(id(x)) for name, x in leaves.items()}
    graph = translated(program, places, nesting)
    return exported(interface, sizes, graph, None, WeightPool("auto"), ())


def _from_module(call: "_Call", dynamic_shapes: Any, state: int | None) -> Contents:
    """An axis that is only `Dim.AUTO` stays constant if it turns out that it must."""
    examples, entries = call.examples, call.entries_in(dynamic_shapes)
    declared = {
        (name, axis): x
        for name, example in examples.items()
        for axis, x in declared_axes(name, example, entries[name])
    }
    while True:
        try:
            return _with_axes(call, declared, state)
        except Exception as error:
            enlarged = [(x, axis) for x, axis in declared if examples[x].shape[axis] < ORDINARY]
            suspects = error.axes if isinstance(error, NotVarying) else enlarged
            if not (constant := [x for x in suspects if x in declared and declared[x].is_optional]):
                raise
            declared = {key: x for key, x in declared.items() if key not in constant}


def _with_axes(
    call: "_Call", declared: Mapping[tuple[str, int], Declared], state: int | None
) -> Contents:
    examples = call.examples
    shapes = {name: list(x.shape) for name, x in examples.items()}
    for (name, axis), x in declared.items():
        if x.most is None or x.most >= ORDINARY:
            shapes[name][axis] = max(shapes[name][axis], x.scale * ORDINARY + x.shift)
    varying = [[axis for own, axis in declared if own == name] for name in examples]
    program = call.exported(list(shapes.values()), varying)
    fakes = dict(zip(examples, map(example_of, tensor_inputs(program).values()), strict=True))
    interface, sizes = interface_of(fakes, declared, {})

    def trace(sizes: Sequence[int], fixed: Mapping[int, int]) -> TracedGraph:
        varying = [
            [i for i, y in enumerate(x.axes) if not (isinstance(y, int) or y.symbol in fixed)]
            for x in interface.inputs
        ]
        with _without_logs():
            shapes = [x.shape(sizes) for x in interface.inputs]
            return call.translated(call.exported(shapes, varying))

    given = [tuple(x.shape) for x in examples.values()]
    pool, interface = WeightPool("auto", borrows=state is not None), interface._replace(state=state)
    return exported(interface, sizes, call.translated(program), trace, pool, given)


def _is_leaf(x: Any) -> bool:
    return isinstance(x, (torch.Tensor, *_NUMBERS))


@dataclasses.dataclass(eq=False)
class _Slot:
    """Where a tensor is among the arguments. One tensor may have several."""

    example: torch.Tensor


class _Call:
    """A call of a model, as a function from some tensors to some others."""

    def __init__(self, model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._model, self._given = _with_packed_recurrence(model), (args, kwargs)
        self._template = pytree.tree_map_only(torch.Tensor, _Slot, (args, kwargs))
        bound = inspect.signature(model.forward).bind(*self._template[0], **self._template[1])
        parameters = bound.signature.parameters.values()
        self._rest = next((x.name for x in parameters if x.kind is x.VAR_KEYWORD), None)
        self._parameters = list(bound.arguments)
        #: By their names and in the order of the parameters, each with the keys that lead to it.
        self._slots: dict[str, tuple[_Slot, list[Any]]] = {}
        for path, x in pytree.tree_leaves_with_path(dict(bound.arguments)):
            if type(x) is _Slot:
                keys = [dataclasses.astuple(cast(Any, entry))[0] for entry in path]
                self._slots[".".join(map(str, keys[keys[0] == self._rest :]))] = x, keys
        self.examples = {name: x.example for name, (x, _) in self._slots.items()}
        self._outputs: tuple[Nesting, list[str]] = None, []

    def entries_in(self, shapes: Any) -> dict[str, Any]:
        """What `dynamic_shapes` has for each input."""
        if hasattr(shapes, "dynamic_shapes"):  # As a ShapesCollection does.
            shapes = shapes.dynamic_shapes(self._model, *self._given)
        if isinstance(shapes, tuple | list):
            if len(shapes) != len(self._parameters):
                raise ValueError(
                    f"export: dynamic_shapes needs an entry for each of {self._parameters}"
                )
            shapes = dict(zip(self._parameters, shapes, strict=True))
        known = [*self._parameters, *self._given[1]]
        for name in (shapes or {}).keys() - known:
            raise ValueError(
                f"export: dynamic_shapes names {name!r}, but the arguments are {known}"
            )
        if self._rest and shapes:
            shapes = {self._rest: shapes, **shapes}
        return {name: _entry(shapes, keys) for name, (_, keys) in self._slots.items()}

    def exported(self, shapes: Sequence[Sequence[int]], varying: Sequence[Sequence[int]]) -> Any:
        pairs = zip(self.examples.values(), shapes, strict=True)
        tensors = tuple(torch.zeros(shape, dtype=x.dtype) for x, shape in pairs)
        hints = tuple(dict.fromkeys(axes, torch.export.Dim.AUTO) for axes in varying)
        flat = _Flat(self._model, self._run)
        return torch.export.export(
            flat, tensors, dynamic_shapes=(hints,) if hints else None, strict=False
        )

    def translated(self, program: Any) -> TracedGraph:
        """It must be the latest that was exported."""
        nesting, names = self._outputs
        return translated(program, {name: place for place, name in enumerate(names)}, nesting)

    def _run(self, model: nn.Module, tensors: Sequence[torch.Tensor]) -> tuple[Any, ...]:
        given = {slot: x for (slot, _), x in zip(self._slots.values(), tensors, strict=True)}
        args, kwargs = pytree.tree_map_only(_Slot, given.__getitem__, self._template)
        nesting, leaves = flattened(model(*args, **kwargs), _is_leaf)
        self._outputs = nesting, list(leaves)
        return tuple(leaves.values())


class _Flat(nn.Module):
    def __init__(self, model: nn.Module, run: Any) -> None:
        super().__init__()
        self.model, self._run = model, run

    def forward(self, *tensors: torch.Tensor) -> Any:
        return self._run(self.model, tensors)


def _entry(tree: Any, keys: Sequence[Any]) -> Any:
    for key in keys:
        if tree is None:
            break
        try:
            if isinstance(tree, dict):
                tree = tree.get(key)
            else:
                tree = getattr(tree, key) if type(key) is str else tree[key]
        except (LookupError, TypeError, AttributeError):
            raise ValueError(f"export: dynamic_shapes has no entry at {keys}") from None
    return tree


def _with_packed_recurrence(model: nn.Module) -> nn.Module:
    """PyTorch's trace of a plain recurrent layer is for one length. The model itself stays."""
    if not any(isinstance(x, nn.RNNBase) for x in model.modules()):
        return model
    twin = copy.deepcopy(model, {id(x): x for x in (*model.parameters(), *model.buffers())})
    for layer in twin.modules():
        if isinstance(layer, nn.RNNBase) and type(layer.weight_hh_l0) is nn.Parameter:
            optimize(layer)
    return twin
