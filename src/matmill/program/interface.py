"""What a `Program` takes and gives, and the checks of a call's arguments."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from matmill.arguments import as_array
from matmill.formats.elements import Array, DType
from matmill.layout.axes import Shape

#: How the outputs are nested: an output's place, None, or a tuple, list or dict of these.
Nesting: TypeAlias = Any


class Port(NamedTuple):
    """An input or an output of a program. A name in its shape stands for a size that varies."""

    name: str
    dtype: DType
    shape: tuple[int | str, ...]


class Symbol(NamedTuple):
    name: str
    least: int = 0
    most: int | None = None

    def allows(self, size: int) -> bool:
        return self.least <= size and (self.most is None or size <= self.most)


class Varying(NamedTuple):
    """The length scale * symbol + shift."""

    #: Its place among the interface's.
    symbol: int
    scale: int = 1
    shift: int = 0


class Input(NamedTuple):
    name: str
    dtype: DType
    axes: tuple[int | Varying, ...]

    def shape(self, sizes: Sequence[int]) -> Shape:
        """`sizes` are the values of the symbols."""
        return tuple(
            x if isinstance(x, int) else x.scale * sizes[x.symbol] + x.shift for x in self.axes
        )


class Interface(NamedTuple):
    inputs: tuple[Input, ...]
    symbols: tuple[Symbol, ...]
    outputs: tuple[Port, ...] = ()
    nesting: Nesting = None
    #: The place of an input that it stores into: a language model's cache. No `Program` has one.
    state: int | None = None

    def port(self, x: Input) -> Port:
        def text(axis: Varying) -> str:
            scale, shift = (
                f"{axis.scale}*" * (axis.scale != 1),
                f"{axis.shift:+}" * bool(axis.shift),
            )
            return f"{scale}{self.symbols[axis.symbol].name}{shift}"

        return Port(x.name, x.dtype, tuple(y if isinstance(y, int) else text(y) for y in x.axes))

    def sources(self) -> list[tuple[int, int, int]]:
        """For each symbol: its first place among the lengths of all inputs, its scale and shift."""
        found: dict[int, tuple[int, int, int]] = {}
        for place, axis in enumerate(axis for x in self.inputs for axis in x.axes):
            if isinstance(axis, Varying):
                found.setdefault(axis.symbol, (place, axis.scale, axis.shift))
        return [found[number] for number in range(len(self.symbols))]

    def in_order(self, given: Sequence[Any], named: Mapping[str, Any]) -> list[Any]:
        names = [x.name for x in self.inputs]
        rest = names[len(given) :]
        if len(given) <= len(names) and len(rest) == len(named):
            try:
                return [*given, *[named[name] for name in rest]]
            except KeyError:
                pass
        faults = [
            *[f"got {len(given)} arrays"] * (len(given) > len(names)),
            *(f"has no input {name!r}" for name in named if name not in names),
            *(f"got {name!r} twice" for name in named if name in names[: len(given)]),
            *(f"lacks {name!r}" for name in rest if name not in named),
        ]
        raise TypeError(f"the program {faults[0]}. It takes {', '.join(map(repr, names))}")

    def as_arrays(self, given: Sequence[Any]) -> list[Array]:
        """Each in C order, with the type and the rank of its input."""
        return [self._as_array(x, value) for x, value in zip(self.inputs, given, strict=True)]

    def _as_array(self, x: Input, value: Any) -> Array:
        try:
            array = as_array(value)
        except (TypeError, ValueError) as error:
            raise TypeError(f"{x.name} is no array: {error}") from None
        if isinstance(value, list | tuple | int | float | complex) and _adapts(array, x.dtype):
            array = np.asarray(value, x.dtype)
        if array.dtype.newbyteorder("=") != x.dtype:
            raise TypeError(f"{x.name} is of {array.dtype}, but the program takes {x.dtype}")
        if array.ndim != len(x.axes):
            raise self._misfit(x, array.shape)
        return np.asarray(array, x.dtype, "C")

    def sizes_of(self, shapes: Sequence[Shape]) -> list[int]:
        """The values of the symbols, for inputs of the right ranks."""
        lengths = [length for shape in shapes for length in shape]
        sizes = [(lengths[place] - shift) // scale for place, scale, shift in self.sources()]
        for x, shape in zip(self.inputs, shapes, strict=True):
            own = {axis.symbol for axis in x.axes if isinstance(axis, Varying)}
            if shape != x.shape(sizes):
                values = ", ".join(f"{self.symbols[i].name} = {sizes[i]}" for i in sorted(own))
                raise self._misfit(x, shape, values and f", with {values}")
            for name, least, most in (self.symbols[i] for i in own if not self._fits(i, sizes)):
                limits = f"{least} or more" if most is None else f"from {least} to {most}"
                raise self._misfit(x, shape, f", with {name} {limits}")
        return sizes

    def takes(self, shapes: Sequence[Shape]) -> bool:
        try:
            self.sizes_of(shapes)
        except ValueError:
            return False
        return True

    def _fits(self, symbol: int, sizes: Sequence[int]) -> bool:
        return self.symbols[symbol].allows(sizes[symbol])

    def _misfit(self, x: Input, shape: Shape, condition: str = "") -> ValueError:
        wanted = shape_text(self.port(x).shape)
        return ValueError(f"{x.name} has shape {shape}, but the program takes {wanted}{condition}")


def _adapts(numbers: Array, dtype: DType) -> bool:
    """Whether NumPy would take Python's numbers of that kind as they are, beside such an array."""
    if numbers.dtype.kind not in "biufc":
        return False
    return not numbers.size or np.result_type(dtype, numbers.dtype.type(0).item()) == dtype


def shape_text(shape: Sequence[int | str]) -> str:
    return f"({', '.join(map(str, shape))}{',' * (len(shape) == 1)})"


def filled(nesting: Nesting, outputs: Sequence[Any]) -> Any:
    kind = type(nesting)
    if kind is int:
        return outputs[nesting]
    if kind is dict:
        return {key: filled(x, outputs) for key, x in nesting.items()}
    return None if nesting is None else kind([filled(x, outputs) for x in nesting])


def flattened(tree: Any, is_leaf: Callable[[Any], bool]) -> tuple[Nesting, dict[str, Any]]:
    """A function's result as a `Nesting`, and its leaves by their names as outputs."""
    leaves: dict[str, Any] = {}

    def visit(x: Any, path: tuple[str, ...]) -> Nesting:
        name = ".".join(path) if path and not path[0].isdecimal() else ".".join(("output", *path))
        if x is None:
            return None
        if is_leaf(x):
            leaves[name + "'" * len(leaves) * (name in leaves)] = x
            return len(leaves) - 1
        if isinstance(x, tuple | list):
            kind = tuple if isinstance(x, tuple) else list
            return kind(visit(y, (*path, str(number))) for number, y in enumerate(x))
        return {key: visit(y, (*path, key)) for key, y in _items_of(x, name)}

    return visit(tree, ()), leaves


def _items_of(x: Any, name: str) -> Iterator[tuple[str, Any]]:
    if isinstance(x, Mapping) and all(type(key) is str for key in x):
        return iter(x.items())
    if dataclasses.is_dataclass(x):
        return ((field.name, getattr(x, field.name)) for field in dataclasses.fields(x))
    raise TypeError(
        f"export: {name} is a {type(x).__name__}, but a program gives only arrays, "
        "in tuples, lists and dicts with strings for keys"
    )
