"""`scan` and `while_loop`, against loops written by hand, outside `fuse` and inside."""

import numpy as np
import pytest
from support import assert_alike, needs_posix, random, run_python, strictly

import matmill as mm


def by_hand(step, carry, xs):
    ys = []
    for x in zip(*xs, strict=True) if isinstance(xs, tuple) else xs:
        carry, y = step(carry, x)
        ys.append(np.array(y))
    return carry, np.array(ys)


def assert_native(fused, *given):
    explanation = mm.explain(fused, *given)
    assert "jump" in str(explanation)
    assert len(explanation.plans) == len(explanation.steps) < 30


def recurrent(scan, xs, w):
    def step(h, x):
        h = np.tanh(h @ w + x)
        return h, h * 2

    return scan(step, np.zeros(xs.shape[1]), xs)


def swapping(scan, xs, w):
    return scan(lambda pair, x: ((pair[1], pair[0] + x), pair[0]), (w[0], w[1]), xs[::-1])


def rotating(scan, xs, w):
    return scan(lambda h, x: (h[::-1], h @ x), w[0], xs)


def of_scalars(scan, xs, w):
    return scan(lambda s, x: (0.5 * s + x[0] * x[1], s), np.float64(1), (xs[:, 0], xs[:, 1]))


def nested(scan, xs, w):
    def step(total, x):
        inner, partial = scan(lambda s, row: (s + row @ x, s), total, w)
        return inner / 8, partial

    return scan(step, np.float64(0), xs)


def storing_outside(scan, xs, w):
    counts, before = np.zeros(len(w)), w * 2

    def step(h, x):
        seen = counts @ before
        counts[x.argmax()] += 1
        return h + seen, before[x.argmin()]

    return scan(step, w[0], xs), counts


def in_place(scan, xs, w):
    def step(h, x):
        h += x
        h[0] = h.sum() / 9
        return h, h

    return scan(step, w[0].copy(), xs)


def sorting(scan, xs, w):
    return scan(lambda h, x: (np.sort(h + x), np.cumsum(h)[x.argsort()]), w[0], xs)


SCANS = [recurrent, swapping, rotating, of_scalars, nested, storing_outside, in_place, sorting]


@pytest.mark.parametrize("function", SCANS)
def test_a_scan_gives_what_a_loop_by_hand_does(rng, function):
    fused = strictly(lambda xs, w: function(mm.scan, xs, w))
    for turns, width in ((5, 4), (1, 4), (40, 19), (37, 21)):
        given = random(rng, (turns, width), "f8"), random(rng, (width, width), "f8") / width
        expected = function(by_hand, *given)
        assert_alike(function(mm.scan, *given), expected, 1e-10)
        assert_alike(fused(*given), expected, 1e-10)
    assert_native(fused, *given)


@pytest.mark.parametrize("function", [recurrent, swapping, of_scalars, nested])
def test_a_scan_of_nothing(function):
    given = np.ones((0, 3)), np.ones((3, 3))
    result = function(mm.scan, *given)
    assert len(result[1]) == 0
    assert_alike(strictly(lambda xs, w: function(mm.scan, xs, w))(*given), result)


def test_new_lengths_in_a_range_need_no_planning(rng, plannings):
    w = mm.pack(random(rng, (8, 8), "f8"))
    fused = strictly(lambda xs: recurrent(mm.scan, xs, w))
    for turns in range(70_000, 70_004):
        assert fused(np.ones((turns, 8)))[1].shape == (turns, 8)
    assert len(plannings) == 2


def test_large_turns_on_threads(rng):
    xs, w = random(rng, (6, 300, 200), "f4"), random(rng, (200, 200), "f4") / 20

    def function(xs, w):
        return mm.scan(lambda h, x: (mm.softmax(h @ w + x), (h @ w.T, None)), xs[0] @ w, xs)

    assert_alike(strictly(function)(xs, w), function(xs, w), 1e-4)
    assert_native(strictly(function), xs, w)


def newton(x):
    def body(state):
        turns, root = state
        return turns + 1, (root + x / root) / 2

    return mm.while_loop(lambda state: abs(state[1] ** 2 - x).max() > 1e-9, body, (0, x))


def filling(x):
    out = np.zeros(len(x))

    def body(i):
        out[i] = out[i - 1] / 2 + x[i]
        return i + 1

    return mm.while_loop(lambda i: i < len(x), body, 1), out


