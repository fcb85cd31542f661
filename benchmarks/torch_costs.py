"""The PyTorch bars that are not races against peers: `python -m benchmarks.torch_costs`."""

import tempfile
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from unittest import mock

import torch
import transformers
from transformers import AutoModelForCausalLM

import matmill as mm
from benchmarks.costs import pair
from benchmarks.tables import Row, print_figures
from examples.write_gguf import MODEL
from matmill.frontends.torch import compile_graph
from matmill.program import calls


def overheads() -> Iterator[Row]:
    plain, x = torch.nn.Linear(64, 64), torch.randn(1, 64)
    layer = mm.torch.optimize(torch.nn.Linear(64, 64))
    packed, array, bias = layer.packed, x.numpy(), layer.bias.numpy()
    for name, other, bar in [
        ("`mm.matmul` on arrays", lambda: mm.matmul(array, packed, bias=bias), "≤ 5 us"),
        ("`mm.matmul` on its tensors", lambda: mm.matmul(x, packed, bias=layer.bias), "≤ 5 us"),
        ("`nn.Linear`", lambda: plain(x), ""),
    ]:
        ours, theirs = pair(lambda: layer(x), other)
        yield f"a packed layer, more than {name}", f"{(ours - theirs) * 1e6:.1f} us", bar


def loading(model: torch.nn.Module) -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as folder:
        mm.torch.save(model, path := Path(folder) / "model.safetensors")
        with torch.device("meta"):
            empty = AutoModelForCausalLM.from_config(model.config)
        start = time.perf_counter()
        mm.torch.load(empty, path)
        seconds = time.perf_counter() - start
        yield f"loading SmolLM2, {path.stat().st_size / 1e6:.0f} MB", f"{seconds:.2f} s", "≤ 0.5 s"


def compiling(model: torch.nn.Module) -> Iterator[Row]:
    """Run it twice for the figure with a warm kernel cache."""
    seconds = []

    def timed(function):
        def call(*arguments):
            start = time.perf_counter()
            result = function(*arguments)
            seconds.append(time.perf_counter() - start)
            return result

        return call

    model.compile(backend=timed(compile_graph))
    start = time.perf_counter()
    with mock.patch.object(calls, "_compile", timed(calls._compile)):
        model.generate(torch.arange(100, 132)[None], max_new_tokens=4, min_new_tokens=4)
    yield "compiling SmolLM2 for `generate`: our part", f"{sum(seconds):.1f} s", "≤ 5 s"
    yield "and PyTorch's", f"{time.perf_counter() - start - sum(seconds):.0f} s", ""


def main() -> None:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    torch.set_grad_enabled(False)
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    mm.torch.optimize(model, "q8_0")
    print_figures("PyTorch's costs", overheads, partial(loading, model), partial(compiling, model))


if __name__ == "__main__":
    main()
