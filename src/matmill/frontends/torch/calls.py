"""ATen calls on traced tensors, whose lengths may be symbolic."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple, TypeAlias

import sympy
import torch

_SYMBOLIC_TYPES = {torch.SymInt: int, torch.SymFloat: float, torch.SymBool: bool}


class Symbolic:
    """A number that follows from the lengths of a call's tensors. There is one of each."""

    def __init__(self, expression: Any, kind: type) -> None:
        self.expression, self.type, self.symbols = expression, kind, expression.free_symbols

    def at(self, *values: int) -> Any:
        """Evaluate it, given a value for each symbol in the order of their names."""
        pairs = zip(sorted(self.symbols, key=str), map(int, values), strict=True)
        return self.type(self.expression.xreplace({x: sympy.Integer(n) for x, n in pairs}))

    def __repr__(self) -> str:
        return f"{self.type.__name__}({self.expression})"


_symbolic = cache(Symbolic)
Length: TypeAlias = int | Symbolic


def as_number(x: Any) -> Any:
    """A `Symbolic` for one of PyTorch's that is not constant. Anything else stays."""
    if (kind := _SYMBOLIC_TYPES.get(type(x))) is None:
        return x
    expression = x.node.expr
    return _symbolic(expression, kind) if expression.free_symbols else kind(expression)


class TensorMeta:
    """What PyTorch says of a tensor. Strides count items."""

    def __init__(self, fake: torch.Tensor) -> None:
        self.fake, self.dtype = fake, fake.dtype
        self.shape: tuple[Length, ...] = tuple(map(as_number, fake.shape))
        self.strides: tuple[Length, ...] = tuple(map(as_number, fake.stride()))
        self.offset: Length = as_number(fake.storage_offset())
        self.symbols = symbols_in((self.shape, self.strides))
        weight = getattr(fake, "_weight", None)
        #: If it is packed.
        self.form = weight and weight.form
        #: Equal for tensors that no operator can tell apart.
        self.key = repr((self.dtype, self.shape, self.strides, self.offset, self.form))


class Traced:
    """A tensor of the ATen graph."""

    __slots__ = ("source", "spec")

    def __init__(self, spec: TensorMeta, source: "Traced | None" = None) -> None:
        #: `source` is that of which it is a view.
        self.spec, self.source = spec, source

    @property
    def base(self) -> "Traced":
        return self.source.base if self.source else self


class AtenCall(NamedTuple):
    operator: Any
    arguments: tuple[Any, ...]
    options: dict[str, Any]
    #: A value or several. An operator that writes gives its first argument.
    result: Any

    @property
    def inputs(self) -> list[Traced]:
        return values_in((self.arguments, self.options))

    @property
    def results(self) -> list[Traced]:
        return values_in(self.result)

    @property
    def writes(self) -> bool:
        return self.result is (self.arguments[0] if self.arguments else None)


@dataclass(frozen=True, eq=False)
class Block:
    """A branch of `torch.cond`, or a function of `torch.while_loop`."""

    module: Callable[..., Any]
    parameters: list[Any]
    calls: list[AtenCall]
    results: list[Traced]


class Size(tuple[Any, ...]):
    """A `torch.Size`, which could not hold a `Symbolic`."""


def mapped(function: Callable[[Any], Any], tree: Any) -> Any:
    """`function` of each leaf of an operator's arguments or results."""
    if isinstance(tree, tuple | list):
        items = [mapped(function, x) for x in tree]
        if type(tree) in (torch.Size, Size):
            fits = all(isinstance(x, int | torch.SymInt) for x in items)
            return torch.Size(items) if fits else Size(items)
        return tree._make(items) if hasattr(tree, "_make") else type(tree)(items)
    if isinstance(tree, dict):
        return {key: mapped(function, x) for key, x in tree.items()}
    if type(tree) is slice:
        return slice(*mapped(function, (tree.start, tree.stop, tree.step)))
    return function(tree)


def leaves(tree: Any) -> Iterator[Any]:
    if isinstance(tree, tuple | list | dict):
        for x in tree.values() if isinstance(tree, dict) else tree:
            yield from leaves(x)
    elif type(tree) is slice:
        yield from (tree.start, tree.stop, tree.step)
    else:
        yield tree


def values_in(tree: Any) -> list[Traced]:
    return [x for x in leaves(tree) if type(x) is Traced]


def symbols_in(tree: Any) -> set[Any]:
    """The symbols in a pytree's numbers, and in its tensors' shapes and strides."""
    found: set[Any] = set()
    for x in leaves(tree):
        if type(x) is Traced:
            found |= x.spec.symbols
        elif type(x) is Symbolic:
            found |= x.symbols
    return found


def needed(calls: Sequence[AtenCall], results: Iterable[Traced]) -> list[AtenCall]:
    """The calls that write, or that a write or a result depends on."""
    wanted, kept = set(results), []
    for call in reversed(calls):
        if call.writes or not wanted.isdisjoint(call.results):
            kept.append(call)
            wanted.update(call.inputs)
    return kept[::-1]
