"""Attention against its definition in float64."""

import tracemalloc

import definitions
import numpy as np
import pytest
from support import LAYOUTS, assert_alike, assert_same_bits, each_float, laid_out, random, strictly

import matmill as mm
from matmill.jit.types import bf16, f32

pytestmark = pytest.mark.usefixtures("vector_target")


def operands(rng, heads, groups, queries, keys, d, dv=None, batch=(), dtype="f4"):
    shapes = (heads, queries, d), (groups, keys, d), (groups, keys, d if dv is None else dv)
    return [random(rng, (*batch, *shape), dtype) for shape in shapes]


def check(q, k, v, **options):
    expected = definitions.attention(q, k, v, **options).astype(q.dtype.newbyteorder("="))
    assert_alike(mm.attention(q, k, v, **options), expected, 1e-13 if q.itemsize == 8 else 5e-6)


def column(*values):
    return np.array(values, "f4").reshape(1, -1, 1)


def test_faults_of_other_engines():
    def result(*arrays, **options):
        return mm.attention(*arrays, **options).ravel().tolist()

    two, three, mask = column(0, 0), column(0, 0, 0), np.array([[1, 1], [0, 0]], bool)
    assert result(two, two, column(1, 3), mask=mask) == [2, 0]
    assert result(two, two, column(1, 3), mask=np.where(mask, 0, -np.inf)) == [2, 0]
    assert result(two, three, column(1, 2, 6), causal=True) == [1.5, 3]
    groups = [x.reshape(-1, 1, 1) for x in (column(0, 0, 0, 0), two, column(1, 2))]
    assert result(*groups) == [1, 1, 2, 2]
    assert result(column(0), column(0, np.nan), column(4, np.nan), lengths=1) == [4]


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(
    "sizes",
    [
        *[(1, 1, 1, 1, 1), (2, 2, 5, 3, 7, 3), (12, 12, 16, 16, 32), (4, 2, 33, 70, 24, 50)],
        *[(9, 3, 1, 1300, 64), (2, 1, 2, 700, 128), (3, 3, 1, 513, 80), (2, 2, 300, 300, 64)],
        *[(6, 2, 130, 600, 40), (1, 1, 400, 100, 16), (2, 1, 3, 20, 3000, 700)],
        *[(2, 1, 0, 4, 8), (2, 1, 3, 0, 8), (2, 1, 3, 4, 0, 8), (2, 1, 3, 4, 8, 0)],
    ],
    ids=str,
)
def test_any_sizes(rng, sizes, causal):
    check(*operands(rng, *sizes), causal=causal)


@each_float
@pytest.mark.parametrize("queries", [1, 40])
def test_types(rng, dtype, queries):
    q, k, v = operands(rng, 4, 2, queries, 300, 32, dtype=dtype)
    check(q, k, v, causal=True)
    if dtype.itemsize == 2:
        check(q.astype("f4"), k, v, scale=0.3)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("queries", [1, 21])
def test_any_layout_gives_the_same_bits(rng, layout, queries):
    arrays, mask = operands(rng, 4, 2, queries, 270, 16), rng.random((queries, 270)) < 0.7
    out = laid_out(np.zeros((4, queries, 16), "f4"), layout)
    moved = [laid_out(x, layout) for x in (*arrays, mask)]
    assert mm.attention(*moved[:3], mask=moved[3], out=out) is out
    assert_same_bits(out.astype("f4"), mm.attention(*arrays, mask=mask))


@pytest.mark.parametrize("shape", [(), (600,), (30, 1), (2, 1, 1, 600), (2, 4, 30, 600)], ids=str)
@pytest.mark.parametrize("kind", ["bool", "padding", "f2", "f4", "f8"])
def test_masks(rng, shape, kind):
    kept = rng.random(shape) < 0.6
    if kind == "padding" and shape:
        kept = np.arange(shape[-1]) < rng.integers(0, shape[-1] + 1, (*shape[:-1], 1))
    mask = np.where(kept, rng.random(shape), -np.inf).astype(kind) if "f" in kind else kept
    check(*operands(rng, 4, 2, 30, 600, 16, batch=(2,)), mask=np.asarray(mask), causal=not shape)


@pytest.mark.parametrize("queries", [1, 50])
@pytest.mark.parametrize("causal", [False, True])
def test_keys_past_the_lengths_are_not_read(rng, queries, causal):
    q, k, v = operands(rng, 4, 2, queries, 800, 32, batch=(6,))
    lengths = np.array([0, 1, 37, 256, 257, 800], np.int32)
    expected = definitions.attention(q, k, v, lengths=lengths, causal=causal).astype("f4")
    for x in (k, v):
        for row, length in zip(x, lengths, strict=True):
            row[:, length:] = np.nan
    assert_alike(mm.attention(q, k, v, lengths=lengths, causal=causal), expected)


