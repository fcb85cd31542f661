"""The layout of a packed operand.

A *line* is one of the operand's vectors along k: a column on the right, a row on the left. A
*panel* holds `width` neighbouring lines as an array (steps, width, depth), so that a kernel reads
it front to back and finds `step_depth` consecutive k of one line in each lane. The last panel is
only as wide as the lines that remain. A vector read from it runs on into other data, in lanes
that are never stored, so the buffer ends with some slack.
"""

from typing import NamedTuple

from matmill.jit.function import Function
from matmill.jit.types import Type, bf16, f32
from matmill.jit.values import Value
from matmill.jit.vectors import Count, load_vector
from matmill.layout.axes import round_up

#: Bytes after the last panel that kernels may read: the widest vector.
SLACK = 64


class Panels(NamedTuple):
    element: Type
    width: int
    step_depth: int = 1

    @property
    def step_bytes(self) -> int:
        """What one line takes in one step."""
        return self.step_depth * self.element.size

    @property
    def items(self) -> list[tuple[int, int]]:
        """The (size, count) of what a step holds for each line, side by side."""
        return [(self.step_bytes, 1)]

    def line_bytes(self, depth: int) -> int:
        return round_up(depth, self.step_depth) * self.element.size

    def matrix_bytes(self, lines: int, depth: int) -> int:
        return lines * self.line_bytes(depth)

    def step_stride(self, lines: int) -> int:
        """The bytes from one step to the next, in a panel of so many lines."""
        return lines * self.step_bytes

    def operand(
        self, fn: Function, step: Value, line: int, k: int, wanted: Type, lanes: int, count: Count
    ) -> Value:
        """A dot's operand of type `wanted`: `lanes` lines of a step, from its k-th element on."""
        address, element, depth = step + line * self.step_bytes, self.element, wanted.lanes // lanes
        if depth == self.step_depth:
            return load_vector(fn, address, element.vector(wanted.lanes), count).cast(wanted)
        # Loading the step once for each of its parts takes no register from the tile.
        whole = address.load(element.vector(lanes * self.step_depth), volatile=True)
        if depth > 1:
            picked = [lane * self.step_depth + k + i for lane in range(lanes) for i in range(depth)]
            return whole.shuffle(picked).cast(wanted)
        words = whole.bitcast(Type("int" if element.kind == "int" else "uint", 8 * self.step_bytes))
        if element == bf16:
            return (words & 0xFFFF0000 if k else words << 16).bitcast(f32)
        above = element.bits * (self.step_depth - 1)
        return (words << above - k * element.bits >> above).cast(wanted)

    def read(
        self, matrix: Value, shape: tuple[Value, Value], line: Value, k: Value, lanes: int
    ) -> Value:
        """Element `k` of `lanes` lines in one panel, out of a matrix of (lines, depth)."""
        lines, depth = shape
        first = line - line % self.width
        steps = (depth + (self.step_depth - 1)) // self.step_depth
        across = (lines - first).at_most(self.width)
        index = first * steps + k // self.step_depth * across + line - first
        if self.step_depth == 1:
            return (matrix + index * self.step_bytes).load(self.element.vector(lanes))
        word = Type("uint", self.element.bits * self.step_depth)
        words = (matrix + index * self.step_bytes).load(word.vector(lanes))
        shift = (k % self.step_depth * self.element.bits).cast(word).splat(lanes)
        return (words >> shift).cast(self.element.as_kind("uint")).bitcast(self.element)
