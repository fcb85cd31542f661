"""Redirects the calls that tracers cannot see, such as `np.zeros(n)`, `len(x)` and `float(x)`.

A traced body runs on a copy of its code. There, each such name is replaced by a constant where it
is called, and only there: `dtype=float` still names the real type.
"""

import builtins
import dis
import sys
import types
from collections.abc import Callable, Container, Hashable
from types import CodeType
from typing import Any, NamedTuple

from matmill.frontends.numpy import trust
from matmill.frontends.numpy.containers import are_identical
from matmill.frontends.numpy.guards import Global
from matmill.lazy import remembered

#: Gives what is to be called in the place of a function, or None.
Chooser = Callable[[Any], Callable[..., Any] | None]
_NAMES, _ATTRIBUTES = ("LOAD_GLOBAL", "LOAD_DEREF"), ("LOAD_ATTR", "LOAD_METHOD")
#: Calls, and indexing.
_USES = ("CALL", "BINARY_SUBSCR", "BINARY_OP")
_PREFIX = "EXTENDED_ARG"
#: A callee lies on the stack beside a null.
_IS_NULL_FIRST = sys.version_info < (3, 13)


class _Callee(NamedTuple):
    """The instructions that load a dotted name, which is then called or indexed."""

    path: tuple[str, ...]
    is_global: bool
    start: int
    end: int
    pushes_null: bool


def redirected(function: Any, choose: Chooser, assigned: Container[Hashable] = ()) -> CodeType:
    """The function's code, or a changed copy. The `assigned` variables are left alone."""
    cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))

    def changed(code: CodeType, free: set[str]) -> CodeType:
        free = free.intersection(code.co_freevars)
        constants = [changed(x, free) if type(x) is CodeType else x for x in code.co_consts]
        instructions = bytearray(code.co_code)
        for (name, *attributes), is_global, start, end, pushes_null in _callees(code):
            if not (is_global or name in free):
                continue
            place = (function.__globals__, name) if is_global else (cells[name], "cell_contents")
            if (variable := Global(*place)).key in assigned:
                continue
            is_builtin = is_global and name not in function.__globals__
            target = _resolved(
                vars(builtins).get(name) if is_builtin else variable.read(), attributes
            )
            new, loading = choose(target), _loading(len(constants), pushes_null)
            if new and len(loading) <= end - start:
                instructions[start:end] = loading + _spelt("NOP") * (
                    (end - start - len(loading)) // 2
                )
                constants.append(new)
        if are_identical(constants, code.co_consts):
            return code
        return code.replace(co_code=bytes(instructions), co_consts=tuple(constants))

    return changed(function.__code__, set(cells))


def _resolved(value: Any, attributes: list[str]) -> Any:
    """Only a library's attributes are followed. They run nobody's code, and stay as they are."""
    for name in attributes:
        is_module = isinstance(value, types.ModuleType)
        if not (
            trust.is_numeric_package(value.__name__) if is_module else trust.is_distribution(value)
        ):
            return None
        value = getattr(value, name, None)
    return value


@remembered
def _callees(code: CodeType) -> list[_Callee]:
    instructions, found = list(dis.get_instructions(code)), []
    calls = {_start_of(x) for x in instructions if x.opname.startswith(_USES)}
    for place, load in enumerate(instructions):
        if load.opname not in _NAMES or None in _start_of(load) or _start_of(load) not in calls:
            continue
        first, end = place, place + 1
        while instructions[first - 1].opname == _PREFIX:
            first -= 1
        for after in range(end, len(instructions)):
            if (x := instructions[after]).is_jump_target or x.opname not in (*_ATTRIBUTES, _PREFIX):
                break
            end = end if x.opname == _PREFIX else after + 1
        own = [x for x in instructions[first:end] if x.opname != _PREFIX]
        pushes_null = sum(dis.stack_effect(x.opcode, x.arg) for x in own) == 2
        path, span = tuple(x.argval for x in own), (instructions[x].offset for x in (first, end))
        found.append(
            _Callee(path, load.opname == "LOAD_GLOBAL", next(span), next(span), pushes_null)
        )
    return found


def _start_of(instruction: dis.Instruction) -> tuple[int | None, int | None]:
    """In the source."""
    positions = instruction.positions
    return (positions.lineno, positions.col_offset) if positions else (None, None)


def _loading(constant: int, pushes_null: bool) -> bytes:
    high, low = divmod(constant, 256)
    load = _spelt(_PREFIX, high) * bool(high) + _spelt("LOAD_CONST", low)
    null = _spelt("PUSH_NULL") * pushes_null
    return null + load if _IS_NULL_FIRST else load + null


def _spelt(name: str, argument: int = 0) -> bytes:
    return bytes([dis.opmap[name], argument])
