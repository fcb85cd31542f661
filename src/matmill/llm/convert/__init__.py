"""From a folder of `transformers`, or a GGUF file, to a program. Only this needs PyTorch."""

from collections.abc import Callable
from pathlib import Path

import numpy as np

from matmill.formats.pages import PAGE
from matmill.llm.convert import checkpoints, tracing
from matmill.llm.decoder import Span
from matmill.llm.files import About, Converted, checked
from matmill.llm.model import Model
from matmill.progress import announce
from matmill.typing import Format

#: The tokens of the trial. In a sound model its two ways give the same bits, or nearly.
_TRIAL, _TOLERANCE = 6, 1e-2


def convert(
    path: Path, format: Format | None, in_logs: bool, start: Callable[[Converted], Model]
) -> Model:
    """`start` makes the model that is tried, and then given."""
    announce("Converting the model, which later runs need not do", in_logs)
    source = checkpoints.opened(path)
    network = source.network()
    heads = tracing.heads_of(network)
    tokenizer, template, special = source.tokenizer()
    longest = tracing.fix_frequencies(network)
    source.fill(network, format, in_logs)
    announce("Tracing it", in_logs)
    contents = tracing.traced(network, heads)
    vocabulary = int(contents.interface.outputs[0].shape[-1])
    ends, sampling = source.generation(network.config)
    about = checked(About(vocabulary, longest, *heads, ends, sampling, template, special))
    text = None if tokenizer is None else np.frombuffer(tokenizer.encode(), np.uint8)
    announce("Compiling it", in_logs)
    model = start(Converted(contents, about, text))
    _try(model, about, type(network).__name__)
    return model


def _try(model: Model, about: About, name: str) -> None:
    """A layer that looks at other tokens, or counts them, would be wrong in silence."""
    decoder, count = model._scheduler.decoder, min(_TRIAL, about.longest_context, PAGE)
    tokens = [(7 * number + 3) % about.vocabulary for number in range(count)]
    together = decoder.scores([Span(tokens, 0, [0], 1)]).logits[0].copy()
    for place, token in enumerate(tokens):
        in_turn = decoder.scores([Span([token], place, [0], 1)]).logits[0]
    if not np.isfinite(together).all():
        raise ValueError(f"this {name} gives logits that are not finite")
    if np.abs(together - in_turn).max() > _TOLERANCE * np.abs(together).max():
        raise tracing.refusal(name, "its tokens affect each other outside attention")
