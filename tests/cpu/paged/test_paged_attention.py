"""Attention over a paged cache, against its definition in float64."""

import numpy as np
import pytest
from memory import beside_protected_page
from support import assert_same_bits, random

import matmill as mm
from matmill.formats.elements import DTYPES
from matmill.formats.pages import CACHE_ELEMENTS, PAGE, PageLayout
from matmill.ir import operators as op
from matmill.program.calls import run

pytestmark = pytest.mark.usefixtures("vector_target")


def build(ir, values, how):
    *operands, cos, sin = values
    return [ir.add(how, *operands, (cos, sin, cos, sin) if cos else ())]


class Batch:
    """Sequences of random heads, whose pages lie in a random order among garbage."""

    def __init__(self, rng, lengths, heads, groups, d, dv=None, cache="f32", **options):
        dv, self.format = dv or d, cache
        self.sinks = random(rng, (heads,), "f4") if options.pop("sinks", False) else None
        angles = np.outer(np.arange(max(lengths)), np.tile(rng.random(d // 2), 2))
        turns = [f(angles).astype("f4") for f in (np.cos, np.sin)]
        self.turns = turns if options.pop("rotates", False) else None
        self.how = op.PagedAttention(layer=1, **{"scale": d**-0.5, **options})
        shapes = (heads, d), (groups, d), (groups, dv)
        self.qkv = [[random(rng, (h, n, w), "f4") for h, w in shapes] for n in lengths]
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


SHAPES = [(9, 3, 64, None), (4, 4, 80, None), (8, 1, 6, 40), (2, 2, 1, 1), (14, 2, 128, 96)]
OPTIONS = [{}, {"window": 70}, {"softcap": 1.5, "sinks": True}, {"window": 300, "rotates": True}]


@pytest.mark.parametrize("cache", CACHE_ELEMENTS)
@pytest.mark.parametrize("options", OPTIONS, ids=lambda x: "+".join(x) or "plain")
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_a_token_has_its_value_and_the_same_bits_in_any_batch(rng, shape, options, cache):
    lengths, options = (600, 1, 130), {**options, "rotates": "rotates" in options and shape[2] > 1}
    batch = Batch(rng, lengths, *shape, cache=cache, **options)
    whole = np.split(batch.step(*((s, 0, n) for s, n in enumerate(lengths))), [600, 601])
    for sequence, result in enumerate(whole):
        np.testing.assert_allclose(result, batch.expected(sequence), atol=2e-5)

    batch.cache.view("u1")[...] = 255
    steps = [[(0, 0, 255), (2, 0, 63)], [(0, 255, 256)], [(2, 63, 66), (1, 0, 1), (0, 256, 258)]]
    steps += [[(0, 258, 510)], [(0, 510, 515)], [(2, 66, 130), (0, 515, 599)], [(0, 599, 600)]]
    for threads, spans in enumerate(steps):
        with mm.num_threads(1 + threads % 3):
            result = batch.step(*spans)
        assert_same_bits(result, np.concatenate([whole[s][a:b] for s, a, b in spans]))


def test_a_sliding_window_counts_the_token_itself(rng):
    batch = Batch(rng, [4], 1, 1, 1, window=2)
    batch.qkv = [[np.zeros((1, 4, 1), "f4")] * 2 + [np.float32([[[1], [2], [4], [8]]])]]
    assert batch.step((0, 0, 4)).ravel().tolist() == [1, 1.5, 3, 6]


@pytest.mark.parametrize("cache", ["f16", "q8_0"])
def test_values_beyond_the_format_saturate_and_zeros_stay(rng, cache):
    batch = Batch(rng, [2], 1, 1, 32, cache=cache)
    batch.qkv[0][2][0] = [[0], [1e9]]
    result = batch.step((0, 0, 2))
    assert not result[0].any()
    assert np.isfinite(result).all()


def test_an_index_beyond_the_cache_raises_before_anything_is_stored(rng):
    batch = Batch(rng, [PAGE], 2, 1, 8)
    batch.table += 1
    with pytest.raises(ValueError, match="a page is 1, but must be from 0 to 0"):
        batch.step((0, 0, 3))
    batch.table = batch.table[:, :0]
    with pytest.raises(ValueError, match="a position is"):
        batch.step((0, 0, 3))
    assert (batch.cache.view("u1") == 255).all()
