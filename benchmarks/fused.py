"""The suite fused."""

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

SHAPES = [(16, 768, 3072), (256, 384, 1536), (4096, 64, 256), (16384, 32, 64)]


@mm.fuse
def bias_gelu(x, w, bias):
    return mm.gelu(x @ w + bias)


@mm.fuse
def gated(x, w_gate, w_up):
    return mm.silu(x @ w_gate) * (x @ w_up)


def fused(threads: int) -> Iterator[Case]:
    for make in (_bias_gelu_case, _gated_case):
        for m, k, n in SHAPES:
            yield make(random((m, k)) / k**0.5, random((k, n), seed=1), threads)


def _bias_gelu_case(x: np.ndarray, w: np.ndarray, threads: int) -> Case:
    bias, packed = random((w.shape[1],)), mm.pack(w)
    tx, rows, tbias = map(peers.tensor, (x, w.T.copy(), bias))
    reordered, linear = peers.onednn_weight(w, len(x)), torch.ops.mkldnn._linear_pointwise.default
    nodes = [
        make_node("MatMul", ["x", "w"], ["p"]),
        make_node("BiasGelu", ["p", "bias"], ["y"], domain="com.microsoft"),
    ]
    contestants = {
        OURS: lambda: bias_gelu(x, packed, bias),
        "PyTorch": lambda: functional.gelu(functional.linear(tx, rows, tbias)),
        "oneDNN": lambda: linear(tx, reordered, tbias, "gelu", [], "none"),
        **peers.onnx_runtime(peers.graph(nodes, x, {"w": w, "bias": bias}), x, threads),
    }
    expected = functional.gelu(tx.double() @ rows.double().T + tbias).numpy()
    return _case("bias + GELU", contestants, expected, x, w, products=1)


def _gated_case(x: np.ndarray, w: np.ndarray, threads: int) -> Case:
    u = random(w.shape, seed=2)
    gate, up = mm.pack(w), mm.pack(u)
    tx, gate_rows, up_rows = map(peers.tensor, (x, w.T.copy(), u.T.copy()))
    first, second = (peers.onednn_weight(weight, len(x)) for weight in (w, u))
    linear = torch.ops.mkldnn._linear_pointwise
    nodes = [
        make_node("MatMul", ["x", "w"], ["gate"]),
        make_node("MatMul", ["x", "u"], ["up"]),
        make_node("Sigmoid", ["gate"], ["sigmoid"]),
        make_node("Mul", ["gate", "sigmoid"], ["silu"]),
        make_node("Mul", ["silu", "up"], ["y"]),
    ]
    contestants = {
        OURS: lambda: gated(x, gate, up),
        "PyTorch": lambda: functional.silu(functional.linear(tx, gate_rows), inplace=True).mul_(
            functional.linear(tx, up_rows)
        ),
        "oneDNN": lambda: linear.binary(
            tx, linear.default(tx, first, None, "swish", [], ""), second, None, "mul"
        ),
        **peers.onnx_runtime(peers.graph(nodes, x, {"w": w, "u": u}), x, threads),
    }
    wide = tx.double()
    expected = (functional.silu(wide @ gate_rows.double().T) * (wide @ up_rows.double().T)).numpy()
    return _case("gated pair", contestants, expected, x, w, products=2)


def _case(name, contestants, expected, x, w, products) -> Case:
    work, nbytes = products * len(x) * w.size, x.nbytes + products * w.nbytes + 4 * expected.size
    title = f"{name} {len(x), *w.shape}"
    return Case(title, contestants, expected, 1e-5, MULTIPLY_ADD[f32], work, nbytes)
