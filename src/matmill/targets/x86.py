"""The integer dots that AVX2 and AVX-512 share, for either width of vector."""

from dataclasses import replace

from matmill.jit.types import i8, i16, i32, u8
from matmill.jit.values import Value
from matmill.targets.target import Dot, Halves


def _pmaddwd(sum: Value, x: Value, w: Value) -> Value:
    name = "x86.avx2.pmadd.wd" if sum.type.size == 32 else "x86.avx512.pmaddw.d.512"
    return (sum + sum.code.intrinsic(name, sum.type, x, w)).settled()


def _pairs(x: Value, w: Value) -> Value:
    """Multiply and add pairs. They saturate at 16 bits, which they reach only if w is above 128."""
    name = "x86.avx2.pmadd.ub.sw" if x.type.size == 32 else "x86.avx512.pmaddubs.w.512"
    return x.code.intrinsic(name, i16.vector(x.type.lanes // 2), w, x)


def _pmaddubsw(sum: Value, x: Value, w: Value) -> Value:
    pairs = _pairs(x, w)
    return _pmaddwd(sum, pairs, pairs.like(1))


def _signed_pairs(x: Value, w: Value) -> Value:
    """`_pairs`, with the sign of w moved onto x."""
    if x.type.size == 32:
        return _pairs(x.code.intrinsic("x86.avx2.psign.b", x.type, x, w), abs(w))
    return _pairs((w < 0).select(-x, x), abs(w))


def _signed_pmaddubsw(sum: Value, x: Value, w: Value) -> Value:
    pairs = _signed_pairs(x, w)
    return _pmaddwd(sum, pairs, pairs.like(1))


def _offset_pmaddubsw(sum: Value, x: Value, w: Value) -> Value:
    """The byte dot, with 128 added to w."""
    return _pmaddubsw(sum, x, (w ^ -128).bitcast(u8))


def _vnni(name: str, sum: Value, first: Value, second: Value) -> Value:
    intrinsic = f"x86.avx512.{name}.{8 * sum.type.size}"
    return sum.code.intrinsic(intrinsic, sum.type, sum, first.bitcast(i32), second.bitcast(i32))


#: Bytes are widened first, since vpmaddubsw would saturate.
PAIRS = (Dot("vpmaddwd", i16, i16, i32, 2, _pmaddwd, cycles=1.4),)
_UNSIGNED, _SIGNED = Halves(_pairs, _pmaddwd), Halves(_signed_pairs, _pmaddwd)
_SIGNED_DOT = Dot("signed vpmaddubsw", i8, i8, i32, 4, _signed_pmaddubsw, temporaries=3, cycles=3)
CODES = (
    Dot("vpmaddubsw", i8, u8, i32, 4, _pmaddubsw, code_bits=7, halves=_UNSIGNED, cycles=2),
    replace(_SIGNED_DOT, halves=_SIGNED),
)
SATURATING = Dot("offset vpmaddubsw", i8, i8, i32, 4, _offset_pmaddubsw, temporaries=3, cycles=2)
VNNI = (
    Dot("vpdpbusd, unsigned rhs", i8, u8, i32, 4, lambda s, x, w: _vnni("vpdpbusd", s, w, x)),
    Dot("vpdpbusd", u8, i8, i32, 4, lambda s, x, w: _vnni("vpdpbusd", s, x, w)),
    Dot("vpdpwssd", i16, i16, i32, 2, lambda s, x, w: _vnni("vpdpwssd", s, x, w)),
)
