"""Signed integers that are in the order of other numbers, so that one kernel sorts all types."""

from matmill.expr.transcendental import bits_of
from matmill.jit.values import Value


def sort_key(x: Value) -> Value:
    """A NaN comes last, and -0.0 just before 0.0."""
    bits = bits_of(x)
    least, most = bits.type.bounds
    if x.type.is_float:
        return (x != x).select(most, _mirrored(bits))
    return bits if x.type.kind == "int" else bits ^ least


def keyed_float(key: Value) -> Value:
    """The float that has this key."""
    return _mirrored(key).bitcast(key.type.scalar.as_kind("float"))


def _mirrored(bits: Value) -> Value:
    """The bits of negative floats grow as their values fall."""
    return bits ^ (bits >> bits.type.bits - 1 & bits.type.bounds[1])
