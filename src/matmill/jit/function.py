"""A function under construction: its variables, loops, branches and calls."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeVar

from llvmlite import ir

from matmill.jit.isa import Isa
from matmill.jit.types import Type, boolean, i8, i64, llvm_type, pointer
from matmill.jit.values import Emitter, Operand, Value

SYMBOL = "kernel"
G = TypeVar("G", bound=Callable[..., Any])


class Signature(NamedTuple):
    parameters: tuple[Type, ...]
    returns: Type | None = None

    @property
    def llvm(self) -> Any:
        return ir.FunctionType(llvm_type(self.returns), [llvm_type(p) for p in self.parameters])


def signed(signature: Signature) -> Callable[[G], G]:
    """Give a kernel's `generate` the signature of the function that it emits."""

    def mark(generate: G) -> G:
        vars(generate)["signature"] = signature
        return generate

    return mark


class Variable:
    """A mutable local. It starts as a stack slot, which LLVM turns into a register."""

    def __init__(self, slot: Value, type: Type) -> None:
        self._slot = slot
        self._type = type

    @property
    def value(self) -> Value:
        return self._slot.load(self._type)

    @value.setter
    def value(self, value: Operand) -> None:
        self._slot.store(self._slot.code.coerce(value, self._type))


class Function(Emitter):
    """The one function of a module. `with` blocks mirror the control flow that they emit."""

    def __init__(self, isa: Isa, signature: Signature) -> None:
        self.module = ir.Module()
        function = ir.Function(self.module, signature.llvm, SYMBOL)
        function.attributes.add("nounwind")
        # Or LLVM turns copy loops into calls of memcpy. llvmlite's `add` would refuse it.
        set.add(function.attributes, '"no-builtins"')
        self._entry = ir.IRBuilder(function.append_basic_block())
        body = function.append_basic_block()
        self._entry.position_before(self._entry.branch(body))
        super().__init__(isa, ir.IRBuilder(body))
        pairs = zip(function.args, signature.parameters, strict=True)
        self.arguments = [Value(self, argument, type) for argument, type in pairs]

    def align_spills(self) -> None:
        """Give up a register for a frame pointer, without which LLVM spills vectors unaligned.

        A spill across two pages can make a kernel four times as slow, and the caller's depth
        decides whether there is one. A kernel that is short of registers for addresses loses more.
        """
        if self.isa.arch == "x86_64":  # Elsewhere the stack is aligned to whole vectors.
            set.add(self.builder.function.attributes, '"frame-pointer"="all"')

    def stack(self, size: int, align: int = 16) -> Value:
        """The address of `size` bytes that last until the function returns."""
        slot = self._entry.alloca(ir.ArrayType(llvm_type(i8), max(size, 1)))
        slot.type, slot.align = llvm_type(pointer), align
        return Value(self, slot, pointer)

    def static(self, type: Type) -> Variable:
        """A variable that starts as zero, and keeps its value from call to call."""
        memory = ir.GlobalVariable(self.module, llvm_type(type), self.module.get_unique_name("own"))
        memory.initializer, memory.linkage = self.constant(type, 0).ir, "private"
        memory.type = llvm_type(pointer)
        return Variable(Value(self, memory, pointer), type)

    def variable(self, initial: Operand) -> Variable:
        type = initial.type if isinstance(initial, Value) else i64
        variable = Variable(self.stack(type.size), type)
        variable.value = initial
        return variable

    @contextmanager
    def repeat(self, condition: Callable[[], Value]) -> Iterator[None]:
        """`while condition():`"""
        test, body, after = (self.builder.append_basic_block() for _ in range(3))
        self.builder.branch(test)
        self.builder.position_at_end(test)
        self.builder.cbranch(self.coerce(condition(), boolean).ir, body, after)
        self.builder.position_at_end(body)
        yield
        self.builder.branch(test)
        self.builder.position_at_end(after)

    @contextmanager
    def loop(self, stop: Operand, *, start: Operand = 0, step: Operand = 1) -> Iterator[Value]:
        """`for index in range(start, stop, step):` with a positive step."""
        counter = self.variable(start)
        with self.repeat(lambda: counter.value < stop):
            index = counter.value
            yield index
            counter.value = index + step

    @contextmanager
    def when(self, condition: Value) -> Iterator[None]:
        """`if condition:`"""
        with self.builder.if_then(self.coerce(condition, boolean).ir):
            yield

    @contextmanager
    def branch(self, condition: Value) -> Iterator[tuple[Any, Any]]:
        """`if` and `else`, as two blocks to enter in turn."""
        with self.builder.if_else(self.coerce(condition, boolean).ir) as arms:
            yield arms

    def call(self, address: Value, signature: Signature, *arguments: Operand) -> Value:
        """Call the C function at `address`."""
        pairs = zip(arguments, signature.parameters, strict=True)
        values = [self.coerce(argument, type).ir for argument, type in pairs]
        callee = _Callee(self.coerce(address, pointer).ir, signature.llvm)
        return Value(self, self.builder.call(callee, values), signature.returns or boolean)

    def leave(self, result: Value | None = None) -> None:
        """`return result`"""
        if result is None:
            self.builder.ret_void()
        else:
            self.builder.ret(result.ir)


class _Callee:
    """An opaque pointer with the function type that llvmlite wants of a callee."""

    def __init__(self, address: Any, function_type: Any) -> None:
        self.function_type = function_type
        self.get_reference = address.get_reference
        self.type = address.type
