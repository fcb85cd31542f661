"""Cutting a graph into parts, each of which is one job.

Nodes are taken in order. A part stays *open*, and takes in the element-wise work that follows,
until something needs one of its values in memory, or touches memory that it uses. It runs at the
place of its last node. An open part reads only what closed ones have stored, so there is no cycle.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence

from matmill.compiler.buffers import BufferGraph, Node, Tensor
from matmill.compiler.ops.products import Frame
from matmill.compiler.orders import innermost
from matmill.expr.folds import BEST_INDEX, BEST_VALUE, Fold
from matmill.expr.functions import FUNCTIONS
from matmill.layout.axes import Shape
from matmill.layout.sizes import largest, typical
from matmill.lazy import lazy

# What one job has room for, and one finish kernel compiles quickly.
_MOST_PRODUCTS = 4
_MOST_ARRAYS = 40
_MOST_NODES = 120
#: Work on a smaller shape is repeated for each element it is broadcast to, if it costs so little.
_CHEAP = 4
#: Fewer items than this are not worth a transposition in tiles.
FEW_ITEMS = 1024
#: A product totals its own rows if blocks of whole rows are as good as any: if it has so many,
#: and they are so short, and an rhs that must be staged for each block is so small.
_MANY_ROWS, _SHORT_ROW, _SMALL_RHS = 512, 1024, 1 << 15
#: Half of so long a sum saves more than a mirror and a job for what follows it cost.
_LONG_SUM = 128

_WRITES = ("store", "put")
#: How many of a node's first inputs are multiplied, and so not read element by element.
_FACTORS = {"product": 2, "convolution": 3}


class Part:
    """Nodes that are computed together, in one shape, or else one node that cannot be fused."""

    __slots__ = (
        "convolves", "factors", "fold", "frame", "last", "live", "nodes", "open", "products",
        "reads", "stores",
    )  # fmt: skip

    def __init__(self) -> None:
        self.nodes: list[Node] = []
        #: Those of its nodes that others have yet to use.
        self.live: set[Node] = set()
        self.stores: list[Node] = []
        #: What it reads element by element, and what it multiplies.
        self.reads: dict[Tensor, None] = {}
        self.factors: list[Tensor] = []
        #: A convolution counts as a product, and shares its job with no other.
        self.products, self.convolves = 0, False
        #: Of its products, with whether they must be computed as their transposes.
        self.frame: tuple[Frame, bool] | None = None
        #: Of its folds, with the shape that they take in.
        self.fold: tuple[Shape, Fold] | None = None
        self.last, self.open = 0, True

    @property
    def arrays(self) -> int:
        return len(self.reads) + len(self.factors) + len(self.live) + len(self.stores)


def is_final(node: Node) -> bool:
    """Whether it is a fold whose own job cannot use its results."""
    return type(node.detail) is Fold and node.detail.kind != "rows"


def needed_nodes(graph: BufferGraph, results: Iterable[Node]) -> list[Node]:
    """Those that a result depends on, or that have an effect: a store or an error."""
    wanted, needed = set(results), []
    for node in reversed(graph.nodes):
        if node.operation in _WRITES:
            written = node.inputs[0].node
            if written.operation != "input" and written not in wanted:
                continue
        elif node.is_given or (node not in wanted and node.operation != "check"):
            continue
        needed.append(node)
        for x in node.inputs:
            wanted.add(x.node)
    return needed[::-1]


def partition(
    graph: BufferGraph, nodes: Sequence[Node], results: Sequence[Node]
) -> tuple[list[Part], set[Node]]:
    """The parts in the order in which they run, and the nodes that need memory."""
    cutter = _Cutter(graph, nodes, results)
    for node in nodes:
        if node.operation in ("empty", "pick"):
            continue
        if node.operation == BEST_VALUE:
            cutter.accompany(node)
        elif node.working:
            cutter.compute(node)
        elif node.operation == "store":
            cutter.store(node)
        else:
            cutter.stand_alone(node)
        cutter.previous = node
    parts = [part for part in cutter.parts if part.nodes]
    return sorted(parts, key=lambda part: part.last), cutter.stored


class _Cutter:
    def __init__(self, graph: BufferGraph, nodes: Sequence[Node], results: Sequence[Node]) -> None:
        self.graph = graph
        self.parts: list[Part] = []
        self.stored = set(results)
        self.previous: Node | None = None
        #: How many uses each node has left. That of a result never comes.
        self._uses = [0] * len(graph.nodes)
        for used in (*results, *(x.node for node in nodes for x in node.inputs)):
            self._uses[used.number] += 1
        self._part_of: dict[Node, Part] = {}
        #: By memory, the parts that use it and may still be open.
        self._readers: defaultdict[Node | None, list[Part]] = defaultdict(list)
        self._writers: dict[Node | None, Part] = {}
        self._latest_closed = -1

    def compute(self, node: Node) -> None:
        self._before_reading(node.inputs)
        factors = _FACTORS.get(node.operation, 0)
        for x in node.inputs:
            if (source := self._open_part(x.node)) and (
                factors or not self._may_join(source, x, node)
            ):
                self._close(source)

        part = None
        for x in node.inputs:
            source = self._open_part(x.node)
            if source is None or source is part:
                continue
            if not (_have_room(part, source, len(node.inputs)) and _agree(part, source)):
                self._close(source)
            else:
                part = source if part is None else self._merge(part, source)
        part = part or self._new_part()

        for number, x in enumerate(node.inputs):
            if self._part_of.get(x.node) is not part:
                self._read(part, x, is_factor=number < factors)
            self._use(x.node)
        if node.operation == "convolution":
            part.products, part.convolves = 1, True
        elif factors:
            a, b, *_ = node.inputs
            part.products, part.frame = 1, (node.detail.frame, bool(a.header and not b.header))
        elif type(node.detail) is Fold:
            part.fold = node.inputs[0].shape, node.detail
        self._add(part, node)

    def accompany(self, node: Node) -> None:
        """For a second result of the node just before it."""
        (first,) = node.inputs
        self._use(first.node)
        self._add(self._part_of[first.node], node)

    def store(self, node: Node) -> None:
        destination, source = node.inputs
        self._before_reading(node.inputs)
        if self._only_moves_attention(source, destination):
            self._before_writing(destination, None)
            self.parts[-1].stores, self.parts[-1].last = [node], node.number
            return
        part = self._open_part(source.node)
        if part is None or not self._can_store(part, source, destination):
            self.stand_alone(node)
            return
        self._before_writing(destination, part)
        self._use(source.node)
        part.stores.append(node)
        part.last = node.number
        self._writers[self.graph.memory_of(destination.node)] = part

    def stand_alone(self, node: Node) -> None:
        self._before_reading(node.inputs)
        for x in node.inputs:
            self._close(self._part_of.get(x.node))
            self.stored.add(x.node)
            self._use(x.node)
        if node.operation in _WRITES:
            self._before_writing(node.inputs[0], None)
        elif node.operation == "check":  # If it raises, the stores before it have been made.
            while self._writers:
                self._close(self._writers.popitem()[1])
        part = self._new_part()
        part.nodes, part.last = [node], node.number
        self._close(part)

    def _before_reading(self, tensors: Iterable[Tensor]) -> None:
        if self._writers:
            for x in tensors:
                self._close(self._writers.pop(self.graph.memory_of(x.node), None))

    def _before_writing(self, destination: Tensor, writer: Part | None) -> None:
        self._close(self._part_of.get(destination.node))
        self.stored.add(destination.node)
        memory = self.graph.memory_of(destination.node)
        for reader in self._readers.pop(memory, ()):
            if reader is not writer:
                self._close(reader)

    def _may_join(self, part: Part, x: Tensor, user: Node) -> bool:
        if not x.is_whole or is_final(x.node):
            return False
        if x.node.operation == "product" and self._is_better_alone(x.node):
            return False
        if type(user.detail) is Fold:
            if not _can_fold(part, x.shape, user.detail):
                return False
        elif part.fold:
            if user.shape not in _shapes_in(*part.fold):
                return False
        elif x.shape != user.shape:
            uses = sum(y.node is x.node for y in user.inputs)
            only_user = part.live == {x.node} and self._uses[x.node.number] == uses
            return only_user and not (part.products or part.stores) and _cost(part) <= _CHEAP
        return not self._holds_too_much(part, x.node)

    def _is_better_alone(self, product: Node) -> bool:
        if product.detail.is_symmetric:  # The scores of a search might not even fit in memory.
            return (
                typical(product.inputs[0].shape[-1]) >= _LONG_SUM and product not in self._searched
            )
        return bool(product.detail.is_gate)

    @lazy
    def _searched(self) -> set[Node]:
        """The nodes whose values a selection takes in, as they are or through element-wise work."""
        found: set[Node] = set()
        for node in reversed(self.graph.nodes):
            if node.operation == BEST_INDEX or (node in found and type(node.detail) is str):
                found.update(x.node for x in node.inputs if x.is_whole)
        return found

    def _holds_too_much(self, part: Part, value: Node) -> bool:
        """Whether putting it off past other jobs would keep more memory alive than it frees."""
        if part.last > self._latest_closed:
            return False
        inputs = {x.node for x in (*part.reads, *part.factors)}
        held = sum(x.nbytes for x in inputs if not (x.is_given or self._uses[x.number]))
        return typical(held) > typical(value.nbytes)

    def _only_moves_attention(self, source: Tensor, destination: Tensor) -> bool:
        """Whether the attention just before could as well write its result to `destination`."""
        node = source.node
        return (
            node.operation == "attention"
            and node is self.previous
            and source.is_whole
            and source.dtype == destination.dtype
            and self._uses[node.number] == 1
            and not any(self.graph.may_overlap(x, destination) for x in node.inputs)
        )

    def _can_store(self, part: Part, source: Tensor, destination: Tensor) -> bool:
        graph = self.graph
        if (
            not source.is_whole
            or is_final(source.node)
            or part.arrays >= _MOST_ARRAYS
            or self._holds_too_much(part, source.node)
        ):
            return False
        if (
            not part.products
            and typical(source.size) > FEW_ITEMS
            and innermost(source) != innermost(destination)
        ):
            return False
        memory = graph.memory_of(destination.node)
        if self._part_of.get(destination.node) is part or any(
            graph.memory_of(x.node) is memory for x in part.factors
        ):
            return False
        return all(
            graph.in_step(x, destination) for x in part.reads if graph.may_overlap(x, destination)
        )

    def _add(self, part: Part, node: Node) -> None:
        part.nodes.append(node)
        part.live.add(node)
        part.last, self._part_of[node] = node.number, part

    def _read(self, part: Part, x: Tensor, is_factor: bool) -> None:
        if is_factor:
            part.factors.append(x)
        else:
            part.reads[x] = None
        self.stored.add(x.node)
        self._readers[self.graph.memory_of(x.node)].append(part)

    def _use(self, node: Node) -> None:
        self._uses[node.number] -= 1
        if not self._uses[node.number] and node in self._part_of:
            self._part_of[node].live.discard(node)

    def _new_part(self) -> Part:
        self.parts.append(Part())
        return self.parts[-1]

    def _open_part(self, node: Node) -> Part | None:
        part = self._part_of.get(node)
        return part if part and part.open else None

    def _close(self, part: Part | None) -> None:
        if part and part.open:
            part.open = False
            self._latest_closed = max(self._latest_closed, part.last)

    def _merge(self, part: Part, other: Part) -> Part:
        for node in other.nodes:
            self._part_of[node] = part
        for x in (*other.reads, *other.factors):
            self._readers[self.graph.memory_of(x.node)].append(part)
        for node in other.stores:
            self._writers[self.graph.memory_of(node.inputs[0].node)] = part
        part.nodes += other.nodes
        part.stores += other.stores
        part.factors += other.factors
        part.live |= other.live
        part.reads |= other.reads
        part.products += other.products
        part.convolves |= other.convolves
        part.frame, part.fold = part.frame or other.frame, part.fold or other.fold
        other.nodes, other.open = [], False
        return part


def _have_room(part: Part | None, other: Part, more_arrays: int) -> bool:
    both = [other] if part is None else [part, other]
    most_products = 1 if any(x.convolves for x in both) else _MOST_PRODUCTS
    return (
        (part is None or not (part.frame and other.frame) or part.frame == other.frame)
        and sum([x.products for x in both]) <= most_products
        and sum([len(x.nodes) for x in both]) < _MOST_NODES
        and sum([x.arrays for x in both]) + more_arrays <= _MOST_ARRAYS
    )


def _agree(part: Part | None, other: Part) -> bool:
    """Whether each can take on the other's fold."""
    return part is None or all(
        _can_fold(a, *b.fold) for a, b in ((part, other), (other, part)) if b.fold
    )


def _can_fold(part: Part, shape: Shape, fold: Fold) -> bool:
    if part.fold:
        # One job makes only one selection.
        return part.fold == (shape, fold) and fold.kind != "best"
    if part.frame is None:
        return not part.convolves
    frame, is_transposed = part.frame
    if frame.shape != shape:
        return False
    if fold.kind == "best":
        return frame.full_axis(fold.axis) >= -2
    return (
        fold.kind == "rows"
        and frame.full_axis(fold.axis) == -1
        and not is_transposed
        and fold.size <= _SHORT_ROW
        and typical(math.prod(shape[:-1])) >= _MANY_ROWS
        and all(
            rhs.header or largest(math.prod(rhs.shape[-2:])) <= _SMALL_RHS
            for rhs in part.factors[1::2]
        )
    )


def _shapes_in(shape: Shape, fold: Fold) -> list[Shape]:
    """Those that element-wise nodes may have in a part with this fold."""
    of_totals = (*shape[: fold.axis], 1, *shape[fold.axis + 1 :])
    return [shape, of_totals] if fold.kind == "rows" else [shape]


def _cost(part: Part) -> int:
    return sum(FUNCTIONS[x.operation].cost if x.operation in FUNCTIONS else 1 for x in part.nodes)
