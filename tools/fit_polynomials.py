"""Write `src/matmill/expr/coefficients.py`. Needs mpmath."""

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


def tail_ratio(t):
    a = 4 * (1 + t) / (1 - t)
    return mp.ncdf(-a) * mp.exp(a * a / 2) * (a + 4)


TABLES = {
    "EXP": (
        "exp(r) = 1 + r + r**2 p(r) for |r| <= log(2) / 2, by the type's bits.",
        {
            bits: fit(exp_rest, -HALF_LN2, HALF_LN2, n, lambda r: r * r)
            for bits, n in ((32, 5), (64, 10))
        },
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
    "TAIL_RATIO": (
        "That tail is exp(-a**2 / 2) p((a - 4) / (a + 4)) / (a + 4) for a <= 39, in float64.",
        fit(tail_ratio, -1, mp.mpf(35) / 43, 23, lambda t: 1 / tail_ratio(t)),
    ),
}

lines = ['"""Polynomials, lowest power first. `tools/fit_polynomials.py` writes this file."""']
for name, (meaning, table) in TABLES.items():
    lines += ["", f"#: {meaning}", f"{name} = {table}"]
path = Path(__file__).parent.parent / "src/matmill/expr/coefficients.py"
path.write_text("\n".join(lines) + "\n")
