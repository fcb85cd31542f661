"""Write `src/matmill/expr/coefficients.py`. Needs mpmath."""

import textwrap
from pathlib import Path

import mpmath as mp

mp.mp.dps = 60
HALF_LN2 = mp.log(2) / 2


def fit(function, low, high, terms, weight=lambda x: 1):
    """The polynomial with nearly the least weighted error, lowest power first (Lawson's method)."""
    count = 8 * terms
    xs = [low + (high - low) * (1 - mp.cospi((i + 0.5) / count)) / 2 for i in range(count)]
    rows = [[weight(x) * x**power for power in range(terms)] for x in xs]
    ys = [weight(x) * function(x) for x in xs]
    shares = [mp.mpf(1)] * count
    for _ in range(12):
        scale = mp.diag([mp.sqrt(share) for share in shares])
        solution, _ = mp.qr_solve(scale * mp.matrix(rows), scale * mp.matrix(ys))
        errors = [abs(error) for error in mp.matrix(rows) * solution - mp.matrix(ys)]
        shares = [share * error / max(errors) for share, error in zip(shares, errors, strict=True)]
    return tuple(map(float, solution))


def exp_rest(r):
    return (mp.expm1(r) - r) / r**2


def atanh_rest(z):
    return 2 * (mp.atanh(mp.sqrt(z)) / mp.sqrt(z) - 1) / z


def tail_exponent(a):
    return mp.log(2 * mp.ncdf(-a), 2) / a


def tail_weight(a):
    """GELU's absolute error, with a floor that keeps one digit of its far tail."""
    return a * max(a * mp.ncdf(-a), mp.mpf(1e-7))


def tail_pieces(per_unit, terms):
    """By power, each with an entry for each of 16 pieces."""

    def piece(n):
        low = -0.5 if n else 0
        return fit(lambda f: mp.ncdf(-(n + f) / per_unit), low, 0.5, terms)

    return tuple(zip(*map(piece, range(15)), [0.0] * terms, strict=True))


def tail_ratio(t):
    a = 4 * (1 + t) / (1 - t)
    return mp.ncdf(-a) * mp.exp(a * a / 2) * (a + 4)


def sine_rest(z):
    return (mp.sinc(mp.sqrt(z)) - 1) / z


def cosine_rest(z):
    return (mp.cos(mp.sqrt(z)) - 1) / z


def erf_rest(z):
    return mp.erf(mp.sqrt(z)) / mp.sqrt(z) - 1


def arctan_rest(z):
    return (mp.atan(mp.sqrt(z)) / mp.sqrt(z) - 1) / z


def pieces(number, count, bits):
    """A sum of positive numbers, all but the last of so many bits."""
    rest, parts = number, []
    for _ in range(count - 1):
        fraction, exponent = mp.frexp(rest)
        parts.append(mp.ldexp(mp.floor(mp.ldexp(fraction, bits)), exponent - bits))
        rest -= parts[-1]
    return tuple(map(float, [*parts, rest]))


def digits_of_two_over_pi(words):
    with mp.workprec(64 * words + 64):
        number = int(mp.ldexp(2 / mp.pi, 64 * words))
    return tuple(number >> 64 * word & (1 << 64) - 1 for word in range(words))


TABLES = {
    "EXP": (
        "exp(r) = 1 + r + r**2 p(r) for |r| <= log(2) / 2, by the type's bits.",
        {
            bits: fit(exp_rest, -HALF_LN2, HALF_LN2, n, lambda r: r * r)
            for bits, n in ((32, 5), (64, 10))
        },
    ),
    "SHORT_EXP2": (
        "As EXP2, with one term less, to 1e-7.",
        fit(lambda f: (2**f - 1) / f, -0.5, 0.5, 5, lambda f: abs(f) / 2**f),
    ),
    "EXP2": (
        "2**f = 1 + f p(f) for |f| <= 1 / 2, in float32.",
        fit(lambda f: (2**f - 1) / f, -0.5, 0.5, 6, lambda f: abs(f) / 2**f),
    ),
    "LOG": (
        "2 atanh(s) = 2 s + s**3 p(s**2) for |s| <= 0.172, by the type's bits.",
        {bits: fit(atanh_rest, 0, 0.02944, n, lambda z: z) for bits, n in ((32, 3), (64, 7))},
    ),
    "TAIL_EXPONENT": (
        "The normal distribution's tail beyond a is 2**(a p(a) - 1) for a <= 13, in float32.",
        fit(tail_exponent, 0, 13, 10, tail_weight),
    ),
    "TAIL_PIECES": (
        "That tail is p(f) where 2.5 a = n + f for a whole n, which picks each term. In float32.",
        tail_pieces(2.5, 6),
    ),
    "TAIL_RATIO": (
        "That tail is exp(-a**2 / 2) p((a - 4) / (a + 4)) / (a + 4), by the type's bits.",
        {
            bits: fit(tail_ratio, -1, mp.mpf(a - 4) / (a + 4), n, lambda t: 1 / tail_ratio(t))
            for bits, a, n in ((32, 14.5, 10), (64, 39, 23))
        },
    ),
    "ERF": (
        "erf(x) = x + x p(x**2) for |x| <= 1, by the type's bits.",
        {bits: fit(erf_rest, 0, 1, n) for bits, n in ((32, 7), (64, 12))},
    ),
    "ARCTAN": (
        "arctan(t) = t + t**3 p(t**2) for |t| <= tan(pi / 8), by the type's bits.",
        {bits: fit(arctan_rest, 0, 0.1716, n, lambda z: z) for bits, n in ((32, 4), (64, 11))},
    ),
    "QUARTER_PI": (
        "pi / 4 in two parts, the first short enough to be tripled exactly, by the type's bits.",
        {32: pieces(mp.pi / 4, 2, 21), 64: pieces(mp.pi / 4, 2, 50)},
    ),
    "INVERSE_LOG": (
        "1 / log(base) in two parts, the first of 26 bits, by the base.",
        {base: pieces(1 / mp.log(base), 2, 26) for base in (2, 10)},
    ),
    "SINE": (
        "sin(r) = r + r**3 p(r**2) for |r| <= pi / 4, by the type's bits.",
        {bits: fit(sine_rest, 0, 0.617, n, lambda z: z) for bits, n in ((32, 3), (64, 6))},
    ),
    "COSINE": (
        "cos(r) = 1 + r**2 p(r**2) for |r| <= pi / 4, by the type's bits.",
        {bits: fit(cosine_rest, 0, 0.617, n, lambda z: z) for bits, n in ((32, 4), (64, 7))},
    ),
    "HALF_PI": (
        "Parts of pi / 2, all but the last of 33 bits, as many as a type of so many bits needs.",
        {32: pieces(mp.pi / 2, 2, 33), 64: pieces(mp.pi / 2, 4, 33)},
    ),
    "TWO_OVER_PI": (
        "The first bits of 2 / pi in words of 64, the least significant first.",
        digits_of_two_over_pi(19),
    ),
}

lines = ['"""Polynomials, lowest power first. `tools/fit_polynomials.py` writes this file."""']
lines += ["", "# fmt: off"]
for name, (meaning, table) in TABLES.items():
    lines += [
        "",
        f"#: {meaning}",
        *textwrap.wrap(f"{name} = {table}", 96, subsequent_indent=" " * 4),
    ]
path = Path(__file__).parent.parent / "src/matmill/expr/coefficients.py"
path.write_text("\n".join(lines) + "\n")
