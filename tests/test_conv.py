"""`conv` against PyTorch's in float64."""

import pickle
import tracemalloc

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from memory import beside_protected_page
from support import LAYOUTS, laid_out, needs_posix, random

import matmill as mm

torch = pytest.importorskip("torch")


def reference(x, w, bias=None, **options):
    tensors = (
        None if a is None else torch.from_numpy(a.astype(float, order="C")) for a in (x, w, bias)
    )
    return (torch.conv1d if w.ndim == 3 else torch.conv2d)(*tensors, **options).numpy()


@settings(max_examples=50)
@given(data=st.data())
def test_any_geometry(vector_target, monkeypatch, data):
    rng = np.random.default_rng(0)
    rank, groups = data.draw(st.integers(1, 2)), data.draw(st.sampled_from([1, 3]))
    channels, outputs = (data.draw(st.sampled_from([1, 3, 21])) for _ in range(2))

    def per_axis(low, high):
        return data.draw(st.tuples(*[st.integers(low, high)] * rank))

    size, kernel = per_axis(1, 17), per_axis(1, 3)
    options = {"stride": per_axis(1, 3), "padding": per_axis(0, 4), "dilation": per_axis(1, 2)}
    axes = zip(size, kernel, options["padding"], options["dilation"], strict=True)
    assume(all(n + 2 * p > (taps - 1) * d for n, taps, p, d in axes))
    x = random(rng, (3, groups * channels, *size), "f4")
    w, bias = (
        random(rng, (groups * outputs, channels, *kernel), "f4"),
        random(rng, groups * outputs, "f4"),
    )
    last = data.draw(st.booleans())
    given = laid_out(np.moveaxis(x, 1, -1) if last else x, data.draw(st.sampled_from(LAYOUTS)))
    result = mm.conv(
        given, w, bias, groups=groups, channels_last=last, activation="relu", **options
    )
    expected = np.maximum(reference(x, w, bias, groups=groups, **options), 0)
    assert result.flags.c_contiguous
    np.testing.assert_allclose(np.moveaxis(result, -1, 1) if last else result, expected, atol=5e-5)


@needs_posix
@pytest.mark.parametrize(
    ("format", "dtype", "error"),
    [("f16", "f4", 1e-6), (None, "bfloat16", 4e-3), ("int8", "f4", 2e-2)],
)
@pytest.mark.parametrize(
    ("channels", "outputs", "groups"), [(3, 70, 1), (150, 40, 1), (9, 2, 2), (1, 20, 20)]
)
def test_packed_weights(target, rng, format, dtype, error, channels, outputs, groups):
    x = random(rng, (2, groups * channels, 19, 18), dtype)
    w = mm.pack_conv(random(rng, (outputs, channels, 3, 3), dtype), format, groups=groups)
    for padding, last in [("same", False), ("valid", True)]:
        given = beside_protected_page(np.moveaxis(x, 1, -1).copy() if last else x)
        result = mm.conv(given, pickle.loads(pickle.dumps(w)), padding=padding, channels_last=last)
        expected = reference(x, w.unpack(), padding=padding, groups=groups)
        assert result.dtype == dtype
        result = (np.moveaxis(result, -1, 1) if last else result).astype(float)
        assert np.linalg.norm(result - expected) <= error * np.linalg.norm(expected)


def test_one_image_no_images_and_integers(rng):
    x, w = rng.integers(-9, 9, (4, 30), "i4"), rng.integers(-9, 9, (5, 4, 4), "i4")
    expected = reference(np.pad(x, [(0, 0), (1, 2)]), w).astype("i4")
    np.testing.assert_array_equal(mm.conv(x, w, padding="same"), expected, strict=True)
    assert mm.conv(x[None][:0], w).shape == (0, 5, 27)


def test_the_result_has_the_type_of_the_same_product():
    x, w = np.ones((2, 3), "i1"), np.ones((4, 2, 1), "i1")
    assert mm.conv(x, w).dtype == np.int8
    assert mm.conv(x, mm.pack_conv(w)).dtype == np.int32
    assert mm.conv(x, mm.pack_conv(w, "f32")).dtype == np.float32


def test_extra_memory_grows_with_neither_batch_nor_kernel():
    for images, taps in [(1, 3), (24, 3), (1, 11)]:
        x, w = (
            np.ones((images, 32, 200, 200), "f4"),
            mm.pack_conv(np.ones((2, 32, taps, taps), "f4")),
        )
        mm.conv(x[:1], w, padding=1)
        tracemalloc.start()
        result = mm.conv(x, w, padding=1)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert peak - result.nbytes < 2.2e6


X, W = np.ones((1, 4, 5, 5)), np.ones((6, 4, 3, 3))


@pytest.mark.parametrize(
    ("message", "call"),
    [
        ("x has 4 channels, but w is for 8", lambda: mm.conv(X, W, groups=2)),
        ("must divide", lambda: mm.conv(X, W, groups=4)),
        ("was packed with 1", lambda: mm.conv(X, mm.pack_conv(W), groups=2)),
        ("does not suit", lambda: mm.conv(X[0, 0], W)),
        ("w has shape", lambda: mm.conv(X, W[0, 0])),
        ("bias has shape", lambda: mm.conv(X, W, np.ones(4))),
        ("conv: activation is 'swish'", lambda: mm.conv(X, W, activation="swish")),
        ("stride is 0", lambda: mm.conv(X, W, stride=0)),
        ("'same' at stride 1", lambda: mm.conv(X, W, stride=2, padding="same")),
        ("more than the padded input", lambda: mm.conv(X, W, dilation=3)),
        ("format is 'q4_0'", lambda: mm.pack_conv(W, "q4_0")),
    ],
)
def test_errors_name_their_cause(message, call):
    with pytest.raises(ValueError, match=message):
        call()
