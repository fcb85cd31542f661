"""ONNX models. This module stands in for `onnxruntime`, and needs the extra `onnx`."""

import sys
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from matmill.extras import imported
from matmill.frontends.onnx import hidden_weights
from matmill.frontends.onnx.description import ModelMetadata, NodeArg
from matmill.frontends.onnx.options import (
    ExecutionMode,
    GraphOptimizationLevel,
    RunOptions,
    SessionOptions,
    get_available_providers,
    get_device,
    set_default_logger_severity,
)
from matmill.frontends.onnx.session import InferenceSession
from matmill.frontends.onnx.sources import Source
from matmill.program import files
from matmill.program.program import Program
from matmill.typing import Format, Narrowing

__all__ = [
    "ExecutionMode", "GraphOptimizationLevel", "InferenceSession", "ModelMetadata", "NodeArg",
    "RunOptions", "SessionOptions", "get_available_providers", "get_device", "load", "patch",
    "set_default_logger_severity",
]  # fmt: skip


def load(
    path_or_bytes: Any, format: Format | None = None, *, activations: Narrowing | None = None
) -> Program:
    """A model as a `Program`, which gives a dict, and can be saved and run without `onnx`.

    `format` and `activations` are as for `matmill.torch.optimize`. An operator that would run in
    Python raises NotImplementedError.
    """
    source = Source(path_or_bytes, format, activations)
    if found := source.cached("program"):
        return Program(files.interface_of(found[2]), found[0])
    chain, interface = imported("matmill.frontends.onnx.exploring", "onnx").as_program(source.model)
    source.keep("program", chain, source.model.description, files.interface_as_json(interface))
    return Program(interface, chain)


def patch() -> None:
    """Make `onnxruntime.InferenceSession` ours. If that package is missing, this module is it."""
    if "onnxruntime" not in sys.modules and not find_spec("onnxruntime"):
        sys.modules["onnxruntime"] = sys.modules[__name__]
    runtime = import_module("onnxruntime")
    vars(runtime)["InferenceSession"] = InferenceSession
    hidden_weights.forbid(runtime)
