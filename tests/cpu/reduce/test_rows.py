"""softmax, the norms and top-k, against float64 and a stable sort."""

import tracemalloc

import numpy as np
import pytest
from support import LAYOUTS, assert_alike, assert_same_bits, each_float, laid_out, random, strictly

import matmill as mm

pytestmark = pytest.mark.usefixtures("vector_target")


def softmax(x, axis=-1):
    powers = np.exp(x - x.max(axis, keepdims=True))
    return powers / powers.sum(axis, keepdims=True)


def layer_norm(x, weight=1, bias=0, eps=1e-5):
    return rms_norm(x - x.mean(-1, keepdims=True), weight, eps) + bias


def rms_norm(x, weight=1, eps=1e-6):
    return x / np.sqrt((x * x).mean(-1, keepdims=True) + eps) * weight


def topk(x, k, largest=True):
    _, ranks = np.unique(x.astype(float) if x.dtype.kind == "V" else x, return_inverse=True)
    ranks = ranks.reshape(x.shape)  # NaN has the highest.
    indices = np.argsort(-ranks if largest else ranks, stable=True)[..., :k]
    return np.take_along_axis(x, indices, -1), indices


#: Ours, the definition, and how many arrays they take.
PAIRS = [(mm.softmax, softmax, 1), (mm.layer_norm, layer_norm, 3), (mm.rms_norm, rms_norm, 2)]
each_function = pytest.mark.parametrize(("ours", "definition", "arity"), PAIRS)


def operands(rng, shape, dtype, arity):
    return [random(rng, s, dtype) for s in (shape, shape[-1:], shape[-1:])][:arity]


@each_function
@each_float
def test_against_float64(rng, ours, definition, arity, dtype):
    for shape in [(1,), (5, 3), (2, 19, 77), (3, 1000), (2, 40000), (0, 4), (4, 0)]:
        arrays = operands(rng, shape, dtype, arity)
        wide = [x.astype(float) for x in arrays]
        expected = definition(*wide).astype(dtype) if all(shape) else arrays[0]
        assert_alike(ours(*arrays), expected, 1e-13 if dtype == "f8" else 3e-6)
        assert_same_bits(strictly(lambda *arrays: ours(*arrays))(*arrays), ours(*arrays))


@each_function
def test_a_rows_bits_are_its_own(rng, ours, definition, arity):
    x, *others = operands(rng, (500, 211), "f4", arity)
    whole = ours(x, *others)
    assert_same_bits(ours(x[77], *others), whole[77])
    assert_same_bits(ours(x[3:14], *others), whole[3:14])
    for layout in LAYOUTS:
        assert_same_bits(ours(laid_out(x, layout), *others), whole)
    with mm.num_threads(1):
        assert_same_bits(ours(x, *others), whole)


def test_softmax_along_any_axis_and_of_integers(rng):
    x = rng.integers(-5, 5, (7, 40, 9))
    for axis in (0, 1, -1):
        assert_alike(mm.softmax(x, axis), softmax(x, axis))


def test_softmax_at_the_ends_of_the_range():
    x = np.array([[3e38, -3e38, 3e38], [-np.inf, 0, -200], [np.nan, 0, 0], [-np.inf] * 3], "f4")
    expected = [[0.5, 0, 0.5], [0, 1, 0], [np.nan] * 3, [np.nan] * 3]
    np.testing.assert_array_equal(mm.softmax(x), expected)


def test_layer_norm_does_not_cancel():
    x = np.float32(50000) + np.arange(4, dtype="f4")
    np.testing.assert_allclose(mm.layer_norm(x), [-1.3416, -0.4472, 0.4472, 1.3416], atol=1e-4)
    constant = np.repeat(np.array([[0.1], [50000.3], [-7e9]], "f4"), 777, axis=1)
    assert not mm.layer_norm(constant).any()


def test_eps_is_read_in_each_call(rng):
    x, fused = rng.standard_normal((3, 9)), strictly(lambda x, eps: mm.rms_norm(x, eps=eps))
    for eps in (0.5, 2.0):
        assert_alike([mm.rms_norm(x, eps=eps), fused(x, eps)], [rms_norm(x, eps=eps)] * 2)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: mm.softmax(x, 2), np.exceptions.AxisError, "axis 2"),
        (lambda x: mm.softmax(x[0, 0]), ValueError, "at least one axis"),
        (lambda x: mm.softmax(x + 1j), TypeError, "complex128"),
        (lambda x: mm.layer_norm(x, x.T), ValueError, r"weight has shape \(3, 2\)"),
        (lambda x: mm.topk(x, 4), ValueError, "k is 4, but the last axis has 3"),
        (lambda x: mm.topk(x, -1), ValueError, "k is -1"),
        (lambda x: mm.topk(x, 1.0), TypeError, "float"),
    ],
)
def test_errors(call, error, message):
    for function in (call, mm.fuse(call)):
        with pytest.raises(error, match=message):
            function(np.ones((2, 3)))


