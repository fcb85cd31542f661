"""From floats to whole numbers, from wide integers to narrow ones, and fixed-point scaling."""

from collections.abc import Callable

from matmill.jit.types import Type, i32, i64
from matmill.jit.values import Value

#: Whether a tie goes up, given the quotient rounded down.
TIES: dict[str, Callable[[Value], Value]] = {
    "even": lambda floor: floor & 1,
    "odd": lambda floor: ~floor & 1,
    "zero": lambda floor: (floor < 0).cast(floor.type.scalar),
    "away": lambda floor: (floor >= 0).cast(floor.type.scalar),
    "up": lambda floor: floor.like(1),
    "down": lambda floor: floor.like(0),
}
ROUNDINGS = (*TIES, "gemmlowp")


def _whole_from(x: Value) -> float:
    """From this size on, its type has no fractions."""
    return 2.0 ** (23 if x.type.bits == 32 else 52)


def rint(x: Value) -> Value:
    """The nearest whole number, ties to even."""
    if x.code.isa.rounds:
        return x.apply("roundeven")
    whole_from = _whole_from(x)
    rounded = (abs(x) + whole_from - whole_from).apply("copysign", x)
    return (abs(x) < whole_from).select(rounded, x)


def floor(x: Value) -> Value:
    nearest = rint(x)
    return (nearest > x).select(nearest - 1.0, nearest)


def trunc(x: Value) -> Value:
    return floor(abs(x)).apply("copysign", x)


def clamped(x: Value, target: Type) -> Value:
    """Floats within the bounds of an integer type. NaN gives zero."""
    low, high = map(float, target.bounds)
    x = (x == x).select(x, 0.0).at_least(low) if low else (x > 0.0).select(x, 0.0)
    return x.at_most(high)


def saturate(x: Value, target: Type) -> Value:
    """The nearest number of the integer type `target`. Ties go to even, and NaN to zero."""
    low, high = target.bounds
    if x.type.is_integer:
        least, most = x.type.bounds
        return x.at_least(max(low, least)).at_most(min(high, most)).cast(target)
    if target.bits < 32:  # The sum is rounded to a whole number, which is in its low bits.
        shifted = clamped(x, target) + 1.5 * _whole_from(x)
        return shifted.bitcast(x.type.scalar.as_kind("int")).cast(target)
    x = rint((x == x).select(x, 0.0)).at_least(float(low))
    if target.bits < x.type.bits:
        return x.at_most(float(high)).cast(target)
    too_large = x >= float(high + 1)  # The float type cannot hold `high` itself.
    return too_large.select(high, too_large.select(0.0, x).cast(target))


def rescale(x: Value, multiplier: Value, shift: Value, rounding: str) -> Value:
    """round(x * multiplier / 2**(31 + shift)) as int32, for an int32 multiplier and shift."""
    wide = i64 if x.type.bits <= 32 else Type("int", 128)
    product, shift = x.cast(wide) * multiplier.cast(wide), shift.cast(wide)
    if rounding == "gemmlowp":
        doubled_high = _divide(product, shift.at_most(0) + 31, "up")
        return saturate(_divide(doubled_high, shift.at_least(0), "away"), i32)
    return saturate(_divide(product, shift + 31, rounding), i32)


def _divide(x: Value, power: Value, rounding: str) -> Value:
    """x / 2**power. For a negative power it is exact only as far as int32 reaches."""
    most = x.type.bits - 1
    right = power.at_least(0).at_most(most)
    floor = x >> right
    half = x.like(1) << (right - 1).at_least(0)
    rounds_up = x - (floor << right) > half - TIES[rounding](floor)
    quotient = (power > most).select(0, floor + rounds_up.cast(x.type.scalar))
    product = x.at_least(-1 << 31).at_most(1 << 31) << (-power).at_least(0).at_most(31)
    return (power < 0).select(product, quotient)
