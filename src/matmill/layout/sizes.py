"""Symbolic sizes: integers that are known only when a program is called.

A `Dim` may stand wherever a length, a stride or an offset does, so the compiler is written once,
for plain integers. It has a *hint*, its value in the call that is being compiled. A comparison that
its bounds do not settle follows the hint, and leaves a *guard* that later calls must pass.

| to | write | the guard |
| --- | --- | --- |
| decide what is valid | `<`, `bool`, `same`, `== 0`, `== 1` | keeps that outcome |
| find a shortcut | any other `==`, which asks for the same formula | none |
| estimate a cost | `largest`, `smallest`, `typical` | none |
| compute | `+ - * // %`, `minimum`, `maximum`, `tabulated` | none |
| get a plain integer | `int`, `range`, `str`, float arithmetic | ties it to the hint |
"""

import itertools
import math
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any, Literal, TypeAlias, cast

#: The numbers of some atoms, in order. An *atom* is a `Dim` that is no polynomial of others.
Monomial: TypeAlias = tuple[int, ...]
Terms: TypeAlias = dict[Monomial, int]
Interval: TypeAlias = tuple[int, int]
Kind: TypeAlias = Literal["symbol", "polynomial", "floordiv", "mod", "min", "max", "table"]

#: Beyond every size, and beyond what 64 bits can evaluate.
UNBOUNDED = 1 << 63
#: Times any stride, it still fits in 64 bits.
LARGEST_OFFSET = 1 << 31
#: No plan is made for a bound that is so many times too large, as that of a difference can be.
_LOOSEST = 16
#: Each product of sums can square their number. A model's sizes have a few dozen.
_MOST_TERMS = 4096
_FUNCTIONS: dict[Kind, Callable[[int, int], int]] = {"min": min, "max": max}
_FUNCTIONS |= {"floordiv": operator.floordiv, "mod": operator.mod}


def range_of(size: int) -> Interval:
    """The sizes that share a program with this one: 0, 1, 2, 3 to 4, 5 to 8, and so on."""
    if size < 0:
        return -range_of(-size)[1], -range_of(-size)[0]
    if size <= 2:
        return size, size
    high = 1 << (size - 1).bit_length()
    return high // 2 + 1, high


class Scope:
    """The symbols of one program, all formulas of them, and the guards on those."""

    def __init__(self, on_guard: Callable[["Dim", int, int], None] | None = None) -> None:
        """A front end passes `on_guard`. Users see its comparisons, so there all `==` are exact."""
        self.on_guard = on_guard
        self.dims: list[Dim] = []
        self.symbols: list[Dim] = []
        #: The symbols that no plan has needed a range for, such as the start of a slice.
        self.offsets: set[Dim] = set()
        #: The bounds that a call must keep.
        self.guards: dict[Dim, Interval] = {}
        #: It counts the times that an atom was narrowed, which makes known bounds too wide.
        self.version = 0
        self._known: dict[Any, Dim] = {}

    def symbol(self, source: Any, example: int, bounds: Interval | None = None) -> "Dim":
        """`source` tells its maker where to find the value."""
        dim = Dim(self, "symbol", (source,), example)
        self.symbols.append(dim)
        self.guards[dim] = bounds or (-LARGEST_OFFSET, LARGEST_OFFSET)
        if not bounds:
            self.offsets.add(dim)
        return dim

    def polynomial(self, terms: Terms) -> int:
        terms = {monomial: factor for monomial, factor in terms.items() if factor}
        if not any(terms):
            return terms.get((), 0)
        if (known := self._known.get(frozenset(terms.items()))) is None:
            value, dims = 0, self.dims
            for monomial, factor in terms.items():
                for atom in monomial:
                    factor *= dims[atom].hint
                value += factor
            known = Dim(self, "polynomial", (), value, terms)
        return known

    def atom(self, kind: Kind, a: int, b: Any) -> int:
        """An integer, if the bounds leave only one."""
        if (dim := self._known.get((kind, a, b))) is None:
            value = b[hint(a)] if kind == "table" else _FUNCTIONS[kind](hint(a), hint(b))
            dim = self._known[kind, a, b] = Dim(self, kind, (a, b), value)
        low, high = dim.bounds
        return low if low == high else dim

    def adopt(self, dim: "Dim") -> None:
        self.dims.append(dim)
        self._known[frozenset(dim.terms.items())] = dim

    def close(self) -> None:
        """Caches of plans keep a few of the formulas. Those must not keep all the others."""
        for dim in self.dims:
            dim.forget()
        for table in (self.dims, self.symbols, self.offsets, self.guards, self._known):
            table.clear()


