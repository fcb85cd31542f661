"""The file of a program with several stages, which share its weights: format version 2."""

import json
from collections.abc import Iterator, Sequence
from typing import Any, BinaryIO

from matmill.formats.elements import Array
from matmill.program import files
from matmill.program.chain import SEEDS, Chain, Link, Pin, ReadSize, Source
from matmill.program.files import bounded
from matmill.program.stage import Stage
from matmill.weights.files import native
from matmill.weights.packed import Packed

#: A loop that had to be unrolled has one for each turn.
MOST_STAGES = 4096


def weights_of(chain: Chain) -> dict[Any, Array | Packed]:
    """Each once, by where it lies."""
    weights = (x for link in chain.links for x in link.stage.contents.weights)
    return {_place_of(x): x for x in weights if x is not None}


def write(file: BinaryIO, chain: Chain, header: Any) -> None:
    """`header` is whatever JSON describes the whole."""
    weights = weights_of(chain)
    numbers = {place: number for number, place in enumerate(weights)}
    stages, graphs = [], list[bytes]()
    for after, sources, pins, is_last, stage in chain.links:
        files.check_limits(contents := stage.contents)
        own = [None if x is None else numbers[_place_of(x)] for x in contents.weights]
        link = {"after": after, "sources": sources, "pins": pins, "last": is_last}
        stages.append({**contents.outline(), "weights": own, **link})
        graphs += (x.text for x in contents.variants)
    texts = [json.dumps({"header": header, "stages": stages}).encode(), *graphs]
    _check_limits(len(stages), len(weights), texts)
    files.write_parts(file, files.CHAIN_VERSION, texts, list(weights.values()))


def read(tensors: native.Safetensors) -> tuple[Chain, Any]:
    """With the header."""
    outline, *graphs = files.texts_in(tensors)
    whole = json.loads(outline)
    _check_limits(len(whole["stages"]), len(tensors) - len(graphs) - 1, [])
    return Chain(list(_links(whole["stages"], iter(graphs), tensors))), whole["header"]


def check_slots(chain: Chain, inputs: int) -> None:
    """Each link must read only the slots that are filled when it comes."""
    filled: dict[int | None, int] = {None: inputs}
    for number, (after, sources, pins, _, stage) in enumerate(chain.links):
        for x in (*sources, *pins):
            bounded(x if isinstance(x, int) else x.slot, SEEDS * (x == SEEDS), filled[after] - 1)
        filled[number] = filled[after] + len(stage.interface.outputs)


def _links(stages: Any, graphs: Iterator[bytes], tensors: native.Safetensors) -> Iterator[Link]:
    for number, x in enumerate(stages):
        weights = [y if y is None else tensors[f"weight.{_index(y)}"] for y in x["weights"]]
        own = [graph for _, graph in zip(x["graphs"], graphs, strict=False)]
        stage = Stage(files.contents_of(x, own, weights))
        after = None if x["after"] is None else bounded(x["after"], 0, number - 1)
        sources = tuple(map(_source, x["sources"]))
        pins = tuple(Pin(_index(slot), _index(place), str(text)) for slot, place, text in x["pins"])
        if len(sources) != len(stage.interface.inputs) or not stage.interface.outputs:
            raise ValueError("a stage lacks an input, or has no output")
        yield Link(after, sources, pins, bool(x["last"]), stage)


def _source(x: Any) -> Source:
    if type(x) is int:
        return x
    slot, place, sign = x
    return ReadSize(_index(slot), _index(place), bounded(sign, -1, 1))


def _index(x: Any) -> int:
    return bounded(x, 0, files.LONGEST_AXIS)


def _place_of(x: Any) -> Any:
    if type(x) is Packed:
        return x._bytes.ctypes.data, x._header
    return x.ctypes.data, x.dtype, x.shape


def _check_limits(stages: int, weights: int, texts: Sequence[bytes]) -> None:
    files.check_counts(
        ("stages", stages, MOST_STAGES),
        ("weights", weights, files.MOST_WEIGHTS),
        ("bytes of graphs", sum(map(len, texts)), files.MOST_TEXT_BYTES),
    )
