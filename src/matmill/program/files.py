"""The contents of a `Program`, and their file. docs/programs.md describes the format."""

import hashlib
import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, TypeAlias

import numpy as np

from matmill import hooks
from matmill.formats.elements import Array, dtype_named, has_element
from matmill.layout.axes import MOST_AXES
from matmill.layout.sizes import LARGEST_OFFSET
from matmill.program.interface import Input, Interface, Nesting, Port, Symbol, Varying
from matmill.weights.files import native
from matmill.weights.packed import Packed

#: Those of a plain program, of one with stages, and of a language model.
VERSION, CHAIN_VERSION, LANGUAGE_VERSION = "1", "2", "3"
_VERSION_KEY, _CHECKSUM_KEY = "matmill.program", "matmill.program.sha256"
_OUTLINE = "program"
#: The safetensors header, and the outline with all graphs. A large model's take under 1 MB.
MOST_HEADER_BYTES, MOST_TEXT_BYTES = 32 << 20, 32 << 20
MOST_GRAPHS, MOST_SYMBOLS, MOST_PORTS = 64, 64, 4096
#: Their entries fit in the header, and no array in any memory has a longer axis.
MOST_WEIGHTS, LONGEST_AXIS = 50_000, 1 << 47


class Filter(NamedTuple):
    """The three weights from `first` on are the parts of a `PackedConv`."""

    first: int
    shape: tuple[int, ...]
    algorithm: str


class Variant(NamedTuple):
    """A graph, and values of the symbols at which it holds."""

    text: bytes
    sizes: tuple[int, ...]


Weight: TypeAlias = Array | Packed | None


class Contents(NamedTuple):
    interface: Interface
    #: A call runs the first that holds for its sizes. All take the inputs, and then the weights.
    variants: Sequence[Variant]
    weights: Sequence[Weight]
    filters: Sequence[Filter]

    def outline(self) -> dict[str, Any]:
        return {
            **interface_as_json(self.interface),
            "graphs": [x.sizes for x in self.variants],
            "weights": len(self.weights),
            "filters": self.filters,
        }

    def texts(self) -> list[bytes]:
        """The outline, and then the graphs."""
        return [json.dumps(self.outline()).encode(), *(x.text for x in self.variants)]

    def digest(self) -> str:
        """Of all that a plan depends on, which is all but the weights' values."""
        forms = [x._header if type(x) is Packed else _form_of(x) for x in self.weights]
        return _checksum([*self.texts(), repr((forms, self.interface.state)).encode()])


def interface_as_json(interface: Interface) -> dict[str, Any]:
    inputs, symbols, outputs, nesting, _ = interface
    return {
        "inputs": [(name, dtype.name, axes) for name, dtype, axes in inputs],
        "symbols": symbols,
        "outputs": [(name, dtype.name, shape) for name, dtype, shape in outputs],
        "nesting": _nesting_as_json(nesting),
    }


def _form_of(x: Any) -> Any:
    return None if x is None else (x.dtype.name, x.shape)


def _checksum(texts: Sequence[bytes]) -> str:
    return hashlib.sha256(b"\0".join(texts)).hexdigest()


def _text_names(graphs: int) -> list[str]:
    return [_OUTLINE, *(f"graph.{number}" for number in range(graphs))]


def check_limits(contents: Contents) -> None:
    """So that nothing is saved which could not be loaded."""
    interface, text_bytes = contents.interface, sum(map(len, contents.texts()))
    check_counts(
        ("bytes of graphs", text_bytes, MOST_TEXT_BYTES),
        ("inputs", len(interface.inputs), MOST_PORTS),
        ("outputs", len(interface.outputs), MOST_PORTS),
        ("sizes that vary", len(interface.symbols), MOST_SYMBOLS),
        ("graphs", len(contents.variants), MOST_GRAPHS),
        ("weights", len(contents.weights), MOST_WEIGHTS),
    )


def check_counts(*counts: tuple[str, int, int]) -> None:
    for what, count, most in counts:
        if count > most:
            raise ValueError(f"it has {count} {what}, but a program may have {most}")


def write(file: BinaryIO, contents: Contents) -> None:
    write_parts(file, VERSION, contents.texts(), contents.weights)


def write_parts(
    file: BinaryIO, version: str, texts: Sequence[bytes], weights: Sequence[Weight], **more: Array
) -> None:
    arrays = (np.frombuffer(x, np.uint8) for x in texts)
    tensors: dict[str, Any] = dict(zip(_text_names(len(texts) - 1), arrays, strict=True))
    tensors |= {f"weight.{i}": x for i, x in enumerate(weights) if x is not None} | more
    metadata = {_VERSION_KEY: version, _CHECKSUM_KEY: _checksum(texts)}
    native.write(file, tensors.keys(), tensors.items(), metadata)


def is_program(tensors: Any) -> bool:
    """Of what `matmill.load` gives."""
    return _VERSION_KEY in tensors.metadata


def is_language_model(tensors: Any) -> bool:
    return bool(tensors.metadata.get(_VERSION_KEY) == LANGUAGE_VERSION)


