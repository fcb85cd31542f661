"""Real ONNX files, at sizes that the process has not seen: `python -m benchmarks.onnx_models`."""

import argparse
import re
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

import numpy as np
from huggingface_hub import hf_hub_download

import matmill as mm
from benchmarks import runtimes
from benchmarks.harness import OURS, SelfTimed, race
from benchmarks.jobs import minilm_file, sentences
from benchmarks.runtimes import ONNX_RUNTIME, Runtime
from benchmarks.tables import RACE_COLUMNS, head, print_figures, print_title, race_line

Feed = dict[str, np.ndarray]
WORST, MEAN = 0.95, 1.3
ROUNDS = 7
#: A peer with such an error computes something else, as two streams do for one recording.
WRONG = 0.3


class Job(NamedTuple):
    name: str
    file: Callable[[], Path | str]
    feed: Callable[[int], Feed]
    #: The first are seen before the race, and each round then takes its share of the others.
    seen: Sequence[int]
    unseen: Sequence[int]
    bar: float = WORST
    is_float: bool = True


def in_package(package: str, pattern: str) -> Path:
    return next(Path(find_spec(package).origin).parent.rglob(pattern))


def voice() -> str:
    name = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
    return hf_hub_download("rhasspy/piper-voices", name)


def from_pytorch(name: str, folder: Path) -> Path:
    """A classifier of images, as `torch.onnx.export` writes it."""
    import torch
    import transformers

    if not (path := folder / f"{name.partition('/')[2]}.onnx").exists():
        model = transformers.AutoModelForImageClassification.from_pretrained(name).eval()
        axes = {"pixel_values": {0: torch.export.Dim("batch")}}
        example = (torch.zeros(2, 3, 224, 224),)
        torch.onnx.export(model, example, path, dynamic_shapes=axes, verbose=False)
    return path


def images(name: str, *shape: int) -> Feed:
    return {name: np.random.default_rng(shape).uniform(-1, 1, shape).astype(np.float32)}


def phonemes(count: int) -> Feed:
    """Without noise, so that all give the same sound."""
    ids = np.random.default_rng(count).integers(14, 60, (1, count))
    ids[:, 1::2] = 0
    return {"input": ids, "input_lengths": np.array([count]), "scales": np.float32([0, 1, 0])}


def chunk(streams: int) -> Feed:
    state = np.zeros((2, streams, 128), np.float32)
    return images("input", streams, 576) | {"state": state, "sr": np.array(16_000)}


def chunks(count: int) -> Feed:
    return images("input", count, 576) | dict.fromkeys("hc", np.zeros((1, 1, 128), np.float32))


def jobs(folder: Path) -> Iterator[Job]:
    quantized = partial(hf_hub_download, "Xenova/all-MiniLM-L6-v2", "onnx/model_quantized.onnx")
    for name, file, bars in (
        ("", minilm_file, (1.5, 1.1)),
        (" quantized", quantized, (WORST,) * 2),
    ):
        queries = partial(sentences, 1), (8, 16, 32, 64), [n for n in range(5, 64) if n % 8]
        yield Job(f"MiniLM{name}, queries of 5 to 64 tokens", file, *queries, bars[0], not name)
        batches = partial(sentences, 8), (16, 32, 64, 128), range(9, 128, 4)
        yield Job(
            f"MiniLM{name}, batches of 8 of 9 to 128 tokens", file, *batches, bars[1], not name
        )
    ocr = partial(partial, in_package, "rapidocr")
    pages = lambda n: images("x", 1, 3, 736, 32 * n), (23, 40), range(24, 38)
    yield Job("PP-OCR detection, 736 x 736 to 1280", ocr("*_det_*.onnx"), *pages)
    lines = lambda n: images("x", 6, 3, 48, n), (320, 1000), range(327, 1000, 33)
    yield Job("PP-OCR recognition, 6 lines of 320 to 1000", ocr("*_rec_*.onnx"), *lines)
    turns = lambda n: images("x", n, 3, 48, 192), (1, 2, 4, 6), [1, 2, 3, 4, 5, 6] * ROUNDS
    yield Job("PP-OCR direction, 1 to 6 lines", ocr("*_cls_*.onnx"), *turns)
    vad = partial(partial, in_package, "silero_vad")
    yield Job("Silero VAD, a chunk", vad("silero_vad.onnx"), chunk, [1], [1] * 200 * ROUNDS)
    recordings = chunks, (64, 128, 256, 512), range(40, 500, 7)
    yield Job("Silero VAD, 40 to 500 chunks", vad("*_sequence.onnx"), *recordings)
    yield Job(
        "Piper, 33 to 128 phonemes", voice, phonemes, (34, 48, 64, 66, 96, 128), range(37, 128, 7)
    )
    for title, name in (
        ("ResNet-50", "microsoft/resnet-50"),
        ("ViT", "google/vit-base-patch16-224"),
    ):
        pixels = (
            partial(from_pytorch, name, folder),
            lambda n: images("pixel_values", n, 3, 224, 224),
        )
        yield Job(f"{title}, one image", *pixels, [1], [1] * 4 * ROUNDS)
        yield Job(f"{title}, 8 images", *pixels, [8], [8] * ROUNDS)


