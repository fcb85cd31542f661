"""What an operation means, in float64, for both the tests and the fuzzer."""

import numpy as np


def attention(q, k, v, mask=None, causal=False, scale=None, lengths=None):
    q, k, v = (x.astype(float) for x in (q, k, v))
    k, v = (np.repeat(x, q.shape[-3] // x.shape[-3], axis=-3) for x in (k, v))
    queries, keys = q.shape[-2], k.shape[-2]
    scores = q @ k.mT * (max(q.shape[-1], 1) ** -0.5 if scale is None else scale)
    if mask is not None:
        scores = np.where(mask, scores, -np.inf) if mask.dtype == bool else scores + mask
    limits = np.asarray(keys if lengths is None else lengths)[..., None, None, None]
    later = np.arange(queries)[::-1, None] * causal
    scores = np.where(np.arange(keys) < limits - later, scores, -np.inf)
    weights = np.exp(scores - scores.max(-1, keepdims=True, initial=-1e300))
    return weights / np.maximum(weights.sum(-1, keepdims=True), 1) @ v
