"""The promise of `fuse`, for the Python around the arrays: objects, state, effects and errors."""

import dataclasses
import functools
import gc
import itertools
import math
import random
import sys
import threading
import time
import types
from collections import OrderedDict, UserDict, defaultdict, deque, namedtuple
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import assert_alike, strictly

import matmill as mm
from matmill.jit import compiler

X = np.ones(2)
GAIN = np.zeros(2)


def test_an_array_of_the_body_changes_after_use():
    @strictly
    def function(x):
        s = np.ones(2)
        y = x * s
        s *= 2
        return y + x * s, s

    for _ in range(3):
        y, s = function(X)
        assert (y.tolist(), s.tolist()) == ([3, 3], [2, 2])
        s[:] = 7


@dataclasses.dataclass(frozen=True)
class Frozen:
    w: np.ndarray


class Slotted:
    __slots__ = ("w",)


class Attributes(dict):
    __getattr__ = dict.__getitem__


class Indirect:
    @property
    def w(self):
        return self._w


Pair = namedtuple("Pair", "w other")


def having(kind, name):
    def make(w):
        object.__setattr__(holder := kind(), name, w)
        return holder

    return make


@pytest.mark.parametrize(
    ("hold", "read"),
    [
        *[
            (hold, lambda h: h.w)
            for hold in (
                Frozen,
                having(Slotted, "w"),
                having(Indirect, "_w"),
                lambda w: Pair(w, 1),
                lambda w: Attributes(w=w),
                lambda w: types.SimpleNamespace(w=w),
            )
        ],
        *[
            (lambda w, kind=kind: kind(w=w), lambda h: h["w"])
            for kind in (dict, OrderedDict, UserDict)
        ],
        (lambda w: defaultdict(list, w=w), lambda h: h["w"]),
        (lambda w: deque([([w],)]), lambda h: h[0][0][0]),
        (lambda w: types.SimpleNamespace(w0=w), lambda h: getattr(h, f"w{0}")),
        (lambda w: functools.partial(np.multiply, w), lambda h: h(1)),
    ],
)
def test_arguments_are_opened(hold, read, capsys):
    @strictly
    def function(x, holder):
        print("traced")
        return x @ read(holder)

    for n in (1, 5, 3):
        holder = hold(w := n * np.eye(2))
        assert function(X, holder).tolist() == [n, n]
        assert type(read(holder)) is np.ndarray
        w *= 2
        assert function(X, holder).tolist() == [2 * n, 2 * n]
    assert capsys.readouterr().out == "traced\n"


def test_attributes_of_an_instance_and_of_its_class():
    class Layer:
        shift = np.zeros(2)

        def __init__(self):
            self.rng, self.training, self.repeats = np.random.default_rng(0), False, 1
            self.w, self.scale = np.eye(2), 1.0

        def inner(self, x):
            return x @ self.w * self.scale + self.shift

        @strictly
        def __call__(self, x):
            for _ in range(self.repeats):
                x = self.inner(x)
            return x * self.rng.random(2) if self.training else x

    layer = Layer()
    changes = [
        (layer, "w", 5 * np.eye(2)),
        (layer, "scale", 2.0),
        (Layer, "shift", X),
        (layer, "shift", -X),
        (layer, "repeats", 2),
        (Layer, "inner", lambda self, x: x + 1),
    ]
    for (owner, name, value), expected in zip(changes, [5, 10, 11, 9, 89, 3], strict=True):
        layer(X)
        setattr(owner, name, value)
        assert layer(X)[0] == expected
    assert mm.explain(layer, X).plans
    layer.training = True
    with pytest.raises(TypeError, match="Generator"):
        layer(X)


def test_random_draws_differ(rng):
    def helper():
        return rng.standard_normal(2)

    ticks = itertools.count()
    for function in (
        lambda x, given: x + rng.standard_normal(2),
        lambda x, given: x + given.standard_normal(2),
        lambda x, given: x + helper(),
        lambda x, given: x + np.random.rand(2),
        lambda x, given: x + np.random.default_rng().random(),
        lambda x, given: x + random.random(),
        lambda x, given: x * time.perf_counter_ns(),
        lambda x, given: x + next(ticks),
    ):
        fused = mm.fuse(function)
        assert len({fused(X, rng)[0] for _ in range(5)}) == 5
        assert "unfused" in str(mm.explain(fused, X, rng))
        with pytest.raises(TypeError, match="cannot run as one program"):
            strictly(function)(X, rng)


