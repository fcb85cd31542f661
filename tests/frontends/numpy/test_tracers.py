"""All that Python and NumPy can ask of an array or a scalar, of a tracer and of its value."""

import collections.abc
import copy
import math
import numbers
import operator
import pickle
import random
import warnings

import numpy as np
import pytest
from support import assert_alike, draws

import matmill as mm

VALUES = {
    "matrix": lambda n: np.arange(n, n + 4, dtype="f4").reshape(2, 2) / 2,
    "integers": lambda n: np.arange(2, dtype="i2") - n % 2,
    "booleans": lambda n: np.arange(3) < n,
    "bfloat16": lambda n: np.arange(n, n + 2).astype("bfloat16"),
    "one item": lambda n: np.full(1, n, "u1"),
    "no axes": lambda n: np.array(n + 0.5),
    "empty": lambda n: np.ones((0, n)),
    "complex": lambda n: np.arange(2) + n * 1j,
    "dates": lambda n: np.arange(2).astype(f"m8[{'hms'[n]}]"),
    "packed": lambda n: mm.pack(np.full((2, 2), n, "f4")),
    "int": lambda n: n,
    "float": lambda n: n - 0.5,
    "float32": lambda n: np.float32(n),
    "int8": lambda n: np.int8(n),
    "bool_": lambda n: np.bool_(n - 1),
}
ABSTRACT = [
    *(
        getattr(collections.abc, name)
        for name in ("Sized", "Iterable", "Hashable", "Container", "Callable", "Sequence")
    ),
    *(
        numbers.Number,
        numbers.Integral,
        numbers.Real,
        int,
        float,
        np.ndarray,
        np.generic,
        mm.Packed,
    ),
]
OPERATORS = "add sub mul truediv floordiv mod pow matmul lshift rshift and_ or_ xor lt le eq ne"
IN_PLACE = "iadd isub imul itruediv ifloordiv ipow imatmul iand ilshift"
OTHERS = [2, 0.5, True, 300, np.float32(2), np.arange(2, dtype="i1"), [1, 2], "a", None]
#: They name an address, write files, need other arguments, or give memory that is not set.
UNCOMPARABLE = {"ctypes", "data", "flat", "flags", "base", "dump", "tofile", "getfield", "setfield"}


