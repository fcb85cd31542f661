"""Attention over a paged cache, and its definition. The fuzzer imports this too."""

import numpy as np
from memory import beside_protected_page

from matmill.formats.elements import DTYPES
from matmill.formats.pages import CACHE_ELEMENTS, PAGE, PageLayout
from matmill.ir import operators as op
from matmill.program.calls import run


def build(ir, values, how):
    *operands, cos, sin = values
    return [ir.add(how, *operands, (cos, sin, cos, sin) if cos else ())]


class Batch:
    """Sequences of random heads, whose pages lie in a random order among garbage."""

    def __init__(self, rng, lengths, heads, groups, d, dv=None, cache="f32", **options):
        dv, self.format = dv or d, cache
        self.sinks = rng.standard_normal(heads, "f4") if options.pop("sinks", False) else None
        angles = np.outer(np.arange(max(lengths)), np.tile(rng.random(d // 2), 2))
        turns = [f(angles).astype("f4") for f in (np.cos, np.sin)]
        self.turns = turns if options.pop("rotates", False) else None
        self.how = op.PagedAttention(layer=1, **{"scale": d**-0.5, **options})
        shapes = (heads, d), (groups, d), (groups, dv)
        self.qkv = [[rng.standard_normal((h, n, w), "f4") for h, w in shapes] for n in lengths]
        width, element = -(-max(lengths) // PAGE), CACHE_ELEMENTS[cache]
        self.table = rng.permutation(len(lengths) * width).reshape(-1, width)
        shape = self.table.size, 2, groups, PageLayout(element, d, dv).items
        self.cache = beside_protected_page(np.empty(shape, DTYPES[element]))
        self.cache.view("u1")[...] = 255  # NaN, also as a scale.

    def step(self, *spans):
        """Each span is (sequence, first token, end)."""
        parts = [[x[:, a:b] for x in self.qkv[s]] for s, a, b in spans]
        q, k, v = (beside_protected_page(np.concatenate(x, 1)) for x in zip(*parts, strict=True))
        positions = np.concatenate([np.arange(a, b) for _, a, b in spans])
        sequences = np.concatenate([np.full(b - a, s) for s, a, b in spans])
        turns = [x[None, positions] for x in self.turns] if self.turns else [None, None]
        arrays = [self.cache, q, k, v, positions, sequences, self.table, self.sinks, *turns]
        return run(build, (self.how,), arrays)[0]

    def expected(self, sequence):
        (q, k, v), (_, scale, window, cap) = self.qkv[sequence], self.how
        if self.turns:
            cos, sin = (x[: q.shape[1]] for x in self.turns)
            signs = np.repeat(np.float32([-1, 1]), q.shape[2] // 2)
            q, k = (x * cos + np.roll(x, q.shape[2] // 2, -1) * signs * sin for x in (q, k))
        k, v = (stored(x, self.format).repeat(len(q) // len(x), 0) for x in (k, v))
        scores = q.astype("f8") @ k.mT * scale
        scores = np.tanh(scores / cap) * cap if cap else scores
        distance = np.subtract.outer(*[np.arange(q.shape[1])] * 2)
        weights = np.exp(scores) * ((distance >= 0) & (distance < (window or np.inf)))
        sinks = 0 if self.sinks is None else np.exp(self.sinks)[:, None, None]
        return (weights / (weights.sum(-1, keepdims=True) + sinks) @ v).swapaxes(0, 1)


def stored(x, format):
    if format != "q8_0":
        return x.astype(DTYPES[CACHE_ELEMENTS[format]]).astype("f8")
    padded = np.pad(x, [(0, 0), (0, 0), (0, -x.shape[2] % 32)]).reshape(*x.shape[:2], -1, 32)
    scales = (abs(padded).max(-1, keepdims=True) / 127).astype("f2").astype("f4")
    values = np.rint(padded * (1 / scales)).clip(-127, 127) * scales
    return values.reshape(*x.shape[:2], -1)[..., : x.shape[2]].astype("f8")
