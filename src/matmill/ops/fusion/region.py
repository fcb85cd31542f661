"""A stretch of a fused function that needs no Python: lowered to problems, and run."""

from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np

from matmill.cpu.abi.job import FIRST_SLOT
from matmill.cpu.runtime.memory import this_thread
from matmill.cpu.runtime.threads import get_num_threads
from matmill.cpu.schedule.problem import Problem
from matmill.formats.elements import DTYPES, Array, DType, arithmetic, element_of, has_element
from matmill.layout.axes import Shape
from matmill.layout.overlap import same_elements
from matmill.lower.product import Argument, Lowering
from matmill.ops.fusion.graph import Node, inputs_of
from matmill.ops.fusion.passes import Pass, Shapes, cut
from matmill.ops.launch import Launch, prepared_calls
from matmill.weights.packed import Packed

Outs = Sequence[Array | None]


class _Lowered(NamedTuple):
    """A pass. Arrays are numbered: the region's inputs, then each pass's outputs."""

    problem: Problem
    arrays: list[int]
    #: The shape and type of each output, and which result it is, if any.
    outputs: list[tuple[Shape, DType, int | None]]
    #: The arrays that it multiplies, which it reads at other places than it writes.
    factors: set[int]


class _Schedule(NamedTuple):
    #: Each pass: its launch, what picks its arrays, its outputs, and the arrays that die with it.
    steps: list[tuple[Launch | None, Callable[..., Any], list[Any], list[int]]]
    results: list[int]
    #: For each result, the inputs that are read from its pass on, and whether it may lie on them.
    hazards: list[list[tuple[int, bool]]]


class Region:
    def __init__(self, nodes: list[Node], results: list[Node]) -> None:
        self.nodes, self.results, self.inputs = nodes, results, inputs_of(nodes)
        self._name = object()  # Prepared calls must not keep the nodes' constants alive.

    def run(self, values: Sequence[Any], outs: Outs = ()) -> list[Array]:
        """The results, given the inputs. They are stored in `outs` where that is safe."""
        key: list[Any] = [self._name, get_num_threads()]
        memory: list[Any] = []
        for value in values:
            if type(value) is Packed:
                key.append(value._key)
                memory.append(value._bytes)
            else:
                array = value if type(value) is np.ndarray else np.asarray(value)
                key.append((array.shape, array.strides, array.dtype))
                memory.append(array)
        for out in outs:
            key.append(None if out is None else (out.shape, out.strides, out.dtype))
        schedule = prepared_calls.get(tuple(key))
        if schedule is None:
            schedule = prepared_calls.remember(tuple(key), self._schedule(values, outs))
        steps, results, hazards = schedule
        if outs and _spoils(outs, hazards, memory):
            return self.run(values)

        for launch, pick, outputs, dying in steps:
            for shape, dtype, result in outputs:
                memory.append(np.empty(shape, dtype) if result is None else outs[result])
            if launch:
                launch.run(launch.job, this_thread.scratch, *pick(memory))
            for number in dying:
                memory[number] = None
        return [memory[number] for number in results]

    def problems(self, values: Sequence[Any], outs: Outs = ()) -> list[Problem]:
        return [step.problem for step in self._lower(values, outs)[0] if all(step.problem.shape)]

    def _schedule(self, values: Sequence[Any], outs: Outs) -> _Schedule:
        passes, results = self._lower(values, outs)
        last_uses = {number: i for i, step in enumerate(passes) for number in step.arrays}
        steps: list[Any] = []
        for index, (problem, arrays, outputs, _) in enumerate(passes):
            launch = Launch(problem, len(arrays)) if all(problem.shape) else None
            temporaries = [n for n in arrays if n >= len(values) and n not in results]
            dying = [number for number in temporaries if last_uses[number] == index]
            steps.append((launch, itemgetter(*arrays), outputs, dying))
        hazards = []
        for result in results:
            index = last_uses[result]
            later = {number for step in passes[index + 1 :] for number in step.arrays}
            read = [number for number in later.union(passes[index].arrays) if number < len(values)]
            hazards.append([(n, n not in later | passes[index].factors) for n in read])
        return _Schedule(steps, results, hazards)

    def _lower(self, values: Sequence[Any], outs: Outs) -> tuple[list[_Lowered], list[int]]:
        """The passes, and the numbers of the results. Its own arrays only stand for layouts."""
        arrays = [x if type(x) is Packed else np.asarray(x) for x in values]
        known: dict[Node, Any] = dict(zip(self.inputs, arrays, strict=True))
        # Each result is a node of its own, so that no later pass reads a rounded value.
        stores = [Node("positive", (node,), dtype=node.dtype) for node in self.results]
        nodes = [*self.nodes, *stores]
        shapes = Shapes(nodes, known)
        given = {
            store: (index, out)
            for index, (store, out) in enumerate(zip(stores, outs, strict=False))
            if out is not None and _takes(out, shapes.of[store], store.dtype)
        }
        numbers = {node: number for number, node in enumerate(self.inputs)}
        passes = []
        for step in cut(nodes, stores, shapes):
            outputs = []
            for node in step.outputs:
                dtype = node.dtype if node in stores else _unrounded(node)
                index, out = given.get(node, (None, None))
                known[node] = np.empty(step.frame.shape, dtype) if out is None else out
                numbers[node] = len(numbers)
                outputs.append((step.frame.shape, dtype, index))
            used = [*inputs_of(step.nodes), *step.outputs]
            arguments = {x: Argument(known[x], slot) for slot, x in enumerate(used, FIRST_SLOT)}
            products = [node for node in step.nodes if node.operation == "matmul"]
            factors = {numbers[x] for product in products for x in product.inputs[:2]}
            passes.append(
                _Lowered(_problem(step, arguments), [numbers[x] for x in used], outputs, factors)
            )
        return passes, [numbers[store] for store in stores]


