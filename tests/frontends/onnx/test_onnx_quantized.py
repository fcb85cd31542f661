"""Quantized files, as ONNX Runtime's quantizers write them, and its own operators."""

import numpy as np
import pytest
from onnx_graphs import Writer, assert_as_peer, assert_near, one_node, onnx, peer, run, steps

from matmill.cpu.conv.plan import ConvolutionPlan
from matmill.jit.types import bf16, f32

quantization = pytest.importorskip("onnxruntime.quantization")

OWN = {"domain": "com.microsoft"}


def network(rng):
    def weight(*shape):
        return (rng.standard_normal(shape) / np.sqrt(np.prod(shape[1:]))).astype("f4")

    g = Writer()
    x = g.Relu(
        g.Conv(g.input("x", ["n", 16, 9, 9]), weight(32, 16, 3, 3), weight(32) / 4, pads=[1] * 4)
    )
    y = g.Sigmoid(g.Conv(x, weight(32, 1, 3, 3), group=32, pads=[1, 0, 1, 2]))
    y = g.LeakyRelu(g.Conv(g.Add(g.Mul(x, y), x), weight(16, 16, 1, 1), group=2, strides=[2, 2]))
    y = g.AveragePool(g.Concat(y, g.MaxPool(y, kernel_shape=[1, 1]), axis=1), kernel_shape=[2, 2])
    y = g.Gemm(g.Flatten(g.GlobalAveragePool(y)), weight(64, 32), weight(64), transB=1)
    return g.model((g.Softmax(g.MatMul(y, weight(64, 10))), "f4", ["n", 10]))


def integer_steps(model, feed):
    plans = steps(model, feed).plans
    products = [y for x in plans for y in getattr(x, "methods", ())]
    convolutions = [x.problem.method for x in plans if isinstance(x, ConvolutionPlan)]
    return sum(x.dot.accumulator.is_integer for x in (*products, *convolutions))


@pytest.mark.parametrize("per_channel", [False, True])
@pytest.mark.parametrize("weights", ["QInt8", "QUInt8"])
@pytest.mark.parametrize("way", ["dynamic", "QDQ", "QOperator", "QDQ of int8"])
def test_a_quantized_network(way, weights, per_channel, rng, tmp_path):
    feeds = [{"x": rng.standard_normal((n, 16, 9, 9), "f4")} for n in (4, 3, 1)]
    remaining, path = iter(feeds), tmp_path / "model.onnx"
    onnx.save(network(rng), plain := tmp_path / "plain.onnx")

    class Calibration(quantization.CalibrationDataReader):
        def get_next(self):
            return next(remaining, None)

    # With all 8 bits, ONNX Runtime's own sums saturate on some CPUs.
    how = {
        "per_channel": per_channel and (way, weights) != ("dynamic", "QUInt8"),
        "reduce_range": True,
    }
    how["weight_type"] = quantization.QuantType["QInt8" if "int8" in way else weights]
    if way == "dynamic":
        quantization.quantize_dynamic(plain, path, **how)
    else:
        how["activation_type"] = quantization.QuantType["QInt8" if "int8" in way else "QUInt8"]
        quantization.quantize_static(
            plain, path, Calibration(), quantization.QuantFormat[way.split()[0]], **how
        )
    for feed in feeds:
        assert_as_peer(path, feed, 0.03)
    assert integer_steps(path, feed) >= 5


