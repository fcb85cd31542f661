"""A parsed model, which can be translated for a feed. This module imports `onnx`."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from matmill.formats.elements import Array, has_element
from matmill.frontends.onnx.description import Declared, Description
from matmill.frontends.onnx.packing import Packer
from matmill.frontends.onnx.reading import Reader, opsets_of
from matmill.frontends.onnx.reference import RARE
from matmill.frontends.onnx.stages import Handed, Length
from matmill.frontends.onnx.support import lack_of, nodes_in
from matmill.frontends.onnx.tasks import Task
from matmill.frontends.onnx.tracing import Interner, Trace
from matmill.program import collector
from matmill.program.chain import Chain, Seeds
from matmill.program.files import MOST_PORTS
from matmill.program.stage import Stage
from matmill.typing import Format, Narrowing
from matmill.weights.files.onnx import TensorReader, dtype_of, parsed

_BYTE = np.dtype(np.uint8)


class Model:
    @collector.paused()
    def __init__(
        self, content: Any, path: Path | None, format: Format | None, activations: Narrowing | None
    ) -> None:
        """It raises ValueError if the file is damaged, and NotImplementedError if it cannot run."""
        self.name, self._options = str(path or "the model"), (format, activations)
        proto, self._tensors = parsed(content, self.name), TensorReader(path)
        try:
            self._graph = Reader(self._tensors, proto.functions).graph(
                proto.graph, opsets_of(proto.opset_import), {}
            )
            for name in self._graph.free:
                raise ValueError(f"it uses {name!a:.80}, which nothing defines")
            lacks = {lack_of(x) for x in nodes_in(self._graph)} - {""}
            self.description = self._described(proto)
        except (ValueError, TypeError) as error:
            raise ValueError(f"{self.name} is no valid ONNX model: {error}") from None
        ports = (*self.description.inputs, *self.description.outputs)
        others = [f"{x.name!a:.80} of the type {x.type}" for x in ports if x.dtype == "object"]
        if lacks or others:
            raise NotImplementedError(
                f"matmill cannot run {self.name}: it has {', '.join([*sorted(lacks), *others])}"
            )

    @property
    def external(self) -> dict[str, Any]:
        """The mapped files of its external data, by their locations."""
        return self._tensors.external

    def trace(
        self,
        fed: Sequence[Declared],
        given: Sequence[Array],
        seeds: Seeds,
        chain: Chain,
        pin: Callable[[Task, Array], Array] | None = None,
    ) -> Trace:
        """Its stages share their weights with those of `chain`."""
        for file in self.external.values():
            file.check()
        stages = (x.stage for x in chain.links if type(x.stage) is Stage)
        weights = {id(x): x for stage in stages for x in stage.contents.weights if x is not None}
        trace = Trace(Packer(*self._options), Interner(list(weights.values())), seeds, pin)
        trace.translate(self._graph, _handed(fed, given), given)
        return trace

    def _described(self, proto: Any) -> Description:
        graph, constants = proto.graph, self._graph.constants
        inputs, outputs = (list(map(_declared, x)) for x in (graph.input, graph.output))
        required = [x for x in inputs if x.name not in constants]
        if not 0 < len(outputs) <= MOST_PORTS or len(required) > MOST_PORTS:
            raise ValueError(
                f"it must have an output, and at most {MOST_PORTS} of those and of inputs"
            )
        if len({x.name for x in inputs}) < len(inputs) or not all(x.dtype for x in required):
            raise ValueError("two inputs have one name, or one has no type")
        metadata = {
            "producer_name": proto.producer_name,
            "graph_name": graph.name,
            "domain": proto.domain,
            "description": proto.doc_string,
            "graph_description": graph.doc_string,
            "version": proto.model_version,
            "custom_metadata_map": {x.key: x.value for x in proto.metadata_props},
        }
        # Before version 4 every initializer had to be an input, and none could be fed.
        optional = [x for x in inputs if x.name in constants and x.dtype and proto.ir_version >= 4]
        rare = sorted({x.operator for x in nodes_in(self._graph)} & RARE)
        return Description(required, optional, outputs, metadata, rare)


def symbol_name(port: Declared, axis: int) -> str:
    """Axes of one name are taken to be equal. Some exporters write "?" for none."""
    name = port.shape[axis] if port.shape else None
    return name if type(name) is str and name.strip("?") else f"{port.name}_{axis}"


def _handed(fed: Sequence[Declared], given: Sequence[Array]) -> dict[str, Handed]:
    lengths: dict[str, Length] = {}

    def axis_of(port: Declared, axis: int, length: int) -> int | Length:
        if port.shape and type(port.shape[axis]) is int:
            return length
        name = symbol_name(port, axis)
        while lengths.setdefault(name, Length(name, length)).example != length:
            name += "'"
        return lengths[name]

    handed = {}
    for slot, (port, x) in enumerate(zip(fed, given, strict=True)):
        dtype = np.dtype(port.dtype)
        axes = tuple(axis_of(port, *pair) for pair in enumerate(x.shape))
        handed[port.name] = (
            Handed(slot, dtype, axes) if has_element(dtype) else Handed(slot, _BYTE, axes, dtype)
        )
    return handed


def _declared(info: Any) -> Declared:
    if type(info.name) is not str or not info.name:
        raise ValueError("an input or an output has no name")
    if (kind := info.type.WhichOneof("value")) != "tensor_type":
        return Declared(info.name, (kind or "").removesuffix("_type"), "object" * bool(kind), None)
    tensor, shape = info.type.tensor_type, None
    if tensor.HasField("shape"):
        shape = [
            x.dim_value if x.HasField("dim_value") and x.dim_value >= 0 else x.dim_param or None
            for x in tensor.shape.dim
        ]
    if not tensor.elem_type:
        return Declared(info.name, "", "", shape)
    dtype = dtype_of(tensor.elem_type)
    name = onnx.TensorProto.DataType.Name(tensor.elem_type).lower()
    return Declared(info.name, f"tensor({name})", dtype.name, shape)
