"""MiniLM on lengths that the process has not seen: `python -m benchmarks.lengths`."""

import argparse
import statistics
import time
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch
import transformers

import matmill as mm
from benchmarks import runtimes
from benchmarks.exported import minilm
from benchmarks.harness import OURS, SelfTimed, race
from benchmarks.jobs import embedded, minilm_file, sentences
from benchmarks.tables import RACE_COLUMNS, Row, head, print_figures, print_title, race_line
from examples.embed import MODEL, Encoder
from matmill.jit import compiler
from matmill.program import cache

#: The sentences of a call, the tokens of the longest, and the bar.
TRAFFIC = {"queries": (1, range(5, 65), 1.5), "batches of 8": (8, range(9, 129), 1.1)}


def first_of_each_range(lengths: range) -> list[int]:
    """After these a contestant has seen every range. No other length is timed twice."""
    return [lengths[0], *(1 << n for n in range(16) if 1 << n in lengths)]


def seconds(run: Callable, *arguments) -> float:
    start = time.perf_counter()
    run(*arguments)
    return time.perf_counter() - start


def through_pytorch() -> runtimes.Runtime:
    torch.compiler.reset()
    model = mm.torch.optimize(transformers.AutoModel.from_pretrained(MODEL))
    model.compile(backend="matmill")

    def run(feed: dict[str, np.ndarray]) -> np.ndarray:
        return model(**{name: torch.from_numpy(x) for name, x in feed.items()})[0].numpy()

    return run


def race_on(ours, count: int, lengths: range, rounds: int) -> tuple[dict[str, float], str]:
    """The seconds of an average call, and how near the results are."""
    seen, example = first_of_each_range(lengths), sentences(count, lengths[0])
    models = {OURS: ours, **runtimes.onnx_runtimes(minilm_file(), example, is_fixed=False)}
    for model in models.values():
        for length in (seen[0] + 1, seen[0] + 2, *seen):
            embedded(model, sentences(count, length))
    unseen = [n for n in lengths[3:] if n not in seen]

    def in_turn(model) -> SelfTimed:
        batches = ([sentences(count, n) for n in unseen[first::rounds]] for first in range(rounds))
        return SelfTimed(
            lambda: statistics.mean(seconds(embedded, model, x) for x in next(batches))
        )

    times = race({who: in_turn(model) for who, model in models.items()}, rounds, repeats=False)
    cosines = embedded(ours, example) * embedded(models[runtimes.ONNX_RUNTIME], example)
    return times, f"cosine {cosines.sum(1).min():.4f}"


def new_over_known(model, count: int, lengths: range) -> tuple[float, int]:
    """A first call's time over a third's, and how many kernels all those needed."""
    for length in (lengths[1], lengths[2], *(seen := first_of_each_range(lengths))):
        embedded(model, sentences(count, length))
    kernels, ratios = compiler.linked_kernels(), []
    for length in np.random.default_rng(0).permutation([n for n in lengths[3:] if n not in seen]):
        new, _, known = (seconds(embedded, model, feed) for feed in [sentences(count, length)] * 3)
        ratios.append(new / known)
    return statistics.median(ratios), compiler.linked_kernels() - kernels


def waits_for_ranges(model, lengths: Sequence[int]) -> list[float]:
    """A first call less a second, in a process that has the kernels but not the programs."""
    feeds = [sentences(1, length) for length in lengths]
    for _ in range(2):
        cache.entries.clear()
        waits = [seconds(embedded, model, x) - seconds(embedded, model, x) for x in feeds]
    return waits[2:]


def costs() -> Iterator[Row]:
    for way, make in (("`fuse`", Encoder), ("`torch.compile`", through_pytorch)):
        for name, (count, lengths, _) in TRAFFIC.items():
            cache.entries.clear()
            ratio, kernels = new_over_known(model := make(), count, lengths)
            yield f"{way}, {name}: a new length over a known one", f"{ratio:.2f}", "≤ 1.05"
            yield "and the kernels that those lengths compiled", str(kernels), "≤ 0"
        wait = statistics.median(waits_for_ranges(model, [3, 4, 12, 24, 48, 96, 192, 384]))
        yield f"{way}: a new range, once its kernels exist", f"{wait * 1e3:.0f} ms", "≤ 20 ms"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=7)
    arguments = parser.parse_args()
    transformers.logging.disable_progress_bar()
    torch.set_grad_enabled(False)
    print_title("new lengths")
    print(head(*RACE_COLUMNS))
    for way, make in (
        ("`export`", minilm),
        ("`fuse`", Encoder),
        ("`torch.compile`", through_pytorch),
    ):
        for name, (count, lengths, bar) in TRAFFIC.items():
            cache.entries.clear()
            times, quality = race_on(make(), count, lengths, arguments.rounds)
            job = f"MiniLM f32 by {way}, {name} of {lengths[0]} to {lengths[-1]} tokens"
            print(race_line(job, times, bar, quality), flush=True)
    print_figures("what a new length costs", costs)


if __name__ == "__main__":
    main()
