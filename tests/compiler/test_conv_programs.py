"""Convolutions and pooling under `fuse`, against the undecorated functions."""

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view
from support import random

import matmill as mm


def steps_of(function, *arguments):
    """The plans of a strict call, which gives what the undecorated one does."""
    fused = mm.fuse(function, strict=True)
    results, expected = fused(*arguments), function(*arguments)
    pairs = zip(results, expected, strict=True) if type(results) is tuple else [(results, expected)]
    for result, wanted in pairs:
        error = 10 * np.finfo(wanted.dtype).eps if wanted.dtype.kind == "f" else 0
        scale = np.nanmax(abs(wanted.astype(float)))
        np.testing.assert_allclose(result, wanted, atol=error * scale, rtol=0, strict=True)
        assert result.flags.c_contiguous == wanted.flags.c_contiguous
    return mm.explain(fused, *arguments).plans


@pytest.fixture
def x(rng):
    return random(rng, (2, 16, 12, 10), "f4")


@pytest.fixture
def w(rng):
    return mm.pack_conv(random(rng, (16, 16, 3, 3), "f4") / 8)


def windows(x, size=2, stride=2):
    return sliding_window_view(x, (size, size), axis=(2, 3))[:, :, ::stride, ::stride]


@pytest.mark.parametrize("algorithm", ["direct", "winograd"])
def test_norm_residual_and_activation_are_one_job(x, w, rng, algorithm):
    def block(x, w, scale, shift):
        return mm.gelu(mm.conv(x, w, padding=1) * scale + shift + x)

    w = mm.pack_conv(w.unpack(), algorithm=algorithm)
    assert len(steps_of(block, x, w, *random(rng, (2, 16, 1, 1), "f4"))) == 1


def test_channels_stay_last_between_layers(x, w):
    def network(x, w):
        y = np.pad(mm.conv(x, w, activation="relu"), [(0, 0), (0, 0), (1, 1), (1, 1)])
        y = windows(y).max(axis=(4, 5))
        z = mm.conv(y, w, padding=1) + y
        return mm.conv(np.concatenate([z[:, 8:], y[:, :8]], 1)[..., ::-1], w, padding=1)

    first, *later = (plan for plan in steps_of(network, x, w) if hasattr(plan, "form"))
    assert first.window
    assert [plan.problem.x.strides[-1] for plan in later] == [4, 4]


@pytest.mark.parametrize(
    "between",
    [
        lambda y: y.reshape(2, 16, 10, 12),
        lambda y: y.reshape(2, 12, 16, 10).swapaxes(1, 2),
        lambda y: y.reshape(2, 4, 4, 12, 10).swapaxes(1, 2).reshape(2, 16, 12, 10),
        lambda y: y.reshape(-1)[7:1927].reshape(1, 16, 12, 10),
        lambda y: y[::-1, ::-1, 1::2].mT,
        lambda y: y[1],
        lambda y: y * mm.sigmoid(y.mean(axis=(2, 3), keepdims=True)),
        lambda y: mm.softmax(y, axis=1),
        lambda y: y @ y[0, 0].T,
        lambda y: y[:, np.arange(16) // 2],
        lambda y: y.astype("f2").astype("f4") > 0,
        lambda y: np.stack([y[0], y[1] * 2, y[0] + y[1]]),
    ],
)
def test_any_view_between_layers(x, w, between):
    def network(x, w):
        y = mm.conv(x, w, padding=1)
        return mm.conv(between(y) * np.float32(1), w), mm.conv(y, w)

    steps_of(network, x, w)


def test_a_store_between_layers(x, w):
    def network(x, w, kept):
        y = mm.conv(x, w, padding=1)
        y[:, :3, 2] = 0
        kept[...] = y
        y += 1
        return mm.conv(y, w), kept * 1

    steps_of(network, x, w, np.empty_like(x))


def test_a_result_may_overwrite_its_input(x, w):
    @mm.fuse(strict=True)
    def step(x, w):
        x += mm.conv(x, w, padding=1)

    expected = x + mm.conv(x, w, padding=1)
    step(x, w)
    np.testing.assert_array_equal(x, expected)


@pytest.mark.parametrize("dtype", ["f4", "f2", "i1"])
@pytest.mark.parametrize("name", ["max", "min", "sum", "mean"])
@pytest.mark.parametrize(("size", "stride"), [(2, 2), (3, 1), (3, 2), (7, 3), (20, 1)])
def test_pooling(rng, dtype, name, size, stride):
    x = rng.integers(-100, 100, (2, 5, 21, 39)).astype(dtype)
    if dtype == "f4":
        x[0, 0, 3, 4] = np.nan
    reduce = getattr(np, name)
    plans = steps_of(lambda x: reduce(windows(x, size, stride), axis=(-2, -1)), x)
    assert len(plans) == 1 or size > 3


@pytest.mark.parametrize("reduce", [np.any, np.all, np.var, np.linalg.vector_norm, np.sum])
def test_other_reductions_over_windows(x, reduce):
    steps_of(
        lambda x: reduce(windows(x > 1, 3) if reduce is np.sum else windows(x), axis=(4, 5)),
        x.round(),
    )


def test_pooling_by_a_reshape(x):
    assert len(steps_of(lambda x: x.reshape(2, 16, 6, 2, 5, 2).max(axis=(3, 5)), x)) == 1


def test_windows_are_views_with_numpys_errors(x):
    view = mm.fuse(lambda x: sliding_window_view(x, 3, axis=-1), strict=True)(x)
    assert np.shares_memory(view, x)
    assert not view.flags.writeable
    np.testing.assert_array_equal(view, sliding_window_view(x, 3, axis=-1))
    with pytest.raises(ValueError, match="larger than input"):
        mm.fuse(lambda x: sliding_window_view(x, 11, axis=-1))(x)


def test_a_store_through_windows_that_overlap():
    def add_one(x):
        windows = sliding_window_view(x * 1, 3, writeable=True)
        windows += np.arange(3.0)
        return windows * 1

    np.testing.assert_array_equal(mm.fuse(add_one)(np.zeros(40)), add_one(np.zeros(40)))
