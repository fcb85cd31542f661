"""Cumulative totals and selections against NumPy's, on every target."""

import numpy as np
import pytest
from support import assert_same_bits, laid_out, random, random_bits, strictly

pytestmark = pytest.mark.usefixtures("vector_target")


@pytest.mark.parametrize("dtype", ["f2", "f4", "f8", "c8", "i1"])
@pytest.mark.parametrize("layout", ["C", "gapped F", "swapped"])
def test_sums_have_numpys_bits(rng, dtype, layout):
    def sums(x):
        return [np.cumsum(x, axis) for axis in range(3)]

    fused = strictly(sums)
    for shape in ((3, 21, 1100), (1, 9001, 3), (2, 0, 3)):
        x = laid_out(random(rng, shape, dtype), layout)
        for pair in zip(fused(x), sums(x), strict=True):
            assert_same_bits(*pair)


def test_a_nan_stays_in_a_running_extreme():
    x = np.array([[1, 3, np.nan, 9], [-0.0, -np.inf, 2, 1]])
    for function in (np.maximum, np.minimum):
        result = strictly(lambda x, f=function: f.accumulate(x, 1))(x)
        np.testing.assert_array_equal(result, function.accumulate(x, 1))


@pytest.mark.parametrize("dtype", ["u1", "f4", "i8", "c16"])
def test_selection(rng, dtype):
    fused = strictly(lambda x, mask: (x[mask], np.flatnonzero(mask)))
    for length, share in ((0, 1), (5, 1), (64, 0.5), (1000, 0), (1001, 0.01), (1003, 0.9)):
        x, mask = random_bits(rng, (length,), dtype), rng.random(length) < share
        for pair in zip(fused(x, mask), (x[mask], np.flatnonzero(mask)), strict=True):
            assert_same_bits(*pair)
