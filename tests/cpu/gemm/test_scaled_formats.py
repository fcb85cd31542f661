"""Formats with scales: "int8", ggml's blocks and groups along k, on every target."""

import itertools
import pickle

import gguf
import numpy as np
import pytest
from memory import beside_protected_page, ggml_blocks, ggml_values
from support import assert_product, assert_same_bits, laid_out, needs_posix, random, strictly

import matmill as mm
from matmill.formats.catalog import FORMATS, GGML, GROUP_FORMATS, has_scales

pytestmark = pytest.mark.usefixtures("integer_target")
PACKABLE = [format for format in FORMATS if has_scales(format)]
each_format = pytest.mark.parametrize("format", ["int8", *GGML, *GROUP_FORMATS])


def weights(rng, format, k, n, group_size=24):
    """A `Packed` of about k rows, and how many activations share a scale."""
    if format in GROUP_FORMATS:
        bits, zero_points = GROUP_FORMATS[format]
        shape, ends = (-(-k // group_size), n), (-1 << bits - 1, 1 << bits - 1)
        codes, points = (rng.integers(*ends, size, "i1") for size in ((k, n), shape))
        scales, points = rng.uniform(0.5, 2, shape), points if zero_points else None
        return mm.from_quantized(
            codes, scales, points, bits=bits, group_size=group_size
        ), group_size
    if format == "int8":
        return mm.pack(random(rng, (k, n), "f4"), format), k
    return mm.from_blocks(ggml_blocks(rng, format, k, n), format), GGML[format].blocks.step_depth


def on_the_grid(rng, m, k, group):
    """Activations that int8 holds exactly, each group with a scale of its own."""
    codes = rng.integers(-127, 128, (m, k))
    codes[:, ::group] = 127
    scales = 2.0 ** rng.integers(-9, -5, (m, -(-k // group))).repeat(group, 1)
    return (codes * scales[:, :k]).astype("f4")


@each_format
@pytest.mark.parametrize("activations", ["int8", "exact"])
def test_products_are_those_of_the_unpacked_values(rng, format, activations):
    for m, k, n in [(1, 300, 131), (7, 70, 37), (70, 4500, 64), (2, 9000, 3)]:
        w, group = weights(rng, format, k, n)
        x, bias = on_the_grid(rng, m, w.shape[0], group), random(rng, n, "f4")
        w = w.with_activations(activations)
        assert_product(mm.matmul(x, w, bias=bias), x, w.unpack(), bias, slack=4)


@pytest.mark.parametrize("share", [0, 0.02, 0.1, 1])
@pytest.mark.parametrize("shape", [(1, 384, 64), (13, 130, 37), (11, 4099, 16), (5, 3, 9)], ids=str)
def test_int8_sums_are_exact_where_16_bits_would_saturate(rng, shape, share):
    m, k, n = shape
    pairs = np.array([(64, 64), (127, 1), (127, -127), (65, 64), (2, 127), (127, 127)])
    size = (m, k // 2 + 1)
    kinds = rng.integers(0, 3, size) + 3 * (rng.random(size) < share)
    x = (pairs[kinds] * rng.choice([-1, 1], (*size, 1))).reshape(m, -1)[:, :k]
    x[:, 0] = 127
    codes = rng.choice([-128, 127, 127, 126, 0], (k, n)).astype("i1")
    w = mm.from_quantized(codes, np.ones((1, n)), bits=8, group_size=k)
    expected = (x @ codes).astype("f4")
    assert w.format == "int8"
    for layout in ("C", "F"):
        assert_same_bits(laid_out(x.astype("f4"), layout) @ w, expected)
    for result in strictly(lambda x, v, w: (x @ v, (x @ w).T.copy().T))(x.astype("f4"), w, w):
        assert_same_bits(result, expected)


@pytest.mark.parametrize("format", ["int8", "q4_0"])
def test_other_types_strides_sides_and_batches(rng, format):
    w = mm.pack(random(rng, (2, 96, 50), "f4"), format)
    x = on_the_grid(rng, 19, 96, 96 if format == "int8" else 32)
    for dtype, layout in [("f2", "F"), ("bfloat16", "gapped"), ("f8", "swapped")]:
        result = laid_out(x.astype(dtype), layout) @ w
        assert result.dtype == dtype
        assert_product(result.astype("f4") if dtype == "f8" else result, x, w.unpack(), slack=4)
    assert_product(w.T @ x.T, w.unpack().mT, x.T, slack=4)
    assert_product(mm.pack(x, side="lhs") @ w, x, w.unpack(), slack=4)
    assert_product(x[0] @ w, x[0], w.unpack(), slack=4)


@each_format
def test_narrowed_activations_err_by_half_a_step(rng, format):
    w, _ = weights(rng, format, 256, 40)
    x, values = random(rng, (9, 256), "f4"), w.unpack(float)
    bound = np.abs(x).max(1, keepdims=True) / 253 * np.abs(values).sum(0)
    error = np.abs(x @ w - x @ values)
    assert (error <= bound).all()
    assert error.mean() > np.abs(x @ w.with_activations("exact") - x @ values).mean() * 100


@each_format
@pytest.mark.parametrize("activations", ["int8", "exact"])
def test_rows_are_independent(rng, format, activations):
    w = weights(rng, format, 8192, 70)[0].with_activations(activations)
    x = random(rng, (70, 8192), "f4")
    x[1], x[2, 5000], x[3, 7] = 0, np.nan, np.inf
    with mm.num_threads(1):
        everything = x @ w
    assert not everything[1].any()
    assert not np.isfinite(everything[2:4]).any()
    assert np.isfinite(everything[4:]).all()
    with mm.num_threads(3):
        assert_same_bits(x[:1] @ w, everything[:1])
        assert_same_bits(laid_out(x[4:13], "F") @ w, everything[4:13])


@pytest.mark.parametrize("format", ["int8", "q4_k"])
def test_fused_around_scaled_formats(rng, format):
    def gated(x, gate, up):
        return mm.silu(x @ gate) * (x @ up)

    arguments = random(rng, (9, 256), "f4"), *(weights(rng, format, 256, 70)[0] for _ in range(2))
    assert_same_bits(strictly(gated)(*arguments), gated(*arguments))


@pytest.mark.parametrize("format", GGML)
def test_imported_values_are_ggufs(rng, format):
    data = np.stack([ggml_blocks(rng, format, 512, 300) for _ in range(2)])
    w = mm.from_blocks(np.asfortranarray(data), format)
    np.testing.assert_array_equal(w.unpack(), ggml_values(data, format).mT, strict=True)
    assert (w.shape, w.format, w.dtype) == ((2, 512, 300), format, "f4")
    assert w.nbytes <= 1.06 * data.nbytes
    assert GGML[format].type_number == gguf.GGMLQuantizationType[format.upper()]


@pytest.mark.parametrize("format", GGML)
def test_any_bytes_give_ggufs_values(rng, format):
    """Scales of every kind: subnormal, huge, infinite and NaN."""
    data = rng.integers(0, 256, (3001, GGML[format].block_bytes), np.uint8)
    data[:256, 0] = range(256)
    np.testing.assert_array_equal(
        mm.from_blocks(data, format).unpack().T, ggml_values(data, format)
    )


@each_format
def test_channels_and_copies(rng, format):
    w, _ = weights(rng, format, 300, 70)
    indices = np.array([[69, 0, 17], [-1, 17, 33]])
    np.testing.assert_array_equal(w.channels(indices), w.unpack().T[indices], strict=True)
    assert w.channels([]).shape == (0, w.shape[0])
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(w.T)).unpack(), w.unpack().T)


@pytest.mark.parametrize("format", PACKABLE)
def test_packing_quantizes(rng, format):
    b = random(rng, (100, 37), "f4")
    b[:, 5] = 0
    if format == "int8":
        scales = np.abs(b).max(0) / np.float32(127)
        expected = np.rint(b / np.where(scales, scales, 1)) * scales
    else:
        kind = gguf.GGMLQuantizationType[format.upper()]
        expected = gguf.dequantize(gguf.quantize(np.pad(b.T, [(0, 0), (0, 28)]), kind), kind).T[
            :100
        ]
    np.testing.assert_array_equal(mm.pack(b, format).unpack(), expected)
    assert mm.pack(np.asfortranarray(b), format).tobytes() == mm.pack(b, format).tobytes()
    assert not (np.ones((3, 0), "f4") @ mm.pack(b[:0], format)).any()

    buffer = np.zeros(mm.packed_nbytes(b.shape, b.dtype, format), "u1")
    for bad in (np.nan, np.inf):
        b[99, 36] = bad
        with pytest.raises(ValueError, match="NaN, an infinity"):
            mm.pack(b, format, out=buffer)
    assert not buffer.any()


@pytest.mark.parametrize(("bits", "dtype"), [*itertools.product([4, 8], ["i1", "u1"])])
@pytest.mark.parametrize("group_size", [None, 1, 20, 128, 514])
def test_from_quantized_keeps_the_values(rng, bits, dtype, group_size):
    low = -1 << bits - 1 if dtype == "i1" else 0
    shape = (-(-600 // group_size), 21) if group_size else (21,)
    codes, points = (
        rng.integers(low, low + (1 << bits), s).astype(dtype) for s in ((600, 21), shape)
    )
    scales, x = rng.uniform(0.5, 2, shape).astype("f4"), random(rng, (3, 600), "f4")

    def spread(values):
        return values.repeat(group_size, 0)[:600] if np.ndim(values) == 2 else values

    for zero_points in (None, low + (1 << bits - 1), points):
        w = mm.from_quantized(codes, scales, zero_points, bits=bits, group_size=group_size)
        expected = (
            codes.astype("f4") - spread(0 if zero_points is None else zero_points)
        ) * spread(scales)
        np.testing.assert_array_equal(w.unpack(), expected)
        assert np.linalg.norm(x @ w - x @ expected) < 0.03 * np.linalg.norm(x @ expected)


@pytest.mark.parametrize(("bits", "point"), [(4, 13), (8, 129), (8, 255)])
def test_codes_at_their_zero_point_give_exactly_zero(rng, bits, point):
    w = mm.from_quantized(np.full((600, 21), point, "u1"), rng.random(21), point, bits=bits)
    assert not (rng.random((9, 600), "f4") @ w).any()


@needs_posix
@pytest.mark.parametrize("format", PACKABLE)
@pytest.mark.parametrize("at_end", [True, False])
def test_nothing_outside_the_operands_is_touched(rng, format, at_end):
    x, b = (beside_protected_page(random(rng, s, "f4"), at_end) for s in ((5, 45), (45, 19)))
    buffer = np.zeros(mm.packed_nbytes(b.shape, b.dtype, format), "u1")
    w = mm.pack(b, format, out=beside_protected_page(buffer, at_end))
    for mode in ("int8", "exact"):
        np.testing.assert_allclose(x @ w.with_activations(mode), x @ w.unpack(), atol=0.2)


CODES = np.zeros((8, 3), "u1")


@pytest.mark.parametrize(
    ("error", "message", "call"),
    [
        (ValueError, "only be imported", lambda: mm.pack(CODES, "q4_k")),
        (ValueError, "too large", lambda: mm.pack(CODES + 1e9, "q4_0")),
        (ValueError, "18 bytes each", lambda: mm.from_blocks(CODES, "q4_0")),
        (TypeError, "must be uint8", lambda: mm.from_blocks(CODES * 1.0, "q4_0")),
        (ValueError, "codes has 16", lambda: mm.from_quantized(CODES + 16, 1.0, bits=4)),
        (ValueError, "zero_points has -1", lambda: mm.from_quantized(CODES, 1.0, -1)),
        (ValueError, "scales has shape", lambda: mm.from_quantized(CODES, np.ones((2, 3)))),
        (ValueError, "scales has a NaN", lambda: mm.from_quantized(CODES, np.nan)),
        (ValueError, "bits is 3", lambda: mm.from_quantized(CODES, 1.0, bits=3)),
        (ValueError, "group_size is 0", lambda: mm.from_quantized(CODES, 1.0, group_size=0)),
    ],
)
def test_errors_name_their_cause(error, message, call):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.parametrize("group_size", [32, 40, 64])
def test_the_largest_sums_of_four_bit_groups_are_exact(group_size):
    x = np.outer([127, -127, 127, -127], np.ones(2 * group_size, int))
    codes = np.tile(np.int8([7, -8]), (2 * group_size, 10))
    w = mm.from_quantized(codes, np.ones((2, 20)), bits=4, group_size=group_size)
    assert_same_bits(x.astype("f4") @ w.with_activations("int8"), (x @ codes).astype("f4"))


@pytest.mark.parametrize("format", GGML)
@pytest.mark.parametrize("m", [1, 40])
def test_the_largest_codes_overflow_no_16_bit_sum(format, m):
    """Each line repeats one byte, in its codes and its groups' scales."""
    kind, lines = GGML[format], np.arange(256, dtype="u1")
    data = np.tile(lines[:, None, None], (1, 2, kind.block_bytes))
    for field in kind.sources.keys() & {"scale", "minimum"}:
        ((start, _, bits),) = kind.sources[field].find(0)
        data[..., start : start + bits // 8] = {16: (0, 0x3C), 8: 128}[bits]  # Both are 1.
    w = mm.from_blocks(data.reshape(256, -1), format)
    for signs in ([1], [-1], [1, 1, -1, -1]):
        x = np.resize(127 * np.array(signs, "f4"), (m, w.shape[0]))
        assert_product(x @ w, x, w.unpack(), slack=4)


def with_outliers(rng, m, k, most):
    """Integers up to 8, which stay exact, and in most rows a few that are far larger."""
    x = rng.integers(-8, 9, (m, k)).astype("f4")
    for row in x[1:]:
        places = rng.choice(k, rng.integers(1, most + 1), replace=False)
        row[places] = rng.choice([-1, 1], len(places)) * rng.integers(7000, 8129, len(places))
        row[places[0]] = 127 * 64
    return x


@pytest.mark.parametrize("layout", ["C", "F", "gapped", "swapped"])
@pytest.mark.parametrize(
    ("m", "k", "n", "most"),
    [(2, 33, 1, 1), (5, 100, 3, 3), (37, 384, 200, 12), (300, 1100, 70, 50), (3, 9000, 17, 63)],
)
def test_outliers_cost_the_rest_of_their_row_nothing(target, rng, m, k, n, most, layout):
    x, codes = with_outliers(rng, m, k, most), rng.integers(-128, 128, (k, n), np.int8)
    x[0] = [127, *rng.integers(-127, 128, k - 1)]
    w, expected = mm.from_quantized(codes, 1.0), (x.astype(float) @ codes).astype("f4")
    given = laid_out(x, layout)
    assert_same_bits(given @ w, expected)
    assert_same_bits((w.T @ given.T).T.copy(), expected)
    with mm.num_threads(8):
        for result in strictly(lambda x, w: (x @ w, -(x @ w[:, :]) * -1))(given, w):
            np.testing.assert_array_equal(result, expected)


def test_outliers_of_a_stack_and_before_a_search(integer_target, rng):
    x, w = with_outliers(rng, 60, 256, 4).reshape(3, 20, 256), rng.integers(-127, 128, (3, 256, 90))
    x[0, 0], w[:, 0] = x[0, 1], 127
    expected = (x.astype(float) @ w).astype("f4")
    assert_same_bits(x @ mm.pack(w, "int8"), expected)
    best, _ = strictly(lambda x, w: mm.topk(x @ w, 3))(x, mm.pack(w, "int8"))
    assert_same_bits(best, -np.sort(-expected)[..., :3])


@pytest.mark.parametrize("k", [16, 200, 3000])
def test_a_row_with_any_tail_has_the_same_bits_anywhere(integer_target, rng, k):
    x = (rng.standard_normal((90, k)) * np.exp(rng.standard_normal((90, k)) * 3)).astype("f4")
    x[:8] *= rng.random((8, k)) < 0.05
    x[8:12] *= np.float32([[0], [1e-38], [1e-30], [1e28]])
    x[12], x[12, 3] = 1, 16 * (k - 1) / max(k - 16, 1)  # At the very limit.
    w = mm.pack(rng.standard_normal((k, 70)), "int8")
    result, exact = x @ w, x.astype(float) @ w.unpack(float)
    assert (abs(result - exact).max(1) <= 0.02 * abs(x).max(1) * k**0.5 + 1e-35).all()
    assert_same_bits(np.asfortranarray(x) @ w, result)
    assert_same_bits(np.array([row @ w for row in x]), result)
