"""Attention over a paged cache, against its definition in float64."""

import numpy as np
import pytest
from paged import Batch
from support import assert_same_bits

import matmill as mm
from matmill.formats.pages import CACHE_ELEMENTS, PAGE

pytestmark = pytest.mark.usefixtures("vector_target")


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
