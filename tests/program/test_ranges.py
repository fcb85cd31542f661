"""Programs that serve a whole range of sizes."""

import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from definitions import attention
from memory import beside_protected_page
from numpy.lib.stride_tricks import sliding_window_view
from support import assert_alike, assert_same_bits, random, strictly

import matmill as mm
from matmill.jit import compiler
from matmill.layout.sizes import range_of
from matmill.targets import host

_RNG = np.random.default_rng(0)
W, TABLE, FILTER = (random(_RNG, shape, "f4") for shape in ((32, 96), (600, 32), (16, 16, 3, 3)))
PACKED, PACKED_FILTER = mm.pack(W), mm.pack_conv(FILTER)


def heads(x):
    b, n, _ = x.shape
    q, k, v = np.split((x @ PACKED).reshape(b, n, 12, 8).swapaxes(1, 2), 3, axis=1)
    return mm.layer_norm(mm.attention(q, k, v, causal=True).swapaxes(1, 2).reshape(b, n, -1) + x)


def by_hand(x):
    scores = x @ x[::-1].mT / np.sqrt(x.shape[1])
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True) @ x


def stored(x):
    y = np.zeros_like(x)
    y[:, 1:] = x[:, :-1] * 2
    y[:, : x.shape[1] // 2] += 1
    return y


def convolved(x):
    image = np.broadcast_to(x[None, :, :, :16], (2, *x.shape[:2], 16)).transpose(0, 3, 1, 2)
    return mm.conv(mm.conv(image * 1, PACKED_FILTER, padding=1), PACKED_FILTER, stride=2, padding=1)


#: Of an array of (batch, length, 32).
FUNCTIONS = {
    "standardized": lambda x: (x - x.mean()) / x.std(),
    "a layer": lambda x: mm.gelu(x @ PACKED + W[0]),
    "plain weights": lambda x: x @ W,
    "attention": heads,
    "attention by hand": by_hand,
    "a mean over tokens": lambda x: (x * x).sum(1) / x.shape[1] + x.max(1),
    "positions": lambda x: x + TABLE[: x.shape[1]],
    "a look-up": lambda x: TABLE[(x[..., 0] > 0).astype(int)],
    "a join": lambda x: np.concatenate([x, x[:, -1:] * 2, x[:, 1:]], 1),
    "padding": lambda x: np.pad(x, [(0, 0), (1, 2), (0, 0)]),
    "a transpose": lambda x: x.transpose(2, 0, 1).copy(),
    "stores": stored,
    "a contraction": lambda x: np.einsum("bnd,bme->bde", x, x[:, ::-1] + 1) / x.size,
    "a Gram matrix": lambda x: (y := x.reshape(-1, 32)).T @ y / y.shape[0],
    "a search": lambda x: (x @ TABLE[0]).argmax(-1),
    "windows": lambda x: sliding_window_view(x, 3, axis=1).max(-1),
    "a convolution": convolved,
    "sizes": lambda x: (x.shape, x.size // 3, x.shape[1] ** -0.5),
}
each_function = pytest.mark.parametrize("function", FUNCTIONS.values(), ids=FUNCTIONS)


def outcome(function, x):
    try:
        return function(x)
    except (ValueError, ZeroDivisionError) as error:
        return type(error)


def check(fused, function, rng, batch, length):
    x = beside_protected_page(random(rng, (batch, length, 32), "f4"))
    with np.errstate(all="ignore"):
        assert_alike(outcome(fused, x), outcome(function, x), 2e-3)


@pytest.mark.parametrize("l1", [32 << 10, 48 << 10])  # It decides where k is cut.
@each_function
def test_a_known_range_needs_no_plan_and_no_kernel(function, l1, rng, plannings, monkeypatch):
    caches = host.caches()._replace(l1=l1)
    monkeypatch.setattr(host, "caches", lambda: caches)
    fused = strictly(function)
    for batch, length in ((5, 70), (6, 100)):
        check(fused, function, rng, batch, length)
    inputs = [random(rng, (5 + length % 4, length, 32), "f4") for length in range(65, 129)]
    before = len(plannings), compiler.linked_kernels()
    results = list(map(fused, inputs))
    assert (len(plannings), compiler.linked_kernels()) == before
    for result, x in zip(results, inputs, strict=True):
        assert_alike(result, function(x), 2e-3)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@each_function
def test_sizes_of_zero_and_one_and_the_ends_of_ranges(function, rng):
    fused = mm.fuse(function)
    lengths = [3, 4, 0, 1, 2, 5, 8, 9, 12, 16, 17, 32, 33, 1]
    for batch, length in zip([3, 4, 4, 3, 3, 0, 1, 3, 4, 3, 4, 3, 4, 1], lengths, strict=True):
        check(fused, function, rng, batch, length)


def test_ranges():
    ends = [(0, 0), (1, 1), (2, 2), (3, 4), (3, 4), (5, 8), (5, 8), (9, 16)]
    assert [range_of(size) for size in (0, 1, 2, 3, 4, 5, 8, 9)] == ends


def test_symbols_broadcast_as_their_values_do(rng):
    def function(a, b):
        return a[:, None] * b + a[:, None].sum(0)

    fused = strictly(function)
    shapes = [(20, (20, 20)), (24, (24, 30)), (1, (22, 22)), (21, (1, 21)), (23, (22, 23))]
    for length, shape in [*shapes, (19, (19, 1)), (27, (27, 27)), (18, (25, 18)), *shapes]:
        a, b = random(rng, length, "f4"), random(rng, shape, "f4")
        assert_alike(*(outcome(lambda a, f=f, b=b: f(a, b), a) for f in (fused, function)), 1e-4)


def test_any_start_of_a_slice_has_one_program(rng, plannings):
    x, fused = random(rng, (5000, 8), "f4"), strictly(lambda x, i: x[i : i + 64] * 2)
    for start in rng.integers(0, 4900, 200).tolist():
        assert_alike(fused(x, start), x[start : start + 64] * 2)
    assert len(plannings) == 2
    for start in (0, 4936, 4937, 4999, 5000, 9000, -70, -64, -1, -9000, 2**40, 2**70, np.int8(3)):
        assert_alike(fused(x, start), x[start : start + 64] * 2)


def test_a_cache_that_is_sliced_by_its_length(rng, plannings):
    def step(q, cache, n):
        cache[:, n] = q[:, 0]
        return mm.attention(q, cache[:, : n + 1], cache[:, : n + 1])

    fused, cache, expected = strictly(step), *np.zeros((2, 2, 600, 16), "f4")
    for n in range(600):
        q = random(rng, (2, 1, 16), "f4")
        expected[:, n] = q[:, 0]
        keys = expected[:, : n + 1]
        assert np.allclose(fused(q, cache, n), attention(q, keys, keys), atol=1e-4)
    assert len(plannings) < 30


def test_a_branch_on_a_size_is_taken_anew_without_planning(rng, plannings):
    def function(x):
        return x + 1 if x.shape[0] % 3 else x * 2

    fused = strictly(function)
    for length in range(513, 1025):
        x = random(rng, length, "f4")
        assert_alike(fused(x), function(x))
    assert len(plannings) <= 4


def test_an_error_names_the_length_of_its_own_call():
    fused = strictly(lambda x, i: x[i])
    for length in (20, 21, 22):
        assert fused(np.arange(length), np.array([-1])) == length - 1
        with pytest.raises(IndexError, match=f"index {length} is out of .* with size {length}$"):
            fused(np.arange(length), np.array([length]))


@pytest.mark.parametrize("format", [None, "bf16", "int8", "q4_0"])
def test_a_row_has_the_same_bits_in_every_range(format, rng, target):
    x, w = random(rng, (70, 256), "f4"), mm.pack(random(rng, (256, 100), "f4"), format)
    fused, whole = strictly(lambda x, w: x @ w), x @ w
    for rows in (70, 65, 69, 1, 5, 6, 9, 11, 16):
        with mm.num_threads(1 + rows % 2):
            assert_same_bits(fused(x[:rows], w), whole[:rows])


def test_threads_call_one_program_with_other_sizes(rng):
    fused, inputs = strictly(heads), [random(rng, (3, n, 32), "f4") for n in range(17, 65)]
    expected = list(map(heads, inputs))
    with ThreadPoolExecutor(8) as pool:
        for result, wanted in zip(pool.map(fused, inputs * 10), expected * 10, strict=True):
            assert_alike(result, wanted, 1e-4)


def test_no_memory_is_kept_for_a_size():
    x, fused = np.ones(4000, "f4"), strictly(lambda x: (x - x.mean()) * 2)
    for length in (2100, 2101):
        fused(x[:length])
    tracemalloc.start()
    for length in range(2102, 4000):
        fused(x[:length])
        fused(x[:length])
    kept, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert kept < 50_000


def test_an_integer_that_pads_three_axes(rng):
    """Until its range is known, the padded size has a bound beyond 64 bits."""

    def windows(x, n):
        return np.lib.stride_tricks.sliding_window_view(np.pad(x, n), n, 0).sum(-1)

    fused = mm.fuse(windows, strict=True)
    for shape, n in (((3, 9, 20), 1), ((5, 2, 40), 2), ((8, 4, 78), 3), ((7, 3, 70), 4)):
        x = rng.integers(9, size=shape)
        np.testing.assert_array_equal(fused(x, n), windows(x, n), strict=True)
