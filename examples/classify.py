"""ResNet-18 in NumPy. From pixels to logits it is one native call.

    python examples/classify.py [picture.jpg] [--format f16] [--algorithm direct]

The first run downloads the model (47 MB) from huggingface.co. Reading a picture needs Pillow.
"""

import argparse
import time

import numpy as np
from huggingface_hub import hf_hub_download
from numpy.lib.stride_tricks import sliding_window_view
from safetensors.numpy import load_file

import matmill as mm

MODEL = "timm/resnet18.a1_in1k"
SIZE, EPS = 224, 1e-5
#: Of ImageNet's red, green and blue.
MEAN, DEVIATION = np.float32([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])


class Layer:
    """A convolution, and its batch norm as a scale and a shift for each channel."""

    def __init__(self, file, conv, norm, stride, **packing):
        weight = file[f"{conv}.weight"]
        scale = file[f"{norm}.weight"] / np.sqrt(file[f"{norm}.running_var"] + EPS)
        shift = file[f"{norm}.bias"] - file[f"{norm}.running_mean"] * scale
        self.scale, self.shift = scale[:, None, None], shift[:, None, None]
        self.weight = mm.pack_conv(weight, **packing)
        self.stride, self.padding = stride, weight.shape[-1] // 2

    def __call__(self, x):
        y = mm.conv(x, self.weight, stride=self.stride, padding=self.padding)
        return y * self.scale + self.shift


class ResNet:
    def __init__(self, format=None, algorithm="auto", model=MODEL):
        file = load_file(hf_hub_download(model, "model.safetensors"))

        def layer(conv, norm, stride=1):
            how = algorithm if stride == 1 else "direct"
            return Layer(file, conv, norm, stride, format=format, algorithm=how)

        def block(name):
            shrinks = f"{name}.downsample.0.weight" in file
            shortcut = [layer(f"{name}.downsample.0", f"{name}.downsample.1", 2)] if shrinks else []
            first = layer(f"{name}.conv1", f"{name}.bn1", 2 if shrinks else 1)
            return first, layer(f"{name}.conv2", f"{name}.bn2"), shortcut

        self.stem = layer("conv1", "bn1", 2)
        self.blocks = [block(f"layer{stage}.{n}") for stage in (1, 2, 3, 4) for n in (0, 1)]
        self.classes, self.bias = mm.pack(file["fc.weight"].T, format), file["fc.bias"]

    @mm.fuse(strict=True)
    def __call__(self, images):
        """The logits of ImageNet's classes, for normalized images of (batch, 3, height, width)."""
        x = max_pool(np.maximum(self.stem(images), 0))
        for first, second, shortcut in self.blocks:
            residual = shortcut[0](x) if shortcut else x
            x = np.maximum(second(np.maximum(first(x), 0)) + residual, 0)
        return x.mean(axis=(2, 3)) @ self.classes + self.bias


def max_pool(x):
    padded = np.pad(x, [(0, 0), (0, 0), (1, 1), (1, 1)], constant_values=-np.inf)
    return sliding_window_view(padded, (3, 3), axis=(2, 3))[:, :, ::2, ::2].max(axis=(4, 5))


def read_picture(path):
    """Its middle square, as an image of (3, SIZE, SIZE)."""
    from PIL import Image, ImageOps

    with Image.open(path) as picture:
        square = ImageOps.fit(ImageOps.exif_transpose(picture).convert("RGB"), (SIZE, SIZE))
    return np.moveaxis((np.float32(square) / 255 - MEAN) / DEVIATION, -1, 0)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("picture", nargs="?", help="default: noise")
    parser.add_argument("--format", choices=["f32", "f16", "bf16", "int8"])
    parser.add_argument("--algorithm", choices=["direct", "winograd", "auto"], default="auto")
    arguments = parser.parse_args()
    image = np.random.default_rng(0).standard_normal((3, SIZE, SIZE), np.float32)
    if arguments.picture:
        try:
            image = read_picture(arguments.picture)
        except (ImportError, OSError) as error:
            parser.error(f"cannot read the picture: {error}")

    model = ResNet(arguments.format, arguments.algorithm)
    for _ in range(3):  # The first calls trace and compile.
        start = time.perf_counter()
        logits = model(image[None])
    seconds = time.perf_counter() - start
    for share, label in zip(*mm.topk(mm.softmax(logits[0]), 5), strict=True):
        print(f"{share:6.1%}  ImageNet's class {label}")
    print(f"in {seconds * 1e3:.1f} ms")


if __name__ == "__main__":
    main()
