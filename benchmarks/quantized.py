"""The suites int8 and blocks."""

import warnings
from collections.abc import Iterator
from dataclasses import replace

import gguf
import numpy as np
import torch
from onnx.helper import make_node

import matmill as mm
from benchmarks import ik_peer, peers
from benchmarks.floats import LAYERS, random
from benchmarks.harness import OURS, Case, Contestant, cold_bytes, is_held_to_avx2
from matmill.formats.catalog import GGML
from matmill.jit.types import i8, i32, u8
from matmill.targets import selection

ZERO_POINT = 131
#: Without VNNI, ONNX Runtime is exact only if its weights are unsigned, with this zero point.
_MIDDLE = np.array(128, np.uint8)


def int8(threads: int) -> Iterator[Case]:
    for make in (_integer_case, _dynamic_case):
        for shape in LAYERS:
            yield make(*shape, threads)


def _integer_case(m: int, k: int, n: int, threads: int) -> Case:
    rng = np.random.default_rng(0)
    x, w = rng.integers(0, 256, (m, k), np.uint8), rng.integers(-128, 128, (k, n), np.int8)
    packed, zero = mm.pack(w), np.array(ZERO_POINT, np.uint8)

    def onnx_runtime(name: str, weights: dict[str, np.ndarray]) -> dict[str, Contestant]:
        node = make_node("MatMulInteger", ["x", *weights], ["y"])
        model = peers.graph([node], x, weights, np.dtype("i4"))
        return peers.onnx_runtime(model, x, threads, name)

    # `_int_mm` has neither uint8 nor zero points. It gets its input signed and its correction made.
    signed, columns, rows = map(peers.tensor, ((x ^ 128).view(np.int8), w, w.T.copy()))
    correction = peers.tensor((128 - ZERO_POINT) * w.sum(0, np.int32))
    contestants = {
        OURS: lambda: mm.matmul(x, packed, a_zero_point=ZERO_POINT),
        "torch._int_mm": lambda: torch._int_mm(signed, columns).add_(correction),
        "torch._int_mm, (n, k)": lambda: torch._int_mm(signed, rows.T).add_(correction),
        **onnx_runtime("ONNX Runtime", {"w": w, "zero": zero}),
        **onnx_runtime("ONNX Runtime, uint8", {"w": _unsigned(w), "zero": zero, "middle": _MIDDLE}),
    }
    expected = (x - float(ZERO_POINT)) @ w.astype(float)
    return _case(f"uint8 x int8 {m, k, n}", contestants, expected, 0, x, packed)


def _unsigned(w: np.ndarray) -> np.ndarray:
    return w.view(np.uint8) ^ _MIDDLE


def _dynamic_case(m: int, k: int, n: int, threads: int) -> Case:
    x, w = random((m, k)), random((k, n), seed=1)
    packed, scales = mm.pack(w, "int8"), np.abs(w).max(0) / np.float32(127)
    codes = np.rint(w / scales).astype(np.int8)

    def onnx_runtime(name: str, weights: dict[str, np.ndarray]) -> dict[str, Contestant]:
        node = make_node("DynamicQuantizeMatMul", ["x", *weights], ["y"], domain="com.microsoft")
        return peers.onnx_runtime(peers.graph([node], x, weights), x, threads, name)

    unsigned = {"w": _unsigned(codes), "scales": scales, "middle": np.full(n, _MIDDLE)}
    model, tx = torch.nn.Sequential(torch.nn.Linear(k, n, bias=False)), peers.tensor(x)
    model[0].weight.data = peers.tensor(w.T.copy())
    with warnings.catch_warnings(action="ignore"):
        config = {torch.nn.Linear: torch.ao.quantization.per_channel_dynamic_qconfig}
        fbgemm = torch.ao.quantization.quantize_dynamic(model, config)[
            0
        ]._packed_params._packed_params
    contestants = {
        OURS: lambda: mm.matmul(x, packed),
        "FBGEMM": lambda: torch.ops.quantized.linear_dynamic(tx, fbgemm, True),
        **onnx_runtime("ONNX Runtime", {"w": codes, "scales": scales}),
        **onnx_runtime("ONNX Runtime, uint8", unsigned),
    }
    return _case(f"float32 x int8 {m, k, n}", contestants, x.astype(float) @ w, 0.04, x, packed)


def blocks(threads: int) -> Iterator[Case]:
    from benchmarks import ggml_peer

    if not ik_peer.library():
        print(f"| without {ik_peer.NAME}, the fastest peer: set `IK_LIBRARY` | | | | | |")
    k, n = 2048, 5632
    for format in GGML:
        data = ggml_peer.quantize(random((n, k), seed=1), format)
        values = gguf.dequantize(data, gguf.GGMLQuantizationType[format.upper()]).astype(float)
        for m, copies in ((1, 1), (8, 1), (256, 1), (1, cold_bytes() // data.nbytes)):
            x, rows = random((m, k)), np.tile(data, (copies, 1))
            packed = mm.from_blocks(rows, format)
            contestants = {
                OURS: lambda x=x, packed=packed: mm.matmul(x, packed),
                **ik_peer.multiply(x, rows, format, threads),
                **_n_bits(x, rows, format, threads),
            }
            if not is_held_to_avx2():  # It is compiled for all that the CPU has.
                contestants |= ggml_peer.multiply(x, rows, format, threads)
            expected = np.tile(x @ values.T, copies)
            case = _case(f"{format} {m, k, len(rows)}", contestants, expected, 0.02, x, packed)
            yield replace(case, dot=selection.current().code_dot(GGML[format].blocks.level_bits))


def _n_bits(x: np.ndarray, data: np.ndarray, format: str, threads: int) -> dict[str, Contestant]:
    """ONNX Runtime on the same values. It has nothing like the other formats."""
    if format not in ("q4_0", "q8_0"):
        return {}
    n, k = len(data), x.shape[1]
    rows = data.reshape(n, k // 32, -1)
    scales, codes = rows[..., :2].view("f2").astype("f4").ravel(), rows[..., 2:] ^ 128
    if format == "q4_0":
        nibbles = np.concatenate([rows[..., 2:] & 15, rows[..., 2:] >> 4], axis=-1)
        codes = nibbles[..., ::2] | nibbles[..., 1::2] << 4
    sizes = {"K": k, "N": n, "bits": int(format[1]), "block_size": 32, "accuracy_level": 4}
    node = make_node("MatMulNBits", ["x", "w", "scales"], ["y"], domain="com.microsoft", **sizes)
    return peers.onnx_runtime(peers.graph([node], x, {"w": codes, "scales": scales}), x, threads)


def _case(name, contestants, expected, tolerance, x, packed) -> Case:
    dot, nbytes = selection.current().dot(u8, i8, i32), x.nbytes + packed.nbytes + 4 * expected.size
    return Case(name, contestants, expected, tolerance, dot, expected.size * x.shape[1], nbytes)
