"""`matmill chat`: a conversation in the terminal."""

import argparse
import contextlib
import re
import sys

from matmill.cli.display import printable
from matmill.llm.model import Model, PromptTooLong
from matmill.llm.sources import loaded

#: What a terminal would obey: control characters but for tabs and lines, and changes of direction.
_OBEYED = re.compile("[\0-\b\v-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def chat(given: argparse.Namespace) -> None:
    model = loaded(given.source, given.format, given.context, given.cache, in_logs=True)
    if model._converted.about.chat_template is None or model._converted.tokenizer is None:
        raise ValueError(f"{given.source} has no chat template, so it can only continue a text")
    if sys.stdin.isatty():
        with contextlib.suppress(ImportError):  # It lets `input` edit. Windows does that itself.
            import readline  # noqa: F401
        print("Ctrl-C cuts an answer short, and Ctrl-D ends the chat.", file=sys.stderr)
    sys.stdout.reconfigure(errors="replace")  # type: ignore[union-attr]
    system = [{"role": "system", "content": given.system}] if given.system else []
    turns: list[dict[str, str]] = []
    with contextlib.suppress(EOFError):
        while True:
            if question := input("> " if sys.stdin.isatty() else "").strip():
                turns = _answered(
                    model, system, [*turns, {"role": "user", "content": question}], given
                )


def _answered(
    model: Model,
    system: list[dict[str, str]],
    turns: list[dict[str, str]],
    given: argparse.Namespace,
) -> list[dict[str, str]]:
    """The turns with the answer. The first ones are dropped once the context is full."""
    room = min(given.max_tokens, model.context // 4)
    for first in range(0, len(turns), 2):
        with contextlib.suppress(PromptTooLong):
            tokens, _ = model._tokens([*system, *turns[first:]])
            if len(tokens) + room <= model.context or first == len(turns) - 1:
                break
    else:
        print(f"matmill: that is too long for a context of {model.context} tokens", file=sys.stderr)
        return turns[:-1]
    pieces = []
    stream = model.stream(
        [*system, *turns[first:]], given.max_tokens, given.temperature, seed=given.seed
    )
    with contextlib.suppress(KeyboardInterrupt), contextlib.closing(stream):
        for piece in stream:
            pieces.append(piece)
            print(_OBEYED.sub(lambda found: printable(found[0]), piece), end="", flush=True)
    print(end="\n\n", flush=True)
    return [*turns[first:], {"role": "assistant", "content": "".join(pieces)}]
