"""What a caller gets of a request: its tokens, as text, up to the first stop string."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

from matmill.llm.scheduler import Request
from matmill.llm.text import Detokenizer


class Answer(NamedTuple):
    #: Without special tokens and any stop string. None if the model has no tokenizer.
    text: str | None
    #: The new ones, with that which ended the answer.
    tokens: list[int]
    finish_reason: Literal["stop", "length"]


class Reader:
    """Reads a request on its caller's thread. Other threads' passes may be ahead of it."""

    def __init__(self, request: Request, words: Detokenizer | None, stops: Sequence[str]) -> None:
        self.request, self.stops, self._words = request, stops, words
        self._end, self._pieces = request.prompt_length, list[str]()
        #: Text that may turn out to be the start of a stop string.
        self._held = ""
        self.finish_reason: Literal["stop", "length"] | None = None

    @property
    def has_news(self) -> bool:
        return self._end < len(self.request.tokens) or self.request.is_finished

    def read(self) -> Sequence[str | int]:
        """The new pieces of text. Without a tokenizer, the new tokens."""
        request, first, known = self.request, self._end, len(self._pieces)
        while not self.finish_reason and self._end < len(request.tokens):
            token, self._end = request.tokens[self._end], self._end + 1
            if token in request.ends:
                self._finish("stop")
                break
            self._add(self._words.step(token) if self._words else "")
            if not self.finish_reason and self._end == request.longest:
                self._finish("length")
        if not self.finish_reason:
            if request.error and self._end == len(request.tokens):
                raise request.error
            if self._end == request.longest:
                self._finish("length")
        return self._pieces[known:] if self._words else request.tokens[first : self._end]

    def answer(self) -> Answer:
        assert self.finish_reason
        text = "".join(self._pieces) if self._words else None
        return Answer(
            text, self.request.tokens[self.request.prompt_length : self._end], self.finish_reason
        )

    def close(self) -> None:
        self.request.is_abandoned = not self.finish_reason
        self.request.is_closed = True

    def _add(self, piece: str) -> None:
        text = self._held + piece
        if places := [text.find(stop) for stop in self.stops if stop in text]:
            text, self._held, self.finish_reason = text[: min(places)], "", "stop"
            self.close()
        elif self.stops:
            starts = range(max(len(text) - max(map(len, self.stops)), 0), len(text) + 1)
            cut = next(x for x in starts if any(y.startswith(text[x:]) for y in self.stops))
            text, self._held = text[:cut], text[cut:]
        self._pieces += [text] * bool(text)

    def _finish(self, reason: Literal["stop", "length"]) -> None:
        self._add(self._words.rest() if self._words else "")
        self._pieces += [self._held] * bool(self._held)
        self.finish_reason = self.finish_reason or reason
