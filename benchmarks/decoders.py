"""`matmill.llm` beside other engines, on the same GGUF file.

python -m benchmarks.decoders [135M | 1B | experts]

Prompts are random tokens, of lengths that the process has not seen. matmill is timed through
`generate`, and samples. The peers only give their logits, or the likeliest token.
"""

import argparse
import re
import tempfile
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

import gguf
import numpy as np

import matmill as mm
from benchmarks import language_peers, random_models
from benchmarks.ceilings import seconds_to_read
from benchmarks.harness import OURS, SelfTimed, race
from benchmarks.tables import RACE_COLUMNS, head, print_title, race_line
from matmill.llm.decoder import Span

NEW_TOKENS = 32
#: llama.cpp's defaults.
SAMPLING = {"temperature": 0.8, "top_k": 40, "top_p": 0.95, "ignore_eos": True}


class Model(NamedTuple):
    name: str
    formats: tuple[str, ...]
    #: The lengths of the prompts, how many a round has, and the bar.
    prompts: tuple[tuple[range, int, float | None], ...]
    #: How many streams, after how many tokens each, and the bar.
    decoding: tuple[tuple[int, int, float], ...]


MODELS = {
    "135M": Model(
        "SmolLM2",
        ("Q8_0", "Q4_0", "Q4_K_M"),
        ((range(17, 129), 6, 1.7), (range(129, 513), 3, 1.7)),
        ((1, 128, 1.6), (1, 2048, 1.6), (8, 128, 2.5)),
    ),
    "1B": Model(
        "1B", ("Q8_0", "Q4_0"), ((range(17, 257), 2, 1.7),), ((1, 128, 1.15), (8, 64, 2.5))
    ),
    "experts": Model(
        "Experts", ("Q4_0",), ((range(17, 513), 2, None),), ((1, 128, 1.15), (8, 64, 2))
    ),
}


def file_of(model: Model, format: str, folder: Path) -> Path:
    if model.name == "SmolLM2":
        return language_peers.quantized_gguf(folder, format)
    path = folder / f"{model.name} {format}.gguf"
    write = random_models.write_llama if model.name == "1B" else random_models.write_experts
    return path if path.exists() else write(path, format)


def random_prompts(rng: np.random.Generator, lengths) -> list[list[int]]:
    return [rng.integers(100, 20000, n).tolist() for n in lengths]


def timed(function, *arguments, **options) -> float:
    start = time.perf_counter()
    function(*arguments, **options)
    return time.perf_counter() - start


class Ours:
    """With the methods of the peers."""

    def __init__(self, path: Path, context: int) -> None:
        mm.llm.load(path).save(saved := path.with_suffix(".llm"))
        self.model = mm.llm.load(saved, context=context)
        # A peer clears its cache's memory when it starts. Ours comes with use, as here.
        for prompt in random_prompts(np.random.default_rng(1), [context // 2] * 4):
            self.model.generate(prompt, 1)

    def read(self, prompts) -> float:
        return sum(timed(self.model.generate, x, 1, **SAMPLING) for x in prompts)

    def decode(self, prompts, count: int) -> float:
        """The second call finds all but the last token of each prompt in the cache."""
        self.model.generate(prompts, 1)
        return timed(self.model.generate, prompts, count, **SAMPLING)

    def logits(self, prompt) -> np.ndarray:
        scheduler = self.model._scheduler
        scheduler.cache.kept = []
        return scheduler.decoder.scores([Span(prompt, 0, range(8), 1)]).logits[0]


def bytes_of_a_pass(path: Path, streams: int) -> int:
    """Those of the weights that it needs, if each token chooses its experts at random."""
    reader, total = gguf.GGUFReader(path), 0.0
    counts = {name.partition(".")[2]: x for name, x in reader.fields.items() if "expert" in name}
    is_tied = "output.weight" not in [x.name for x in reader.tensors]
    for tensor in reader.tensors:
        if "_exps" in tensor.name:
            used = counts["expert_used_count"].contents() / counts["expert_count"].contents()
            total += tensor.n_bytes * (1 - (1 - used) ** streams)
        elif is_tied or "token_embd" not in tensor.name:
            total += tensor.n_bytes
    return int(total)


def rows(model: Model, format: str, path: Path, rounds: int, wanted: re.Pattern) -> Iterator[str]:
    context = max(1024, *(streams * (known + 64) for streams, known, _ in model.decoding))
    rng, threads = np.random.default_rng(0), mm.get_num_threads()
    engines = {OURS: Ours(path, context), **language_peers.engines(path, context, threads)}

    def difference(prompt) -> str:
        ours, theirs = (engines[who].logits(prompt) for who in (OURS, "llama.cpp"))
        return f"logits differ by {(ours - theirs).std() / ours.std():.1%}"

    for lengths, count, bar in model.prompts:
        name = f"{model.name} {format}, {count} prompts of {lengths[0]} to {lengths[-1]} tokens"
        if not wanted.search(name):
            continue
        seen = [lengths[1], *(1 << n for n in range(16) if 1 << n in lengths)]
        for engine in engines.values():
            engine.read(random_prompts(rng, seen))
        unseen = rng.permutation([n for n in lengths if n not in seen])[: rounds * count]
        batches = [random_prompts(rng, x) for x in unseen.reshape(rounds, count)]

        def in_turn(engine, batches=batches) -> SelfTimed:
            remaining = iter(batches)
            return SelfTimed(lambda: engine.read(next(remaining)))

        times = race({who: in_turn(x) for who, x in engines.items()}, rounds, repeats=False)
        yield race_line(name, times, bar, difference(batches[0][0]))
    for streams, known, bar in model.decoding:
        each = f"{streams} streams of " * (streams > 1)
        if not wanted.search(
            name := f"{model.name} {format}, {each}{NEW_TOKENS} tokens after {known}"
        ):
            continue
        prompts = random_prompts(rng, [known] * streams)
        engines[OURS].decode(prompts, 2)
        contestants = {
            who: SelfTimed(partial(x.decode, prompts, NEW_TOKENS)) for who, x in engines.items()
        }
        read = partial(seconds_to_read.__wrapped__, bytes_of_a_pass(path, streams), threads)
        times = race(contestants | {"reading": SelfTimed(read)}, rounds, aside=["reading"])
        share = NEW_TOKENS * times.pop("reading") / times[OURS]
        yield race_line(name, times, bar, f"only reading the weights takes {share:.0%} of our time")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("size", nargs="?", default="135M", choices=MODELS)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--only", default="", type=re.compile, help="just the rows that match")
    parser.add_argument("--files", type=Path, help="a folder that keeps the quantized models")
    arguments = parser.parse_args()
    model = MODELS[arguments.size]
    print_title(f"decoders{language_peers.without_ik()}")
    print(head(*RACE_COLUMNS))
    with tempfile.TemporaryDirectory() as temporary:
        for format in model.formats:
            path = file_of(model, format, arguments.files or Path(temporary))
            for row in rows(model, format, path, arguments.rounds, arguments.only):
                print(row, flush=True)


if __name__ == "__main__":
    main()
