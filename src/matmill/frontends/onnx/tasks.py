"""Translates nodes in any order that their inputs allow, as far as one stage can go."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from matmill.frontends.onnx.nodes import Graph, Node
from matmill.frontends.onnx.reading import MOST_NODES
from matmill.frontends.onnx.site import Site
from matmill.frontends.onnx.tensors import Known, Tensor, Unknown
from matmill.ir.graph import Unsupported

_NOT_YET: Any = object()
_FORWARD = Node("Identity", ["x"], ["y"])
#: What a model that is not valid makes a lowering raise.
_FAULTS = (ValueError, TypeError, LookupError, AttributeError, ArithmeticError)


class NodeError(ValueError):
    """It names its node."""


class Cell:
    """Holds the tensor of one name, in one run of a graph."""

    __slots__ = ("tensor",)

    def __init__(self, tensor: Tensor = _NOT_YET) -> None:
        self.tensor = tensor

    @property
    def is_filled(self) -> bool:
        return self.tensor is not _NOT_YET


class Inlined(NamedTuple):
    """What a lowering gives if a graph is to take the node's place."""

    graph: Graph
    arguments: Sequence[Tensor]


@dataclass(eq=False)
class Task:
    node: Node
    inputs: Sequence[Cell]
    captured: Mapping[str, Cell]
    outputs: Sequence[Cell]
    #: The identity of the site whose graph it is in.
    caller: Hashable = None
    #: If it waits for the next stage: what it needs, and the number of that read.
    need: tuple[Unknown, int] | None = None
    answers: dict[int, Sequence[Any]] = field(default_factory=dict)

    @property
    def reads(self) -> list[Cell]:
        return [*self.inputs, *self.captured.values()]


def tasks_of(
    graph: Graph, arguments: Sequence[Cell], captured: Mapping[str, Cell], caller: Hashable = None
) -> tuple[list[Task], list[Cell]]:
    """With the cells of its outputs. Inputs that are left out are None, or their initializers."""
    if len(arguments) > len(graph.inputs):
        raise ValueError(f"a graph takes {len(graph.inputs)} inputs, but gets {len(arguments)}")
    cells = {**captured, **{name: Cell(None) for name in ("", *graph.inputs)}}
    cells |= {name: Cell(Known(x)) for name, x in graph.constants.items()}
    cells |= dict(zip(graph.inputs, arguments, strict=False))
    tasks = []
    for node in graph.nodes:
        inputs, outputs = [cells[x] for x in node.inputs], [Cell() for _ in node.outputs]
        tasks.append(Task(node, inputs, {x: cells[x] for x in node.captured}, outputs, caller))
        cells |= {name: cell for name, cell in zip(node.outputs, outputs, strict=True) if name}
    return tasks, [cells[name] for name in graph.outputs]


class NodeSite(Site):
    """A site that can translate the graphs among its attributes."""

    def __init__(self, worker: "Worker", task: Task) -> None:
        super().__init__(worker.stage, task.node, task.answers, task.caller)
        self._worker, self._captured = worker, task.captured

    def call(self, graph: Graph, *arguments: Tensor) -> list[Tensor]:
        """Translate it whole, as a region needs."""
        tasks, results = tasks_of(graph, list(map(Cell, arguments)), self._captured, self.identity)
        for task in self._worker.run(tasks):
            raise NotImplementedError(f"the {task.node} in it needs values that it computes")
        return [self.stage.resumed(x.tensor) for x in results]


class Worker:
    def __init__(self, lowering_of: Any) -> None:
        """`lowering_of` a node is a function, or None if the node is to run between stages."""
        self.stage: Any = None
        self._lowering_of, self._count = lowering_of, 0

    def run(self, tasks: Sequence[Task]) -> list[Task]:
        """It gives those that must wait for a later stage."""
        waiting, stack = [], list(reversed(tasks))
        while stack:
            task = stack.pop()
            if not (
                all(x.is_filled for x in task.reads) and (lowering := self._lowering_of(task.node))
            ):
                waiting.append(task)
            elif type(made := self._lowered(task, lowering)) is Inlined:
                stack += reversed(_expanded(task, made))
            elif task.need:
                waiting.append(task)
            else:
                fill(task, made if type(made) is tuple else (made,))
        return waiting

    def _lowered(self, task: Task, lowering: Any) -> Any:
        self._count, task.need = self._count + 1, None
        if self._count > MOST_NODES:
            raise ValueError(f"with its loops unrolled, it has more than {MOST_NODES} nodes")
        site, inputs = NodeSite(self, task), [self.stage.resumed(x.tensor) for x in task.inputs]
        try:
            return lowering(site, *inputs, **task.node.attributes)
        except Unknown as unknown:
            task.need = unknown, site.reads
            return None
        except NodeError:
            raise
        except (NotImplementedError, Unsupported) as error:
            reason = str(error) or "it has no kernel for these types"
            raise NotImplementedError(f"matmill cannot run the {task.node}: {reason}") from None
        except _FAULTS as error:
            raise NodeError(f"the {task.node} fails: {error}") from error


def fill(task: Task, results: Sequence[Tensor]) -> None:
    if any(task.node.outputs[len(results) :]):
        raise NotImplementedError(f"the {task.node} has only {len(results)} outputs in matmill")
    for cell, x in zip(task.outputs, results, strict=False):
        cell.tensor = x


def _expanded(task: Task, inlined: Inlined) -> list[Task]:
    try:
        tasks, results = tasks_of(
            inlined.graph,
            list(map(Cell, inlined.arguments)),
            task.captured,
            hash((task.caller, task.node)),
        )
    except ValueError as error:
        raise NodeError(f"the {task.node} fails: {error}") from None
    if any(task.node.outputs[len(results) :]):
        raise NodeError(f"the {task.node} has more outputs than its graph")
    ends = zip(task.node.outputs, results, task.outputs, strict=False)
    return [*tasks, *(Task(_FORWARD, [x], {}, [y]) for name, x, y in ends if name)]
