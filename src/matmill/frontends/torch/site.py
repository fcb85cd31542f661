"""What a lowering is given: one ATen call, and the builder of the IR."""

from collections.abc import Callable
from typing import Any, NamedTuple

from matmill.compiler.builder import Builder
from matmill.formats.elements import DTYPES, DType, arithmetic, element_of
from matmill.frontends.torch.calls import AtenCall
from matmill.frontends.torch.lengths import Lengths
from matmill.ir import operators as op
from matmill.ir.graph import Unsupported, Value
from matmill.ir.promotion import BOOL, INDEX, typing
from matmill.torch.arrays import NUMPY_TYPES


class AtenLowering(NamedTuple):
    """build(site, *arguments, **options) gives the result, in any order in memory."""

    build: Callable[..., Any]
    is_view: bool = False


class Site:
    def __init__(self, ir: Builder, call: AtenCall, lengths: Lengths) -> None:
        self.ir, self.call = ir, call
        specs = [x.spec for x in call.results]
        self.shapes = list(map(lengths.shape, specs))
        #: Of the first result.
        self.shape, self.dtype = (self.shapes or [()])[0], NUMPY_TYPES[specs[0].dtype]

    @property
    def working(self) -> DType:
        """The type in which the result's is computed."""
        return DTYPES[arithmetic(element_of(self.dtype))]

    def step(self, operation: str, *operands: Any, dtype: DType | None = None) -> Value:
        """An element-wise function in one type, by default the result's."""
        dtype = self.dtype if dtype is None else dtype
        return self.ir.add(op.Elementwise(operation, typing(operation, dtype, dtype)), *operands)

    def inner(self, operation: str, *operands: Any) -> Value:
        """A step within an operator. A half is rounded only once, when the operator ends."""
        return self.step(operation, *operands, dtype=self.working)

    def test(self, operation: str, *operands: Any, dtype: DType = INDEX) -> Value:
        return self.ir.add(op.Elementwise(operation, typing(operation, BOOL, dtype)), *operands)

    def cast(self, x: Value, dtype: DType | None = None) -> Value:
        dtype = self.dtype if dtype is None else dtype
        return x if x.dtype == dtype else self.ir.cast(x, dtype)

    def result(self, x: Value) -> Value:
        """Cast to the result's type, and reshape if the result has another rank."""
        x = self.cast(x)
        return x if x.ndim == len(self.shape) else self.ir.reshape(x, *self.shape)

    def positions(self, length: int, axes_after: int = 0) -> Value:
        """0, 1, 2 and so on, along an axis that has so many others after it."""
        return self.ir.index(self.ir.add(op.Iota(), length), ..., *[None] * axes_after)


def axis_of(x: Value, dim: int) -> int:
    """PyTorch lets a tensor of no axes be indexed as if it had one."""
    if not x.ndim:
        raise Unsupported
    return int(dim) % x.ndim
