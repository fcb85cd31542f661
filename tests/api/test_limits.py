"""Input past a stated limit is refused before any work, and input below it is served."""

import itertools

import numpy as np
import pytest
from support import strictly

import matmill as mm
from matmill.compiler import memory as lifetimes
from matmill.compiler import pipeline as program


def vast(*shape):
    return np.broadcast_to(np.float32(1), shape)


@pytest.mark.parametrize("k", [2**24 + 1, 2**39, 2**59])
def test_k_of_topk(k):
    for topk in (mm.topk, mm.fuse(lambda x, k: mm.topk(x, k))):
        with pytest.raises(ValueError, match="must be at most 16777216"):
            topk(vast(2**60), k)


@pytest.mark.parametrize("side", [2**23, 2**31, 2**40])
@pytest.mark.parametrize(
    "function",
    [
        lambda a, b: mm.matmul(a, b),
        mm.fuse(lambda a, b: a @ b + 1),
        mm.fuse(lambda a, b: (a @ b).T @ (a @ b) @ b.T),
    ],
    ids=["matmul", "result", "intermediate"],
)
def test_arrays_that_no_process_can_hold(function, side):
    with pytest.raises((MemoryError, ValueError), match=r"bytes|too big|allocate"):
        function(vast(side, 2), vast(2, side))


def test_an_arena_that_no_process_can_hold():
    @mm.fuse
    def many(a, b):
        squares = [a @ b + number for number in range(4)]
        return b @ (squares[0] @ squares[1]) @ (squares[2] @ squares[3])

    with pytest.raises(MemoryError, match="intermediates need"):
        many(vast(2**22, 2), vast(2, 2**22))


def test_steps(monkeypatch):
    monkeypatch.setattr(program, "_MOST_STEPS", 10)

    def power(x, count):
        for _ in range(count):
            x = x @ x
        return x

    x = np.eye(3)
    np.testing.assert_array_equal(strictly(power)(x, 10), x)
    with pytest.raises(ValueError, match="11 steps, but may have at most 10"):
        strictly(power)(x, 11)


def test_thousands_of_intermediates_that_live_at_once(rng):
    def wide(x, w):
        products = [(x + number) @ w for number in range(2000)]
        total = x
        for product in reversed(products):
            total = np.clip(total @ w + product, -9, 9) - product[::-1]
        return total

    x, w = rng.integers(-2, 3, (2, 5, 5)).astype("f8")
    np.testing.assert_array_equal(strictly(wide)(x, w), wide(x, w))


@pytest.mark.parametrize("count", [60, 700])
def test_buffers_that_live_together_lie_apart(rng, count):
    sizes, firsts, lives = rng.integers(0, [[5000], [300], [200]], (3, count)).tolist()
    buffers = [
        lifetimes.Buffer(size, first, first + life)
        for size, first, life in zip(sizes, firsts, lives, strict=True)
    ]
    arena = lifetimes.place(buffers, [])
    for a, b in itertools.combinations(buffers, 2):
        if a.first <= b.last and b.first <= a.last:
            assert a.offset + a.size <= b.offset or b.offset + b.size <= a.offset
    peak = max(sum(x.size for x in buffers if x.first <= t <= x.last) for t in range(300))
    assert max(x.offset + x.size for x in buffers) <= arena < 1.3 * peak
