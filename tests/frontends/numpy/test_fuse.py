"""`fuse` against the undecorated function."""

import math
import pickle
import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import (
    FLOATS,
    LAYOUTS,
    PACKINGS,
    assert_alike,
    draws,
    laid_out,
    only_elements_were_written,
    packed,
    random,
    strictly,
)

import matmill as mm
from matmill.frontends.numpy.costs import Costs


def in_float64(function, *arguments):
    def wide(x):
        return x.unpack(float) if isinstance(x, mm.Packed) else np.asarray(x, float)

    return function(*map(wide, arguments))


def shape_of(function, *arguments, **options):
    """ "K" for each job, and "p" for each step in Python."""
    steps = mm.explain(function, *arguments, **options).steps
    return "".join("p" if isinstance(step, str) else "K" for step in steps)


UNARY = [
    *(np.negative, np.abs, np.tanh, mm.relu, mm.gelu, mm.silu, mm.sigmoid),
    lambda x: mm.gelu(x, "tanh"),
    lambda x: mm.leaky_relu(x, 0.1),
    lambda x: np.exp(np.clip(x, -2, 1)),
    lambda x: np.log(1 + x**2),
    lambda x: np.sqrt(abs(x) + 1),
    lambda x: 0.5 - np.tanh(x) ** 3,
    lambda x: 2 / (2 + abs(x)),
]
BINARY = [
    *(np.add, np.subtract, np.minimum, np.maximum),
    lambda x, y: x * np.tanh(y),
    lambda x, y: x / (1 + y * y),
    lambda x, y: np.where(x > y, x - y, 0.5 * (y - x)),
]
trees = st.recursive(
    st.integers(0, 6),
    lambda t: st.tuples(st.sampled_from(UNARY), t) | st.tuples(st.sampled_from(BINARY), t, t),
    max_leaves=6,
)


@settings(max_examples=draws(25))
@given(first=trees, second=trees, data=st.data())
def test_random_expressions(vector_target, first, second, data):
    def function(x, w, h, u, *others):
        leaves = (x @ w, h @ u, *others)

        def evaluate(tree):
            return leaves[tree] if isinstance(tree, int) else tree[0](*map(evaluate, tree[1:]))

        return evaluate(first) + leaves[0], evaluate(second) * leaves[-2]

    rng = np.random.default_rng(0)
    m, k, n = (data.draw(st.sampled_from([1, 3, 20, 150])) for _ in range(3))
    dtype = data.draw(st.sampled_from(["f4", "f8"]))

    def draw(*shape, scale=1.0):
        values = (rng.standard_normal(shape) * scale).astype(dtype)
        return laid_out(values, data.draw(st.sampled_from(LAYOUTS)))

    factors = [
        *packed(draw(2, m, k), draw(k, n, scale=k**-0.5), data.draw(st.sampled_from(PACKINGS))),
        *packed(draw(2, m, 7), draw(7, n, scale=0.4), data.draw(st.sampled_from(PACKINGS))),
    ]
    arguments = (*factors, draw(n), draw(m, 1), draw(2, 1, 1), draw(2, m, n), 0.75)
    outs = draw(2, m, n), draw(2, m, n)
    strictly(function)(*arguments, out=outs)
    for out, expected in zip(outs, in_float64(function, *arguments), strict=True):
        np.testing.assert_allclose(out, expected, atol=1e-4 if dtype == "f4" else 1e-12, rtol=1e-5)
        assert only_elements_were_written(out)


@strictly
def block(x, w1, b1, w2, b2):
    return mm.gelu(x @ w1 + b1) @ w2 + b2 + x


@pytest.mark.parametrize("dtype", FLOATS[::2], ids=str)
def test_a_whole_block_is_two_kernels(vector_target, rng, dtype):
    x, w1, b1, w2, b2 = (random(rng, s, dtype) for s in ((70, 48), (48, 200), 200, (200, 48), 48))
    arguments = (x, mm.pack(w1), b1, w2, b2)
    result = block(*arguments)
    assert result.dtype == dtype
    expected = in_float64(block.__wrapped__, *arguments)
    assert abs(result - expected).max() <= max(np.finfo(dtype).eps * abs(expected).max(), 2e-4)
    assert shape_of(block, *arguments) == "KK"


