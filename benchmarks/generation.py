"""What `matmill.llm` does beside plain decoding: `python -m benchmarks.generation [context]`.

It downloads SmolLM2-135M-Instruct, or for long contexts Granite 3.1 1B-A400M (2.7 GB).
"""

import argparse
import inspect
import math
import textwrap
import threading
import time
from pydoc_data.topics import topics
from unittest import mock

import numpy as np

import matmill as mm
from benchmarks.decoders import timed
from benchmarks.harness import OURS, SelfTimed, race
from benchmarks.tables import head, line, print_figures, print_title
from examples.write_gguf import MODEL
from matmill.formats.pages import PAGE
from matmill.llm import guessing
from matmill.llm.decoder import MOST_TOKENS, Span

LONG_MODEL, LONG_CONTEXT = "ibm-granite/granite-3.1-1b-a400m-instruct", 16_000
_CODE, _PROSE = inspect.getsource(textwrap.indent), " ".join(topics["objects"].split()[:220])
#: Each with the bar for its gain.
QUESTIONS = {
    "copying code": (f"```python\n{_CODE}```\nRepeat this code exactly.", "≥ 2"),
    "editing code": (
        f"```python\n{_CODE}```\nRewrite it with `start` in place of `prefix`.",
        "≥ 2",
    ),
    "a summary": (f"{_PROSE}\n\nSummarize this text.", "≥ 0.97"),
    "an open question": ("Why is the sky blue?", "≥ 0.97"),
    "a story": ("Write a short story about a lighthouse keeper.", "≥ 0.97"),
    "a list": ("List ten tips for learning a language.", "≥ 0.97"),
    "new code": ("Write a Python function that merges two sorted lists.", "≥ 0.97"),
}


def user(text: str) -> list[dict[str, str]]:
    return [{"role": "user", "content": text}]


def guesses(model: mm.llm.Model):
    def answer(question: str) -> mm.llm.Answer:
        return model.generate(user(question), 200, temperature=0)

    def without(function, *arguments):
        with mock.patch.object(guessing.Guesser, "guesses", lambda *_: []):  # noqa: PT008
            return function(*arguments)

    for name, (question, bar) in QUESTIONS.items():
        assert answer(question) == without(answer, question)
        contestants = {
            OURS: SelfTimed(lambda x=question: timed(answer, x)),
            "plain": SelfTimed(lambda x=question: without(timed, answer, x)),
        }
        times = race(contestants, 9, repeats=False)
        yield (
            f"greedy decoding with guesses over without: {name}",
            f"{times['plain'] / times[OURS]:.2f}",
            bar,
        )


def sharing(model: mm.llm.Model):
    rng, options = np.random.default_rng(0), {"temperature": 1, "ignore_eos": True}
    text = rng.integers(100, 20000, (2, 3000)).tolist()
    first, again = (timed(model.generate, text[0][:n], 1) for n in (2980, 3000))
    yield "the first token after 2,980 tokens", f"{first * 1e3:.0f} ms", ""
    yield "the same after 20 more", f"{again * 1e3:.0f} ms", ""
    reader, moments = threading.Thread(target=model.generate, args=(text[1], 1)), []
    for _ in model.stream([1, 2, 3], 200, **options):
        moments.append(time.perf_counter())
        if len(moments) == 10:
            reader.start()
    reader.join()
    longest = max(np.diff(moments))
    yield (
        "a stream's longest wait while another request reads 3,000 tokens",
        f"{longest * 1e3:.0f} ms",
        "",
    )


def long_context(cache: str) -> str:
    """The perplexity is that of the last quarter of a part of Python's manual."""
    model = mm.llm.load(LONG_MODEL, "q8_0", context=LONG_CONTEXT + PAGE, cache=cache)
    text = "\n".join(topics[name] for name in ("specialnames", "compound"))
    tokens = model._text.encode(text, adds_special=False)[: LONG_CONTEXT + 1]
    decoder, pages = model._scheduler.decoder, list(range(LONG_CONTEXT // PAGE + 1))
    losses, seconds = [], 0.0
    for first in range(0, LONG_CONTEXT, MOST_TOKENS):
        own = tokens[first : min(first + MOST_TOKENS, LONG_CONTEXT)]
        if first < LONG_CONTEXT * 3 // 4:
            seconds += timed(decoder.scores, [Span(own, first, pages, 1)])
            read = first + len(own)
            continue
        logits = decoder.scores([Span(own, first, pages, len(own))]).logits
        chosen = mm.softmax(logits)[np.arange(len(own)), tokens[first + 1 :][: len(own)]]
        losses += (-np.log(chosen)).tolist()
    step = np.median(
        [timed(decoder.scores, [Span([1], LONG_CONTEXT, pages, 1)]) for _ in range(30)]
    )
    size = model._scheduler.cache.array[0].nbytes * LONG_CONTEXT / PAGE
    figures = f"{size / 1e6:.0f}", f"{read / seconds:.0f}", f"{1 / step:.1f}"
    return line(cache, *figures, f"{math.exp(np.mean(losses)):.3f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("part", nargs="?", choices=["context"])
    if parser.parse_args().part:
        print_title("context")
        print(head("cache", "MB:", "reading, tokens/s:", "decoding, tokens/s:", "perplexity:"))
        for cache in ("f32", "f16", "q8_0"):
            print(long_context(cache), flush=True)
        return
    model = mm.llm.load(MODEL, "q8_0")
    model.prepare()
    print_figures("generation", lambda: guesses(model), lambda: sharing(model))


if __name__ == "__main__":
    main()