def opened(path: Path, memory: Array, versions: Sequence[str]) -> tuple[native.Safetensors, str]:
    """With its version. `path` is for messages."""
    if (header := int.from_bytes(memory[:8].tobytes(), "little")) > MOST_HEADER_BYTES:
        raise ValueError(
            f"{path} is no program: it claims a header of {header} bytes, "
            f"and the most is {MOST_HEADER_BYTES}"
        )
    tensors = native.Safetensors(path, memory, None)
    if not is_program(tensors):
        raise ValueError(f"{path} has tensors, but no program. matmill.load reads those")
    if (version := tensors.metadata[_VERSION_KEY]) in versions:
        return tensors, version
    if is_language_model(tensors):
        raise ValueError(f"{path} is a language model. matmill.llm.load opens it")
    if version in (VERSION, CHAIN_VERSION):
        raise ValueError(f"{path} is a program, but no language model. Program.load opens it")
    raise ValueError(
        f"{path} is a program of format version {version!a:.20}, but this matmill reads "
        f"up to {LANGUAGE_VERSION!r}. A newer release may open it"
    )


@contextmanager
def blamed(path: Path) -> Iterator[None]:
    """Whatever a malformed file makes the block raise becomes a ValueError."""
    try:
        yield
    except Exception as error:
        cause = error if type(error) is ValueError else repr(error)
        raise ValueError(f"{path} is no valid program: {str(cause)!a:.300}") from None


def read(tensors: native.Safetensors) -> Contents:
    """The weights lie in the file, unless this CPU wants other panels."""
    text, *graphs = texts_in(tensors)
    outline = json.loads(text)
    count = bounded(outline["weights"], 0, MOST_WEIGHTS)
    return contents_of(outline, graphs, [tensors.get(f"weight.{i}") for i in range(count)])


def texts_in(tensors: native.Safetensors) -> list[bytes]:
    names = _text_names(sum(name.startswith("graph.") for name in tensors))
    if (size := sum(tensors[name].nbytes for name in names)) > MOST_TEXT_BYTES:
        raise ValueError(f"it has {size} bytes of graphs, but a program may have {MOST_TEXT_BYTES}")
    texts = [tensors[name].tobytes() for name in names]
    if _checksum(texts) != tensors.metadata[_CHECKSUM_KEY]:
        raise ValueError("its graph does not match its checksum")
    return texts


def contents_of(outline: Any, graphs: Sequence[bytes], weights: list[Weight]) -> Contents:
    interface = interface_of(outline)
    examples = (tuple(map(_length, sizes)) for sizes in outline["graphs"])
    variants = [Variant(*pair) for pair in zip(graphs, examples, strict=True)]
    if {len(x.sizes) for x in variants} != {len(interface.symbols)}:
        raise ValueError("it has no graph, or one without a size for each symbol")
    if not all(x is None or has_element(x.dtype) for x in weights):
        raise ValueError("a weight has a type without kernels")
    filters, end = [], 0
    for first, shape, algorithm in outline["filters"]:
        filters.append(
            Filter(bounded(first, end, len(weights) - 3), _shape(shape, _length), algorithm)
        )
        end = first + 3
        weights[first:end] = _filter_parts(filters[-1], weights[first:end])
    check_limits(contents := Contents(interface, variants, weights, filters))
    return contents


def _filter_parts(x: Filter, parts: Sequence[Any]) -> Sequence[Weight]:
    if type(parts[0]) is not Packed or np.ndarray in map(type, parts):
        raise ValueError("a convolution's weight is not packed")
    return list(hooks.restored_parts(x.shape, x.algorithm, *parts))


def interface_of(outline: Any) -> Interface:
    symbols = tuple(
        Symbol(_name(name), _length(least), None if most is None else _length(most))
        for name, least, most in outline["symbols"]
    )

    def axis(x: Any) -> int | Varying:
        if type(x) is int:
            return _length(x)
        symbol, scale, shift = x
        place, limit = bounded(symbol, 0, len(symbols) - 1), LARGEST_OFFSET
        return Varying(place, bounded(scale, 1, limit), bounded(shift, -limit, limit))

    def label(x: Any) -> int | str:
        return _name(x) if type(x) is str else _length(x)

    inputs = [Input(_name(x), dtype_named(y), _shape(z, axis)) for x, y, z in outline["inputs"]]
    outputs = [Port(_name(x), dtype_named(y), _shape(z, label)) for x, y, z in outline["outputs"]]
    nesting = _nesting_from_json(outline["nesting"], len(outputs))
    interface = Interface(tuple(inputs), symbols, tuple(outputs), nesting)
    for named in (inputs, symbols):
        if len({x.name for x in named}) < len(named):
            raise ValueError("two inputs or two symbols have one name")
    interface.sources()  # Each symbol must be the length of some input.
    return interface


def _name(x: Any) -> str:
    if type(x) is not str or not x.isprintable():
        raise ValueError(f"{x!a:.40} is no name")
    return x


def bounded(x: Any, least: int, most: int) -> int:
    if type(x) is not int or not least <= x <= most:
        raise ValueError(f"{x!a:.40} is no integer from {least} to {most}")
    return x


def _length(x: Any) -> int:
    return bounded(x, 0, LONGEST_AXIS)


def _shape(axes: Any, read_axis: Any) -> tuple[Any, ...]:
    bounded(len(axes), 0, MOST_AXES)
    return tuple(map(read_axis, axes))


def _nesting_as_json(x: Nesting) -> Any:
    if type(x) is dict:
        return {"dict": {key: _nesting_as_json(y) for key, y in x.items()}}
    return {type(x).__name__: list(map(_nesting_as_json, x))} if type(x) in (tuple, list) else x


def _nesting_from_json(x: Any, outputs: int) -> Nesting:
    match x:
        case {"dict": dict(items)}:
            return {key: _nesting_from_json(y, outputs) for key, y in items.items()}
        case {"tuple": list(items)} | {"list": list(items)}:
            return (tuple if "tuple" in x else list)(_nesting_from_json(y, outputs) for y in items)
    return None if x is None else bounded(x, 0, outputs - 1)