def test_an_opaque_object_matters_only_if_it_is_used():
    table = {
        "own": lambda x: x + 1,
        "random": lambda x: x + random.random(),
        "lock": threading.Lock(),
    }

    def function(x, name):
        if x.ndim > 1:
            raise TypeError(f"not a vector: {type(x).__name__}")
        return table[name](x)

    assert strictly(function)(X, "own")[0] == 2
    fused = mm.fuse(function)
    assert fused(X, "random")[0] != fused(X, "random")[0]
    assert type(table["lock"]) is type(threading.Lock())


def test_an_argument_is_changed():
    def appends(x, cache):
        cache.append(x * 2)
        return sum(cache)

    def counts(x, state):
        state.step += 1
        state.last = {"y": (x * state.step,)}
        return state

    fused, cache = mm.fuse(appends), []
    assert "changes a list" in str(mm.explain(fused, X, cache))
    with pytest.raises(TypeError, match="changes a list"):
        strictly(appends)(X, cache)
    assert [fused(X, cache)[0] for _ in range(3)] == [2, 4, 6]
    assert_alike(cache, [2 * X] * 3)
    fused, state = mm.fuse(counts), types.SimpleNamespace(step=0)
    for step in (1, 2, 3):
        assert fused(X, state) is state
        assert_alike(vars(state), {"step": step, "last": {"y": (X * step,)}})


def test_outside_arrays_are_read_and_written_in_every_call(monkeypatch):
    monkeypatch.setitem(globals(), "GAIN", gain := np.zeros(2))
    g, total, settings = np.zeros(2), np.zeros(2), {"shift": 0.0}

    def helper(x, default=g):
        return x + default * 2

    @strictly
    def function(x):
        total[...] += x
        return x * (1 + g) + g, x + GAIN * 2, helper(x), x + settings["shift"]

    assert [y[0] for y in function(X)] == [1, 1, 1, 1]
    g += 1
    gain += 2
    settings["shift"] = 7.0
    assert [y[0] for y in function(X)] == [3, 5, 3, 8]
    assert (total[0], globals()["GAIN"] is gain) == (2, True)


def test_a_variable_outside_is_assigned():
    state = np.zeros(2)

    @mm.fuse
    def step(x):
        nonlocal state
        state = state + x
        return state

    assert [step(X)[0] for _ in range(3)] == [1, 2, 3]
    assert type(state) is np.ndarray


@pytest.mark.parametrize("finish", [np.asarray, np.positive, lambda y: y if y[0] else -y, np.sort])
def test_the_body_runs_once(finish):
    calls = []

    @mm.fuse
    def function(x, layers, log):
        calls.append(1)
        log += 1
        for w, b in layers:
            x = x @ w + b
        return finish(x)

    log = np.zeros(1)
    for count in (1, 2, 3):
        assert function(X, zip([2 * np.eye(2)] * 2, [X] * 2, strict=True), log)[0] == 7
        assert len(calls) == log[0] == count


def test_a_masked_array_keeps_its_mask():
    masked = np.ma.array([1.0, 2.0], mask=[0, 1])
    for result in (
        mm.fuse(lambda x: x * 2 + masked)(X),
        mm.fuse(lambda x, m: x * 2 + m)(X, masked),
    ):
        assert result.tolist() == [3, None]


def test_an_update_cannot_grow_its_target():
    @strictly
    def function(x, big):
        y = x * 2
        y += big
        return y

    assert function(X, X)[0] == 3
    with pytest.raises(ValueError, match="non-broadcastable"):
        function(X[:1], X)


def test_a_scalar_is_not_compiled_in(monkeypatch):
    function, w = strictly(lambda x, w, t: x @ w * math.exp(-t) + t), np.eye(2)
    function(X, w, 0.0)
    monkeypatch.setattr(compiler, "_link", None)
    for t in np.linspace(0, 3, 50).tolist():
        np.testing.assert_allclose(function(X, w, t), math.exp(-t) + t)


def test_results_keep_their_identity():
    Output = dataclasses.make_dataclass("Output", ["y", "n"])

    @strictly
    def function(x, given):
        y = x * 2
        return x, given, y, y, y[1:], x[1:], Output(y, x.shape[0])

    for x in (np.ones(2), np.ones(3)):
        same, held, y, again, tail, view, output = function(x, given := [x])
        assert (same is x, held is given, again is y, output.y is y) == (True,) * 4
        assert np.shares_memory(tail, y)
        assert np.shares_memory(view, x)
        assert_alike(output.n, len(x))
    function = strictly(lambda a, b: a + 1 if a is b else a - 1)
    assert [function(X, other)[0] for other in (X, X.copy(), X)] == [2, 0, 2]


