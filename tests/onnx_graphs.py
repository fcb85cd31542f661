"""Writing small ONNX models, and comparing matmill with ONNX Runtime on them."""

import itertools

import numpy as np
import pytest

import matmill as mm

onnx = pytest.importorskip("onnx")
helper = onnx.helper

LAST = 2**63 - 1
_numbers = itertools.count()


class Writer:
    """`writer.Add(x, 1.0)` adds a node, and gives the name of its output.

    An operand that is no name is a constant, of float32 or int64 unless it has a type.
    """

    def __init__(self, opset=21):
        self.opset, self.nodes, self.inputs, self.constants = opset, [], [], []

    def input(self, name, shape, dtype="f4"):
        self.inputs.append(described(name, dtype, shape))
        return name

    def name_of(self, x):
        if x is None or isinstance(x, str):
            return x or ""
        array = np.asarray(x)
        array = array.astype("f4") if array.dtype == float and not hasattr(x, "dtype") else array
        self.constants.append(onnx.numpy_helper.from_array(array, f"c{next(_numbers)}"))
        return self.constants[-1].name

    def __getattr__(self, operator):
        def add(*inputs, outputs=1, domain=None, **attributes):
            names = [f"v{next(_numbers)}" for _ in range(outputs)]
            given = list(map(self.name_of, inputs))
            self.nodes.append(helper.make_node(operator, given, names, domain=domain, **attributes))
            return names[0] if outputs == 1 else names

        return add

    def graph(self, *outputs):
        """An output is a name, or a name with a type and a shape."""
        empty = helper.make_empty_tensor_value_info
        ports = [empty(x) if isinstance(x, str) else described(*x) for x in outputs]
        return helper.make_graph(self.nodes, "graph", self.inputs, ports, self.constants)

    def model(self, *outputs, **options):
        versions = {"": self.opset, "com.microsoft": 1, "local": 1}
        imports = [helper.make_opsetid(*x) for x in versions.items()]
        return helper.make_model(
            self.graph(*outputs), opset_imports=imports, ir_version=10, **options
        )

    def bytes(self, *outputs, **options):
        return self.model(*outputs, **options).SerializeToString()


def described(name, dtype, shape):
    code = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    return helper.make_tensor_value_info(name, code, shape)


def one_node(operator, *inputs, opset=21, fed=1, outputs=1, **attributes):
    """A model and its feed. The first inputs are fed, with lengths that may vary."""
    writer, feed = Writer(opset), {f"x{i}": x for i, x in enumerate(inputs[:fed]) if x is not None}
    for name, x in feed.items():
        writer.input(name, [None] * x.ndim, x.dtype)
    given = [f"x{i}" if f"x{i}" in feed else x for i, x in enumerate(inputs)]
    made = getattr(writer, operator)(*given, outputs=outputs, **attributes)
    return writer.bytes(*([made] if outputs == 1 else made)), feed


def run(model, feed, **options):
    return mm.onnx.InferenceSession(model, **{"strict": True} | options).run(None, feed)


def peer(model, optimizes=False):
    runtime = pytest.importorskip("onnxruntime")
    options = runtime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    if not optimizes:
        options.graph_optimization_level = runtime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = runtime.capi.onnxruntime_inference_collection.InferenceSession
    return session(model, options)


def assert_near(results, expected, error=1e-5):
    """Floats are near as a share of their tensor's largest. Others differ by at most `error`."""
    for x, y in zip(results, expected, strict=True):
        assert (x.dtype, x.shape) == (y.dtype, y.shape)
        x, y = x.astype(float), y.astype(float)
        scale = np.abs(y[np.isfinite(y)]).max(initial=1e-3) if error < 1 else 1
        np.testing.assert_allclose(x, y, rtol=0, atol=error * scale)


def assert_as_peer(model, feed, error=1e-5, **options):
    assert_near(run(model, feed, **options), peer(model).run(None, feed), error)


def steps(model, feed, **options):
    return mm.explain(mm.onnx.InferenceSession(model, **options), feed)
