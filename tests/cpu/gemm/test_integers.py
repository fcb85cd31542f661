"""Integer products, zero points and rescaling: exact, on every target."""

import itertools
import math
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from memory import beside_protected_page
from support import (
    LAYOUTS,
    PACKINGS,
    draws,
    each_packing,
    laid_out,
    needs_posix,
    only_elements_were_written,
    packed,
    random,
    strictly,
)

import matmill as mm
from matmill.expr.rounding import ROUNDINGS

pytestmark = pytest.mark.usefixtures("integer_target")
INTEGERS = [f"{kind}{size}" for size in (1, 2, 4, 8) for kind in "iu"]
BYTE_PAIRS = list(itertools.product(INTEGERS[:2], repeat=2))
each_byte_pair = pytest.mark.parametrize("types", BYTE_PAIRS, ids="".join)


def exact(a, b, a_zero=0, b_zero=0):
    a, b, a_zero, b_zero = (np.asarray(x).astype(np.int64) for x in (a, b, a_zero, b_zero))
    return (a - a_zero) @ (b - b_zero)


@pytest.mark.parametrize("packing", PACKINGS[:2])
@pytest.mark.parametrize("types", [*BYTE_PAIRS[1:], ("i2", "i1"), ("i2", "i2")], ids="".join)
def test_every_edge_around_the_tile(integer_target, rng, types, packing):
    width = integer_target.vector_bytes // 4 * integer_target.panel_vectors
    shapes = [
        *((m, 36, width + 3) for m in range(1, 14)),
        *((7, 7, n) for n in range(1, width + 2)),
        *((5, k, n) for k in range(70) for n in (2, width)),
    ]
    for m, k, n in shapes:
        a, b = random(rng, (m, k), types[0]), random(rng, (k, n), types[1])
        result = mm.matmul(*packed(a, b, packing), dtype="i4")
        np.testing.assert_array_equal(result, exact(a, b).astype("i4"), strict=True)


@settings(max_examples=draws(40))
@given(data=st.data())
def test_any_types_strides_and_zero_points(data):
    rng = np.random.default_rng(0)
    m, k, n = (data.draw(st.sampled_from([1, 2, 5, 19, 131])) for _ in range(3))
    types = st.sampled_from(INTEGERS[:2]) | st.sampled_from(INTEGERS)

    def draw(shape, dtype):
        return laid_out(random(rng, shape, dtype), data.draw(st.sampled_from(LAYOUTS)))

    a, b = draw((2, m, k), data.draw(types)), draw((k, n), data.draw(types))
    out = draw((2, m, n), data.draw(st.sampled_from(["i4", *INTEGERS])))
    a_shape = data.draw(st.sampled_from([None, (), (m, 1), (2, m, 1)]))
    b_shape = data.draw(st.sampled_from([None, (), (n,), (2, 1, n)]))
    a_zero = None if a_shape is None else draw(a_shape, a.dtype.newbyteorder("="))
    b_zero = None if b_shape is None else draw(b_shape, b.dtype.newbyteorder("="))
    bias = draw((n,), "i4")
    operands = packed(a, b, data.draw(st.sampled_from(PACKINGS)))
    mm.matmul(*operands, out, bias=bias, a_zero_point=a_zero, b_zero_point=b_zero)
    expected = exact(a, b, *(0 if zero is None else zero for zero in (a_zero, b_zero))) + bias
    np.testing.assert_array_equal(out, expected.astype(out.dtype))
    assert only_elements_were_written(out)


@each_packing
@pytest.mark.parametrize("shape", [(300, 4500, 70), (3, 200, 2500), (9, 20001, 16)], ids=str)
def test_many_blocks_chunks_and_segments(rng, shape, packing):
    m, k, n = shape
    a, b = random(rng, (m, k), "u1"), random(rng, (k, n), "u1")
    a_zero, b_zero = random(rng, m, "u1"), random(rng, n, "u1")
    with mm.num_threads(3):
        result = mm.matmul(*packed(a, b, packing), a_zero_point=a_zero, b_zero_point=b_zero)
    expected = (a - a_zero[:, None].astype(float)) @ (b - b_zero.astype(float))
    np.testing.assert_array_equal(result, expected.astype("i4"), strict=True)


@each_packing
@pytest.mark.parametrize("types", [*BYTE_PAIRS, ("i2", "i2")], ids="".join)
def test_extreme_values_do_not_saturate(types, packing):
    a_ends, b_ends = ([np.iinfo(t).min, np.iinfo(t).max, np.array(-1).astype(t)] for t in types)
    for m, k in [(1, 1), (1, 2), (45, 66)]:
        b = np.array([b_ends * 23] * k, types[1])
        for end in a_ends:
            a = np.full((m, k), end, types[0])
            result = mm.matmul(*packed(a, b, packing), dtype="i4")
            np.testing.assert_array_equal(result, exact(a, b).astype("i4"))