def contestants(job: Job) -> dict[str, Runtime]:
    """OpenVINO also gets the shapes, if they never change. It cannot run every file."""
    path, feed = job.file(), job.feed(job.seen[0])
    session = mm.onnx.InferenceSession(path, strict=True)
    models = {
        OURS: lambda feed: session.run(None, feed)[0],
        ONNX_RUNTIME: runtimes.onnx_runtime(path),
    }
    for is_fixed in (False, True) if len(job.seen) == 1 else (False,):
        for name, make in runtimes.openvinos(path, feed, is_fixed).items():
            with suppress(RuntimeError, ValueError):
                run = make()
                if error_of(run(feed), models[ONNX_RUNTIME](feed)) < WRONG:
                    models[name + ", fixed" * is_fixed] = run
    return models


def error_of(result: np.ndarray, expected: np.ndarray) -> float:
    is_alike = result.shape == expected.shape
    return np.linalg.norm(result - expected) / np.linalg.norm(expected) if is_alike else np.inf


def raced(job: Job) -> tuple[dict[str, float], str]:
    """The seconds of an average call, and how near the results are."""
    models, example = contestants(job), job.feed(job.seen[-1])
    for model in models.values():
        for size in (*job.seen, *job.seen):
            model(job.feed(size))

    def in_turn(model: Runtime) -> SelfTimed:
        rounds = ([job.feed(n) for n in job.unseen[first::ROUNDS]] for first in range(ROUNDS))

        def seconds() -> float:
            feeds, start = next(rounds), time.perf_counter()
            for feed in feeds:
                model(feed)
            return (time.perf_counter() - start) / len(feeds)

        return SelfTimed(seconds)

    times = race({who: in_turn(model) for who, model in models.items()}, ROUNDS, repeats=False)
    error = error_of(models[OURS](example), models[ONNX_RUNTIME](example))
    return times, f"error {error:.0e}" + "; OpenVINO fails" * (len(models) == 2)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("pattern", nargs="?", default="", help="of the jobs to run")
    parser.add_argument("--files", type=Path, help="a folder that keeps the exported models")
    arguments, ratios = parser.parse_args(), []
    print_title("ONNX files")
    print(head(*RACE_COLUMNS))
    with tempfile.TemporaryDirectory() as temporary:
        for job in jobs(arguments.files or Path(temporary)):
            if re.search(arguments.pattern, job.name):
                times, quality = raced(job)
                print(race_line(job.name, times, job.bar, quality), flush=True)
                ours = times.pop(OURS)
                ratios += [min(times.values()) / ours] * job.is_float
    if ratios:
        mean = (
            "the geometric mean in float32",
            f"{statistics.geometric_mean(ratios):.2f}",
            f"≥ {MEAN}",
        )
        print_figures("over those", lambda: [mean])


if __name__ == "__main__":
    main()
