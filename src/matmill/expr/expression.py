"""An element-wise expression as a list of terms, and its code."""

from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple

from matmill.expr import rounding
from matmill.expr.functions import FUNCTIONS, function_for
from matmill.expr.reductions import REDUCTIONS
from matmill.jit.function import Function
from matmill.jit.types import Type, bf16, boolean, f32, i8, i32, u8
from matmill.jit.values import Value
from matmill.jit.vectors import for_bfloat16_dot

#: By the name that a "clamp" has for them.
BYTES = {str(x): x for x in (i8, u8)}


class Term(NamedTuple):
    """One value: an "input", a "constant", or a function of earlier terms.

    Besides the rows of `FUNCTIONS` there are five whose operands differ in type: "cast",
    "saturate", "where", "rescale", and "narrow", which rounds for the bfloat16 dot. A "clamp" keeps
    floats within the bounds of the type that it names. There are also the `REDUCTIONS`, which their
    kernels emit.
    """

    name: str
    type: Type
    arguments: tuple[int, ...] = ()
    #: An input's number, a rounding, or a constant as text, which tells 0.0 from -0.0.
    detail: str = ""

    def emit(self, *arguments: Value) -> Value:
        match self.name, arguments:
            case "cast", (x,):
                return x.cast(self.type)
            case "saturate", (x,):
                return rounding.saturate(x, self.type)
            case "narrow", (x,):
                return for_bfloat16_dot(x)
            case "clamp", (x,):
                return rounding.clamped(x, BYTES[self.detail])
            case "where", (condition, then, otherwise):
                return condition.select(then, otherwise)
            case "rescale", (x, multiplier, shift):
                return rounding.rescale(x, multiplier, shift, self.detail)
        return function_for(self.name, arguments[0].type).emit(*arguments)

    @property
    def cost(self) -> int:
        if self.name in FUNCTIONS:
            return function_for(self.name, self.type).cost
        return 40 if self.name == "rescale" else 1


def is_whole(terms: Sequence[Term], position: int) -> bool:
    """Whether a float term is known to have no fraction."""
    name, _, arguments, _ = terms[position]
    if name == "add":
        return all(is_whole(terms, x) for x in arguments)
    return name == "rint" or (name == "cast" and terms[arguments[0]].type.is_integer)


class Expression(NamedTuple):
    terms: tuple[Term, ...]
    results: tuple[int, ...]

    def __str__(self) -> str:
        uses = Counter([a for term in self.terms for a in term.arguments] + list(self.results))
        texts: list[str] = []
        named: list[str] = []
        for index, (name, type, arguments, detail) in enumerate(self.terms):
            function = str(type) if name == "cast" else name
            call = f"{function}({', '.join(texts[a] for a in arguments)})"
            text = {"input": f"in{detail}", "constant": detail}.get(name, call)
            if arguments and uses[index] > 1:
                named.append(f"t{index} = {text}")
                text = f"t{index}"
            texts.append(text)
        return "; ".join([*named, ", ".join(texts[result] for result in self.results)])

    @property
    def cost(self) -> int:
        """Roughly how many instructions one vector takes."""
        return sum(term.cost for term in self.terms)

    def renumbered(self, numbers: Sequence[int]) -> "Expression":
        """The same expression, with input i known as `numbers[i]`."""
        terms = (
            term._replace(detail=str(numbers[int(term.detail)])) if term.name == "input" else term
            for term in self.terms
        )
        return self._replace(terms=tuple(terms))

    @property
    def reductions(self) -> list[int]:
        return [position for position, term in enumerate(self.terms) if term.name in REDUCTIONS]

    def needed_for(self, wanted: Collection[int], known: Collection[int] = ()) -> list[int]:
        """The terms that `wanted` are made of, in order, down to and including the known ones."""
        needed = set(wanted)
        for position in reversed(range(len(self.terms))):
            if position in needed and position not in known:
                needed.update(self.terms[position].arguments)
        return sorted(needed)

    def evaluate(
        self,
        fn: Function,
        wanted: Sequence[int],
        lanes: int,
        load: Callable[[int], Value],
        known: Mapping[int, Value] | None = None,
    ) -> list[Value]:
        """The values of some terms. `load` gives an input by its number."""
        values = dict(known or {})
        for position in self.needed_for(wanted, values):
            if position in values:
                continue
            term = self.terms[position]
            type = term.type.vector(lanes)
            if term.name == "input":
                value = load(int(term.detail))
            elif term.name == "constant":
                value = fn.constant(type, (float if type.is_float else int)(term.detail))
            else:
                value = term.emit(*(values[index] for index in term.arguments))
            values[position] = fn.coerce(value, type)
        return [values[position] for position in wanted]


class ExpressionBuilder:
    """Collects terms, each distinct one once. A term is known by its position."""

    def __init__(self) -> None:
        self._terms: list[Term] = []
        self._positions: dict[Term, int] = {}

    def type_of(self, position: int) -> Type:
        return self._terms[position].type

    def term(self, position: int) -> Term:
        return self._terms[position]

    def input(self, number: int, type: Type) -> int:
        return self.add(Term("input", type, detail=str(number)))

    def constant(self, number: float, type: Type) -> int:
        text = repr((float if type.is_float else int)(number))
        return self.add(Term("constant", type, detail=text))

    def cast(self, position: int, type: Type) -> int:
        if self.type_of(position) == type:
            return position
        name, own, arguments, _ = self.term(position)
        if name == "saturate" and str(own) in BYTES and self.type_of(arguments[0]) == type == f32:
            return self._as_if_saturated(arguments[0], own)
        return self.add(Term("cast", type, (position,)))

    def _as_if_saturated(self, position: int, byte: Type) -> int:
        """Quantized models go to bytes and back between their steps. The floats can stay floats."""
        clamped = self.add(Term("clamp", f32, (position,), str(byte)))
        if not is_whole(self._terms, position):
            clamped = self.apply("rint", f32, clamped)
        # A small negative number is rounded to -0, which no integer gives.
        return self.apply("add", f32, clamped, self.constant(0, f32)) if byte == i8 else clamped

    def apply(self, function: str, type: Type, *arguments: int, detail: str = "") -> int:
        """`function` of `arguments`, working in `type`."""
        types = [type] * len(arguments)
        if function == "where":
            types[0] = boolean
        elif function == "saturate":
            source = self.type_of(arguments[0])
            types = [f32 if source.is_half else i32 if source == boolean else source]
        elif function == "rescale":
            types[0] = self.type_of(arguments[0])
        elif function == "narrow":
            type = bf16
        elif function == "cast":
            return self.cast(arguments[0], type)
        else:
            row = function_for(function, type)
            type = boolean if row.tests else row.gives(type)
        return self.add(Term(function, type, tuple(map(self.cast, arguments, types)), detail))

    def reduction(self, name: str, type: Type, *arguments: int) -> int:
        return self.add(Term(name, type, arguments))

    def build(self, *results: int) -> Expression:
        return Expression(tuple(self._terms), results)

    def add(self, term: Term) -> int:
        if term not in self._positions:
            self._positions[term] = len(self._terms)
            self._terms.append(term)
        return self._positions[term]
