"""What a row of the table is given: one call, at lengths that are known."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from matmill.compiler.buffers import Graph, Tensor, Unsupported
from matmill.compiler.ops import elementwise, stores
from matmill.compiler.ops.views import broadcast
from matmill.formats.elements import DTYPES, DType, arithmetic, element_of
from matmill.frontends.torch.calls import Call, Spec, Symbolic
from matmill.layout.axes import Shape
from matmill.torch.arrays import NUMPY_TYPES

INDEX, BOOL = np.dtype(np.int64), np.dtype(np.bool_)
#: A program holds the numbers of a range for as long as it is cached.
_LONGEST_RANGE = 1 << 20


class Row(NamedTuple):
    """build(site, *arguments, **options) gives the result, in any order in memory."""

    build: Callable[..., Any]
    #: An "elementwise" result depends on no other element of an operand than its counterpart.
    kind: Literal["view", "elementwise", "other"] = "other"


class Lengths:
    """The numbers that the symbolic ones stand for."""

    def __init__(self, symbols: Mapping[Any, int]) -> None:
        self.symbols = symbols
        self._known: dict[Symbolic, Any] = {}

    def of(self, x: Any) -> Any:
        if type(x) is not Symbolic:
            return x
        if x not in self._known:
            self._known[x] = x.at(self.symbols)
        return self._known[x]

    def shape(self, spec: Spec) -> Shape:
        return tuple(map(self.of, spec.shape))


class Site:
    def __init__(self, graph: Graph, call: Call, lengths: Lengths) -> None:
        self.graph, self.call = graph, call
        specs = [x.spec for x in call.results]
        self.shapes = list(map(lengths.shape, specs))
        #: Of the first result.
        self.shape, self.dtype = (self.shapes or [()])[0], NUMPY_TYPES[specs[0].dtype]

    @property
    def working(self) -> DType:
        """The type in which the result's is computed."""
        return DTYPES[arithmetic(element_of(self.dtype))]

    def step(self, operation: str, *operands: Any, dtype: DType | None = None) -> Tensor:
        """An element-wise function in one type, by default the result's."""
        dtype = self.dtype if dtype is None else dtype
        types = elementwise.typing(operation, dtype, dtype)
        return elementwise.apply_before_view(self.graph, operation, types, operands)

    def inner(self, operation: str, *operands: Any) -> Tensor:
        """A step within an operator. A half is rounded only once, when the operator ends."""
        return self.step(operation, *operands, dtype=self.working)

    def test(self, operation: str, *operands: Any, dtype: DType = INDEX) -> Tensor:
        types = elementwise.typing(operation, BOOL, dtype)
        return elementwise.apply_before_view(self.graph, operation, types, operands)

    def cast(self, x: Tensor, dtype: DType | None = None) -> Tensor:
        dtype = self.dtype if dtype is None else dtype
        return x if x.dtype == dtype else elementwise.cast(self.graph, x, dtype)

    def reshape(self, x: Tensor, shape: Sequence[int]) -> Tensor:
        return x if x.shape == shape else stores.reshape(self.graph, x, shape)

    def result(self, x: Tensor) -> Tensor:
        """With the result's type and shape."""
        return self.reshape(self.cast(x), self.shape)

    def spread(self, x: Tensor) -> Tensor:
        return broadcast(x, self.shape)

    def positions(self, length: int, axes_after: int = 0) -> Tensor:
        """0, 1, 2 and so on, along an axis that has so many others after it."""
        if length > _LONGEST_RANGE:
            raise Unsupported
        return self.graph.literal(np.arange(length, dtype=INDEX).reshape(-1, *[1] * axes_after))


def axis_of(x: Tensor, dim: int) -> int:
    """PyTorch lets a tensor of no axes be indexed as if it had one."""
    if not x.ndim:
        raise Unsupported
    return dim % x.ndim