def test_batches_broadcast(rng):
    q, k, v = operands(rng, 2, 1, 5, 9, 8, batch=(3, 2))
    check(q, k[0], v[:, :1], lengths=np.array([4, 9]))


def test_large_scores_and_nan(rng):
    q, k, v = operands(rng, 1, 1, 4, 600, 8)
    assert_alike(mm.attention(q, k, v, scale=1e20), v[:, (q @ k.mT)[0].argmax(1)])
    q[0, 1, 3] = np.nan
    assert np.isnan(mm.attention(q, k, v)[0]).all(1).tolist() == [False, True, False, False]


def test_a_rows_bits_are_its_own(rng):
    q, k, v = operands(rng, 6, 2, 900, 900, 48)
    whole = mm.attention(q, k, v, causal=True)
    for threads in (1, 2, 7):
        with mm.num_threads(threads):
            for start, stop in ((0, 1), (255, 258), (899, 900), (500, 600)):
                part = mm.attention(q[:, start:stop], k, v, causal=True, lengths=stop)
                assert_same_bits(part, whole[:, start:stop])
    assert_same_bits(mm.attention(q[:1, -1:], k[:1], v[:1]), whole[:1, -1:])


def test_out_may_be_an_input(rng):
    x, _, _ = operands(rng, 2, 2, 300, 1, 16)
    expected = mm.attention(x, x, x)
    assert_same_bits(mm.attention(x, x, x, out=x), expected)


def test_memory_does_not_grow_with_queries_times_keys(rng):
    arrays = operands(rng, 1, 1, 3000, 3000, 8)
    mm.attention(*arrays)
    tracemalloc.start()
    mm.attention(*arrays)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 2 * arrays[0].nbytes


def test_one_more_token_replans_nothing(rng, plannings):
    @strictly
    def decode(x, keys, values, position):
        keys[:, position], values[:, position] = x, 2 * x
        return mm.attention(x, keys, values, lengths=position[-1] + 1)

    x, keys, values = operands(rng, 2, 2, 300, 300, 16)
    expected = definitions.attention(x, x, 2 * x, causal=True).astype("f4")
    for position in range(300):
        token = x[:, position : position + 1]
        result = decode(token, keys, values, np.array([position]))
        assert_alike(result, expected[:, position : position + 1])
        assert_same_bits(mm.attention(token, keys, values, lengths=position + 1), result)
    assert len(plannings) == 2


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"lengths": 6}, ValueError, "a length is 6, but must be from 0 to the 5 keys"),
        ({"lengths": np.array([1, -1])}, ValueError, "a length is -1"),
        ({"lengths": np.array([1, 2**64 - 1], "u8")}, ValueError, "a length is"),
        ({"lengths": 1.0}, TypeError, "lengths is float64"),
        ({"lengths": np.ones(3, int)}, ValueError, r"lengths has shape \(3,\)"),
        ({"mask": np.ones(4, bool)}, ValueError, r"mask has shape \(4,\)"),
        ({"mask": np.ones(5, int)}, TypeError, "mask is int64"),
        ({"q": np.ones((2, 3, 1, 8))}, ValueError, "3 heads cannot share 2 groups"),
        ({"q": np.ones((2, 4, 1, 7))}, ValueError, "q has a d of 7 but k of 8"),
        ({"q": np.ones((3, 4, 1, 8))}, ValueError, "batch axes"),
        ({"q": np.ones((1, 8))}, ValueError, r"\(\.\.\., heads, tokens, d\)"),
        ({"q": np.ones((2, 4, 1, 8), int)}, TypeError, "q is int64"),
        ({"v": np.ones((2, 2, 4, 8))}, ValueError, "k and v differ"),
        ({"v": np.ones((2, 2, 5, 8193))}, ValueError, "the most is 8192"),
        ({"out": np.ones((2, 4, 1, 9))}, ValueError, "out has shape"),
    ],
)
def test_errors_leave_out_as_it_was(rng, change, error, message):
    arguments = dict(zip("qkv", operands(rng, 4, 2, 1, 5, 8, batch=(2,)), strict=True))
    arguments |= {"out": np.ones((2, 4, 1, 8), "f4"), **change}
    for function in (mm.attention, mm.fuse(lambda **arguments: mm.attention(**arguments))):
        with pytest.raises(error, match=message):
            function(**arguments)
        assert (arguments["out"] == 1).all()


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(
    ("lengths", "d"), [([5], 8), ([0, 3, 1, 0], 32), ([17, 600, 2, 48, 1, 9], 24), ([3, 40], 300)]
)
def test_ragged_sequences_have_the_bits_that_they_have_alone(rng, lengths, d, causal):
    arrays = operands(rng, 4, 2, sum(lengths), sum(lengths), d)
    pieces = zip(*(np.split(x, np.cumsum(lengths)[:-1], axis=1) for x in arrays), strict=True)
    expected = np.concatenate([mm.attention(*piece, causal=causal) for piece in pieces], axis=1)
    assert_same_bits(mm.attention(*arrays, lengths=lengths, ragged=True, causal=causal), expected)


