"""x86 since Haswell and Zen."""

from matmill.jit.isa import Isa
from matmill.targets import x86
from matmill.targets.target import Target

AVX2 = Target(
    name="avx2",
    isa=Isa("x86_64", ("avx", "avx2", "fma", "f16c")),
    vector_bytes=32,
    registers=16,
    panel_vectors=2,
    unroll=4,  # A step is 20 instructions in 6 cycles, which leaves no room for the loop's own.
    dots=x86.PAIRS,
    code_dots=x86.CODES,
    saturating_dot=x86.SATURATING,
)

AVX2_VNNI = AVX2.extended("avx2-vnni", ["avxvnni"], dots=x86.VNNI, code_dots=x86.VNNI[:1])
