"""Float products against float64, on every target."""

import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import mutually_broadcastable_shapes
from memory import beside_protected_page
from support import (
    FLOATS,
    LAYOUTS,
    PACKINGS,
    assert_product,
    assert_same_bits,
    each_float,
    each_packing,
    laid_out,
    needs_posix,
    only_elements_were_written,
    packed,
    random,
)

import matmill as mm
from matmill.program import cache
from matmill.targets import host

pytestmark = pytest.mark.usefixtures("float_target")


@each_float
@pytest.mark.parametrize("packing", ["neither", "rhs"])
def test_every_edge_around_the_tile(float_target, rng, dtype, packing):
    width = float_target.vector_bytes // max(dtype.itemsize, 4) * float_target.panel_vectors
    shapes = [
        *((m, 33, width + 3) for m in range(1, 20)),
        *((13, 7, n) for n in range(1, 2 * width + 2)),
        *((5, k, n) for k in range(1, 70) for n in (2, width)),
    ]
    for m, k, n in shapes:
        a, b = random(rng, (m, k), dtype), random(rng, (k, n), dtype)
        out = laid_out(np.zeros((m, n), dtype), "unaligned")
        assert_product(mm.matmul(*packed(a, b, packing), out=out), a, b)
        assert only_elements_were_written(out)


@each_float
@pytest.mark.parametrize("layout", LAYOUTS)
def test_stores_leave_the_gaps_alone(rng, dtype, layout):
    for (m, k, n), packing in itertools.product([(37, 20, 71), (37, 80, 2)], PACKINGS[:3]):
        a, b, bias = (random(rng, shape, dtype) for shape in ((m, k), (k, n), (n,)))
        out = laid_out(np.zeros((m, n), dtype), layout)
        assert mm.matmul(*packed(a, b, packing), out, bias=bias) is out
        assert_product(out, a, b, bias)
        assert only_elements_were_written(out)


@given(data=st.data())
def test_any_shapes_types_and_strides(data):
    rng = np.random.default_rng(0)
    shapes = data.draw(
        mutually_broadcastable_shapes(signature=np.matmul.signature, max_dims=2, max_side=3)
    )
    m, k, n = (data.draw(st.sampled_from([1, 2, 5, 19, 50, 131])) for _ in range(3))
    a_shape, b_shape = shapes.input_shapes
    a_shape = (k,) if len(a_shape) == 1 else (*a_shape[:-2], m, k)
    b_shape = (k,) if len(b_shape) == 1 else (*b_shape[:-2], k, n)

    def draw(shape):
        values = random(rng, shape, data.draw(st.sampled_from(FLOATS)))
        return laid_out(values, data.draw(st.sampled_from(LAYOUTS)))

    a, b = draw(a_shape), draw(b_shape)
    out = draw(np.matmul(np.zeros(a_shape), np.zeros(b_shape)).shape)
    bias = draw(tuple(data.draw(st.sampled_from([1, length])) for length in out.shape))
    mm.matmul(*packed(a, b, data.draw(st.sampled_from(PACKINGS))), out=out, bias=bias)
    assert_product(out, a, b, bias)
    assert only_elements_were_written(out)


@each_packing
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(
    "shape",
    [
        (300, 1100, 600),
        (7, 700, 4500),
        (1, 1500, 700),
        (3000, 9, 30),
        (16, 20001, 16),
        (300, 9000, 3),
        (1, 70000, 1),
    ],
    ids=str,
)
def test_many_blocks_chunks_and_segments(rng, shape, dtype, packing):
    m, k, n = shape
    a, b, bias = (random(rng, shape, dtype) for shape in ((m, k), (k, n), (m, n)))
    with mm.num_threads(3):
        assert_product(mm.matmul(*packed(a, b, packing), bias=bias), a, b, bias)


