"""What generated code needs to share memory between threads."""

from matmill.jit.function import Function
from matmill.jit.records import WORD, Record
from matmill.jit.types import boolean, i32, i64, llvm_type, u32
from matmill.jit.values import Operand, Value


class Atomic(Record):
    """A 64-bit integer whose operations are all sequentially consistent."""

    size = WORD
    _format = "=8x"

    def read(self) -> Value:
        code = self.address.code
        loaded = code.builder.load_atomic(self.address.ir, "seq_cst", WORD, typ=llvm_type(i64))
        return Value(code, loaded, i64)

    def exchange(self, value: Operand) -> Value:
        """Write `value`, and give what was there."""
        return self._modify("xchg", value)

    def add(self, value: Operand) -> Value:
        """Add `value`, and give what was there."""
        return self._modify("add", value)

    def replace(self, expected: Operand, value: Operand) -> Value:
        """Write `value` if `expected` is there, and tell whether it was."""
        code = self.address.code
        operands = [code.coerce(operand, i64).ir for operand in (expected, value)]
        outcome = code.builder.cmpxchg(self.address.ir, *operands, "seq_cst")
        return Value(code, code.builder.extract_value(outcome, 1), boolean)

    def _modify(self, operation: str, value: Operand) -> Value:
        code = self.address.code
        operand = code.coerce(value, i64).ir
        former = code.builder.atomic_rmw(operation, self.address.ir, operand, "seq_cst")
        return Value(code, former, i64)


def pause(fn: Function) -> None:
    """Idle for some tens of cycles in a spin loop."""
    if fn.isa.arch == "x86_64":
        fn.intrinsic("x86.sse2.pause", None)
    elif fn.isa.arch == "aarch64":
        fn.intrinsic("aarch64.isb", None, fn.constant(i32, 15))


def finish_streaming(fn: Function) -> None:
    """Make streamed stores visible before any that follow."""
    if fn.isa.arch == "x86_64":
        fn.intrinsic("x86.sse.sfence", None)


def float_mode(fn: Function) -> Value:
    """This thread's rounding mode and its treatment of subnormals."""
    if fn.isa.arch == "x86_64":
        slot = fn.stack(4)
        fn.intrinsic("x86.sse.stmxcsr", None, slot)
        return slot.load(u32).cast(i64)
    if fn.isa.arch == "aarch64":
        return fn.intrinsic("aarch64.get.fpcr", i64)
    return fn.constant(i64, 0)


def set_float_mode(fn: Function, mode: Value) -> None:
    if fn.isa.arch == "x86_64":
        slot = fn.stack(4)
        slot.store(mode.cast(u32))
        fn.intrinsic("x86.sse.ldmxcsr", None, slot)
    elif fn.isa.arch == "aarch64":
        fn.intrinsic("aarch64.set.fpcr", None, mode)
