"""x86 since Skylake-SP and Zen 4."""

from dataclasses import replace

from matmill.jit.isa import Isa
from matmill.jit.types import bf16, f32, native_bf16
from matmill.jit.values import Value
from matmill.targets import x86
from matmill.targets.avx2 import AVX2
from matmill.targets.target import Dot, Target


def _dpbf16ps(sum: Value, x: Value, w: Value) -> Value:
    pairs = x.bitcast(native_bf16), w.bitcast(native_bf16)
    return sum.code.intrinsic("x86.avx512bf16.dpbf16ps.512", sum.type, sum, *pairs)


AVX512 = Target(
    name="avx512",
    isa=Isa("x86_64", (*AVX2.isa.features, "avx512f", "avx512bw", "avx512dq", "avx512vl")),
    vector_bytes=64,
    registers=32,
    panel_vectors=4,
    unroll=4,
    dots=x86.PAIRS,
    code_dots=x86.CODES,
)

AVX512_VNNI = AVX512.extended("avx512-vnni", ["avx512vnni"], dots=x86.VNNI, code_dots=x86.VNNI[:1])

AVX512_BF16 = AVX512_VNNI.extended(
    name="avx512-bf16",
    features=["avx512bf16"],
    dots=[Dot("vdpbf16ps", lhs=bf16, rhs=bf16, accumulator=f32, depth=2, emit=_dpbf16ps)],
)

AMX = replace(
    AVX512_BF16.extended("amx", ["amx-tile", "amx-int8", "amx-bf16"], dots=()),
    matrix_dots=dict(zip(AVX512_BF16.dots, ("tdpbf16ps", "tdpbsud", "tdpbusd"), strict=False)),
)
