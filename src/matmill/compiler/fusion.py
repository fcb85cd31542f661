"""Partitions a buffer graph into fusion groups. Each group becomes one job.

Nodes are taken in order. A group stays *open*, and takes in the element-wise work that follows,
until something needs one of its values in memory, or touches memory that it uses. It runs at the
place of its last node. An open group reads only what closed ones have stored, so there is no cycle.
"""

import math
from collections import defaultdict
from collections.abc import Container, Iterable, Sequence

from matmill.compiler.buffers import FACTORS, WRITES, BufferGraph, Node, Tensor, owner_of
from matmill.compiler.dequantizing import dequantized_too_early
from matmill.compiler.ops.products import Frame
from matmill.compiler.orders import innermost
from matmill.expr.functions import FUNCTIONS
from matmill.expr.reductions import BEST_INDEX, BEST_VALUE, Reduction
from matmill.layout.axes import Shape
from matmill.layout.sizes import largest, typical
from matmill.lazy import lazy

# What one job has room for, and one epilogue compiles quickly.
_MOST_PRODUCTS = 4
_MOST_ARRAYS = 40
_MOST_NODES = 120
#: Work on a smaller shape is repeated for each element it is broadcast to, if it costs so little.
_CHEAP = 4
#: Fewer items than this are not worth a transposition in tiles.
FEW_ITEMS = 1024
#: A product totals its own rows if blocks of whole rows are as good as any: if it has so many,
#: and they are so short, and an rhs that must be packed for each block is so small.
_MANY_ROWS, _SHORT_ROW, _SMALL_RHS = 512, 1024, 1 << 15
#: Half of so long a sum saves more than a mirror and a job for what follows it cost.
_LONG_SUM = 128


