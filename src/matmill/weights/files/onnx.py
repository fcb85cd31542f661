"""The tensors of an ONNX file. This module imports `onnx`."""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from matmill.extras import from_extra
from matmill.formats.elements import Array, DType
from matmill.layout.axes import MOST_AXES
from matmill.typing import Narrowing
from matmill.weights.files.mapping import Weights
from matmill.weights.mapped import MappedFile, external_path, map_file

with from_extra("onnx"):
    import onnx
    from google.protobuf.message import DecodeError

#: Protocol buffers allow no more. Larger models have external data.
MOST_BYTES = 2**31 - 1
#: A sparse tensor is made dense, so a few bytes could ask for any amount.
_MOST_SPARSE = 1 << 28


def parsed(content: Any, name: object) -> Any:
    """The `ModelProto` in some bytes. `name` is for messages."""
    if len(content) > MOST_BYTES:
        raise ValueError(f"{name} has {len(content)} bytes, but ONNX allows {MOST_BYTES}")
    model = onnx.ModelProto()
    try:
        model.ParseFromString(memoryview(content))
    except (DecodeError, UnicodeDecodeError) as error:
        raise ValueError(f"{name} is damaged, or no ONNX file: {error}") from None
    if not (model.HasField("graph") and model.opset_import):
        raise ValueError(f"{name} is damaged, or no ONNX file: it lacks a graph or an opset")
    return model


def dtype_of(code: int) -> DType:
    try:
        return onnx.helper.tensor_dtype_to_np_dtype(code)
    except KeyError:
        raise ValueError(f"there is no type of element with the number {code}") from None


class TensorReader:
    """Makes read-only arrays of the tensors of one model."""

    def __init__(self, path: Path | None) -> None:
        """`path` is the model's, unless it came as bytes."""
        self._path = path
        #: The files of external data that have been mapped, by their locations.
        self.external: dict[str, MappedFile] = {}

    def array(self, tensor: Any) -> Array:
        is_sparse = isinstance(tensor, onnx.SparseTensorProto)
        try:
            if len(tensor.dims) > MOST_AXES or min(tensor.dims, default=0) < 0:
                raise ValueError(f"it has the shape {tuple(tensor.dims[: MOST_AXES + 1])}")
            array = self._dense(tensor) if is_sparse else self._plain(tensor)
        except (ValueError, TypeError, LookupError, OverflowError) as error:
            name = (tensor.values if is_sparse else tensor).name
            raise ValueError(f"the tensor {name!a:.80} cannot be read: {error}") from None
        array.flags.writeable = False
        return array

    def _plain(self, tensor: Any) -> Array:
        dtype = dtype_of(tensor.data_type)
        if tensor.data_location == onnx.TensorProto.EXTERNAL:
            content = self._external({x.key: x.value for x in tensor.external_data})
            size = math.prod(tensor.dims) * dtype.itemsize
            if dtype.itemsize > 1 or dtype.kind in "iub":
                array = content[:size].view(dtype).reshape(tuple(tensor.dims))
                return np.require(array, requirements="A")
            raw = content[:size].tobytes()  # `onnx` knows which of those types share bytes.
            tensor = onnx.TensorProto(data_type=tensor.data_type, dims=tensor.dims, raw_data=raw)
        return onnx.numpy_helper.to_array(tensor)

    def _dense(self, tensor: Any) -> Array:
        if (size := math.prod(tensor.dims)) > _MOST_SPARSE:
            raise ValueError(f"it has {size} elements, but a sparse one may have {_MOST_SPARSE}")
        values, places = self.array(tensor.values), self.array(tensor.indices)
        dense = np.zeros(tuple(tensor.dims), values.dtype)
        np.put(
            dense,
            np.ravel_multi_index(tuple(places.T), dense.shape) if places.ndim > 1 else places,
            values,
        )
        return dense

    def _external(self, entry: dict[str, str]) -> Array:
        location = entry["location"]
        if location not in self.external:
            self.external[location] = MappedFile.open(self._checked_place(location))
        memory, start = self.external[location].array(), int(entry.get("offset", 0))
        length = int(entry.get("length", memory.size - start))
        if not 0 <= start <= start + length <= memory.size:
            raise ValueError(f"it lies beyond the {memory.size} bytes of {location!a:.200}")
        return memory[start : start + length]

    def _checked_place(self, location: str) -> Path:
        if self._path is None:
            raise ValueError("it is external data, and a model that is given as bytes has none")
        return external_path(self._path, location)


class Onnx(Weights):
    """The initializers and the `Constant` tensors, with those of loops and branches."""

    def __init__(self, path: Path, activations: Narrowing | None) -> None:
        memory = map_file(path)
        model, self._reader = parsed(memory, path), TensorReader(path)
        self._tensors = dict(_tensors_in(model.graph))
        self._metadata = {x.key: x.value for x in model.metadata_props}
        super().__init__(path, self._tensors, activations)

    @property
    def metadata(self) -> dict[str, Any]:
        return self._metadata

    @property
    def files(self) -> list[Path]:
        entries = (x for y in self._tensors.values() for x in getattr(y, "external_data", ()))
        locations = sorted({x.value for x in entries if x.key == "location"})
        return [self.path, *(external_path(self.path, x) for x in locations)]

    def _check_unchanged(self) -> None:
        for file in self._reader.external.values():
            file.check()

    def _make(self, name: str) -> Array:
        return self._reader.array(self._tensors[name])


def _tensors_in(graph: Any) -> Iterator[tuple[str, Any]]:
    """Those of the outer graph come last, and so keep their names."""
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from _tensors_in(attribute.g)
    for node in (x for x in graph.node if x.op_type == "Constant" and x.output):
        yield from ((node.output[0], x.t) for x in node.attribute if x.HasField("t"))
    yield from ((x.name, x) for x in graph.initializer)
    yield from ((x.values.name, x) for x in graph.sparse_initializer)
