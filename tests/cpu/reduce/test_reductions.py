"""NumPy's reductions under `fuse`, against NumPy in a wider type."""

import itertools
import warnings

import numpy as np
import pytest
from support import LAYOUTS, assert_alike, assert_same_bits, each_float, laid_out, random, strictly

import matmill as mm

pytestmark = pytest.mark.usefixtures("vector_target")

TOTALS = ["sum", "mean", "var", "std", "max", "min", "any", "all"]
PLACES = ["argmax", "argmin"]


def check(function, *arrays, tolerance=1e-5):
    with warnings.catch_warnings(action="ignore"):
        expected = function(*arrays)
    assert_alike(strictly(function)(*arrays), expected, tolerance)


def jobs(function, *arrays):
    return len(mm.explain(strictly(function), *arrays).steps)


@pytest.mark.parametrize("name", TOTALS + PLACES)
def test_every_choice_of_axes(rng, name):
    x = rng.standard_normal((3, 37, 70), "f4")
    several = [] if name in PLACES else [(), *itertools.combinations(range(3), 2), (2, 0, 1)]
    for axis, keepdims in itertools.product([None, 0, 1, -1, *several], [False, True]):
        check(
            lambda x, axis=axis, keepdims=keepdims: [
                getattr(np, name)(x, axis, keepdims=keepdims),
                getattr(np.maximum(x, 0), name)(axis, keepdims=keepdims),
            ],
            x,
            tolerance=1e-4,
        )


@pytest.mark.parametrize("dtype", ["?", "i1", "u1", "i4", "u4", "i8", "u8", "f2", "f8"])
def test_types_are_numpys(rng, dtype):
    x = rng.random((9, 21)) < 0.9 if dtype == "?" else random(rng, (9, 21), dtype)
    for name, axis in itertools.product(TOTALS + PLACES, [0, 1]):
        check(lambda x, name=name, axis=axis: getattr(x, name)(axis), x)


def test_the_other_arguments(rng):
    x, small = rng.standard_normal((6, 50), "f4"), random(rng, (6, 50), "i1")
    check(lambda x: [x.sum(1, np.float64), x.mean(0, dtype="f8"), x.var(1, ddof=1)], x)
    check(lambda x: [x.sum(1, np.int8), x.sum(dtype="f4"), x.std(0, dtype="f4")], small)
    check(lambda x: [np.add.reduce(x), np.maximum.reduce(x, 1), np.logical_or.reduce(x > 2)], x)
    check(lambda x: [np.linalg.norm(x), np.linalg.norm(x, 2, 1), np.linalg.vector_norm(x)], x)
    check(lambda x, out: (x.sum(1, out=out), out), x, np.zeros(6, "f4"))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_layout(rng, layout):
    x = laid_out(rng.standard_normal((5, 19, 41), "f4"), layout)
    check(lambda x: [x.sum(0), x.max(1), x.var(2), x.argmin(1), x.argmax(), x.min()], x)


@pytest.mark.parametrize("length", [*range(1, 20), 31, 33, 64, 65, 257, 2049, 32769, 70001])
def test_any_length(rng, length):
    x = rng.integers(-9, 9, (19, length)).astype("f4")
    check(lambda x: [x.sum(1), x.max(1), x.argmin(1), x - x.min(1, keepdims=True)], x)
    check(lambda x: [x.sum(0), x.max(0), x.argmin(0)], x.T.copy())


@pytest.mark.parametrize("shape", [(1, 1 << 22), (3, 30000), (1 << 20, 3), (50000, 40)])
def test_long_sums_are_accurate(shape):
    x, axis = np.full(shape, 0.1, "f4"), int(np.argmax(shape))
    sums = strictly(lambda x: x.sum(axis))(x)
    np.testing.assert_allclose(sums, x.sum(axis, "f8"), rtol=1e-6)


@each_float
@pytest.mark.parametrize("sign", [1, -1])
def test_nan_spreads_and_is_found_first(rng, dtype, sign):
    x = random(rng, (40, 70), dtype)
    x[3, [5, 60]] = x[38, 69] = np.copysign(np.nan, sign)
    x[7], x[8, :-1], x[9, 1] = -np.inf, np.inf, np.inf
    for axis in (0, 1, None):
        results = strictly(lambda x, axis=axis: [x.max(axis), x.min(axis)])(x)
        wide = x.astype(float)
        np.testing.assert_array_equal(np.array(results, float), [wide.max(axis), wide.min(axis)])
        places = strictly(lambda x, axis=axis: [x.argmax(axis), x.argmin(axis)])(x)
        np.testing.assert_array_equal(places, [wide.argmax(axis), wide.argmin(axis)])


