"""`permute` and `copyto` on the CPU, against NumPy's bits."""

import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from memory import beside_protected_page
from support import (
    FLOATS,
    LAYOUTS,
    assert_same_bits,
    laid_out,
    needs_posix,
    only_elements_were_written,
    random_bits,
)

import matmill as mm
from matmill.layout.permutation import plan_permutation
from matmill.targets import host

ITEMS = ["u1", "f2", "f4", "M8[s]", "c16"]
CASES = [
    ((131, 259), (1, 0), "transposed"),
    ((1100, 5), (1, 0), "deinterleaved"),
    ((3, 41, 53), (1, 2, 0), "interleaved"),
    ((41, 53, 3), (1, 0, 2), "transposed"),
    ((139, 7, 3), (1, 0, 2), "transposed"),
    ((2048, 67), (1, 0), "transposed"),
    ((2, 24, 301), (0, 2, 1), "transposed"),
    ((64, 333), (1, 0), "transposed"),
    ((9, 7, 130), (1, 0, 2), "direct"),
    ((40001,), (0,), "direct"),
    ((3, 5, 4, 7, 6, 9), (5, 3, 0, 4, 2, 1), "transposed"),
    ((2,) * 14, (3, 9, 0, 5, 11, 1, 7, 10, 4, 2, 8, 6, 13, 12), "gathered"),
]


CACHES = {
    "in L2": host.Caches(l2=1 << 40),
    "in a quick L3": host.Caches(l2=0, l3=1 << 40, is_l3_quick=True),
    "in a slow L3": host.Caches(l2=0, l3=1 << 40),
    "in memory": host.Caches(l2=0, l3=0),
}


@pytest.fixture(params=CACHES)
def stores(request, monkeypatch, vector_target):
    monkeypatch.setattr(host, "caches", lambda: CACHES[request.param])


@needs_posix
@pytest.mark.parametrize("dtype", ITEMS)
@pytest.mark.parametrize("at_end", [True, False])
def test_each_kind_of_tile_between_protected_pages(stores, rng, dtype, at_end):
    for shape, axes, _ in CASES:
        x = beside_protected_page(random_bits(rng, shape, dtype), at_end)
        out = beside_protected_page(np.zeros(x.transpose(axes).shape, dtype), at_end)
        assert mm.permute(x, axes, out=out) is out
        assert_same_bits(out, x.transpose(axes))


@pytest.mark.parametrize(("shape", "axes", "fill"), CASES)
def test_the_cases_reach_each_kind_of_tile(shape, axes, fill):
    assert mm.explain(mm.permute, np.ones(shape, "u1"), axes).plans[0].kernel.fill == fill


@given(data=st.data())
def test_any_shapes_axes_strides_and_items(stores, data):
    rng = np.random.default_rng(0)
    shape = data.draw(
        st.lists(st.sampled_from([1, 2, 3, 4, 7, 16, 33, 70]), min_size=1, max_size=6)
    )
    while math.prod(shape) > 20000 or math.prod(2 * n + 1 for n in shape) > 500_000:
        shape.pop()
    shape[data.draw(st.integers(0, len(shape) - 1))] *= 1 + 1100 // math.prod(shape)
    axes, dtype = data.draw(st.permutations(range(len(shape)))), data.draw(st.sampled_from(ITEMS))
    layouts = st.just("C") | st.sampled_from(LAYOUTS[:-1])
    x = laid_out(random_bits(rng, shape, dtype), data.draw(layouts))
    out = laid_out(np.zeros(x.transpose(axes).shape, dtype), data.draw(layouts))
    with mm.num_threads(data.draw(st.integers(1, 3))):
        mm.permute(x, axes, out=out)
    assert_same_bits(out, x.transpose(axes))
    assert only_elements_were_written(out)


@pytest.mark.parametrize("source", [*FLOATS, "u1", "i1"], ids=str)
def test_conversions_are_those_of_astype(stores, rng, source):
    x = (rng.standard_normal((150, 301, 3), "f4") * 40).astype(source)
    for dtype, axes in zip(FLOATS, [(2, 0, 1), (1, 2, 0), (0, 1, 2), (1, 0, 2)], strict=True):
        assert_same_bits(mm.permute(x, axes, dtype=dtype), x.transpose(axes).astype(dtype))
    out = laid_out(np.zeros(x.shape, "f4"), "gapped")
    mm.copyto(out, x)
    assert_same_bits(out, x.astype("f4"))


