"""The peers that run whole models, each set up as its makers advise."""

import sys
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import numpy as np

import matmill as mm

ONNX_RUNTIME, OPENVINO = "ONNX Runtime", "OpenVINO"
#: From a model's inputs by name to its first output.
Runtime = Callable[[dict[str, np.ndarray]], np.ndarray]


def onnx_runtime(path: Path | str, is_exact: bool = False) -> Runtime:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = mm.get_num_threads(), 3
    if is_exact:  # Without VNNI its sums of bytes would saturate.
        options.add_session_config_entry("session.x64quantprecision", "1")
    session = onnxruntime.InferenceSession(path, options)
    return lambda feed: session.run(None, feed)[0]


def import_openvino():
    """Without its telemetry."""
    sys.modules["openvino_telemetry"] = sys.modules["openvino.tools.ovc"] = None
    import openvino

    return openvino


def openvino_options(streams: int = 1, precision: str = "f32") -> dict[str, object]:
    """Left to itself it computes in bfloat16, where the CPU has that."""
    threads = {"INFERENCE_NUM_THREADS": mm.get_num_threads(), "NUM_STREAMS": streams}
    return {"INFERENCE_PRECISION_HINT": precision, **threads}


def openvino(
    path: Path | str, streams: int = 1, shapes: dict | None = None, precision: str = "f32"
) -> Runtime:
    """Each stream takes its share of a batch. `shapes` are then those of a share."""
    core = import_openvino().Core()
    model = core.read_model(path)
    if shapes:
        model.reshape({name: list(shape) for name, shape in shapes.items()})
    compiled = core.compile_model(model, "CPU", openvino_options(streams, precision))
    requests = [compiled.create_infer_request() for _ in range(streams)]

    def in_streams(feed: dict[str, np.ndarray]) -> np.ndarray:
        for number, request in enumerate(requests):
            request.start_async({name: np.split(x, streams)[number] for name, x in feed.items()})
        for request in requests:
            request.wait()
        return np.concatenate([request.get_output_tensor(0).data for request in requests])

    def alone(feed: dict[str, np.ndarray]) -> np.ndarray:
        return requests[0].infer(feed, share_inputs=True, share_outputs=True)[0]

    return in_streams if streams > 1 else alone


def openvinos(
    path: Path | str, feed: dict[str, np.ndarray], is_fixed: bool, precision: str = "f32"
) -> dict[str, Callable[[], Runtime]]:
    """What makes each of its ways to run a file on batches like `feed`, or on just its shapes."""
    batch, makers = len(next(iter(feed.values()))), {}
    for streams in (1, 2) if batch % 2 == 0 and mm.get_num_threads() > 1 else (1,):
        shapes = {name: x.shape and (len(x) // streams, *x.shape[1:]) for name, x in feed.items()}
        name = OPENVINO + ", 2 streams" * (streams > 1)
        makers[name] = partial(openvino, path, streams, shapes if is_fixed else None, precision)
    return makers


def onnx_runtimes(
    path: Path | str, feed: dict[str, np.ndarray], is_fixed: bool
) -> dict[str, Runtime]:
    others = {name: make() for name, make in openvinos(path, feed, is_fixed).items()}
    return {ONNX_RUNTIME: onnx_runtime(path), **others}


def quantize_static(model, path: Path, feeds: Sequence[dict], **options) -> None:
    """Unsigned activations, and signed weights with a scale for each channel."""
    from onnxruntime import quantization

    class Calibration(quantization.CalibrationDataReader):
        def get_next(self) -> dict[str, np.ndarray] | None:
            return next(remaining, None)

    remaining, unsigned = iter(feeds), quantization.QuantType.QUInt8
    quantization.quantize_static(
        model, path, Calibration(), per_channel=True, activation_type=unsigned, **options
    )


def in_int8(plain: Path | str, folder: Path, feeds: Sequence[dict]) -> tuple[Path, Path]:
    """With dynamic scales, which suit ONNX Runtime, and with static ones, which OpenVINO needs."""
    import onnx
    from onnxruntime import quantization

    dynamic, static = folder / "dynamic.onnx", folder / "static.onnx"
    quantization.quantize_dynamic(plain, dynamic, per_channel=True, reduce_range=True)
    model = onnx.load(plain)
    if model.opset_import[0].version < 13:  # The first with a scale for each channel.
        model = onnx.version_converter.convert_version(model, 13)
    graph = model.graph
    weights = {x.name for x in graph.initializer}
    layers = [x.name for x in graph.node if x.op_type == "MatMul" and x.input[1] in weights]
    in_floats = {"OpTypesToExcludeOutputQuantization": ["MatMul"]}
    quantize_static(model, static, feeds, nodes_to_quantize=layers, extra_options=in_floats)
    return dynamic, static
