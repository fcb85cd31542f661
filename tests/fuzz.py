"""Drives every operator with random shapes, strides, types, formats and thread counts.

    python tests/fuzz.py [--cases 100000] [--seed 0] [--first 0]

Every operand touches a protected page. Most values are small whole numbers, whose sums are exact
in any order, so results must equal the oracle's to the bit. A case depends on its number and the
seed alone: `--first N --cases 1` repeats it.
"""

import argparse
import faulthandler
import itertools
import os
import sys
import tempfile
import traceback
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import numpy as np
from definitions import attention
from fuzz_draws import FILLER, Draws, check, check_close
from fuzz_operators import OperatorCase
from memory import between_protected_pages, ggml_blocks

import matmill as mm
from matmill.formats.catalog import FORMATS, GGML, has_scales
from matmill.targets import selection

FLOATS = ["f4", "f4", "f8", "f2", "bfloat16"]
INTEGERS = ["i1", "u1", "i1", "u1", "i2", "u2", "i4", "i8"]
#: Cases for one process, which has one target. Machine code is never freed.
BATCH = 1000
#: The first is compiled for its exact sizes, the second for their ranges, and the rest reuse that.
VARIANTS = 4


class Case(Draws):
    """Its public methods each try one operation."""

    def _factors(self, make, types):
        """Two operands, and the same with some packed."""
        m, k, n = self._length(), self._length(self._pick(*[200] * 19, 12000)), self._length()
        batch = self._pick((), (), (), (2,), (3, 1))
        a = make(self._pick((k,), *[(*batch, m, k)] * 7), self._pick(*types))
        b = make(self._pick((k,), (2, k, n), *[(k, n)] * 6), self._pick(*types))
        lhs = self._packed(a, side="lhs") if self.rng.random() < 0.15 else a
        return a, b, lhs, self._packed(b) if self.rng.random() < 0.5 else b

    def float_product(self):
        a, b, *operands = self._factors(
            self._small, self._pick(FLOATS, [self._pick(*FLOATS)], ["f4", "i1"])
        )
        expected = a.astype(float) @ b.astype(float)
        bias = self._pick(None, self._small(expected.shape[-1:], "f4"))
        activation = self._pick(None, None, "relu")
        expected = np.asarray(expected if bias is None else expected + bias)
        out = self._out(expected.shape, self._pick(*FLOATS))
        mm.matmul(*operands, out, bias=bias, activation=activation)
        check(out, np.maximum(expected, 0) if activation else expected)

    def integer_product(self):
        a, b, *operands = self._factors(self._any, self._pick(INTEGERS, INTEGERS[:2]))
        a_zero = self._pick(None, self._any((*a.shape[:-1], 1) if a.ndim > 1 else (), a.dtype))
        b_zero = self._pick(None, None, self._any(b.shape[-1:] if b.ndim > 1 else (), b.dtype))
        a, b = (
            x.astype("i8") - (0 if z is None else z.astype("i8"))
            for x, z in ((a, a_zero), (b, b_zero))
        )
        expected = np.asarray(a @ b)
        out = self._out(expected.shape, self._pick("i4", "i4", *INTEGERS))
        mm.matmul(*operands, out, a_zero_point=a_zero, b_zero_point=b_zero)
        check(out, expected)

    def requantized_product(self):
        a, b, *operands = self._factors(self._any, INTEGERS[:2])
        sums, shift = (a.astype("i8") - 3) @ b.astype("i8"), int(self.rng.integers(4, 12))
        out = self._out(sums.shape, self._pick("i1", "u1"))
        mm.qmatmul(operands[0], 0.5, 3, operands[1], 1.0, 0, 2.0**shift, 7, out=out)
        limits = np.iinfo(out.dtype)
        check(out, np.clip(np.rint(sums / 2 ** (shift + 1)) + 7, limits.min, limits.max))
        check(mm.saturate(mm.rescale(sums.astype("i4"), 2**30, shift) + 7, out.dtype), out)

    def scaled_product(self):
        m, k, n = self._length(60), self._length(700), self._length()
        kind = self._pick("packed", "blocks", "groups")
        if kind == "packed":
            w = self._packed(self._small((k, n), "f4"), self._pick(*filter(has_scales, FORMATS)))
        elif kind == "blocks":
            format = self._pick(*GGML)
            w = mm.from_blocks(self._placed(ggml_blocks(self.rng, format, k, n)), format)
        else:
            size, codes = self._pick(None, 5, 32, 48), self._small((k, n), "i1")
            scales = self.rng.random((-(-k // size) or 1, n) if size else n)
            w = mm.from_quantized(
                codes, scales, self._pick(0, 1), bits=self._pick(4, 8), group_size=size
            )
        # With one magnitude, every scale of the activations quantizes them exactly.
        x = self._placed(self.rng.integers(-1, 2, (m, w.shape[0])).astype(self._pick(*FLOATS)))
        w, values = w.with_activations(self._pick("int8", "exact")), w.unpack(float)
        result = (
            mm.matmul(x, w, self._out((m, n), "f4"))
            if self.rng.random() < 0.8
            else mm.matmul(w.T, x.T, dtype="f4").T
        )
        error = np.abs(result - x.astype(float) @ values)
        assert (
            error <= 2e-5 * (np.abs(values).sum(0) + np.abs(values).max(initial=0)) + 1e-30
        ).all()
        wanted = self.rng.integers(0, max(n, 1), min(n, 3))
        check(w.channels(wanted), values.T[wanted])

    def fused(self):
        a, b, *operands = self._factors(self._small, ["f4"])
        y = a.astype(float) @ b.astype(float)
        shape = [self._pick(length, length, 1) for length in y.shape]
        other, function = self._small(shape, self._pick("f4", "i2")), self._pick(*_FUSED)
        outs = tuple(self._out(y.shape, "f4") for _ in range(2))
        function(*operands, other, 3, out=outs)
        for out, expected in zip(
            outs, function.__wrapped__(a.astype(float), b, other, 3), strict=True
        ):
            assert np.allclose(out, expected, rtol=1e-6, atol=1e-6)

    def program(self):
        shape, dtype = [1 + self._length(90) for _ in range(2)], self._pick("i1", "f2", "f4", "i8")
        table, out, axis = self._small(shape, dtype), self._out(shape, dtype), self._pick(0, 1)
        indices = self._any([self._length(600)], self._pick("i1", "u2", "i8"))
        if self.rng.random() < 0.8:
            indices = indices % min(shape[axis], 127)
        expected = np.empty(shape, dtype)
        try:
            joined = _moves.__wrapped__(table, indices, expected, axis)
        except IndexError:
            with np.testing.assert_raises(IndexError):
                _moves(table, indices, out, axis)
            return
        check(_moves(table, indices, out, axis), joined)
        check(out, expected)

    def reduction(self):
        rank = self._pick(1, 2, 2, 3)
        shape = [self._length(self._pick(90, 90, 90000 ** (1 / rank))) or 1 for _ in range(rank)]
        x, name = self._small(shape, self._pick("f4", "f8", "i1", "u2")), self._pick(*_REDUCTIONS)
        axes = tuple(self.rng.permutation(rank)[: self.rng.integers(rank + 1)].tolist())
        axis = self._pick(None, int(self.rng.integers(rank)), None if "arg" in name else axes)
        arguments = x, name, axis, self._pick(True, False)
        for result, expected in zip(
            _reduce(*arguments), _reduce.__wrapped__(*arguments), strict=True
        ):
            check(result, expected)

    def rows(self):
        shape = self._length(60), self._length(self._pick(300, 300, 40000)) or 1
        x, weight = self._small(shape, self._pick(*FLOATS)), self._small(shape[1:], "f4")
        wide = x.astype(float)
        centred, powers = wide - wide.mean(1, keepdims=True), np.exp(wide)
        for result, expected in [
            (mm.softmax(x), powers / powers.sum(1, keepdims=True)),
            (mm.softmax(x.T, 0).T, powers / powers.sum(1, keepdims=True)),
            (mm.layer_norm(x, weight, eps=1), centred / (1 + wide.var(1)[:, None]) ** 0.5 * weight),
            (mm.rms_norm(x, eps=1), wide / (1 + (wide**2).mean(1)[:, None]) ** 0.5),
        ]:
            check_close(result, expected)

    def selection(self):
        m, k, n = self._length(), self._length(), self._length(self._pick(300, 300, 30000))
        dtype, largest = self._pick("f4", "f8", "i4"), self._pick(True, False)
        a, b = self._small((m, k), dtype), self._small((k, n), dtype)
        scores, count = a.astype(float) @ b, self._pick(1, self._length(n + 1))
        searches = [
            lambda: mm.topk(self._placed(scores), count, largest=largest),
            lambda: _search(a, self._pick(b, self._packed(b)), count, largest),
        ]
        order = np.argsort(-scores if largest else scores, stable=True)[:, :count]
        for search in searches:
            if count > n:
                np.testing.assert_raises(ValueError, search)
                continue
            values, indices = search()
            check(indices, order)
            check(values, np.take_along_axis(scores, order, 1))

    def attention(self):
        batch, groups, heads = self._pick((), (2,)), self._pick(1, 2), self._pick(1, 1, 3)
        queries, keys, d, dv = (self._length(most) for most in (120, 900, 140, 140))
        dtype, shape = self._pick(*FLOATS), (*batch, groups * heads, queries)
        q = self._small((*shape, d), self._pick(dtype, "f4"))
        k, v = (self._small((*batch, groups, keys, last), dtype) for last in (d, dv))
        options = {"causal": self._pick(True, False)}
        if self.rng.random() < 0.4:
            spread = [self._pick(length, 1) for length in (*shape, keys)]
            options["mask"] = self._small(spread, self._pick("?", "?", *FLOATS))
        if self.rng.random() < 0.5:
            lengths = self.rng.integers(0, keys + 1, batch) + self._pick(0, 0, 0, 1, -1, 2**40)
            options["lengths"] = self._placed(np.asarray(lengths))
        narrows = self._pick(False, False, True)
        out = self._out((*shape, dv), self._pick("f4", "f8"))
        if np.isin(options.get("lengths", 0), range(keys + 1)).all():
            mm.attention(q, k, v, out=out, activations="bf16" if narrows else "exact", **options)
            tolerance = 0.2 if narrows else 2e-2 if q.itemsize == k.itemsize == 2 else 2e-5
            assert np.allclose(out, attention(q, k, v, **options), tolerance, tolerance)
        else:
            np.testing.assert_raises(ValueError, mm.attention, q, k, v, out=out, **options)
            check(out, np.ones(out.shape))

    def permutation(self):
        rank = self._pick(1, 2, 2, 3, 3, 4, 6, 11)
        shape = [self._length(60000 ** (1 / rank)) + self._pick(0, 1, 1) for _ in range(rank)]
        shape[self.rng.integers(rank)] *= 1 + 1500 // max(int(np.prod(shape)), 1)
        x, axes = (
            self._any(shape, self._pick("u1", "i2", "f4", "f8", "c16")),
            self.rng.permutation(rank),
        )
        view = x.transpose(axes)
        out = self._out(
            view.shape,
            self._pick(*FLOATS) if x.dtype == "u1" and self.rng.random() < 0.3 else x.dtype,
        )
        mm.permute(x, axes, out=out) if self.rng.random() < 0.5 else mm.copyto(out, view)
        check(out, view)

    def contraction(self):
        lengths = {label: self._length(40) for label in "abcd"}
        terms = [
            "".join(self.rng.choice([*lengths], self.rng.integers(4)))
            for _ in range(self._pick(1, 2, 2, 3))
        ]
        present = sorted(set("".join(terms)))
        equation = (
            f"{','.join(terms)}->{''.join(self.rng.permutation(present)[: self.rng.integers(4)])}"
        )
        dtype = self._pick("f4", "f8", "i1")
        arrays = [self._small([lengths[label] for label in term], dtype) for term in terms]
        expected = np.asarray(np.einsum(equation, *(x.astype("i8") for x in arrays)))
        check(
            mm.einsum(
                equation, *arrays, out=self._out(expected.shape, "i4" if dtype == "i1" else "f8")
            ),
            expected,
        )
        if 0 < (x := arrays[0]).ndim < 3:
            check(
                mm.tensordot(x, x.T, (0, -1), dtype="f4"),
                np.tensordot(x.astype(float), x.T, (0, -1)),
            )

    def ragged_attention(self):
        lengths = np.array([self._length(200) for _ in range(self._pick(1, 2, 5))])
        tokens, groups, d = int(lengths.sum()), self._pick(1, 2), self._length(70)
        q = self._small((groups * self._pick(1, 3), tokens, d), "f4")
        k, v = (self._small((groups, tokens, d), self._pick("f2", "f4")) for _ in range(2))
        owners, causal = np.repeat(range(len(lengths)), lengths), self._pick(True, False)
        how = {"activations": self._pick("exact", "bf16"), "out": self._out(q.shape, "f4")}
        result = mm.attention(q, k, v, lengths=lengths, ragged=True, causal=causal, **how)
        expected = attention(q, k, v, mask=owners[:, None] == owners, causal=causal)
        assert np.allclose(result, expected, *[2e-5 if how["activations"] == "exact" else 0.2] * 2)

    def convolution(self):
        rank, groups = self._pick(1, 2, 2, 3), self._pick(1, 1, 2, 5, 16, 37)
        depth, outputs = self._length(64 // groups), self._length(80 // groups) or 1
        if self._pick(False, False, True):
            depth, outputs = 1, self._pick(1, 1, 2)
        kernel, stride, dilation, padding = (
            self.rng.integers(low, high, rank) for low, high in ((1, 5), (1, 4), (1, 6), (0, 5))
        )
        if self._pick(True, False):
            kernel[-2:], stride[:], dilation[:] = 3, self._pick(1, 1, 2), 1
        reach, dtype = (kernel - 1) * dilation + 1, self._pick(*FLOATS, "f4", "f4", "i4", "i1")
        size = np.maximum(reach - 2 * padding, 0) + self.rng.integers(
            0, (150, 30, 6)[rank - 1], rank
        )
        size = np.maximum([self._varied(int(length)) for length in size], reach - 2 * padding)
        x = self._small((self._varied(self._pick(1, 2, 3)), groups * depth, *size), dtype)
        w = self._small((groups * outputs, depth, *kernel), dtype)

        padded = np.pad(x.astype(float), [(0, 0), (0, 0), *zip(padding, padding, strict=True)])
        windows = np.lib.stride_tricks.sliding_window_view(padded, reach, range(2, 2 + rank))
        windows = windows[:, :, *(slice(None, None, step) for step in (*stride, *dilation))]
        summed = [1, *range(-rank, 0)]
        pairs = zip(np.split(windows, groups, 1), np.split(w.astype(float), groups), strict=True)
        expected = np.concatenate([np.tensordot(p, q, (summed, summed)) for p, q in pairs], -1)

        last, algorithm = self._pick(True, False), self._pick(None, "direct", "winograd")
        weight = mm.pack_conv(w, groups=groups, algorithm=algorithm) if algorithm else w
        if algorithm and dtype == "f4" and self._pick(True, False):  # Small integers are exact.
            weight = mm.pack_conv(w, "bf16", groups=groups, algorithm=algorithm, activations="bf16")
        options = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups}
        given = self._placed(np.moveaxis(x, 1, -1) if last else x)
        result = mm.conv(given, weight, channels_last=last, **options)
        result = result if last else np.moveaxis(result, 1, -1)
        if (
            algorithm == "winograd" and result.dtype.kind != "i"
        ):  # Small integers are exact directly.
            np.testing.assert_allclose(result.astype(float), expected, rtol=2**-7, atol=1e-2)
        else:
            check(result, expected)

    def packed_parts(self):
        format, side = self._pick(None, None, *FORMATS), self._pick("lhs", "rhs")
        values = self._small((self._length(4) or 1, self._length(70), self._length()), "i1")
        w = mm.pack(values.astype(self._pick("f4", "bfloat16", "i1", "i2")), format, side=side)
        w = mm.from_buffer(self._protected(w.with_activations("exact").tobytes()))
        w = w if side == "rhs" else w.T
        e, (start, stop) = self.rng.integers(w.shape[0]), self.rng.integers(-1, w.shape[2] + 1, 2)
        x, values = self._small((self._length(9), w.shape[1]), "f4"), w.unpack()[e]
        expected = np.concatenate([values[:, start:stop], values], 1)
        for parts in (_parts, strictly(_parts)):
            picked, joined, product = parts(x, w, np.array(e), int(start), int(stop))
            check(picked.unpack(), values)
            check(joined.unpack(), expected)
            check_close(product / 100, x.astype(float) @ expected.astype(float) / 100)

    def damaged_header(self):
        values = self._small(
            (self._length(70), self._length(70)), self._pick("f4", "bfloat16", "i1")
        )
        w = mm.pack(values, self._pick(None, None, *FORMATS))
        with tempfile.TemporaryDirectory() as folder:
            path, in_file = Path(folder, "w"), self._pick(True, False)
            if in_file:
                mm.save(path, {"w": w, "plain": values})
            content = bytearray(path.read_bytes() if in_file else w.tobytes())
            start = content.index(b"matmill\0")
            for _ in range(self._pick(1, 1, 3)):
                place = self._pick(
                    start + self.rng.integers(8, 64), self.rng.integers(min(400, len(content)))
                )
                content[place] = self._pick(
                    0, 1, 2, 4, 8, 16, 49, 57, 64, 255, self.rng.integers(256)
                )
            path.write_bytes(content)
            loaded = _accepted(path if in_file else self._protected(content))
        for content in loaded:
            w = mm.from_buffer(self._protected(content))
            w = w if w.side == "rhs" else w.T
            with np.errstate(all="ignore"):
                x = np.ones(w.shape[-min(w.ndim, 2)], "u1")
                assert np.shape(x @ w) == np.shape(x @ w.unpack(float))

    def complex_product(self):
        def make(shape, dtype):
            real, imaginary = self.data.integers(-2, 3, (2, *shape))
            is_complex = np.dtype(dtype).kind == "c"
            return self._placed(np.asarray(real + 1j * imaginary if is_complex else real, dtype))

        a, b, *operands = self._factors(make, self._pick(["c8"], ["c16"], ["c8", "c16", "f4"]))
        expected = np.asarray(a.astype(complex) @ b)
        check(mm.matmul(*operands, self._out(expected.shape, self._pick("c8", "c16"))), expected)
        check(_conjugated(a, b), (a.conj().astype(complex) @ b) * 2j)

    def symmetric_product(self):
        real, imaginary = self.data.integers(-2, 3, (2, self._length(400), self._length(400)))
        dtype = self._pick("f4", "f8", "c8", "c16")
        x = self._placed(np.asarray(real + 1j * imaginary if "c" in dtype else real, dtype))
        wide = x.astype(complex if "c" in dtype else float)
        check(mm.matmul(x.T, x, self._out(x.shape[1:] * 2, dtype)), wide.T @ wide)
        check(_hermitian(x), wide @ wide.conj().T)

    def gate(self):
        qubits, dtype = int(self.rng.integers(4, 15)), self._pick("c8", "c16", "f4", "f8")
        touched = self.rng.permutation(qubits)[: self._pick(1, 1, 2, 2, 3, 4)].tolist()
        fresh = [*range(qubits, qubits + len(touched))]
        state, matrix = (
            self._placed(np.asarray(x + 1j * y if "c" in dtype else x, dtype))
            for x, y in (self.rng.integers(-2, 3, (2,) * (1 + n)) for n in (qubits, 2 * len(fresh)))
        )
        after = [fresh[touched.index(i)] if i in touched else i for i in range(qubits)]
        arguments = matrix, fresh + touched, state, [*range(qubits)], after
        check(mm.einsum(*arguments, out=self._out(state.shape, dtype)), np.einsum(*arguments))

    def _protected(self, content):
        memory = between_protected_pages(len(content), True)
        memory[:] = np.frombuffer(content, "u1")
        return memory


def _accepted(source):
    """The bytes of the packed tensors that load. Only loading may refuse them."""
    try:
        is_file = isinstance(source, Path)
        tensors = [*mm.load(source).values()] if is_file else [mm.from_buffer(source)]
    except ValueError:
        return []
    return [x.tobytes() for x in tensors if isinstance(x, mm.Packed) and max(x.shape) < 1 << 16]


strictly = mm.fuse(strict=True)
_conjugated = strictly(lambda a, b: (a.conj() @ b) * 2j)
_hermitian = strictly(lambda x: x @ x.conj().T)


@strictly
def _moves(table, indices, out, axis):
    picked = np.take(table, indices, axis)
    where = (slice(None),) * axis + (indices,)
    out[...] = table
    out[where] = table[where] + 1
    return np.concatenate([picked, np.pad(picked, 1)[1:-1, 1:-1]], axis)


def _parts(x, w, e, start, stop):
    joined = mm.concatenate([w[e][:, start:stop], w[e]])
    return w[e], joined, x @ joined


_REDUCTIONS = ["sum", "max", "min", "any", "all", "argmax", "argmin"]
_search = strictly(lambda a, b, count, largest: mm.topk(a @ b, count, largest=largest))


@strictly
def _reduce(x, name, axis, keepdims):
    return [getattr(y, name)(axis, keepdims=keepdims) for y in (x, abs(x) - x.max(-1)[..., None])]


_FUSED = [
    strictly(lambda a, b, other, s: (mm.relu((y := a @ b) + other), np.where(y > other, y, s))),
    strictly(lambda a, b, other, s: (mm.sigmoid(y := a @ b) * other, y * s - a @ b)),
    strictly(
        lambda a, b, other, s: (np.clip(y := a @ b, -s, s), mm.gelu(y - y.sum() / 1e30) + other)
    ),
]
OPERATIONS = [x for name, x in (vars(Case) | vars(OperatorCase)).items() if name[0] != "_"]


def run(seed, first, count, operations=OPERATIONS, variants=1):
    for number, variant in itertools.product(range(first, first + count), range(variants)):
        case, operation = Case(seed, number, variant), operations[number % len(operations)]
        try:
            with mm.num_threads(case._pick(1, 1, 2, 3, 8)):
                operation(case)
            for array, memory in case.outputs:
                array[...] = np.full(array.itemsize, FILLER, "u1").view(array.dtype)[0]
                assert (memory == FILLER).all(), "a byte between the elements was written"
        except Exception as error:
            error.add_note(
                f"Case {number}, variant {variant}, of seed {seed}: "
                f"{operation.__name__} on {selection.current()}"
            )
            raise


def run_batch(seed, first, count):
    """How many fail. A run takes hours, so it goes on after those."""
    faulthandler.enable()
    targets = selection.runnable()
    if "MATMILL_TARGET" not in os.environ:
        os.environ["MATMILL_TARGET"] = targets[first // BATCH % len(targets)].name
    failures = 0
    for number in range(first, first + count):
        try:
            run(seed, number, 1, variants=VARIANTS)
        except Exception:
            traceback.print_exc()
            failures += 1
    print(f"Cases {first} to {number} on {selection.current()}: {failures} failed", flush=True)
    return failures


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    for name, default in (("--cases", 100_000), ("--seed", 0), ("--first", 0)):
        parser.add_argument(name, type=int, default=default)
    given = parser.parse_args()
    firsts = range(given.first, given.first + given.cases, BATCH)
    counts = [min(BATCH, firsts.stop - first) for first in firsts]
    with tempfile.TemporaryDirectory() as cache:
        os.environ["MATMILL_CACHE_DIR"] = cache
        with ProcessPoolExecutor(None, get_context("spawn"), max_tasks_per_child=1) as pool:
            failures = sum(pool.map(run_batch, itertools.repeat(given.seed), firsts, counts))
    sys.exit(f"{failures} cases failed" if failures else 0)


if __name__ == "__main__":
    main()
