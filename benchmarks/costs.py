"""The bars that are not races against peers: `python -m benchmarks.costs`."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import gguf
import numpy as np

import matmill as mm
from benchmarks import ceilings
from benchmarks.floats import random
from benchmarks.harness import OURS, race, sample
from benchmarks.tables import Row, print_figures
from matmill.formats.catalog import GGML
from matmill.jit.types import f32, i8, i32, u8
from matmill.targets import selection

_START = """
import time, numpy as np
start = time.perf_counter()
import matmill as mm
imported = time.perf_counter()
mm.matmul(np.ones((300, 300), "f4"), np.ones((300, 300), "f4"))
first = time.perf_counter()
x = np.ones((64, 64), "f4")
mm.matmul(x, x, activation="relu")
before = time.perf_counter()
mm.fuse(lambda x, w, b: mm.gelu(x @ w + b) * 2 - x)(x, x, x[0])
print(imported - start, first - imported, time.perf_counter() - before)
"""


def pair(ours, other) -> tuple[float, float]:
    return tuple(race({OURS: ours, "other": other}, rounds=7).values())


def starting() -> Iterator[Row]:
    runs = []
    for _ in range(5):
        with tempfile.TemporaryDirectory() as cache:
            # An installed package has its bytecode, and a checkout gets it in the first run.
            environment = os.environ | {"MATMILL_CACHE_DIR": cache, "PYTHONDONTWRITEBYTECODE": ""}
            outputs = [
                subprocess.check_output([sys.executable, "-c", _START], env=environment)
                for _ in range(2)
            ]
            runs.append([float(word) for output in outputs for word in output.split()])
    importing, cold, expression, _, warm, _ = map(statistics.median, zip(*runs, strict=True))
    yield "`import matmill`, after NumPy", f"{importing:.2f} s", "≤ 0.1 s"
    yield "first product, empty cache", f"{cold:.2f} s", "≤ 0.5 s"
    yield "first product, full cache", f"{warm:.2f} s", "≤ 0.15 s"
    yield "compiling a new expression", f"{expression:.2f} s", "≤ 0.2 s"


def overheads() -> Iterator[Row]:
    x, square = random((8, 8)), random((16, 16))
    ours, numpy = pair(lambda: mm.matmul(x, x), lambda: np.matmul(x, x))
    yield "8 x 8 product, over NumPy's time", f"{ours / numpy:.2f}", "≤ 1"
    fused = mm.fuse(lambda x, w, b: x @ w + b)
    ours, plain = pair(lambda: fused(x, x, x), lambda: mm.matmul(x, x, bias=x))
    yield "a fused call, more than `matmul`", f"{(ours - plain) * 1e6:.1f} us", "≤ 3 us"
    ours, numpy = pair(lambda: mm.permute(square), lambda: square.T.copy())
    yield "16 x 16 `permute`, over NumPy's time", f"{ours / numpy:.2f}", "≤ 2"
    x, w, bias = random((256, 768)), mm.pack(random((768, 3072))), random((3072,))
    ours, plain = pair(lambda: mm.matmul(x, w, bias=bias, activation="gelu"), lambda: x @ w)
    yield "bias and GELU on (256, 768, 3072)", f"{ours / plain - 1:+.0%}", "≤ +8%"


def peaks() -> Iterator[Row]:
    x, w, target = random((1024, 2048)), random((2048, 2048)), selection.current()
    bytes_dot = target.dot(u8, i8, i32)
    for name, a, b, dot, bar in [
        ("float32", x, mm.pack(w), target.dot(f32, f32, f32), 92),
        ("uint8 x int8", abs(40 * x).astype("u1"), mm.pack((20 * w).astype("i1")), bytes_dot, 88),
        ("q4_0", x, mm.pack(w, "q4_0"), target.code_dot(4), 55),
        ("q8_0", x, mm.pack(w, "q8_0"), target.code_dot(8), 55),
    ]:
        with mm.num_threads(1):
            rounds = [
                (sample(lambda a=a, b=b: a @ b), ceilings.multiply_adds_per_second(dot, 1))
                for _ in range(9)
            ]
        share = len(x) * w.size / min(rounds)[0] / rounds[-1][1]
        yield (
            f"{name} (1024, 2048, 2048), share of one core's peak, best of 9",
            f"{share:.0%}",
            f"≥ {bar}%",
        )
    for dtype in ("int32", "int64"):
        whole = (100 * x[:1000, :1000]).astype(dtype)
        speed_up = sample(lambda a=whole: a @ a) / sample(lambda a=whole: mm.matmul(a, a))
        yield f"{dtype} 1000 x 1000, over NumPy's speed", f"{speed_up:.0f}", "≥ 20"


def large_weights() -> Iterator[Row]:
    blocks = np.random.default_rng(0).integers(0, 48, (1 << 16, 18 * 512), np.uint8)
    w, x = mm.from_blocks(blocks, "q4_0"), random((1, 32 * 512))
    reading = ceilings.seconds_to_read(w.nbytes, mm.get_num_threads())
    share = reading / min(sample(lambda: x @ w) for _ in range(3))
    yield "one row by 600 MB of q4_0, share of the read bandwidth", f"{share:.0%}", "≥ 85%"
    with tempfile.TemporaryDirectory() as folder:
        mm.save(Path(folder, "w"), {"first": w, "second": w})
        start = time.perf_counter()
        dict(mm.load(Path(folder, "w")))
        yield "opening a file of 1.2 GB", f"{(time.perf_counter() - start) * 1e3:.0f} ms", "≤ 50 ms"


def importing() -> Iterator[Row]:
    rng, rates = np.random.default_rng(0), {}
    for format, kind in GGML.items():
        row = 4096 // kind.blocks.step_depth * kind.block_bytes
        blocks = rng.integers(0, 48, ((64 << 20) // row, row), np.uint8)
        with mm.num_threads(1):
            rates[format] = blocks.nbytes / sample(partial(mm.from_blocks, blocks, format), 0.3)
    rate, format = min(zip(rates.values(), rates, strict=True))
    what = f"importing 64 MB of blocks on one thread, in the slowest format, {format}"
    yield what, f"{rate / 1e9:.1f} GB/s", "≥ 2 GB/s"

    with tempfile.TemporaryDirectory() as folder:
        writer = gguf.GGUFWriter(path := Path(folder, "w"), "llama")
        writer.add_token_list([f"token{number}" for number in range(150_000)])
        writer.add_token_merges([f"tok en{number}" for number in range(150_000)])
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.close()
        opening, decoding = sample(lambda: mm.load(path)), sample(lambda: mm.load(path).metadata)
    yield "opening a GGUF with 150,000 tokens and as many merges", f"{opening:.2f} s", "≤ 0.3 s"
    yield "the same, and decoding its metadata", f"{decoding:.2f} s", ""

    index, more = mm.pack(random((384, 200_003)), "int8"), mm.pack(random((384, 10)), "int8")
    plain = np.ones(index.nbytes, np.uint8)
    ours, copying = pair(lambda: mm.concatenate([index, more]), plain.copy)
    yield "appending to 77 MB of int8, over NumPy's copy", f"{ours / copying:.2f}", ""


if __name__ == "__main__":
    print_figures("costs", starting, overheads, peaks, large_weights, importing)
