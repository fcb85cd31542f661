"""Any processor that LLVM knows: 128-bit vectors and the architecture's baseline."""

from matmill.jit.compiler import HOST_ARCH
from matmill.jit.isa import Isa
from matmill.targets.target import Target

PORTABLE = Target(
    name="portable", isa=Isa(HOST_ARCH), vector_bytes=16, registers=16, panel_vectors=2, unroll=1
)
