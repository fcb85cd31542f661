"""Fits a program with symbolic sizes to one call: it checks the guards and applies the patches.

Its bytes have a placeholder wherever a `Dim` stands, as an object file has relocations. A generated
builtin evaluates the formulas, checks the guards, and fills in a copy. Threads share programs.
"""

from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any, NamedTuple

import numpy as np

from matmill.cpu.runtime import cpython
from matmill.cpu.runtime.code import LITERALS_OFFSET, Code
from matmill.cpu.runtime.cpython import Objects
from matmill.cpu.runtime.job import SCRATCH_BYTES, Address, Integer
from matmill.jit.compiler import BASELINE
from matmill.jit.function import Function, signed
from matmill.jit.isa import Isa
from matmill.jit.records import WORD, Field, Record, pack_words, placeholders_in
from matmill.jit.types import i64, pointer
from matmill.jit.values import Value
from matmill.layout.sizes import UNBOUNDED, Dim, Scope

_CONSTANT, _LOAD, _ADD, _MULTIPLY, _DIVIDE, _MIN, _MAX, _PICK = range(8)
_BINARY = {"floordiv": _DIVIDE, "min": _MIN, "max": _MAX}
#: The first value is the address of the copy.
_START = 0


class _Counts(Record):
    """The head of the formulas. The tables follow it, in this order."""

    instructions = Field()
    guards = Field()
    checks = Field()
    patches = Field()


class _Instruction(Record):
    """It gives one value, from two earlier ones and a number."""

    operation = Field()
    a = Field()
    b = Field()
    number = Field()


class _Guard(Record):
    value = Field()
    low = Field()
    high = Field()


class _Word(Record):
    """The word at `place` is scale * value + shift. A check compares it, and a patch stores it."""

    place = Field()
    value = Field()
    scale = Field()
    shift = Field()


def formulas_for(scope: Scope, expected: dict[int, int], code: Code, literals: int) -> bytes:
    """What `patched` needs to fit `code` to a call.

    Args:
        scope: The source of each of its symbols is a place among the call's words.
        expected: What the call's words must be, by their places.
        literals: The bytes of the users' numbers, which may look like placeholders.
    """
    words, values = memoryview(code.content).cast("q"), _Values()
    guards: list[int] = []
    for dim, (low, high) in scope.guards.items():  # A limit may predate its symbols' bounds.
        guards += values.of(dim), max(low, -UNBOUNDED), min(high, UNBOUNDED - 1)
    checks = [x for place, size in expected.items() for x in (place, *values.linear(size))]
    patches = [x for place in code.relative for x in (place, _START, 1, words[place])]
    first = (LITERALS_OFFSET + literals) // WORD
    for place, number in placeholders_in(code.content[first * WORD :]):
        patches += first + place, *values.linear(scope.dims[number])
    if values.count * WORD > SCRATCH_BYTES:
        raise MemoryError(f"a program's sizes take {values.count} steps to work out")
    counts = values.count, len(guards) // 3, len(checks) // 4, len(patches) // 4
    return pack_words([*counts, *values.instructions, *guards, *checks, *patches])


class _Values:
    """Straight-line code, in which each formula is evaluated once."""

    def __init__(self) -> None:
        self.instructions, self.count = [_CONSTANT, 0, 0, 0], 1
        self._known: dict[Any, int] = {}

    def linear(self, size: int) -> tuple[int, int, int]:
        if type(size) is not Dim:
            return _START, 0, size
        scale, core, shift = size.parts
        return self.of(core), scale, shift

    def of(self, size: int) -> int:
        if size not in self._known:
            is_dim = type(size) is Dim
            self._known[size] = self._formula(size) if is_dim else self._add(_CONSTANT, 0, 0, size)
        return self._known[size]

    def _formula(self, dim: Any) -> int:
        if max(map(abs, dim.bounds)) >= UNBOUNDED:
            raise OverflowError("a size may not fit in 64 bits")
        if dim.kind == "symbol":
            return self._add(_LOAD, 0, 0, *dim.operands)
        if dim.kind == "polynomial":
            total = self.of(dim.terms.get((), 0))
            for monomial, factor in dim.terms.items():
                if monomial:
                    term = self._product([dim.scope.dims[atom] for atom in monomial])
                    total = self._add(_ADD, total, term, factor)
            return total
        a, b = dim.operands
        if dim.kind == "table":
            first, *_ = [self._add(_CONSTANT, 0, 0, entry) for entry in b]
            return self._add(_PICK, self.of(a), self.of(len(b) - 1), first)
        if dim.kind == "mod":
            whole = self._add(_MULTIPLY, self._add(_DIVIDE, self.of(a), self.of(b)), self.of(b))
            return self._add(_ADD, self.of(a), whole, -1)
        return self._add(_BINARY[dim.kind], self.of(a), self.of(b))

    def _product(self, atoms: Sequence[Dim]) -> int:
        return reduce(partial(self._add, _MULTIPLY), map(self.of, atoms))

    def _add(self, operation: int, a: int, b: int, number: int = 0) -> int:
        self.instructions += operation, a, b, number
        self.count += 1
        return self.count - 1


