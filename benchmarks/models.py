"""PyTorch models through `torch.compile`, each at one shape, beside other runtimes.

python -m benchmarks.models [encoders | others | decoder] [--only PATTERN]

Eager PyTorch and `quantize_dynamic` are shown too, as is inductor on request. They set no bar.
Inductor needs a C++ compiler, and llama.cpp comes from `pip install llama-cpp-python`.
"""

import argparse
import copy
import itertools
import logging
import re
import tempfile
import warnings
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import transformers
from torch import nn
from transformers import AutoModel, AutoModelForCausalLM, DynamicCache, StaticCache

import matmill as mm
from benchmarks import language_peers, runtimes
from benchmarks.harness import OURS, Contestant, SelfTimed, race
from benchmarks.runtimes import ONNX_RUNTIME, OPENVINO, in_int8
from benchmarks.tables import head, line, print_title, ratio_cell
from examples.write_gguf import MODEL as DECODER

#: With the sentences of each batch, and the tokens of the longest.
ENCODERS = {
    "MiniLM": ("sentence-transformers/all-MiniLM-L6-v2", [(1, 16), (8, 32), (16, 128)]),
    "DistilBERT": ("distilbert/distilbert-base-uncased", [(1, 32), (4, 128)]),
}
#: With the shapes of their inputs.
OTHERS = {
    "ResNet-50": ("microsoft/resnet-50", [(1, 3, 224, 224), (8, 3, 224, 224)]),
    "ViT": ("google/vit-base-patch16-224", [(1, 3, 224, 224)]),
    "Whisper's encoder": ("openai/whisper-base", [(1, 80, 3000)]),
}
PROMPTS, CACHED, NEW_TOKENS = (128, 512), (128, 1024), 16
EAGER, INDUCTOR, DYNAMIC = SHOWN = ("eager", "inductor", "quantize_dynamic")


class Row(NamedTuple):
    name: str
    bar: float
    contestants: dict[str, Contestant]
    quality: str


class Setting(NamedTuple):
    folder: Path
    wanted: re.Pattern
    inductor: bool


