"""The examples' encoder, network and search, each at one shape: `python -m benchmarks.jobs`."""

import argparse
import itertools
import re
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
import torch
from huggingface_hub import hf_hub_download

import matmill as mm
from benchmarks import runtimes
from benchmarks.harness import OURS, Contestant, race
from benchmarks.networks import ResNet
from benchmarks.runtimes import Runtime
from benchmarks.tables import RACE_COLUMNS, head, print_title, race_line
from examples import classify, search
from examples.embed import Encoder

#: Sentences, and the tokens of the longest. The others have from half as many on.
BATCHES = [(1, 16), (8, 32), (16, 128)]
SEARCHED = 400_000

#: A name, the bar, the contestants, and how far the results differ.
Row = tuple[str, float | None, dict[str, Contestant], str]


def sentences(count: int, length: int) -> dict[str, np.ndarray]:
    """MiniLM's inputs. The others have from half as many tokens on."""
    tokens = np.random.default_rng(length).integers(1000, 20000, (count, length))
    mask = (np.arange(length) < np.linspace(length, length // 2, count)[:, None]).astype(np.int64)
    return {"input_ids": tokens, "attention_mask": mask, "token_type_ids": 0 * tokens}


def embedded(model: Runtime | Encoder | mm.Program, feed: dict[str, np.ndarray]) -> np.ndarray:
    if isinstance(model, mm.Program):
        return model(feed["input_ids"], feed["attention_mask"])
    if isinstance(model, Encoder):
        return model.encode(feed["input_ids"], feed["attention_mask"])
    pooled = (feed["attention_mask"][:, None].astype(np.float32) @ model(feed))[:, 0]
    return pooled / np.linalg.norm(pooled, axis=1, keepdims=True)


def minilm_file() -> str:
    return hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")


def minilm(folder: Path, wanted: re.Pattern) -> Iterator[Row]:
    exact = runtimes.onnx_runtime(plain := minilm_file())
    for format, bar in (("f32", 1.1), ("bf16", 1.2), ("int8", 1.4)):
        if not wanted.search(f"MiniLM {format}"):
            continue
        narrow = "bf16" if format == "bf16" else None
        encoder, feeds = Encoder(format, activations=narrow), [sentences(*x) for x in BATCHES]
        dynamic, static = (
            runtimes.in_int8(plain, folder, feeds) if format == "int8" else (plain, plain)
        )
        for count, length in BATCHES:
            feed = sentences(count, length)
            makers = runtimes.openvinos(static, feed, is_fixed=True, precision=narrow or "f32")
            models = {OURS: encoder, **{who: make() for who, make in makers.items()}}
            if not narrow:
                models[runtimes.ONNX_RUNTIME] = runtimes.onnx_runtime(dynamic)
            contestants = {who: partial(embedded, model, feed) for who, model in models.items()}
            ours, *theirs = (
                (run() * embedded(exact, feed)).sum(1).min() for run in contestants.values()
            )
            quality = f"cosine {ours:.4f}, the peers' {min(theirs):.4f} to {max(theirs):.4f}"
            yield f"MiniLM {format}, {count} x {length} tokens", bar, contestants, quality


def resnet(folder: Path, wanted: re.Pattern) -> Iterator[Row]:
    torch.set_num_threads(mm.get_num_threads())
    for images, (algorithm, bar) in itertools.product((1, 8), (("auto", 1.3), ("direct", None))):
        if not wanted.search(name := f"ResNet-18 {algorithm}, batch of {images}"):
            continue
        x = np.random.default_rng(0).standard_normal((images, 3, 224, 224), np.float32)
        eager = ResNet(classify.MODEL)
        path, tensor = folder / "resnet.onnx", torch.from_numpy(x)
        torch.onnx.export(
            eager, (tensor,), path, input_names=["x"], dynamic_axes={"x": [0]}, dynamo=False
        )
        contestants = {
            OURS: partial(classify.ResNet(algorithm=algorithm), x),
            "PyTorch": partial(eager, tensor),
        }
        for who, run in runtimes.onnx_runtimes(path, {"x": x}, is_fixed=True).items():
            contestants[who] = partial(run, {"x": x})
        expected = eager(tensor).numpy()
        error = abs(contestants[OURS]() - expected).max() / np.ptp(expected)
        yield name, bar, contestants, f"logits differ by {error:.0e} of their range"


def exact_search(folder: Path, wanted: re.Pattern) -> Iterator[Row]:
    """Beside our own search in float32, which is faster than faiss's."""
    if not wanted.search("search"):
        return
    rng = np.random.default_rng(0)
    vectors = rng.standard_normal((SEARCHED, search.DIMENSIONS), np.float32)
    index, columns = search.make_index(vectors), mm.pack(vectors.T)
    for count in (1, 16, 256):
        queries = rng.standard_normal((count, search.DIMENSIONS), np.float32)
        contestants = {
            OURS: partial(search.search, queries, index),
            "`topk` in float32": partial(search.among_all, queries, columns, index["lengths"]),
        }
        agree = np.equal(*(run() for run in contestants.values())).mean()
        name = f"exact search, {count} x {SEARCHED:,} vectors"
        yield name, 2.0, contestants, f"{agree:.1%} of the indices agree"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--threads", type=int, default=mm.get_num_threads())
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--only", default="", type=re.compile, help="just the rows that match")
    arguments = parser.parse_args()
    mm.set_num_threads(arguments.threads)
    print_title("jobs")
    print(head(*RACE_COLUMNS))
    with tempfile.TemporaryDirectory() as folder:
        for model in (minilm, resnet, exact_search):
            for name, bar, contestants, quality in model(Path(folder), arguments.only):
                print(
                    race_line(name, race(contestants, arguments.rounds), bar, quality), flush=True
                )


if __name__ == "__main__":
    main()