class _Needs(Record):
    """The builtin's `self`."""

    none = Field(pointer)
    Py_IncRef = Field(pointer)
    PyBytes_FromStringAndSize = Field(pointer)


class Patcher(NamedTuple):
    """`patched(formulas, code, words, scratch)` gives new bytes, or None if a guard fails."""

    target: Isa
    objects: Objects

    @signed(cpython.FASTCALL)
    def generate(self, fn: Function) -> Value:
        objects, arguments = self.objects, Address(fn.arguments[1])
        needs = _Needs(objects.array(fn.arguments[0]).data)
        formulas, code, words = (arguments[i].value + objects.contents for i in range(3))
        counts, values = _Counts(formulas), Integer(objects.array(arguments[3].value).data)
        instructions = _Instruction(formulas + _Counts.size)
        guards = _Guard(instructions[counts.instructions].address)
        checks = _Word(guards[counts.guards].address)
        patches = checks[counts.checks]

        def value_of(word: _Word) -> Value:
            return values[word.value].value * word.scale + word.shift

        with fn.loop(counts.instructions) as number:
            values[number].value = _evaluated(fn, instructions[number], values, Integer(words))
        failures, result = fn.variable(0), fn.variable(needs.none)
        with fn.loop(counts.guards) as number:
            guard, value = guards[number], values[guards[number].value].value
            failures.value |= ((value < guard.low) | (value > guard.high)).cast(i64)
        with fn.loop(counts.checks) as number:
            failures.value |= Integer(words)[checks[number].place].value ^ value_of(checks[number])
        with fn.branch(failures.value == 0) as (suits, fails):
            with suits:
                size = (arguments[1].value + objects.header).load(i64)
                result.value = fn.call(
                    needs.PyBytes_FromStringAndSize, cpython.NEW_BYTES, code, size
                )
                copy = Integer(result.value + objects.contents)
                values[_START].value = copy.address.as_integer()
                with fn.loop((result.value != 0).select(counts.patches, 0)) as number:
                    copy[patches[number].place].value = value_of(patches[number])
            with fails:
                fn.call(needs.Py_IncRef, cpython.TAKES_POINTER, needs.none)
        return result.value


def _evaluated(fn: Function, instruction: _Instruction, values: Integer, words: Integer) -> Value:
    """Guards come later, so it must be safe on any sizes."""
    operation, number = instruction.operation, instruction.number
    a, b = values[instruction.a].value, values[instruction.b].value
    result = fn.variable(number)
    results = {_ADD: a + b * number, _MULTIPLY: a * b, _MIN: a.at_most(b), _MAX: a.at_least(b)}
    for code, value in results.items():
        result.value = (operation == code).select(value, result.value)
    with fn.when(operation == _LOAD):
        result.value = words[number].value
    with fn.when(operation == _PICK):
        result.value = values[number + a.at_most(b).at_least(0)].value
    with fn.when(operation == _DIVIDE):
        sign = a >> 63  # Inverting a negative number before and after rounds it down.
        result.value = ((a ^ sign) // b.at_least(1)) ^ sign
    return result.value


def patcher() -> Callable[..., bytes | None]:
    functions = {x: cpython.function_address(x) for x in vars(_Needs) if x.startswith("Py")}
    needs = np.frombuffer(_Needs.pack(none=id(None), **functions), np.uint8)
    return cpython.builtin("patched", Patcher(BASELINE, Objects()), needs)
