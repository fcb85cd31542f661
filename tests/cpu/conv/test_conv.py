"""`conv` against its definition in float64."""

import pickle
import tracemalloc
import zlib

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from matrix_unit import emulate_matrix_unit
from memory import beside_protected_page
from support import LAYOUTS, draws, laid_out, needs_posix, random

import matmill as mm
from matmill.compiler.jobs import fused
from matmill.compiler.ops import convolution
from matmill.cpu.conv.plan import ConvolutionPlan
from matmill.jit.types import bf16, f32
from matmill.program import cache
from matmill.targets import selection


def reference(x, w, bias=None, *, stride=1, padding=0, dilation=1, groups=1):
    """By the definition: for each tap, a product over the channels with a shifted view of x."""
    (outputs, _, *kernel), rank = w.shape, w.ndim - 2
    if x.ndim < w.ndim:
        options = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups}
        return reference(x[None], w, bias, **options)[0]
    stride, dilation = np.broadcast_to(stride, rank), np.broadcast_to(dilation, rank)
    spread = (np.array(kernel) - 1) * dilation
    if isinstance(padding, str):
        total = spread * (padding == "same")
        widths = zip(total // 2, total - total // 2, strict=True)
    else:
        widths = [(amount, amount) for amount in np.broadcast_to(padding, rank)]
    x = np.pad(x.astype(float), [(0, 0), (0, 0), *widths])
    x = x.reshape(len(x), groups, -1, *x.shape[2:])
    w = w.astype(float).reshape(groups, outputs // groups, *w.shape[1:])
    room, result = x.shape[3:] - spread, 0.0
    with np.errstate(all="ignore"):
        for tap in np.ndindex(*kernel):
            shifted = x[..., *map(slice, tap * dilation, tap * dilation + room, stride)]
            result = result + np.einsum("ngc...,goc->ngo...", shifted, w[..., *tap])
    result = result.reshape(len(x), outputs, *result.shape[3:])
    return result if bias is None else result + bias.reshape(-1, *[1] * rank)


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize(
    "options",
    [{"padding": "same", "dilation": (1, 3)}, {"stride": (2, 3), "padding": (4, 1), "groups": 2}],
)
def test_the_reference_is_pytorchs(rng, options):
    torch = pytest.importorskip("torch")
    shapes = (2, 6, 9, 11), (4, 6 // options.get("groups", 1), 2, 4), 4
    arrays = [rng.standard_normal(shape) for shape in shapes]
    expected = torch.conv2d(*map(torch.from_numpy, arrays), **options)
    np.testing.assert_allclose(reference(*arrays, **options), expected)


def conv_in_order(x, w, bias=None, *, last, place=np.ascontiguousarray, **options):
    """For an x and a result with their channels first, whichever order `conv` is given."""
    given = place(np.moveaxis(x, 1, -1) if last else x)
    result = mm.conv(given, w, bias, channels_last=last, **options)
    assert result.flags.c_contiguous
    return np.moveaxis(result, -1, 1) if last else result


@pytest.fixture
def any_plan(monkeypatch):
    """A function that makes the planner pick by lot, among the plans of a form if there are any."""

    def forget():
        fused.plan_group.cache_clear()
        cache.entries.clear()

    def draw(seed, form=None):
        def lot(plan, threads):
            facts = seed, plan.form, plan.blocks, plan.block_columns, plan.tile
            return 1e6 * (1 + (plan.form != form)) + zlib.crc32(repr(facts).encode()) % 1000

        monkeypatch.setattr(ConvolutionPlan, "duration", lot)
        forget()

    yield draw
    forget()


@settings(max_examples=draws(60))
@given(data=st.data())
def test_any_geometry_by_any_plan(vector_target, any_plan, data):
    rng = np.random.default_rng(0)
    any_plan(data.draw(st.integers(0, 99)))
    rank, groups = data.draw(st.integers(1, 3)), data.draw(st.sampled_from([1, 3, 19]))
    channels, outputs = (data.draw(st.sampled_from([1, 1, 3, 21])) for _ in range(2))

    def per_axis(low, high):
        return data.draw(st.tuples(*[st.integers(low, high)] * rank))

    size, kernel = per_axis(1, 40 // rank), per_axis(1, 3)
    options = {"stride": per_axis(1, 4), "padding": per_axis(0, 7), "dilation": per_axis(1, 6)}
    axes = zip(size, kernel, options["padding"], options["dilation"], strict=True)
    assume(all(n + 2 * p > (taps - 1) * d for n, taps, p, d in axes))
    x = random(rng, (3, groups * channels, *size), "f4")
    w = random(rng, (groups * outputs, channels, *kernel), "f4")
    bias, layout = random(rng, groups * outputs, "f4"), data.draw(st.sampled_from(LAYOUTS))
    result = conv_in_order(
        x,
        mm.pack_conv(w, groups=groups) if data.draw(st.booleans()) else w,
        bias,
        last=data.draw(st.booleans()),
        place=lambda x: laid_out(x, layout),
        groups=groups,
        activation="relu",
        **options,
    )
    expected = np.maximum(reference(x, w, bias, groups=groups, **options), 0)
    np.testing.assert_allclose(result, expected, atol=1e-4)


@needs_posix
@pytest.mark.parametrize("last", [False, True])
@pytest.mark.parametrize(
    ("form", "x_shape", "w_shape", "options"),
    [
        ("patches", (2, 3, 30, 31), (70, 3, 7, 7), {"stride": 2, "padding": 3}),
        ("patches", (1, 16, 700), (20, 16, 3), {"dilation": 256, "padding": 256}),
        ("patches", (1, 2, 300), (17, 2, 150), {"padding": 40}),
        ("depthwise", (2, 75, 13, 12), (75, 1, 3, 3), {"padding": 1, "groups": 75}),
        ("depthwise", (1, 20, 19, 19), (20, 1, 13, 13), {"padding": 6, "groups": 20}),
        ("planes", (2, 20, 19, 23), (20, 1, 5, 5), {"padding": 2, "stride": 2, "groups": 20}),
        ("planes", (2, 12, 9, 40), (15, 4, 3, 3), {"padding": 9, "dilation": 9, "groups": 3}),
        ("planes", (2, 10, 30, 31), (6, 5, 1, 1), {"groups": 2}),
        ("rows", (2, 20, 19, 23), (20, 1, 3, 3), {"padding": 1, "stride": 2, "groups": 20}),
        ("rows", (1, 5, 40, 70), (5, 1, 7, 7), {"padding": 3, "groups": 5}),
        ("rows", (2, 3, 30, 5), (9, 1, 2, 4), {"padding": 9, "stride": (3, 2), "groups": 3}),
        ("planes", (1, 1, 4000), (1, 1, 2500), {"padding": 7}),
        ("planes", (2, 3, 30, 31), (70, 3, 7, 7), {"stride": 2, "padding": 3}),
    ],
)
def test_each_form(vector_target, any_plan, rng, form, x_shape, w_shape, options, last):
    if form == "rows" and (last or not vector_target.isa.masks_loads(32)):
        pytest.skip("it is for channels first, and needs masked loads")
    x, w = random(rng, x_shape, "f4"), random(rng, w_shape, "f4")
    expected = reference(x, w, **options)
    for seed in range(2):
        any_plan(seed, form)
        assert mm.explain(mm.conv, x, w, **options).plans[-1].form == form
        result = conv_in_order(x, w, last=last, place=beside_protected_page, **options)
        np.testing.assert_allclose(result, expected, atol=2e-6 * abs(expected).max())


@pytest.mark.parametrize(
    ("x_shape", "w_shape", "groups", "padding", "dtype"),
    [
        ((2, 32, 13, 18), (70, 32, 3, 3), 1, 1, "f4"),
        ((3, 42, 7, 7), (18, 21, 3, 3), 2, (0, 3), "f4"),
        ((1, 3, 3, 3), (5, 3, 3, 3), 1, 0, "f4"),
        ((2, 16, 101), (24, 16, 3), 1, 1, "f4"),
        ((1, 16, 9, 10), (24, 16, 3, 1), 1, 1, "f8"),
        ((1, 16, 3, 9, 10), (24, 16, 1, 3, 3), 1, (0, 1, 1), "f8"),
    ],
)
def test_winograd(vector_target, any_plan, rng, x_shape, w_shape, groups, padding, dtype):
    x, w = random(rng, x_shape, dtype), random(rng, w_shape, dtype)
    packed = pickle.loads(pickle.dumps(mm.pack_conv(w, groups=groups, algorithm="winograd")))
    expected = reference(x, w, padding=padding, groups=groups)
    for seed in range(4):
        any_plan(seed)
        assert "Winograd" in str(mm.explain(mm.conv, x, packed, padding=padding))
        result = conv_in_order(x, packed, last=seed % 2, padding=padding)
        error = 50 * np.finfo(dtype).eps
        np.testing.assert_allclose(result, expected, atol=error * abs(expected).max())


@pytest.mark.parametrize("algorithm", ["direct", "winograd"])
@pytest.mark.parametrize("value", [np.nan, np.inf, 3e38])
def test_a_wild_value_reaches_only_its_own_patches(rng, algorithm, value):
    x, w = random(rng, (2, 16, 20, 21), "f4"), random(rng, (24, 16, 3, 3), "f4") / 8
    x[0, 3, 7, 9] = x[1, 0, 0, 20] = value
    result = mm.conv(x, mm.pack_conv(w, algorithm=algorithm), padding=1)
    expected = reference(x, w, padding=1)
    reached = ~(abs(expected) < 1e20)
    assert reached.sum() == 24 * (9 + 4)
    if np.isfinite(value):
        assert np.isfinite(result).all()
    else:
        np.testing.assert_allclose(result, expected, atol=1e-4)


def test_winograd_is_taken_only_when_asked_for_and_where_it_applies(rng):
    x, w = random(rng, (1, 32, 24, 24), "f4"), random(rng, (32, 32, 3, 3), "f4")

    def form(weight, **options):
        return mm.explain(mm.conv, x, weight, **options).plans[-1].form

    assert form(w) == form(mm.pack_conv(w)) != "winograd"
    assert form(mm.pack_conv(w, algorithm="auto")) == "winograd"
    packed = mm.pack_conv(w, algorithm="winograd")
    np.testing.assert_array_equal(packed.unpack(), w)
    for options in ({"stride": 2}, {"dilation": 2}):
        np.testing.assert_array_equal(mm.conv(x, packed, **options), mm.conv(x, w, **options))


@pytest.mark.parametrize("algorithm", ["direct", "auto"])
def test_threads_change_no_bit(rng, algorithm):
    x = random(rng, (2, 48, 30, 30), "f4")
    w = mm.pack_conv(random(rng, (80, 48, 3, 3), "f4"), algorithm=algorithm)
    results = []
    for threads in (1, 2, 16):
        with mm.num_threads(threads):
            results.append(mm.conv(x, w, padding=1))
    np.testing.assert_array_equal(results[1:], results[:1] * 2)


@pytest.mark.parametrize(
    ("w_shape", "groups"),
    [((20, 150, 3, 3), 1), ((3, 40, 1, 1), 1), ((2, 1, 9, 11), 1), ((16, 1, 5, 5), 16)],
)
def test_direct_bits_depend_on_no_plan_batch_or_order(
    vector_target, any_plan, rng, w_shape, groups
):
    x = random(rng, (3, groups * w_shape[1], 12, 14), "f4")
    w = mm.pack_conv(random(rng, w_shape, "f4"), groups=groups)
    padding = w_shape[-1] // 2
    expected = mm.conv(x, w, padding=padding)[1]
    for seed, form in enumerate(["patches", "planes", "rows", "depthwise"]):
        any_plan(seed, form)
        result = conv_in_order(x[1:2], w, last=form == "depthwise", padding=padding)
        np.testing.assert_array_equal(result[0], expected)


@pytest.mark.parametrize("format", [None, "int8"])
@pytest.mark.parametrize(("channels", "kernel"), [(50, (2, 2)), (2, (9, 11))])
def test_long_patches_are_summed_in_parts(monkeypatch, rng, format, channels, kernel):
    monkeypatch.setattr(convolution, "LONGEST_PATCH", 60)
    x = random(rng, (2, 2 * channels, 15, 14), "f4")
    w = mm.pack_conv(random(rng, (6, channels, *kernel), "f4"), format, groups=2)
    options = {"padding": (2, 5), "stride": (2, 1), "groups": 2}
    assert str(mm.explain(mm.conv, x, w, **options)).count("convolve") >= 4
    expected = reference(x, w.unpack(), **options)
    np.testing.assert_allclose(mm.conv(x, w, **options), expected, atol=1e-4)


def test_a_filter_of_many_taps(rng):
    x, w = random(rng, (1, 1, 100_050), "f4"), random(rng, (1, 1, 100_000), "f4")
    expected = np.correlate(x.ravel().astype(float), w.ravel())
    np.testing.assert_allclose(mm.conv(x, w).ravel(), expected, atol=2e-3)


def test_int8_scales_each_pixel_by_itself(integer_target, rng):
    x = random(rng, (1, 32, 6, 20), "f4") * np.float32([1] * 10 + [1e6] * 10)
    x[0, 0, 0, 19] = np.nan
    w = mm.pack_conv(random(rng, (16, 32, 3, 3), "f4"), "int8")
    result, expected = mm.conv(x, w), reference(x, w.unpack())
    is_scaled = "pixel by pixel" in str(mm.explain(mm.conv, x, w))
    assert is_scaled == (integer_target.name != "neon-i8mm")  # No form reads its panels.
    np.testing.assert_array_equal(np.isnan(result), np.isnan(expected))
    small = np.s_[..., :8]
    assert np.linalg.norm((result - expected)[small]) < 1e-2 * np.linalg.norm(expected[small])


@pytest.mark.parametrize(
    ("x_type", "w_type"),
    [
        ("i1", "i1"),
        ("u1", "i1"),
        ("i2", "i2"),
        ("i8", "i1"),
        ("f8", "f4"),
        ("f2", "f2"),
        ("u1", "f4"),
    ],
)
@pytest.mark.parametrize(("channels", "outputs", "groups"), [(16, 40, 1), (3, 20, 1), (1, 9, 9)])
def test_types(integer_target, rng, x_type, w_type, channels, outputs, groups):
    x = rng.integers(-3 * (x_type[0] != "u"), 4, (2, groups * channels, 7, 9)).astype(x_type)
    w = rng.integers(-3, 4, (outputs, channels, 3, 3)).astype(w_type)
    expected = reference(x, w, padding=1, groups=groups).astype(int)
    for last, weight in ((False, w), (True, mm.pack_conv(w, groups=groups))):
        result = conv_in_order(x, weight, last=last, padding=1, groups=groups)
        np.testing.assert_array_equal(result, expected.astype(result.dtype))


@pytest.mark.parametrize("w_type", ["i1", "u1", "i4"])
@pytest.mark.parametrize("x_type", ["i1", "u1"])
def test_depthwise_bytes_are_read_in_place(integer_target, rng, x_type, w_type):
    x = rng.integers(0, 256, (2, 9, 21, 32)).astype(x_type)
    w = (rng.integers(-128, 128, (32, 1, 3, 3)) * (999 if w_type == "i4" else 1)).astype(w_type)
    expected = reference(np.moveaxis(x, -1, 1), w, padding=1, groups=32)
    for weight in (w, mm.pack_conv(w, groups=32)):
        result = mm.conv(x, weight, padding=1, groups=32, channels_last=True)
        np.testing.assert_array_equal(np.moveaxis(result, -1, 1), expected)


@pytest.mark.parametrize("packs", [False, True])
def test_no_input_channels_give_the_bias(packs):
    x, w, bias = np.ones((2, 0, 5, 4), "f4"), np.ones((3, 0, 3, 3), "f4"), np.float32([-1, 2, 3])
    result = mm.conv(x, mm.pack_conv(w, algorithm="auto") if packs else w, bias, activation="relu")
    expected = np.broadcast_to(np.float32([0, 2, 3])[:, None, None], (2, 3, 3, 2))
    np.testing.assert_array_equal(result, expected, strict=True)


@needs_posix
@pytest.mark.parametrize(
    ("format", "dtype", "error"),
    [("f16", "f4", 1e-6), (None, "bfloat16", 4e-3), ("int8", "f4", 2e-2)],
)
@pytest.mark.parametrize(
    ("channels", "outputs", "groups"),
    [(3, 70, 1), (150, 40, 1), (9, 2, 2), (1, 20, 20), (32, 70, 1)],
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


def test_the_result_has_the_type_of_a_packed_product():
    x, w = np.ones((2, 3), "i1"), np.ones((4, 2, 1), "i1")
    assert mm.conv(x, w).dtype == mm.conv(x, mm.pack_conv(w)).dtype == np.int32
    assert mm.conv(x, mm.pack_conv(w, "f32")).dtype == np.float32


@pytest.mark.parametrize("prepare", [np.asarray, mm.pack_conv])
@pytest.mark.parametrize(
    ("x", "w", "taps", "dtype"),
    [
        (np.uint8(255), np.int8(127), 36, None),
        (np.int8(-128), np.int8(-128), 36, None),
        (np.uint8(255), np.uint8(255), 36, None),
        (np.uint8(255), np.uint8(255), 40_000, "i8"),
        (np.uint8(255), np.int8(-128), 36, "f4"),
        (np.int16(30_000), np.int16(30_000), 36, "i8"),
        (np.float16(60_000), np.float16(2), 36, "f4"),
    ],
)
def test_sums_have_room(prepare, x, w, taps, dtype):
    given = np.full((1, taps // 4, 4), x), prepare(np.full((2, taps // 4, 4), w))
    expected = np.full((1, 2, 1), int(x) * int(w) * taps, dtype or "i4")
    for conv in (mm.conv, mm.fuse(lambda *given, dtype: mm.conv(*given, dtype=dtype), strict=True)):
        np.testing.assert_array_equal(conv(*given, dtype=dtype), expected, strict=True)


def test_a_type_that_would_lose_the_result_is_refused():
    for dtype in ("i4", "c8", str):
        with pytest.raises(TypeError, match="conv: "):
            mm.conv(X, W, dtype=dtype)


def test_extra_memory_is_only_scratch():
    for images, taps in [(1, 3), (24, 3), (1, 11)]:
        x, w = (
            np.ones((images, 32, 200, 200), "f4"),
            mm.pack_conv(np.ones((2, 32, taps, taps), "f4")),
        )
        mm.conv(x, w, padding=1)
        tracemalloc.start()
        result = mm.conv(x, w, padding=1)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert peak - result.nbytes < 1e4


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
        ("algorithm is 'fft'", lambda: mm.pack_conv(W, algorithm="fft")),
        ("w has shape", lambda: mm.conv(X[None, None], W[..., None, None])),
        ("format is 'q4_0'", lambda: mm.pack_conv(W, "q4_0")),
    ],
)
def test_errors_name_their_cause(message, call):
    with pytest.raises(ValueError, match=message):
        call()


@needs_posix
@pytest.mark.parametrize("algorithm", ["direct", "winograd"])
@pytest.mark.parametrize(
    ("channels", "outputs", "groups"),
    [(3, 70, 1), (17, 16, 2), (32, 70, 1), (151, 40, 1), (9, 2, 2), (1, 20, 20), (1, 40, 1)],
)
def test_bfloat16_activations(float_target, any_plan, rng, algorithm, channels, outputs, groups):
    """With the dot, x is rounded once. An odd number of channels must not mix in a neighbour."""
    x = random(rng, (2, groups * channels, 11, 18), "f4")
    x[1, 0, 5, 9] = np.nan
    weight = random(rng, (outputs * groups, channels, 3, 3), "f4")
    w = mm.pack_conv(weight, "bf16", groups=groups, algorithm=algorithm, activations="bf16")
    w = pickle.loads(pickle.dumps(w))
    has_dot = float_target.dot(bf16, bf16, f32).depth > 1 and channels > 1 and outputs >= 16
    expected = reference(
        x.astype("bfloat16" if has_dot else "f4"), w.unpack(), padding=1, groups=groups
    )
    assert w.activations == "bf16"
    for seed in range(2):
        any_plan(seed)
        result = conv_in_order(x, w, last=seed, place=beside_protected_page, padding=1)
        np.testing.assert_allclose(result, expected, atol=1e-5 * np.nanmax(abs(expected)))


def test_int8_weights_by_exact_activations(rng):
    x, weight = random(rng, (1, 32, 6, 20), "f4"), random(rng, (16, 32, 3, 3), "f4")
    w = mm.pack_conv(weight, "int8", activations="exact")
    np.testing.assert_allclose(mm.conv(x, w), reference(x, w.unpack()), atol=1e-4)
    with pytest.raises(ValueError, match="pack_conv: activations"):
        mm.pack_conv(weight, activations="f16")


@pytest.fixture
def matrix_unit(monkeypatch):
    target = selection.current()
    if "avx512bf16" not in target.isa.features:
        pytest.skip("it needs the dots that a matrix unit has")
    if not target.matrix_dots:
        emulate_matrix_unit(monkeypatch, target)


@needs_posix
@pytest.mark.parametrize("kind", ["bytes", "bf16"])
@pytest.mark.parametrize(
    ("x_shape", "w_shape", "options"),
    [
        ((2, 4, 30, 31), (70, 4, 7, 7), {"stride": 2, "padding": 3}),
        ((1, 320, 7, 6), (80, 320, 3, 3), {"padding": 1}),
        ((3, 72, 9, 5), (34, 36, 1, 1), {"groups": 2, "stride": (2, 1)}),
        ((1, 16, 300), (20, 16, 3), {"dilation": 100, "padding": 150}),
        ((1, 1200, 1, 1), (16, 1200, 1, 1), {}),
    ],
)
def test_unfolded_patches(matrix_unit, any_plan, rng, kind, x_shape, w_shape, options):
    x, w = rng.integers(0, 9, x_shape, "u1"), rng.integers(-9, 9, w_shape, "i1")
    expected, groups = reference(x, w, **options), options.get("groups", 1)
    if kind == "bf16":
        x, w = x.astype("f4"), mm.pack_conv(w, "bf16", groups=groups, activations="bf16")
    for seed in range(4):
        any_plan(seed)
        assert mm.explain(mm.conv, x, w, **options).plans[-1].form == "unfolded"
        result = conv_in_order(x, w, last=seed % 2, place=beside_protected_page, **options)
        np.testing.assert_array_equal(result, expected)