def collatz(x):
    def body(state):
        n, turns = state
        return np.where(n % 2, 3 * n + 1, n // 2), turns + 1

    return mm.while_loop(lambda state: state[0] != 1, body, (x.astype(int).sum(), 0))


def test_while_loops():
    assert_alike(newton(np.array([4.0, 9]))[1], np.array([2.0, 3]))
    assert filling(np.array([5.0, 4, 1]))[1].tolist() == [0, 4, 3]
    assert collatz(np.array([27.0])) == (1, 111)
    for function in (newton, filling, collatz):
        fused = strictly(function)
        for x in (np.array([27.0, 2, 7]), np.ones(1), np.arange(1.0, 20), np.arange(1.0, 22)):
            assert_alike(fused(x), function(x))
        assert_native(fused, x)


def test_swapped_bytes_can_be_carried():
    def function(xs):
        return *mm.scan(lambda h, x: (h + x, x), xs[0], xs), np.array(xs), np.asarray(xs, "f8")

    for run in (function, strictly(function)):
        last, *copies = run(xs := np.ones((3, 2), ">f8"))
        assert last.tolist() == [4, 4]
        assert [x.dtype.isnative for x in copies] == [True, False, True]
        assert all((x == 1).all() and not np.shares_memory(x, xs) for x in copies)


def test_the_callers_carry_is_left_alone():
    def function(h, xs):
        return mm.scan(lambda h, x: (np.add(h, x, out=h), None), h, xs)

    for run in (function, strictly(function)):
        last, ys = run(h := np.zeros(2), np.ones((3, 2)))
        assert (last.tolist(), ys, h.tolist()) == ([3, 3], None, [0, 0])
    assert_native(run, h, np.ones((3, 2)))


@pytest.mark.parametrize(
    ("step", "xs", "error", "message"),
    [
        (lambda c, x: (c[1:], x), np.ones(3), ValueError, r"\(2,\) became \(1,\)"),
        (lambda c, x: (c > 0, x), np.ones(3), TypeError, "float64 became bool"),
        (lambda c, x: ((c, c), x), np.ones(3), TypeError, "the same tuple"),
        (lambda c, x: c, np.ones(3), TypeError, "must give a pair"),
        (lambda c, x: (c, x), (np.ones(3), np.ones(4)), ValueError, r"lengths \[3, 4\]"),
        (lambda c, x: (c, x), np.ones(()), ValueError, "at least one axis"),
        (lambda c, x: (c, c[x]), np.arange(3), IndexError, "index 2 is out of bounds"),
    ],
)
def test_errors_name_their_cause(step, xs, error, message):
    for run in (mm.scan, mm.fuse(mm.scan), strictly(mm.scan)):
        with pytest.raises(error, match=message):
            run(step, np.ones(2), xs)


def appending(xs):
    seen = []
    mm.scan(lambda c, x: (c + x, seen.append(c)), xs[0], xs)
    return seen


def counting(xs):
    count = 0

    def body(x):
        nonlocal count
        count += 1
        return x * 2

    return mm.while_loop(lambda x: x.sum() < 20, body, xs[0]), count


def iterating(xs):
    factors = iter(range(9))
    return mm.scan(lambda c, x: (c * next(factors), c), xs[0], xs)


def breaking(xs):
    return mm.scan(lambda c, x: (np.fft.fftshift(c) + x, c), xs[0], xs)


def storing_into_xs(xs):
    own = xs.copy()
    return mm.scan(lambda c, x: (c, np.add(x, c, out=x)), xs[0], own), own


@pytest.mark.parametrize("function", [appending, counting, iterating, breaking, storing_into_xs])
def test_a_step_that_cannot_be_native_runs_in_every_turn(function):
    fused = mm.fuse(function)
    for scale in (1, 99, 2):
        xs = np.arange(12.0).reshape(4, 3) * scale
        assert_alike(fused(xs), function(xs))


def test_strict_says_why_a_loop_is_not_native():
    with pytest.raises(TypeError, match=r"scan cannot be a native loop: fftshift .*test_loops.py:"):
        strictly(breaking)(np.ones((4, 3)))
    with pytest.raises(TypeError, match="changes a variable or an object outside"):
        strictly(counting)(np.ones((4, 3)))


def test_an_effect_outside_happens_in_every_turn():
    seen = []
    fused = mm.fuse(lambda xs: mm.scan(lambda c, x: (c + x, seen.append(x)), 0.0, xs)[0])
    assert [fused(np.arange(3.0)) for _ in range(2)] == [3, 3]
    assert seen == [0, 1, 2] * 2


@needs_posix
def test_ctrl_c_ends_a_native_loop():
    code = """
        import signal
        spin = mm.fuse(lambda x: mm.while_loop(lambda x: x > 0, lambda x: x * 1, x), strict=True)
        spin(np.zeros(()))
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        signal.setitimer(signal.ITIMER_REAL, 0.1)
        try:
            spin(np.ones(()))
        except KeyboardInterrupt:
            print("ended", spin(np.zeros(())))
    """
    assert run_python(code) == "ended 0.0"
