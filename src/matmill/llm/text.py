"""Between text and tokens, by the model's `tokenizer.json` and its chat template."""

from collections.abc import Mapping, Sequence
from importlib import import_module
from typing import Any

from matmill.extras import imported
from matmill.formats.elements import Array
from matmill.lazy import lazy
from matmill.llm.files import About
from matmill.weights.mapped import MappedFile

#: So many tokens before an answer tell the decoder whether its first word starts with a space.
_LEAD_IN = 4


class Text:
    """The libraries are imported, and the tokenizer is parsed, when text is first met."""

    def __init__(self, tokenizer: Array, about: About, file: MappedFile | None) -> None:
        self._source, self._about, self._file = tokenizer, about, file

    @lazy
    def tokenizer(self) -> Any:
        library = imported("tokenizers", "llm")
        if self._file:
            self._file.check()
        try:
            tokenizer = library.Tokenizer.from_buffer(self._source.tobytes())
        except Exception as error:  # It has no class of its own.
            raise ValueError(f"the model's tokenizer cannot be read: {error}") from None
        tokenizer.no_truncation()
        tokenizer.no_padding()
        return tokenizer

    def encode(self, text: str, adds_special: bool) -> list[int]:
        text.encode()  # For half a surrogate pair, this error says more than the tokenizer's.
        # Unlike `encode`, this lets other threads make their passes meanwhile.
        (encoding,) = self.tokenizer.encode_batch_fast([text], add_special_tokens=adds_special)
        return list(encoding.ids)

    def render(self, messages: Sequence[Mapping[str, Any]]) -> str:
        if (template := self._about.chat_template) is None:
            raise ValueError("the model has no chat template, so a prompt must be text or tokens")
        templates = imported("matmill.llm.templates", "llm")
        return str(templates.render(template, self._about.special_tokens, messages))


class Detokenizer:
    """Gives text as soon as it is whole characters."""

    def __init__(self, text: Text, prompt: Sequence[int]) -> None:
        """`prompt` is what the answer continues, if anything."""
        self._tokenizer, lead_in = text.tokenizer, list(prompt[-_LEAD_IN:])
        self._stream = import_module("tokenizers.decoders").DecodeStream(skip_special_tokens=True)
        self._held: list[int] = []
        for token in lead_in:
            self.step(token)

    def step(self, token: int) -> str:
        piece = self._stream.step(self._tokenizer, token)
        self._held = [] if piece else [*self._held, token]
        return piece or ""

    def rest(self) -> str:
        """What is held back at the end, with U+FFFD for a character that was cut off."""
        return str(self._tokenizer.decode(self._held))