def assert_best(result, x, k, largest=True):
    values, indices = topk(x, k, largest)
    np.testing.assert_array_equal(result[1], indices, strict=True)
    assert_alike(result[0], values.astype(values.dtype.newbyteorder("=")), 0)


@pytest.mark.parametrize("dtype", ["f2", "bfloat16", "f4", "f8", "i1", "u4", "i8", "u8", "?"])
@pytest.mark.parametrize("largest", [True, False])
def test_topk_of_every_type(rng, dtype, largest):
    x = random(rng, (3, 5, 333), "f4") > 2 if dtype == "?" else random(rng, (3, 5, 333), dtype)
    for k in (0, 1, 2, 10, 333):
        assert_best(mm.topk(x, k, largest=largest), x, k, largest)


@pytest.mark.parametrize("shape", [(1,), (17,), (900, 5), (2, 1025), (300_000,), (3, 100_000)])
@pytest.mark.parametrize("order", ["ties", "rising", "falling"])
def test_topk_of_any_shape_and_order(rng, shape, order):
    x = rng.integers(0, 50 if order == "ties" else 1 << 20, shape).astype("f4")
    x = {"ties": x, "rising": np.sort(x), "falling": -np.sort(x)}[order]
    for k in {1, min(7, shape[-1]), shape[-1] // 3}:
        assert_best(mm.topk(x, k), x, k)


def test_topk_with_trees_of_every_form(rng):
    x = rng.integers(0, 60, (4, 200)).astype("f4")
    for k in range(2, 35):
        assert_best(mm.topk(x, k), x, k)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_topk_of_any_layout(rng, layout):
    x = laid_out(rng.standard_normal((70, 90), "f4"), layout)
    assert_best(mm.topk(x, 5), x, 5)


@pytest.mark.parametrize("sign", [1, -1])
def test_nan_counts_as_the_largest(sign):
    x = np.array([1, np.copysign(np.nan, sign), np.inf, 2], "f4")
    assert mm.topk(x, 2)[1].tolist() == [1, 2]
    assert mm.topk(x, 4, largest=False)[1].tolist() == [0, 3, 2, 1]
    x = np.array([[np.nan] * 40, [np.nan] * 39 + [np.inf], [-np.inf] * 40, [0.0, -0.0] * 20], "f4")
    for k in (1, 3):
        for largest in (True, False):
            assert_best(mm.topk(x, k, largest=largest), x, k, largest)


@pytest.mark.parametrize("format", [None, "f32", "f16", "int8", "q8_0", "q4_0"])
@pytest.mark.parametrize(("queries", "vectors"), [(1, 30011), (9, 5000), (700, 300)])
def test_topk_of_a_product(rng, format, queries, vectors):
    q, w = (rng.integers(-9, 9, s).astype("f4") for s in ((queries, 256), (vectors, 256)))
    w = mm.pack(w.T, format) if format else w.T
    scores = mm.matmul(q, w)
    for k in (1, 10):
        assert_best(strictly(lambda q, w, k=k: mm.topk(q @ w, k))(q, w), scores, k)
    squares = rng.integers(0, 99, vectors).astype("f4")
    nearest = strictly(lambda q, w, squares: (squares - 2 * (q @ w)).argmin(1))(q, w, squares)
    np.testing.assert_array_equal(nearest, (squares - 2 * scores).argmin(1))


@pytest.mark.parametrize("format", [None, "f32", "int8", "q4_0"])
def test_the_scores_are_never_stored(rng, format):
    q, w = random(rng, (200, 32), "f4"), random(rng, (32, 50_000), "f4")
    w = mm.pack(w, format) if format else w
    for search in (lambda q, w: mm.topk(q @ w, 10), lambda q, w: (1 - 2 * (q @ w)).argmin(-1)):
        fused = strictly(search)
        fused(q, w)
        tracemalloc.start()
        fused(q, w)
        _, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        assert peak < 200 * 50_000 * 4 / 50
