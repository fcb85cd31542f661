"""The GPU kernels through LLVM, as PTX for NVIDIA's driver."""

from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

from llvmlite import ir

from matmill.gpu.generator import GpuKernel
from matmill.jit.compiler import assembly
from matmill.jit.function import Function, Signature
from matmill.jit.isa import Isa
from matmill.jit.types import Type, i8, i32, i64, llvm_type, pointer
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


class LlvmDevice:
    """kernel(source, destination, *parameters), all parameters as 64-bit integers."""

    def __init__(
        self, fn: Function, kernel: GpuKernel, place: Sequence[Value], shared: Value
    ) -> None:
        """`place` is the thread's x and y, the block's x, y and z, and the grid's x and y."""
        self._fn, self._size, self._shared = fn, kernel.size, shared
        self._word = Type("uint", 8 * min(kernel.size, 8))
        self._source, self._destination = fn.arguments[:2]
        index = i64 if kernel.wide else i32
        self.parameters: Sequence[Value] = [x.cast(index) for x in fn.arguments[2:]]
        thread_x, thread_y, x, y, z, grid_x, grid_y = (value.cast(index) for value in place)
        self.thread, self.block = (thread_x, thread_y), x + grid_x * (y + grid_y * z)
        self.when = fn.when

    def load(self, index: Value, width: int) -> Sequence[Value]:
        whole = self._read(self._source, index, width)
        return [whole] if width == 1 else [whole[lane] for lane in range(width)]

    def store(self, index: Value, items: Sequence[Value]) -> None:
        whole = items[0].splat(len(items))
        for lane, item in enumerate(items[1:], start=1):
            whole = whole.with_lane(lane, item)
        self._at(self._destination, index).store(whole, align=whole.type.size)

    def load_shared(self, index: Value) -> Value:
        return self._read(self._shared, index, 1)

    def store_shared(self, index: Value, item: Value) -> None:
        self._at(self._shared, index).store(item, align=self._size)

    def barrier(self) -> None:
        barrier(self._fn)

    def _read(self, base: Value, index: Value, width: int) -> Value:
        type = self._word.vector(width * self._size // self._word.size)
        return self._at(base, index).load(type, align=type.size)

    def _at(self, base: Value, index: Value) -> Value:
        return base + index.cast(i64) * self._size


class PtxKernel(NamedTuple):
    kernel: GpuKernel

    @property
    def target(self) -> Isa:
        return ISA

    @property
    def signature(self) -> Signature:
        return Signature((pointer, pointer, *[i64] * self.kernel.parameters))

    def generate(self, fn: Function) -> None:
        kernel, names = self.kernel, "tid.x tid.y ctaid.x ctaid.y ctaid.z nctaid.x nctaid.y"
        shared_bytes = kernel.tile.shared_items * kernel.size if kernel.tile else 1
        shared = begin_kernel(fn, shared_bytes)
        place = [special_register(fn, name) for name in names.split()]
        kernel.generate(LlvmDevice(fn, kernel, place, shared))


@cache
def ptx(kernel: GpuKernel) -> str:
    return assembly(PtxKernel(kernel), PtxKernel(kernel).signature)
