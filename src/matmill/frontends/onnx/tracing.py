"""Translates a model for one feed, stage by stage. Each runs before the next is made."""

from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from matmill.formats.elements import Array, has_element
from matmill.frontends.onnx.nodes import Graph, Node
from matmill.frontends.onnx.packing import Packer
from matmill.frontends.onnx.reference import ReferenceStage
from matmill.frontends.onnx.site import MOST_FORMULAS, Site
from matmill.frontends.onnx.stages import Handed, HandedSize, HandedSizes, Length, OpenStage
from matmill.frontends.onnx.support import lowering_of
from matmill.frontends.onnx.tasks import Cell, Task, Worker, fill, tasks_of
from matmill.frontends.onnx.tensors import Coded, Known
from matmill.ir.graph import Unsupported, Value
from matmill.layout.sizes import LARGEST_OFFSET
from matmill.program import collector
from matmill.program.chain import Link, Pin, ReadSize, Seeds, Source
from matmill.program.chain_files import MOST_STAGES
from matmill.program.stage import Stage
from matmill.weights.packed import Packed

#: Each call compares them one by one.
_MOST_PINNED = 4096
#: Of a weight, to find the others that may equal it.
_SAMPLED_BYTES = 512


class Interner:
    """Gives the one copy of each weight, which all the stages of a model share."""

    def __init__(self, weights: Sequence[Any]) -> None:
        self._known: dict[Hashable, list[Any]] = {}
        for x in weights:
            self(x)

    def __call__(self, x: Any) -> Any:
        content = _bytes_of(x)
        form = x._header if type(x) is Packed else (x.dtype, x.shape)
        alike = self._known.setdefault(
            (form, content[:: content.size // _SAMPLED_BYTES + 1].tobytes()), []
        )
        for other in alike:
            if np.array_equal(_bytes_of(other), content):
                return other
        alike.append(x)
        return x


def _bytes_of(x: Any) -> Array:
    return x._memory() if type(x) is Packed else x.reshape(-1).view(np.uint8)


class Trace:
    """One way through a model."""

    def __init__(
        self,
        packer: Packer,
        intern: Interner,
        seeds: Seeds,
        pin: Callable[[Task, Array], Array] | None = None,
    ) -> None:
        """`pin` sees the values that a node is about to be tied to, and may give others."""
        self.links: list[Link] = []
        self._packer, self._intern, self._seeds, self._pin = packer, intern, seeds, pin
        self._slots: list[Any] = []
        self._pins: list[Pin] = []
        self._worker = Worker(lowering_of)

    @collector.paused()
    def translate(self, graph: Graph, inputs: Mapping[str, Handed], given: Sequence[Array]) -> None:
        """All the stages but the last are run."""
        self._slots = list(given)
        constants = {x: y for x, y in graph.constants.items() if x not in inputs}
        root = Graph(list(inputs), graph.nodes, graph.outputs, constants)
        tasks, results = tasks_of(root, list(map(Cell, inputs.values())), {})
        stage = self._open({})
        for x in inputs.values():  # The first stage checks them all.
            stage.resumed(x)
        while tasks := self._worker.run(tasks):
            tasks = self._cut(stage, tasks, results)
            stage = self._open(stage.draws)
        site = Site(stage, Node("Identity", (), ()))
        for name, cell in zip(graph.outputs, results, strict=True):
            stage.output(_as_output(site, name, stage.resumed(cell.tensor)))
        self._close(stage, is_last=True)

    def run_last(self) -> list[Array]:
        link = self.links[-1]
        arguments = link._replace(pins=()).arguments(self._slots, self._seeds)
        if arguments is None:
            raise ValueError(f"a size that the model computes is beyond {LARGEST_OFFSET}")
        if (made := link.stage.run(arguments)) is None:
            raise ValueError(f"the model cannot be run: {link.stage.refusal(arguments)}")
        return made  # type: ignore[no-any-return]

    def _open(self, draws: dict[Hashable, int]) -> OpenStage:
        self._worker.stage = stage = OpenStage(self._packer, len(self._slots), draws)
        return stage

    def _close(self, stage: OpenStage, is_last: bool = False) -> None:
        try:
            contents = stage.closed(self._intern)
        except Unsupported as error:
            raise NotImplementedError(f"matmill cannot run the model: {error}") from None
        self._append(stage.sources, Stage(contents), is_last)

    def _append(self, sources: Any, stage: Any, is_last: bool = False) -> None:
        if len(self.links) >= MOST_STAGES:
            raise ValueError(f"the model needs more than {MOST_STAGES} stages")
        self.links.append(Link(None, tuple(sources), tuple(self._pins), is_last, stage))
        self._pins = []
        if not is_last:
            self._slots += self.run_last()

    def _cut(self, stage: OpenStage, tasks: list[Task], results: Sequence[Cell]) -> list[Task]:
        """Run a stage, and give the waiting tasks what they need. It returns those that remain."""
        wanted = _wanted_by(tasks)
        slots = {key: stage.handed(x.value).source for key, x in wanted.items()}
        rare = [x for x in tasks if not lowering_of(x.node) and all(y.is_filled for y in x.reads)]
        arguments = [_handed_inputs(stage, x) for x in rare]
        cells = dict.fromkeys((*(y for x in tasks for y in x.reads), *results))
        # By each cell that is still needed: the id of its value in this stage.
        live = {x: _id_in(stage, x.tensor, slots.values()) for x in cells if x.is_filled}
        for cell in live:
            cell.tensor = stage.handed(cell.tensor)
        self._close(stage)

        answers = {key: self._read(slots[key], x.task, x.as_sizes) for key, x in wanted.items()}
        for cell, key in live.items():
            cell.tensor = answers.get(key, cell.tensor)
        for task in tasks:
            if task.need:
                need, read = task.need
                task.answers[read] = [x and answers[id(x)] for x in need.tensors]
        for task, given in zip(rare, arguments, strict=True):
            self._run_reference(task, given)
        return [x for x in tasks if x not in rare]

    def _read(self, slot: int, task: Task, as_sizes: bool) -> Known | HandedSizes:
        array = self._slots[slot]
        as_sizes = as_sizes and array.dtype.kind in "iu" and array.size <= MOST_FORMULAS
        if not as_sizes and self._pin:
            array = self._pin(task, array)
        elements: list[Any] = []
        for place, number in enumerate(array.reshape(-1).tolist()):
            if as_sizes and abs(number) < LARGEST_OFFSET - 1:
                length = Length(f"read_{slot}_{place}", abs(number))
                elements.append(HandedSize(ReadSize(slot, place, -1 if number < 0 else 1), length))
            else:
                self._pins.append(Pin(slot, place, repr(number)))
                elements.append(number)
        return HandedSizes(elements, array.shape, array.dtype) if as_sizes else Known(array.copy())

    def _run_reference(self, task: Task, given: Sequence[Handed | None]) -> None:
        first = len(self._slots)
        self._append([x.source for x in given if x], ReferenceStage(task.node))
        results = []
        for slot, x in enumerate(self._slots[first:], first):
            axes = tuple(Length(f"length_{slot}_{i}", n) for i, n in enumerate(x.shape))
            results.append(Handed(slot, x.dtype, axes))
        fill(task, results)


class _Wanted(NamedTuple):
    """A value whose elements a task waits for."""

    value: Value
    task: Task
    as_sizes: bool


def _wanted_by(tasks: Sequence[Task]) -> dict[int, _Wanted]:
    """By the ids of the values. One is read as sizes only if no task needs it as constants."""
    wanted: dict[int, _Wanted] = {}
    for task, need in ((x, x.need[0]) for x in tasks if x.need):
        for x in filter(None, need.tensors):
            x.assume_shape(tuple(map(int, x.shape)))
            if x.size > _MOST_PINNED:
                raise NotImplementedError(f"the {task.node} needs {x.size} values as constants")
            if id(x) not in wanted or not need.as_sizes:
                wanted[id(x)] = _Wanted(x, task, need.as_sizes)
    return wanted


def _handed_inputs(stage: OpenStage, task: Task) -> list[Handed | None]:
    site, tensors = Site(stage, task.node), (stage.resumed(x.tensor) for x in task.inputs)
    return [stage.handed(x and site.value(x)) for x in tensors]


def _id_in(stage: OpenStage, x: Any, slots: Collection[Source]) -> int:
    """What an earlier stage has left in one of these slots is an input of this one."""
    return id(stage.resumed(x) if type(x) is Handed and x.source in slots else x)


def _as_output(site: Site, name: str, x: Any) -> Value:
    if x is None or type(x) is list:
        raise NotImplementedError(f"matmill gives only tensors, and {name!a:.80} is none")
    if type(x) is Coded:
        return x.codes
    return site.value(x if has_element(x.dtype) else Known(x.array.view(np.uint8)))
