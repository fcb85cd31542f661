"""Cutting fusable nodes into passes over memory, once the shapes are known."""

from typing import Any, NamedTuple

from matmill.graph.products import Frame, check_extras, product_frame
from matmill.layout.axes import Shape, broadcast_shapes
from matmill.ops.fusion.graph import Node, cone, in_order, inputs_of, worth_keeping
from matmill.weights.packed import Packed

# What one job has room for, and one finish kernel compiles quickly.
_MOST_PRODUCTS = 4
_MOST_ARRAYS = 40
_MOST_NODES = 120


class Pass(NamedTuple):
    """One launch."""

    frame: Frame
    nodes: list[Node]
    outputs: list[Node]


class _Shaped(NamedTuple):
    shape: Shape


class Shapes:
    """The shapes of `nodes`, given their inputs' values. It raises what NumPy would."""

    def __init__(self, nodes: list[Node], values: dict[Node, Any]) -> None:
        self.of: dict[Node, Shape] = {node: value.shape for node, value in values.items()}
        #: Products can share a pass if these agree: the frame, and whether it must be transposed.
        self.kinds: dict[Node, tuple[Frame, bool]] = {}
        for node in nodes:
            if node.operation == "matmul":
                a, b = (values.get(x, _Shaped(self.of[x])) for x in node.inputs[:2])
                frame, (_, names) = product_frame("matmul", a, b), node.detail
                shapes = [self.of[x] for x in node.inputs[2:]]
                check_extras(frame, dict(zip(names, shapes, strict=True)))
                self.of[node] = frame.shape
                self.kinds[node] = frame, isinstance(a, Packed) and not isinstance(b, Packed)
            else:
                self.of[node] = _broadcast(node.operation, [self.of[x] for x in node.inputs])

    def suit_one_pass(self, nodes: list[Node], shape: Shape, outputs: int = 1) -> bool:
        products = [node for node in nodes if node.operation == "matmul"]
        kinds = {self.kinds[product] for product in products}
        return (
            len(kinds) <= 1
            and all(frame.shape == shape for frame, _ in kinds)
            and {x for product in products for x in product.inputs}.isdisjoint(nodes)
            and len(products) <= _MOST_PRODUCTS
            and len(nodes) <= _MOST_NODES
            and len(inputs_of(nodes)) + outputs <= _MOST_ARRAYS
        )


def cut(nodes: list[Node], results: list[Node], shapes: Shapes) -> list[Pass]:
    """As few passes as can be. A product that two need is kept, if there is room."""
    passes: list[Pass] = []
    known = set(inputs_of(nodes))
    roots: list[Node] = []

    def close() -> None:
        inside = cone(roots, known)
        kept = in_order(worth_keeping(inside, set(nodes) - known).difference(roots))
        outputs = roots + kept[: _MOST_ARRAYS - len(inputs_of(inside)) - len(roots)]
        frames = [shapes.kinds[node][0] for node in inside if node in shapes.kinds]
        passes.append(Pass(frames[0] if frames else Frame.of(shapes.of[roots[0]]), inside, outputs))
        known.update(outputs)

    for node in in_order(_stored(nodes, results, shapes)):
        shape = shapes.of[node]
        if roots and not (
            shape == shapes.of[roots[0]]
            and shapes.suit_one_pass(cone([*roots, node], known), shape, len(roots) + 1)
        ):
            close()
            roots = []
        roots.append(node)
    close()
    return passes


def _stored(nodes: list[Node], results: list[Node], shapes: Shapes) -> set[Node]:
    """The nodes that have to be written to memory."""
    known = set(inputs_of(nodes))
    stored = set(known)
    for node in nodes:
        shape = shapes.of[node]
        computed = [x for x in node.inputs if x not in stored and x.operation != "literal"]
        for x in computed:
            if node.operation == "matmul" or not shapes.suit_one_pass(cone([x], stored), shape):
                stored.add(x)
        while computed and not shapes.suit_one_pass(cone([node], stored), shape):
            stored.add(computed.pop())
    return stored - known | set(results)


def _broadcast(operation: str, shapes: list[Shape]) -> Shape:
    result: Shape = ()
    for shape in shapes:
        if (both := broadcast_shapes(result, shape)) is None:
            listed = " and ".join(map(str, shapes))
            raise ValueError(f"{operation}: operands of shapes {listed} do not broadcast")
        result = both
    return result
