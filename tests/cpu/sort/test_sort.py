"""Sorting and searching against NumPy's, on every target."""

import numpy as np
import pytest
from support import random_bits, strictly

pytestmark = [pytest.mark.usefixtures("vector_target"), pytest.mark.filterwarnings("ignore")]


def both(x):
    return np.sort(x), np.argsort(x, kind="stable")


def check(fused, x):
    for result, expected in zip(fused(x), both(x), strict=True):
        np.testing.assert_array_equal(result, expected, strict=True)


@pytest.mark.parametrize("dtype", ["f4", "i8"])
def test_every_size_of_network_and_of_merge(rng, dtype):
    fused = strictly(both)
    for shape in [(3, 1), (5, 2), (4, 7), (3, 33), (2, 129), (2, 8193), (3, 20_001), (70_000,)]:
        check(fused, random_bits(rng, shape, dtype))
        check(fused, rng.integers(0, 3, shape).astype(dtype))


@pytest.mark.parametrize("dtype", ["?", "i1", "u2", "f2", "u4", "u8", ">f8"])
def test_every_type_with_its_extremes(rng, dtype):
    x = random_bits(rng, (300,), dtype.replace("?", "u1")).astype(dtype)
    if x.dtype.kind == "f":
        x[:12] = [np.nan, -np.nan, np.inf, -np.inf, 0.0, -0.0] * 2
    elif x.dtype.kind != "b":
        x[:4] = [np.iinfo(dtype).max, np.iinfo(dtype).min] * 2
    check(strictly(both), x)


def test_the_largest_key_is_not_taken_for_padding():
    check(strictly(both), np.full(9001, np.iinfo(np.int64).max))


@pytest.mark.parametrize("dtype", ["f4", "f8", "u1"])
def test_searching(rng, dtype):
    def search(entries, x):
        return np.searchsorted(entries, x), np.searchsorted(entries, x, "right")

    x, fused = rng.integers(0, 99, 1003).astype(dtype), strictly(search)
    x[:2] = (np.nan, -0.0) if dtype != "u1" else 255
    for count in (0, 1, 2, 50, 1003):
        np.testing.assert_array_equal(fused(np.sort(x[:count]), x), search(np.sort(x[:count]), x))


def test_keys_that_differ_only_in_their_last_bits(rng):
    near = rng.integers(0, 3000, (2, 9000))
    check(strictly(both), 1 + near * np.finfo(float).eps)
    check(strictly(both), near + (near % 3 << 62))
