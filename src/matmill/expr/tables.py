"""The parts of an expression that are functions of one byte, and so can be looked up.

A quantized network has such a part for each activation: it dequantizes, applies the function, and
quantizes again. The table is filled by those very terms, so no bit changes.
"""

from collections.abc import Collection
from typing import NamedTuple

from matmill.expr.expression import BYTES, Expression, is_whole
from matmill.jit.types import Type, i8, u8

#: A lookup takes eight instructions, and filling a table as long as 16 vectors do.
_WORTH_A_TABLE = 20


class Code(NamedTuple):
    """A term whose values are those of a byte, whatever type holds them."""

    term: int
    byte: Type


class Table(NamedTuple):
    key: Code
    #: The terms that it gives. All have the same values, in their own types.
    entries: tuple[Code, ...]


def tables_for(expression: Expression, scalars: Collection[int]) -> tuple[Table, ...]:
    """In the order of their indices. `scalars` are the inputs that have only one value."""
    indices, tables = _indices(expression, scalars), dict[tuple[int, Type], Table]()
    needed = set(expression.results)
    for position, term in reversed(list(enumerate(expression.terms))):
        if position not in needed:
            continue
        code, index = _as_code(expression, position), indices[position]
        if code and index and _cost(expression, position, index.term) >= _WORTH_A_TABLE:
            key = _unrounded(expression, position), code.byte
            alike = tables[key].entries if key in tables else ()
            tables[key] = Table(index, (*alike, code))
            needed.add(index.term)
        else:
            needed.update(term.arguments)
    return tuple(sorted(tables.values(), key=lambda table: table.key.term))


def _indices(expression: Expression, scalars: Collection[int]) -> list[Code | None]:
    """For each term, the earliest code on which alone it depends, apart from scalars."""
    found, is_scalar = list[Code | None](), list[bool]()
    for position, (name, _, arguments, detail) in enumerate(expression.terms):
        varying = {found[x] for x in arguments if not is_scalar[x]}
        is_scalar.append(int(detail) in scalars if name == "input" else not varying)
        inherited = varying.pop() if len(varying) == 1 else None
        found.append(None if is_scalar[-1] else inherited or _as_code(expression, position))
    return found


def _as_code(expression: Expression, position: int) -> Code | None:
    name, type, arguments, detail = expression.terms[position]
    if type in (i8, u8):
        return Code(position, type)
    if name == "clamp" and is_whole(expression.terms, arguments[0]):
        return Code(position, BYTES[detail])
    if name == "rint" and (clamp := expression.terms[arguments[0]]).name == "clamp":
        return Code(position, BYTES[clamp.detail])
    return None


def _unrounded(expression: Expression, position: int) -> int:
    """The term of which a code is the nearest byte."""
    name, _, arguments, _ = expression.terms[position]
    if name == "rint":
        return _unrounded(expression, arguments[0])
    return arguments[0] if name in ("clamp", "saturate") else position


def _cost(expression: Expression, position: int, index: int) -> int:
    terms = (expression.terms[x] for x in expression.needed_for([position], [index]))
    return sum(term.cost for term in terms if term.arguments)