def _problem(step: Pass, arguments: dict[Node, Argument]) -> Problem:
    lowering = Lowering(step.frame)
    expression, positions = lowering.expression, dict[Node, int]()
    for node in step.nodes:
        if node.operation == "matmul":
            (activation, names), (a, b, *rest) = (
                node.detail,
                map(arguments.__getitem__, node.inputs),
            )
            extras = dict(zip(names, rest, strict=True))
            value = lowering.matmul(a, b, node.dtype, activation, extras)
            positions[node] = expression.cast(value, arithmetic(element_of(node.dtype)))
            continue
        for x in node.inputs:
            if x not in positions:
                positions[x] = lowering.array(arguments[x])
        inputs = [positions[x] for x in node.inputs]
        if node.working is None:
            positions[node] = inputs[0]
        elif node.operation == "literal":
            positions[node] = expression.constant(node.detail, node.working)
        else:
            positions[node] = expression.apply(
                node.operation, node.working, *inputs, detail=node.detail
            )
    views = [lowering.view(arguments[node]) for node in step.outputs]
    return lowering.problem([positions[node] for node in step.outputs], views)


def _unrounded(node: Node) -> DType:
    """The type in which a value passes from one kernel to the next."""
    return node.dtype if node.operation == "cast" else DTYPES[arithmetic(element_of(node.dtype))]


def _takes(out: Array, shape: Shape, dtype: DType) -> bool:
    return (
        out.shape == shape and has_element(out.dtype) and element_of(out.dtype) == element_of(dtype)
    )


def _spoils(outs: Outs, hazards: list[list[tuple[int, bool]]], inputs: list[Array]) -> bool:
    return any(
        np.may_share_memory(out, inputs[n]) and not (in_step and same_elements(out, inputs[n]))
        for out, hazard in zip(outs, hazards, strict=True)
        if out is not None
        for n, in_step in hazard
    )