@pytest.mark.parametrize("is_l3_quick", [False, True])
@pytest.mark.parametrize(("l1", "l2"), [(4 << 10, 16 << 10), (128 << 10, 16 << 20)])
def test_other_caches(rng, monkeypatch, l1, l2, is_l3_quick):
    monkeypatch.setattr(host, "caches", lambda: host.Caches(l1, l2, is_l3_quick=is_l3_quick))
    a, b = random(rng, (2, 700, 300), "f4").mT, random(rng, (700, 600), "f2")
    assert_product(mm.matmul(a, b), a, b)
    assert_product(mm.matmul(a[0, :4], mm.pack(b)), a[0, :4], b)


@pytest.mark.parametrize("format", ["f32", "int8", "q4_0"])
@pytest.mark.parametrize("k", [300, 9000])
def test_few_rows_have_the_same_bits_with_any_l3(rng, monkeypatch, format, k):
    x, w = random(rng, (40, k), "f4"), mm.pack(random(rng, (k, 333), "f4"), format)
    everything = x @ w
    zen_3 = host.Caches(is_l3_quick=True)
    zen_5 = zen_3._replace(l2=1 << 20)
    machines = host.Caches(), zen_3, zen_5, zen_5._replace(l3=64 << 10)
    for caches, rows in itertools.product(machines, (1, 2, 5)):
        monkeypatch.setattr(host, "caches", lambda caches=caches: caches)
        cache.entries.clear()
        assert_same_bits(x[:rows] @ w, everything[:rows])


@needs_posix
@each_float
@pytest.mark.parametrize("n", [2, 3, 7])
def test_few_columns_that_lie_without_gaps(rng, dtype, n):
    a, b = random(rng, (3, 1001), dtype), beside_protected_page(random(rng, (1001, n), dtype), True)
    assert_product(mm.matmul(a, b), a, b)
    # These have the same strides, but more columns.
    windows = np.lib.stride_tricks.sliding_window_view(b.ravel(), 2 * n)[::n]
    assert_product(mm.matmul(a[:, 1:], windows), a[:, 1:], windows)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("k", [9, 2100])
def test_halves_are_the_float32_result_rounded_once(rng, dtype, k):
    a, w = random(rng, (13, k), dtype), mm.pack(random(rng, (k, 70), dtype))
    a[0], a[1, 0], bias = 60_000, np.nan, random(rng, (70,), "f4")
    with np.errstate(over="ignore"):
        expected = mm.matmul(a, w, bias=bias, dtype="f4").astype(dtype)
    result = mm.matmul(a, w, bias=bias, dtype=dtype)
    assert np.array_equal(result.astype("f4"), expected.astype("f4"), equal_nan=True)


@pytest.mark.parametrize(
    "shape", [(1000, 4, 4, 4), (333, 3, 5, 2), (77, 1, 40, 1), (50, 9, 9, 9)], ids=str
)
def test_stacks_of_tiny_matrices(rng, shape):
    count, m, k, n = shape
    a, b, bias = (
        random(rng, shape, "f4") for shape in ((2, count, m, k), (count, k, n), (count, 1, n))
    )
    assert_product(mm.matmul(a, b, bias=bias), a, b, bias)
    assert_product(mm.matmul(a, mm.pack(b)), a, b)


@each_float
def test_operands_with_zero_strides(rng, dtype):
    column, row = (rng.integers(-9, 9, shape).astype(dtype) for shape in ((45, 1), (1, 45)))
    for a, b in itertools.product([column, row], repeat=2):
        a, b = np.broadcast_to(a, (45, 45)), np.broadcast_to(b, (45, 45))
        assert_product(mm.matmul(a, b), a, b)


@needs_posix
@each_float
@pytest.mark.parametrize("at_end", [True, False])
def test_nothing_outside_the_operands_is_touched(rng, dtype, at_end):
    shapes = [(126, 126, 1), (1, 33, 35), (5, 17, 67), (45, 19, 21)]
    for (m, k, n), order, packing in itertools.product(shapes, "CF", PACKINGS[:2]):
        a, b, bias, out = (
            beside_protected_page(random(rng, shape, dtype).copy(order), at_end)
            for shape in ((m, k), (k, n), (n,), (m, n))
        )
        buffer = beside_protected_page(np.zeros(mm.packed_nbytes(b.shape, dtype), np.uint8), at_end)
        mm.matmul(a, mm.pack(b, out=buffer) if packing == "rhs" else b, out, bias=bias)
        assert_product(out, a, b, bias)