@each_packing
def test_extreme_zero_points_and_long_sums(packing):
    for k, dtype in [(1, "i4"), (32768, "i8"), (40000, "i8"), (40000, "f8")]:
        a, b = packed(np.zeros((3, k), "u1"), np.full((k, 19), 127, "i1"), packing)
        result = mm.matmul(a, b, dtype=dtype, a_zero_point=255, b_zero_point=-128)
        assert (result == -65025 * k).all()


@needs_posix
@each_byte_pair
@pytest.mark.parametrize("at_end", [True, False])
def test_nothing_outside_the_operands_is_touched(rng, types, at_end):
    for (m, k, n), order in itertools.product([(126, 126, 1), (1, 33, 35), (45, 20, 21)], "CF"):
        a, b = (
            beside_protected_page(random(rng, shape, dtype).copy(order), at_end)
            for shape, dtype in zip(((m, k), (k, n)), types, strict=True)
        )
        buffer = beside_protected_page(np.zeros(mm.packed_nbytes(b.shape, b.dtype), "u1"), at_end)
        for w in (b, mm.pack(b, out=buffer)):
            result = mm.matmul(a, w, a_zero_point=3, b_zero_point=5)
            np.testing.assert_array_equal(result, exact(a, b, 3, 5))


def test_the_type_of_the_result(rng):
    a, b = random(rng, (3, 40), "u1"), random(rng, (40, 20), "i1")
    np.testing.assert_array_equal(mm.matmul(a, b), a @ b, strict=True)
    assert (a @ mm.pack(b)).dtype == mm.matmul(a, b, a_zero_point=0).dtype == "i4"
    np.testing.assert_array_equal(mm.matmul(a, b, dtype="f4"), exact(a, b))
    np.testing.assert_array_equal(a.astype("f4") @ mm.pack(b), exact(a, b))
    np.testing.assert_array_equal(mm.pack(b).unpack(), b, strict=True)


def rescaled(x, multiplier, shift, rounding):
    def rounded(value, rule):
        low = math.floor(value)
        if value - low != Fraction(1, 2):
            return round(value)
        up = {"even": low % 2, "odd": 1 - low % 2, "zero": low < 0, "away": low >= 0}
        return low + up.get(rule, rule == "up")

    value = x * multiplier / Fraction(2) ** (31 + shift)
    if rounding == "gemmlowp":
        divisor = Fraction(2) ** max(shift, 0)
        value, rounding = rounded(value * divisor, "up") / divisor, "away"
    return min(max(rounded(value, rounding), -(2**31)), 2**31 - 1)


@pytest.mark.parametrize("rounding", ROUNDINGS)
@pytest.mark.parametrize("dtype", ["i4", "i8"])
def test_rescale_against_fractions(rng, rounding, dtype):
    limits = np.iinfo(dtype)
    x = np.array([limits.min, limits.max, *range(-7, 8), *random(rng, 5, dtype)], dtype)
    multipliers = [2**30, -(2**31), 2**31 - 1, 0, 3, 1518500250]
    shifts = [-100, -33, -31, -30, -2, 0, 1, 2, 9, 31, 32, 33, 64, 1000]
    result = mm.rescale(x[:, None, None], np.array(multipliers)[:, None], shifts, rounding)
    cases = itertools.product(x.tolist(), multipliers, shifts)
    assert result.dtype == "i4"
    assert result.ravel().tolist() == [rescaled(*case, rounding) for case in cases]


def test_single_and_double_rounding_differ():
    assert mm.rescale([1, -2], 2**30, 1, "up").tolist() == [0, 0]
    assert mm.rescale([1, -2], 2**30, 1, "gemmlowp").tolist() == [1, -1]


@pytest.mark.parametrize("source", ["f2", "f4", "f8", "i1", "u4", "i8", "u8"])
def test_saturate(source):
    numbers = [-1e30, -(2**31), -236, -2.5, 0.5, 1.5, 127.5, 255, 65504, 2**31, 2**63, 1e30, np.nan]
    with np.errstate(all="ignore"):
        x = np.array(numbers).astype(source)
    for dtype in INTEGERS:
        low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
        expected = [0 if v != v else round(min(max(v, low), high)) for v in x.tolist()]
        assert mm.saturate(x, dtype).tolist() == expected


@pytest.mark.parametrize("dtype", ["i1", "u1"])
@pytest.mark.parametrize("prepare", [np.positive, np.rint, lambda x: np.rint(x) + 0.5])
def test_saturating_and_back_in_one_job(vector_target, dtype, prepare):
    x = np.float32([-np.inf, -300, -128.5, -2.5, -0.3, -0.0, 0.5, 1.5, 127.5, 255.5, 1e30, np.nan])
    limits = np.iinfo(dtype)
    codes = np.clip(np.rint(np.nan_to_num(prepare(x))), limits.min, limits.max).astype(dtype)
    result = strictly(lambda x: mm.saturate(prepare(x), dtype).astype("f4"))(x)
    assert result.tobytes() == codes.astype("f4").tobytes()


