"""The commands for programs: `export`, `prepare` and `info FILE`."""

import argparse
import inspect
from collections import Counter
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.filesize import decimal

import matmill as mm
from matmill.cli.display import machine, printable, table_of
from matmill.extras import imported
from matmill.jit import disk_cache
from matmill.llm.files import Converted
from matmill.llm.sources import LANGUAGE_MODELS, loaded
from matmill.program import files
from matmill.program.interface import shape_text
from matmill.typing import Format
from matmill.weights.files.shards import some_of

#: The length of a text or a recording that a model is traced with, unless it takes less.
_TOKENS, _SAMPLES = 16, 16_000
_IMAGE = 224


def bound(text: str) -> tuple[str, int]:
    """Parse "NAME=MAX"."""
    name, _, most = text.partition("=")
    if not (name and most.isdecimal()):
        raise argparse.ArgumentTypeError(f"{text!r} is not a name and a number, such as batch=32")
    return name, int(most)


def export(console: Console, source: str, destination: Path, format: Format | None) -> None:
    """`source` is an ONNX or GGUF file, or the folder or the name of a model of `transformers`."""
    if not destination.resolve().parent.is_dir():
        raise FileNotFoundError(f"there is no folder {destination.parent} to write in")
    if source.lower().endswith(".onnx") and not Path(source).is_dir():
        mm.onnx.load(source, format).save(destination)
    elif Path(source).is_file() or (name := _architecture(source)).endswith(LANGUAGE_MODELS):
        loaded(source, format, None, "f16", in_logs=True).save(destination)
    else:
        _from_transformers(source, name, format).save(destination)
    show_file(console, destination)


def _architecture(source: str) -> str:
    transformers = imported("transformers", "convert")
    config = transformers.AutoConfig.from_pretrained(source, trust_remote_code=False)
    return str((config.architectures or ["AutoModel"])[0])


def _from_transformers(source: str, name: str, format: Format | None) -> mm.Program:
    torch, transformers = (imported(name, "convert") for name in ("torch", "transformers"))
    log = Console(stderr=True, markup=False, emoji=False, highlight=False)
    log.print(f"Loading {printable(source)}")
    model = _encoder(transformers, source, name, log)
    if format:
        log.print(f"Packing its weights in {format}")
        mm.torch.optimize(model, format)
    log.print("Tracing it")
    examples, axes = _examples(torch, model)
    try:
        return mm.torch.export(model, (), examples, dynamic_shapes=axes)
    except (TypeError, RuntimeError) as error:
        raise ValueError(str(error)) from None


def _encoder(transformers: Any, source: str, name: str, log: Console) -> Any:
    """`transformers` fills what a checkpoint lacks with random numbers, so that is left out."""
    kind: Any = getattr(transformers, name, None)
    is_model = isinstance(kind, type) and issubclass(kind, transformers.PreTrainedModel)
    if not (is_model or name == "AutoModel"):
        raise ValueError(f"{source} is a {name}, which is no model of transformers")
    model, missing = _pretrained(kind, source)
    if model.can_generate() and not hasattr(model, "cls"):
        raise ValueError(f"{source} is a {name}, which is no encoder and no language model")
    if missing and model.base_model is not model:
        log.print(f"It lacks weights of a {name}, so it is exported without that head")
        model, missing = _pretrained(transformers.AutoModel, source)
    if missing and all(x.startswith("pooler.") for x in missing):
        model.pooler, missing = None, []
    if missing:
        raise ValueError(f"{source} lacks {some_of(missing)}")
    model.config.use_cache = False
    return model


def _pretrained(kind: Any, source: str) -> tuple[Any, list[str]]:
    """The model, and the names of the weights that the checkpoint lacks or has in other shapes."""
    unused = import_module("matmill.torch.files").ONLY_FOR_TRAINING
    model, report = kind.from_pretrained(
        source, dtype="float32", output_loading_info=True, ignore_mismatched_sizes=True
    )
    missing = [*report["missing_keys"], *(name for name, *_ in report["mismatched_keys"])]
    return model.eval(), sorted(x for x in missing if not x.endswith(unused))


