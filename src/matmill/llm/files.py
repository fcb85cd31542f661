"""A converted language model, and its file. docs/llm.md describes the format."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from matmill.formats.elements import Array
from matmill.program import files
from matmill.program.files import LANGUAGE_VERSION, Contents
from matmill.weights.files.native import Safetensors

#: Of the program. Its outputs are a `Scores`, with a row for each token that `kept` lists.
INPUTS = ("tokens", "positions", "sequences", "kept", "table", "cache")
_ABOUT, _TOKENIZER = "language", "tokenizer"


class Scores(NamedTuple):
    logits: Array
    #: The largest of those, in order, and their tokens. Most ways to sample need no others.
    best: Array
    best_tokens: Array


class Sampling(NamedTuple):
    temperature: float = 0.0
    #: Zero for all.
    top_k: int = 0
    top_p: float = 1.0
    repetition_penalty: float = 1.0


class About(NamedTuple):
    """What the loop must know of a model."""

    vocabulary: int
    longest_context: int
    layers: int
    groups: int
    depth: int
    value_depth: int
    end_tokens: tuple[int, ...]
    sampling: Sampling
    chat_template: str | None
    #: What a template may name, such as "bos_token".
    special_tokens: Mapping[str, str]


class Converted(NamedTuple):
    contents: Contents
    about: About
    #: The bytes of a `tokenizer.json`.
    tokenizer: Array | None

    @property
    def nbytes(self) -> int:
        return sum(x.nbytes for x in (*self.contents.weights, self.tokenizer) if x is not None)


def write(file: BinaryIO, model: Converted) -> None:
    contents, about = model.contents, model.about._asdict()
    about["sampling"] = model.about.sampling._asdict()
    outline = json.dumps({**contents.outline(), _ABOUT: about}).encode()
    more = {} if model.tokenizer is None else {_TOKENIZER: model.tokenizer}
    texts = [outline, *contents.texts()[1:]]
    files.write_parts(file, LANGUAGE_VERSION, texts, contents.weights, **more)


def opened(path: Path, memory: Array) -> Converted:
    """`path` is for messages."""
    tensors, _ = files.opened(path, memory, [LANGUAGE_VERSION])
    with files.blamed(path):
        return read(tensors)


def read(tensors: Safetensors) -> Converted:
    contents, fields = files.read(tensors), json.loads(files.texts_in(tensors)[0])[_ABOUT]
    names, outputs = tuple(x.name for x in contents.interface.inputs), contents.interface.outputs
    if names != INPUTS or [(x.dtype.kind, len(x.shape)) for x in outputs] != [
        (x, 2) for x in "ffi"
    ]:
        raise ValueError("its inputs or outputs are not those of a language model")
    tokenizer: Any = tensors.get(_TOKENIZER)
    if not (tokenizer is None or (type(tokenizer) is np.ndarray and tokenizer.dtype == np.uint8)):
        raise ValueError("its tokenizer is no text")
    about = About(**fields)._replace(
        end_tokens=tuple(fields["end_tokens"]), sampling=Sampling(**fields["sampling"])
    )
    return Converted(contents, checked(about), tokenizer)


def checked(about: About) -> About:
    for size in about[: About._fields.index("end_tokens")]:
        files.bounded(size, 1, 1 << 31)
    texts = about.chat_template or "", *about.special_tokens, *about.special_tokens.values()
    kinds = (texts, str), (about.end_tokens, int), (about.sampling, int | float)
    if not all(isinstance(x, kind) for values, kind in kinds for x in values):
        raise ValueError("its settings for generating have the wrong types")
    if not about.sampling.repetition_penalty > 0:
        raise ValueError(f"its repetition_penalty is {about.sampling.repetition_penalty}")
    return about
