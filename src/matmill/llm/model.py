"""`Model`: what `matmill.llm.load` gives."""

import io
import math
import numbers
import operator
import os
import random
from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Self, TypeAlias, overload

import numpy as np

from matmill.cpu.runtime.memory import aligned_bytes
from matmill.llm import files
from matmill.llm.answers import Answer, Reader
from matmill.llm.cache import PagedCache
from matmill.llm.decoder import Decoder
from matmill.llm.files import Converted, Sampling
from matmill.llm.scheduler import Request, Scheduler
from matmill.llm.text import Detokenizer, Text
from matmill.typing import Array, CacheFormat
from matmill.weights.files.atomic import replacing
from matmill.weights.mapped import MappedFile

#: Text, token ids, or chat messages.
Prompt: TypeAlias = str | Sequence[int] | Array | Sequence[Mapping[str, Any]]
_USUAL_CONTEXT = 4096
#: No token is longer, so a text that cannot fit is refused before it is tokenized.
_LONGEST_TOKEN = 1024


class Model:
    """A language model, with its tokenizer and its cache. Many threads may call it at once."""

    __module__ = "matmill.llm"

    def __init__(
        self, converted: Converted, file: MappedFile | None, context: int | None, cache: CacheFormat
    ) -> None:
        about, self._converted, self._file, self._cache_format = (
            converted.about,
            converted,
            file,
            cache,
        )
        longest = about.longest_context
        self._context = min(_USUAL_CONTEXT, longest) if context is None else operator.index(context)
        if not 0 < self._context <= longest:
            raise ValueError(
                f"load: context is {context}, but this model takes 1 to {longest} tokens"
            )
        pages = PagedCache(about, cache, self._context)
        self._scheduler = Scheduler(Decoder(converted, self._context, pages.array, file), pages)
        tokenizer = converted.tokenizer
        self._text = None if tokenizer is None else Text(tokenizer, about, file)

    @property
    def context(self) -> int:
        """The most tokens that a prompt and its answer can have together."""
        return self._context

    @overload
    def generate(self, prompt: Prompt, *options: Any, **named: Any) -> Answer: ...
    @overload
    def generate(self, prompt: Sequence[Prompt], *options: Any, **named: Any) -> list[Answer]: ...
    def generate(
        self,
        prompt: Any,
        max_tokens: int = 256,
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int | None = None,
        stop: str | Sequence[str] = (),
        ignore_eos: bool = False,
    ) -> Answer | list[Answer]:
        """The answer to a prompt, or a list of answers to a list of prompts.

        Args:
            prompt: A string, a list of token ids, or a list of chat messages.
            max_tokens: An answer also ends where the context does.
            temperature, top_k, top_p: By default the model's own. A temperature of 0 is greedy,
                and a `top_k` of 0 takes all tokens.
            seed: With one, an answer is the same alone and in any batch.
            stop: Strings that end an answer, and are left out of its text.
            ignore_eos: Whether to go on after the model's end tokens.
        """
        options = max_tokens, self._sampling(temperature, top_k, top_p), seed, stop, ignore_eos
        is_batch = _is_batch(prompt)
        readers = [self._reader(x, *options) for x in (prompt if is_batch else [prompt])]
        with self._submitted(readers) as requests:
            while unfinished := [x for x in readers if not x.finish_reason]:
                # Without stop strings there is nothing to read until the end.
                self._scheduler.run_until(
                    (lambda: any(x.has_news for x in unfinished))
                    if readers[0].stops
                    else (lambda: all(x.request.is_finished for x in reversed(unfinished))),
                    requests,
                )
                for reader in unfinished:
                    reader.read()
        return [x.answer() for x in readers] if is_batch else readers[0].answer()

    def stream(
        self,
        prompt: Prompt,
        max_tokens: int = 256,
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int | None = None,
        stop: str | Sequence[str] = (),
        ignore_eos: bool = False,
    ) -> Generator[Any, None, Answer]:
        """The text of `generate` for one prompt, in pieces. Without a tokenizer, its tokens."""
        if _is_batch(prompt):
            raise TypeError("stream: it takes one prompt. Use a stream for each, or generate")
        how = self._sampling(temperature, top_k, top_p)
        return self._pieces(self._reader(prompt, max_tokens, how, seed, stop, ignore_eos))

    def _pieces(self, reader: Reader) -> Generator[Any, None, Answer]:
        with self._submitted([reader]) as requests:
            while not reader.finish_reason:
                self._scheduler.run_until(lambda: reader.has_news, requests)
                yield from reader.read()
        return reader.answer()

    @contextmanager
    def _submitted(self, readers: Sequence[Reader]) -> Iterator[list[Request]]:
        try:
            self._scheduler.waiting.extend(requests := [x.request for x in readers])
            yield requests
        finally:
            for reader in readers:
                reader.close()
            self._scheduler.tidy()

    def _sampling(self, temperature: Any, top_k: Any, top_p: Any) -> Sampling:
        given = {"temperature": temperature, "top_k": top_k, "top_p": top_p}
        how = self._converted.about.sampling._replace(
            **{x: y for x, y in given.items() if y is not None}
        )
        for name, kind, most in (
            ("temperature", numbers.Real, math.inf),
            ("top_k", numbers.Integral, math.inf),
            ("top_p", numbers.Real, 1),
        ):
            _check_number(name, getattr(how, name), kind, most)
        return Sampling(
            float(how.temperature), int(how.top_k), float(how.top_p), how.repetition_penalty
        )

    def _reader(
        self, prompt: Any, most: int, how: Sampling, seed: int | None, stop: Any, ignores_ends: bool
    ) -> Reader:
        _check_number("max_tokens", most, numbers.Integral, math.inf)
        stops = (stop,) if isinstance(stop, str) else tuple(stop or ())
        if not all(isinstance(x, str) and x for x in stops):
            raise ValueError(f"stop is {stop!a:.80}, but must be strings that are not empty")
        if stops and not self._text:
            raise ValueError("the model has no tokenizer, so it cannot look for a stop string")
        tokens, is_chat = self._tokens(prompt)
        ends = frozenset(() if ignores_ends else self._converted.about.end_tokens)
        seed = random.SystemRandom().getrandbits(64) if seed is None else operator.index(seed)
        request = Request(tokens, min(int(most), self._context - len(tokens)), ends, how, seed)
        words = Detokenizer(self._text, () if is_chat else tokens) if self._text else None
        return Reader(request, words, stops)

    def _tokens(self, prompt: Any) -> tuple[list[int], bool]:
        """With whether the prompt is a chat."""
        if isinstance(prompt, bytes | Mapping) or not hasattr(prompt, "__len__"):
            kind = type(prompt).__name__
            raise TypeError(f"a prompt is a string, or a list of token ids or messages, no {kind}")
        if not len(prompt):
            raise ValueError("the prompt is empty")
        is_chat = isinstance(prompt[0], Mapping)
        if not (is_chat or isinstance(prompt, str)):
            self._check_fits(len(prompt))
            try:
                tokens = list(map(operator.index, prompt))
            except TypeError as error:
                raise TypeError(f"a prompt's token ids must be integers: {error}") from None
        elif not self._text:
            raise ValueError("the model has no tokenizer, so a prompt must be a list of token ids")
        else:
            text = self._text.render(prompt) if is_chat else prompt
            self._check_fits(len(text) // _LONGEST_TOKEN, "over ")
            # A template writes any special tokens itself.
            if not (tokens := self._text.encode(text, adds_special=not is_chat)):
                raise ValueError("the prompt is empty: its text has no tokens")
            self._check_fits(len(tokens))
        vocabulary = self._converted.about.vocabulary
        for token in (min(tokens), max(tokens)):
            if not 0 <= token < vocabulary:
                raise ValueError(
                    f"the prompt has the token {token}, but they go from 0 to {vocabulary - 1}"
                )
        return tokens, is_chat

    def _check_fits(self, count: int, about: str = "") -> None:
        if count >= self._context:
            raise PromptTooLong(
                f"the prompt has {about}{count} tokens, which leave no room for an answer in the "
                f"context of {self._context}"
            )

    def prepare(self) -> None:
        """Compile now, for this CPU and number of threads, all that any request can need."""
        self._scheduler.decoder.prepare(in_logs=False)

    def save(self, path: str | os.PathLike[str]) -> None:
        """With its tokenizer and chat template. If saving fails, an earlier file stays whole."""
        with replacing(Path(path)) as file:
            self._write(file)

    def _write(self, file: Any) -> None:
        if self._file:
            self._file.check()
        files.write(file, self._converted)

    def __getstate__(self) -> tuple[bytes, int, str]:
        self._write(image := io.BytesIO())
        return image.getvalue(), self._context, self._cache_format

    def __setstate__(self, state: tuple[bytes, int, CacheFormat]) -> None:
        image, context, cache = state
        memory = aligned_bytes(len(image))
        memory[:] = np.frombuffer(image, np.uint8)
        Model.__init__(self, files.opened(Path("a pickle"), memory), None, context, cache)

    def __copy__(self) -> Self:
        return self

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __repr__(self) -> str:
        size = f"{self._converted.about.layers} layers, {self._converted.nbytes / 1e6:.0f} MB"
        return (
            f"<matmill.llm.Model of {size}, context={self._context}, cache={self._cache_format!r}>"
        )


class PromptTooLong(ValueError):
    """So that a chat can tell when to forget its first turns."""


def _is_batch(prompt: Any) -> bool:
    if isinstance(prompt, str | bytes | Mapping) or not (
        hasattr(prompt, "__len__") and len(prompt)
    ):
        return False
    return isinstance(prompt[0], str | list | tuple | range) or getattr(prompt[0], "ndim", 0) > 0


def _check_number(name: str, x: Any, kind: type, most: float) -> None:
    wanted = "an integer" if kind is numbers.Integral else "a number"
    wanted += " from 0 " + ("up" if most == math.inf else f"to {most}")
    if not isinstance(x, kind):
        raise TypeError(f"{name} is {x!a:.40}, but must be {wanted}")
    if not 0 <= x <= most or x == math.inf:  # type: ignore[operator]
        raise ValueError(f"{name} is {x}, but must be {wanted}")