def test_ragged_sequences_of_new_sizes(rng):
    @mm.fuse(strict=True)
    def attend(x, lengths):
        return mm.attention(x, x * 2, x + 1, lengths=lengths, ragged=True)

    for lengths in ([4, 9], [20, 1, 7], [1, 25, 3, 2], [30, 0, 0], [250, 3, 3, 3]):
        x, owners = (
            random(rng, (3, sum(lengths), 16), "f4"),
            np.repeat(range(len(lengths)), lengths),
        )
        expected = definitions.attention(x, x * 2, x + 1, mask=owners[:, None] == owners)
        assert_alike(attend(x, np.array(lengths)), expected.astype("f4"))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"lengths": [4, 5]}, "differs from the tokens by -1"),
        ({"lengths": [6, 6]}, "differs from the tokens by 2"),
        ({"lengths": [-2, 6, 6]}, "a length is -2"),
        ({"lengths": 10}, "must list sequences"),
        ({"lengths": np.zeros(0, int)}, "must list sequences"),
        ({}, "needs lengths"),
        ({"lengths": [10], "mask": np.True_}, "no mask"),
        ({"lengths": [10], "activations": "f16"}, "activations"),
    ],
)
def test_ragged_lengths_must_cover_the_tokens(rng, options, message):
    out = np.ones((2, 10, 8), "f4")
    with pytest.raises(ValueError, match=message):
        mm.attention(*operands(rng, 2, 2, 10, 10, 8), ragged=True, out=out, **options)
    assert (out == 1).all()


@pytest.mark.parametrize("dtype", ["f4", "f2", "bfloat16"])
@pytest.mark.parametrize(
    "sizes", [(2, 2, 1, 1, 2, 1), (4, 2, 37, 37, 32), (3, 1, 50, 531, 64, 21), (2, 2, 30, 30, 7)]
)
def test_narrowed_products(float_target, rng, sizes, dtype):
    q, k, v = operands(rng, *sizes, batch=(2,), dtype=dtype)
    q, lengths = q.astype("f4"), np.array([k.shape[-2], (k.shape[-2] - 1) | 1])
    options = {"lengths": lengths, "mask": rng.random(k.shape[-2]) < 0.9, "causal": dtype == "f2"}
    exact = definitions.attention(q, k, v, **options)
    k[1, :, lengths[1] :] = v[1, :, lengths[1] :] = np.nan
    result = mm.attention(q, k, v, activations="bf16", **options)
    assert np.linalg.norm(result - exact) <= 8e-3 * np.linalg.norm(exact)
    has_dot = float_target.dot(bf16, bf16, f32).depth > 1 and q.shape[-1] % 2 == 0
    explained = mm.explain(mm.attention, q, k, v, activations="bf16", **options)
    assert (explained.plans[-1].score_dots[0].dot.lhs == bf16) == has_dot


@pytest.mark.parametrize("sizes", [(2, 2, 30, 30, 7), (2, 2, 1, 40, 32), (1, 1, 20, 20, 258)])
def test_what_is_not_narrowed_keeps_computed_keys_exact(float_target, rng, sizes):
    def attend(q, k, v):
        return mm.attention(q, k * 3, v + 1, activations="bf16")

    given = operands(rng, *sizes)
    assert_same_bits(mm.fuse(attend, strict=True)(*given), attend(*given))


def test_a_narrowed_sequence_has_the_same_bits_in_any_batch(float_target, rng):
    @mm.fuse(strict=True)
    def attend(x, lengths):
        return mm.attention(x, x * 2, x + 1, lengths=lengths, ragged=True, activations="bf16")

    x = random(rng, (2, 303, 32), "f4")
    alone = mm.attention(x[:, :3], x[:, :3] * 2, x[:, :3] + 1, activations="bf16")
    assert_same_bits(attend(x, np.array([3, 300]))[:, :3], alone)
