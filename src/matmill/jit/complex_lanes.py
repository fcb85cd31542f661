"""Taking complex values apart and putting them together. In a register the parts alternate."""

from matmill.jit.values import Value


def real(z: Value) -> Value:
    return z.parts.shuffle(range(0, 2 * z.type.lanes, 2))


def imag(z: Value) -> Value:
    return z.parts.shuffle(range(1, 2 * z.type.lanes, 2))


def complex_of(real: Value, imag: Value) -> Value:
    return real.paired(imag).as_complex()


def duplicated(z: Value, part: int) -> Value:
    """Real lanes, with each number's real part (0) or imaginary part (1) in both its places."""
    return z.parts.shuffle([lane // 2 * 2 + part for lane in range(2 * z.type.lanes)])


def conjugated(z: Value) -> Value:
    return _with_imag_of(z, -z)


def times_i(z: Value) -> Value:
    crossed = _crossed(z).as_complex()
    return _with_imag_of(-crossed, crossed)


def plus_i_times(a: Value, b: Value, sign: int = 1) -> Value:
    """a + sign * i * b, in one shuffle and one multiply-add."""
    signs = a.code.table(a.type.part.scalar, [-sign, sign] * a.type.lanes)
    return _crossed(b).multiply_add(signs, a.parts).as_complex()


def _crossed(z: Value) -> Value:
    return z.parts.shuffle([lane ^ 1 for lane in range(2 * z.type.lanes)])


def _with_imag_of(z: Value, other: Value) -> Value:
    count = 2 * z.type.lanes
    lanes = [lane + lane % 2 * count for lane in range(count)]
    return z.parts.shuffle(lanes, other.parts).as_complex()
