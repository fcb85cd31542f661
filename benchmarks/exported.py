"""An exported MiniLM beside the one written by hand: `python -m benchmarks.exported`."""

import os
import subprocess
import sys
import tempfile
import time
import timeit
from collections.abc import Iterator
from functools import cache, partial
from pathlib import Path

import numpy as np
import torch
import transformers

import matmill as mm
from benchmarks.harness import OURS, race
from benchmarks.jobs import sentences
from benchmarks.tables import Row, print_figures
from examples.embed import MODEL, Encoder

SIZES = [(1, 4), (1, 16), (1, 100), (1, 400), (8, 32), (32, 64), (8, 256)]


class MeanPooled(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.encoder = transformers.AutoModel.from_pretrained(MODEL)

    def forward(self, input_ids: torch.Tensor, attention_mask: torch.Tensor) -> torch.Tensor:
        states = self.encoder(input_ids, attention_mask).last_hidden_state
        return torch.nn.functional.normalize((states * attention_mask[..., None]).sum(1))


@cache
def minilm() -> mm.Program:
    """With its pooling, as `examples/embed.py` has it."""
    axes = {0: torch.export.Dim("batch"), 1: torch.export.Dim("length", max=512)}
    examples = (torch.ones(2, 9, dtype=torch.long),) * 2
    return mm.torch.export(MeanPooled().eval(), examples, dynamic_shapes=(axes, axes))


def beside_the_example() -> Iterator[Row]:
    by_hand = Encoder().encode
    for count, length in SIZES:
        ids = sentences(count, length)["input_ids"]
        mask = np.ones_like(ids)  # The example would skip any padding.
        np.testing.assert_allclose(minilm()(ids, mask), by_hand(ids, mask), atol=1e-5)
        times = race({OURS: partial(minilm(), ids, mask), "": partial(by_hand, ids, mask)}, 9)
        what = (
            f"MiniLM, {count} x {length} tokens: its {times[OURS] * 1e3:.1f} ms over `embed.py`'s"
        )
        yield what, f"{times[OURS] / times['']:.2f}", "≤ 1.05"


def python_of_a_call() -> Iterator[Row]:
    """The weights are for a branch that is never taken, so that the call is nearly all Python."""
    for count in (1, 1000):
        weights = [np.full(32, number, np.float32) for number in range(count)]

        def function(x, y, z, weights=weights):
            (w,) = mm.while_loop(lambda s: s[0][0] < 0, lambda s: (sum(weights, s[0]),), (z[0, 0],))
            return {"sum": x + y + w}

        arrays = [np.ones((2, 3, 32), np.float32)] * 3
        program = mm.export(function, *arrays, dynamic={x: {0: "b", 1: "n"} for x in "xyz"})
        assert len(program._weights()) == count
        program(*arrays)
        seconds = min(timeit.repeat(partial(program, *arrays), number=2000, repeat=9)) / 2000
        yield (
            f"a whole call with 3 tiny inputs and {count} weight(s)",
            f"{seconds * 1e6:.1f} us",
            "≤ 10 us",
        )


def preparing() -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as folder:
        minilm().save(path := Path(folder, "minilm"))
        command = [sys.executable, "-m", "matmill", "prepare", path, "batch=32"]
        start, kernels = time.perf_counter(), Path(folder, "cache")
        environment = os.environ | {"MATMILL_CACHE_DIR": str(kernels)}
        subprocess.run(command, env=environment, check=True, capture_output=True)
        yield (
            "`matmill prepare` for MiniLM up to 32 x 512",
            f"{time.perf_counter() - start:.1f} s",
            "",
        )
        size = sum(file.stat().st_size for file in kernels.iterdir())
        yield "and the cache that it leaves", f"{size / 1e6:.1f} MB", ""


def main() -> None:
    transformers.logging.disable_progress_bar()
    print_figures("exported programs", beside_the_example, python_of_a_call, preparing)


if __name__ == "__main__":
    main()