class Features(nn.Module):
    """A model of tensors in and one tensor out, as ONNX has it."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, *inputs: torch.Tensor) -> torch.Tensor:
        return self.model(*inputs).last_hidden_state


def _ours(eager: nn.Module, format: str | None) -> nn.Module:
    torch.compiler.reset()
    return torch.compile(mm.torch.optimize(copy.deepcopy(eager), format), backend="matmill")


def _shown(eager: nn.Module, format: str | None, setting: Setting) -> dict[str, nn.Module]:
    models = {EAGER: eager}
    if format:
        models[DYNAMIC] = torch.ao.quantization.quantize_dynamic(eager, {nn.Linear})
    if setting.inductor:
        models[INDUCTOR] = torch.compile(copy.deepcopy(eager), options={"freezing": True})
    return models


def _onnx(
    eager: nn.Module, inputs: tuple, format: str | None, folder: Path
) -> dict[str, Contestant]:
    """Exported for these very shapes, which lets a runtime fold the most."""
    path, names = folder / "model.onnx", [f"input{i}" for i in range(len(inputs))]
    feed = {name: x.numpy() for name, x in zip(names, inputs, strict=True)}
    torch.onnx.export(eager, inputs, path, input_names=names, dynamo=False)
    dynamic, static = in_int8(path, folder, [feed]) if format else (path, path)
    peers = {ONNX_RUNTIME: runtimes.onnx_runtime(dynamic), OPENVINO: runtimes.openvino(static)}
    if len(inputs[0]) % 2 == 0 and mm.get_num_threads() > 1:
        halves = tuple(x[: len(x) // 2] for x in inputs)
        torch.onnx.export(eager, halves, path, input_names=names, dynamo=False)
        half = {name: x.numpy() for name, x in zip(names, halves, strict=True)}
        static = in_int8(path, folder, [half])[1] if format else path
        peers[f"{OPENVINO}, 2 streams"] = runtimes.openvino(static, streams=2)
    return {who: lambda run=run: torch.from_numpy(run(feed)) for who, run in peers.items()}


def _against_onnx(
    model: nn.Module, format: str | None, cases: dict[str, tuple], setting: Setting
) -> Iterator[Row]:
    eager = Features(model).eval()
    models = {OURS: _ours(eager, format), **_shown(eager, format, setting)}
    for name, inputs in cases.items():
        contestants = {who: partial(each, *inputs) for who, each in models.items()}
        contestants |= _onnx(eager, inputs, format, setting.folder)
        results = {who: run() for who, run in contestants.items()}
        ours, *theirs = (
            (results[who] - results[EAGER]).norm() / results[EAGER].norm()
            for who in (OURS, ONNX_RUNTIME, OPENVINO)
        )
        quality = f"error {ours:.0e}, the peers' {min(theirs):.0e} to {max(theirs):.0e}"
        yield Row(name, 1.05, contestants, quality)


def _sentences(count: int, length: int) -> tuple[torch.Tensor, torch.Tensor]:
    """The others have from half as many tokens on."""
    lengths = torch.linspace(length, length // 2, count)
    mask = (torch.arange(length) < lengths[:, None]).long()
    return torch.randint(1000, 20000, (count, length)), mask


def encoders(setting: Setting) -> Iterator[Row]:
    for (name, (source, batches)), format in itertools.product(ENCODERS.items(), (None, "int8")):
        names = {f"{name}, {format or 'float32'}, {n} x {t} tokens": (n, t) for n, t in batches}
        if cases := {x: _sentences(*names[x]) for x in names if setting.wanted.search(x)}:
            yield from _against_onnx(AutoModel.from_pretrained(source), format, cases, setting)


def others(setting: Setting) -> Iterator[Row]:
    for name, (source, shapes) in OTHERS.items():
        names = {f"{name}, batch of {shape[0]}": shape for shape in shapes}
        if cases := {x: (torch.randn(names[x]),) for x in names if setting.wanted.search(x)}:
            model = AutoModel.from_pretrained(source, dtype=torch.float32)
            model = model.encoder if model.config.is_encoder_decoder else model
            yield from _against_onnx(model, None, cases, setting)


def _prompt(model: nn.Module, tokens: torch.Tensor) -> Contestant:
    return lambda: model(tokens, logits_to_keep=1).logits[0, -1].numpy()


def _decoding(model: nn.Module, eager: nn.Module, tokens: torch.Tensor, static: bool) -> Contestant:
    """The last few tokens, one at a time. Each run starts from the same cache."""
    known, config = tokens.shape[1] - NEW_TOKENS, eager.config
    cache = StaticCache(config, tokens.shape[1]) if static else DynamicCache(config=config)
    eager(tokens[:, :known], past_key_values=cache, logits_to_keep=1)
    before = [(layer.keys, layer.values) for layer in cache.layers]
    steps = [token.clone(memory_format=torch.contiguous_format) for token in tokens.split(1, 1)]

    def run() -> np.ndarray:
        for layer, held in zip(cache.layers, before, strict=True):
            layer.keys, layer.values = held
            if static:
                layer.cumulative_length.fill_(known)
        for token in steps[known:]:
            logits = model(token, past_key_values=cache).logits
        return logits[0, -1].numpy()

    return run


def _passes(model: language_peers.LlamaCpp, tokens: list[int], known: int) -> Contestant:
    bounds = range(known, len(tokens) + 1) if known else (0, len(tokens))
    pieces = [([tokens[a:b]], a) for a, b in itertools.pairwise(bounds)]
    if known:
        model([tokens[:known]], 0)
    return lambda: [model(*piece) for piece in pieces][-1]


def decoder(setting: Setting) -> Iterator[Row]:
    cases = {f"SmolLM2, q8_0, prompt of {n}": (0, n, False) for n in PROMPTS}
    for kind, n in itertools.product(("growing", "static"), CACHED):
        name = f"SmolLM2, q8_0, {NEW_TOKENS} tokens after {n}, {kind} cache"
        cases[name] = n, n + NEW_TOKENS, kind == "static"
    if not (cases := {name: x for name, x in cases.items() if setting.wanted.search(name)}):
        return
    path, context = language_peers.quantized_gguf(setting.folder, "Q8_0"), max(CACHED) + NEW_TOKENS
    peers = language_peers.llama_cpps(path, context, torch.get_num_threads())
    eager = AutoModelForCausalLM.from_pretrained(DECODER, dtype=torch.float32)
    models = {OURS: _ours(eager, "q8_0"), **_shown(eager, "q8_0", setting)}
    for name, (known, length, static) in cases.items():
        tokens = torch.randint(100, 20000, (1, length))
        contestants = {
            who: _decoding(model, eager, tokens, static) if known else _prompt(model, tokens)
            for who, model in models.items()
        }
        contestants |= {who: _passes(x, tokens[0].tolist(), known) for who, x in peers.items()}
        results = {who: run() for who, run in contestants.items()}
        ours, theirs = (
            (results[who] - results[EAGER]).std() / results[EAGER].std()
            for who in (OURS, "llama.cpp")
        )
        quality = f"error {ours:.0e}, the peer's {theirs:.0e}"
        for who, peer in language_peers.ik_llama_cpps(path).items():
            work = (peer.decode, [range(known)], NEW_TOKENS) if known else (peer.read, tokens)
            contestants[who] = SelfTimed(partial(*work))
        yield Row(name, 0.85 if known else 1.5, contestants, quality)


def _line(row: Row, rounds: int, aside: list[str]) -> str:
    times = race(row.contestants, rounds, aside=aside)
    shown = [f"{times.pop(who) * 1e3:.1f}" if who in times else "" for who in aside]
    ours, peer = times.pop(OURS), min(times, key=times.__getitem__)
    figures = f"{ours * 1e3:.1f}", peer, f"{times[peer] * 1e3:.1f}"
    ratio = ratio_cell(times[peer] / ours, row.bar)
    return line(row.name, *figures, ratio, row.bar, *shown, row.quality)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parts = {rows.__name__: rows for rows in (encoders, others, decoder)}
    parser.add_argument("part", nargs="?", choices=parts, help="default: all")
    parser.add_argument("--threads", type=int, default=mm.get_num_threads())
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--only", default="", type=re.compile, help="just the rows that match")
    parser.add_argument("--files", type=Path, help="a folder that keeps the quantized models")
    parser.add_argument("--inductor", action="store_true", help="it compiles for many minutes")
    arguments = parser.parse_args()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    torch.manual_seed(0)
    torch.set_grad_enabled(False)
    torch.set_num_threads(arguments.threads)
    mm.set_num_threads(arguments.threads)
    torch._dynamo.config.recompile_limit = 64  # The contestants share their models' code.

    print_title("models" + language_peers.without_ik() * (arguments.part in (None, "decoder")))
    aside = [name for name in SHOWN if name != INDUCTOR or arguments.inductor]
    shown = [f"{name}:" for name in aside]
    print(head("job", "matmill, ms:", "peer", "its ms:", "ratio:", "bar:", *shown, "results"))
    with tempfile.TemporaryDirectory() as temporary:
        folder = arguments.files or Path(temporary)
        setting = Setting(folder, arguments.only, arguments.inductor)
        for rows in [parts[arguments.part]] if arguments.part else parts.values():
            for row in rows(setting):
                print(_line(row, arguments.rounds, aside), flush=True)


if __name__ == "__main__":
    main()