def softmax(x, w):
    scores = x @ w / math.sqrt(x.shape[-1])
    weights = np.exp(scores - scores.max(axis=-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


def halves(x, w):
    gate, up = np.split(x @ w, 2, axis=-1)
    return mm.silu(gate) * up


def accumulates(x, w):
    y = x @ w
    y += 1
    y *= y
    return y


def writes(x, w):
    y = x @ w
    y[0] = 0
    return y


def aliases(x, w):
    y = x @ w
    view = y.T
    y += 1
    return view


@pytest.mark.parametrize(
    ("function", "steps"),
    [
        (lambda x, w: mm.silu(x @ w) * (x @ w[::-1]), "K"),
        (lambda x, w: x @ w + np.outer(x[:, 0], w[0]), "K"),
        (lambda x, w: (w.T @ x.T).T + 1, "K"),
        (lambda x, w: (x @ w).reshape(x.shape[0], 2, -1) * 2, "K"),
        (lambda x, w: x[0] @ w + x @ w, "KK"),
        (lambda x, w: np.dot(x, w[:, 0]) ** -2 + np.spacing(x[:, 0]), "KpK"),
        (lambda x, w: x @ w + np.spacing(w)[0], "pK"),
        (lambda x, w: x[0] @ x[1] * 2, "K"),
        (lambda x, w: ((y := x @ w) * 2) @ w.T @ w + y, "KKK"),
        (lambda x, w: sum(x @ w * i for i in range(6)), "KKK"),
        (lambda x, w: (x * np.longdouble(2)) @ w + [1] * 10, "ppp"),
        (lambda x, w: (x @ w)[x @ w > 0] + 1, "KKKKKK"),
        (lambda x, w: np.asarray(x) @ w, "K"),
        (lambda x, w: mm.matmul(x, w, bias=w[0], activation="relu").clip(max=1), "K"),
        (lambda x, w: np.concatenate([x @ w + 1, mm.relu(x @ w)]), "KK"),
        (softmax, "KK"),
        (halves, "KK"),
        (accumulates, "K"),
        (writes, "KK"),
        (aliases, "K"),
    ],
)
def test_where_the_cuts_are(rng, monkeypatch, function, steps):
    monkeypatch.setattr(Costs, "pays", True)
    fused = mm.fuse(function, strict="p" not in steps)
    for m, k in [(5, 8), (31, 8), (2, 3)]:
        x, w = random(rng, (m, k), "f8"), random(rng, (k, 10), "f8")
        np.testing.assert_allclose(fused(x, w), function(x, w), rtol=1e-9, strict=True)
    assert shape_of(fused, x, w) == steps


@pytest.mark.parametrize("dtype", ["f2", "bfloat16", "f4", "i1", "u2", "i8"])
def test_types_and_integer_results_are_numpys(dtype):
    def function(x, w, scale, column):
        y = mm.matmul(x, w)
        return y * scale + 3, y / 2, y > 300, y + column, np.clip(y, 0, 1000), y.astype("i2") ** 2

    x, w = (np.arange(12).reshape(3, 4) % 5).astype(dtype), np.full((4, 19), 11, dtype)
    arguments = (x, w, 2, np.arange(3, dtype="i2")[:, None])
    for result, expected in zip(strictly(function)(*arguments), function(*arguments), strict=True):
        assert result.dtype == expected.dtype
        tolerance = 2**-7 if result.dtype == "bfloat16" else 0
        np.testing.assert_allclose(result.astype(float), expected.astype(float), rtol=tolerance)


@pytest.mark.parametrize("dtype", FLOATS[:2], ids=str)
@pytest.mark.parametrize(
    "function",
    [
        lambda x: (x * 10).astype(int),
        lambda x: np.floor(x * 0.3 * 100),
        lambda x: np.minimum(x * x, x * x / x),
        lambda x: (x * x).astype("f4") > 1e5,
        lambda x: x + x * x - x * x,
        lambda x: x[:, None] @ x[None] - x * x,
        lambda x: np.concatenate([x * x, np.zeros(1, "f8")]),
        lambda x: (x * 10 == 1, (x + 4096).argmax(), x**-2, (x * x).sum()),
    ],
)
def test_each_operation_rounds_a_half(vector_target, function, dtype):
    x = np.array([0.1, 0.2, 0.9, 1e-4, 300, 1000], dtype)
    with np.errstate(all="ignore"):
        assert_alike(strictly(function)(x), function(x), tolerance=0)


@pytest.mark.parametrize("value", [np.sqrt(2), np.float16(3), np.int8(-4), np.True_, 2.5])
@pytest.mark.parametrize("dtype", ["f2", "f4", "f8", "c8", ">f4"])
def test_a_stored_scalar_is_converted(value, dtype):
    def given(a, indices, value):
        a[indices] = value

    def named(a, indices, _):
        a[:, indices] = value

    for function in (given, named):
        result, expected = np.zeros((2, 4, 4), dtype)
        strictly(function)(result, np.array([0, 2]), value)
        function(expected, np.array([0, 2]), value)
        assert_alike(result, expected, tolerance=0)


def test_it_is_traced_once_for_all_sizes_and_scalars(capsys):
    @strictly
    def gemm(alpha, x, w, beta, y):
        print(x.dtype)
        return alpha * (x @ w) / x.shape[1] + (1 - beta) * y

    for n in range(1, 5):
        result = gemm(n / 2, np.ones((n, n), "f4"), np.ones((n, 3), "f4"), n, np.ones(3, "f4"))
        np.testing.assert_array_equal(result, np.full((n, 3), 1 - n / 2, "f4"), strict=True)
    gemm(1.0, np.ones((2, 2)), np.ones((2, 3)), 1, np.ones(3))
    assert capsys.readouterr().out.split() == ["float32", "float64"]


def test_branching():
    on_scalar = strictly(lambda x, n, mode="": x * n if n > 0 or mode else -x)
    assert [on_scalar(np.ones(1), n)[0] for n in (2, -1, 3)] == [2, -1, 3]
    assert on_scalar(np.ones(1), -4, mode="always")[0] == -4

    def on_value(x):
        return x if x > 0 else -x

    assert [mm.fuse(on_value)(np.full(1, n))[0] for n in (2, -3)] == [2, 3]
    with pytest.raises(TypeError, match="branches on an array"):
        strictly(on_value)(np.ones(1))


def test_in_place_needs_no_temporary(vector_target, rng):
    gemm = strictly(lambda alpha, x, w, beta, y: alpha * (x @ w) + beta * y + x[:, :1] * w[0])
    x, w, y = (random(rng, shape, "f4") for shape in ((700, 30), (30, 900), (700, 900)))
    gemm(1.0, x, w, 1.0, y, out=y)
    expected = in_float64(gemm.__wrapped__, 2, x, w, 0.5, y)
    tracemalloc.start()
    assert gemm(2.0, x, w, 0.5, y, out=y) is y
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < y.nbytes / 50
    np.testing.assert_allclose(y, expected, atol=1e-4)


@pytest.mark.parametrize(
    "function",
    [
        lambda x, w: x @ w + x,
        lambda x, w: w @ w + x[::-1],
        lambda x, w: (w @ w + x, x[:, :1] * 2),
        lambda x, w: (w @ w, x),
    ],
)
def test_out_may_overlap_any_input(rng, function):
    x, w = random(rng, (300, 300), "f8"), random(rng, (300, 300), "f8")
    expected = function(x.copy(), w)
    expected = expected if isinstance(expected, tuple) else (expected,)
    outs = (x, *map(np.empty_like, expected[1:]))
    strictly(function)(x, w, out=outs)
    for out, values in zip(outs, expected, strict=True):
        np.testing.assert_allclose(out, values, atol=1e-11)


def test_methods_containers_nesting_and_pickles(rng):
    class Layer:
        gain = 3

        @strictly
        def __call__(self, x, weights):
            return {"y": block(x, *weights["block"]) * self.gain, "empty": x[:0] + 1}

    x, *weights = (random(rng, shape, "f8") for shape in ((3, 4), (4, 5), 5, (5, 4), 4))
    result = Layer()(x, weights={"block": weights})
    np.testing.assert_allclose(result["y"], 3 * block.__wrapped__(x, *weights))
    assert result["empty"].shape == (0, 4)
    assert pickle.loads(pickle.dumps(block)) is block
    np.testing.assert_allclose(
        pickle.loads(pickle.dumps(mm.fuse(softmax)))(x, x.T), softmax(x, x.T)
    )


def test_long_expressions_are_cut_and_endless_ones_refused():
    def chain(x, terms):
        for term in terms:
            x = x * 0.5 + term
        return x

    terms = [np.full(3, float(i)) for i in range(200)]
    np.testing.assert_allclose(strictly(chain)(terms[1], terms), chain(terms[1], terms))
    with pytest.raises(ValueError, match="more than 100000 operations"):
        strictly(lambda x: chain(x, range(10**9)))(terms[0])


def test_more_operations_than_a_trace_takes_run_undecorated():
    def settle(y):
        for _ in range(60_000):
            y = y * 0.5 + 1
        return y

    np.testing.assert_array_equal(mm.fuse(settle)(np.zeros(3)), [2, 2, 2])


def test_errors_name_their_cause_and_leave_out_alone():
    function, x = strictly(lambda x, w, b: x @ w + b), np.ones((2, 3))
    out = np.zeros((2, 2))
    function(x, x.T, out)
    for error, message, arguments, target in [
        (ValueError, "3 columns but b has 2 rows", (x, x, out), out),
        (ValueError, "do not broadcast", (x, x.T, x), out),
        (ValueError, "out has shape", (x, x.T, out), out[:1]),
        (ValueError, "2 arrays", (x, x.T, out), (out[0], out[1])),
        (TypeError, "does not fit", (x, x.T, out), out.view(int)),
    ]:
        with pytest.raises(error, match=message):
            function(*arguments, out=target)
    assert not out.any()
    with pytest.raises(TypeError, match="gelu: it has no kernel for complex128"):
        mm.gelu(x * 1j)
    with pytest.raises(ValueError, match="activation is 'swish', but must be one of"):
        mm.matmul(x, x.T, activation="swish")
