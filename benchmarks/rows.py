"""The suites rows and attention."""

from collections.abc import Iterator

import numpy as np
import torch
from onnx.helper import make_node
from torch.nn import functional

import matmill as mm
from benchmarks import peers
from benchmarks.floats import random
from benchmarks.harness import OURS, Case
from matmill.jit.types import f32
from matmill.targets.target import MULTIPLY_ADD

ROW_SHAPES = [(4096, 32), (1536, 128), (128, 384), (2048, 768), (1, 4096), (64, 8192)]
#: Batch, heads, groups, queries, keys, d, and whether it is causal.
ATTENTION_SHAPES = [
    (1, 12, 12, 16, 16, 32, False),
    (16, 12, 12, 128, 128, 32, False),
    (1, 12, 12, 197, 197, 64, False),
    (1, 6, 6, 1500, 1500, 64, False),
    (1, 9, 3, 512, 512, 64, True),
    (1, 8, 2, 2048, 2048, 128, True),
    (1, 16, 4, 32, 1024, 96, True),
    (1, 9, 3, 1, 128, 64, True),
    (1, 32, 8, 1, 4096, 128, True),
    (4, 12, 12, 1, 1024, 64, True),
]


@mm.fuse(strict=True)
def layer_norm(x, gain, bias):
    mean, variance = x.mean(-1, keepdims=True), x.var(-1, keepdims=True)
    return (x - mean) / np.sqrt(variance + 1e-5) * gain + bias


@mm.fuse(strict=True)
def softmax(x):
    powers = np.exp(x - x.max(-1, keepdims=True))
    return powers / powers.sum(-1, keepdims=True)


def rows(threads: int) -> Iterator[Case]:
    for make in (_layer_norm_case, _softmax_case):
        for shape in ROW_SHAPES:
            yield make(random(shape), threads)


def _layer_norm_case(x: np.ndarray, threads: int) -> Case:
    gain, bias = (random(x.shape[-1:], seed=seed) for seed in (1, 2))
    tx, tgain, tbias = map(peers.tensor, (x, gain, bias))
    node = make_node("LayerNormalization", ["x", "gain", "bias"], ["y"])
    contestants = {
        OURS: lambda: layer_norm(x, gain, bias),
        "PyTorch": lambda: functional.layer_norm(tx, gain.shape, tgain, tbias),
        **peers.onnx_runtime(peers.graph([node], x, {"gain": gain, "bias": bias}), x, threads),
    }
    return _row_case("layer norm", contestants, layer_norm.__wrapped__(x.astype(float), gain, bias))


def _softmax_case(x: np.ndarray, threads: int) -> Case:
    tx, node = peers.tensor(x), make_node("Softmax", ["x"], ["y"])
    contestants = {
        OURS: lambda: softmax(x),
        "PyTorch": lambda: torch.softmax(tx, -1),
        **peers.onnx_runtime(peers.graph([node], x, {}), x, threads),
    }
    return _row_case("softmax", contestants, softmax.__wrapped__(x.astype(float)))


def _row_case(name: str, contestants: dict, expected: np.ndarray) -> Case:
    title, size = f"{name} {expected.shape}", expected.size
    return Case(title, contestants, expected, 1e-5, MULTIPLY_ADD[f32], size, 8 * size)


def attention(threads: int) -> Iterator[Case]:
    for shape in ATTENTION_SHAPES:
        yield _attention_case(*shape)


def _attention_case(
    batch: int, heads: int, groups: int, queries: int, keys: int, d: int, causal: bool
) -> Case:
    q = random((batch, heads, queries, d))
    k, v = (random((batch, groups, keys, d), seed=seed) for seed in (1, 2))
    # PyTorch aligns the first query with the first key, so it needs a mask if some are cached.
    seen = np.tri(queries, keys, keys - queries if causal else keys, bool)
    is_square = causal and queries == keys
    mask = (
        None if is_square or seen.all() else peers.tensor(np.where(seen, 0, -np.inf).astype("f4"))
    )
    tensors, attend = [peers.tensor(x) for x in (q, k, v)], functional.scaled_dot_product_attention
    contestants = {
        OURS: lambda: mm.attention(q, k, v, causal=causal),
        "PyTorch": lambda: attend(*tensors, mask, is_causal=is_square, enable_gqa=heads > groups),
    }
    if queries == 1 and heads > groups:  # It reads the keys only once if the heads are queries.
        stacked = tensors[0].reshape(batch, groups, -1, d)
        contestants["PyTorch, heads as queries"] = lambda: attend(stacked, *tensors[1:]).view(
            q.shape
        )
    wide = [x.double() for x in tensors]
    expected = attend(*wide, torch.from_numpy(seen), enable_gqa=True).numpy()
    title = f"{batch} x {heads}/{groups} heads, {queries} x {keys}, d {d}" + ", causal" * causal
    work, nbytes = 2 * batch * heads * int(seen.sum()) * d, 2 * (q.nbytes + k.nbytes)
    return Case(title, contestants, expected, 1e-5, MULTIPLY_ADD[f32], work, nbytes)
