"""The examples' whole models beside ONNX Runtime and llama.cpp: `python -m benchmarks.jobs`.

llama.cpp comes from `pip install llama-cpp-python`, which builds it for this CPU.
"""

import argparse
import ctypes
import itertools
import re
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
import onnxruntime
import torch
from huggingface_hub import hf_hub_download
from onnxruntime import quantization

import matmill as mm
from benchmarks.harness import OURS, Contestant, race
from benchmarks.resnet import ResNet18
from benchmarks.tables import head, line, print_title, ratio_cell
from examples import classify
from examples.embed import Encoder
from examples.llama import Llama
from examples.write_gguf import write_gguf

#: Sentences, and the tokens of the longest. The others have from half as many on.
BATCHES = [(1, 16), (8, 32), (16, 128)]
PROMPTS, CACHED, NEW_TOKENS = (32, 512), (128, 4096), 16

#: A name, the bar, the contestants, and how far the results differ.
Row = tuple[str, float | None, dict[str, Contestant], str]


def minilm(folder: Path, threads: int, wanted: re.Pattern) -> Iterator[Row]:
    plain, quantized = (
        hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"),
        folder / "int8",
    )
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 3
    exact = onnxruntime.InferenceSession(plain, options)
    for format in ("f32", "int8"):
        if not wanted.search(f"MiniLM {format}"):
            continue
        sessions, encoder = {"ONNX Runtime": exact}, Encoder(format)
        if format == "int8":
            quantization.quantize_dynamic(plain, quantized, per_channel=True, reduce_range=True)
            sessions = {"ONNX Runtime": onnxruntime.InferenceSession(quantized, options)}
        for sentences, length in BATCHES:
            tokens = np.random.default_rng(0).integers(1000, 20000, (sentences, length))
            lengths = np.linspace(length, length // 2, sentences)
            mask = (np.arange(length) < lengths[:, None]).astype(np.int64)
            contestants = {name: _pooling(x, tokens, mask) for name, x in sessions.items()}
            contestants[OURS] = lambda e=encoder, t=tokens, m=mask: e.encode(t, m)
            expected = _pooling(exact, tokens, mask)()
            cosines = [f"{(run() * expected).sum(1).min():.4f}" for run in contestants.values()]
            quality = f"cosine {cosines[-1]}, the peer's {cosines[0]}"
            yield f"MiniLM {format}, {sentences} x {length} tokens", 1.2, contestants, quality


def _pooling(session, tokens: np.ndarray, mask: np.ndarray) -> Contestant:
    feed = {"input_ids": tokens, "attention_mask": mask, "token_type_ids": 0 * tokens}
    weights = mask[:, None].astype(np.float32)

    def run() -> np.ndarray:
        pooled = (weights @ session.run(None, feed)[0])[:, 0]
        return pooled / np.linalg.norm(pooled, axis=1, keepdims=True)

    return run


def resnet(folder: Path, threads: int, wanted: re.Pattern) -> Iterator[Row]:
    torch.set_num_threads(threads)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 3
    for images, (algorithm, bar) in itertools.product((1, 8), (("auto", 1.3), ("direct", None))):
        if not wanted.search(name := f"ResNet-18 {algorithm}, batch of {images}"):
            continue
        x = np.random.default_rng(0).standard_normal((images, 3, 224, 224), np.float32)
        eager = ResNet18(hf_hub_download(classify.MODEL, "model.safetensors"))
        path, tensor = folder / "resnet.onnx", torch.from_numpy(x)
        torch.onnx.export(eager, (tensor,), path, input_names=["x"], dynamo=False)
        session = onnxruntime.InferenceSession(path, options)
        contestants = {
            OURS: partial(classify.ResNet(algorithm=algorithm), x),
            "ONNX Runtime": partial(session.run, None, {"x": x}),
            "PyTorch": partial(eager, tensor),
        }
        expected = eager(tensor).numpy()
        error = abs(contestants[OURS]() - expected).max() / np.ptp(expected)
        yield name, bar, contestants, f"logits differ by {error:.0e} of their range"


class LlamaCpp:
    """Called as `Llama` is, through the C interface."""

    def __init__(self, path: Path, context: int, threads: int, flash: bool) -> None:
        import llama_cpp as api

        options = api.llama_context_default_params()
        options.n_ctx = options.n_batch = context
        options.n_threads = options.n_threads_batch = threads
        options.flash_attn_type, options.no_perf = int(flash), True
        self.api = api
        self.model = api.llama_model_load_from_file(bytes(path), api.llama_model_default_params())
        self.context = api.llama_init_from_model(self.model, options)
        self.size = api.llama_vocab_n_tokens(api.llama_model_get_vocab(self.model))

    def __call__(self, tokens: np.ndarray, positions: np.ndarray) -> np.ndarray:
        api, ids = self.api, np.ctypeslib.as_ctypes(tokens.astype(np.int32))
        api.llama_memory_seq_rm(api.llama_get_memory(self.context), 0, int(positions[0]), -1)
        if api.llama_decode(self.context, api.llama_batch_get_one(ids, len(ids))):
            raise RuntimeError("llama_decode failed")
        return np.ctypeslib.as_array(api.llama_get_logits_ith(self.context, -1), [self.size])

    def __del__(self) -> None:
        self.api.llama_free(self.context)
        self.api.llama_model_free(self.model)


def quantized_gguf(folder: Path, format: str) -> Path:
    import llama_cpp as api

    source, path = folder / "f16.gguf", folder / f"{format}.gguf"
    if not source.exists():
        write_gguf(source, "f16")
    if not path.exists():
        options = api.llama_model_quantize_default_params()
        options.ftype = getattr(api, f"LLAMA_FTYPE_MOSTLY_{format}")
        api.llama_model_quantize(bytes(source), bytes(path), ctypes.byref(options))
    return path


def smollm(folder: Path, threads: int, wanted: re.Pattern) -> Iterator[Row]:
    context = max(CACHED) + NEW_TOKENS
    tokens = np.random.default_rng(0).integers(100, 20000, context)

    def passes(model, *bounds: int) -> Contestant:
        pieces = [(tokens[a:b], np.arange(a, b)) for a, b in itertools.pairwise(bounds)]
        return lambda: [model(*piece) for piece in pieces][-1]

    for format in ("Q8_0", "Q4_0", "Q4_K_M"):
        cases = [(f"prompt of {n}", 1.6, (0, n)) for n in PROMPTS] + [
            (f"{NEW_TOKENS} tokens after {n}", 1.15, range(n, n + NEW_TOKENS + 1)) for n in CACHED
        ]
        cases = [(f"SmolLM2 {format}, {name}", *rest) for name, *rest in cases]
        if not (cases := [case for case in cases if wanted.search(case[0])]):
            continue
        path = quantized_gguf(folder, format)
        models = {
            OURS: Llama(path, context),
            "llama.cpp": LlamaCpp(path, context, threads, flash=False),
            "llama.cpp, flash": LlamaCpp(path, context, threads, flash=True),
        }
        for name, bar, bounds in cases:
            for model in models.values() if bounds[0] else ():
                passes(model, 0, bounds[0])()
            contestants = {who: passes(model, *bounds) for who, model in models.items()}
            ours, theirs = contestants[OURS](), contestants["llama.cpp"]()
            yield (
                name,
                bar,
                contestants,
                f"logits differ by {(ours - theirs).std() / ours.std():.1%}",
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--threads", type=int, nargs="+", default=sorted({1, mm.get_num_threads()}))
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--only", default="", type=re.compile, help="just the rows that match")
    parser.add_argument("--files", type=Path, help="a folder that keeps the quantized models")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        for threads in arguments.threads:
            mm.set_num_threads(threads)
            print_title("jobs")
            print(head("job", "matmill, ms:", "peer", "its ms:", "ratio:", "bar:", "results"))
            for model in (minilm, resnet, smollm):
                rows = model(arguments.files or Path(temporary), threads, arguments.only)
                for name, bar, contestants, quality in rows:
                    times = race(contestants, arguments.rounds)
                    ours, peer = times.pop(OURS), min(times, key=times.__getitem__)
                    figures = f"{ours * 1e3:.1f}", peer, f"{times[peer] * 1e3:.1f}"
                    ratio = ratio_cell(times[peer] / ours, bar)
                    print(line(name, *figures, ratio, bar or "", quality), flush=True)


if __name__ == "__main__":
    main()
