"""The IR for one range of sizes and one kind of layout: nodes with memory, and views onto them."""

import math
from collections.abc import Container
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

from matmill.cpu.runtime.jumps import When
from matmill.formats.elements import Array, DType, element_of
from matmill.formats.header import Header
from matmill.ir.graph import Unsupported
from matmill.ir.promotion import INDEX
from matmill.jit.types import Type
from matmill.layout.axes import Shape, Strides, dense_strides
from matmill.layout.overlap import SAME_START, bounds

#: Literals lie at multiples of the largest item.
_LITERAL_ALIGNMENT = 8
#: The operations that store into their first input.
WRITES = ("store", "put", "paged")
#: How many of a node's first inputs are multiplied, and so not read element by element.
FACTORS = {"product": 2, "convolution": 3}


@dataclass(eq=False, repr=False, slots=True)
class Node:
    """One piece of memory and what fills it, or else one effect on memory.

    | operation | inputs | detail |
    | "input" | | its number among the call's arguments |
    | "literal" | | its offset among the graph's literals |
    | "size" | | its place among the graph's sizes |
    | "empty" | | a `Header`, if it is to hold a packed operand |
    | a function of an `Expression` | its operands | that term's detail |
    | "product" | a, b, and its `extras` | `ProductOptions` |
    | "convolution" | x, its packed weight, and perhaps Winograd's | `ConvolutionOptions` |
    | a reduction of an `Expression` | what it takes in | `Reduction` |
    | "attention" | q, k, v, the scale, and any mask and checked lengths | `AttentionOptions` |
    | "paged" | a layer's cache, q, k, v, checked indices, any sinks and angles | its operator |
    | "grouped" | x, a stack, its sums and scales, the checked ends | names as in `extras` |
    | "store" | destination, source | |
    | "check" | indices | `Bounds` |
    | "take" | table, with its entries along a last axis; indices | `Bounds`, unless checked |
    | "put" | such a table, checked indices, source | the function that combines, if any |
    | "blend" | such a table; checked indices and weights, with a last axis of taps | |
    | "select" | a mask, and any values | |
    | "accumulate" | x | `Cumulative` |
    | "sort" | keys, or an earlier round | the length of the runs that it merges, or 0 |
    | "mend" | sorted words that end in indices; the keys | the bits of an index |
    | "search" | sorted keys, keys | whether equal ones count |
    | "jump" | any condition, and then what must be in memory there | `Jump` |
    | "channels" | packed matrix, checked indices | |
    | "pack" | matrices | `Header` |
    | "pick" | a stack; a checked index or a counter | `Spacing`; it lies in the stack's memory |

    A node reads memory as it is at the node's place in the graph.
    """

    number: int
    operation: str
    inputs: tuple["Tensor", ...]
    shape: Shape
    strides: Strides
    dtype: DType
    detail: Any
    #: The type in which it is computed, if it is part of an expression and so can be fused.
    working: Type | None = None
    #: The node that takes its place, once all of it has been overwritten.
    successor: "Node | None" = None
    #: The size of its memory, if it is a packed input, whose shape does not tell.
    packed_bytes: int | None = None

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def whole(self) -> "Tensor":
        return Tensor(self, self.shape, self.strides, self.dtype)

    @property
    def may_raise(self) -> bool:
        return self.operation == "check" or (self.operation == "take" and bool(self.detail))

    @property
    def is_given(self) -> bool:
        """Whether its memory is there before the program runs."""
        return self.operation in ("input", "literal", "size")


class Tensor(NamedTuple):
    """An array in a node's memory. An axis of length 1 has stride 0."""

    node: Node
    shape: Shape
    strides: Strides
    dtype: DType
    offset: int = 0
    writeable: bool = True
    #: If it is packed. Then it has no strides.
    header: Header | None = None

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_whole(self) -> bool:
        """Whether it is its node, element for element."""
        node = self.node
        is_alike = self.shape == node.shape and self.strides == node.strides
        return is_alike and _is_zero(self.offset) and self.dtype.itemsize == node.dtype.itemsize

    def view(self, shape: Shape, strides: Strides, offset: int = 0) -> "Tensor":
        """Other elements of the same memory. `offset` counts from this tensor's first."""
        strides = squeezed(shape, strides)
        return Tensor(self.node, shape, strides, self.dtype, self.offset + offset, self.writeable)


