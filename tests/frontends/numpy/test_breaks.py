"""What is not fused costs only itself, and a function that cannot gain runs undecorated."""

import inspect
import math
import re

import numpy as np
import pytest
import scipy.linalg
from scipy.special import gammaln
from support import assert_alike, strictly

import matmill as mm

X = np.linspace(1, 2, 5000)


def body_runs(capsys):
    return len(capsys.readouterr().out)


def place_of(function, text):
    lines, first = inspect.getsourcelines(function)
    return f"{__file__}:{first + next(n for n, line in enumerate(lines) if text in line)}"


def test_a_foreign_call_leaves_the_rest_fused(rng, capsys):
    def regression(x, y):
        print(end=".")
        kernel = np.exp(-((x[:, None] - x) ** 2)) + 0.1 * np.eye(len(x))
        alpha = scipy.linalg.cho_solve(scipy.linalg.cho_factor(kernel, lower=True), y)
        loss = ((kernel @ alpha - gammaln(y)) ** 2).mean()
        return alpha, float(loss), math.sqrt(loss.item())

    fused, samples = mm.fuse(regression), [rng.random((2, n)) for n in (90, 100, 110)]
    results = [fused(*given) for given in samples]
    assert body_runs(capsys) == 1
    for result, given in zip(results, samples, strict=True):
        np.testing.assert_allclose(np.hstack(result), np.hstack(regression(*given)))
        assert type(result[1]) is float
    explanation = mm.explain(fused, *samples[0])
    assert explanation.plans
    assert f"cho_solve, unfused ({place_of(regression, 'cho_solve')})" in str(explanation)


def test_a_loss_may_follow_a_store_into_an_argument(capsys):
    def descend(w):
        print(end=".")
        w -= 0.1 * w
        return float((w * w).sum())

    fused, ours, theirs = mm.fuse(descend), X.copy(), X.copy()
    assert mm.explain(fused, ours).plans
    capsys.readouterr()
    losses = [fused(ours) for _ in range(3)]
    assert mm.explain(fused, ours).plans
    assert body_runs(capsys) == 0
    np.testing.assert_allclose(losses, [descend(theirs) for _ in range(3)])
    assert_alike(ours, theirs)


def test_a_reason_has_its_file_and_line():
    def converts(x):
        y = x * 2
        return y.tolist()

    def reads(x):
        y = x * 2
        return y + len(re.findall("a", "aa"))

    def stores(x):
        out = np.r_[1.0, 2.0]
        out += x[:2]
        return out

    for function, text in ((converts, "tolist"), (reads, "findall"), (stores, "+=")):
        assert place_of(function, text) in str(mm.explain(mm.fuse(function), X))
        with pytest.raises(TypeError, match=re.escape(place_of(function, text))):
            strictly(function)(X)


def test_new_numbers_and_lengths_need_no_new_trace(capsys):
    def function(x, t):
        print(end=".")
        return x * math.exp(-t) / len(x) + np.zeros(len(x)) + np.full(1, max(t, 2.0))

    fused = mm.fuse(function)
    results = [fused(X[:n], n / 7) for n in range(3, 40)]
    assert body_runs(capsys) == 1
    assert_alike(results, [function(X[:n], n / 7) for n in range(3, 40)])


def test_only_calls_are_redirected():
    def function(x):
        kinds = {float: 1, len: 2}
        own = lambda len: len(x)  # noqa: E731
        return x.astype(float) * kinds[float] * kinds[len] * own(np.sum), isinstance(len(x), int)

    assert_alike(strictly(function)(X), function(X))


def test_a_function_that_keeps_being_traced_runs_undecorated(plannings):
    def smooth(x):
        total = 0
        for value in x:
            total = 0.9 * total + value
        return total

    fused = mm.fuse(smooth)
    for n in range(100, 140):
        assert_alike(fused(X[:n]), smooth(X[:n]))
    assert len(plannings) == 3
    assert "traced again in too many" in str(mm.explain(fused, X[:50]))
    for _ in range(100_000):
        fused(X[:4])
    assert mm.explain(fused, X[:4]).plans


def test_pieces_that_are_too_small_run_undecorated():
    def function(a):
        for _ in range(30):
            a = np.spacing(a) + 1
        return a

    fused = mm.fuse(function)
    assert_alike(fused(X[:3]), function(X[:3]))
    assert "too small to pay" in str(mm.explain(fused, X[:3]))
    assert mm.explain(fused, np.ones(100_000)).plans


def test_a_branch_on_a_value_is_checked_in_every_call(capsys):
    def function(x):
        print(end=".")
        if (x * x).sum() < 0.5:
            raise ValueError("too small")
        return np.exp(x) if x.max() > 0 else np.tanh(x)

    fused = mm.fuse(function)
    assert_alike([fused(X), fused(X + 1)], [np.exp(X), np.exp(X + 1)])
    assert body_runs(capsys) == 1
    with pytest.raises(ValueError, match="too small"):
        fused(X * 0)
    for sign in [1, -1] * 5000:
        assert_alike(fused(sign * X)[0], np.exp(X[0]) if sign > 0 else np.tanh(-X[0]))
    assert body_runs(capsys) > 5000


def test_constants_are_worked_on_once_and_are_the_callers_to_change():
    def function(x):
        weights = np.linalg.inv(np.eye(len(x))) * [n for n in np.arange(len(x)) if n >= 0]
        return x @ weights, weights, np.zeros((600, 600))

    fused = strictly(function)
    for _ in range(2):
        assert_alike(result := fused(X[:4]), function(X[:4]))
        result[1][:] = result[2][:] = 1


def test_an_array_with_an_untraced_view_is_not_given_to_the_graph():
    def function(x):
        out = np.zeros(3)
        flat = out.flat
        out += x[:3]
        flat[0] = 7
        return out

    fused = mm.fuse(function)
    assert_alike([fused(X), fused(-X)], [function(X), function(-X)])


def test_zeros_that_are_returned_are_not_written():
    def function(x):
        out = np.zeros((2000, 2000))
        out[7, :5] = (x * 2).reshape(5, -1).sum(1) @ np.eye(5)
        return out

    assert_alike(strictly(function)(X), function(X))
    assert not mm.explain(strictly(lambda: np.zeros((3000, 3000)))).plans


@pytest.mark.parametrize("dtype", ["m8[m]", "O", "U3", "g"])
def test_the_body_may_make_arrays_of_types_without_kernels(dtype):
    def shifted(x):
        out = np.zeros(len(x), x.dtype)
        out[1:] = x[:-1]
        return out, np.diag(x), np.append(x, x[:1])

    fused = mm.fuse(shifted)
    for x in (np.arange(n).astype(dtype) for n in (3, 4, 3)):
        for result, expected in zip(fused(x), shifted(x), strict=True):
            np.testing.assert_array_equal(result, expected, strict=True)
