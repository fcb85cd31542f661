"""The promise of `fuse`, for what lies outside the body: names, effects and others' objects."""

import abc
import dataclasses
import enum
import functools
import gc
import math
import signal
import sys
import threading
import types
import typing
from collections import OrderedDict, defaultdict, deque

import numpy as np
import pytest
from support import assert_alike, needs_posix, strictly

import matmill as mm

X = np.ones(2)
K = 1.0
settings = types.ModuleType("settings")


def scaled(x):
    return x * K


def is_fused(function, *arguments):
    return "unfused" not in str(mm.explain(function, *arguments))


class Base:
    def __init_subclass__(cls):
        cls.registry = [*getattr(cls, "registry", ()), cls.__name__]

    def step(self, x):
        return x * K


class Layer(Base):
    def step(self, x):
        return super().step(x) + 0

    def old_style(self, x):
        return super(Layer, self).step(x) if isinstance(self, Base | int) else None  # noqa: UP008

    @property
    def gain(self):
        return K

    @staticmethod
    def static(x):
        return x * K

    @classmethod
    def made(cls):
        return cls()

    def __call__(self, x):
        return x * K


class Abstract(abc.ABC, typing.Generic[typing.AnyStr]):
    @abc.abstractmethod
    def step(self, x): ...


@dataclasses.dataclass(frozen=True, slots=True)
class Concrete(Abstract[str]):
    shift: float = 0.0

    def step(self, x):
        return x * K + self.shift


class Pair(typing.NamedTuple):
    x: np.ndarray
    shift: float

    def step(self):
        return self.x * K + self.shift


LAYER, CONCRETE, INNER = Layer(), Concrete(), mm.fuse(scaled)
PARTIAL, BOUND, TABLE = functools.partial(scaled), LAYER.step, {Layer: scaled}
READERS = {
    "itself": lambda x: x * K,
    "a function": lambda x: scaled(x),
    "a fused one": lambda x: INNER(x),
    "a partial": lambda x: PARTIAL(x),
    "a default": lambda x, f=scaled: f(x),
    "a comprehension": lambda x: sum([x * K for _ in range(1)]),
    "a module": lambda x: x * settings.K,
    "a module's function": lambda x: settings.scaled(x),
    "a method": lambda x: LAYER.step(x),
    "a bound method": lambda x: BOUND(x),
    "super with arguments": lambda x: LAYER.old_style(x),
    "a property": lambda x: x * LAYER.gain,
    "a static method": lambda x: Layer.static(x),
    "a class method": lambda x: Layer.made()(x),
    "a special method": lambda x: LAYER(x),
    "a class as a key": lambda x: TABLE[LAYER.__class__](x),
    "slots": lambda x: CONCRETE.step(x) if isinstance(CONCRETE, Abstract) else None,
    "a named tuple": lambda x: Pair(x, 0.0).step(),
}


@pytest.mark.parametrize("function", READERS.values(), ids=READERS)
def test_a_name_is_read_in_every_call(function, monkeypatch):
    fused, settings.scaled = strictly(function), scaled
    for value in (1, 2, 3, 4.0, 0.0, -0.0, np.float32(5), np.full(2, 6.0), np.full(2, 7.0), True):
        monkeypatch.setitem(globals(), "K", value)
        settings.K = value
        for _ in range(2):
            assert_alike(result := fused(X), X * value)
            assert_alike(np.signbit(result), np.signbit(function(X)))
    assert Layer.registry == ["Layer"]


def test_a_descent_whose_weight_is_bound_again(capsys):
    w, rate = np.zeros(2), 0.25

    @strictly
    def stepped():
        print("traced")
        return w - rate * 2 * (w - 2)

    for _ in range(200):
        w, rate = stepped(), rate * 0.999
    assert_alike(w, np.full(2, 2.0))
    assert capsys.readouterr().out.count("traced") == 2


def test_code_is_bound_again(monkeypatch):
    def helper(x, shift=1):
        return x + shift

    class Child(Layer):
        pass

    child = Child()
    fused = strictly(lambda x: helper(abs(np.negative(child.step(x)))) * math.pi)
    changes = [
        (lambda: None, 2),
        (lambda: setattr(helper, "__defaults__", (2,)), 3),
        (lambda: setattr(helper, "__code__", (lambda x, shift: x * shift).__code__), 2),
        (lambda: monkeypatch.setitem(globals(), "abs", lambda x: x), -2),
        (lambda: monkeypatch.setattr(np, "negative", np.square), 2),
        (lambda: setattr(Child, "step", lambda self, x: x * 3), 18),
    ]
    for change, expected in changes:
        change()
        assert fused(X)[0] == expected * math.pi
    monkeypatch.setattr(math, "pi", 1.0)
    assert fused(X)[0] == 18
    monkeypatch.delitem(globals(), "math")
    with pytest.raises(NameError):
        fused(X)


