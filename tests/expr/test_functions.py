"""Our vector functions against higher precision, on every target."""

import math
from typing import get_args

import numpy as np
import pytest
from scipy import special
from support import each_float, random_bits, strictly

import matmill as mm
from matmill.expr.functions import FUNCTIONS
from matmill.typing import Activation

pytestmark = pytest.mark.usefixtures("vector_target")


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def gelu(x):
    mpmath = pytest.importorskip("mpmath")
    if x.dtype == np.float64:
        return x * np.vectorize(math.erfc)(-x / math.sqrt(2)) / 2
    with mpmath.workdps(25):
        values = [mpmath.ncdf(v) for v in np.clip(x, -50, 50).astype(float)]
        return x * np.array([str(value) for value in values], np.longdouble)


def in_mpmath(name):
    def function(x):
        mpmath = pytest.importorskip("mpmath")
        if x.dtype == np.float64:
            return getattr(special, name)(x)
        with mpmath.workdps(25):
            exact = getattr(mpmath, name.replace("ndtr", "ncdf"))
            return np.array([str(exact(v)) for v in np.clip(x, -50, 50).astype(float)], x.dtype)

    return function


OF_NUMPY = """exp exp2 expm1 log log2 log10 log1p cbrt sin cos tan arcsin arccos arctan sinh cosh
tanh arcsinh arccosh arctanh""".split()
#: Where those that are not defined everywhere are.
DOMAINS = {"log1p": (-1, np.inf), "arccosh": (1, np.inf)}
DOMAINS |= dict.fromkeys(("log", "log2", "log10"), (0, np.inf))
DOMAINS |= dict.fromkeys(("arcsin", "arccos", "arctanh"), (-1, 1))
#: Ours, and the definition.
REFERENCES = {
    **{name: (getattr(np, name),) * 2 for name in OF_NUMPY},
    **{name: (getattr(special, name), in_mpmath(name)) for name in ("erf", "erfc", "ndtr")},
    "sigmoid": (mm.sigmoid, sigmoid),
    "silu": (mm.silu, lambda x: x * sigmoid(x)),
    "gelu": (mm.gelu, gelu),
    "gelu_tanh": (
        lambda x: mm.gelu(x, "tanh"),
        lambda x: x * sigmoid(np.sqrt(2 / np.arctan(x.dtype.type(1))) * (x + 0.044715 * x**3)),
    ),
}
each_function = pytest.mark.parametrize("name", REFERENCES)


def errors(name, dtype, count):
    """The arguments, and each result's error in units of the last place and as it is."""
    rng, info = np.random.default_rng(0), np.finfo(dtype)
    limit = 1.2 * math.log(info.max)
    anywhere = 2 ** rng.uniform(info.minexp - info.nmant, info.maxexp - 1, count)
    parts = [rng.uniform(-scale, scale, count) for scale in (1, 3, 15, limit)]
    x = np.concatenate([*parts, anywhere, -anywhere, 1 + parts[0] / 100]).astype(dtype)
    low, high = DOMAINS.get(name, (-np.inf, np.inf))
    x = x[(low < x) & (x < high)]
    ours, definition = REFERENCES[name]
    with np.errstate(all="ignore"):
        exact = definition(x.astype(np.float64 if dtype == "f4" else np.longdouble))
        result, rounded = strictly(lambda x: ours(x))(x), exact.astype(dtype)
        error = np.where(result == rounded, 0, np.abs(result - exact))
        return x, np.where(error == 0, 0, error / np.spacing(np.abs(rounded))), error


@each_function
@pytest.mark.parametrize(("dtype", "absolute", "count"), [("f4", 1e-7, 20000), ("f8", 2e-16, 300)])
def test_the_error_is_within_a_few_ulp(name, dtype, absolute, count):
    if dtype == "f8" and np.finfo(np.longdouble).nmant <= 52:
        pytest.skip("there is no wider type to compare with")
    x, ulps, error = errors(name, dtype, count)
    near_a_zero = (x < 0) & (name in get_args(Activation) and name != "tanh")
    limit = 6 if name in ("erfc", "ndtr") else 4
    assert ((ulps <= limit) | (near_a_zero & (error <= absolute))).all()


