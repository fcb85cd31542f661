"""Making the nodes of one trace, with NumPy's rules for their types."""

import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from matmill.expr.functions import FUNCTIONS
from matmill.formats.elements import DTYPES, DType, arithmetic, element_of, has_element
from matmill.graph.products import as_zero_point, has_kernels, must_unpack_one, result_dtype
from matmill.jit.types import Type, boolean
from matmill.layout.axes import Shape
from matmill.ops.fusion.graph import Node, cone, inputs_of
from matmill.ops.fusion.passes import Shapes
from matmill.ops.fusion.region import Region
from matmill.ops.fusion.script import Call, Stale, kind_of
from matmill.weights.packed import Packed

MOST_NODES = 10_000
PYTHON_NUMBERS = (bool, int, float, complex)


class TooLong(ValueError):
    pass


class Recorder:
    """Nodes that come from Python have a value for the traced call. Others get one on demand."""

    def __init__(self) -> None:
        self.guards: list[Node] = []
        #: The nodes that depend on no array's contents.
        self.static: set[Node] = set()
        self._values: dict[Node, Any] = {}
        self._count = 0

    def leaf(self, operation: str, value: Any) -> Node:
        node = self._add(Node(operation, detail=value if operation == "constant" else ""), value)
        if not isinstance(value, np.ndarray | Packed):
            self.static.add(node)
        return node

    def value(self, node: Node) -> Any:
        if node not in self._values:
            region = Region(cone([node], ()), [node])
            (self._values[node],) = region.run([self._values[x] for x in region.inputs])
        return self._values[node]

    def type_of(self, node: Node) -> type:
        return np.ndarray if node.fusable else type(self._values[node])

    def call(self, function: Callable[..., Any], inputs: Sequence[Node], name: str = "") -> Node:
        """Python's own work. It is tried on read-only arrays, since it must have no effects."""
        value = function(*(_read_only(self.value(node)) for node in inputs))
        static = self.static.issuperset(inputs)
        call = Call(function, "" if static else name, kind_of(value))
        node = self._add(Node("call", tuple(inputs), call), value)
        if static:
            self.static.add(node)
        return node

    def guard(self, node: Node) -> Any:
        """The node's value, to which the trace is tied from now on."""
        expected = self.value(node)

        def check(value: Any) -> None:
            if repr(value) != repr(expected):
                raise Stale

        self.guards.append(self.call(check, [node]))
        return expected

    def shape(self, node: Node) -> Node:
        nodes = cone([node], ()) if node.fusable else []
        inputs = inputs_of(nodes) if nodes else [node]

        def shape(*values: Any) -> Shape:
            return Shapes(nodes, dict(zip(inputs, values, strict=True))).of[node]

        result = self.call(shape, inputs)
        self.static.add(result)
        return result

    def elementwise(
        self, operation: str, inputs: Sequence[Node], dtype: DType, common: DType, detail: str = ""
    ) -> Node | None:
        """An operation in the type `common` that gives `dtype`, if kernels can do it."""
        arrays = [x for x in inputs if self.type_of(x) not in PYTHON_NUMBERS]
        if not all(map(has_element, (dtype, common, *(x.dtype for x in arrays)))):
            return None
        exact = operation == "cast"
        working = element_of(common) if exact else arithmetic(element_of(common))
        if operation in FUNCTIONS and _kind(working) not in FUNCTIONS[operation].kinds:
            return None
        # A number that is compared with a half is rounded to one, as in NumPy.
        numbers = [common if dtype != common else DTYPES[working]] * len(inputs)
        if operation == "where":
            numbers[0] = DTYPES[boolean]
        converted = tuple(map(self._as_array, inputs, numbers))
        ndim = max(x.ndim for x in converted)
        return self._add(Node(operation, converted, detail, dtype, working, ndim))

    def sample(self, node: Node) -> Any:
        """Something that NumPy promotes as it does the node."""
        kind = self.type_of(node)
        if kind is Packed:
            raise TypeError("a Packed can only be multiplied")
        return kind(1) if kind in PYTHON_NUMBERS else np.ones(1, node.dtype)

    def matmul(
        self, a: Node, b: Node, dtype: DType | None, activation: str | None, extras: dict[str, Node]
    ) -> Node | None:
        """The product, if kernels can compute it. `extras` go by `matmul`'s parameters."""
        if {self.type_of(a), self.type_of(b)} - {np.ndarray, Packed} or not (a.ndim and b.ndim):
            return None
        first, second = (node if node.fusable else self._values[node] for node in (a, b))
        if must_unpack_one(first, second):
            return None
        for name, node in extras.items():
            if name == "bias" and self.type_of(node) in PYTHON_NUMBERS:
                extras[name] = self.call(np.asarray, [node])
            elif name != "bias":
                operand = a if name == "a_zero_point" else b
                extras[name] = self.call(partial(as_zero_point, name, dtype=operand.dtype), [node])
        bias = extras.get("bias")
        result = result_dtype(first, second, dtype, bias, activation, len(extras) > bool(bias))
        if not has_kernels(a, b, result, bias):
            return None
        ndim = max(a.ndim, b.ndim, 2) - (a.ndim == 1) - (b.ndim == 1)
        detail = (activation, tuple(extras))
        return self._add(Node("matmul", (a, b, *extras.values()), detail, result, ndim=ndim))

    def item(self, node: Node, index: int) -> Node:
        return self.call(operator.itemgetter(index), [node])

    def _as_array(self, node: Node, dtype: DType) -> Node:
        """A Python number becomes part of the code if it is fixed, and an array if not."""
        if self.type_of(node) not in PYTHON_NUMBERS:
            return node
        with np.errstate(over="ignore"):
            number = np.asarray(self._values[node], dtype)
        if node.operation == "constant":
            working = arithmetic(element_of(dtype))
            return self._add(
                Node("literal", (), number.astype(DTYPES[working]).item(), dtype, working)
            )
        return self._add(Node("call", (node,), Call(partial(np.asarray, dtype=dtype))), number)

    def _add(self, node: Node, value: Any = None) -> Node:
        self._count += 1
        if self._count > MOST_NODES:
            raise TooLong(f"fuse: the function has more than {MOST_NODES} operations")
        if not node.fusable:
            self._values[node] = value
            if isinstance(value, np.ndarray | np.generic | Packed):
                node.dtype, node.ndim = value.dtype, value.ndim
        return node


def _kind(type: Type) -> str:
    return "f" if type.is_float else "i" if type.is_integer else "b"


def _read_only(value: Any) -> Any:
    if type(value) is np.ndarray:
        value = value.view()
        value.flags.writeable = False
    return value
