"""What a function needs in order to be a CUDA kernel."""

from llvmlite import ir

from matmill.jit.function import Function
from matmill.jit.isa import Isa
from matmill.jit.types import i8, i32, llvm_type, pointer
from matmill.jit.values import Value

#: The driver compiles this PTX for any GPU since Volta.
ISA = Isa("nvptx64", ("sm_70", "ptx70"))
_SHARED_SPACE = 3


def begin_kernel(fn: Function, shared_bytes: int) -> Value:
    """Make `fn` an entry point, and give the address of its block's shared memory."""
    fn.builder.function.calling_convention = "ptx_kernel"
    array = ir.ArrayType(llvm_type(i8), shared_bytes)
    memory = ir.GlobalVariable(fn.module, array, "tile", _SHARED_SPACE)
    memory.linkage, memory.align = "internal", 16
    memory.initializer = ir.Constant(array, ir.Undefined)
    return Value(fn, fn.builder.addrspacecast(memory, llvm_type(pointer)), pointer)


def special_register(fn: Function, name: str) -> Value:
    return fn.intrinsic(f"nvvm.read.ptx.sreg.{name}", i32)


def barrier(fn: Function) -> None:
    fn.intrinsic("nvvm.barrier0", None)
