"""Chooses a token. The choice depends only on the logits, the seed and the text so far."""

import bisect
import hashlib
import itertools
import math
from collections.abc import Sequence

import numpy as np

from matmill.formats.elements import Array
from matmill.llm.files import Sampling, Scores

#: A long vector of weights is drawn from in two steps, since a running sum is slow.
_BLOCK = 256
#: For the best k, the maxima of so many times k interleaved parts give a close lower bound.
_PARTS = 16
#: The largest factor for the logits that is well within float32.
_COLDEST = 1e30


def choose(scores: Scores, row: int, tokens: Sequence[int], how: Sampling, seed: int) -> int:
    """As `transformers` does: the penalty, the temperature, top-k and then top-p."""
    temperature, top_k, top_p, penalty = how
    top_k, key = top_k if temperature else 1, f"{seed} {len(tokens)}"
    if penalty == 1 and 0 < top_k <= scores.best.shape[1]:
        # After a pass NumPy's code has left the caches, and each of its calls takes 8 us.
        best, candidates = scores.best[row, :top_k].tolist(), scores.best_tokens[row]
    else:
        logits = scores.logits[row]
        if penalty != 1:
            seen = logits[indices := np.array(tokens)]
            logits[indices] = np.where(seen < 0, seen * penalty, seen / penalty)
        top = _checked(logits.max())
        if not 0 < top_k < len(logits):
            with np.errstate(all="ignore"):
                weights = np.exp((logits - top) * min(1 / temperature, _COLDEST))
            return _draw_from_all(weights, top_p, key)
        best = logits[candidates := _best(logits, top_k)].tolist()
    top = _checked(best[0])
    if len(best) == 1:
        return int(candidates[0])
    totals = list(itertools.accumulate([math.exp((x - top) / temperature) for x in best]))
    nucleus = totals[bisect.bisect_left(totals, top_p * totals[-1])]
    return int(candidates[bisect.bisect_right(totals, _uniform(key) * nucleus)])


def _checked(top: float) -> float:
    if not math.isfinite(top):
        raise FloatingPointError(f"the model gives a logit of {top}: its weights may be damaged")
    return top


def _uniform(key: str) -> float:
    """From 0 to below 1. It has no state that a guess or an interruption could advance."""
    bits = int.from_bytes(hashlib.blake2b(key.encode(), digest_size=8).digest(), "little")
    return (bits >> 12) * 2.0**-52


def _best(logits: Array, k: int) -> Array:
    """The places of the k largest, in order."""
    parts = min(_PARTS * k, len(logits))
    maxima = logits[: len(logits) // parts * parts].reshape(-1, parts).max(0)
    maxima.partition(-k)
    (places,) = (logits >= maxima[-k]).nonzero()
    order: Array = places[(-logits[places]).argsort(kind="stable")]
    return order[:k]


def _draw_from_all(weights: Array, top_p: float, key: str) -> int:
    """A draw counts if the likelier tokens have less than `top_p` of the weight: no sort."""
    drawn, limit = _draw(weights, key), top_p < 1 and top_p * weights.sum()
    while top_p < 1:
        likelier = weights * (weights > weights[drawn])
        if (mass := likelier.sum()) < limit or not mass:
            break
        weights, key = likelier, key + "'"
        drawn = _draw(weights, key)
    return drawn


def _draw(weights: Array, key: str) -> int:
    start = _BLOCK * _place(np.add.reduceat(weights, np.arange(0, len(weights), _BLOCK)), key)
    return start + _place(weights[start : start + _BLOCK], key + " within")


def _place(weights: Array, key: str) -> int:
    totals = weights.cumsum(dtype=np.float64)
    return int(totals.searchsorted(_uniform(key) * totals[-1], "right"))