def questions():
    for function in (
        bool,
        int,
        float,
        complex,
        len,
        abs,
        round,
        str,
        repr,
        ascii,
        bytes,
        list,
        sum,
    ):
        yield function.__name__, function
    for function in (math.floor, math.ceil, math.trunc, math.exp, math.isnan, operator.index):
        yield function.__name__, function
    for function in (operator.neg, operator.pos, operator.invert, operator.not_, max, sorted):
        yield function.__name__, function
    for name in (
        "array asarray ascontiguousarray copy shape ndim size isscalar iterable result_type "
        "iscomplexobj zeros_like ones_like ravel squeeze transpose flip atleast_2d sum mean sqrt "
        "exp rint round sign isnan unique nonzero diag float32 int64 zeros arange eye real"
    ).split():
        yield f"np.{name}", getattr(np, name)
    yield from {
        "hash": lambda x: hash(x) == hash(x),
        "format": lambda x: (f"w{x}", f"{x!r}", "%s" % (x,)),  # noqa: UP031
        "format spec": lambda x: f"{x:5.1f}",
        "isinstance": lambda x: [isinstance(x, kind) for kind in ABSTRACT],
        "class": lambda x: x.__class__,
        "type": lambda x: type(x),
        "hasattr": lambda x: [
            hasattr(x, name) for name in ("shape", "dtype", "__len__", "defer", "_x")
        ],
        "contains": lambda x: (1 in x, x in [1, 2]),
        "key": lambda x: {1: "a", 2: "b"}.get(x),
        "index": lambda x: ("abc"[x], [5, 6, 7][:x], np.arange(5)[x]),
        "repeat": lambda x: ([0] * x, x * "ab"),
        "range": lambda x: list(range(x)),
        "divmod": lambda x: (divmod(x, 2), divmod(7, x), round(x, 1)),
        "modular power": lambda x: pow(x, 3, 5),
        "unpack": lambda x: [*x, *reversed(x)],
        "copies": lambda x: (copy.copy(x), copy.deepcopy([x])),
        "pickle": lambda x: pickle.loads(pickle.dumps(x)),
        "buffer": lambda x: memoryview(x).nbytes,
        "unbound": lambda x: np.ndarray.sum(x),
        "in a list": lambda x: np.array([x, x]),
        "full": lambda x: np.full(2, x),
        "where": lambda x: (np.where(x, x, 2), np.where(x > 0, 1.5, x)),
        "clip": lambda x: (np.clip(x, 0, 1), np.clip(x, None, 0.5), np.clip(x, -300, 300)),
        "astype": lambda x: (x.astype("f2"), x.astype(bool), x.astype(x.dtype, copy=False)),
        "no copy": lambda x: isinstance(x, np.ndarray) and x.astype(x.dtype, copy=False) is x,
        "class method": lambda x: x.fromhex("0x3") if isinstance(x, float) else x.from_bytes(b"a"),
        "items": lambda x: (x[0], x[-1:], x[None], x[..., 0], x[[0, 0]]),
        "no index": lambda x: (x[()], x[...]),
        "bad index": lambda x: x[7],
        "bad look-up": lambda x: x[[0, 7]],
        "mask": lambda x: x[x > 0],
        "store": lambda x: (operator.setitem(x, 0, 1), x),
        "large store": lambda x: (operator.setitem(x, ..., 300), x),
        "new shape": lambda x: (setattr(x, "shape", (-1, 1)), x),
        "reshape": lambda x: (x.reshape(-1, 1), np.reshape(x, (1, -1)), x.reshape(-1, order="F")),
        "bad reshape": lambda x: x.reshape(7),
        "joins": lambda x: (np.concatenate([x, x]), np.stack((x, x), -1), np.vstack([x, x])),
        "pad": lambda x: (np.pad(x, 1), np.pad(x, (0, 2), constant_values=1.5)),
        "out": lambda x: (np.negative(x, out=x), np.add(x, 1, x)),
        "at": lambda x: (np.add.at(x, [0, 0], 1), x),
        "sort": lambda x: (x[::-1].sort(), x),
        "dots": lambda x: (np.dot(x, x), np.outer(x, x), np.tensordot(x, x, x.ndim)),
        "einsum": lambda x: (np.einsum("...i,...i", x, x), np.einsum("i...->...i", x)),
        "ours": lambda x: (mm.relu(x), mm.leaky_relu(x, x), mm.permute(x), mm.saturate(x, "u1")),
        "product": lambda x: (mm.matmul(x, x), mm.pack(x), np.ones((1, 2), "f4") @ x),
    }.items()
    for name in f"{OPERATORS} {IN_PLACE}".split():
        function = getattr(operator, name)
        yield f"{name} itself", lambda x, function=function: function(x, x)
        for other in OTHERS:
            yield f"{name} {other!r}", lambda x, f=function, y=other: f(x, y)
            if name not in IN_PLACE.split():
                yield f"{other!r} {name}", lambda x, f=function, y=other: f(y, x)


def attributes(kind):
    for name in dir(kind):
        if not name.startswith("_") and name not in UNCOMPARABLE:
            is_method = callable(getattr(kind, name))
            yield f".{name}", lambda x, n=name, m=is_method: getattr(x, n)() if m else getattr(x, n)


def outcome(function, value):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            return function(value), value
        except Exception as error:
            return type(error), value


@pytest.mark.parametrize("computed", [False, True], ids=["given", "computed"])
@pytest.mark.parametrize("kind", VALUES)
def test_a_tracer_answers_as_its_value_does(kind, computed):
    def through(question):
        if not computed:
            return lambda x: question(x)
        return lambda x: question(
            x.copy() if isinstance(x, np.ndarray) else x.T.T if isinstance(x, mm.Packed) else x * 1
        )

    make, wrong = VALUES[kind], []
    everything = [*questions(), *attributes(type(make(1)))]
    for name, question in random.Random(kind).sample(everything, draws(len(everything))):
        fused = mm.fuse(function := through(question))
        for n in (1, 2, 1):
            result, expected = outcome(fused, make(n)), outcome(function, make(n))
            try:
                assert_alike(result, expected)
            except AssertionError:
                wrong.append(f"{name}: {result} for {expected}")
                break
    assert not wrong, "\n".join(wrong)
