"""The part of `matmill bench` that races ONNX Runtime on a whole model, with random weights."""

import time
from importlib import import_module
from importlib.util import find_spec

import numpy as np
from rich.console import Console

import matmill as mm
from matmill.cli.display import PAUSE, duration, relative_error, table_of, with_progress

#: The sizes of MiniLM.
_LAYERS, _WIDTH, _HEADS, _INNER = 6, 384, 12, 1536
_LINEAR = """
    {name}_product{n} = MatMul({x}{n}, {name}_weight{n})
    {name}{n} = Add({name}_product{n}, {name}_bias{n})"""
_SPLIT = """
    {name}_split{n} = Reshape({name}{n}, by_heads)
    {name}_heads{n} = Transpose<perm = {order}>({name}_split{n})"""
_ATTENTION = """
    scores{n} = MatMul(q_heads{n}, k_heads{n})
    scaled{n} = Mul(scores{n}, scale)
    shares{n} = Softmax(scaled{n})
    heads{n} = MatMul(shares{n}, v_heads{n})
    turned{n} = Transpose<perm = [0, 2, 1, 3]>(heads{n})
    mixed{n} = Reshape(turned{n}, joined)"""
_NORM = """
    {x}_sum{n} = Add({x}{n}, {skip}{n})
    {result} = LayerNormalization({x}_sum{n}, ones)"""
#: The sentences of a call, and their lengths. The first of those is seen before the clock starts.
_TRAFFIC = {"queries": (1, range(17, 33)), "batches of 8": (8, range(33, 65, 3))}
_ROUNDS, _TOLERANCE = 2, 1e-4


def _encoder(rng: np.random.Generator) -> bytes:
    onnx, nodes = import_module("onnx"), list[str]()
    weights = {"ones": np.ones(_WIDTH, "f4"), "scale": np.array((_HEADS / _WIDTH) ** 0.5, "f4")}
    weights |= {"by_heads": np.array([0, 0, _HEADS, -1]), "joined": np.array([0, 0, -1])}

    def linear(name: str, x: str, n: int, inputs: int = _WIDTH, outputs: int = _WIDTH) -> None:
        values = rng.standard_normal((inputs + 1, outputs), np.float32) * inputs**-0.5
        weights[f"{name}_weight{n}"], weights[f"{name}_bias{n}"] = values[:-1], values[-1]
        nodes.append(_LINEAR.format(name=name, x=x, n=n))

    for n in range(_LAYERS):
        for name, order in (("q", [0, 2, 1, 3]), ("k", [0, 2, 3, 1]), ("v", [0, 2, 1, 3])):
            linear(name, "x", n)
            nodes.append(_SPLIT.format(name=name, order=order, n=n))
        nodes.append(_ATTENTION.format(n=n))
        linear("out", "mixed", n)
        nodes.append(_NORM.format(x="out", skip="x", result=f"y{n}", n=n))
        linear("up", "y", n, outputs=_INNER)
        nodes.append(f"hidden{n} = Gelu(up{n})")
        linear("down", "hidden", n, inputs=_INNER)
        nodes.append(_NORM.format(x="down", skip="y", result=f"x{n + 1}", n=n))
    kind, body = f"float[batch, length, {_WIDTH}]", "\n".join(nodes)
    graph = f"encoder ({kind} x0) => ({kind} x{_LAYERS}) {{{body}}}"
    model = import_module("onnx.parser").parse_model(
        f'<ir_version: 10, opset_import: ["": 20]> {graph}'
    )
    model.graph.initializer.extend(map(onnx.numpy_helper.from_array, weights.values(), weights))
    return bytes(model.SerializeToString())


def compare_with_onnx_runtime(console: Console) -> None:
    if not (find_spec("onnx") and find_spec("onnxruntime")):
        console.print("For a whole model beside a peer: pip install onnx onnxruntime")
        return
    runtime, rng = import_module("onnxruntime"), np.random.default_rng(0)
    model, options = _encoder(rng), runtime.SessionOptions()
    options.intra_op_num_threads = mm.get_num_threads()
    sessions = runtime.InferenceSession(model, options), mm.onnx.InferenceSession(model)
    title = "An encoder of MiniLM's size, with a new length in every call"
    table = table_of(["calls", "tokens"], ["ONNX Runtime", "matmill", "speed-up", "error"], title)
    for name in with_progress(console, list(_TRAFFIC), "Timing"):
        batch, lengths = _TRAFFIC[name]
        first, *new = ({"x0": rng.standard_normal((batch, n, _WIDTH), "f4")} for n in lengths)
        expected, result = (session.run(None, first)[0] for session in sessions)
        if not (error := relative_error(result, expected)) <= _TOLERANCE:
            raise ValueError(f"the encoder's result is wrong by {error:.1e}")
        seconds = [0.0, 0.0]
        for turn in range(_ROUNDS):
            for place, session in enumerate(sessions):
                time.sleep(PAUSE)
                session.run(None, first)
                start = time.perf_counter()
                for feed in new[turn::_ROUNDS]:
                    session.run(None, feed)
                seconds[place] += (time.perf_counter() - start) / len(new)
        figures = *map(duration, seconds), f"{seconds[0] / seconds[1]:.1f}x", f"{error:.0e}"
        table.add_row(name, f"{lengths[1]} to {lengths[-1]}", *figures)
    console.print(table)
