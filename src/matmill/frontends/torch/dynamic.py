"""Reads `dynamic_shapes`, and finds the sizes of a program that vary."""

import sys
from collections.abc import Hashable, Iterator, Mapping
from typing import Any, NamedTuple

import torch

from matmill.frontends.torch.exported import example_length, linear_form
from matmill.program.interface import Input, Interface, Symbol, Varying
from matmill.torch.arrays import NUMPY_TYPES


class Declared(NamedTuple):
    """An axis of the length scale * size + shift. The size has no name if it is only a hint."""

    name: str | None = None
    least: int = 0
    most: int | None = None
    scale: int = 1
    shift: int = 0
    #: Whether it may turn out to be constant.
    is_optional: bool = False


def declared_axes(name: str, example: torch.Tensor, given: Any) -> Iterator[tuple[int, Declared]]:
    """Those that vary, from a tensor's entry in `dynamic_shapes`."""
    if not isinstance(given, dict | tuple | list | None):
        raise TypeError(f"export: dynamic_shapes has {given!r} for {name}, and not its axes")
    for axis, dim in given.items() if isinstance(given, dict) else enumerate(given or ()):
        if type(axis) is not int or not 0 <= axis < example.ndim:
            raise ValueError(
                f"export: dynamic_shapes has axis {axis!r} for {name} of {example.shape}"
            )
        if isinstance(dim, torch.export.Dim):
            root, line = getattr(dim, "root", dim), getattr(dim, "fn", int)
            yield (
                axis,
                Declared(root.__name__, *_limits(root.min, root.max), line(1) - line(0), line(0)),
            )
        elif type(dim) is type(torch.export.Dim.AUTO):
            if dim.type.name != "STATIC":
                yield (
                    axis,
                    Declared(None, *_limits(dim.min, dim.max), is_optional=dim.type.name == "AUTO"),
                )
        elif dim not in (None, example.shape[axis]):
            raise ValueError(
                f"export: dynamic_shapes has {dim!r} for axis {axis} of {name}, "
                f"which is {example.shape[axis]}"
            )


def _limits(least: Any, most: Any) -> tuple[int, int | None]:
    return int(least or 0), int(most) if most is not None and most < sys.maxsize - 1 else None


def interface_of(
    fakes: Mapping[str, Any],
    declared: Mapping[tuple[str, int], Declared],
    ranges: Mapping[Any, Any],
) -> tuple[Interface, list[int]]:
    """With the symbols' values in the example. `ranges` are PyTorch's, for what is not declared."""
    symbols: dict[Hashable, tuple[Symbol, int]] = {}

    def axis_of(name: str, number: int, length: Any) -> int | Varying:
        is_constant = type(length) is int or not length.node.expr.free_symbols
        example, own = example_length(length), declared.get((name, number))
        if is_constant and (own is None or own.is_optional):
            return example
        own = own or Declared()
        key: Hashable = own.name or (name, number)
        if not (own.name or is_constant):  # Axes that PyTorch has found to be equal share it.
            key, scale, shift = linear_form(length.node.expr)
            own = own._replace(scale=scale, shift=shift) if ranges else own
            key = key if ranges else length.node.expr
            if key in ranges:  # It gives 2 as the least where 0 and 1 are allowed too.
                least, most = _limits(ranges[key].lower, ranges[key].upper)
                own = own._replace(least=least * (least > 2), most=most)
        size, rest = divmod(example - own.shift, own.scale)
        new = Symbol(own.name or f"{name}_{number}".replace(".", "_"), own.least, own.most)
        symbol, known = symbols.setdefault(key, (new, size))
        if rest or size != known or not symbol.allows(size):
            raise ValueError(
                f"export: axis {number} of {name} is {example}, which does not suit {symbol.name}"
            )
        return Varying(list(symbols).index(key), own.scale, own.shift)

    inputs = []
    for name, fake in fakes.items():
        if fake.dtype not in NUMPY_TYPES:
            raise TypeError(f"export: {name} is of {fake.dtype}, for which there are no kernels")
        axes = tuple(axis_of(name, *axis) for axis in enumerate(fake.shape))
        inputs.append(Input(name, NUMPY_TYPES[fake.dtype], axes))
    interface = Interface(tuple(inputs), tuple(x for x, _ in symbols.values()))
    return interface, [size for _, size in symbols.values()]
