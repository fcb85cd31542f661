"""Typed values of generated code. Each operator on them emits its instruction."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import Any, NoReturn, TypeAlias

from llvmlite import ir

from matmill.jit import halves
from matmill.jit.isa import Isa
from matmill.jit.types import Type, boolean, i8, i32, i64, llvm_type, pointer

Operand: TypeAlias = "Value | int | float"


@lru_cache(maxsize=4096)
def _literal(type: Type, number: int | float | tuple[float, ...], _spelling: str) -> Any:
    """An LLVM constant. The spelling keeps 0.0 and -0.0 apart in the cache."""
    if isinstance(number, tuple):
        return ir.Constant(llvm_type(type), list(map(float, number) if type.is_float else number))
    if type.kind == "pointer":
        return ir.Constant(llvm_type(type), None)
    if type.is_complex:
        return ir.Constant(llvm_type(type), [float(number), 0.0] * type.lanes)
    scalar = float(number) if type.is_float else int(number)
    return ir.Constant(llvm_type(type), scalar if type.lanes == 1 else [scalar] * type.lanes)


class Emitter:
    """The place where instructions go. `Function` adds control flow to it."""

    def __init__(self, isa: Isa, builder: Any) -> None:
        self.isa = isa
        self.builder = builder

    def constant(self, type: Type, number: int | float) -> Value:
        if isinstance(number, float) and not type.part.is_float:
            raise TypeError(f"{number} is no constant of type {type}")
        return Value(self, _literal(type, number, repr(number)), type)

    def table(self, type: Type, numbers: Iterable[float]) -> Value:
        """A constant vector with one number in each lane."""
        lanes = tuple(numbers)
        vector = type.vector(len(lanes))
        return Value(self, _literal(vector, lanes, ""), vector)

    def pinned(self, type: Type, number: float) -> Value:
        """A constant that is loaded just here, and so holds no register before."""
        module, literal = self.builder.module, self.constant(type.scalar, number).ir
        memory = ir.GlobalVariable(module, literal.type, module.get_unique_name("pinned"))
        memory.initializer, memory.global_constant, memory.linkage = literal, True, "private"
        memory.type = llvm_type(pointer)
        return Value(self, memory, pointer).load(type.scalar, volatile=True).splat(type.lanes)

    def coerce(self, operand: Operand, type: Type) -> Value:
        """`operand` as a value of `type`. Python numbers adapt; values must have it already."""
        if not isinstance(operand, Value):
            return self.constant(type, operand)
        if operand.type != type:
            raise TypeError(f"expected {type}, got {operand.type}")
        return operand

    def intrinsic(self, name: str, returns: Type | None, *arguments: Value) -> Value:
        """Call `llvm.<name>`."""
        module, symbol = self.builder.module, f"llvm.{name}"
        signature = ir.FunctionType(llvm_type(returns), [llvm_type(a.type) for a in arguments])
        callee = module.globals.get(symbol) or ir.Function(module, signature, symbol)
        return Value(self, self.builder.call(callee, [a.ir for a in arguments]), returns or boolean)


class Value:
    """A scalar, a vector or a pointer. Pointers count in bytes and assume no alignment."""

    __slots__ = ("code", "ir", "type")

    def __init__(self, code: Emitter, value: Any, type: Type) -> None:
        self.code = code
        self.ir = value
        self.type = type

    def __bool__(self) -> NoReturn:
        raise TypeError("a generated value has no truth while it is generated: use Function.when")

    def like(self, operand: Operand) -> Value:
        """`operand` with this value's type."""
        return self.code.coerce(operand, self.type)

    # Arithmetic

    def _binary(self, other: Operand, signed: str, unsigned: str = "", real: str = "") -> Value:
        of_parts = real if real in ("fadd", "fsub") else ""
        names = {"float": real, "complex": of_parts, "int": signed}
        name = names.get(self.type.kind, unsigned or signed)
        if not name or self.type == pointer or self.type.is_half:
            raise TypeError(f"{signed or real} is not defined on {self.type}")
        emit = getattr(self.code.builder, name)
        return Value(self.code, emit(self.ir, self.like(other).ir), self.type)

    def __add__(self, other: Operand) -> Value:
        if self.type != pointer:
            return self._binary(other, "add", real="fadd")
        offset = self.code.coerce(other, i64).ir
        moved = self.code.builder.gep(self.ir, [offset], source_etype=llvm_type(i8))
        return Value(self.code, moved, pointer)

    def __sub__(self, other: Operand) -> Value:
        return self._binary(other, "sub", real="fsub")

    def __rsub__(self, other: Operand) -> Value:
        return self.like(other) - self

    def __mul__(self, other: Operand) -> Value:
        return self._binary(other, "mul", real="fmul")

    def __truediv__(self, other: Operand) -> Value:
        return self._binary(other, "", real="fdiv")

    def __rtruediv__(self, other: Operand) -> Value:
        return self.like(other) / self

    def __floordiv__(self, other: Operand) -> Value:
        """The quotient of two numbers that are not negative."""
        return self._binary(other, "udiv")

    def __mod__(self, other: Operand) -> Value:
        """The remainder of two numbers that are not negative."""
        return self._binary(other, "urem")

    def __and__(self, other: Operand) -> Value:
        return self._binary(other, "and_")

    def __or__(self, other: Operand) -> Value:
        return self._binary(other, "or_")

    def __xor__(self, other: Operand) -> Value:
        return self._binary(other, "xor")

    def __lshift__(self, other: Operand) -> Value:
        return self._binary(other, "shl")

    def __rshift__(self, other: Operand) -> Value:
        return self._binary(other, "ashr", "lshr")

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Value:
        if self.type.part.is_float:
            return Value(self.code, self.code.builder.fneg(self.ir), self.type)
        return 0 - self

    def __invert__(self) -> Value:
        return self ^ (1 if self.type.kind == "bool" else -1)

    def __abs__(self) -> Value:
        return self.apply("fabs") if self.type.is_float else (self < 0).select(-self, self)

    def apply(self, name: str, *others: Operand) -> Value:
        """Call an overloaded intrinsic whose operands and result all have this value's type."""
        arguments = [self.like(other) for other in others]
        return self.code.intrinsic(f"{name}.{self.type.suffix}", self.type, self, *arguments)

    def multiply_add(self, factor: Operand, addend: Operand) -> Value:
        """self * factor + addend, rounded once where the processor can."""
        if self.type.is_float and self.code.isa.has_fma:
            return self.apply("fma", factor, addend)
        return self * factor + addend

    def at_most(self, limit: Operand) -> Value:
        """The smaller of the two. A NaN in `self` stays."""
        return (self > limit).select(self.like(limit), self)

    def at_least(self, limit: Operand) -> Value:
        """The larger of the two. A NaN in `self` stays."""
        return (self < limit).select(self.like(limit), self)

    def settled(self, *, in_order: bool = False) -> Value:
        """This value, hidden from LLVM, which would regroup sums or make a branch of a mask.

        With `in_order`, it is also computed before any later load.
        """
        type, register = llvm_type(self.type), "v" if self.code.isa.arch == "x86_64" else "w"
        register = "r" if self.type == i64 else register
        signature = ir.FunctionType(type, [type])
        constraints = f"={register},0"
        same = self.code.builder.asm(signature, "", constraints, [self.ir], side_effect=in_order)
        return Value(self.code, same, self.type)

    # Comparison

    def _compare(self, relation: str, other: Operand) -> Value:
        builder = self.code.builder
        if self.type.is_complex:
            each = self.parts._compare(relation, self.like(other).parts)
            real, imag = (each.shuffle(range(part, each.type.lanes, 2)) for part in range(2))
            return {"==": real & imag, "!=": real | imag}[relation]
        if self.type.is_float:
            emit = builder.fcmp_unordered if relation == "!=" else builder.fcmp_ordered
        else:
            emit = builder.icmp_signed if self.type.kind == "int" else builder.icmp_unsigned
        outcome = emit(relation, self.ir, self.like(other).ir)
        return Value(self.code, outcome, boolean.vector(self.type.lanes))

    def __lt__(self, other: Operand) -> Value:
        return self._compare("<", other)

    def __le__(self, other: Operand) -> Value:
        return self._compare("<=", other)

    def __gt__(self, other: Operand) -> Value:
        return self._compare(">", other)

    def __ge__(self, other: Operand) -> Value:
        return self._compare(">=", other)

    def __eq__(self, other: Operand) -> Value:  # type: ignore[override]
        return self._compare("==", other)

    def __ne__(self, other: Operand) -> Value:  # type: ignore[override]
        return self._compare("!=", other)

    def select(self, then: Operand, otherwise: Operand) -> Value:
        """`then` where this condition holds, else `otherwise`."""
        type = next((v.type for v in (then, otherwise) if isinstance(v, Value)), i64)
        choices = [self.code.coerce(choice, type).ir for choice in (then, otherwise)]
        mask = self.paired(self) if type.is_complex and self.type.lanes > 1 else self
        return Value(self.code, self.code.builder.select(mask.ir, *choices), type)

    # Conversion

    def cast(self, scalar: Type) -> Value:
        """Convert each lane as C would. Floats round to nearest, ties to even."""
        source, target = self.type, scalar.vector(self.type.lanes)
        if source == target:
            return self
        if target.is_complex and source.is_complex:
            return self.parts.cast(scalar.part).as_complex()
        if target.is_complex:
            real = self.cast(scalar.part)
            return real.paired(real.like(0)).as_complex()
        if source.is_complex and target.kind != "bool":
            raise TypeError(f"a cast from {source} to {target} would lose the imaginary part")
        if source.is_half or target.is_half:
            converted: Value = halves.widen(self) if source.is_half else halves.narrow(self, scalar)
            return converted.cast(scalar)
        if target.kind == "bool":
            return self != 0
        if source.is_float and target.is_float:
            name = "fpext" if target.bits > source.bits else "fptrunc"
        elif source.is_float and target.bits < 32:
            return self.cast(i32).cast(scalar)
        elif source.is_float:
            name = "fptosi" if target.kind == "int" else "fptoui"
        elif target.is_float:
            name = "sitofp" if source.kind == "int" else "uitofp"
        elif target.bits > source.bits:
            name = "sext" if source.kind == "int" else "zext"
        else:
            name = "trunc"
        return self._convert(name, target)

    def bitcast(self, scalar: Type) -> Value:
        """The same bits as lanes of `scalar`, however many that makes."""
        lanes = self.type.bits * self.type.lanes // scalar.bits
        return self._convert("bitcast", scalar.vector(lanes))

    @property
    def parts(self) -> Value:
        """Complex lanes as twice as many real ones."""
        return self.bitcast(self.type.part)

    def as_complex(self) -> Value:
        """The inverse of `parts`."""
        return self.bitcast(self.type.as_complex)

    def _convert(self, name: str, target: Type) -> Value:
        if llvm_type(target) == llvm_type(self.type):
            return Value(self.code, self.ir, target)
        converted = getattr(self.code.builder, name)(self.ir, llvm_type(target))
        return Value(self.code, converted, target)

    # Lanes

    def __getitem__(self, lane: int) -> Value:
        if self.type.lanes == 1:
            return self
        if self.type.is_complex:
            return self.shuffle([lane])
        element = self.code.builder.extract_element(self.ir, self.code.constant(i32, lane).ir)
        return Value(self.code, element, self.type.scalar)

    def reduce(self, operation: str) -> Value:
        """The lanes of integers or booleans combined by "add", "or", "umax" and the like."""
        if self.type.lanes == 1:
            return self
        name = f"vector.reduce.{operation}.{self.type.suffix}"
        return self.code.intrinsic(name, self.type.scalar, self)

    def with_lane(self, lane: int, scalar: Value) -> Value:
        if self.type.lanes == 1:
            return scalar
        if self.type.is_complex:
            lanes = self.type.lanes
            mask = [i + lanes * (i == lane) for i in range(lanes)]
            return self.shuffle(mask, scalar.splat(lanes))
        index = self.code.constant(i32, lane).ir
        inserted = self.code.builder.insert_element(self.ir, scalar.ir, index)
        return Value(self.code, inserted, self.type)

    def splat(self, lanes: int) -> Value:
        """This scalar in every lane."""
        if lanes == 1:
            return self
        if self.type.is_complex:
            return self.shuffle([0] * lanes)
        undefined = ir.Constant(llvm_type(self.type.vector(lanes)), ir.Undefined)
        vector = Value(self.code, undefined, self.type.vector(lanes))
        return vector.with_lane(0, self).shuffle([0] * lanes)

    def shuffle(self, lanes: Sequence[int], other: Value | None = None) -> Value:
        """The given lanes of this vector followed by `other`."""
        second = self if other is None else self.like(other)
        if self.type.is_complex:
            both = [2 * lane + part for lane in lanes for part in range(2)]
            return self.parts.shuffle(both, second.parts).as_complex()
        if len(lanes) == 1:
            return (self, second)[lanes[0] // self.type.lanes][lanes[0] % self.type.lanes]
        mask = self.code.table(i32, lanes)
        picked = self.code.builder.shuffle_vector(self.ir, second.ir, mask.ir)
        return Value(self.code, picked, self.type.vector(len(lanes)))

    def paired(self, other: Value) -> Value:
        """Each lane, followed by that lane of `other`."""
        lanes = self.type.lanes
        if lanes == 1:
            return self.splat(2).with_lane(1, other)
        return self.shuffle([lane // 2 + lane % 2 * lanes for lane in range(2 * lanes)], other)

    # Memory

    def load(self, type: Type, *, volatile: bool = False, align: int = 1) -> Value:
        """Read memory. LLVM neither merges nor reorders volatile loads."""
        loaded = self.code.builder.load(self.ir, typ=llvm_type(type), align=align)
        if volatile:
            loaded.__class__ = _VolatileLoad
        return Value(self.code, loaded, type)

    def store(self, value: Value, *, align: int = 1) -> None:
        self.code.builder.store(value.ir, self.ir, align=align)

    def stream(self, value: Value) -> None:
        """Store a vector, aligned to its size, past the caches. End with `finish_streaming`."""
        builder = self.code.builder
        hint = builder.module.add_metadata([self.code.constant(i32, 1).ir])
        builder.store(value.ir, self.ir, align=value.type.size).set_metadata("nontemporal", hint)

    def as_integer(self) -> Value:
        """A pointer's address, for its alignment. LLVM may miscompile a way back from it."""
        return self._convert("ptrtoint", i64)

    def prefetch(self, *, level: int = 1, write: bool = False) -> None:
        """Ask for this cache line. The address need not be valid."""
        options = [self.code.constant(i32, n) for n in (int(write), 4 - level, 1)]
        self.code.intrinsic("prefetch.p0", None, self, *options)


class _VolatileLoad(ir.LoadInstr):  # type: ignore[misc]
    def descr(self, buf: list[str]) -> None:
        super().descr(buf)
        buf[-1] = buf[-1].replace("load", "load volatile", 1)