@pytest.mark.parametrize("warm", [False, True])
def test_stores_before_an_error_are_made_once(warm):
    @strictly
    def function(x, w, indices, n):
        x += 1
        y = (x @ w)[indices] * (1 / n)
        x += 10
        return y

    good = np.eye(2), np.array([0]), 1
    if warm:
        function(X.copy(), *good)
    for error, arguments, expected in [
        (ValueError, (np.eye(3), *good[1:]), 2),
        (IndexError, (good[0], np.array([2]), 1), 2),
        (ZeroDivisionError, (*good[:2], 0), 2),
    ]:
        with pytest.raises(error):
            function(x := X.copy(), *arguments)
        assert x[0] == expected


def test_the_body_catches_errors():
    def function(x, w, indices):
        try:
            return (x @ w)[indices]
        except (ValueError, IndexError):
            return -x

    fused = mm.fuse(function)
    for n, index in [(3, 0), (2, 0), (2, 5), (3, 0), (2, 1)]:
        arguments = X, np.eye(n), np.array([index])
        assert_alike(fused(*arguments), function(*arguments))


def test_floating_point_errors_that_the_body_asks_for():
    @mm.fuse
    def function(x):
        with np.errstate(divide="raise"):
            return 1 / x

    function(X)
    with pytest.raises(FloatingPointError):
        function(X - 1)


def test_graph_breaks_see_and_keep_aliases():
    def function(x):
        y = x * 2
        view = np.atleast_2d(y)
        y -= y.max()
        np.exp(y, out=y)
        view += 1
        return y / view.sum()

    fused = mm.fuse(function)
    for n in (2, 5, 2):
        assert_alike(fused(np.arange(n, dtype=float)), function(np.arange(n, dtype=float)))
    assert mm.explain(fused, X).plans


def test_strict_names_the_step_and_changes_nothing():
    @strictly
    def function(x):
        x += 1
        try:
            return np.spacing(x)
        except TypeError:
            return x

    with pytest.raises(TypeError, match="spacing would run in Python"):
        function(x := X.copy())
    assert x[0] == 1


def test_a_function_may_have_an_out_of_its_own():
    function, out = strictly(lambda x, out: np.add(x, out, out=out)[:1]), X.copy()
    assert function(X, out=out).tolist() == [2]


def test_other_threads_see_real_values_during_a_trace():
    holder, seen, done = types.SimpleNamespace(w=np.eye(2)), set(), threading.Event()

    def watch():
        while not done.is_set():
            seen.add(float((X @ holder.w + 1)[0]))

    def function(x, holder):
        for _ in range(300):
            x = x @ holder.w
        return x

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        assert all(strictly(function)(X, holder)[0] == 1 for _ in range(5))
    finally:
        done.set()
        watcher.join()
    assert seen == {2.0}


def test_a_body_may_wait_for_threads_that_call_fused_functions():
    double, triple = mm.fuse(lambda x: x * 2), strictly(lambda model: model.w * 3)

    @mm.fuse
    def function(x, model, pool):
        y = x + model.w
        jobs = pool.submit(double, y), pool.submit(triple, model)
        return sum(job.result(timeout=60) for job in jobs)

    with ThreadPoolExecutor(2) as pool:
        for _ in range(2):
            assert function(X, types.SimpleNamespace(w=X), pool).tolist() == [7, 7]


def test_a_body_that_gave_up_passes_its_tracers_on():
    scale = mm.fuse(lambda xs, draw: xs[0] * draw())

    @mm.fuse
    def function(x, draw):
        assert x[0] > 0
        return [scale([X], draw)[0], scale([X], draw)[0], scale([x + 1], float)[0]]

    first, second, zero = function(X, lambda: random.random())
    assert first != second
    assert zero == 0


def test_giving_up_inside_a_loop_over_an_argument():
    @mm.fuse
    def function(x, queue, table):
        for a, b in zip(queue, table.values(), strict=True):
            x = x + a + b if x[0] > 0 else x
        return x

    assert function(X, deque([X, X * 2]), {"a": X, "b": X}).tolist() == [6, 6]


def test_attributes_of_a_fused_function():
    def plain(x):
        return x * function.gain

    plain.gain = np.ones(2)
    function = strictly(plain)
    for gain in (2, 3, 4):
        function.gain[:] = gain
        assert function(X).tolist() == [gain, gain]


def test_the_collector_may_free_an_intermediate_at_any_moment():
    def body(x):
        cycle = [x + 1]
        cycle.append(cycle)
        return x * 2

    def collect_at(moment):
        calls = itertools.count()
        return lambda frame, event, _: event == "call" and next(calls) == moment and gc.collect(0)

    gc.disable()
    try:
        for moment in range(1500):
            fused = strictly(body)
            sys.setprofile(collect_at(moment))
            assert fused(np.ones(1)) == 2
    finally:
        sys.setprofile(None)
        gc.enable()
