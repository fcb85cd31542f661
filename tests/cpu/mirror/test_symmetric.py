"""A matrix times its own transpose."""

import numpy as np
import pytest
from support import (
    LAYOUTS,
    assert_alike,
    assert_product,
    assert_same_bits,
    laid_out,
    only_elements_were_written,
    random,
    strictly,
)

import matmill as mm
from matmill.cpu import report


def is_halved(*call, **options):
    return "one triangle" in str(mm.explain(*call, **options))


@pytest.mark.parametrize("dtype", ["f2", "bfloat16", "f4", "f8", "c8", "c16"])
@pytest.mark.parametrize("shape", [(9, 5), (5, 70), (70, 67), (40, 610), (9000, 33)], ids=str)
@pytest.mark.parametrize("order", "CF")
def test_the_result_is_exactly_symmetric(float_target, rng, dtype, shape, order):
    a = random(rng, shape, dtype).copy(order)
    result = mm.matmul(a.T, a)
    assert_product(result, a.T, a)
    assert_same_bits(result, result.T)
    assert is_halved(mm.matmul, a.T, a) == (min(shape) > 32)


@pytest.mark.parametrize("dtype", ["i1", "u1", "i2", "i8"])
def test_integers(integer_target, rng, dtype):
    a = random(rng, (2, 150, 80), dtype)
    result, wide = mm.matmul(a, a.mT, dtype=np.promote_types(dtype, "i4")), a.astype("i8")
    assert_same_bits(result, (wide @ wide.mT).astype(result.dtype))
    assert is_halved(mm.matmul, a, a.mT)


@pytest.mark.parametrize("dtype", ["c8", "c16"])
@pytest.mark.parametrize("shape", [(6, 7), (90, 70)], ids=str)
@pytest.mark.parametrize("function", [lambda a: a.conj().T @ a, lambda a: a @ a.conj().T])
def test_hermitian(vector_target, rng, dtype, shape, function):
    a = random(rng, shape, dtype)
    result = strictly(function)(a)
    assert_alike(result, function(a), 1e-4)
    np.testing.assert_array_equal(result, result.conj().T)
    assert is_halved(strictly(function), a) == (min(shape) > 32)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dtype", ["f4", "c16"])
def test_out(rng, layout, dtype):
    a = laid_out(random(rng, (75, 50), dtype), layout)
    out = laid_out(np.zeros((75, 75), dtype), layout)
    assert is_halved(mm.matmul, a, a.T, out)
    assert_product(mm.matmul(a, a.T, out), a, a.T)
    assert only_elements_were_written(out)
    square = random(rng, (60, 60), dtype)
    given = square.copy()
    assert_product(mm.matmul(square.T, square, out=square), given.T, given)


@pytest.mark.parametrize("shape", [(300, 900), (30000, 70)], ids=str)
def test_threads_change_no_bit(rng, shape):
    a = random(rng, shape, "f4")
    with mm.num_threads(1):
        alone = mm.matmul(a.T, a)
    for threads in (2, 7):
        with mm.num_threads(threads):
            assert_same_bits(mm.matmul(a.T, a), alone)


@pytest.mark.parametrize(
    "function",
    [
        lambda a, b: mm.matmul(a.T, b),
        lambda a, b: mm.einsum("ki,kj->ij", a, b),
        lambda a, b: mm.tensordot(a, b, (0, 0)),
        mm.fuse(lambda a, b: a.T @ b / 2 + a[0]),
    ],
)
def test_another_matrix_of_the_same_layout_is_not_taken_for_it(rng, function):
    a, b = random(rng, (2, 60, 50), "f8")
    for x, y in ((a, a), (a, b), (b, b[:]), (b, a)):
        assert_alike(function(x, y), getattr(function, "__wrapped__", function)(x.copy(), y))


def test_what_only_looks_symmetric(rng):
    a, bias = random(rng, (50, 50), "f8"), random(rng, (50,), "f8")
    for x, y in ((a, a), (a.T[:-1], a[:, 1:]), (a.T, a[:, :40]), (a.T, a.view("i8"))):
        assert_product(mm.matmul(x, y), x, y)
    assert_product(mm.matmul(a.T, a, bias=bias), a.T, a, bias)


@pytest.mark.parametrize(
    ("dtype", "stored"), [("c8", "?"), ("c8", "c16"), ("f4", "i1"), ("f4", "c8")]
)
def test_a_store_of_another_type(rng, dtype, stored):
    def function(a, out):
        out[...] = a.conj().T @ a
        return out

    a = rng.integers(-1, 2, (40, 50)).astype(dtype) * (1 if dtype == "f4" else 1j ** np.arange(50))
    a = a.round().astype(dtype)
    result, expected = (f(a, np.zeros((50, 50), stored)) for f in (strictly(function), function))
    np.testing.assert_array_equal(result, expected)


def test_a_search_among_its_own_rows_stores_no_scores(rng):
    def neighbours(x):
        return mm.topk(x @ x.T * 2, 3)

    x = random(rng, (500, 200), "f8")
    assert_alike(strictly(neighbours)(x), neighbours(x))
    assert "the best 3" in report.summary(mm.explain(strictly(neighbours), x).plans[0])


def test_a_short_sum_stays_with_the_work_that_follows(rng):
    x, kernel = random(rng, (100, 40), "f8"), strictly(lambda x: np.exp(x @ x.T / 40))
    assert_same_bits(kernel(x), kernel(x).T)
    assert len(mm.explain(kernel, x).plans) == 1


def test_a_covariance_under_fuse(rng):
    def covariance(x):
        centred = x - x.mean(0)
        return centred.T @ centred / (len(x) - 1) + x[0]

    x = random(rng, (200, 90), "f8")
    assert_alike(strictly(covariance)(x), np.cov(x.T) + x[0], 1e-12)
    assert is_halved(strictly(covariance), x)


@pytest.mark.parametrize("shape", [(200, 90), (4096, 33), (40, 1024), (1024, 1024)], ids=str)
@pytest.mark.parametrize("dtype", ["f2", "f8", "c8"])
def test_einsum_hides_no_symmetry_behind_a_copy(vector_target, shape, dtype):
    x = np.zeros(shape, dtype)
    assert is_halved(mm.einsum, "ki,kj->ij", x, x)
    assert is_halved(mm.einsum, "ik,jk->ji", x, x)
    assert is_halved(strictly(lambda x: np.einsum("ki,kj->ij", x.conj(), x)), x)