@pytest.mark.parametrize("dtype", ["f4", "f8", "i8", "u1"])
@pytest.mark.parametrize("length", [3, 16, 70])
def test_the_first_of_equal_values_is_found(rng, dtype, length):
    x = rng.integers(0, 3, (37, length)).astype(dtype)
    x[::2] = -x[::2]  # Zeros of either sign are equal too.
    x[5], x[6] = (-np.inf, np.inf) if x.dtype.kind == "f" else (np.iinfo(dtype).min, 0)
    check(lambda x: x.argmax(1), x)
    check(lambda x: x.argmin(1), x)


@pytest.mark.parametrize("name", TOTALS + PLACES)
def test_empty_axes(name):
    x = np.ones((0, 3), "f4")
    check(lambda x: getattr(x, name)(1), x)
    if name in ("max", "min", *PLACES):
        with pytest.raises(ValueError, match=r"zero-size|empty sequence"):
            strictly(lambda x: getattr(x, name)(0))(x)
    else:
        check(lambda x: getattr(x, name)(0), x)


def test_a_wrong_axis_is_numpys_error():
    with pytest.raises(np.exceptions.AxisError):
        strictly(lambda x: x.sum(2))(np.ones((2, 2)))


def layer_norm(x, gain, bias):
    mean, variance = x.mean(-1, keepdims=True), x.var(-1, keepdims=True)
    return (x - mean) / np.sqrt(variance + 1e-5) * gain + bias


def softmax(x):
    powers = np.exp(x - x.max(-1, keepdims=True))
    return powers / powers.sum(-1, keepdims=True)


@pytest.mark.parametrize("shape", [(1, 7), (50, 33), (3, 11, 384), (5, 8200)])
def test_a_norm_or_a_softmax_is_one_job(rng, shape):
    x, gain, bias = (rng.standard_normal(s, "f4") for s in (shape, shape[-1], shape[-1]))
    for function, arrays in ((layer_norm, (x, gain, bias)), (softmax, (x,))):
        check(function, *arrays)
        assert jobs(function, *arrays) == 1


@pytest.mark.parametrize("rows", [3, 700])
@pytest.mark.parametrize("format", ["f32", "bf16", "int8", "q4_0"])
def test_reductions_after_a_product(rng, rows, format):
    x, w = rng.standard_normal((rows, 64), "f4"), mm.pack(random(rng, (64, 100), "f4") / 8, format)
    gain, y = rng.standard_normal(100, "f4"), x @ w
    for after in (
        softmax,
        lambda y: layer_norm(y, gain, gain),
        lambda y: [np.abs(y).sum(0), y.max(1), y.argmax(0), y.argmin(), y],
    ):
        assert_alike(strictly(lambda x, w, after=after: after(x @ w))(x, w), after(y), 1e-4)
    assert jobs(lambda x, w: softmax(x @ w), x, w) == (1 if rows == 700 else 2)


def test_the_largest_over_itself_is_exactly_one(rng):
    x = rng.random((300, 50), "f4")
    assert (strictly(lambda x: x / x.max(1, keepdims=True))(x).max(1) == 1).all()


@pytest.mark.parametrize("scale", [1e-42, 1e-35, 1e36])
def test_dividing_by_an_extreme_sum(rng, scale):
    check(lambda x: x / x.sum(1, keepdims=True), (rng.random((5, 50)) * scale).astype("f4"))


def test_in_place(rng):
    def normalize(x):
        x -= x.mean(1, keepdims=True)
        x /= x.std(1, keepdims=True)
        x[:, 0] = x.max(1)

    x = rng.standard_normal((70, 45), "f4")
    expected = x.copy()
    normalize(expected), strictly(normalize)(x)
    assert_alike(x, expected)


@pytest.mark.parametrize("shape", [(900, 300), (3, 200_000), (200_000, 3)])
def test_threads_change_no_bit(rng, shape):
    x, results = rng.standard_normal(shape, "f4"), []
    for threads in (1, 2, 5):
        with mm.num_threads(threads):
            results.append(strictly(lambda x: [x.sum(0), x.var(1), x.mean()])(x))
    for one, *others in zip(*results, strict=True):
        for other in others:
            assert_same_bits(one, other)


@pytest.mark.parametrize("index", [None, (..., None), (None, None), ..., ()], ids=str)
def test_a_total_with_new_axes_is_a_new_array(index):
    def spread(x):
        total = x.sum()
        changed = total[index]
        changed += 1
        return total, changed

    x = np.arange(5, dtype="f4")
    for result, expected in zip(strictly(spread)(x), spread(x), strict=True):
        assert type(result) is type(expected)
        np.testing.assert_array_equal(result, expected, strict=True)


@pytest.mark.parametrize(
    ("name", "arguments"), [(name, ()) for name in TOTALS + PLACES] + [("clip", (0, 2))]
)
def test_a_total_has_the_methods_of_a_scalar(name, arguments):
    def method_of_total(x):
        return getattr(x.sum(), name)(*arguments)

    x = np.arange(5, dtype="f4") / 3
    result, expected = strictly(method_of_total)(x), method_of_total(x)
    assert type(result) is type(expected)
    assert result == pytest.approx(expected)
