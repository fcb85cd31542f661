"""The stretch that is being recorded. Its graph serves only to find shapes, types and errors."""

import weakref
from collections.abc import Iterable
from typing import Any

import numpy as np

from matmill.compiler.buffers import Graph, Node, Number, Tensor, Unsupported
from matmill.formats.elements import has_element
from matmill.frontends.numpy.entries import Entry
from matmill.frontends.numpy.stand_ins import Cell
from matmill.frontends.numpy.stretches import ARRAYS, Recorded, Stretch, is_view_of_input
from matmill.program.calls import as_input


class _GraphOfValues(Graph):
    """It knows which inputs overlap from the arrays themselves, which are found one by one."""

    def __init__(self) -> None:
        super().__init__(0)
        self.arrays: dict[Node, Any] = {}

    def may_overlap(self, a: Tensor, b: Tensor) -> bool:
        if a.node is not b.node and a.node in self.arrays and b.node in self.arrays:
            return np.may_share_memory(self.arrays[a.node], self.arrays[b.node])
        return super().may_overlap(a, b)


class OpenStretch:
    def __init__(self) -> None:
        self.graph = _GraphOfValues()
        self.entries: list[Entry] = []
        #: The inputs that it stores into, and whether the caller's memory is among them.
        self.written: set[int] = set()
        self.stores_outside = False
        self._nodes = 0
        self._inputs: dict[int, Any] = {}
        self._pinned: set[int] = set()
        self._tensors: dict[int, Tensor] = {}
        self._outside: set[Node] = set()
        #: What it computes, as long as the body still has it.
        self._cells: weakref.WeakValueDictionary[int, Cell] = weakref.WeakValueDictionary()

    def computes(self, cell: Cell) -> bool:
        return cell.tag in self._cells

    def tensor_of(self, cell: Cell) -> Tensor | None:
        return cell.tensor or self._tensors.get(cell.tag)

    def operand(self, cell: Cell, is_free: bool) -> Any:
        """What a rule is given for it."""
        if cell.kind not in ARRAYS and not cell.tensor:
            return (
                Number(cell.tag, cell.value) if is_free and not self.computes(cell) else cell.value
            )
        if not self.tensor_of(cell):
            tensor = as_input(self.graph, cell.tag, cell.value)
            if tensor is None or not has_element(tensor.dtype):
                raise Unsupported
            self._tensors[cell.tag] = tensor
            if not tensor.header:
                self.graph.arrays[tensor.node] = cell.value
            if not cell.is_fresh:
                self._outside.add(tensor.node)
        return self.tensor_of(cell)

    def add(
        self,
        entry: Entry,
        uses: Iterable[tuple[Cell, bool]],
        results: Iterable[Cell],
    ) -> dict[int, Any]:
        """Each use comes with whether it is free. Gives the inputs that are newly written."""
        for cell, is_free in uses:
            if not self.computes(cell):
                self._inputs[cell.tag] = cell.value
                if not is_free:
                    self._pinned.add(cell.tag)
        self._cells.update({cell.tag: cell for cell in results})
        self.entries.append(entry)
        written = self.graph.written_inputs(self._nodes)
        tags = {node.detail for node in written} - self.written
        self.written |= tags
        self.stores_outside |= not self._outside.isdisjoint(written)
        self._nodes = len(self.graph.nodes)
        return {tag: self._inputs[tag] for tag in tags}

    def _live_cells(self) -> dict[int, Cell]:
        """`dict` alone would look up keys whose cells the collector may have freed meanwhile."""
        return dict(self._cells.items())

    def closed(self) -> Stretch:
        kinds = {tag: type(value) for tag, value in self._inputs.items()}
        cells = self._live_cells()
        viewing = {tag for tag, cell in cells.items() if is_view_of_input(cell.tensor)}
        return Stretch(
            Recorded(self.entries, kinds, self._pinned, self.written, viewing), list(cells)
        )

    def arguments(self, stretch: Stretch) -> tuple[list[Any], list[Any]]:
        return [self._inputs[x] for x in stretch.arrays], [self._inputs[x] for x in stretch.scalars]

    def run(self, stretch: Stretch) -> None:
        """Give the cells among its outputs their values."""
        cells = self._live_cells()
        for tag, value in zip(stretch.outputs, stretch.run(*self.arguments(stretch)), strict=True):
            if (cell := cells.get(tag)) and cell.tensor:
                cell.is_fresh = cell.tensor.node not in self._outside
                cell.value, cell.tensor = value, None
