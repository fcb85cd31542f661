"""Networks for images in int8 and bfloat16, from ONNX files: `python -m benchmarks.vision`."""

import argparse
import itertools
import re
import statistics
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import torch
from sklearn.datasets import load_sample_images

import matmill as mm
from benchmarks import runtimes
from benchmarks.harness import OURS, is_held_to_avx2, race
from benchmarks.networks import ConvNeXt, EfficientNet, ResNet
from benchmarks.onnx_models import error_of
from benchmarks.runtimes import Runtime
from benchmarks.tables import RACE_COLUMNS, head, print_figures, print_title, race_line
from examples.classify import DEVIATION, MEAN, SIZE
from matmill.jit.types import i8, i32, u8
from matmill.targets import selection

MODELS = {
    "ResNet-18": partial(ResNet, "timm/resnet18.a1_in1k"),
    "ResNet-50": partial(ResNet, "timm/resnet50.a1_in1k"),
    "EfficientNet-B0": partial(EfficientNet, "timm/efficientnet_b0.ra_in1k"),
    "ConvNeXt-T": partial(ConvNeXt, "timm/convnext_tiny.in12k_ft_in1k"),
}
BATCHES = 1, 8
WORST, MEAN_BAR = 1.0, 1.25
#: The pictures that set the static scales, and the others on which errors are measured.
CALIBRATED, CHECKED = 32, 32


def pictures(count: int, seed: int) -> np.ndarray:
    """Random crops of the two photographs that come with scikit-learn."""
    rng, crops = np.random.default_rng(seed), []
    for photo in itertools.islice(itertools.cycle(load_sample_images().images), count):
        top, left = (rng.integers(length - SIZE) for length in photo.shape[:2])
        crops.append((photo[top : top + SIZE, left : left + SIZE] / 255 - MEAN) / DEVIATION)
    return np.ascontiguousarray(np.moveaxis(crops, -1, 1), np.float32)


def float_file(name: str, folder: Path) -> Path:
    if not (path := folder / f"{name}.onnx").exists():
        example, axes = (torch.zeros(2, 3, SIZE, SIZE),), {"x": {0: torch.export.Dim("batch")}}
        torch.onnx.export(MODELS[name](), example, path, dynamic_shapes=axes, verbose=False)
    return path


def int8_file(name: str, folder: Path) -> Path:
    if not (path := folder / f"{name} int8.onnx").exists():
        feeds = [{"x": x[None]} for x in pictures(CALIBRATED, seed=1)]
        runtimes.quantize_static(float_file(name, folder), path, feeds)
    return path


def contestants(name: str, precision: str, batch: int, folder: Path) -> dict[str, Runtime]:
    """In int8 all read one file. ONNX Runtime has no convolution in bfloat16.

    Without VNNI, OpenVINO's sums of bytes saturate, so it is exact only on the file of floats.
    """
    feed, narrow = {"x": pictures(batch, seed=0)}, "bf16" if precision == "bf16" else None
    path = (float_file if narrow else int8_file)(name, folder)
    session = mm.onnx.InferenceSession(path, format=narrow, activations=narrow, strict=True)
    models = {OURS: lambda feed: session.run(None, feed)[0]}
    if not narrow:
        saturates = selection.current().dot(u8, i8, i32).depth < 4
        models[runtimes.ONNX_RUNTIME] = runtimes.onnx_runtime(path, is_exact=saturates)
        path = float_file(name, folder) if saturates else path
    makers = runtimes.openvinos(path, feed, is_fixed=True, precision=narrow or "f32")
    return models | {who: make() for who, make in makers.items()}


def errors(models: dict[str, Runtime], exact: Runtime, batch: int) -> str:
    feeds = [{"x": x} for x in np.split(pictures(CHECKED, seed=2), CHECKED // batch)]
    expected, ours, *theirs = (
        np.concatenate([run(feed).copy() for feed in feeds]) for run in (exact, *models.values())
    )
    others = " and ".join(sorted({f"{error_of(logits, expected):.2%}" for logits in theirs}))
    return f"error {error_of(ours, expected):.2%}, the peers' {others}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("pattern", nargs="?", default="", help="of the jobs to run")
    parser.add_argument("--files", type=Path, help="a folder that keeps the exported models")
    parser.add_argument("--rounds", type=int, default=7)
    arguments, ratios = parser.parse_args(), []
    print_title("images in low precision")
    print(head(*RACE_COLUMNS))
    with tempfile.TemporaryDirectory() as temporary:
        folder = arguments.files or Path(temporary)
        for precision, name, batch in itertools.product(("int8", "bf16"), MODELS, BATCHES):
            if not re.search(arguments.pattern, job := f"{name} {precision}, batch of {batch}"):
                continue
            models, feed = contestants(name, precision, batch, folder), {"x": pictures(batch, 0)}
            quality = errors(models, runtimes.onnx_runtime(float_file(name, folder)), batch)
            times = race({who: partial(run, feed) for who, run in models.items()}, arguments.rounds)
            print(race_line(job, times, WORST, quality), flush=True)
            ours = times.pop(OURS)
            ratios.append(min(times.values()) / ours)
    if ratios:
        bar = "" if is_held_to_avx2() else f"≥ {MEAN_BAR}"
        mean = "the geometric mean", f"{statistics.geometric_mean(ratios):.2f}", bar
        print_figures("over those", lambda: [mean])


if __name__ == "__main__":
    main()
