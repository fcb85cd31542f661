"""The dots of complex numbers, which every target makes of its real multiply-adds.

Each part of lhs has a sum of its own, to which it adds its product with both parts of rhs. The two
sums are joined only at the end, and conjugation is a matter of signs there.
"""

from functools import cache

from matmill.jit.complex_lanes import conjugated, plus_i_times
from matmill.jit.types import Type
from matmill.jit.values import Value
from matmill.targets.target import Dot


@cache
def complex_dot(sums: Type, is_lhs_real: bool, conjugates: tuple[bool, bool]) -> Dot:
    """`conjugates` says for lhs and rhs whether its conjugate is meant."""

    def emit(sum: Value, x: Value, w: Value) -> Value:
        return x.multiply_add(w.parts, sum.parts).as_complex()

    def join(by_real: Value, by_imag: Value | None = None) -> Value:
        sign = 1 if conjugates[0] == conjugates[1] else -1
        total = by_real if by_imag is None else plus_i_times(by_real, by_imag, sign)
        # x conj(w) is conj(conj(x) w). The sum with zero mends the sign of an imaginary zero.
        return conjugated(total) + 0 if conjugates[1] else total

    lhs, parts = (sums.part, 1) if is_lhs_real else (sums, 2)
    names = (f"conj({x})" if flag else x for x, flag in zip((lhs, sums), conjugates, strict=True))
    name = "multiply-adds of {} by {}".format(*names)
    return Dot(name, lhs, sums, sums, 1, emit, cycles=parts, lhs_parts=parts, join=join)
