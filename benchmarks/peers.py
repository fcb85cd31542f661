"""The other engines, each set up as its makers advise. Weights are prepared before timing."""

import tempfile
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import torch
import tract
from onnx import helper, numpy_helper

from benchmarks.harness import Contestant
from matmill.formats.elements import BFLOAT16


def tensor(array: np.ndarray) -> torch.Tensor:
    if array.dtype == BFLOAT16:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def torch_linear(x: np.ndarray, w: np.ndarray) -> dict[str, Contestant]:
    """Both layouts of the weight, since neither always wins."""
    tx, columns, rows = tensor(x), tensor(w), tensor(np.ascontiguousarray(w.T))
    return {
        "PyTorch": lambda: torch.mm(tx, columns),
        "PyTorch linear": lambda: torch.nn.functional.linear(tx, rows),
    }


def onednn_weight(w: np.ndarray, m: int) -> torch.Tensor:
    return torch.ops.mkldnn._reorder_linear_weight(tensor(np.ascontiguousarray(w.T)), m)


def onednn(x: np.ndarray, w: np.ndarray) -> dict[str, Contestant]:
    supported = {
        BFLOAT16: torch.ops.mkldnn._is_mkldnn_bf16_supported,
        np.dtype(np.float16): torch.ops.mkldnn._is_mkldnn_fp16_supported,
    }
    if not supported.get(x.dtype, torch.backends.mkldnn.is_available)():
        return {}
    tx, packed = tensor(x), onednn_weight(w, len(x))
    linear = torch.ops.mkldnn._linear_pointwise.default
    return {"oneDNN": lambda: linear(tx, packed, None, "none", [], "")}


def graph(
    nodes: list, x: np.ndarray, weights: dict, result_type: np.dtype | None = None
) -> onnx.ModelProto:
    """A model from "x" to "y"."""
    element = helper.np_dtype_to_tensor_dtype
    body = helper.make_graph(
        nodes,
        "case",
        [helper.make_tensor_value_info("x", element(x.dtype), x.shape)],
        [helper.make_tensor_value_info("y", element(result_type or x.dtype), None)],
        [numpy_helper.from_array(value, name) for name, value in weights.items()],
    )
    opsets = [helper.make_opsetid("", 20), helper.make_opsetid("com.microsoft", 1)]
    return helper.make_model(body, ir_version=10, opset_imports=opsets)


def matmul_graph(x: np.ndarray, w: np.ndarray) -> onnx.ModelProto:
    return graph([helper.make_node("MatMul", ["x", "w"], ["y"])], x, {"w": w})


def onnx_runtime(
    model: onnx.ModelProto, x: np.ndarray, threads: int, name: str = "ONNX Runtime"
) -> dict[str, Contestant]:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 3
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    feed = {"x": x}
    return {name: lambda: session.run(None, feed)[0]}


def tract_runtime(model: onnx.ModelProto, x: np.ndarray, threads: int) -> dict[str, Contestant]:
    if threads > 1:  # Its Python binding has one thread.
        return {}
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "case.onnx")
        onnx.save(model, path)
        runnable = tract.onnx().load(str(path)).into_model().into_runnable()
    return {"tract": lambda: runnable.run([x])[0].to_numpy()}
