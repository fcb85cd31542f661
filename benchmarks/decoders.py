"""`examples/llama.py` beside other engines, on the same GGUF file.

python -m benchmarks.decoders [135M | 1B]

Prompts have lengths that the process has not seen. The model of 1B parameters has random weights.
"""

import argparse
import itertools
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
from benchmarks import runtimes
from benchmarks.harness import OURS, SelfTimed, race
from benchmarks.runtimes import LlamaCpp
from benchmarks.tables import RACE_COLUMNS, head, print_title, race_line
from examples.llama import Llama

NEW_TOKENS = 16


class Model(NamedTuple):
    name: str
    formats: tuple[str, ...]
    #: The lengths of the prompts, and how many a round has.
    prompts: tuple[tuple[range, int], ...]
    cached: tuple[int, ...]
    #: For prompts and for decoding.
    bars: tuple[float, float]


MODELS = {
    "135M": Model(
        "SmolLM2",
        ("Q8_0", "Q4_0", "Q4_K_M"),
        ((range(17, 129), 6), (range(129, 513), 3)),
        (128, 2048),
        (1.7, 1.6),
    ),
    "1B": Model("1B", ("Q8_0", "Q4_0"), ((range(17, 257), 2),), (128,), (1.7, 1.15)),
}


def write_random(path: Path, format: str) -> Path:
    """With the sizes of Llama 3.2 1B. Matrices of one shape have the same values."""
    layers, width, inner, heads, groups, vocabulary = 16, 2048, 8192, 32, 8, 128_256
    writer, type = gguf.GGUFWriter(path, "llama"), gguf.GGMLQuantizationType[format]
    writer.add_block_count(layers)
    writer.add_context_length(8192)
    writer.add_embedding_length(width)
    writer.add_feed_forward_length(inner)
    writer.add_head_count(heads)
    writer.add_head_count_kv(groups)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_rope_freq_base(500_000)
    writer.add_file_type(gguf.LlamaFileType[f"MOSTLY_{format}"])
    writer.add_vocab_size(vocabulary)
    writer.add_tokenizer_model("no_vocab")
    values = np.random.default_rng(0).standard_normal((inner, width), np.float32) / 64
    blocks, narrow = gguf.quantize(values, type), width * groups // heads
    rows = {"attn_q": width, "attn_k": narrow, "attn_v": narrow, "attn_output": width}
    rows |= {"ffn_gate": inner, "ffn_up": inner}
    table = np.resize(blocks, (vocabulary, blocks.shape[1]))
    writer.add_tensor("token_embd.weight", table, raw_dtype=type)
    writer.add_tensor("output_norm.weight", np.ones(width, np.float32))
    for layer in range(layers):
        for name in ("attn_norm", "ffn_norm"):
            writer.add_tensor(f"blk.{layer}.{name}.weight", np.ones(width, np.float32))
        for name, count in rows.items():
            writer.add_tensor(f"blk.{layer}.{name}.weight", blocks[:count], raw_dtype=type)
        writer.add_tensor(f"blk.{layer}.ffn_down.weight", blocks.reshape(width, -1), raw_dtype=type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def file_of(model: Model, format: str, folder: Path) -> Path:
    if model.name == "SmolLM2":
        return runtimes.quantized_gguf(folder, format)
    path = folder / f"{model.name} {format}.gguf"
    return path if path.exists() else write_random(path, format)


def passes(engine, tokens: np.ndarray, bounds) -> tuple[float, np.ndarray]:
    """The seconds for the tokens between each pair of bounds, and the last logits."""
    pieces, start = [(tokens[a:b], np.arange(a, b)) for a, b in bounds], time.perf_counter()
    logits = [engine(*piece) for piece in pieces][-1]
    return time.perf_counter() - start, logits


def rows(model: Model, format: str, path: Path, rounds: int, wanted: re.Pattern) -> Iterator[str]:
    context = max(*model.cached, *(lengths.stop for lengths, _ in model.prompts)) + NEW_TOKENS
    rng, threads = np.random.default_rng(0), mm.get_num_threads()
    tokens = rng.integers(100, 20000, context)
    engines = {
        OURS: Llama(path, context),
        "llama.cpp": LlamaCpp(path, context, threads, flash=False),
        "llama.cpp, flash": LlamaCpp(path, context, threads, flash=True),
    }
    readers = engines | runtimes.openvino_prompt_readers(path)

    def difference(bounds) -> str:
        ours, theirs = (passes(engines[who], tokens, bounds)[1] for who in (OURS, "llama.cpp"))
        return f"logits differ by {(ours - theirs).std() / ours.std():.1%}"

    for lengths, count in model.prompts:
        name = f"{model.name} {format}, {count} prompts of {lengths[0]} to {lengths[-1]} tokens"
        if not wanted.search(name):
            continue
        seen = [lengths[1], *(1 << n for n in range(16) if 1 << n in lengths)]
        for engine in readers.values():
            passes(engine, tokens, [(0, n) for n in seen])
        unseen = rng.permutation([n for n in lengths if n not in seen])[: rounds * count]
        batches = unseen.reshape(rounds, count).tolist()

        def in_turn(seconds, batches=batches) -> SelfTimed:
            remaining = iter(batches)
            return SelfTimed(lambda: seconds(next(remaining)))

        contestants = {
            who: in_turn(lambda ns, x=engine: passes(x, tokens, [(0, n) for n in ns])[0])
            for who, engine in readers.items()
        }
        for who, seconds in runtimes.ik_timers(path).items():
            contestants[who] = in_turn(seconds)
        times = race(contestants, rounds, repeats=False)
        yield race_line(name, times, model.bars[0], difference([(0, seen[0])]))
    for known in model.cached:
        if not wanted.search(name := f"{model.name} {format}, {NEW_TOKENS} tokens after {known}"):
            continue
        steps = list(itertools.pairwise(range(known, known + NEW_TOKENS + 1)))
        for engine in engines.values():
            passes(engine, tokens, [(0, known), *steps])
        contestants = {
            who: SelfTimed(lambda x=engine, steps=steps: passes(x, tokens, steps)[0])
            for who, engine in engines.items()
        }
        for who, seconds in runtimes.ik_timers(path).items():
            contestants[who] = SelfTimed(partial(seconds, [known], NEW_TOKENS))
        yield race_line(name, race(contestants, rounds), model.bars[1], difference(steps))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("size", nargs="?", default="135M", choices=MODELS)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--only", default="", type=re.compile, help="just the rows that match")
    parser.add_argument("--files", type=Path, help="a folder that keeps the quantized models")
    arguments = parser.parse_args()
    model = MODELS[arguments.size]
    print_title(f"decoders{runtimes.without_ik()}")
    print(head(*RACE_COLUMNS))
    with tempfile.TemporaryDirectory() as temporary:
        for format in model.formats:
            path = file_of(model, format, arguments.files or Path(temporary))
            for row in rows(model, format, path, arguments.rounds, arguments.only):
                print(row, flush=True)


if __name__ == "__main__":
    main()