def _examples(torch: Any, model: Any) -> tuple[dict[str, Any], dict[str, Any]]:
    """The inputs that its tokenizer or processor gives, and their axes that vary."""
    config, main, size = model.config, model.main_input_name, torch.export.Dim
    takes, batch = inspect.signature(model.forward).parameters, size("batch")
    if main == "input_ids":
        names = [main, "attention_mask"]
        names += ["token_type_ids"] * (getattr(config, "type_vocab_size", 0) > 1)
        most = _most_tokens(model)
        example = torch.ones(2, min(_TOKENS, most or _TOKENS), dtype=torch.long)
        axes = {0: batch, 1: size("length", max=most)}
        return {x: example for x in names if x in takes}, {x: axes for x in names if x in takes}
    if main == "input_values":
        return {main: torch.zeros(2, _SAMPLES)}, {main: {0: batch, 1: size("length")}}
    if main != "pixel_values":
        raise ValueError(f"export takes models of text, images or sound, and not of {main}")
    side = getattr(config, "image_size", _IMAGE)
    shape = (side, side) if isinstance(side, int) else side
    pixels = torch.zeros(2, getattr(config, "num_channels", 3), *shape)
    return {main: pixels}, {main: {0: batch, 2: size.AUTO, 3: size.AUTO}}


def _most_tokens(model: Any) -> int | None:
    """As many as its table of positions has. Some count those from after the padding's."""
    for name, table in model.named_modules():
        if name.endswith("position_embeddings") and hasattr(table, "num_embeddings"):
            return int(
                table.num_embeddings - (0 if table.padding_idx is None else table.padding_idx + 1)
            )
    return None


def prepare(console: Console, path: Path, bounds: Sequence[tuple[str, int]]) -> None:
    if not disk_cache.is_writable():
        raise OSError(f"the kernel cache {disk_cache.directory()} cannot be written")
    if not files.is_language_model(mm.load(path)):
        plans = mm.Program.load(path)._prepare(dict(bounds), in_logs=True)
    elif bounds:
        raise ValueError(f"{path} is a language model, which takes no bounds")
    else:
        plans = mm.llm.load(path)._scheduler.decoder.prepare(in_logs=True)
    console.print(f"{plans} plans for {machine()} are in {printable(str(disk_cache.directory()))}.")


def show_file(console: Console, path: Path) -> None:
    """Of a program, or of whatever `matmill.load` takes."""
    tensors = mm.load(path)
    weights: Any
    if files.is_language_model(tensors):
        converted = mm.llm.load(path)._converted
        _show_language_model(console, converted)
        weights = converted.contents.weights
    elif files.is_program(tensors):
        program = mm.Program.load(path)
        _show_ports(console, program)
        weights = program._weights()
    else:
        weights = map(tensors.stored, tensors)
    counts, sizes = Counter[str](), Counter[str]()
    for x in weights:
        kind = _format_of(x)
        counts[kind] += 1
        sizes[kind] += getattr(x, "memory", x).nbytes
    table = table_of(["weights"], ["tensors", "size"])
    for kind, size in sizes.most_common():
        table.add_row(printable(kind), str(counts[kind]), decimal(size))
    console.print(table)
    console.print(
        f"{printable(str(path))} has {decimal(sum(x.stat().st_size for x in tensors.files))}."
    )


def _show_language_model(console: Console, model: Converted) -> None:
    about = model.about
    tokenizer = "no" if model.tokenizer is None else "a"
    console.print(
        f"A language model of {about.layers} layers and {about.vocabulary} tokens, for a context "
        f"of up to {about.longest_context}. It has {tokenizer} tokenizer, and "
        f"{'a' if about.chat_template else 'no'} chat template."
    )


def _show_ports(console: Console, program: mm.Program) -> None:
    table = table_of(["", "name", "type", "shape"], [])
    for kind, ports in (("input", program.inputs), ("output", program.outputs)):
        for name, dtype, shape in ports:
            table.add_row(kind, printable(name), dtype.name, printable(shape_text(shape)))
    console.print(table)
    for name, least, most in program._interface.symbols:
        if least or most is not None:
            console.print(
                f"{printable(name)} is {least} {'or more' if most is None else f'to {most}'}."
            )


def _format_of(x: Any) -> str:
    if isinstance(x, mm.Packed):
        return f"packed {x.format or x.dtype.name}"
    return str(x.dtype.name if hasattr(x, "dtype") else x.type)
