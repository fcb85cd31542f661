"""The fuzzer's cases for the operators that only front ends reach."""

import itertools

import numpy as np
from fuzz_draws import Draws, check, check_close
from numpy.lib.stride_tricks import sliding_window_view
from paged import Batch

import matmill as mm
from matmill.ir import operators as op
from matmill.program.calls import run

_ARRAY = "an array"


def applied(operator, *operands):
    """The results of one operator of the IR, for any layouts and for none that are promised."""
    arrays = []

    def marked(x):
        if type(x) is tuple:
            return tuple(map(marked, x))
        return (arrays.append(x) or _ARRAY) if isinstance(x, np.ndarray | mm.Packed) else x

    results = run(_build, (operator, marked(operands)), arrays)
    return results[0] if len(results) == 1 else results


def _build(ir, values, operator, operands):
    values = iter(values)

    def filled(x):
        return tuple(map(filled, x)) if type(x) is tuple else next(values) if x == _ARRAY else x

    ir.add_any(op.FreeLayouts())
    return [ir.add(op.Copy(x.dtype, "K"), x) for x in ir.add_any(operator, *filled(operands))]


def _stored(x, y, i, axis, number):
    z = x.copy()
    np.put_along_axis(z, np.argsort(y, axis, stable=True), y, axis)
    z = z.astype(z.dtype.newbyteorder("="))  # Else `at` is a graph break.
    np.add.at(z, i % len(z), y[0])
    z[y > 0] = number
    return z


def _into_its_operand(x, y, i, axis, number):
    z = x + 1
    return np.multiply(z, y, out=z[::-1]), z


def _made_beforehand(x, y, i, axis, number):
    z = np.empty((4, 3), "f4")
    z.fill(1)
    rows = z[1::2]
    z[1, 1] = x.max()
    return rows * y.min()


def _scanned(x, y, i, axis, number):
    return mm.scan(lambda h, t: (np.maximum(h, t) - t, (h @ t.T).sum(1)), y[0], x)


def _counted(x, y, i, axis, number):
    def step(state):
        return state[0] + 1, np.roll(state[1], 1, axis) - y

    return mm.while_loop(lambda state: state[0] < i.max() % 7, step, (i.min() * 0, x + 0))


#: Of two arrays of three axes, a vector of indices, an axis, and a small number.
_NUMPY = [
    lambda x, y, i, axis, n: (np.clip(x, -1, y) ** n, np.round(x / 4, 1), x.astype("i2")),
    lambda x, y, i, axis, n: (np.tril(x, n - 1), np.triu(y, -n), (x + 1j * y).imag),
    lambda x, y, i, axis, n: (np.sort(x, axis), np.argsort(y, axis, stable=True), x.argmax()),
    lambda x, y, i, axis, n: (np.cumsum(x, axis), np.maximum.accumulate(y, axis)),
    lambda x, y, i, axis, n: (np.searchsorted(np.sort(x[0, 0]), y, ("left", "right")[n % 2]),),
    lambda x, y, i, axis, n: (np.repeat(x, n, axis), np.tile(y, (n, 1, 2)), np.roll(x, n, axis)),
    lambda x, y, i, axis, n: (np.take_along_axis(x, np.argsort(y, axis, stable=True), axis),),
    lambda x, y, i, axis, n: (x[x > y], np.flatnonzero(y), x[i[0] % len(x)] + 1),
    lambda x, y, i, axis, n: (x.ravel() + 1, np.ascontiguousarray(y.T), x.reshape(len(x), -1) * 2),
    lambda x, y, i, axis, n: (np.diagonal(x, 0, 1, 2) + 1, np.broadcast_to(y[0], x.shape) - x),
    lambda x, y, i, axis, n: (sliding_window_view(np.pad(x, n), n, axis).sum(-1),),
    lambda x, y, i, axis, n: (np.pad(x, n, ("edge", "reflect", "symmetric", "wrap")[n]),),
    lambda x, y, i, axis, n: (np.arange(len(x)) * n, np.full(y.shape, n), np.full_like(x, n)),
    lambda x, y, i, axis, n: (x.var(axis), y.mean(axis), np.linalg.norm(x + 0.0, axis=axis)),
    _stored,
    _into_its_operand,
    _made_beforehand,
    _scanned,
    _counted,
]
_FUSED = [mm.fuse(x, strict=True) for x in _NUMPY]


def _branched(ir, values):
    flag, x = values
    sides = (ir.region(lambda f=f: [ir.ufunc(f, x, 1)]) for f in (np.add, np.subtract))
    return ir.add_any(op.If(), flag, *sides)


def _reordered(ir, values, order):
    return [ir.add(op.MatMulOperator(), values[0], ir.add(op.PackedReorder(order), values[1]))]


def _sigmoid(x):
    return 1 / (1 + np.exp(-x))


