"""`load`: finds a model, and converts it unless that has been done."""

import os
import re
from functools import partial
from pathlib import Path
from typing import get_args

from matmill.arguments import check_choice
from matmill.extras import imported
from matmill.formats.catalog import FORMATS
from matmill.formats.elements import Array
from matmill.llm import files
from matmill.llm.files import Converted
from matmill.llm.model import Model
from matmill.program import converted as cache_of_models
from matmill.program.files import LANGUAGE_VERSION, blamed
from matmill.typing import CacheFormat, Format
from matmill.weights.files import gguf_header
from matmill.weights.files.load import load as load_weights
from matmill.weights.files.native import Safetensors
from matmill.weights.mapped import MappedFile, file_of, map_file

#: What a model on the hub is named like, and the files of it that are needed.
_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
_NEEDED = ("*.json", "model*.safetensors", "*.jinja", "tokenizer.model", "merges.txt")
_IN_FOLDERS = "*/*"
#: How `transformers` ends the names of classes that may be such a model.
LANGUAGE_MODELS = ("CausalLM", "LMHeadModel", "ConditionalGeneration")


def load(
    source: str | os.PathLike[str],
    format: Format | None = None,
    *,
    context: int | None = None,
    cache: CacheFormat = "f16",
) -> Model:
    """A language model. Any but a saved one is converted once, which needs the extra `convert`.

    Args:
        source: A file from `Model.save`, a GGUF file, or the folder or the name of a model of
            `transformers`.
        format: For the weights, as for `matmill.torch.optimize`. By default they stay as they are.
        context: By default the smaller of 4096 and the model's limit.
        cache: The format of the keys and values: "f16", "f32" or "q8_0".
    """
    return loaded(source, format, context, cache, in_logs=False)


def loaded(
    source: str | os.PathLike[str],
    format: Format | None,
    context: int | None,
    cache: CacheFormat,
    in_logs: bool,
) -> Model:
    """`in_logs` is as for `progress.shown`."""
    check_choice("load", "format", format, (None, *FORMATS))
    check_choice("load", "cache", cache, get_args(CacheFormat))
    path = located(source)
    if path.is_file() and not _is_gguf(memory := map_file(path)):
        if format:
            raise ValueError(f"load: {path} has its formats already. Name one for its source")
        saved = Model(files.opened(path, memory), file_of(memory), context, cache)
        with blamed(path):
            saved._scheduler.decoder.stage.check()
        return saved

    key = repr(("llm", format, _stamps(path)))
    if found := cache_of_models.read(key, LANGUAGE_VERSION, _with_file):
        return Model(*found, context, cache)
    converter = imported("matmill.llm.convert", "convert")
    start = partial(Model, file=None, context=context, cache=cache)
    model: Model = converter.convert(path, format, in_logs, start)
    converted = model._converted
    if key == repr(("llm", format, _stamps(path))):
        cache_of_models.write(key, converted.nbytes, partial(files.write, model=converted))
    return model


def located(source: str | os.PathLike[str]) -> Path:
    """The file or the folder. A name's files are downloaded, unless the hub's cache has them."""
    path = Path(source)
    is_name = isinstance(source, str) and _NAME.fullmatch(source)
    if path.exists():
        return path
    if not is_name or path.suffix.lower() in (".gguf", ".safetensors", ".llm", ".program"):
        raise FileNotFoundError(f"there is no {path}")
    hub = imported("huggingface_hub", "llm")
    try:
        return Path(
            hub.snapshot_download(source, allow_patterns=_NEEDED, ignore_patterns=_IN_FOLDERS)
        )
    except Exception as error:  # Those of its HTTP client have no common class with its own.
        cause = str(error).strip().partition("\n")[0]
        raise FileNotFoundError(
            f"{source} is no file or folder, and cannot be downloaded: {cause}"
        ) from None


def _is_gguf(memory: Array) -> bool:
    return memory[: len(gguf_header.MAGIC)].tobytes() == gguf_header.MAGIC


def _with_file(tensors: Safetensors) -> tuple[Converted, MappedFile | None]:
    return files.read(tensors), file_of(tensors.stored("program"))


def _stamps(path: Path) -> list[tuple[object, ...]]:
    """Of a folder's files, or of all the shards of a GGUF. A download's revision is in its path."""
    paths = (
        sorted(x for x in path.iterdir() if x.is_file())
        if path.is_dir()
        else load_weights(path).files
    )
    statuses = ((x.absolute(), x.stat()) for x in paths)
    return [(str(x), y.st_size, y.st_mtime_ns, y.st_ctime_ns, y.st_ino) for x, y in statuses]