class Mode(enum.Enum):
    PLAIN, SCALED = range(2)

    def applied(self, x):
        return x * K if self is Mode.SCALED else x


def test_the_methods_of_an_enum(monkeypatch):
    fused = mm.fuse(lambda x, mode: mode.applied(x) + isinstance(mode, Mode))
    assert is_fused(fused, X, Mode.PLAIN)
    for value in (2.0, 3.0, np.full(2, 4.0), np.full(2, 5.0)):
        monkeypatch.setitem(globals(), "K", value)
        assert_alike(fused(X, Mode.SCALED), X * value + 1)


def world():
    """Objects of all kinds, and functions that each change some."""
    module, count, last = types.ModuleType("module"), 0, None

    class Counted:
        made = 0

        def __init__(self, y):
            Counted.made += 1
            self.y = y

        @functools.cached_property  # noqa: TID251
        def double(self):
            return self.y * 2

    def helper():
        helper.calls += 1

    def assign(x, t):
        nonlocal count, last
        count, last = count + 1, x * t
        return read()

    def read():
        return count, last

    helper.calls, module.total, own = 0, 0.0, Counted(X)
    seen, queue, marks = [], deque(maxlen=2), set()
    table, recent, groups = {"n": 0}, OrderedDict(a=1, b=2), defaultdict(list)

    def set_class(x, t):
        Counted.latest = x * t

    def set_module(x, t):
        module.total += t
        module.fresh = [x * t]

    def set_entries(x, t):
        table["n"] += 1
        table[t] = table.pop("old", x) * t
        table["old"] = x + t

    def edit(x, t):
        seen.insert(0, x * t)
        del seen[2:]

    def fail(x, t):
        seen.append(x * t)
        raise LookupError(x + t)

    effects = {
        "append a number": lambda x, t: seen.append(t),
        "append a constant": lambda x, t: seen.append(1) or x + 1,
        "append what it reads": lambda x, t: seen.append(x * t) or sum(seen),
        "append after a branch": lambda x, t: (x[0] > 0 and seen.append(x * t)) or len(seen),
        "append a holder": lambda x, t: seen.append(own) or seen[-1] is own,
        "edit a list": edit,
        "a deque": lambda x, t: queue.append(x * t),
        "a set": lambda x, t: marks.add(t),
        "entries": set_entries,
        "an order": lambda x, t: recent.move_to_end(next(iter(recent))),
        "a default": lambda x, t: groups[t > 1].append(x * t),
        "variables": assign,
        "a class": set_class,
        "a module": set_module,
        "a function": lambda x, t: helper(),
        "an instance": lambda x, t: seen.append(Counted(x * t)),
        "a cached property": lambda x, t: own.double * t,
        "a closure": lambda x, t: seen.append(lambda: x * t + count),
        "an error": fail,
    }

    def state():
        assert all(type(x) is Counted for x in seen if hasattr(x, "y"))
        items = [vars(x) if type(x) is Counted else x() if callable(x) else x for x in seen]
        containers = items, list(queue), sorted(marks), table, dict(recent), dict(groups)
        attributes = Counted.made, vars(Counted).get("latest"), helper.calls, vars(own)
        return containers, attributes, module.total, vars(module).get("fresh"), read()

    return effects, state


@pytest.mark.parametrize("name", world()[0])
def test_an_effect_happens_in_every_call(name):
    def outcome(function, t):
        try:
            return function(X, t)
        except LookupError as error:
            return error.args

    (effects, state), (plain, plain_state) = world(), world()
    fused, before = mm.fuse(effects[name]), repr(state())
    if name != "an error":
        assert not is_fused(fused, X, 1.0)
        with pytest.raises(TypeError, match="cannot run as one program"):
            strictly(effects[name])(X, 1.0)
    assert repr(state()) == before
    for t in (1.0, 2.0, 3.0):
        assert_alike(outcome(fused, t), outcome(plain[name], t))
        assert_alike(state(), plain_state())


def test_a_global_is_assigned(monkeypatch):
    def step(x):
        global K
        K = K + x
        return scaled(x)

    monkeypatch.setitem(globals(), "K", 0.0)
    fused = mm.fuse(step)
    assert [fused(X)[0] for _ in range(3)] == [1, 2, 3]
    assert type(K) is np.ndarray


def test_what_is_set_up_once_is_fused_afterwards():
    class Lazy:
        table = None

        @mm.fuse
        def __call__(self, x):
            if self.table is None:
                self.table = np.arange(2.0)
            return x + self.table

    layer = Lazy()
    assert layer(X).tolist() == layer(X).tolist() == [1, 2]
    assert is_fused(layer, X)


def test_instances_that_the_body_makes_are_of_the_real_class(monkeypatch):
    monkeypatch.setitem(globals(), "K", X * 2)
    fused = mm.fuse(lambda x: (Pair(Pair(x, 1.0).step(), 2.0), Concrete(x), Pair))
    for _ in range(2):
        pair, concrete, kind = fused(X)
        assert (type(pair), type(concrete), kind) == (Pair, Concrete, Pair)
        assert_alike((pair.x, concrete.shift), (X * 3, X))