@pytest.mark.parametrize("dtype", FLOATS[:2], ids=str)
def test_every_half_value_converts_exactly(dtype):
    values = np.arange(1 << 16, dtype=np.uint16).view(dtype).reshape(-1, 1)
    with np.errstate(invalid="ignore"):
        wide = values.astype(np.float32)
    one = np.ones((1, 1), np.float32)
    np.testing.assert_array_equal(mm.matmul(values, one), wide)
    # Each value, each tie between neighbours, and what lies just beside each tie.
    finite = np.sort(wide[np.isfinite(wide)]).astype(np.float64)
    ties = ((finite[1:] + finite[:-1]) / 2).astype(np.float32)
    inputs = np.concatenate(
        [
            wide.ravel(),
            ties,
            np.nextafter(ties, np.inf),
            np.nextafter(ties, -np.inf),
            [65520, 1e30, 3.4e38],
        ],
        dtype="f4",
    )
    with np.errstate(over="ignore", invalid="ignore"):
        expected = inputs.astype(dtype).astype(np.float32)
    result = mm.matmul(inputs[:, None], one, dtype=dtype)
    np.testing.assert_array_equal(result.astype(np.float32).ravel(), expected)


@pytest.mark.parametrize(("dtype", "ulp"), [("float16", 2.0**-10), ("bfloat16", 2.0**-7)])
def test_float64_sums_are_rounded_once(dtype, ulp):
    just_above_a_tie = np.array([[1 + ulp / 2 + 2.0**-40]])
    assert float(mm.matmul(just_above_a_tie, np.ones((1, 1)), dtype=dtype)[0, 0]) == 1 + ulp


@each_float
@pytest.mark.parametrize("side", ["rhs", "lhs"])
@pytest.mark.parametrize("shape", [(1101, 150), (9001, 20), (9001, 2)], ids=str)
def test_a_row_has_the_same_bits_in_any_company(rng, shape, side, dtype):
    x, w = random(rng, (290, shape[0]), dtype), mm.pack(random(rng, shape, dtype))
    bias = random(rng, shape[1], dtype)

    def product(rows, layout, threads):
        out = laid_out(np.zeros((len(rows), shape[1]), np.result_type(dtype, np.float32)), layout)
        with mm.num_threads(threads):
            if side == "rhs":
                return mm.matmul(laid_out(rows, layout), w, out, bias=bias)
            return mm.matmul(w.T, laid_out(rows, layout).T, out.T, bias=bias[:, None]).T

    everything = product(x, "C", 1)
    for start, stop, layout, threads in [
        (0, 290, "F", 3),
        (5, 6, "C", 2),
        (3, 5, "gapped", 1),
        (9, 50, "C", 4),
    ]:
        assert_same_bits(product(x[start:stop], layout, threads), everything[start:stop])


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_a_column_by_a_long_row(rng, dtype):
    a, b = (rng.integers(-3, 4, shape).astype(dtype) for shape in ((2, 1, 300, 1), (3, 1, 300)))
    expected = (a.astype(int) @ b.astype(int)).astype(dtype)  # With no negative zero.
    assert_same_bits(mm.matmul(a, b), expected)
    assert_same_bits(mm.matmul(a, b, out=np.empty((2, *expected.shape), dtype))[1], expected)
    assert_same_bits(mm.fuse(lambda a, b: (a @ b).max(-1))(a, b), expected.max(-1))

    square = expected[0, 0].copy()
    expected = square[:, :1] * square[:1]
    assert np.array_equal(mm.matmul(square[:, :1], square[:1], out=square), expected)