def _next_state(cell, a, b, state):
    """`a` and `b` are the products of the input and of h."""
    if cell == "lstm":
        i, f, g, o = np.split(a + b, 4, -1)
        c = _sigmoid(f) * state[1] + _sigmoid(i) * np.tanh(g)
        return _sigmoid(o) * np.tanh(c), c
    if cell == "gru":
        (r, z, _), n = np.split(_sigmoid(a + b), 3, -1), slice(-a.shape[-1] // 3, None)
        return ((1 - z) * np.tanh(a[:, n] + r * b[:, n]) + z * state[0],)
    return (np.tanh(a + b),)


class OperatorCase(Draws):
    """Its methods are called with any `Draws`."""

    def numpy_functions(self):
        shape = [
            self._length(most) or 1 for most in self._pick((9, 9, 300), (200, 9, 5), (6, 70, 40))
        ]
        dtype = self._pick("f4", "f4", "f8", "i4", "i8")
        arguments = self._small(shape, dtype), self._small(shape, dtype)
        arguments += (
            self._any([self._length(40) or 1], "i8"),
            self._pick(0, 1, 2),
            self._pick(1, 2, 3),
        )
        function = self._pick(*_FUSED)
        results, expected = function(*arguments), function.__wrapped__(*arguments)
        for x, y in zip(results, expected, strict=True):
            assert x.dtype.name == y.dtype.name
            check_close(np.asarray(x), np.asarray(y))

    numpy_functions_again = numpy_functions  # There are many.

    def branch(self):
        x, flag = self._small((self._length(), self._length()), "f4"), self.data.random() < 0.5
        check(run(_branched, (), [self._placed(np.array(flag)), x])[0], x + (1 if flag else -1))

    def integers(self):
        x, length = self._small([self._length(600)], self._pick("i1", "i4", "i8")), self._pick(2, 3)
        values = x.astype(x.dtype.name)
        check(applied(op.Constant(values.tobytes(), values.dtype, values.shape)), x)
        if x.dtype.isnative:
            unsigned = np.dtype(f"u{x.itemsize}")
            check(applied(op.Reinterpret(unsigned), x), values.view(unsigned))
        operator = op.CheckIndices("{index} is beyond {length}", IndexError)
        if (x < length).all():
            check(applied(operator, x, length), x % length)
        else:
            np.testing.assert_raises(IndexError, applied, operator, x, length)

    def recurrent(self):
        cell, is_reversed = self._pick("lstm", "gru", "tanh"), self._pick(False, True)
        steps, batch, features, width = (self._length(most) or 1 for most in (30, 9, 70, 50))
        gates, x = (
            {"lstm": 4, "gru": 3, "tanh": 1}[cell],
            self._small((steps, batch, features), "f4"),
        )
        state = tuple(self._small((batch, width), "f4") for _ in range(1 + (cell == "lstm")))
        weights = [
            self._small((n, gates * width), "f4") / np.float32(4 * n) for n in (features, width)
        ]
        biases = tuple(self._small((gates * width,), "f4") for _ in weights)
        given = tuple(map(self._pick(self._placed, self._packed), weights))
        results = applied(op.Recurrent(cell, is_reversed), x, state, given, biases)
        outputs, order = [], slice(None, None, -1 if is_reversed else 1)
        for step in x[order].astype(float):
            products = (
                y @ w + b for y, w, b in zip((step, state[0]), weights, biases, strict=True)
            )
            outputs.append((state := _next_state(cell, *products, state))[0])
        for result, expected in zip(results, (np.stack(outputs)[order], *state), strict=True):
            check_close(result, expected)

    def pooling(self):
        rank, function = self._pick(1, 2), self._pick("max", "mean")
        kernel, stride = (tuple(self._pick(1, 2, 3, 5) for _ in range(rank)) for _ in range(2))
        padding = tuple(self._pick(0, n // 2) for n in kernel)
        x = self._small([2, self._length(40), *(n + self._length(40) for n in kernel)], "f4")
        widths, axes = [(0, 0)] * 2 + [(n, n) for n in padding], tuple(range(-rank, 0))
        padded = np.pad(x.astype(float), widths, constant_values=-9 if function == "max" else 0)
        windows = sliding_window_view(padded, kernel, axes)
        expected = getattr(windows[:, :, *(slice(None, None, n) for n in stride)], function)(axes)
        pool = op.Pool(function, kernel, stride, padding, (1,) * rank)
        check_close(applied(pool, x, expected.shape[2:]), expected)

    def resizing(self):
        x = self._small([self._length(50) or 1 for _ in range(3)], self._pick("f4", "f8"))
        axis, factor = self._pick(0, 1, 2), self._pick(1, 2, 4)
        length, last = factor * x.shape[axis], x.shape[axis] - 1
        check(applied(op.ResizeNearest(axis, None), x, length), x.repeat(factor, axis))
        places = np.clip((np.arange(length) + 0.5) / factor - 0.5, 0, last)
        indices = np.minimum(places.astype(int)[:, None] + [0, 1], last)
        weights = np.stack([1 - places % 1, places % 1], 1)
        taps = np.moveaxis(x.astype(float), axis, -1)[..., indices]
        expected = np.moveaxis((taps * weights).sum(-1), -1, axis)
        check_close(applied(op.Interpolate(axis, None, "linear", False), x, length), expected)
        given = self._placed(indices), weights
        check_close(applied(op.Blend(axis), x, *given), expected)

    def group_norm(self):
        groups, each = self._pick(1, 2, 5), self._pick(1, 3, 16)
        x = self._small(
            [self._pick(1, 3), groups * each, *(self._length(40) or 1 for _ in "hw")], "f4"
        )
        weight, bias = (self._small([groups * each], "f4") for _ in range(2))
        rows = x.astype(float).reshape(len(x), groups, -1)
        normal = (rows - rows.mean(2, keepdims=True)) / (1 + rows.var(2, keepdims=True)) ** 0.5
        expected = normal.reshape(x.shape) * weight[:, None, None] + bias[:, None, None]
        check_close(applied(op.GroupNorm(), x, groups, weight, bias, 1.0), expected)

    def transposed_convolution(self):
        rank, inputs, outputs = self._pick(1, 2), self._length(40) or 1, self._length(40) or 1
        kernel, stride, dilation = (
            tuple(self._pick(*choices) for _ in range(rank))
            for choices in ((1, 2, 3, 4), (1, 2, 2, 3), (1, 1, 2))
        )
        x = self._small([self._pick(1, 2), inputs, *(1 + self._length(30) for _ in kernel)], "f4")
        w, spans = (
            self._small([inputs, outputs, *kernel], "f4"),
            (np.array(x.shape[2:]) - 1) * stride,
        )
        expected = np.zeros([len(x), outputs, *(spans + (np.array(kernel) - 1) * dilation + 1)])
        for tap in itertools.product(*map(range, kernel)):
            starts = np.multiply(tap, dilation)
            places = map(slice, starts, starts + spans + 1, stride)
            expected[:, :, *places] += np.einsum("nc...,co->no...", x, w[:, :, *tap].astype(float))
        padding = tuple(self._pick(0, (n - 1) // 2) for n in kernel)
        kept = (slice(n, -n or None) for n in padding)
        operator = op.ConvTranspose(stride, padding, dilation, (0,) * rank, 1)
        check(applied(operator, x, w, None), expected[:, :, *kept])

    def grouped_product(self):
        rows, k, n, count = (
            self._length(150),
            self._length(300),
            self._length(),
            self._pick(1, 3, 20),
        )
        x, stack = self._small((rows, k), self._pick("f4", "f2")), self._small((count, k, n), "f4")
        if not (stack.size and x.dtype.isnative):
            return  # Those are left to PyTorch.
        ends = np.sort(self.data.integers(rows + 1, size=count)).astype(self._pick("i4", "i8"))
        expected = np.zeros((rows, n))
        for start, end, w in zip([0, *ends], ends, stack, strict=False):
            expected[start:end] = x[start:end].astype(float) @ w
        given = self._pick(stack, self._packed(stack, self._pick(None, "f16")))
        check(applied(op.GroupedMatMul(), x, given, self._placed(ends)), expected)
        order = tuple(self.rng.permutation(self._pick(2, 4)).tolist())
        w = self._small((k, len(order) * (n or 1)), "f4")
        expected = (x.astype(float) @ w).reshape(rows, n or 1, len(order))[..., order]
        (result,) = run(_reordered, (order,), [x, self._packed(w)])
        check(result, expected.reshape(rows, w.shape[1]))

    def paged_attention(self):
        lengths = [self._length(400) or 1 for _ in range(self._pick(1, 1, 2, 5))]
        groups, d, dv = self._pick(1, 2), self._pick(2, 6, 64, 80), self._pick(None, None, 1, 40)
        options = {"window": self._pick(None, None, 1, 70), "softcap": self._pick(None, None, 2.0)}
        options |= {"cache": self._pick("f32", "f16", "q8_0"), "sinks": self._pick(False, True)}
        batch = Batch(self.data, lengths, groups * self._pick(1, 3, 8), groups, d, dv, **options)
        cuts = [int(self.data.integers(n)) for n in lengths]
        if any(cuts):
            batch.step(*[(s, 0, cut) for s, cut in enumerate(cuts) if cut])
        result = batch.step(*zip(itertools.count(), cuts, lengths))
        check_close(result, np.concatenate([batch.expected(s)[x:] for s, x in enumerate(cuts)]))