@pytest.mark.parametrize("dtype", ["i1", "u1", "i2"])
def test_requantizing_is_one_kernel(rng, dtype):
    @strictly
    def layer(x, w, bias, multiplier, shift, zero):
        sums = mm.matmul(x, w, a_zero_point=7) + bias
        return mm.saturate(mm.rescale(sums, multiplier, shift) + zero, dtype)

    x, w, bias = random(rng, (21, 50), "u1"), random(rng, (50, 70), "i1"), np.arange(70, dtype="i4")
    scales = rng.uniform(1e-4, 1e-2, 70)
    arguments = (x, mm.pack(w), bias, *mm.fixed_point(scales), 3)
    limits = np.iinfo(dtype)
    expected = np.clip(np.rint((exact(x, w, 7) + bias) * scales) + 3, limits.min, limits.max)
    np.testing.assert_array_equal(layer(*arguments), expected.astype(dtype), strict=True)
    assert len(mm.explain(layer, *arguments).plans) == 1


@each_byte_pair
@pytest.mark.parametrize("per_line", [False, True])
def test_qmatmul(rng, types, per_line):
    a, b, bias = random(rng, (21, 50), types[0]), random(rng, (50, 70), types[1]), np.arange(70)
    a_scale, b_scale = (rng.uniform(0.01, 0.02, shape if per_line else ()) for shape in (21, 70))
    result = mm.qmatmul(a, a_scale, 100, mm.pack(b), b_scale, 90, 0.2, np.int8(-5), bias=bias)
    factor = np.reshape(a_scale, (-1, 1)) * b_scale / 0.2
    expected = np.clip(np.rint((exact(a, b, 100, 90) + bias) * factor) - 5, -128, 127)
    np.testing.assert_array_equal(result, expected.astype("i1"), strict=True)
    row = mm.qmatmul(a[0], a_scale.flat[0], 100, b, b_scale, 90, 0.2, np.int8(-5), bias=bias)
    np.testing.assert_array_equal(row, result[0], strict=True)


def test_against_onnx_runtime(rng):
    """With two unsigned operands, and a scale that float32 holds, it is exact on every CPU."""
    onnx, runtime = pytest.importorskip("onnx"), pytest.importorskip("onnxruntime")
    a, b = random(rng, (33, 65), "u1"), random(rng, (65, 70), "u1")
    half, u8 = np.float32(0.5), np.uint8
    inputs = {"a": a, "sa": half, "za": u8(120), "b": b, "sb": half, "zb": u8(130)}
    inputs |= {"sy": np.float32(64), "zy": u8(128)}
    make = onnx.helper
    nodes = [
        make.make_node("MatMulInteger", ["a", "b", "za", "zb"], ["sums"]),
        make.make_node("QLinearMatMul", list(inputs), ["y"]),
    ]
    outputs = [make.make_empty_tensor_value_info(name) for name in ("sums", "y")]
    weights = [onnx.numpy_helper.from_array(np.asarray(x), name) for name, x in inputs.items()]
    graph = make.make_graph(nodes, "oracle", [], outputs, weights)
    model = make.make_model(graph, ir_version=10, opset_imports=[make.make_opsetid("", 20)])
    sums, y = runtime.InferenceSession(model.SerializeToString()).run(None, {})
    np.testing.assert_array_equal(mm.matmul(a, b, a_zero_point=120, b_zero_point=130), sums)
    np.testing.assert_array_equal(mm.qmatmul(*inputs.values()), y, strict=True)


A = np.ones((2, 3), "u1")


@pytest.mark.parametrize(
    ("error", "message", "call"),
    [
        (ValueError, "256, outside the range", lambda: mm.matmul(A, A.T, a_zero_point=256)),
        (ValueError, "outside the range", lambda: mm.matmul(A, A.T, b_zero_point=[0, -1])),
        (ValueError, "a_zero_point has shape", lambda: mm.matmul(A, A.T, a_zero_point=[1] * 3)),
        (TypeError, "must be integers", lambda: mm.matmul(A, A.T, a_zero_point=0.5)),
        (TypeError, "for integer operands", lambda: mm.matmul(A / 2, A.T, a_zero_point=1)),
        (TypeError, "bias is float64", lambda: mm.matmul(A, A.T, bias=0.5)),
        (TypeError, "activation 'gelu'", lambda: mm.matmul(A, A.T, activation="gelu")),
        (TypeError, "x must be integers", lambda: mm.rescale(A / 2, 1, 0)),
        (ValueError, "outside int32", lambda: mm.rescale(A, 2**31, 0)),
        (ValueError, "rounding is 'near'", lambda: mm.rescale(A, 1, 0, "near")),
        (TypeError, "integer type", lambda: mm.saturate(A, "f4")),
        (ValueError, "the scale not 0", lambda: mm.qmatmul(A, 1, 0, A.T, 1, 0, 0, 0)),
        (ValueError, "b_scale has shape", lambda: mm.qmatmul(A, 1, 0, A.T, [1] * 3, 0, 1, 0)),
    ],
)
def test_errors_name_their_cause(error, message, call):
    with pytest.raises(error, match=message):
        call()
