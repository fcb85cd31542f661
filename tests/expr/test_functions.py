"""Our vector functions against higher precision, on every target."""

import math
from typing import get_args

import numpy as np
import pytest
from support import each_float, strictly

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


#: Ours, and the definition.
REFERENCES = {
    "exp": (np.exp, np.exp),
    "log": (np.log, np.log),
    "log1p": (np.log1p, np.log1p),
    "sin": (np.sin, np.sin),
    "cos": (np.cos, np.cos),
    "tanh": (np.tanh, np.tanh),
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
    x = x[x > {"log": 0, "log1p": -1}.get(name, -np.inf)]
    ours, definition = REFERENCES[name]
    with np.errstate(all="ignore"):
        exact = definition(x.astype(np.float64 if dtype == "f4" else np.longdouble))
        result, rounded = strictly(lambda x: ours(x))(x), exact.astype(dtype)
        error = np.where(result == rounded, 0, np.abs(result - exact))
        return x, np.where(error == 0, 0, error / np.spacing(np.abs(rounded))), error


@each_function
@pytest.mark.parametrize(("dtype", "absolute", "count"), [("f4", 1e-7, 20000), ("f8", 2e-16, 300)])
def test_the_error_is_within_4_ulp(name, dtype, absolute, count):
    if dtype == "f8" and np.finfo(np.longdouble).nmant <= 52:
        pytest.skip("there is no wider type to compare with")
    x, ulps, error = errors(name, dtype, count)
    near_a_zero = (x < 0) & (name in get_args(Activation) and name != "tanh")
    assert ((ulps <= 4) | (near_a_zero & (error <= absolute))).all()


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


SPECIAL = [0.0, -0.0, 1, -1, 2, -2, 0.5, -0.5, 3, -3, 1e30, -1e30, np.inf, -np.inf, np.nan]


def assert_as_numpy(function, *arrays):
    with np.errstate(all="ignore"):
        result, expected = strictly(function)(*arrays), function(*arrays)
    np.testing.assert_allclose(result, expected, 4 * np.finfo(expected.dtype).eps, strict=True)
    assert (np.signbit(result) == np.signbit(expected))[expected == 0].all()


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_special_arguments_as_in_numpy(dtype):
    x = np.array(SPECIAL, dtype)
    for function in (np.sin, np.cos, np.log1p):
        assert_as_numpy(function, x)
    assert_as_numpy(np.power, *(each.copy() for each in np.broadcast_arrays(x[:, None], x)))
    for exponent in (0, -1, -2, 3, 11, -0.5, 0.5, 1.5, np.nan):
        assert_as_numpy(lambda x, exponent=exponent: x**exponent, x[abs(x) != x[10]])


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
EXACT = [name for name in UFUNCS if name not in (*REFERENCES, "power")]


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