def test_a_copy_is_not_finalized():
    class Owner:
        def __init__(self):
            self.w = np.ones(2)

        def __del__(self):
            self.w[:] = 0

    owner = Owner()
    assert strictly(lambda owner: owner.w * 2)(owner)[0] == 2
    gc.collect()
    assert owner.w[0] == 1


def test_what_may_lead_back_to_the_originals_is_not_traced():
    seen = []
    callbacks = map(lambda _: len(seen), iter(int, 1))  # noqa: C417
    fused = mm.fuse(lambda x: seen.append(x) or next(callbacks))
    assert [fused(X) for _ in range(3)] == [1, 2, 3]

    @mm.fuse
    def generate(x):
        seen.clear()
        yield x * 2

    assert (next(generate(X))[0], seen) == (2, [])


def test_a_random_generator_may_come_between_effects(rng):
    seen = []
    fused = mm.fuse(
        lambda x, draws: (seen.append(x * rng.random()) or sum(seen)) if draws else x + 1
    )
    assert is_fused(fused, X, False)
    for count in (1, 2):
        assert_alike(fused(X, True), sum(seen))
        assert len(seen) == count


@pytest.fixture
def at_each_line():
    """Gives a function, which has `action` run before each line of some code."""

    def watch(code, action):
        def trace(frame, event, _):
            if event == "line":
                action()
            return trace if frame.f_code is code else None

        sys.settrace(trace)

    before = sys.gettrace()
    yield watch
    sys.settrace(before)


@pytest.mark.parametrize("appends", [False, True])
def test_another_thread_keeps_its_changes_and_sees_no_stand_in(at_each_line, appends):
    arrays, kinds = [X] * 2000, set()

    def function(x):
        y = x + arrays[0]
        if appends:
            arrays.append(y)
        return y

    def meddle():
        kinds.update(map(type, arrays))
        arrays.append(X)

    def meddle_in_a_thread():
        threads.append(threading.Thread(target=meddle))
        threads[-1].start()
        threads[-1].join()

    threads = []
    at_each_line(function.__code__, meddle_in_a_thread)
    assert mm.fuse(function)(X)[0] == 2
    assert len(arrays) == 2000 + len(threads) + appends > 2002
    assert kinds == set(map(type, arrays)) == {np.ndarray}


@needs_posix
@pytest.mark.parametrize("delay", [0.001, 0.004, 0.01, 0.03, 0.1])
def test_ctrl_c_leaves_nothing_behind(delay):
    arrays, seen = [np.ones(2) for _ in range(2000)], []
    before = list(map(id, arrays))

    def function(x):
        seen.append(1.0)
        while True:
            x = x + arrays[0]

    handler = signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):  # noqa: PT012
            signal.setitimer(signal.ITIMER_REAL, delay, 1)  # One in a finalizer is swallowed.
            mm.fuse(function)(X)
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, handler)
    assert list(map(id, arrays)) == before
    assert seen in ([], [1.0])
    assert strictly(lambda x: x + arrays[1])(X)[0] == 2


@pytest.mark.parametrize("fuse", [mm.fuse, strictly])
def test_floating_point_errors_that_the_caller_asks_for(fuse):
    fused, told = fuse(lambda x: 1 / x), []
    for _ in range(2):
        with np.errstate(all="raise"), pytest.raises(FloatingPointError):
            fused(X - 1)
        with np.errstate(divide="call", call=lambda *error: told.append(error)):
            fused(X - 1)
        assert fused(X - 1)[0] == np.inf
    assert len(told) == 2


def test_numbers_keep_their_identity():
    default = float("1e9")
    fused = strictly(lambda x, limit=default: x if limit is default else x * limit)
    given = (), (2.0,), (default,), (float("1e9"),), ()
    assert [fused(X, *each)[0] for each in given] == [1, 2, 1, 1e9, 1]


def stores_into_itself(x, y):
    x[::2] = y[:5]


@pytest.mark.parametrize(
    "function",
    [
        stores_into_itself,
        lambda x, y: stores_into_itself(x, x),
        lambda x, y: np.copyto(x[1:6], x[::2]),
        lambda x, y: np.copyto(x[::-2], x[:4:-1]),
    ],
)
def test_a_store_between_overlapping_vectors_is_numpys(function):
    fused = mm.fuse(function)
    for overlaps in (True, False, True):
        result, expected = np.arange(10), np.arange(10)
        fused(result, result[:] if overlaps else result.copy())
        function(expected, expected[:] if overlaps else expected.copy())
        assert_alike(result, expected)


def test_a_store_whose_order_cannot_matter_is_fused():
    x = np.arange(10)
    strictly(lambda x: np.copyto(x[:5], x[::2]))(x)
    assert x[:5].tolist() == [0, 2, 4, 6, 8]
