"""Kinds of fault that other engines have shipped: at odd sizes, packed and not, on every target."""

import mmap
import sys

import numpy as np
import pytest
from memory import hollow
from support import each_float, each_packing, needs_posix, packed

import matmill as mm

pytestmark = pytest.mark.usefixtures("float_target")
each_height = pytest.mark.parametrize("m", [1, 45])


@each_packing
@each_height
@each_float
def test_an_empty_sum_is_zero(m, dtype, packing):
    a, b = packed(np.ones((m, 0), dtype), np.ones((0, 67), dtype), packing)
    bias = np.arange(67).astype(dtype)
    assert (mm.matmul(a, b, out=np.full((m, 67), np.nan, dtype)) == 0).all()
    assert (mm.matmul(a, b, bias=bias) == bias).all()


@each_packing
@each_height
@each_float
def test_zeros_are_not_skipped(m, dtype, packing):
    a, b = packed(np.zeros((m, 1), dtype), np.full((1, 67), np.inf, dtype), packing)
    assert np.isnan(mm.matmul(a, b)).all()


@each_packing
@each_float
def test_an_infinity_stays_in_its_row_and_column(dtype, packing):
    a, b = np.ones((45, 3), dtype), np.ones((3, 67), dtype)
    a[7, 2] = b[2, 64] = np.inf
    expected = np.full((45, 67), 3.0)
    expected[7] = expected[:, 64] = np.inf
    np.testing.assert_array_equal(mm.matmul(*packed(a, b, packing)).astype(float), expected)


@each_packing
@each_height
@pytest.mark.parametrize("k", [3, 2501])
def test_old_output_is_not_read(m, k, packing):
    a, b = packed(np.ones((m, k), "f4"), np.ones((k, 67), "f4"), packing)
    assert (mm.matmul(a, b, out=np.full((m, 67), np.nan, "f4")) == k).all()


@pytest.mark.parametrize("n", [2, 301])
def test_out_may_be_an_input(n):
    values = np.arange(n * n, dtype="f4").reshape(n, n)
    flip = np.eye(n, dtype="f4")[::-1]
    for weights in (flip, mm.pack(flip)):
        w = values.copy()
        np.testing.assert_array_equal(mm.matmul(w, weights, out=w), values[:, ::-1])
    w = values.copy()
    np.testing.assert_array_equal(mm.matmul(flip, w, out=w), values[::-1])
    w = values.copy()
    np.testing.assert_array_equal(mm.matmul(flip, flip, out=w, bias=w), values + np.eye(n))
    w = values.copy()
    np.testing.assert_array_equal(mm.matmul(flip, flip, out=w, bias=w[0]), values[0] + np.eye(n))


@each_packing
@each_float
def test_reversed_and_gapped_out(dtype, packing):
    x, big = np.array([[4, 3], [2, 1]], dtype), np.full((4, 4), -1, dtype)
    mm.matmul(*packed(x, x, packing), out=big[::-2, ::-2])
    assert big.tolist() == [[-1] * 4, [-1, 7, -1, 10], [-1] * 4, [-1, 15, -1, 22]]


@needs_posix
@each_packing
def test_offsets_beyond_32_bits(packing):
    def far_apart():
        memory = mmap.mmap(
            -1, (8 << 30) + 4096, flags=mmap.MAP_PRIVATE | getattr(mmap, "MAP_NORESERVE", 0)
        )
        return np.ndarray((3, 3), "f4", memory, strides=(4 << 30, 4))

    x, out, values = far_apart(), far_apart(), np.arange(9.0).reshape(3, 3)
    x[...] = values
    np.testing.assert_array_equal(mm.matmul(*packed(x, x, packing), out=out), values @ values)
    np.testing.assert_array_equal(
        mm.matmul(*packed(x.T, x.T, packing), out=out.T), (values @ values).T
    )


@each_height
def test_no_stale_copy_of_a_plain_operand(m):
    x, w = np.ones((m, 301), "f2"), np.ones((301, 670), "f2")
    snapshot = mm.pack(w)
    assert (mm.matmul(x, w) == 301).all()
    w *= 2
    assert (mm.matmul(x, w) == 602).all()
    assert (mm.matmul(x, snapshot) == 301).all()
    x *= 2
    assert (mm.matmul(x, snapshot) == 602).all()


@each_packing
@each_height
@pytest.mark.parametrize(("dtype", "k"), [("bfloat16", 1024), ("float16", 4096)])
def test_half_types_have_a_wide_accumulator(m, dtype, k, packing):
    result = mm.matmul(*packed(np.ones((m, k), dtype), np.ones((k, 67), dtype), packing))
    assert result.dtype == dtype
    assert (result == k).all()


@pytest.mark.skipif(sys.platform != "linux", reason="needs memfd_create")
def test_a_result_of_over_2_to_the_31_elements(float_target):
    if float_target.name != "portable":
        pytest.skip("one target is enough for 4 GB")
    n = 46342
    column = (np.arange(n) % 61).astype("f2")
    out = hollow(2 * n * n, keep=1 << 31).view("f2").reshape(n, n)
    mm.matmul(column[:, None], column[None] % 31, out=out)
    for row in (1, 100, 23171, -100, -2, -1):
        np.testing.assert_array_equal(out[row], column[row] * (column % 31))