@each_float
@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("exp", [np.inf, 0, 1, 1, np.inf, 0]),
        ("log", [np.inf, np.nan, -np.inf, -np.inf, 15 * math.log(2), np.nan]),
        ("tanh", [1, -1, 0.0, -0.0, 1, -1]),
        ("sigmoid", [1, 0, 0.5, 0.5, 1, 0]),
        *((name, [np.inf, 0, 0, 0, 2**15, 0]) for name in ("silu", "gelu", "gelu_tanh")),
    ],
)
def test_special_arguments(name, expected, dtype):
    x = np.array([np.inf, -np.inf, 0.0, -0.0, 2**15, -(2**15), np.nan], dtype)
    result = strictly(lambda x: REFERENCES[name][0](x))(x)
    assert result.dtype == dtype
    np.testing.assert_array_equal(
        result.astype(float), np.array([*expected, np.nan], dtype).astype(float)
    )
    assert name != "tanh" or np.signbit(result[3])


OF_TWO = ("arctan2", "hypot", "logaddexp", "logaddexp2")
SPECIAL = [0.0, -0.0, 1, -1, 2, -2, 0.5, -0.5, 3, -3, 1e30, -1e30, np.inf, -np.inf, np.nan]


def assert_as_numpy(function, *arrays):
    with np.errstate(all="ignore"):
        result, expected = strictly(function)(*arrays), function(*arrays)
    error = 4 * np.finfo(expected.dtype).eps
    cancels = function in (np.logaddexp, np.logaddexp2)
    np.testing.assert_allclose(result, expected, error, error * cancels, strict=True)
    assert cancels or (np.signbit(result) == np.signbit(expected))[expected == 0].all()


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_special_arguments_as_in_numpy(dtype):
    x = np.array(SPECIAL, dtype)
    for function in (*(getattr(np, name) for name in OF_NUMPY), special.erf, special.expit):
        assert_as_numpy(function, x)
    for name in (*OF_TWO, "power", "remainder", "fmod", "floor_divide"):
        pairs = (each.copy() for each in np.broadcast_arrays(x[:, None], x))
        assert_as_numpy(getattr(np, name), *pairs)
    for exponent in (0, -1, -2, 3, 11, -0.5, 0.5, 1.5, np.nan):
        assert_as_numpy(lambda x, exponent=exponent: x**exponent, x[abs(x) != x[10]])


def errors_of_two(name, dtype, count):
    """In units of the last place. A `logaddexp` near zero has only an absolute accuracy."""
    rng = np.random.default_rng(0)
    x, y = (rng.standard_normal((2, count)) * rng.choice([0.01, 1, 50], (2, count))).astype(dtype)
    exact = getattr(np, name)(x.astype(np.longdouble), y)
    scale = np.maximum(abs(exact), name.startswith("log")).astype(dtype)
    return abs(strictly(getattr(np, name))(x, y) - exact) / np.spacing(scale)


@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize("name", OF_TWO)
def test_functions_of_two_are_within_4_ulp(name, dtype):
    if dtype == "f8" and np.finfo(np.longdouble).nmant <= 52:
        pytest.skip("there is no wider type to compare with")
    assert errors_of_two(name, dtype, 5000).max() <= 4


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_whole_results_are_exact(dtype):
    whole = np.arange(-120, 120, dtype=dtype)
    assert (strictly(np.log2)(2**whole) == whole).all()
    assert (strictly(np.exp2)(whole) == 2**whole).all()
    assert (strictly(np.cbrt)(whole**3) == whole).all()
    tens = np.array([10**n for n in range(19)], dtype)
    assert strictly(np.log10)(tens).tolist() == list(range(19))


@pytest.mark.parametrize("dtype", ["f2", "f4", "f8", "i1", "u2", "i4", "u4", "i8", "u8"])
def test_division_gives_numpys_bits(rng, dtype):
    x, y = random_bits(rng, (2, 4000), dtype)
    with np.errstate(all="ignore"):
        small = (rng.standard_normal((2, 4000)) * 50).astype(dtype)
        for a, b in ((x, y), (x, small[0]), small):
            for function in (np.floor_divide, np.remainder, np.fmod):
                np.testing.assert_array_equal(strictly(function)(a, b), function(a, b), strict=True)


