"""Our own files: safetensors in which a `Packed` is a tensor of bytes. Plain ones open alike."""

import json
import os
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import Any, BinaryIO

from matmill.arguments import as_array
from matmill.formats.elements import Array
from matmill.formats.header import serialized
from matmill.layout.axes import CACHE_LINE
from matmill.typing import Narrowing
from matmill.weights.files import container
from matmill.weights.files.atomic import replacing
from matmill.weights.files.mapping import Weights
from matmill.weights.mapped import release
from matmill.weights.packed import Packed, for_this_machine, from_buffer

VERSION = "1"
_PREFIX = "matmill."
_VERSION_KEY, _PACKED_KEY = f"{_PREFIX}version", f"{_PREFIX}packed"


def save(
    path: str | os.PathLike[str],
    tensors: Mapping[str, Any],
    metadata: Mapping[str, str] | None = None,
) -> None:
    """Write `Packed` operands and plain arrays to a file that `load` maps.

    It is a valid safetensors file. If saving fails, an earlier file at `path` stays whole.
    """
    if not isinstance(tensors, Mapping):
        raise TypeError(f"save: tensors is a {type(tensors).__name__}, but must be a dict")
    save_each(Path(path), tensors.keys(), tensors.items(), dict(metadata or {}))


def save_each(
    path: Path, names: Collection[str], items: Iterable[tuple[str, Any]], metadata: dict[str, str]
) -> None:
    """`save` for tensors that are made one at a time. No `Packed` is held after it is written."""
    if len(names) > container.MOST_TENSORS:
        raise ValueError(f"save: a file holds up to {container.MOST_TENSORS} tensors")
    for text in (*names, *metadata, *metadata.values()):
        if not isinstance(text, str):
            raise TypeError(f"save: names and metadata must be strings, not {text!r}")
        text.encode()  # Raises for half a surrogate pair, which no reader would accept.
    if container.METADATA in names or any(key.startswith(_PREFIX) for key in metadata):
        raise ValueError(f"save: {container.METADATA!r} and keys like '{_PREFIX}*' are reserved")
    with replacing(path) as file:
        write(file, names, items, metadata)


def write(
    file: BinaryIO,
    names: Collection[str],
    items: Iterable[tuple[str, Any]],
    metadata: dict[str, str],
) -> None:
    writer, layouts, plain, raw = container.Writer(file, names, metadata), {}, {}, {}
    for name, tensor in items:
        if isinstance(tensor, Packed):
            writer.add(name, (tensor.nbytes,), *serialized(tensor._header, tensor._memory()))
            layouts[name] = _layout(tensor)
        elif isinstance(tensor, container.Member):
            raw[name] = tensor
        elif container.can_hold(array := as_array(tensor)):
            plain[name] = array
        else:
            raise TypeError(f"save: {name!r} is of {array.dtype}, which a file cannot hold")
    # The format allows no gaps, so it is this order that keeps every tensor aligned.
    for name, array in sorted(plain.items(), key=lambda item: _alignment_rank(item[1])):
        writer.add(name, array.shape, array)
    for name, (type, shape, memory) in raw.items():
        writer.add(name, shape, memory, type=type)
    writer.finish({**metadata, _VERSION_KEY: VERSION, _PACKED_KEY: json.dumps(layouts)})


def _alignment_rank(array: Array) -> tuple[bool, int]:
    """Those of whole cache lines go first, and then those with the largest items."""
    return array.nbytes % CACHE_LINE > 0, -array.itemsize


class Safetensors(Weights):
    def __init__(self, path: Path, memory: Array, activations: Narrowing | None) -> None:
        self._entries, self._metadata = container.read(path, memory)
        super().__init__(path, self._entries, activations, memory)
        self._packed: dict[str, Packed] = {}
        if _VERSION_KEY in self._metadata or _PACKED_KEY in self._metadata:
            version = self._metadata.pop(_VERSION_KEY, None)
            if version != VERSION:
                raise ValueError(
                    f"{path} has format version {version!r}, but this matmill reads {VERSION!r}. "
                    "A newer release may open it"
                )
            self._find_packed(self._metadata.pop(_PACKED_KEY, ""))
        self.is_converted = bool(self._packed)

    @property
    def metadata(self) -> dict[str, Any]:
        return self._metadata

    def stored(self, name: str) -> Any:
        self._check_unchanged()
        return self[name] if self._entries[name].type in container.TYPES else self._entries[name]

    def _make(self, name: str) -> Array | Packed:
        if name in self._packed:
            packed = for_this_machine(stored := self._packed[name])
            if packed is not stored:
                release(stored._bytes)
            return packed
        type, shape, memory = self._entries[name]
        if type not in container.TYPES:
            raise self._unsupported(name, type)
        return memory.view(container.TYPES[type]).reshape(shape)

    def _find_packed(self, text: str) -> None:
        try:
            layouts = json.loads(text)
        except (ValueError, RecursionError):
            layouts = None
        if not isinstance(layouts, dict):
            raise ValueError(f"{self.path} is damaged: its list of packed tensors cannot be read")
        for name, layout in layouts.items():
            try:
                if name not in self._entries:
                    raise ValueError("it is listed, but missing")
                type, _, memory = self._entries[name]
                self._packed[name] = packed = from_buffer(memory)
                if (type, memory.size, layout) != ("U8", packed.nbytes, _layout(packed)):
                    raise ValueError("its metadata disagrees with its bytes")
            except ValueError as error:
                raise ValueError(f"{self.path}: tensor {name!r} is damaged: {error}") from None


def _layout(packed: Packed) -> dict[str, Any]:
    layout = packed._header.layout
    traits = {"format": packed.format, "dtype": packed.dtype.name, "side": packed.side}
    return {
        "shape": list(packed.shape),
        **traits,
        "width": layout.width,
        "group": layout.step_depth,
    }
