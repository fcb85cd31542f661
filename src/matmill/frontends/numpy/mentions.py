"""What a function's code names, which is all that it can reach without reflection."""

import dis
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import lru_cache
from types import CodeType
from typing import Literal, NamedTuple

#: A tally is only ever appended to or raised by a constant, like a log or a counter.
Use = Literal["read", "assigned", "tallied"]

_MOST_REMEMBERED = 1024
_VARIABLES = ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_DEREF")
_ASSIGNMENTS = ("STORE_GLOBAL", "STORE_DEREF", "DELETE_GLOBAL", "DELETE_DEREF")
_ATTRIBUTES = ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR", "IMPORT_FROM")
_CONSTANTS = ("LOAD_CONST", "LOAD_SMALL_INT")
#: What stands between a variable and the `+=` of `name += 1`, `name[0] += 1` or `name.x += 1`.
_ON_THE_WAY = (*_CONSTANTS, "COPY", "BINARY_SUBSCR", "LOAD_ATTR")
_LONGEST_TALLY = 6


class Mentions(NamedTuple):
    #: Each with whether it is a global, and so not in a cell, and how it is used.
    variables: tuple[tuple[str, bool, Use], ...]
    #: Also the names of keyword arguments.
    attributes: frozenset[str]
    imports: frozenset[str]
    #: Whether it has an `except`, and whether it asks if two objects are one.
    catches: bool
    compares_identity: bool


@lru_cache(_MOST_REMEMBERED)
def mentions(code: CodeType) -> Mentions:
    uses: defaultdict[tuple[str, bool], set[Use]] = defaultdict(set)
    attributes, imports = set(_keywords(code)), set[str]()
    catches = compares_identity = False
    for instructions in _bodies(code):
        for place, (operation, argument) in enumerate(instructions):
            before, after = (
                instructions[place - 1],
                instructions[place + 1 : place + _LONGEST_TALLY + 1],
            )
            if operation in _VARIABLES:
                uses[argument, "DEREF" not in operation].add(
                    "tallied" if _is_tally(after) else "read"
                )
            elif operation in _ASSIGNMENTS:
                uses[argument, "DEREF" not in operation].add("assigned")
            elif operation in _ATTRIBUTES:
                # An unbound method of ndarray takes nothing but an ndarray.
                attributes.add("ndarray.*" if before[1] == "ndarray" else argument)
            elif operation == "MATCH_CLASS":
                attributes.add("getattr")
            elif operation == "IMPORT_NAME":
                imports.add(argument)
            catches |= operation == "PUSH_EXC_INFO" and after[0][0] != "WITH_EXCEPT_START"
            compares_identity |= operation == "IS_OP" and before[0] != "LOAD_CONST"
    variables = tuple((*variable, use) for variable, own in uses.items() for use in _decisive(own))
    return Mentions(
        variables, frozenset(attributes), frozenset(imports), catches, compares_identity
    )


def _decisive(uses: set[Use]) -> list[Use]:
    return ["tallied"] if "tallied" in uses and "read" not in uses else sorted(uses - {"tallied"})


def _codes(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _codes(constant)


def _bodies(code: CodeType) -> Iterator[list[tuple[str, str]]]:
    for each in _codes(code):
        instructions = [x for x in dis.get_instructions(each) if x.opname != "EXTENDED_ARG"]
        raises = [x for x in instructions if x.opname == "RAISE_VARARGS"]
        yield [
            (x.opname, x.argrepr if x.opname == "BINARY_OP" else str(x.argval))
            for x in instructions
            if not (x.argval == "type" and any(_lies_in(x, y) for y in raises))
        ]


def _lies_in(instruction: dis.Instruction, statement: dis.Instruction) -> bool:
    """An error's text may name a type: a stand-in's class has the name of its value's."""
    inner, outer = instruction.positions, statement.positions
    if not (inner and outer) or None in (*inner, *outer):
        return False
    start, end = (outer.lineno, outer.col_offset), (outer.end_lineno, outer.end_col_offset)
    return start <= (inner.lineno, inner.col_offset) <= end


def _keywords(code: CodeType) -> Iterator[str]:
    for each in _codes(code):
        for constant in each.co_consts:
            if type(constant) is tuple:
                yield from (f"{name}=" for name in constant if type(name) is str)


def _is_tally(following: Sequence[tuple[str, str]]) -> bool:
    if following[0][0] in _ATTRIBUTES and following[0][1] == "append":
        return True
    for place, (operation, argument) in enumerate(following):
        if operation == "BINARY_OP" and argument == "+=":
            return place > 0 and following[place - 1][0] in _CONSTANTS
        if operation not in _ON_THE_WAY and (operation, argument) != ("BINARY_OP", "[]"):
            break
    return False