@dataclass(slots=True)
class Jump:
    """Nothing is fused across its node. That of a counted loop's start holds the counter."""

    when: When
    #: The node after which the program goes on, if it does jump.
    target: Node | None = None
    #: A loop's turns.
    length: int = 0


class ArrayType(NamedTuple):
    shape: Shape
    strides: Strides
    dtype: DType
    writeable: bool


#: All that a program may depend on of an argument.
ArgumentType: TypeAlias = ArrayType | Header


def squeezed(shape: Shape, strides: Strides) -> Strides:
    """The strides, with 0 for each axis of length 1."""
    if 1 not in shape:
        return strides
    return tuple([0 if n == 1 else stride for n, stride in zip(shape, strides, strict=True)])


class BufferGraph:
    """Collects the nodes of one call. Its arguments are `arity` arrays, and then its `numbers`."""

    def __init__(self, arity: int, overlaps: bytes = b"", twins: Container[int] = ()) -> None:
        """`overlaps` has a byte of `layout.overlap` for each array, or none if all lie apart.

        `twins` are the numbers of arrays that start where the one before them does.
        """
        self.nodes: list[Node] = []
        self.arity, self.overlaps, self._twins = arity, overlaps, twins
        #: The bytes of the "literal" nodes, for the program. Nothing is decided by them.
        self.literals = bytearray()
        #: The name of each `Number` that is read, and the type in which it must be brought.
        self.numbers: dict[tuple[Any, DType], Tensor] = {}
        #: The symbolic sizes that are read as numbers. Each call patches them into the program.
        self.sizes: dict[int, Tensor] = {}
        #: By memory, what was made from a view of it and an option, and still holds.
        self.derived: dict[Node | None, dict[tuple[Tensor, Any], Tensor]] = {}
        #: The number of the node that starts the innermost loop or branch that is still open.
        self.block_start = 0
        #: The nodes into which a "pick" points. No other can take their place.
        self.picked: set[Node] = set()
        #: Whether new arrays may lie otherwise than NumPy's would.
        self.has_free_layouts = False
        self._known_literals: dict[tuple[bytes, DType, Shape], Tensor] = {}

    def input(self, number: int, argument: ArgumentType) -> Tensor:
        if isinstance(argument, Header):
            node = self._append("input", (), argument.shape, (), argument.dtype, number)
            node.packed_bytes = argument.extent
            return Tensor(node, node.shape, (), node.dtype, 0, False, argument)
        shape, strides, dtype, writeable = argument
        node = self._append("input", (), shape, squeezed(shape, strides), dtype, number)
        return Tensor(node, shape, node.strides, dtype, 0, writeable)

    def literal(self, array: Array) -> Tensor:
        """A few numbers that are the same in every call."""
        key = content, dtype, shape = array.tobytes(), array.dtype, array.shape
        if key not in self._known_literals:
            strides = dense_strides(shape, dtype.itemsize)
            node = self._append("literal", (), shape, strides, dtype, len(self.literals))
            self.literals += content + bytes(-len(content) % _LITERAL_ALIGNMENT)
            self._known_literals[key] = Tensor(node, shape, strides, dtype, 0, False)
        return self._known_literals[key]

    def size(self, size: int) -> Tensor:
        if size not in self.sizes:
            node = self._append("size", (), (), (), INDEX, len(self.sizes))
            self.sizes[size] = Tensor(node, (), (), INDEX, 0, False)
        return self.sizes[size]

    def number(self, name: Any, dtype: DType) -> Tensor:
        if (name, dtype) not in self.numbers:
            node = self._append("input", (), (), (), dtype, self.arity + len(self.numbers))
            self.numbers[name, dtype] = Tensor(node, (), (), dtype, 0, False)
        return self.numbers[name, dtype]

    def add(
        self,
        operation: str,
        inputs: tuple[Tensor, ...],
        shape: Shape,
        dtype: DType,
        strides: Strides | None = None,
        detail: Any = "",
        working: Type | None = None,
    ) -> Tensor:
        """A node with memory of its own, without gaps, in C order unless it has `strides`."""
        strides = dense_strides(shape, dtype.itemsize) if strides is None else strides
        for x in inputs:
            if x.node.successor:
                inputs = tuple(map(current, inputs))
                break
        for x in inputs:
            if x.node.dtype.kind == "c":
                inputs = self._of_complex(operation, inputs, working)
                break
        if operation in WRITES:
            self.derived.pop(self.memory_of(inputs[0].node), None)
        node = self._append(operation, inputs, shape, strides, dtype, detail, working)
        return Tensor(node, shape, strides, dtype)

    def written(self, first: int = 0) -> list[Node]:
        """The nodes whose memory is stored into, by those from `first` on."""
        stores = (x for x in self.nodes[first:] if x.operation in WRITES)
        return [owner_of(x.inputs[0].node) for x in stores]

    def written_inputs(self, first: int = 0) -> set[Node]:
        return {node for node in self.written(first) if node.operation == "input"}

    def is_written_after(self, start: Node, *nodes: Node) -> bool:
        """Whether a later node than `start` may have changed the memory of any of `nodes`."""
        if start.number < self.block_start:  # An earlier turn of a loop may have.
            return True
        written = set(map(self.memory_of, self.written(start.number + 1)))
        return any(node.successor or self.memory_of(node) in written for node in nodes)

    def memory_of(self, node: Node) -> Node | None:
        """A key that is equal for nodes that may share memory. Overlapping inputs have None."""
        node = owner_of(node)
        shared = self.overlaps and node.operation == "input" and self._overlap_of(node)
        return None if shared else node

    def may_overlap(self, a: Tensor, b: Tensor) -> bool:
        if a.node is not b.node:
            return self.memory_of(a.node) is self.memory_of(b.node)
        a_low, a_high = bounds(a.shape, a.strides, a.dtype.itemsize, a.offset)
        b_low, b_high = bounds(b.shape, b.strides, b.dtype.itemsize, b.offset)
        return a_low < b_high and b_low < a_high

    def start_together(self, a: Tensor, b: Tensor) -> bool:
        """Whether their first elements are known to lie at the same place."""
        if a.node is b.node or a.offset != b.offset:
            return a.offset == b.offset
        if not a.node.operation == b.node.operation == "input":
            return False
        first, second = sorted((a.node.detail, b.node.detail))
        return second == first + 1 and second in self._twins

    def in_step(self, a: Tensor, b: Tensor) -> bool:
        """Whether an element of `a` can meet no other element of `b` than its counterpart."""
        of_a, of_b = ((x.shape, x.strides, x.offset, x.dtype.itemsize) for x in (a, b))
        if of_a != of_b:
            return False
        return a.node is b.node or all(self._overlap_of(x.node) == SAME_START for x in (a, b))

    def _of_complex(
        self, operation: str, inputs: tuple[Tensor, ...], working: Type | None
    ) -> tuple[Tensor, ...]:
        """The inputs of a node, of which some lie in complex memory."""
        if operation == "store":
            keeps = inputs[0].dtype.kind in "cb" or inputs[1].dtype.kind != "c"
        else:
            keeps = not working or working.is_complex or working.kind == "bool"
            keeps = keeps or all(x.dtype.kind != "c" for x in inputs)
        if not keeps:  # NumPy warns of an imaginary part that is lost, or else raises.
            raise Unsupported
        is_elementwise = working and operation not in ("product", "convolution")
        return tuple(map(self._part_as_value, inputs)) if is_elementwise else inputs

    def _part_as_value(self, x: Tensor) -> Tensor:
        """A view of all the real or imaginary parts of a node as a node, which can join its job."""
        node = x.node
        is_all = (x.shape, x.strides) == (node.shape, node.strides)
        if not node.working or x.dtype == node.dtype or not is_all:
            return x
        whole = node.whole
        name, strides = "imag" if x.offset else "real", tuple(s // 2 for s in x.strides)
        return self.add(name, (whole,), x.shape, x.dtype, strides, working=element_of(node.dtype))

    def _overlap_of(self, node: Node) -> int:
        number: int = node.detail if node.operation == "input" else self.arity
        return self.overlaps[number] if number < self.arity else 0

    def _append(self, *fields: Any) -> Node:
        node = Node(len(self.nodes), *fields)
        self.nodes.append(node)
        return node


def owner_of(node: Node) -> Node:
    """The node whose memory it lies in."""
    while node.operation == "pick":
        node = node.inputs[0].node
    return node


def current(tensor: Tensor) -> Tensor:
    """The same view, onto whichever node holds its values now."""
    successor = tensor.node.successor
    return tensor if successor is None else Tensor(successor, *tensor[1:])


def _is_zero(offset: int) -> bool:
    """Whether it is zero at every size, so that the start of a slice needs no guard."""
    return type(offset) is int and not offset