@pytest.mark.parametrize("dtype", ["f4", "O", "S3", "U4", "?", ">i2", "u2,u2"])
@pytest.mark.parametrize("shape", [(), (0, 3), (3, 4), (60, 1, 70), (*[1] * 62, 40, 50)], ids=len)
def test_it_always_copies_and_keeps_the_rank(dtype, shape):
    x = np.arange(math.prod(shape)).reshape(shape).astype(dtype)
    for order in "CF":
        result = mm.permute(x, order=order)
        np.testing.assert_array_equal(result, x.T, strict=True)
        assert result.flags[order]
        assert not np.shares_memory(result, x)


def test_copyto_broadcasts_and_allows_overlap(rng):
    x, out = rng.standard_normal((90, 90)), np.zeros((7, 90, 90))
    for source in (x, x[0], x[:, :1], x.T[None, None], 2.5):
        mm.copyto(out, source)
        assert (out == source).all()
    expected = x.T.copy()
    np.testing.assert_array_equal(mm.permute(x, out=x), expected)


def test_the_planner_merges_axes():
    x = np.ones((2, 1, 3, 50, 60), "f4")
    assert "tiled transpose of shape (2, 3000, 3)" in str(
        mm.explain(mm.permute, x, (1, 0, 3, 4, 2))
    )
    assert "linear copy of shape (18000,)" in str(mm.explain(mm.copyto, x[::-1].T, (x * 2)[::-1].T))
    assert plan_permutation((9, 9), (72, 8), (36, 4), (4, 4)).kind == "strided copy"


X = np.ones((40, 50))


@pytest.mark.parametrize(
    ("error", "message", "call"),
    [
        (ValueError, "each of 2 axes once", lambda: mm.permute(X, (0, 0))),
        (np.exceptions.AxisError, "axis 2", lambda: mm.permute(X, (0, 2))),
        (ValueError, "out has shape", lambda: mm.permute(X, out=X * 2)),
        (ValueError, "order is 'K'", lambda: mm.permute(X, order="K")),
        (TypeError, "dtype is float32", lambda: mm.permute(X, out=X.T * 2, dtype="f4")),
        (TypeError, "of another kind", lambda: mm.copyto(X.astype(int), X)),
        (ValueError, "does not broadcast", lambda: mm.copyto(X * 2, X.T)),
        (ValueError, "dst is read-only", lambda: mm.copyto(np.broadcast_to(1.0, X.shape), X)),
    ],
)
def test_errors_name_their_cause(error, message, call):
    with pytest.raises(error, match=message):
        call()


def test_a_high_rank_view_with_gaps_is_not_taken_to_overlap_itself():
    shape = (3, 2, 2, 3, 3, 2, 2, 2, 2, 2, 2)
    strides = (32, 192, 9697, 1616, -38820, -400, 19410, -16, -800, 96, 4848)
    out = np.ndarray(shape, "c16", np.zeros(200_000, "u1"), 80_000, strides)
    x = np.arange(out.size).reshape(shape).astype("c16")
    mm.copyto(out, x)
    np.testing.assert_array_equal(out, x)


@pytest.mark.parametrize("size", [2, 40])
@pytest.mark.parametrize(
    ("value", "dtype"),
    [(22.5, str), (22.5, bytes), (22.5, "V"), ("2020-03-04", "M8"), (b"long", str), (1, "(2,)f4")],
)
def test_a_type_without_a_size_gets_that_of_astype(value, dtype, size):
    x = np.full((size, 2), value)
    np.testing.assert_array_equal(mm.permute(x, dtype=dtype), x.T.astype(dtype), strict=True)


@pytest.mark.parametrize("run", [24, 50, 96, 128])
@pytest.mark.parametrize("step", [0, -1, 2])
def test_long_runs_as_items_fit_the_scratch(run, step, rng):
    """In a copy that is larger than the caches, a run of up to 512 bytes is one item."""
    rows = max(host.caches().l3, 1 << 22) // (8 * run)
    x = rng.random((rows, 4, run), np.float32)
    view = x[:, ::step][:, :2] if step else np.broadcast_to(x[:, :1], (rows, 2, run))
    mm.copyto(out := np.empty(view.shape, np.float32), view)
    assert np.array_equal(out, view)
