"""LSTM and GRU at new lengths beside ONNX Runtime and PyTorch, and what a native loop costs."""

import copy
import io
import itertools
import time
import warnings
from collections.abc import Iterator

import numpy as np
import onnxruntime
import torch
from torch import nn

import matmill as mm
from benchmarks.harness import OURS, Contestant, race, sample
from benchmarks.tables import RACE_COLUMNS, Row, head, print_figures, print_title, race_line

ROUNDS, BAR = 7, 1.3
#: The layer, its inputs, hidden size, layers and directions, and the batch.
LAYERS = [
    (kind, *sizes)
    for kind in (nn.LSTM, nn.GRU)
    for sizes in (
        (64, 128, 1, 1, 1),
        (64, 128, 1, 1, 32),
        (128, 256, 2, 2, 1),
        (128, 256, 2, 2, 16),
        (512, 512, 1, 1, 64),
    )
]
LENGTHS = (67, 113, 90, 78, 101)


def onnx_session(layer: nn.Module, example: torch.Tensor) -> onnxruntime.InferenceSession:
    file, options = io.BytesIO(), onnxruntime.SessionOptions()
    with warnings.catch_warnings(action="ignore"):
        axes = {"input_names": ["x"], "dynamic_axes": {"x": {0: "length"}}}
        torch.onnx.export(layer, (example,), file, dynamo=False, **axes)
    options.intra_op_num_threads = mm.get_num_threads()
    return onnxruntime.InferenceSession(file.getvalue(), options)


def layer_line(kind: type, inputs: int, hidden: int, layers: int, ways: int, batch: int) -> str:
    plain = kind(inputs, hidden, layers, bidirectional=ways == 2).eval()
    packed = mm.torch.optimize(copy.deepcopy(plain))
    xs = [torch.randn(length, batch, inputs) for length in LENGTHS]
    session = onnx_session(plain, xs[0])
    runs = {
        OURS: packed,
        "PyTorch": plain,
        "ONNX Runtime": lambda x: session.run(None, {"x": x.numpy()}),
    }
    errors = {
        name: max((torch.as_tensor(run(x)[0]) - plain(x)[0]).abs().max() for x in xs)
        for name, run in runs.items()
    }
    assert max(errors.values()) < 1e-4

    def at_each_length(run: Contestant) -> Contestant:
        return lambda: [run(x) for x in xs]

    times = race({name: at_each_length(run) for name, run in runs.items()}, ROUNDS)
    depth = f", {layers} layers, both ways" * (ways == 2)
    name = f"{kind.__name__}, {inputs} to {hidden}{depth}, batch {batch}"
    return race_line(
        name, {key: x / len(xs) for key, x in times.items()}, BAR, f"within {errors[OURS]:.0e}"
    )


def smoothed(xs: np.ndarray) -> tuple:
    return mm.scan(lambda s, x: (s := 0.9 * s + x, s), xs[0], xs)


def counted(limit: np.ndarray) -> np.ndarray:
    return mm.while_loop(lambda n: n < limit, lambda n: n + 1, 0)


def loop_costs() -> Iterator[Row]:
    turns = 100_000
    for name, function, given in (
        ("scan", smoothed, np.ones((turns, 4))),
        ("while_loop", counted, np.array(turns)),
    ):
        fused = mm.fuse(function, strict=True)
        seconds = sample(lambda fused=fused, given=given: fused(given), 0.2) / turns
        yield f"a turn of `{name}`, with its arithmetic", f"{seconds * 1e6:.2f} us", "≤ 0.3 us"
    firsts = {10: [], turns: []}
    for width, length in itertools.product(range(5, 25), firsts):
        fused, xs = mm.fuse(lambda xs, n=width + length: smoothed(xs * n)), np.ones((length, width))
        start = time.perf_counter()
        mm.explain(fused, xs)
        firsts[length].append(time.perf_counter() - start)
    ratio = np.median(firsts[turns]) / np.median(firsts[10])
    yield "tracing and planning 100,000 turns, over 10", f"{ratio:.2f}", ""


def main() -> None:
    torch.manual_seed(0)
    torch.set_num_threads(mm.get_num_threads())
    print_title("recurrent layers")
    print(head(*RACE_COLUMNS))
    with torch.no_grad():
        for layer in LAYERS:
            print(layer_line(*layer), flush=True)
    print_figures("native loops", loop_costs)


if __name__ == "__main__":
    main()
