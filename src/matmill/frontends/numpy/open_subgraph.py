"""The subgraph that is being recorded."""

import weakref
from typing import Any, Literal, TypeAlias

import numpy as np

from matmill.compiler.buffers import BufferGraph, Node, Tensor
from matmill.compiler.builder import Builder
from matmill.compiler.lowering import aliasing
from matmill.formats.elements import has_element
from matmill.frontends.numpy.stand_ins import Cell
from matmill.frontends.numpy.subgraphs import ARRAYS, Inputs, Subgraph
from matmill.ir.graph import Number, Operand, Unsupported, Value
from matmill.program.families import argument_type

#: What a scalar is to a call: an operand that is read at run time, a size, or part of the graph.
Use: TypeAlias = Literal["operand", "size", "constant"]


class _BuffersOfArrays(BufferGraph):
    """It knows which inputs overlap from the arrays themselves, which are found one by one."""

    def __init__(self) -> None:
        super().__init__(0)
        self.arrays: dict[Node, Any] = {}

    def may_overlap(self, a: Tensor, b: Tensor) -> bool:
        if a.node is not b.node and a.node in self.arrays and b.node in self.arrays:
            return np.may_share_memory(self.arrays[a.node], self.arrays[b.node])
        return super().may_overlap(a, b)


class OpenSubgraph:
    def __init__(self) -> None:
        self.buffers = _BuffersOfArrays()
        self.ir = Builder(self.buffers)
        #: The inputs that it stores into, and whether the caller's memory is among them.
        self.written: set[Node] = set()
        self.stores_outside = False
        self._nodes = 0
        self._inputs = Inputs([], [], [])
        #: Of those, by their tags: the real objects, and what stands for each use of them.
        self._given: dict[int, Any] = {}
        self._operands: dict[tuple[int, Use], Operand] = {}
        self._outside: set[Node] = set()
        #: What it computes, as long as the body still has it.
        self._cells: weakref.WeakValueDictionary[int, Cell] = weakref.WeakValueDictionary()

    @property
    def is_empty(self) -> bool:
        return not (self._given or self.ir.graph.operations)

    def computes(self, cell: Cell) -> bool:
        return cell.tag in self._cells

    def value_of(self, cell: Cell) -> Operand:
        """What stands for an array, if anything does yet."""
        return cell.operand if self.computes(cell) else self._operands.get((cell.tag, "operand"))

    def operand(self, cell: Cell, use: Use) -> Operand:
        """For an array, or for a scalar that is no constant."""
        if self.computes(cell):
            return cell.operand
        key = cell.tag, "operand" if cell.kind in ARRAYS else use
        if key not in self._operands:
            self._operands[key] = self._input(cell, use)
            self._given[cell.tag] = cell.value
        return self._operands[key]

    def _input(self, cell: Cell, use: Use) -> Operand:
        arrays, numbers, integers = self._inputs
        if cell.kind in ARRAYS:
            if not has_element(cell.value.dtype):
                raise Unsupported
            value = self.ir.input(argument_type(cell.value))
            arrays.append(cell.tag)
            node = self.ir.example.operand(value).node
            if not value.header:
                self.buffers.arrays[node] = cell.value
            if not cell.is_fresh:
                self._outside.add(node)
            return value
        if use == "size":
            integers.append(cell.tag)
            return self.ir.integer(int(cell.value))
        numbers.append(cell.tag)
        return Number(len(numbers) - 1, cell.value)

    def add(self, cell: Cell, operand: Operand) -> None:
        cell.operand, self._cells[cell.tag] = operand, cell

    def newly_written(self) -> dict[int, Any]:
        """The inputs that it has first stored into since it was last asked, by their tags."""
        written = self.buffers.written_inputs(self._nodes) - self.written
        self.written |= written
        self.stores_outside |= not self._outside.isdisjoint(written)
        self._nodes = len(self.buffers.nodes)
        tags = (self._inputs.arrays[node.detail] for node in written)
        return {tag: self._given[tag] for tag in tags}

    def _live_cells(self) -> dict[int, Cell]:
        """`dict` alone would look up keys whose cells the collector may have freed meanwhile."""
        return dict(self._cells.items())

    def closed(self) -> Subgraph:
        graph, results = self.ir.graph, {tag: x.operand for tag, x in self._live_cells().items()}
        graph.may_write = frozenset(node.detail for node in self.written)
        tags, arrays = list(results), [x if type(x) is Value else None for x in results.values()]
        aliases = {tags[place] for place in aliasing(self.ir.example.operand(tuple(arrays)))}
        return Subgraph(graph, self._inputs, results, aliases)

    def arguments(self) -> list[list[Any]]:
        return [[self._given[tag] for tag in tags] for tags in self._inputs]

    def run(self, subgraph: Subgraph) -> None:
        """Give the cells among its outputs their values."""
        cells = self._live_cells()
        for tag, value in zip(subgraph.outputs, subgraph.run(*self.arguments()), strict=True):
            if (cell := cells.get(tag)) and type(cell.operand) is Value:
                cell.is_fresh = self.ir.example.operand(cell.operand).node not in self._outside
                cell.value = value
        for cell in cells.values():
            cell.operand, cell.sources = None, ()