def test_large_angles(rng):
    near_zeros = np.arange(1, 600_000, 7) * (np.pi / 2)
    x = np.concatenate([rng.uniform(-1e6, 1e6, 50_000), near_zeros]).astype("f4")
    for function in (np.sin, np.cos):
        exact = function(x.astype(float))
        assert (abs(strictly(function)(x) - exact) <= 4 * np.spacing(abs(exact).astype("f4"))).all()


def power_errors(dtype, count):
    """In units of the last place, for results of all sizes."""
    rng, limit = np.random.default_rng(0), math.log(np.finfo(dtype).max)
    x = np.exp(rng.uniform(-1, 1, count) * rng.choice([0.01, 1, limit], count)).astype(dtype)
    y = (rng.uniform(-0.95, 0.95, count) * rng.choice([1, limit], count) / np.log(x)).astype(dtype)
    exact = x.astype(np.longdouble) ** y
    return abs(strictly(np.power)(x, y) - exact) / np.spacing(exact.astype(dtype))


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_powers_are_within_4_ulp(dtype):
    if dtype == "f8" and np.finfo(np.longdouble).nmant <= 52:
        pytest.skip("there is no wider type to compare with")
    assert power_errors(dtype, 5000).max() <= 4


@pytest.mark.parametrize("dtype", ["i1", "u2", "i8"])
def test_powers_of_integers(dtype):
    x, y = np.arange(-5, 9).astype(dtype)[:, None], np.arange(70, dtype=dtype)
    np.testing.assert_array_equal(strictly(np.power)(x, y), x**y, strict=True)
    with pytest.raises(ValueError, match="negative integer powers"):
        strictly(np.power)(x, y.astype("i1") - 1)


def test_relu_keeps_nan_and_gelu_does_not_overflow():
    np.testing.assert_array_equal(mm.relu([np.nan, -1, np.inf]), [np.nan, 0, np.inf])
    np.testing.assert_array_equal(mm.leaky_relu([np.nan, -1, 2], 0.25), [np.nan, -0.25, 2])
    x, one = np.array([[np.inf], [12], [-13.24]], "f4"), mm.pack(np.ones((1, 67), "f4"))
    for name in ("gelu", "gelu_tanh"):
        expected = np.array([[np.inf], [12], [0]]).repeat(67, 1)
        np.testing.assert_allclose(mm.matmul(x, one, activation=name), expected, atol=1e-30)


@pytest.mark.parametrize("name", get_args(Activation))
@pytest.mark.parametrize("k", [0, 50])
def test_activations_of_matmul(rng, name, k):
    x, w, bias = (rng.standard_normal(shape, "f4") for shape in ((9, k), (k, 131), (131,)))
    definition = REFERENCES[name][1] if name != "relu" else lambda x: np.maximum(x, 0)
    expected = definition(x.astype(float) @ w + bias)
    np.testing.assert_allclose(mm.matmul(x, w, bias=bias, activation=name), expected, atol=2e-5)


UFUNCS = [name for name in FUNCTIONS if isinstance(getattr(np, name, None), np.ufunc)]
EXACT = [name for name in UFUNCS if name not in (*REFERENCES, *OF_TWO, "power")]


@pytest.mark.parametrize("dtype", ["f4", "f8", "i1", "u2", "i8", "?"])
def test_every_exact_ufunc_gives_numpys_values(dtype):
    numbers = [0, -0.0, 1, -1, 2.5, -3.5, 0.49, 7, 63, 127, -128, 9e6 + 0.5, 1e20, np.inf, np.nan]
    with np.errstate(all="ignore"):
        x = np.array(numbers).astype(dtype)
        for name in EXACT:
            ufunc = getattr(np, name)
            operands = (x[:, None], x)[-ufunc.nin :]
            try:
                expected = ufunc(*operands)
            except TypeError:
                continue
            has_kernel = x.dtype.kind.replace("u", "i") in FUNCTIONS[name].kinds
            result = mm.fuse(ufunc, strict=has_kernel)(*operands)
            np.testing.assert_array_equal(result, expected, err_msg=name, strict=True)