@pytest.mark.parametrize("groups", [1, 2, 8])
@pytest.mark.parametrize(("x_type", "w_type"), [("u1", "u1"), ("u1", "i1"), ("i1", "i1")])
@pytest.mark.parametrize("fed", [1, 4])
def test_integer_convolution_is_exact(x_type, w_type, groups, fed, rng, integer_target):
    def codes(dtype, *shape):
        return rng.integers(0, 256, shape).astype(dtype)

    x = codes(x_type, 2, 8, 6, 7)
    w = codes(w_type, 8, 8 // groups, 3, 2)
    x_point = codes(x_type)
    w_point = codes(w_type, 8)
    how = {"group": groups, "pads": [1, 0, 2, 1], "strides": [2, 1]}
    centred = (x.astype("f4") - x_point, w.astype("f4") - w_point[:, None, None, None])
    model, feed = one_node("Conv", *centred, **how)
    (result,) = run(*one_node("ConvInteger", x, w, x_point, w_point, fed=fed, **how))
    np.testing.assert_array_equal(result, peer(model).run(None, feed)[0])


@pytest.mark.parametrize("x", [[0.0, 0.0], [1.0, 2.5], [-3.0, -0.1], [-1.3, 0.77, 4.0], []])
def test_dynamic_quantizing_is_exact(x):
    assert_as_peer(*one_node("DynamicQuantizeLinear", np.float32(x), outputs=3), 0)


@pytest.mark.parametrize("points", [None, "u1", "f4"])
@pytest.mark.parametrize(
    ("bits", "block", "level"), [(4, 32, 0), (4, 128, 4), (8, 16, 0), (2, 64, 1)]
)
def test_products_by_blocks(bits, block, level, points, rng):
    count, n, k = -(-200 // block), 24, 200
    codes = rng.integers(0, 256, (n, count, block * bits // 8), "u1")
    scales = rng.uniform(0.5, 1, n * count).astype("f4")
    zeros = {
        None: None,
        "u1": rng.integers(0, 256, n * -(-count * bits // 8), "u1"),
        "f4": scales * 3,
    }[points]
    zeros = None if points == "f4" and bits != 4 else zeros
    how = {"K": k, "N": n, "bits": bits, "block_size": block, "accuracy_level": level, **OWN}
    x = rng.standard_normal((2, 3, k), "f4")
    assert_as_peer(
        *one_node("MatMulNBits", x, codes, scales, zeros, None, scales[:n], **how),
        0.02 if level == 4 else 1e-5,
    )


@pytest.mark.parametrize(
    ("axis", "block", "turns"), [(0, 32, 0), (1, 32, 1), (1, 0, 0), (0, 0, 1), (0, 0, 0)]
)
@pytest.mark.parametrize("dtype", ["int8", "uint4"])
def test_only_the_weight_is_quantized(dtype, axis, block, turns, rng):
    g, shape = Writer(), [2, 64][:: 1 - 2 * axis] if block else [64]
    codes, points = (rng.integers(0, 16, x).astype(dtype) for x in ((64, 64), shape))
    w = g.DequantizeLinear(
        codes, rng.uniform(0.5, 1, shape).astype("f4"), points, axis=axis, block_size=block
    )
    model = g.bytes(g.Gemm(g.input("x", [None, 64]), w, transB=turns))
    assert_as_peer(model, {"x": rng.standard_normal((3, 64), "f4")})


def own_cases():
    rng = np.random.default_rng(0)

    def floats(*shape):
        return rng.standard_normal(shape, "f4")

    x, vector, w, bias = floats(2, 5, 8), floats(8), floats(8, 24) / 3, floats(24)
    mask, heads = np.int32([[1, 1, 1, 1, 1], [1, 1, 0, 0, 0]]), {"num_heads": 2}
    for name in ("Gelu", "FastGelu", "QuickGelu"):
        yield name, (x,), {}
    for name in ("BiasGelu", "FastGelu"):
        yield name, (x, vector), {}
    yield (
        "SkipLayerNormalization",
        (x, floats(2, 5, 8), vector, floats(8), floats(8)),
        {"epsilon": 0.1},
    )
    yield "SkipSimplifiedLayerNormalization", (x, floats(2, 5, 8), vector), {"epsilon": 0.1}
    ids, tables = rng.integers(0, 2, (2, 5), "i4"), (floats(9, 8), floats(7, 8), floats(2, 8))
    yield (
        "EmbedLayerNormalization",
        (ids, 1 - ids, *tables, vector, floats(8), mask),
        {"outputs": 3},
    )
    for given in (
        None,
        mask,
        np.int32([5, 2]),
        np.int32([5, 4, 1, 2]),
        rng.integers(0, 2, (2, 5, 5), "i4") | np.eye(5, dtype="i4"),
    ):
        yield "Attention", (x, w, bias, given), heads
    yield "Attention", (x, w, bias, mask), {"unidirectional": 1, "scale": 0.3, **heads}
    yield (
        "Attention",
        (x, w, bias, None, None, floats(1, 2, 5, 5)),
        {"qkv_hidden_sizes": [6, 6, 12], **heads},
    )
    yield "MultiHeadAttention", (x, floats(2, 5, 8), floats(2, 5, 8), bias, mask), heads
    yield (
        "MultiHeadAttention",
        (x, floats(2, 3, 8), floats(2, 3, 4), None, None, floats(2, 2, 5, 3)),
        heads,
    )
    yield "MultiHeadAttention", (x, floats(2, 2, 3, 4), floats(2, 2, 3, 4)), heads
    yield "FusedMatMul", (x, floats(2, 4, 8)), {"transB": 1, "alpha": 0.5}
    yield "FusedGemm", (x[0], w, bias), {"activation": "LeakyRelu", "activation_alpha": 0.2}
    yield (
        "FusedConv",
        (x, floats(3, 5, 2), floats(3)),
        {"activation": "Clip", "activation_params": [0.0, 1.0]},
    )
    codes, steps = rng.integers(-60, 60, (8, 24), "i1"), np.abs(bias) / 99
    yield "DynamicQuantizeMatMul", (x, codes, steps, None, bias), {}
    pixels = rng.integers(0, 256, (2, 5, 8), "u1")
    yield "QAttention", (pixels, codes, bias, np.float32(0.01), steps, mask, np.uint8(100)), heads


@pytest.mark.parametrize(("operator", "inputs", "attributes"), list(own_cases()))
def test_an_operator_of_onnx_runtime(operator, inputs, attributes):
    model, feed = one_node(operator, *inputs, **attributes, **OWN)
    assert_near(run(model, feed), peer(model).run(None, feed))


@pytest.mark.parametrize("per_channel", [False, True])
def test_a_quantized_lstm(per_channel, rng, tmp_path):
    g = Writer()
    w, r, bias = (rng.uniform(-0.4, 0.4, (2, *x)).astype("f4") for x in ((64, 24), (64, 16), [128]))
    y = g.LSTM(g.input("x", ["t", 1, 24]), w, r, bias, hidden_size=16, direction="bidirectional")
    onnx.save(g.model((y, "f4", None)), plain := tmp_path / "plain.onnx")
    path, feed = tmp_path / "model.onnx", {"x": rng.standard_normal((9, 1, 24), "f4")}
    quantization.quantize_dynamic(plain, path, per_channel=per_channel, reduce_range=True)
    assert [x.op_type for x in onnx.load(path).graph.node] == ["DynamicQuantizeLSTM"]
    assert_as_peer(path, feed, 3e-3)
    assert integer_steps(path, feed) == 4


@pytest.mark.parametrize("dtype", ["u1", "i1"])
@pytest.mark.parametrize(("channels", "groups"), [(3, 1), (32, 32), (24, 24), (32, 1)])
def test_bytes_stay_bytes_from_layer_to_layer(dtype, channels, groups, rng):
    """The scales are powers of two, so that every order of the arithmetic gives the same codes."""
    g, point, outputs = Writer(), np.array(37, dtype), max(channels, 16)

    def rounded(x, scale):
        return g.DequantizeLinear(g.QuantizeLinear(x, scale, point), scale, point)

    w = rng.integers(-127, 128, (outputs, channels // groups, 3, 3), "i1")
    scales = np.float32(2.0 ** rng.integers(-9, -6, outputs))
    bias = g.DequantizeLinear(rng.integers(-999, 999, outputs, "i4"), scales / 32, axis=0)
    x = rounded(
        g.Pad(rounded(g.input("x", ["n", channels, 9, "w"]), 1 / 32), [0, 0, 1, 0] * 2), 1 / 32
    )
    y = g.Conv(x, g.DequantizeLinear(w, scales, axis=0), bias, group=groups, pads=[1, 2, 0, 1])
    y = rounded(g.MaxPool(rounded(y, 1 / 8), kernel_shape=[3, 2], pads=[1, 0, 1, 1]), 1 / 8)
    model = g.bytes(rounded(g.Add(rounded(g.Neg(y), 1 / 2), y), 1 / 16))
    for shape in ((1, channels, 9, 20), (2, channels, 9, 5)):
        assert_as_peer(model, feed := {"x": rng.standard_normal(shape, "f4")}, 0)
    assert integer_steps(model, feed) == 1


@pytest.mark.parametrize("weight", [0, 1, 127])
def test_a_huge_bias_does_not_overflow(weight):
    """Quantizers give one to a dead channel. With larger weights it must be added as a float."""
    g, scales = Writer(), np.float32([2.0**-24] * 16)
    x = g.DequantizeLinear(g.QuantizeLinear(g.input("x", [1, 16, 4, 4]), 1.0), 1.0)
    w = g.DequantizeLinear(np.full((16, 16, 1, 1), weight, "i1"), scales, axis=0)
    bias = g.DequantizeLinear(np.full(16, 2**31 - 5000, "i4"), scales, axis=0)
    assert_as_peer(g.bytes(g.Conv(x, w, bias)), {"x": np.full((1, 16, 4, 4), 255, "f4")})


def test_a_network_in_bfloat16(float_target, rng):
    model, feed = network(rng).SerializeToString(), {"x": rng.standard_normal((3, 16, 9, 9), "f4")}
    assert_as_peer(model, feed, 0.03, format="bf16", activations="bf16")
    plans = steps(model, feed, format="bf16", activations="bf16").plans
    first, depthwise, _ = (x.problem for x in plans if isinstance(x, ConvolutionPlan))
    assert first.method.dot.lhs == depthwise.x.element == float_target.dot(bf16, bf16, f32).lhs