if TYPE_CHECKING:
    _Integer = int
else:  # NumPy and `struct` would read a subclass of int without asking it.
    _Integer = object


class Dim(_Integer):
    """A polynomial of atoms, or one atom. A scope has one object for each formula."""

    __slots__ = (
        "_bounds", "_parts", "_products", "_sums", "_version", "hint", "kind", "number",
        "operands", "scope", "terms",
    )  # fmt: skip

    def __init__(
        self, scope: Scope, kind: Kind, operands: Any, example: int, terms: Terms | None = None
    ) -> None:
        self.scope, self.kind, self.operands, self.hint = scope, kind, operands, example
        self.number = len(scope.dims)
        self.terms = terms or {(self.number,): 1}
        self._bounds, self._version = (0, 0), -1
        self.forget()
        scope.adopt(self)

    def forget(self) -> None:
        self._sums: dict[int, int] = {}
        self._products: dict[int, int] = {}
        self._parts: tuple[int, Dim, int] | None = None

    @property
    def parts(self) -> "tuple[int, Dim, int]":
        """(scale, core, shift), such that it is scale * core + shift. Guards are on cores."""
        if self._parts is None:
            varying = {monomial: factor for monomial, factor in self.terms.items() if monomial}
            scale = math.gcd(*varying.values()) * (1 if varying[max(varying)] > 0 else -1)
            core: Any = self.scope.polynomial({x: y // scale for x, y in varying.items()})
            self._parts = scale, core, self.terms.get((), 0)
        return self._parts

    @property
    def bounds(self) -> Interval:
        """Both are included."""
        scale, core, shift = self._parts or self.parts
        if core._version != self.scope.version:
            core._find_bounds()
        low, high = core._bounds if scale > 0 else core._bounds[::-1]
        return low * scale + shift, high * scale + shift

    def narrow(self, low: int, high: int) -> None:
        """Guard that it stays within bounds which its hint keeps."""
        scale, core, shift = self.parts
        low, high = (low - shift, high - shift) if scale > 0 else (shift - high, shift - low)
        old = core.bounds
        new = max(-(-low // abs(scale)), old[0]), min(high // abs(scale), old[1])
        if new != old:
            self.scope.guards[core] = core._bounds = new
            self.scope.version += core.kind != "polynomial"
            if self.scope.on_guard:
                self.scope.on_guard(core, *new)

    def _find_bounds(self) -> None:
        if self.kind == "polynomial":
            low = high = 0
            for monomial, factor in self.terms.items():
                term = factor, factor
                for atom in monomial:
                    term = _corners(operator.mul, term, self.scope.dims[atom].bounds)
                low, high = low + term[0], high + term[1]
        else:
            low, high = _bounds_of_atom(self.kind, *self.operands)
        guarded = self.scope.guards.get(self, (low, high))
        self._bounds = max(low, guarded[0]), min(high, guarded[1])
        self._version = self.scope.version

    def __add__(self, other: Any) -> Any:
        if type(other) is not int and type(other) is not Dim:
            return _with_other_number(operator.add, self, other)
        if (total := self._sums.get(other)) is None:
            terms = dict(self.terms)
            for monomial, factor in _terms_of(other).items():
                terms[monomial] = terms.get(monomial, 0) + factor
            total = self._sums[other] = self.scope.polynomial(terms)
        return total

    def __mul__(self, other: Any) -> Any:
        if type(other) is not int and type(other) is not Dim:
            return _with_other_number(operator.mul, self, other)
        if (product := self._products.get(other)) is None:
            terms = _multiplied(self.terms, _terms_of(other))
            product = self._products[other] = self.scope.polynomial(terms)
        return product

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> Any:
        return self * -1

    def __abs__(self) -> Any:
        return self if self >= 0 else -self

    def __sub__(self, other: Any) -> Any:
        return self + -other

    def __rsub__(self, other: Any) -> Any:
        return -self + other

    def __divmod__(self, other: Any) -> Any:
        return self // other, self % other

    def __rdivmod__(self, other: Any) -> Any:
        return other // self, other % self

    def __floordiv__(self, other: Any) -> Any:
        return _divided(self.scope, "floordiv", self, other)

    def __rfloordiv__(self, other: Any) -> Any:
        return _divided(self.scope, "floordiv", other, self)

    def __mod__(self, other: Any) -> Any:
        return _divided(self.scope, "mod", self, other)

    def __rmod__(self, other: Any) -> Any:
        return _divided(self.scope, "mod", other, self)

    def __truediv__(self, other: Any) -> Any:
        return int(self) / other

    def __rtruediv__(self, other: Any) -> Any:
        return other / int(self)

    def __ge__(self, other: Any) -> bool:
        if type(other) is not int:
            return bool(self - other >= 0)
        low, high = self.bounds
        if low < other <= high:
            self.narrow(*((other, high) if self.hint >= other else (low, other - 1)))
        return self.hint >= other

    def __gt__(self, other: Any) -> bool:
        return self >= other + 1 if type(other) is int else bool(self - other > 0)

    def __lt__(self, other: Any) -> bool:
        return not self >= other

    def __le__(self, other: Any) -> bool:
        return not self > other

    def __eq__(self, other: object) -> bool:
        if type(other) is int:
            return (0 <= other <= 1 or bool(self.scope.on_guard)) and self._equals(other)
        if self is other or not self.scope.on_guard:
            return self is other
        return same(self, other) if type(other) is Dim else int(self) == other

    __hash__ = object.__hash__

    def _equals(self, value: int) -> bool:
        low, high = self.bounds
        if self.hint == value:
            self.narrow(value, value)
        elif value in (low, high):
            self.narrow(low + (value == low), high - (value == high))
        elif low < value < high:
            require(maximum(self - value, value - self) > 0)
        return self.hint == value

    def __bool__(self) -> bool:
        return not self._equals(0)

    def __index__(self) -> int:
        self.narrow(self.hint, self.hint)
        return self.hint

    def __repr__(self) -> str:
        return repr(int(self))

    def structure(self) -> Any:
        """Equal for the same formula in another scope."""
        if self.kind == "polynomial":
            dims = self.scope.dims
            terms = self.terms.items()
            return frozenset((y, *(dims[atom].structure() for atom in x)) for x, y in terms)
        return self.kind, *(x.structure() if type(x) is Dim else x for x in self.operands)

    def substituted(self, value_of: Callable[[Any], int]) -> int:
        """Replace each symbol by `value_of(its source)`."""
        if self.kind == "symbol":
            return value_of(*self.operands)
        if self.kind == "polynomial":
            dims = self.scope.dims
            return sum(
                math.prod((dims[atom].substituted(value_of) for atom in monomial), start=factor)
                for monomial, factor in self.terms.items()
            )
        a, b = (x.substituted(value_of) if type(x) is Dim else x for x in self.operands)
        return {**_FUNCTIONS, "min": minimum, "max": maximum}[self.kind](a, b)


def require(condition: bool) -> None:
    """Mark a comparison that is made only for its guard. It must hold for the hints."""
    if not condition:
        raise ArithmeticError("the sizes of this call break what a plan for their range assumes")


def hint(size: Any) -> Any:
    """The value in the call that is being compiled. Nothing but a message may depend on it."""
    return size.hint if type(size) is Dim else size


def is_symbolic(sizes: Iterable[Any]) -> bool:
    return Dim in map(type, sizes)


def same(a: int, b: int) -> bool:
    difference = a - b
    return difference._equals(0) if type(difference) is Dim else not difference


def same_shapes(a: Sequence[int], b: Sequence[int]) -> bool:
    return a is b or (len(a) == len(b) and all(map(same, a, b)))


def bounds_of(size: int) -> Interval:
    return size.bounds if type(size) is Dim else (size, size)


def smallest(size: int) -> int:
    return _planned_bounds(size)[0] if type(size) is Dim else size


def largest(size: int) -> int:
    return _planned_bounds(size)[1] if type(size) is Dim else size


def typical(size: int) -> int:
    return sum(_planned_bounds(size)) // 2 if type(size) is Dim else size


def minimum(a: int, b: int) -> int:
    low, high = bounds_of(difference := a - b)
    if high <= 0 or low >= 0:
        return a if high <= 0 else b
    return cast(Dim, difference).scope.atom("min", a, b)


def maximum(a: int, b: int) -> int:
    low, high = bounds_of(difference := a - b)
    if high <= 0 or low >= 0:
        return b if high <= 0 else a
    return cast(Dim, difference).scope.atom("max", a, b)


def tabulated(function: Callable[..., int], *sizes: int) -> int:
    """`function(*sizes)` for sizes with few values. It is called now, on each combination."""
    choices = [range(low, high + 1) for low, high in map(bounds_of, sizes)]
    entries, index = tuple(itertools.starmap(function, itertools.product(*choices))), 0
    for size, values in zip(sizes, choices, strict=True):
        index = index * len(values) + (size - values[0] if len(values) > 1 else 0)
    return cast(Dim, index).scope.atom("table", index, entries) if len(entries) > 1 else entries[0]


def _planned_bounds(size: Dim) -> Interval:
    """Lengths come with a range. Other integers get theirs once a plan depends on them."""
    if size.scope.offsets:
        for symbol in symbols_in(size) & size.scope.offsets:
            size.scope.offsets.remove(symbol)
            symbol.narrow(*range_of(symbol.hint))
    if size.bounds[1] > _LOOSEST * size.hint > 0:
        size.narrow(0, _LOOSEST // 4 * range_of(size.hint)[1])
    return size.bounds


def symbols_in(size: Any) -> set[Dim]:
    if type(size) is not Dim:
        return set()
    if size.kind == "polynomial":
        atoms = (size.scope.dims[atom] for monomial in size.terms for atom in monomial)
        return set().union(*map(symbols_in, atoms))
    return {size} if size.kind == "symbol" else set().union(*map(symbols_in, size.operands))


def _with_other_number(function: Callable[[Any, Any], Any], dim: Dim, other: Any) -> Any:
    if isinstance(other, float):
        return function(int(dim), other)
    is_integer = hasattr(other, "__index__") and not hasattr(other, "__len__")
    return function(dim, operator.index(other)) if is_integer else NotImplemented


def _terms_of(size: int) -> Terms:
    return size.terms if type(size) is Dim else {(): size}


def _multiplied(a: Terms, b: Terms) -> Terms:
    if min(len(a), len(b)) > 1 and len(a) * len(b) > _MOST_TERMS:
        raise OverflowError(f"a product of sizes has more than {_MOST_TERMS} terms")
    terms: Terms = {}
    for left, x in a.items():
        for right, y in b.items():
            monomial = tuple(sorted(left + right)) if right else left
            terms[monomial] = terms.get(monomial, 0) + x * y
    return terms


def _divided(scope: Scope, kind: Kind, a: Any, b: Any) -> Any:
    if isinstance(a, float) or isinstance(b, float):
        return _FUNCTIONS[kind](*(int(x) if type(x) is Dim else x for x in (a, b)))
    if not b > 0:
        return _FUNCTIONS[kind](int(a), int(b))
    quotient, rest = _long_division(scope, a, b)
    low, high = bounds_of(rest)
    if (whole := low // bounds_of(b)[low >= 0]) == high // bounds_of(b)[high < 0]:
        return quotient + whole if kind == "floordiv" else rest - whole * b
    common = math.gcd(*_terms_of(rest).values(), *_terms_of(b).values())
    reduced = ({term: x // common for term, x in _terms_of(size).items()} for size in (rest, b))
    rest, b = map(scope.polynomial, reduced)
    atom = scope.atom(kind, rest, b)
    return quotient + atom if kind == "floordiv" else atom * common


def _long_division(scope: Scope, a: int, b: int) -> tuple[int, int]:
    """A quotient and a rest, both polynomials, such that a = quotient * b + rest."""

    def degree(monomial: Monomial) -> tuple[int, Monomial]:
        return len(monomial), monomial[::-1]

    divisor, left = _terms_of(b), dict(_terms_of(a))
    leading, quotient, rest = max(divisor, key=degree), Terms(), Terms()
    while left:
        monomial = max(left, key=degree)
        times, over = divmod(left[monomial], divisor[leading])
        others = _without(monomial, leading)
        if others is not None and not (over and monomial):
            quotient[others] = times
            for term, factor in _multiplied({others: times}, divisor).items():
                left[term] = left.get(term, 0) - factor
        rest[monomial] = left.pop(monomial)
    return scope.polynomial(quotient), scope.polynomial(rest)


def _without(monomial: Monomial, atoms: Monomial) -> Monomial | None:
    others = list(monomial)
    for atom in atoms:
        if atom not in others:
            return None
        others.remove(atom)
    return tuple(others)


def _bounds_of_atom(kind: Kind, a: Any, b: Any = None) -> Interval:
    if kind == "symbol":
        return -UNBOUNDED, UNBOUNDED
    if kind == "table":
        return min(b), max(b)
    if kind == "mod":
        return 0, bounds_of(b)[1] - 1
    return _corners(_FUNCTIONS[kind], bounds_of(a), bounds_of(b))


def _corners(function: Callable[[int, int], int], a: Interval, b: Interval) -> Interval:
    """The bounds of a function that is monotonic in each argument."""
    values = function(a[0], b[0]), function(a[0], b[1]), function(a[1], b[0]), function(a[1], b[1])
    return min(values), max(values)