class FusionGroup:
    """Nodes that are computed together, in one shape, or else one node that cannot be fused."""

    __slots__ = (
        "convolves", "factors", "frame", "last", "live", "nodes", "open", "products",
        "reads", "reduction", "stores",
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
        #: Of its reductions, with the shape that they take in.
        self.reduction: tuple[Shape, Reduction] | None = None
        self.last, self.open = 0, True

    @property
    def arrays(self) -> int:
        return len(self.reads) + len(self.factors) + len(self.live) + len(self.stores)


def is_final(node: Node) -> bool:
    """Whether it is a reduction whose own job cannot use its results."""
    return type(node.detail) is Reduction and node.detail.kind != "rows"


def needed_nodes(graph: BufferGraph, results: Iterable[Node]) -> list[Node]:
    """The nodes that a result depends on, or that have an effect: a store or an error."""
    wanted, needed = set(results), []
    for node in reversed(graph.nodes):
        if node.operation in WRITES:
            written = owner_of(node.inputs[0].node)
            if written.operation != "input" and wanted.isdisjoint((written, node)):
                continue
        elif node.is_given or not (node in wanted or node.may_raise or node.operation == "jump"):
            continue
        needed.append(node)
        for x in node.inputs:
            wanted.add(x.node)
    return needed[::-1]


def partition(
    graph: BufferGraph, nodes: Sequence[Node], results: Sequence[Node]
) -> tuple[list[FusionGroup], set[Node]]:
    """The groups in the order in which they run, and the nodes that need memory."""
    groups, stored = _partition(graph, nodes, results, ())
    if early := dequantized_too_early(nodes, stored.difference(results)):
        return _partition(graph, nodes, results, early)
    return groups, stored


def _partition(
    graph: BufferGraph, nodes: Sequence[Node], results: Sequence[Node], apart: Container[Node]
) -> tuple[list[FusionGroup], set[Node]]:
    """The nodes in `apart` join no group of their inputs."""
    partitioner = _Partitioner(graph, nodes, results)
    for node in nodes:
        if node in apart:
            partitioner.close_inputs(node)
        if node.operation == "empty":
            continue
        if node.operation == "pick":
            partitioner.keep_inputs(node)
        elif node.operation == BEST_VALUE:
            partitioner.accompany(node)
        elif node.working:
            partitioner.compute(node)
        elif node.operation == "store":
            partitioner.store(node)
        else:
            partitioner.stand_alone(node)
        partitioner.previous = node
    groups = [group for group in partitioner.groups if group.nodes]
    return sorted(groups, key=lambda group: group.last), partitioner.stored


class _Partitioner:
    def __init__(self, graph: BufferGraph, nodes: Sequence[Node], results: Sequence[Node]) -> None:
        self.graph = graph
        self.groups: list[FusionGroup] = []
        self.stored = set(results)
        self.previous: Node | None = None
        #: How many uses each node has left. That of a result never comes.
        self._uses = [0] * len(graph.nodes)
        for used in (*results, *(x.node for node in nodes for x in node.inputs)):
            self._uses[used.number] += 1
        reducing = (node for node in nodes if type(node.detail) is Reduction)
        #: By the node that they take in.
        self._reductions = {node.inputs[0].node: node.detail for node in reducing}
        self._group_of: dict[Node, FusionGroup] = {}
        #: By memory, the groups that use it and may still be open.
        self._readers: defaultdict[Node | None, list[FusionGroup]] = defaultdict(list)
        self._writers: dict[Node | None, FusionGroup] = {}
        self._latest_closed, self._since_jump = -1, 0

    def compute(self, node: Node) -> None:
        self._before_reading(node.inputs)
        factors = FACTORS.get(node.operation, 0)
        for x in node.inputs:
            source = self._open_group(x.node)
            if source and (factors or not self._may_join(source, x, node)):
                self._close(source)

        group = None
        for x in node.inputs:
            source = self._open_group(x.node)
            if source is None or source is group:
                continue
            if not (_have_room(group, source, len(node.inputs)) and _agree(group, source)):
                self._close(source)
            else:
                group = source if group is None else self._merge(group, source)
        group = group or self._new_group()

        for number, x in enumerate(node.inputs):
            if self._group_of.get(x.node) is not group:
                self._read(group, x, is_factor=number < factors)
            self._use(x.node)
        if node.operation == "convolution":
            group.products, group.convolves = 1, True
        elif factors:
            a, b, *_ = node.inputs
            group.products, group.frame = 1, (node.detail.frame, bool(a.header and not b.header))
        elif type(node.detail) is Reduction:
            group.reduction = node.inputs[0].shape, node.detail
        self._add(group, node)

    def accompany(self, node: Node) -> None:
        """Add a node that is the second result of the node before it."""
        (first,) = node.inputs
        self._use(first.node)
        self._add(self._group_of[first.node], node)

    def store(self, node: Node) -> None:
        destination, source = node.inputs
        self._before_reading(node.inputs)
        if self._only_moves_attention(source, destination):
            self._before_writing(destination, None)
            self.groups[-1].stores, self.groups[-1].last = [node], node.number
            return
        group = self._open_group(source.node)
        if group is None or not self._can_store(group, source, destination):
            self.stand_alone(node)
            return
        self._before_writing(destination, group)
        self._use(source.node)
        group.stores.append(node)
        group.last = node.number
        self._writers[self.graph.memory_of(destination.node)] = group

    def close_inputs(self, node: Node) -> None:
        for x in node.inputs:
            self._close(self._group_of.get(x.node))

    def keep_inputs(self, node: Node) -> None:
        for x in node.inputs:
            self._close(self._group_of.get(x.node))
            self.stored.add(x.node)
            self._use(x.node)

    def stand_alone(self, node: Node) -> None:
        self._before_reading(node.inputs)
        self.keep_inputs(node)
        if node.operation in WRITES:
            self._before_writing(node.inputs[0], None)
        elif node.operation == "jump":
            for other in self.groups[self._since_jump :]:
                self._close(other)
            self._since_jump = len(self.groups)
        elif node.may_raise:  # If it raises, the stores before it have been made.
            while self._writers:
                self._close(self._writers.popitem()[1])
        group = self._new_group()
        group.nodes, group.last = [node], node.number
        self._close(group)

    def _before_reading(self, tensors: Iterable[Tensor]) -> None:
        if self._writers:
            for x in tensors:
                self._close(self._writers.pop(self.graph.memory_of(x.node), None))

    def _before_writing(self, destination: Tensor, writer: FusionGroup | None) -> None:
        self._close(self._group_of.get(destination.node))
        self.stored.add(destination.node)
        memory = self.graph.memory_of(destination.node)
        for reader in self._readers.pop(memory, ()):
            if reader is not writer:
                self._close(reader)

    def _may_join(self, group: FusionGroup, x: Tensor, user: Node) -> bool:
        if not x.is_whole or is_final(x.node):
            return False
        if x.node.operation == "product" and self._is_better_alone(x.node):
            return False
        # If `x` is stored anyway, a reduction that cannot join had better compute `user` itself.
        reduces = self._reductions.get(user) if self._uses[x.node.number] > 1 else None
        if reduces and group.products and not _can_reduce(group, user.shape, reduces):
            return False
        if type(user.detail) is Reduction:
            if not _can_reduce(group, x.shape, user.detail):
                return False
        elif group.reduction:
            if user.shape not in _shapes_in(*group.reduction):
                return False
        elif x.shape != user.shape:
            uses = sum(y.node is x.node for y in user.inputs)
            only_user = group.live == {x.node} and self._uses[x.node.number] == uses
            return only_user and not (group.products or group.stores) and _cost(group) <= _CHEAP
        return not self._holds_too_much(group, x.node)

    def _is_better_alone(self, product: Node) -> bool:
        if product.detail.is_symmetric:  # The scores of a search might not even fit in memory.
            is_long = typical(product.inputs[0].shape[-1]) >= _LONG_SUM
            return is_long and product not in self._searched
        return bool(product.detail.is_gate)

    @lazy
    def _searched(self) -> set[Node]:
        """The nodes whose values a selection takes in, as they are or through element-wise work."""
        found: set[Node] = set()
        for node in reversed(self.graph.nodes):
            if node.operation == BEST_INDEX or (node in found and type(node.detail) is str):
                found.update(x.node for x in node.inputs if x.is_whole)
        return found

    def _holds_too_much(self, group: FusionGroup, value: Node) -> bool:
        """Whether putting it off past other jobs would keep more memory alive than it frees."""
        if group.last > self._latest_closed:
            return False
        inputs = {x.node for x in (*group.reads, *group.factors)}
        held = sum(x.nbytes for x in inputs if not (x.is_given or self._uses[x.number]))
        return typical(held) > typical(value.nbytes)

    def _only_moves_attention(self, source: Tensor, destination: Tensor) -> bool:
        """Whether the attention just before could as well write its result to `destination`."""
        node = source.node
        if node.operation != "attention" or node is not self.previous or not source.is_whole:
            return False
        is_only_moved = source.dtype == destination.dtype and self._uses[node.number] == 1
        return is_only_moved and not any(
            self.graph.may_overlap(x, destination) for x in node.inputs
        )

    def _can_store(self, group: FusionGroup, source: Tensor, destination: Tensor) -> bool:
        graph = self.graph
        is_full = group.arrays >= _MOST_ARRAYS or self._holds_too_much(group, source.node)
        if is_full or not source.is_whole or is_final(source.node):
            return False
        is_large_copy = not group.products and typical(source.size) > FEW_ITEMS
        if is_large_copy and innermost(source) != innermost(destination):
            return False
        memory = graph.memory_of(destination.node)
        is_a_factor = any(graph.memory_of(x.node) is memory for x in group.factors)
        if is_a_factor or self._group_of.get(destination.node) is group:
            return False
        overlapping = (x for x in group.reads if graph.may_overlap(x, destination))
        return all(graph.in_step(x, destination) for x in overlapping)

    def _add(self, group: FusionGroup, node: Node) -> None:
        group.nodes.append(node)
        group.live.add(node)
        group.last, self._group_of[node] = node.number, group

    def _read(self, group: FusionGroup, x: Tensor, is_factor: bool) -> None:
        if is_factor:
            group.factors.append(x)
        else:
            group.reads[x] = None
        self.stored.add(x.node)
        self._readers[self.graph.memory_of(x.node)].append(group)

    def _use(self, node: Node) -> None:
        self._uses[node.number] -= 1
        if not self._uses[node.number] and node in self._group_of:
            self._group_of[node].live.discard(node)

    def _new_group(self) -> FusionGroup:
        self.groups.append(FusionGroup())
        return self.groups[-1]

    def _open_group(self, node: Node) -> FusionGroup | None:
        group = self._group_of.get(node)
        return group if group and group.open else None

    def _close(self, group: FusionGroup | None) -> None:
        if group and group.open:
            group.open = False
            self._latest_closed = max(self._latest_closed, group.last)

    def _merge(self, group: FusionGroup, other: FusionGroup) -> FusionGroup:
        for node in other.nodes:
            self._group_of[node] = group
        for x in (*other.reads, *other.factors):
            self._readers[self.graph.memory_of(x.node)].append(group)
        for node in other.stores:
            self._writers[self.graph.memory_of(node.inputs[0].node)] = group
        group.nodes += other.nodes
        group.stores += other.stores
        group.factors += other.factors
        group.live |= other.live
        group.reads |= other.reads
        group.products += other.products
        group.convolves |= other.convolves
        group.frame = group.frame or other.frame
        group.reduction = group.reduction or other.reduction
        other.nodes, other.open = [], False
        return group


def _have_room(group: FusionGroup | None, other: FusionGroup, more_arrays: int) -> bool:
    both = [other] if group is None else [group, other]
    most_products = 1 if any(x.convolves for x in both) else _MOST_PRODUCTS
    return (
        (group is None or not (group.frame and other.frame) or group.frame == other.frame)
        and sum([x.products for x in both]) <= most_products
        and sum([len(x.nodes) for x in both]) < _MOST_NODES
        and sum([x.arrays for x in both]) + more_arrays <= _MOST_ARRAYS
    )


def _agree(group: FusionGroup | None, other: FusionGroup) -> bool:
    """Whether each can take on the other's reduction."""
    pairs = ((group, other), (other, group)) if group else ()
    return all(_can_reduce(a, *b.reduction) for a, b in pairs if b.reduction)


def _can_reduce(group: FusionGroup, shape: Shape, reduction: Reduction) -> bool:
    if group.reduction:
        # One job makes only one selection.
        return group.reduction == (shape, reduction) and reduction.kind != "best"
    if group.frame is None:
        return not group.convolves
    frame, is_transposed = group.frame
    if frame.shape != shape:
        return False
    if reduction.kind == "best":
        return frame.full_axis(reduction.axis) >= -2
    if reduction.kind != "rows" or frame.full_axis(reduction.axis) != -1 or is_transposed:
        return False
    if reduction.size > _SHORT_ROW or typical(math.prod(shape[:-1])) < _MANY_ROWS:
        return False
    plain = (rhs for rhs in group.factors[1::2] if not rhs.header)
    return all(largest(math.prod(rhs.shape[-2:])) <= _SMALL_RHS for rhs in plain)


def _shapes_in(shape: Shape, reduction: Reduction) -> list[Shape]:
    """The shapes that element-wise nodes may have in a group with this reduction."""
    of_totals = (*shape[: reduction.axis], 1, *shape[reduction.axis + 1 :])
    return [shape, of_totals] if reduction.kind == "rows" else [shape]


def _cost(group: FusionGroup) -> int:
    return sum(FUNCTIONS[x.operation].cost if x.operation in FUNCTIONS else 1 for x in group.nodes)
